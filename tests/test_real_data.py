"""Published values and accuracy targets on public data, from the folder that COHERCAST_DATA names."""

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.stats
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import cohercast as cc
from benches.baselines import chunked_score, published_recursion
from benches.real_cases import CASES, numbers, zones_case


@pytest.fixture(scope="module")
def cases(data):
    return {name: build(data) for name, build in CASES.items()}


def test_means_equal_the_published_recursion_on_load(cases, isa):
    h, base, observed = cases["zones, 1 h"][:3]
    f = cc.OnlineReconciler(h, forgetting=0.995, prior=cc.Prior(precision=1.0)).run(base, observed)
    assert_allclose(
        f.mean, published_recursion(h.aggregation_matrix.toarray(), base, observed, 1, 0.995, 1.0)[0], rtol=1e-8
    )


@pytest.mark.parametrize("name", list(CASES)[:3])
def test_default_intervals_cover_and_are_sharp(cases, name):
    case = cases[name]
    f, delay, later = case.run(), case.horizon * case.hierarchy.period, slice(case.skip, None)
    table = cc.coverage(f, case.outcome, case.skip, (0.8, 0.9, 0.95))
    assert abs(table["coverage"] - table["nominal"]).max() < 0.02

    leaves = np.roll(case.outcome[:, -len(case.hierarchy.leaves) :], delay, axis=0)
    mean, variance = published_recursion(
        case.hierarchy.aggregation_matrix.toarray(), case.base, leaves, delay, 0.995, 1.0
    )
    for level in (0.8, 0.9, 0.95):
        half = scipy.stats.norm.ppf((1 + level) / 2) * np.sqrt(variance)
        ours, published = (
            (upper - lower + 2 / (1 - level) * np.maximum(0, np.maximum(lower - case.outcome, case.outcome - upper)))[
                later
            ].mean()
            for lower, upper in (f.interval(level), (mean - half, mean + half))
        )
        assert ours < 1.01 * published


def test_the_spike_in_californias_raw_load_passes(data):
    raw = pd.read_csv(data / "load_california_raw.csv").iloc[:, 2:7]
    clean = raw.where((raw > 0) & (raw < 4 * raw.median())).interpolate().bfill().to_numpy()
    spike, spiked = int(raw.iloc[:, 0].argmax()), clean.copy()
    spiked[spike, 0] = raw.iloc[spike, 0]
    later, errors, widths = slice(spike - 7169 + 300, spike - 7169 + 600), [], []
    for load in (spiked, clean):
        case = zones_case(load, 1, train=7000)
        f = case.run()
        errors.append((case.outcome - f.mean)[later].std(axis=0))
        widths.append(np.sqrt(f.variance[later]).mean(axis=0))
    assert_allclose(*errors, rtol=0.02)
    assert_allclose(*widths, rtol=0.1)


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (96, [0.4219, 0.3542, 0.2915]),
        (192, [0.3797, 0.4174, 0.2658]),
        (336, [0.3684, 0.4039, 0.2686]),
        (720, [0.3892, 0.4126, 0.2654]),
    ],
)
def test_etth1_gives_the_papers_values(data, length, expected):
    values = numbers(data / "ETTh1.csv")
    test = ((values - values[:8640].mean(axis=0)) / values[:8640].std(axis=0))[11520 - length : 14400]
    windows = sliding_window_view(test, 2 * length, axis=0)
    s = cc.score(windows[..., :length], windows[..., length:], axis=-1)
    assert_allclose([s.coherent_share.mean(), s.mse_bound.mean(), s.scp.mean()], expected, atol=5e-5)
    assert_allclose(
        s.mse_bound[::9, 6], chunked_score(windows[::9, 6, :length], windows[::9, 6, length:])["mse_bound"], rtol=1e-9
    )
    assert_allclose(cc.scan(test, length).mse_bound, s.mse_bound, rtol=1e-9)


def test_foreco_mint_shrink(data):
    table, e = pd.read_csv(data / "foreco_cs_mint_shrink.csv"), pd.read_csv(data / "foreco_cs_residuals.csv")
    f = cc.reconcile(table.filter(like="base"), cc.Hierarchy.from_matrix([[1, 1]]), residuals=e)
    assert_allclose(f.mean, table.filter(like="reconciled"), rtol=1e-9)
    assert f.reconciler.intensity == pytest.approx(0.0901103643)


def test_foreco_temporal_wls(data):
    table, e = pd.read_csv(data / "foreco_te_wlsv.csv"), pd.read_csv(data / "foreco_te_residuals.csv")
    residuals = np.hstack([e.residual[e.k == k].to_numpy().reshape(6, -1) for k in (12, 3, 1)])
    f = cc.reconcile(table.filter(like="base"), cc.Hierarchy.temporal([12, 3, 1]), "wls_level", residuals)
    assert_allclose(f.mean, table.filter(like="reconciled"), rtol=1e-9)


@pytest.mark.parametrize("method", ["ols", "wls_struct", "wls_var", "wls_level", "mint_cov", "mint_shrink"])
def test_national_accounts_meet_their_constraints(data, method, rng):
    constraints, values = pd.read_csv(data / "itagdp_constraints.csv"), numbers(data / "itagdp.csv")
    base = values * (1 + 0.02 * rng.normal(size=values.shape))
    h = cc.Hierarchy.from_constraints(constraints, constraints.columns)
    mean = cc.reconcile(base[60:], h, method, (values - base)[:60]).mean
    assert abs(mean @ constraints.to_numpy().T).max() < 1e-8
    assert np.linalg.norm(mean - values[60:]) < np.linalg.norm((base - values)[60:])


def test_crossing_the_tourism_keys_gives_555_nodes(data):
    places = [["state"], ["state", "zone"], ["state", "zone", "region"]]
    levels = [*places, ["purpose"], *([*place, "purpose"] for place in places)]
    assert len(cc.Hierarchy.from_keys(pd.read_csv(data / "tourism_keys.csv"), levels).nodes) == 555
