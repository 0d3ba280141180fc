from statistics import NormalDist

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from scipy.special import ndtri

import cohercast as cc
from benches.synthetic import TREE, stream
from cohercast.cli import main
from cohercast.reconciliation.batch.growth import growth
from cohercast.reconciliation.batch.proportions import RULES

PAIR = cc.Hierarchy.from_edges({"total": ["a", "b"]})
WIDE = cc.Hierarchy.from_matrix(np.ones((1, 600)))


def long(h, first, **columns):
    rows = len(next(iter(columns.values())))
    keys = {"unique_id": np.tile(h.nodes, rows), "ds": np.repeat(first + np.arange(rows), len(h.nodes))}
    return pd.DataFrame(keys | {name: np.ravel(values) for name, values in columns.items()})


def test_quantiles_are_named_in_percent_in_frames_and_files(tmp_path):
    base, _, outcome = stream(TREE, 61)
    fitted, frame = long(TREE, 0, y=outcome[:60], m=base[:60]), long(TREE, 60, m=base[60:])
    out = cc.frames.reconcile(frame, TREE, method="ols", fitted=fitted, level=[80], quantiles=[0.1, 0.025, 0.07])
    assert [name[5:] for name in out.columns[3:]] == ["", "-lo-80", "-hi-80", "-q-2.5", "-q-7", "-q-10"]
    deviation = cc.reconcile(base[60], TREE, "ols", (outcome - base)[:60]).variance ** 0.5
    assert_allclose(out["m/ols-q-2.5"], out["m/ols"] + NormalDist().inv_cdf(0.025) * deviation)
    with pytest.raises(ValueError, match="strictly between 0 and 1"):
        cc.frames.reconcile(frame, TREE, fitted=fitted, quantiles=[10])

    paths = {name: str(tmp_path / f"{name}.csv") for name in ("frame", "fitted", "hierarchy", "output")}
    summing = pd.DataFrame(TREE.summing_matrix.toarray(), pd.Index(TREE.nodes, name="unique_id"), TREE.leaves)
    for name, table in {"frame": frame, "fitted": fitted, "hierarchy": summing.reset_index()}.items():
        table.to_csv(paths[name], index=False)
    options = [f"--{name}={paths[name]}" for name in ("fitted", "hierarchy", "output")]
    assert not main(["reconcile", paths["frame"], *options, "--method=ols", "--quantile=0.025"])
    written = pd.read_csv(paths["output"])
    assert list(written.columns[3:]) == ["m/ols", "m/ols-q-2.5"]
    assert_allclose(written["m/ols-q-2.5"], out["m/ols-q-2.5"])


def backtest(h, values, forecast, cutoffs, horizons):
    """(frame, fitted) for a model whose `forecast(cutoff, steps)` gives every node."""
    parts = (
        long(h, cutoff + steps, y=values[[cutoff + steps]], m=[forecast(cutoff, steps)]).assign(cutoff=cutoff)
        for cutoff in cutoffs
        for steps in horizons
    )
    fitted = long(h, 1, y=values[1:], m=[forecast(t, 1) for t in range(len(values) - 1)])
    return pd.concat(parts, ignore_index=True), fitted


def widths(out, method="mint_shrink", level=95):
    return out[f"m/{method}-hi-{level}"] - out[f"m/{method}-lo-{level}"]


def held(out, method="mint_shrink", level=95):
    return out["y"].between(out[f"m/{method}-lo-{level}"], out[f"m/{method}-hi-{level}"])


@pytest.mark.parametrize("horizons", [range(1, 13), [1, 6, 12]])
@pytest.mark.parametrize("kind", ["walk", "noise", "drifting walk", "seasonal walk", "seasonal noise"])
def test_widths_follow_the_horizon_from_one_step_fitted_values(kind, horizons, rng):
    shocks, time = rng.normal(size=(213, 600)), np.arange(213)[:, None] + np.zeros(600)
    random = WIDE.aggregate(shocks.cumsum(axis=0) + 0.5 * time * ("drifting" in kind) if "walk" in kind else shocks)
    season = WIDE.aggregate(5 * np.sin(time * np.pi / 6) * ("seasonal" in kind) - 1000)
    frame, fitted = backtest(
        WIDE, season + random, lambda t, steps: season[t + steps] + random[t] * ("walk" in kind), [200], horizons
    )
    out = cc.frames.reconcile(frame, WIDE, fitted=fitted[fitted["ds"] <= 200], level=[95])
    assert_allclose(held(out).groupby(out["ds"]).mean(), 0.95, atol=0.035)


@pytest.mark.parametrize("frequency", ["B", "MS", "h"])
def test_horizons_are_steps_of_any_calendar_with_or_without_a_cutoff(frequency, rng):
    walks = TREE.aggregate(rng.normal(size=(73, 5)).cumsum(axis=0))
    frame, fitted = backtest(TREE, walks, lambda t, _: walks[t], [60], range(1, 13))
    expected = widths(cc.frames.reconcile(frame, TREE, fitted=fitted, level=[95]))
    times = pd.date_range("2020-01-01", periods=73, freq=frequency)
    frame, fitted = frame.assign(ds=times[frame["ds"]]), fitted.assign(ds=times[fitted["ds"]])[: 60 * 8]
    issued = times[61] - pd.Timedelta("1min")
    for ahead in (frame.assign(cutoff=times[60]), frame.assign(cutoff=issued), frame.drop(columns="cutoff")):
        assert_allclose(widths(cc.frames.reconcile(ahead, TREE, fitted=fitted, level=[95])), expected)


def test_growth_of_an_autoregression_with_gaps(rng):
    shocks = rng.normal(size=(1000, 200))
    values = lfilter([1], [1, -1.5, 0.6], shocks, axis=0) + 1e6
    values[rng.random(values.shape) < 0.1] = np.nan
    expected = np.cumsum(lfilter([1], [1, -1.5, 0.6], np.eye(8)[0]) ** 2)
    assert_allclose(growth(values, shocks + 0 * values, np.arange(1, 9)).mean(axis=1), expected, rtol=0.08)


@pytest.mark.parametrize("method", ["mint_shrink", "bottom_up", "top_down"])
def test_earlier_cutoffs_errors_set_the_widths_and_later_values_do_not(method, rng):
    values = TREE.aggregate(rng.normal(50, 1, (700, 5)))
    frame = pd.concat(
        long(TREE, 100, y=values[100:], m=values[100:] + steps * rng.normal(size=(600, 8))).assign(
            cutoff=lambda f, steps=steps: f["ds"] - steps
        )
        for steps in (1, 4)
    ).reset_index(drop=True)
    fitted = long(TREE, 0, y=values, m=values + 0.5 * rng.normal(size=values.shape))  # overfitted

    def run(frame, fitted):
        return cc.frames.reconcile(frame, TREE, method=method, fitted=fitted, level=[95])

    out = run(frame, fitted)
    late = out[out["cutoff"] > 300]
    assert_allclose(held(late, method).groupby(late["ds"] - late["cutoff"]).mean(), 0.95, atol=0.025)
    assert_array_equal(widths(run(frame.drop(columns="y"), fitted), method), widths(out, method))
    changed = run(*(f.assign(y=f["y"].where(f["ds"] <= 400, -7 * f["y"])) for f in (frame, fitted)))
    early = out["cutoff"] <= 400
    assert_array_equal(widths(changed, method)[early], widths(out, method)[early])
    assert (widths(changed, method) > widths(out, method))[out["cutoff"] > 410].all()


@pytest.mark.parametrize(("total", "half", "expected"), [(9, 3, 18**0.5), (9, 5, 5), (9, 50, 6), (30, 3, 6)])
def test_bottom_up_needs_only_the_base_intervals(total, half, expected):
    base, halves = np.array([[total, 4.0, 5.0]]), np.array([half, 3, 3])
    frame = long(PAIR, 0, **{"m": base, "m-lo-80": base - halves, "m-hi-80": base + halves})
    out = cc.frames.reconcile(frame, PAIR, method="bottom_up", level=[80])
    assert_allclose(widths(out, "bottom_up", 80) / 2, [expected, 3, 3])
    with pytest.raises(ValueError, match="no fitted values, which intervals need unless"):
        cc.frames.reconcile(frame.drop(columns="m-lo-80"), PAIR, method="bottom_up", level=[80])


def test_counts_get_no_negative_bounds_until_they_have_been_negative(rng):
    counts = PAIR.aggregate(rng.poisson(0.3, (60, 2)))
    counts[50] = PAIR.aggregate([-1, 1])
    frame, fitted = backtest(PAIR, counts, lambda *_: np.array([0.7, 0.3, 0.3]), [45, 55], [1, 2])
    lower = cc.frames.reconcile(frame, PAIR, fitted=fitted, level=[95])["m/mint_shrink-lo-95"]
    assert_array_equal(np.sign(lower), -1 * ((frame["unique_id"] == "a") & (frame["cutoff"] == 55)))


def test_a_method_needs_values_only_for_the_nodes_that_it_reads(rng):
    walks = TREE.aggregate(rng.normal(size=(204, 5)).cumsum(axis=0) - 100)
    frame, fitted = backtest(TREE, walks, lambda t, _: walks[t], [200], [1, 2, 3])
    full = cc.frames.reconcile(frame, TREE, method="bottom_up", fitted=fitted, level=[95])
    frame.loc[~frame["unique_id"].isin(TREE.leaves), "m"] = np.nan
    out = cc.frames.reconcile(
        frame, TREE, method="bottom_up", fitted=fitted[fitted["unique_id"].isin(TREE.leaves)], level=[95]
    )
    assert_array_equal(out["m/bottom_up"], full["m/bottom_up"])
    assert_allclose(widths(out, "bottom_up"), widths(full, "bottom_up"), rtol=0.1)


@pytest.mark.parametrize(
    "kind", [pd.DataFrame, pl.from_pandas, pa.table, lambda f: f.astype({"unique_id": "category"})]
)
def test_top_down_given_the_total_alone(kind):
    fitted = long(PAIR, 0, y=[[4, 1, 3], [8, 2, 6]]).query("unique_id != 'total'")
    frame = pd.DataFrame({"unique_id": "total", "ds": [3, 2], "cutoff": 1, "m": [200, 100], "note": "x"}, index=[7, 5])
    out = cc.frames.reconcile(kind(frame), PAIR, "top_down", fitted=kind(fitted), proportions="average_proportions")
    assert type(out) is type(kind(frame))
    out = out if isinstance(out, pd.DataFrame) else out.to_pandas()
    assert list(out["unique_id"]) == ["total", "total", "a", "a", "b", "b"]
    expected = [[3, 1, 200], [2, 1, 100], [2, 1, 25], [3, 1, 50], [2, 1, 75], [3, 1, 150]]
    assert_allclose(out[["ds", "cutoff", "m/top_down"]], expected)
    assert out[["m", "note"]][2:].isna().all(axis=None)


def test_a_node_without_rows_carries_no_information_and_gets_rows(run):
    base, _, outcome = stream(TREE, 62)
    base[:, 1] = base[61, 7] = np.nan
    fitted, frame = long(TREE, 0, y=outcome[:60], m=base[:60]).dropna(), long(TREE, 60, m=base[60:]).dropna()
    expected = cc.reconcile(base[60:], TREE, residuals=(outcome - base)[:60])
    frame.to_csv("frame.csv", index=False)
    fitted.to_csv("fitted.csv", index=False)
    run("reconcile frame.csv --hierarchy tree.json --method mint_shrink --fitted fitted.csv -o out.csv --report r.html")
    for out in (cc.frames.reconcile(frame, TREE, fitted=fitted, level=[80]), pd.read_csv("out.csv")):
        table = out.pivot(index="ds", columns="unique_id")
        assert_allclose(table["m/mint_shrink"][list(TREE.nodes)], expected.mean)
        assert_allclose(table["m/mint_shrink-hi-80"][list(TREE.nodes)][:1], expected.interval(0.8)[1][:1])
    with pytest.raises(
        ValueError, match="no forecast of 'a' for 60, which the other nodes' forecasts do not determine"
    ):
        cc.frames.reconcile(frame.query("unique_id not in ('a', 'b')"), TREE, "ols")


def test_bounds_hold_means_and_quantiles_in_frames(rng):
    frame, fitted = long(PAIR, 30, m=[[12.0, 4, 5]]), long(PAIR, 0, y=np.ones((30, 3)), m=rng.normal(size=(30, 3)))
    out = cc.frames.reconcile(frame, PAIR, "ols", fitted=fitted, level=[95], bounds={"total": (9.5, 10)})
    assert_allclose(out["m/ols"], [10, 4.5, 5.5])
    assert_array_equal(out.loc[0, ["m/ols-lo-95", "m/ols-hi-95"]], [9.5, 10])
    with pytest.raises(TypeError, match="name the arguments after the method"):
        cc.frames.reconcile(frame, PAIR, "ols", fitted)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("method", ["mint_shrink", "mint_cov", "wls_var", "wls_level", *RULES[1:]])
def test_each_of_many_cutoffs_gets_the_fit_on_its_own_past(method, center, rng):
    base, _, outcome = stream(TREE, 4300)
    base[:, 2] += 1000  # a bias, which sums of powers must not lose their precision to
    base[rng.random(base.shape) < 0.01] = outcome[100:102] = base[:, 1] = outcome[4210, 3] = np.nan
    base[4050:, 2:] = np.nan_to_num(base[4050:, 2:], nan=50)
    base[4050:, 0], base[4250, 4] = 250, np.nan
    options = {"method": "top_down", "proportions": method} if method in RULES else {"method": method, "center": center}
    frame = long(TREE, 4050, m=base[4050::10]).assign(ds=lambda f: 4050 + 10 * (f["ds"] - 4050))
    out = cc.frames.reconcile(
        frame.assign(cutoff=frame["ds"] - 1), TREE, fitted=long(TREE, 0, y=outcome, m=base), **options
    )
    for mean, time in zip(out.iloc[:, -1].to_numpy().reshape(-1, 8), range(4050, 4300, 10), strict=True):
        past = {"history": outcome[:time]} if method in RULES else {"residuals": (outcome - base)[:time]}
        assert_allclose(mean, cc.reconcile(base[time], TREE, **past, **options).mean, rtol=1e-8)


def test_a_far_quantile_is_the_gaussians(rng):
    frame, fitted = long(PAIR, 30, m=[[-9.0, -4, -5]]), long(PAIR, 0, y=-np.ones((30, 3)), m=rng.normal(size=(30, 3)))
    mean, far, near = cc.frames.reconcile(frame, PAIR, fitted=fitted, quantiles=[1e-40, 0.1]).iloc[0, 3:]
    assert (far - mean) / (near - mean) == pytest.approx(ndtri(1e-40) / ndtri(0.1))


def test_uneven_times_are_named_unless_each_is_declared_a_step(rng):
    walks = TREE.aggregate(rng.normal(size=(64, 5)).cumsum(axis=0))
    frame, fitted = backtest(TREE, walks, lambda t, _: walks[t], [60], [1, 2, 3])
    expected = widths(cc.frames.reconcile(frame, TREE, fitted=fitted, level=[95]))
    times = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(1, 10**6, 64).cumsum(), "s")
    frame, fitted = frame.assign(ds=times[frame["ds"]], cutoff=times[60]), fitted.assign(ds=times[fitted["ds"]])
    with pytest.raises(ValueError, match="give the step of time with freq"):
        cc.frames.reconcile(frame, TREE, fitted=fitted, level=[95])
    assert_allclose(widths(cc.frames.reconcile(frame, TREE, fitted=fitted, level=[95], freq="irregular")), expected)
