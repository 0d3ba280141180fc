"""Frames as users and other libraries make them give what their plain equivalents give."""

import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc
from benches.synthetic import TREE, cross_validation

PAIR = cc.Hierarchy.from_edges({"total": ["a", "b"]})
MONTHS = pd.period_range("2024-01", periods=2, freq="M")
BASE = pd.DataFrame({"unique_id": np.repeat(PAIR.nodes, 2), "ds": np.tile(MONTHS.to_timestamp(), 3)})
BASE["m"] = [100.5, 100.5, 30.25, 30.25, 61.25, 61.25]
OLS = np.repeat([97.5, 33.25, 64.25], 2)  # each moves by a third of the 9 that is lacking


def test_a_leaf_adds_nothing_before_its_first_row_and_is_a_gap_after_it():
    sales = pd.DataFrame(
        {"shop": [*"aaaaaabbbbbbcc"], "ds": [*range(6), *range(6), 4, 5], "y": [1] * 6 + [5] * 6 + [2, 2]}
    )

    def total(frame, **options):
        return cc.frames.aggregate(frame, [["shop"]], **options)[0]["y"][:6]

    assert_array_equal(total(sales), [6, 6, 6, 6, 8, 8])
    assert_array_equal(total(sales, missing="gap"), [np.nan] * 4 + [8, 8])
    with pytest.warns(UserWarning, match="2 rows of 'a' are absent, from 2 on.*missing=\"zero\""):
        assert_array_equal(total(sales.drop([2, 5])), [6, 6, np.nan, 6, 8, np.nan])
    assert_array_equal(total(sales.drop([2, 5]), missing="zero"), [6, 6, 5, 6, 8, 7])


def test_a_region_without_shops_is_a_leaf():
    sales = pd.DataFrame({"region": [*"AAB"], "shop": ["x", "y", None], "ds": 1, "y": [1, 2, 4]})
    series, h = cc.frames.aggregate(sales, [["region"], ["region", "shop"]])
    assert "B" in h.leaves
    assert dict(zip(series["unique_id"], series["y"], strict=True)) == {"total": 7, "A": 3, "A/x": 1, "A/y": 2, "B": 4}


FORMS = {
    "index": lambda f: f.set_index("unique_id"),
    "both in the index": lambda f: f.set_index(["unique_id", "ds"]),
    "periods": lambda f: f.assign(ds=f["ds"].dt.to_period("M")),
    "dates": lambda f: f.assign(ds=f["ds"].dt.date),
    "text": lambda f: f.assign(ds=f["ds"].dt.strftime("%Y %b")),
    "durations": lambda f: f.assign(ds=f["ds"] - f["ds"][0]),
    "decimals": lambda f: f.assign(m=f["m"].map(Decimal)),
    "sparse": lambda f: f.assign(m=pd.arrays.SparseArray(f["m"])),
    "objects": lambda f: f.assign(m=f["m"].astype(object)),
    "numbers as text": lambda f: f.assign(m=f["m"].astype(str), shop=np.repeat(["00", "01", "02"], 2)),
    "counters": lambda f: f.assign(h=1, fold=0, index=range(6), year=2024, **{"Unnamed: 0": range(6)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_types_keep_their_keys_and_times(form):
    given = FORMS[form](BASE)
    result = cc.frames.reconcile(given, PAIR, "ols")
    assert_allclose(result.pop("m/ols"), OLS)
    pd.testing.assert_frame_equal(result.astype({"m": float}), given.assign(m=BASE["m"].to_numpy()))


@pytest.mark.parametrize("names", [("total", 1, 2), (0.0, 1.0, 2.0), tuple(uuid.UUID(int=i) for i in range(3))])
def test_keys_of_other_types(names):
    nodes = [int(name) if isinstance(name, float) else name for name in names]
    frame = BASE.assign(unique_id=pd.Series(names).repeat(2).to_numpy())
    assert_allclose(cc.frames.reconcile(frame, cc.Hierarchy.from_edges({nodes[0]: nodes[1:]}), "ols")["m/ols"], OLS)


def test_arrows_string_views():
    table = pa.Table.from_pandas(BASE).set_column(0, "unique_id", pa.array(list(BASE["unique_id"]), pa.string_view()))
    assert_allclose(cc.frames.reconcile(table, PAIR, "ols")["m/ols"], OLS)


def test_an_index_like_sktimes_goes_in_and_comes_out():
    index = pd.MultiIndex.from_product([["__total", "a", "b"], MONTHS], names=["shop", "month"])
    given = pd.DataFrame({"y": BASE["m"].to_numpy()}, index)
    assert cc.frames.hierarchy(given).nodes == PAIR.nodes
    result = cc.frames.reconcile(given, given, method="ols")
    assert result.index.equals(index)
    assert_allclose(result["y/ols"], OLS)
    assert_allclose(cc.frames.reconcile(given[2:], PAIR, "bottom_up").loc["__total", "y/bottom_up"], 91.5)


def test_a_column_of_spreadsheet_errors_is_refused_by_name():
    with pytest.raises(ValueError, match="column 'n', row 1: '#DIV/0!' is not a number"):
        cc.frames.reconcile(BASE.assign(n=[1.5] + ["#DIV/0!"] * 5), PAIR, "ols")


@pytest.mark.parametrize(
    "names",
    [
        ("m-median", "m-lo-80", "m-hi-80"),
        ("m", "m-lo-80.0", "m-hi-80.0"),
        ("m_ql0.5", "m_ql0.1", "m_ql0.9"),
        ("m", "m-q-10", "m-q-90"),
        ("q50", "q10", "q90"),
        ("mean", "0.1", "0.9"),
        ("Point Forecast", "Lo 80", "Hi 80"),
    ],
)
def test_quantiles_belong_to_their_model(names):
    cv = cross_validation(TREE, 30, 2)[0]
    plain = cv.assign(**{"m-lo-80": cv["m"] - 2, "m-hi-80": cv["m"] + 3})
    given = plain.rename(columns=dict(zip(("m", "m-lo-80", "m-hi-80"), names, strict=True)))
    for call in (
        lambda frame: cc.frames.reconcile(frame, TREE, "ols", level=[90]),
        lambda frame: cc.frames.reconcile_online(frame, TREE, level=[90]),
    ):
        assert_allclose(call(given).iloc[:, 4:], call(plain).iloc[:, 4:])
    assert len(cc.frames.summarize(given).model_names) == 1


def test_quantiles_without_a_model_are_named():
    with pytest.warns(UserWarning, match="'n_ql0.9', but no mean or median"):
        assert list(cc.frames.reconcile(BASE.assign(**{"n_ql0.9": 1.0}), PAIR, "ols"))[-2:] == ["n_ql0.9", "m/ols"]


def test_fitted_values_of_neuralforecast_and_mlforecast(rng):
    past = pd.DataFrame({"unique_id": np.repeat(PAIR.nodes, 40), "ds": np.tile(np.arange(40), 3), "y": 0.0})
    past["m"] = rng.normal(size=120)
    ahead = BASE.assign(ds=np.tile([40, 41], 3), cutoff=39)
    windows = past.assign(cutoff=past["ds"] // 4 * 4 - 1)
    overlapping = pd.concat([windows.assign(cutoff=windows["cutoff"] - 4, m=9.0), windows])
    folds = pd.concat([past[past["ds"] < 30].assign(fold=0, m=9.0), past.assign(fold=1)])
    expected = cc.frames.reconcile(ahead, PAIR, fitted=past, level=[80])
    for fitted in (windows, overlapping, folds):
        pd.testing.assert_frame_equal(cc.frames.reconcile(ahead, PAIR, fitted=fitted, level=[80]), expected)


def test_hierarchicalforecasts_sparse_and_temporal_matrices():
    utils = pytest.importorskip("hierarchicalforecast.utils")
    sales = pd.DataFrame({"all": "T", "shop": np.repeat(["a", "b"], 12), "y": np.arange(24.0)})
    sales["ds"] = np.tile(pd.date_range("2024-01-01", periods=12, freq="MS"), 2)
    (series, dense, tags), (_, sparse, _) = (
        utils.aggregate(sales, [["all"], ["all", "shop"]], sparse_s=kind) for kind in (False, True)
    )
    assert cc.frames.hierarchy(sparse, tags) == cc.frames.hierarchy(dense, tags)
    blocks, matrix, tags = utils.aggregate_temporal(series, {"year": 12, "month": 1})
    blocks["m"] = blocks["y"] + 13 * (blocks["temporal_id"] == "year-1")
    result = cc.frames.reconcile(blocks, matrix, tags, "ols")
    assert_allclose(result.pop("m/ols") - blocks["y"], np.where(blocks["temporal_id"] == "year-1", 12, 1))
    pd.testing.assert_frame_equal(result, blocks)


@pytest.mark.parametrize(("horizon", "step", "cutoffs"), [(1, 1, True), (3, 1, True), (2, 5, True), (1, 1, False)])
def test_groups_with_the_same_rows_get_what_each_gets_alone(horizon, step, cutoffs, rng):
    cv = cross_validation(TREE, 40, horizon, step)[0].sample(frac=1, random_state=0)
    cv, options = (cv, {}) if cutoffs else (cv.drop(columns="cutoff"), {"horizon": 2})
    groups = [cv.assign(g=g, y=cv["y"] * (g + 1), m=cv["m"] * (g + 1) + rng.normal(size=len(cv))) for g in range(7)]
    groups = [group.assign(**{"m-lo-80": group["m"] - 2, "m-hi-80": group["m"] + 3}) for group in groups]
    groups[1].loc[groups[1]["ds"] == cv["ds"].iloc[0], "y"] = np.nan
    groups[2] = groups[2][groups[2]["ds"] < cv["ds"].max()]
    alone = pd.concat(cc.frames.reconcile_online(group, TREE, level=[90], models=["m"], **options) for group in groups)
    together = cc.frames.reconcile_online(pd.concat(groups), TREE, level=[90], by="g", **options)
    pd.testing.assert_frame_equal(together, alone, rtol=1e-12)
