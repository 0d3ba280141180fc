"""Real output of other forecasting libraries. test_packaging.py runs this where they are installed."""

import numpy as np
import pandas as pd
from darts import TimeSeries
from darts.dataprocessing.transformers import MinTReconciliator
from hierarchicalforecast.core import HierarchicalReconciliation
from hierarchicalforecast.methods import MinTrace
from hierarchicalforecast.utils import aggregate, aggregate_temporal
from mlforecast import MLForecast
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sktime.forecasting.naive import NaiveForecaster
from sktime.transformations.hierarchical.aggregate import Aggregator
from sktime.transformations.hierarchical.reconcile import Reconciler

import cohercast as cc

RNG = np.random.default_rng(0)
MONTH, SHOP = np.divmod(np.arange(48 * 4), 4)
SALES = pd.DataFrame({"state": np.array(list("AABB"))[SHOP], "shop": np.array(list("wxyz"))[SHOP]})
SALES["ds"], SALES["y"] = pd.date_range("2020-01-01", periods=48, freq="MS")[MONTH], RNG.normal(50, 3, len(SHOP))
LEVELS = [["state"], ["state", "shop"]]


def test_mlforecasts_folds_serve_their_cutoffs():
    series, h = cc.frames.aggregate(SALES, LEVELS)
    forecaster = MLForecast({"m": LinearRegression()}, freq="MS", lags=[1])
    cv = forecaster.cross_validation(series, n_windows=2, h=3, fitted=True)
    fitted = forecaster.cross_validation_fitted_values()
    result = cc.frames.reconcile(cv, h, fitted=fitted)
    for fold, (_, rows) in enumerate(result.groupby("cutoff")):
        own = fitted[fitted["fold"] == fold].assign(error=lambda f: f["y"] - f["m"])
        base, mean, errors = (
            frame.pivot(index="ds", columns="unique_id", values=name)[list(h.nodes)]
            for frame, name in ((rows, "m"), (rows, "m/mint_shrink"), (own, "error"))
        )
        assert_allclose(mean, cc.reconcile(base, h, "mint_shrink", errors).mean)


def test_hierarchicalforecast_over_two_years_of_blocks():
    series, _, _ = aggregate(SALES[SALES["ds"] >= "2022"], LEVELS, sparse_s=True)
    blocks, matrix, tags = aggregate_temporal(series, {"year": 12, "quarter": 3, "month": 1})
    base = blocks.assign(m=blocks["y"] + RNG.normal(size=len(blocks))).drop(columns="y")
    theirs = HierarchicalReconciliation([MinTrace("ols")]).reconcile(base, S_df=matrix, tags=tags, temporal=True)
    both = cc.frames.reconcile(base, matrix, tags, "ols").merge(theirs, on=["unique_id", "temporal_id"])
    assert len(both) == len(base)
    assert_allclose(both["m/ols"], both["m/MinTrace_method-ols"])


def test_sktime_in_and_out():
    leaves = SALES.assign(ds=SALES["ds"].dt.to_period("M")).rename(columns={"ds": "month"})
    history = Aggregator().fit_transform(leaves.set_index(["state", "shop", "month"]).sort_index())
    forecaster = NaiveForecaster().fit(history, fh=[1, 2])
    base = forecaster.predict() + RNG.normal(size=(14, 1))
    given = pd.concat([base, forecaster.predict_interval(coverage=0.8)], axis=1)
    result = cc.frames.reconcile(given, cc.frames.hierarchy(history), "ols", level=[80])
    assert result.index.equals(base.index)
    assert_allclose(result["y/ols"], Reconciler(method="ols").fit_transform(base)["y"].loc[base.index])
    assert (result["y/ols-lo-80"] < result["y/ols"]).all()
    series, _ = cc.frames.aggregate(leaves.set_index(["state", "shop", "month"]), LEVELS)
    assert len(NaiveForecaster().fit(series, fh=[1]).predict()) == 7


def test_darts():
    parents = {"a": ["total"], "b": ["total"]}
    base = TimeSeries.from_dataframe(
        pd.DataFrame(RNG.normal(size=(5, 3)), columns=["a", "total", "b"]), hierarchy=parents
    )
    h = cc.Hierarchy.from_edges([(parent, child) for child in base.hierarchy for parent in base.hierarchy[child]])
    theirs = MinTReconciliator("ols").fit_transform(base).to_dataframe()
    assert_allclose(cc.reconcile(base.to_dataframe(), h, "ols").mean, theirs[list(h.nodes)])
