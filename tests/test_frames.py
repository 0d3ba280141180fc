import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc
from benches.synthetic import TREE, cross_validation, nixtla_hierarchy

KINDS = {
    "pandas": pd.DataFrame,
    "polars": pl.from_pandas,
    "arrow": lambda df: pa.Table.from_pandas(df, preserve_index=False),
}
S_DF, TAGS = nixtla_hierarchy(TREE)


def as_array(frame, column, cutoffs):
    """(cutoffs, horizons, nodes), from rows in the order that `cross_validation` makes them."""
    return np.asarray(frame[column]).reshape(8, cutoffs, -1).transpose(1, 2, 0)


def as_pandas(frame):
    return frame if isinstance(frame, pd.DataFrame) else frame.to_pandas()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("horizon", "step"), [(3, 1), (3, 2), (30, 30)])
def test_online_equals_the_array_api_and_returns_the_callers_kind(kind, horizon, step):
    cv, series = cross_validation(TREE, 40, horizon, step, ["chronos-long", "other"])
    cv["other-lo-80"] = 0.0
    frame = KINDS[kind](cv)
    result = cc.frames.reconcile_online(frame, KINDS[kind](S_DF), TAGS, level=[80, 95])
    assert type(result) is type(frame)
    added = ["", "-lo-95", "-lo-80", "-hi-80", "-hi-95"]
    assert list(as_pandas(result)) == [
        *cv,
        *(f"{model}/online{end}" for model in ("chronos-long", "other") for end in added),
    ]

    observed = series["y"].to_numpy().reshape(8, -1).T[horizon - 1 : -horizon, 3:]
    base = np.full((len(observed), horizon, 8), np.nan)
    base[::step] = as_array(cv, "other", 40)
    expected = cc.OnlineReconciler(TREE, range(1, horizon + 1), season=24).run(
        base, observed, base_quantiles={0.1: 0 * base}
    )
    assert_array_equal(as_array(result, "other/online", 40), expected.mean[::step])
    assert_allclose(as_array(result, "other/online-hi-80", 40), expected.interval(0.8)[1][::step], rtol=1e-12)


def test_values_after_a_cutoff_cannot_reach_its_forecasts():
    cv, _ = cross_validation(TREE, 60, 5, 2)
    cutoff = cv["cutoff"].unique()[30]
    changed = cv.assign(y=cv["y"] + 9 * (cv["ds"] > cutoff))
    first, second = (cc.frames.reconcile_online(frame, TREE)["m/online"] for frame in (cv, changed))
    assert_array_equal(first[cv["cutoff"] <= cutoff], second[cv["cutoff"] <= cutoff])
    assert (first != second)[cv["cutoff"] > cutoff].any()


def test_order_types_and_unused_categories_do_not_matter():
    cv, _ = cross_validation(TREE, 30, 2)
    expected = cc.frames.reconcile_online(cv, S_DF, TAGS)["m/online"]
    hours = {name: (cv[name] - cv["ds"].min()) // pd.Timedelta("1h") for name in ("ds", "cutoff")}
    ids = pd.Categorical(cv["unique_id"], [*map(str, range(3000)), *TREE.nodes])
    shuffled = cv.assign(unique_id=ids, **hours).sample(frac=1, random_state=0).iloc[:, ::-1]
    result = cc.frames.reconcile_online(shuffled, S_DF.iloc[::-1, ::-1], dict(reversed(TAGS.items())))
    assert_allclose(result["m/online"].sort_index(), expected, rtol=1e-12)
    two_ahead = cv[cv["ds"] - cv["cutoff"] == pd.Timedelta("2h")]
    result = cc.frames.reconcile_online(two_ahead.drop(columns="cutoff"), TREE, horizon=2)
    assert_array_equal(result["m/online"], expected[two_ahead.index])


def test_groups_are_reconciled_apart():
    parts = [cross_validation(TREE, 20, 2, seed=shop)[0].assign(shop=shop) for shop in range(3)]
    result = cc.frames.reconcile_online(pd.concat(parts), TREE, by="shop", level=[90])
    alone = cc.frames.reconcile_online(parts[1].drop(columns="shop"), TREE, level=[90])
    assert_array_equal(result["m/online-lo-90"][result["shop"] == 1], alone["m/online-lo-90"])


@pytest.mark.parametrize("kind", KINDS)
def test_batch_uses_only_the_fitted_values_known_at_each_cutoff(kind, rng):
    cv, series = cross_validation(TREE, 2, 20, 7)
    fitted = series.assign(m=series["y"] + rng.normal(size=len(series)))
    residuals = (fitted["y"] - fitted["m"]).to_numpy().reshape(8, -1).T
    per_cutoff = pd.concat([fitted[fitted["ds"] <= cutoff].assign(cutoff=cutoff) for cutoff in cv["cutoff"].unique()])
    for past in (fitted, per_cutoff):
        result = cc.frames.reconcile(KINDS[kind](cv), S_DF, TAGS, fitted=KINDS[kind](past), level=[90])
        for i, rows in enumerate((20, 27)):
            expected = cc.reconcile(as_array(cv, "m", 2)[i], TREE, residuals=residuals[:rows])
            assert_allclose(as_array(result, "m/mint_shrink", 2)[i], expected.mean, rtol=1e-12)
        first = cc.reconcile(as_array(cv, "m", 2)[0, 0], TREE, residuals=residuals[:20])
        assert_allclose(as_array(result, "m/mint_shrink-lo-90", 2)[0, 0], first.interval(0.9)[0], rtol=1e-12)


@pytest.mark.parametrize("method", ["mint_shrink", "ols", "bottom_up"])
def test_batch_intervals_widen_as_the_base_models_do(method, rng):
    cv, series = cross_validation(TREE, 150, 16, 16)
    walks = TREE.aggregate(rng.normal(size=(len(series) // 8, 5)).cumsum(axis=0)).T
    series = series.assign(y=walks.ravel(), m=np.c_[np.full(8, np.nan), walks[:, :-1]].ravel())
    cv["y"], cv["m"] = walks[:, 16:].ravel(), np.repeat(walks[:, 15:-1:16], 16)
    steps = np.tile(np.arange(1, 17), 8 * 150)
    deviation = np.sqrt(steps * np.repeat(TREE.aggregate(np.ones(5)), 150 * 16))
    for level, z in (("50", 0.6745), ("97.5", 2.2414)):
        cv[f"m-lo-{level}"], cv[f"m-hi-{level}"] = cv["m"] - z * deviation, cv["m"] + z * deviation

    result = cc.frames.reconcile(cv, TREE, method=method, fitted=series, level=[80])
    covered = result["y"].between(result[f"m/{method}-lo-80"], result[f"m/{method}-hi-80"])
    assert_allclose(covered.groupby(steps).mean(), 0.8, atol=0.05)
    assert_allclose(result[f"m/{method}-hi-80"] - result["m"], 1.28155 * deviation, rtol=1e-4)


def test_a_base_interval_that_says_nothing_leaves_the_residuals_width(rng):
    cv, series = cross_validation(TREE, 1, 20)
    fitted = series.assign(m=series["y"] + rng.normal(size=len(series)))
    plain = cc.frames.reconcile(cv, TREE, fitted=fitted, level=[80])["m/mint_shrink-hi-80"]
    stated = cv.assign(**{"m-lo-90": 0.0, "m-hi-90": np.resize([np.nan, 0, -1, 50], len(cv)), "m-lo-99": 0.0})
    result = cc.frames.reconcile(stated, TREE, fitted=fitted, level=[80])["m/mint_shrink-hi-80"]
    assert_array_equal(result == plain, stated["m-hi-90"] != 50)
    own = stated["m-hi-90"] == 50
    bottom_up = cc.frames.reconcile(stated, TREE, method="bottom_up", fitted=fitted, level=[90])
    leaves = own & cv["unique_id"].isin(TREE.leaves)
    assert_allclose((bottom_up["m/bottom_up-hi-90"] - bottom_up["m/bottom_up-lo-90"])[leaves], 50)


@pytest.mark.parametrize("kind", KINDS)
def test_scoring_cuts_each_history_from_the_series(kind):
    cv, series = cross_validation(TREE, 5, 24, 10)
    result = as_pandas(cc.frames.score(KINDS[kind](cv), KINDS[kind](series), bands=3))
    row = result[result["unique_id"] == "west"].iloc[2]
    values, ahead = series["y"][series["unique_id"] == "west"].to_numpy(), as_array(cv, "m", 5)[2, :, 2]
    expected = cc.score(values[20:44], values[44:68], ahead)
    assert row["cutoff"] == cv["cutoff"].unique()[2]
    assert_allclose([row["scp"], row["m-lur"]], [expected.scp, expected.lur], rtol=1e-10)
    assert cc.frames.summarize(cv, series).models()["mse"][0] == pytest.approx(((cv["y"] - cv["m"]) ** 2).mean())
    assert cc.frames.summarize(cv).counts()["with_gaps"] == 3 * 8


@pytest.mark.parametrize("frequency", ["h", "D", "W", "MS", "ME", "QS", "YE"])
@pytest.mark.parametrize("zone", [None, "Europe/Copenhagen"])
def test_a_time_that_no_series_has_is_a_gap_on_any_calendar(frequency, zone, rng):
    frame = pd.DataFrame(
        {
            "unique_id": "a",
            "ds": pd.date_range("1990-02-01", periods=200, freq=frequency, tz=zone),
            "y": rng.normal(size=200),
        }
    )
    result = cc.frames.score(frame.drop(index=100), horizon=12)
    frame.loc[100, "y"] = np.nan
    assert_allclose(result["mse_bound"], cc.scan(frame["y"], 12).mse_bound)
    assert result["cutoff"][0] == frame["ds"][11]


@pytest.mark.parametrize("kind", KINDS)
def test_aggregating_aligns_by_time_and_keeps_keys_apart(kind):
    frame = pd.DataFrame({"shop": ["01", "01", "1", "NA", "NA"], "ds": [2, 1, 2, 1, 2], "y": [1.0, 2, 4, 8, 16]})
    result, h = cc.frames.aggregate(KINDS[kind](frame), [["shop"]])
    assert h.nodes == ("total", "01", "1", "NA")
    assert_array_equal(as_pandas(result)["y"], [10, 21, 2, 1, np.nan, 4, 8, 16])


def test_blocks_with_gaps_or_cut_short_are_never_summed_as_whole():
    frame = pd.DataFrame({"unique_id": "a", "ds": [0, 1, 2, 3, 4, 6, 7, 8, 9, 10], "y": 1.0})
    result = cc.frames.aggregate_time(frame, cc.Hierarchy.temporal([4, 2, 1]))
    assert_array_equal(result.query("level == 'k4'")[["ds", "y"]], [[3, 4], [7, np.nan]])
    assert_array_equal(result.query("level == 'k2'")["y"], [2, 2, np.nan, 2, 2])


@pytest.mark.parametrize("backend", ["pandas", "polars", "pyarrow"])
def test_results_have_frames(backend, rng):
    x = rng.normal(size=(4, 48))
    f = cc.OnlineReconciler(TREE, [1, 2]).run(rng.normal(size=(5, 2, 8)), rng.normal(size=(5, 5)))
    frame = as_pandas(f.to_frame((0.8,), backend))
    assert frame.iloc[-2][["tick", "horizon", "node", "hi-80"]].tolist() == [4, 1, "d", f.interval(0.8)[1][4, 1, 6]]
    assert_array_equal(cc.score(x, x[::-1], x).to_frame(backend)["forecast-lur"], cc.score(x, x[::-1], x).lur)
    assert len(cc.welch(x, x).to_frame(backend)) == 4 * 9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda cv: cc.frames.reconcile(cv.rename(columns={"m": "n"}), TREE, fitted=cv),
            "'n' has no fitted values",
        ),
        (
            lambda cv: cc.frames.reconcile(cv.iloc[1:], TREE, method="top_down"),
            "no forecast of 'total' for 2024-01-01 01:00",
        ),
        (lambda cv: cc.frames.reconcile_online(pd.concat([cv, cv[3:4]]), TREE), "row 40 repeats.*unique_id total.*UTC"),
        (lambda cv: cc.frames.reconcile_online(cv.replace("e", "f"), TREE), "row 35: 'f' is not in the hierarchy"),
        (lambda cv: cc.frames.reconcile_online(cv[:35], TREE), "no rows for 'e'"),
        (lambda cv: cc.frames.reconcile_online(cv.drop(columns="cutoff"), TREE), "give horizon"),
        (lambda cv: cc.frames.reconcile_online(cv.assign(cutoff=cv["ds"]), TREE), "not after its cutoff"),
        (lambda cv: cc.frames.reconcile_online(cv.assign(m=np.inf), TREE), "column 'm', row 0 holds inf"),
        (lambda cv: cc.frames.reconcile_online(cv.assign(ds="soon"), TREE), "must hold dates"),
        (lambda cv: cc.frames.reconcile_online(cv, TREE, level=[0.9]), "percentages"),
        (lambda cv: cc.frames.reconcile_online(cv, S_DF.assign(a=1)), "leaf 'b' must have"),
    ],
)
def test_bad_frames_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(cross_validation(TREE, 5, 1)[0])


def test_batch_without_cutoffs_ignores_fitted_values_from_the_forecasts_own_time(rng):
    cv, series = cross_validation(TREE, 1, 20)
    fitted, ahead = series.assign(m=series["y"] + rng.normal(size=len(series))), cv.drop(columns="cutoff")
    results = (
        cc.frames.reconcile(ahead, TREE, fitted=past) for past in (fitted, fitted[fitted["ds"] < cv["ds"].min()])
    )
    pd.testing.assert_frame_equal(*results)
    with pytest.raises(ValueError, match="both times with a zone and times without"):
        cc.frames.score(cv, series.assign(ds=series["ds"].dt.tz_localize("Europe/Paris")))


@pytest.mark.parametrize("frequency", ["B", "bh"])
def test_weekends_and_holidays_are_no_gaps(frequency, rng):
    times = pd.date_range("2024-02-01", periods=600, freq=frequency, tz="Europe/Paris").delete([50, 300])
    frame = pd.DataFrame({"unique_id": "a", "ds": times, "y": rng.normal(size=598)})
    assert_allclose(cc.frames.score(frame, horizon=12)["mse_bound"], cc.scan(frame["y"], 12).mse_bound)
