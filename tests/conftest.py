import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from cohercast import _kernels
from cohercast.cli import main

RELEASE = "8f6fbdd"  # 0.1.0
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
def ctrl_c():
    """A shell starts background jobs with SIGINT ignored, and Python then raises no KeyboardInterrupt."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("COHERCAST_DATA"):
        pytest.skip("COHERCAST_DATA does not name the folder of public data sets")
    return Path(os.environ["COHERCAST_DATA"])


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder with the README and the manual of release 0.1.0."""
    command = f"git archive {RELEASE} README.md docs"
    archive = subprocess.run(command, shell=True, cwd=Path(__file__).parent.parent, capture_output=True)
    if archive.returncode:
        pytest.skip(f"release 0.1.0, commit {RELEASE}, is not in this checkout")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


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
