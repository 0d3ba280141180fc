import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc
from benches.synthetic import DAY, TREE, random_hierarchy, stream
from tests import twins
from tests.twins import assert_close, assert_coherent

PAIR = cc.Hierarchy.from_edges({"total": ["a", "b"]})
FIXED = {"forgetting": 0.99, "strength": 2.0}
SETTINGS = [{}, FIXED, {"forgetting": 0.99, "strength": "mint"}, {"forgetting": 0.99, "strength": 0}, {"window": 10}]
each_setting = pytest.mark.parametrize("settings", SETTINGS, ids=str)
pytestmark = pytest.mark.usefixtures("isa")


@each_setting
def test_zeros_stay_zero(settings):
    f = cc.OnlineReconciler(PAIR, **settings).run(np.zeros((20, 3)), np.zeros((20, 2)))
    assert_array_equal(f.mean, 0)
    assert_array_equal(np.array(f.interval(0.9))[:, 1:], 0)


@each_setting
def test_an_exact_leaf_does_not_move(settings):
    base, observed, outcome = stream(TREE, 60)
    base[:, 4] = outcome[:, 4]
    f = cc.OnlineReconciler(TREE, **settings).run(base, observed)
    assert_coherent(TREE, f.mean)
    assert_allclose(f.mean[1:, 4], base[1:, 4], rtol=1e-12)  # from the first outcome on


@each_setting
def test_coherent_forecasts_come_back_unchanged(settings):
    base, observed, _ = stream(TREE, 60)
    base = TREE.aggregate(base[:, 3:].round())
    assert_array_equal(cc.OnlineReconciler(TREE, **settings).run(base, observed).mean, base)


@each_setting
def test_nodes_with_the_same_leaves_get_one_value(settings):
    h = cc.Hierarchy.from_matrix([[1, 1], [1, 1], [1, 0]])
    base, observed, _ = stream(h, 40)
    base[:, 1] = base[:, 0]
    mean = cc.OnlineReconciler(h, **settings).run(base, observed).mean
    assert_coherent(h, mean)
    assert_array_equal(mean[:, [0, 2]], mean[:, [1, 3]])


@each_setting
@pytest.mark.parametrize("h", [DAY, random_hierarchy(100, 30)])
def test_few_and_collinear_rows_give_no_negative_variance(h, settings):
    base, observed, _ = stream(h, 40)
    base[:30] = base[0]
    f = cc.OnlineReconciler(h, **settings).run(base, observed)
    assert_coherent(h, f.mean)
    assert (f.variance[h.period :] >= 0).all()


@pytest.mark.parametrize("settings", SETTINGS[:3], ids=str)
@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_the_unit_does_not_matter(settings, unit):
    base, observed, _ = stream(TREE, 200)
    plain, scaled = (cc.OnlineReconciler(TREE, **settings).run(u * base, u * observed) for u in (1, unit))
    assert_close(scaled.mean / unit, plain.mean, 1e-11)
    assert_close(scaled.variance / unit**2, plain.variance)


def test_float32_input_is_added_in_float64():
    assert cc.OnlineReconciler(PAIR).step(np.float32([np.nan, 2**24, 1]), None).mean[0] == 2**24 + 1


@pytest.mark.parametrize("settings", [{"strength": 1}, {"prior": cc.Prior(0.0)}, {}], ids=str)
def test_learning_resumes_after_a_long_idle_spell(settings):
    base, observed, outcome = stream(TREE, 300)
    r = cc.OnlineReconciler(TREE, forgetting=0.9, **settings)
    r.run(base, observed)
    idle = r.run(np.tile(TREE.aggregate(np.ones(5)), (100_000, 1)), np.ones((100_000, 5)))
    assert np.isfinite(idle.variance).all()
    state = r._engine.states[0]
    assert not ((state != 0) & (abs(state) < np.finfo(float).tiny)).any()
    f, fresh = r.run(base, observed), cc.OnlineReconciler(TREE, forgetting=0.9, **settings).run(base, observed)
    assert np.std((f.mean - outcome)[200:]) < 1.05 * np.std((fresh.mean - outcome)[200:])


@pytest.mark.parametrize("settings", [{}, {"forgetting": 0.995, "strength": 3}], ids=str)
@pytest.mark.parametrize("residue", [0, 1e-14])
@pytest.mark.parametrize("idle", [slice(0, 4000), slice(500, 4000), slice(3700, 4000)], ids=str)
def test_intervals_cover_again_soon_after_an_idle_subtree_wakes(settings, residue, idle, rng):
    covered = []
    for seed in range(8):
        base, observed, outcome = stream(TREE, 4300, seed=seed)
        west = [2, 6, 7]
        base[idle, west] = outcome[idle][:, west] * (1 + residue * rng.normal(size=base[idle, west].shape))
        lower, upper = cc.OnlineReconciler(TREE, **settings).run(base, observed).interval(0.9)
        covered.append(((lower <= outcome) & (outcome <= upper))[4100:, west])
    assert np.mean(covered) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("h", [TREE, DAY], ids=["tree", "day"])
@pytest.mark.parametrize("tick", [1, 5, 30, 1000])
def test_one_wild_reading_leaves_no_lasting_trace(h, tick):
    base, observed, outcome = stream(h, 2000)
    clean = cc.OnlineReconciler(h).run(base, observed)
    observed = observed.copy()
    observed.reshape(2000, -1)[tick, 0] *= 1000
    base[tick : tick + 3, [0, len(h.nodes) - len(h.leaves)]] *= 300  # base models carry it for a while
    f, later = cc.OnlineReconciler(h).run(base, observed), slice(tick + 400, tick + 900)
    assert np.std((f.mean - outcome)[later]) < 1.02 * np.std((clean.mean - outcome)[later])
    assert_allclose(np.sqrt(f.variance[later]).mean(axis=0), np.sqrt(clean.variance[later]).mean(axis=0), rtol=0.15)


@pytest.mark.parametrize("h", [TREE, DAY], ids=["tree", "day"])
def test_a_meter_that_was_wrong_for_long_enough_to_be_believed_is_forgotten_too(h):
    base, observed, outcome = stream(h, 4000)
    clean, observed = cc.OnlineReconciler(h).run(base, observed)[3600:], observed.copy()
    observed.reshape(4000, -1)[3000:3100, 0] *= 1000
    f = cc.OnlineReconciler(h).run(base, observed)[3600:]
    assert np.std(f.mean - outcome[3600:]) < 1.03 * np.std(clean.mean - outcome[3600:])
    assert coverage_of(f, outcome[3600:]).mean() == pytest.approx(0.9, abs=0.05)


def test_a_lasting_change_is_learned():
    base, observed, outcome = stream(TREE, 800)
    base[500:, 3] += 1e4
    f = cc.OnlineReconciler(TREE).run(base, observed)
    assert np.std((f.mean - outcome)[560:, 3]) < 20


def test_a_missing_observation_leaves_that_leafs_weights_and_variance_alone():
    base, observed, _ = stream(TREE, 101)
    r = cc.OnlineReconciler(TREE, forgetting=1, prior=cc.Prior(1.0))
    r.run(base[:100], observed[:100])
    before = r.weights()
    r.step(base[100], np.r_[np.nan, observed[100, 1:]])
    after = r.weights()
    assert_close(after.theta[:, 0], before.theta[:, 0], 1e-12)
    assert after.leaf_variance[0] == before.leaf_variance[0]
    assert (after.theta[:, 1:] != before.theta[:, 1:]).all()


def test_a_series_with_a_quarter_of_its_outcomes_is_not_trusted_more(rng):
    base, observed, _ = stream(TREE, 4000)
    full = cc.OnlineReconciler(TREE).run(base, observed)
    observed[rng.random(4000) < 0.75, 0] = np.nan
    f = cc.OnlineReconciler(TREE).run(base, observed)
    assert_allclose(f.variance[2000:].mean(axis=0), full.variance[2000:].mean(axis=0), rtol=0.15)


@pytest.mark.parametrize("settings", [{}, {"forgetting": 0.99, "strength": 3}], ids=str)
def test_wild_forecasts_elsewhere_do_not_ruin_a_leaf_that_is_no_longer_observed(settings, rng):
    h = cc.Hierarchy.from_matrix(np.kron(np.eye(18), [1, 1]))
    for seed in range(4):
        base, observed, outcome = stream(h, 3000, seed=seed)
        wild = rng.random(base.shape) < 0.002
        base[wild] *= 100
        base[rng.random(base.shape) < 0.02] = observed[20:, 0] = np.nan
        f, calm = cc.OnlineReconciler(h, **settings).run(base, observed), ~wild.any(axis=1)
        reconciled, given = (np.nanmean((values - outcome)[calm, 18][100:] ** 2) for values in (f.mean, base))
        assert reconciled < 1.1 * given


def test_a_missing_aggregate_forecast_carries_no_information():
    base, observed, _ = stream(TREE, 80)
    smaller = cc.Hierarchy.from_matrix(twins.parts(TREE)[0][[0, 2]])
    without = cc.OnlineReconciler(smaller, **FIXED).run(np.delete(base, 1, axis=1), observed)
    base[:, 1] = np.nan
    f = cc.OnlineReconciler(TREE, **FIXED).run(base, observed)
    assert_coherent(TREE, f.mean)
    assert_close(np.delete(f.mean, 1, axis=1), without.mean, 1e-12)


def test_a_missing_leaf_forecast_reaches_only_its_ancestors():
    base, observed, _ = stream(TREE, 30)
    base[20, 6] = np.nan
    f = cc.OnlineReconciler(TREE).run(base, observed)
    assert np.argwhere(np.isnan(f.mean)).tolist() == [[20, 0], [20, 2], [20, 6]]
    assert_array_equal(np.isnan(f.variance[1:]), np.isnan(f.mean[1:]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b, o: b.__setitem__((7, 2), np.inf) or (b, o, {}), "base holds inf at tick 7 .* node 'west'"),
        (lambda b, o: o.__setitem__((9, 1), -np.inf) or (b, o, {}), "observed holds -inf at tick 9 .* node 'b'"),
        (lambda b, o: (b * 1e200, o, {}), "within 1e\\+60"),
        (lambda b, o: (b[:, 1:], o, {}), r"base has shape \(10, 7\).*\(ticks, 8\)"),
        (lambda b, o: (b[0], o[0], {}), "use step"),
        (lambda b, o: (b, b, {}), r"observed has shape \(10, 8\), but must be \(10, 5\)"),
        (lambda b, o: (b, o[1:], {}), r"must be \(10, 5\)"),
        (lambda b, o: (b, o, {"row_variance": 0}), "row_variance must be positive"),
        (lambda b, o: (b, o, {"regressors": np.ones(10)}), "had 0 regressors"),
        (lambda b, o: (b, o, {"out": b}), "earlier result"),
        (lambda b, o: (b, o, {"base_quantiles": {90: b}}), "between 0 and 1"),
        (lambda b, o: (b, o, {"base_quantiles": {0.9: o}}), "like base"),
        (lambda b, o: (b, o, {"base_quantiles": {0.9: b + np.inf}}), r"base_quantiles\[0.9\] holds inf at tick 0"),
        (lambda b, o: (b, o, {"base_quantiles": [b]}), "map probabilities"),
        (lambda b, o: (b.astype(str), o, {}), "real numbers"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(spoil, message):
    base, observed, _ = stream(TREE, 10)
    r = cc.OnlineReconciler(TREE)
    r.run(base, observed)
    before = pickle.dumps(r)
    base, observed, options = spoil(base, observed)
    with pytest.raises((ValueError, TypeError), match=message):
        r.run(base, observed, **options)
    assert pickle.dumps(r) == before


@pytest.mark.parametrize(
    ("h", "settings", "message"),
    [
        (TREE, {"forgetting": 1.1}, "forgetting"),
        (TREE, {"horizon": 0}, "horizon"),
        (TREE, {"horizon": [1, 2], "strength": [1]}, "needs 2"),
        (TREE, {"prior": cc.Prior(np.eye(2))}, r"need \(3, 3\)"),
        (TREE, {"prior": cc.Prior(1), "strength": 2}, "own strength"),
        (TREE, {"horizon": 10**9}, "GiB"),
        (DAY, {"horizon": 24}, "leave horizon alone"),
        (TREE, {"lead": 1}, "temporal"),
        (TREE, {"intervals": "wide"}, "'calibrated', 'plain'"),
        (TREE, {"season": 10**9}, "GiB"),
        (TREE, {"fixed": ["total", "east", "west"]}, "follows from the other fixed"),
    ],
)
def test_bad_settings_are_named(h, settings, message):
    with pytest.raises(ValueError, match=message):
        cc.OnlineReconciler(h, **settings)


def coverage_of(f, outcome, level=0.9):
    lower, upper = f.interval(level)
    return (lower <= outcome) & (outcome <= upper)


@pytest.mark.parametrize("rate", [0.005, 0.2])
def test_spikes_that_keep_coming_back_are_learned(rate, rng):
    leaves = 10 + 0.1 * rng.normal(size=(5001, 2)) + 10 * (rng.random((5001, 1)) < rate)
    outcome = PAIR.aggregate(leaves[1:])
    base = np.column_stack([outcome[:, 0] + 0.1 * rng.normal(size=5000), np.full((5000, 2), 10)])
    f = cc.OnlineReconciler(PAIR).run(base, leaves[:-1])
    assert np.std((f.mean - outcome)[3000:, 0]) < 0.15


@pytest.mark.parametrize("rate", [0.01, 0.02])
def test_intermittent_counts_keep_their_variance(rate, rng):
    leaves = 1.0 * (rng.random((20_001, 2)) < rate)
    f = cc.OnlineReconciler(PAIR).run(rate * rng.uniform(0.8, 1.2, (20_000, 3)) * [2, 1, 1], leaves[:-1])
    assert_allclose(f.variance[2000:].mean(axis=0), PAIR.aggregate(leaves).var(axis=0), rtol=0.35)


def test_dark_nights_do_not_narrow_the_days_intervals():
    base, observed, outcome = stream(TREE, 3000)
    day = np.arange(3001)[:, None] % 24 >= 12
    f = cc.OnlineReconciler(TREE).run(base * day[1:], observed * day[:-1])
    assert coverage_of(f, outcome)[500:][day[501:, 0]].mean() == pytest.approx(0.9, abs=0.02)


def test_scattered_missing_observations_do_not_inflate_an_aggregates_variance(rng):
    h = cc.Hierarchy.from_matrix(np.ones((1, 100)))
    leaves = rng.normal(size=(10_001, 100))
    outcome = h.aggregate(leaves[1:])
    observed = np.where(rng.random((10_000, 100)) < 0.02, np.nan, leaves[:-1])
    f = cc.OnlineReconciler(h).run(outcome + rng.normal(size=outcome.shape), observed)
    assert f.variance[6000:, 0].mean() == pytest.approx(np.var((f.mean - outcome)[6000:, 0]), rel=0.2)


def test_leaves_that_never_report_together_still_give_their_total_a_variance():
    base, observed, _ = stream(PAIR, 200)
    observed[::2, 0] = observed[1::2, 1] = np.nan
    assert np.isfinite(cc.OnlineReconciler(PAIR).run(base, observed).variance[60:]).all()


def test_intervals_widen_on_the_ticks_that_lack_a_good_forecast(rng):
    _, observed, outcome = stream(PAIR, 40_000)
    base, missing = outcome + rng.normal(size=(40_000, 3)) * [0.1, 1, 1], rng.random(40_000) < 0.05
    base[missing, 0] = np.nan
    covered = coverage_of(cc.OnlineReconciler(PAIR).run(base, observed), outcome)[1000:, 0]
    assert_allclose([covered[missing[1000:]].mean(), covered[~missing[1000:]].mean()], 0.9, atol=0.04)


def test_empty_ticks_between_forecasts_change_nothing():
    base, observed, _ = stream(TREE, 200, delay=2)
    spaced = np.full((600, 8), np.nan)
    spaced[::3] = base
    f = cc.OnlineReconciler(TREE, horizon=6).run(spaced, np.repeat(observed, 3, axis=0))
    assert_array_equal(f.variance[::3], cc.OnlineReconciler(TREE, horizon=2).run(base, observed).variance)


def test_a_fleet_flags_a_bad_observation_through_the_two_halves():
    r = cc.OnlineReconciler(PAIR, batch=2)
    for first in (np.inf, 1):
        r.observe([[first, 1], [1, 1]])
        assert r.issue(np.ones((2, 3))).skipped.tolist() == [first > 1, False]
