"""Each way of installing, into a clean environment outside the checkout. They build the last commit."""

import re
import shutil
import sys
import tomllib
import zipfile

import pytest

from tests.environments import BOTH_JOBS, INTERFACE_TESTS, QUICK_BUILD, ROOT, TEST_TOOLS, Environment, needs, output_of
from tests.test_docs import python_blocks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, and by Clang where there is one, since `make test` has tried the usual compiler."""
    folder, compiler = tmp_path_factory.mktemp("dist"), {"CC": "clang"} if shutil.which("clang") else {}
    output_of(sys.executable, "-m", "build", "--outdir", folder, ROOT, **compiler)
    return next(folder.glob("*.whl"))


def test_the_wheel_is_typed_and_needs_no_extra(wheel, tmp_path):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"cohercast/py.typed", "cohercast/embed/reconciler.pxd", "cohercast/embed/scorer.pxd"} <= names
    environment = Environment.with_packages(tmp_path, wheel)
    environment.python("-c", BOTH_JOBS)
    assert environment.python("-m", "cohercast", "--version", status=2).count("\n") == 1


@needs("clang")
def test_clangs_build_passes_the_kernel_tests_with_a_threaded_blas(wheel, tmp_path):
    environment = Environment.with_packages(tmp_path, wheel, "pytest", "hypothesis", OPENBLAS_NUM_THREADS="2")
    environment.passes(["properties", "fleets", "online_hard_inputs"])


def test_installing_from_git(tmp_path):
    Environment.with_packages(tmp_path, *QUICK_BUILD, f"git+file://{ROOT}").python("-c", BOTH_JOBS)


def test_the_lowest_versions_that_are_declared(wheel, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {
        *project["dependencies"],
        *(line for lines in project["optional-dependencies"].values() for line in lines),
    }
    lowest = [re.sub(">=", "==", line) for line in declared if ">=" in line]
    Environment.with_packages(tmp_path, wheel, *lowest, *TEST_TOOLS).passes(INTERFACE_TESTS)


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
    return Environment.with_packages(tmp_path_factory.mktemp("nixtla"), f"{wheel}[frames]", *libraries)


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
