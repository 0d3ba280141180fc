import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from cohercast import _kernels

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=_kernels.AVAILABLE)
def isa(request, monkeypatch):
    """Runs a test on every build of the kernels that this processor supports."""
    monkeypatch.setattr(_kernels, "isa", request.param)
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("COHERCAST_DATA"):
        pytest.skip("COHERCAST_DATA does not name the folder of public data sets")
    return Path(os.environ["COHERCAST_DATA"])
