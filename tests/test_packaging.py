"""Each way of installing, into a clean environment outside the checkout. They build the last commit."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.test_docs import python_blocks

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
BOTH_JOBS = """
import numpy as np, cohercast as cc
h = cc.Hierarchy.from_edges({"total": ["a", "b"]})
f = cc.OnlineReconciler(h).run([[10, 4, 5]] * 50, [[4.5, 5.5]] * 50)
assert np.allclose(f.mean[-1], [10, 4.5, 5.5], atol=0.05), f
x = np.random.default_rng(0).normal(size=(20, 96))
assert np.allclose(cc.score(x, x, x).scp, 1)
"""


class Environment:
    def __init__(self, folder, *requirements, **variables):
        self.folder, self.variables = (
            folder,
            {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | variables,
        )
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self.python("-m", "pip", "install", "--quiet", *requirements)

    def python(self, *arguments, status=0):
        result = subprocess.run(
            [self.folder / "venv/bin/python", *arguments],
            cwd=self.folder,
            env=self.variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == status, result.stdout[-4000:] + result.stderr[-4000:]
        return result.stdout + result.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, which is left beside it."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_is_typed_and_needs_no_extra(wheel, tmp_path):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"cohercast/py.typed", "cohercast/embed/reconciler.pxd", "cohercast/embed/scorer.pxd"} <= names
    environment = Environment(tmp_path, wheel)
    environment.python("-c", BOTH_JOBS)
    assert environment.python("-m", "cohercast", "--version", status=2).count("\n") == 1


@pytest.mark.skipif(not shutil.which("clang"), reason="Clang is not installed")
def test_the_sdist_builds_with_clang_and_passes_the_kernel_tests(wheel, tmp_path):
    environment = Environment(tmp_path, next(wheel.parent.glob("*.tar.gz")), "pytest", "hypothesis", CC="clang")
    environment.python(
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        *(ROOT / f"tests/test_{name}.py" for name in ("properties", "fleets", "online_hard_inputs")),
    )


def test_installing_from_git(tmp_path):
    Environment(tmp_path, f"git+file://{ROOT}").python("-c", BOTH_JOBS)


def test_the_lowest_versions_that_are_declared(wheel, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {
        *project["dependencies"],
        *(line for lines in project["optional-dependencies"].values() for line in lines),
    }
    lowest = [re.sub(">=", "==", line) for line in declared if ">=" in line]
    environment = Environment(tmp_path, wheel, *lowest, "pytest", "hypothesis", "scikit-learn", "polars", "xarray")
    names = ("hierarchy", "online", "batch", "scoring", "evaluation", "frames", "live", "cli", "dask", "readers")
    environment.python(
        "-m",
        "pytest",
        "-x",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *(ROOT / f"tests/test_{name}.py" for name in names),
    )


SALES = """
import numpy as np, pandas as pd
day, shop = np.divmod(np.arange(400 * 4), 4)
y = 50 + 9 * np.sin(2 * np.pi * day / 7) + 3 * np.random.default_rng(0).normal(size=len(day))
sales = pd.DataFrame({"state": np.array(list("AABB"))[shop], "shop": shop.astype(str), "y": y})
sales["ds"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
"""


@pytest.fixture(scope="module")
def nixtla(wheel, tmp_path_factory):
    libraries = ("statsforecast", "hierarchicalforecast", "mlforecast", "sktime", "darts", "pytest")
    return Environment(tmp_path_factory.mktemp("nixtla"), f"{wheel}[frames]", *libraries)


def test_frames_of_other_libraries(nixtla):
    nixtla.python("-m", "pytest", "--noconftest", "-p", "no:cacheprovider", ROOT / "tests/other_libraries.py")


@pytest.mark.parametrize("version", ["current", "released"])
def test_real_statsforecast_output_goes_through_the_readmes_lines(version, request, nixtla):
    root = ROOT if version == "current" else request.getfixturevalue("released")
    lines = next(block for block in python_blocks(root / "README.md") if "statsforecast" in block)
    assert len([line for line in lines.splitlines() if line.strip()]) < 10
    checks = """
wide = cv.pivot(index=["cutoff", "ds"], columns="unique_id", values="SeasonalNaive/online")
assert np.allclose(wide["total"], wide["A"] + wide["B"]) and "SeasonalNaive/online-hi-80" in cv
assert len(scores) == 7 * cv["cutoff"].nunique() and scores["scp"].mean() > 0.5

from hierarchicalforecast.utils import aggregate
Y_df, S_df, tags = aggregate(sales.assign(all="all"), [["all"], ["all", "state"], ["all", "state", "shop"]])
forecaster = StatsForecast([SeasonalNaive(7)], freq="D")
cv = forecaster.cross_validation(df=Y_df, h=7, n_windows=20, step_size=7, level=[80], fitted=True)
online = cc.frames.reconcile_online(cv, S_df, tags, level=[80])
batch = cc.frames.reconcile(cv, S_df, tags, fitted=forecaster.cross_validation_fitted_values(), level=[80])
assert np.allclose(online["SeasonalNaive/online"], cv["SeasonalNaive"])  # naive forecasts add up already
lower, upper = (batch[f"SeasonalNaive/mint_shrink-{end}-80"] for end in ("lo", "hi"))
assert 0.7 < batch["y"].between(lower, upper).mean() < 0.9
"""
    nixtla.python("-c", SALES + lines + checks)


def test_real_statsforecast_goes_from_a_backtest_to_a_daily_job(nixtla):
    lines = next(block for block in python_blocks(ROOT / "docs/going-live.md") if "statsforecast" in block)
    assert len(lines.splitlines()) < 25
    days = """
for today in everything["ds"].unique()[-3:]:
    daily_job(everything[everything["ds"] <= today])
    result = pd.read_parquet(f"coherent-{today:%F}.parquet")
    wide = result.pivot(index="ds", columns="unique_id", values="AutoETS/online")
    assert wide.shape == (7, 7) and np.allclose(wide["total"], wide["A"] + wide["B"]) and result.notna().all().all()
assert 0.7 < backtest["y"].between(backtest["AutoETS/online-lo-80"], backtest["AutoETS/online-hi-80"]).mean() < 0.9
assert cc.frames.Reconciler.load("sales.state").reconciler("AutoETS").ticks == 70
"""
    nixtla.python("-c", SALES + "everything, sales = sales, sales[:-12]\n" + lines + days)
