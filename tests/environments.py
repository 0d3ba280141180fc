"""Clean environments outside the checkout, for the tests of packaging and platforms."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# For checks of the Python interface, whose kernels need not be fast.
QUICK_BUILD = ("-Csetup-args=-Dbaseline_only=true", "-Csetup-args=-Doptimization=0")
TEST_TOOLS = ("pytest", "hypothesis", "scikit-learn", "polars", "xarray")
INTERFACE_TESTS = ("hierarchy", "online", "batch", "scoring", "evaluation", "frames", "live", "cli", "dask", "readers")
BOTH_JOBS = """
import numpy as np, cohercast as cc
h = cc.Hierarchy.from_edges({"total": ["a", "b"]})
f = cc.OnlineReconciler(h).run([[10, 4, 5]] * 50, [[4.5, 5.5]] * 50)
assert np.allclose(f.mean[-1], [10, 4.5, 5.5], atol=0.05), f
x = np.random.default_rng(0).normal(size=(20, 96))
assert np.allclose(cc.score(x, x, x).scp, 1)
"""


def needs(*programs):
    absent = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(absent), reason=f"not installed: {', '.join(absent)}")


def output_of(*command, folder=None, status=0, **variables):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert result.returncode == status, result.stdout[-6000:] + result.stderr[-4000:]
    return result.stdout + result.stderr


def from_conda_forge(prefix, *specification):
    """The interpreter of a new conda environment."""
    options = ("--quiet", "--yes", "--override-channels", "--channel", "conda-forge")
    output_of("micromamba", "create", *options, "--prefix", prefix, *specification)
    return prefix / "bin/python"


class Environment:
    """An interpreter, the folder that it runs in, and its environment variables."""

    def __init__(self, interpreter, folder, **variables):
        self.interpreter, self.folder, self.variables = interpreter, folder, variables

    @classmethod
    def with_packages(cls, folder, *requirements, base=sys.executable, **variables):
        output_of(base, "-m", "venv", folder / "venv")
        environment = cls(folder / "venv/bin/python", folder, **variables)
        environment.python("-m", "pip", "install", "--quiet", "--no-compile", *requirements)
        return environment

    def python(self, *arguments, status=0):
        return output_of(self.interpreter, *arguments, folder=self.folder, status=status, **self.variables)

    def passes(self, names, *options):
        files = (ROOT / f"tests/test_{name}.py" for name in names)
        self.python("-m", "pytest", "--tb=short", "-p", "no:cacheprovider", "--basetemp=scratch", *options, *files)
