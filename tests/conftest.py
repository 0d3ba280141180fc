import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from cohercast import _kernels
from cohercast.cli import main

EDGES = {"total": ["east", "west"], "east": ["a", "b", "c"], "west": ["d", "e"]}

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


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a command in an empty folder, checks its status, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tree.json").write_text(json.dumps(EDGES))

    def run(command, status=0):
        assert main(command.split() if isinstance(command, str) else command) == status, capfd.readouterr().err
        printed = capfd.readouterr()
        assert status < 2 or printed.err.count("\n") == 1
        return printed.out + printed.err

    return run
