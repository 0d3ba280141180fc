"""The online calibrators."""

import pickle

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc
from benches import streams
from benches.synthetic import TREE, stream
from tests.twins import assert_close, assert_coherent


def covered(f, outcome, level=0.9):
    lower, upper = f.interval(level)
    return (lower <= outcome) & (outcome <= upper)


def around(truth, leaves, rng, **settings):
    """(forecast, outcome) for base forecasts that are near the leaves' true means."""
    base = TREE.aggregate(truth[1:]) * (1 + 0.005 * rng.normal(size=(len(truth) - 1, 8)))
    return cc.OnlineReconciler(TREE, **settings).run(base, leaves[:-1]), TREE.aggregate(leaves[1:])


def test_series_that_grow_with_their_errors(rng):
    truth = np.outer(50 * 1.25 ** (np.arange(145) / 12), np.ones(5))
    runs = [covered(*around(truth, truth * (1 + 0.05 * rng.normal(size=truth.shape)), rng))[12:] for _ in range(10)]
    assert np.mean(runs) == pytest.approx(0.9, abs=0.015)


def test_a_saturday_three_times_as_noisy(rng):
    truth, day = np.full((2101, 5), 50.0), np.arange(2101) % 7
    hits = covered(
        *around(truth, truth + np.where(day == 5, 3, 1)[:, None] * rng.normal(size=truth.shape), rng, season=7)
    )
    assert_allclose([hits[140:][day[141:] == each].mean() for each in range(7)], 0.9, atol=0.03)


def test_heat_load_at_each_hour_of_the_day(data):
    heat = streams.MAIN["heat"]()
    hits = covered(heat.run(), heat.outcome)[:, 0, 7:]
    hour = np.add.outer(np.arange(len(hits)), np.arange(24)).ravel() % 24
    assert_allclose(np.bincount(hour, hits.ravel()) / np.bincount(hour), 0.9, atol=0.03)


def test_skew_and_tails_are_learned(rng):
    truth, q = np.full((6001, 5), 50.0), [0.025, 0.25, 0.5, 0.9, 0.975]
    f, _ = around(
        truth, truth + rng.exponential(size=truth.shape) - 1, rng, strength=1e6, prior="bottom_up", forgetting=1
    )
    assert_allclose(f.quantile(q)[:, 3000:, 3:].mean(axis=(1, 2)) - 49, scipy.stats.expon.ppf(q), rtol=0.05, atol=0.4)
    light, heavy = (around(truth, truth + noise, rng)[0] for noise in rng.standard_t([[[1e9]], [[4]]], (2, 6001, 5)))
    assert np.median(heavy.degrees_of_freedom[500:, 3:]) < 6 < 15 < np.median(light.degrees_of_freedom[500:, 3:])
    assert_allclose([light.variance[500:, 3:].mean(), heavy.variance[500:, 3:].mean()], [1.06, 2.06], rtol=0.15)


def test_quantiles_never_cross_however_far_out(rng):
    q = [1e-300, 1e-40, 1e-6, 0.004999, 0.005, *np.linspace(0.01, 0.99, 50), 0.995, 0.995001, 1 - 1e-12]
    _, observed, outcome = stream(TREE, 300)
    base = outcome + rng.standard_cauchy(outcome.shape).round()
    quantiles = cc.OnlineReconciler(TREE).run(base - 1000, observed - 1000).quantile(q)[:, 1:]
    assert np.isfinite(quantiles).all()
    assert (np.diff(quantiles, axis=0) >= 0).all()


@pytest.mark.parametrize("q", [1e-300, 1e-40, 0.01, 0.5, 0.9, 1 - 1e-12])
def test_plain_quantiles_are_gaussian(q):
    base, observed, _ = stream(TREE, 20)
    f = cc.OnlineReconciler(TREE, intervals="plain").run(base, observed)[1:]
    assert_close(f.quantile(q), scipy.stats.norm.ppf(q, f.mean, np.sqrt(f.variance)), 1e-13)
    assert np.isinf(f.degrees_of_freedom).all()


def test_only_series_that_have_never_been_negative_stop_at_zero(rng):
    leaves = np.column_stack([rng.poisson(0.3, (301, 4)), rng.normal(size=301)])
    f, outcome = around(np.tile([0.3] * 4 + [0], (301, 1)), leaves, rng)
    lowest = f.quantile(0.01)[20:]
    assert_array_equal(lowest[:, [1, 3, 4, 5, 6]], 0)
    assert (lowest[:, [2, 7]] < 0).all()
    assert covered(f, outcome).mean() > 0.89


def test_a_forecast_that_is_exact_but_for_rounding_counts_as_exact(rng):
    leaves = rng.poisson(20, (100, 5)).astype(float)
    base = TREE.aggregate(np.full((100, 5), 20.0))
    exact, rounded = (cc.OnlineReconciler(TREE).run(base, values) for values in (leaves, np.nextafter(leaves, 99)))
    assert_allclose(rounded.variance, exact.variance, rtol=1e-9)


def test_base_quantiles_give_the_first_interval_and_move_with_the_mean():
    base, observed, _ = stream(TREE, 1)
    f = cc.OnlineReconciler(TREE).step(base[0], observed[0], base_quantiles={0.1: base[0] - 1, 0.9: base[0] + 4})
    assert_close(np.array(f.interval(0.8)), [f.mean - 1, f.mean + 4])


def test_base_quantiles_count_as_far_as_they_have_earned(rng):
    deviation = np.exp(rng.normal(size=(2001, 1)))
    leaves = 500 + deviation * rng.normal(size=(2001, 5))
    base, outcome = np.tile(TREE.aggregate(np.full(5, 500)), (2000, 1)), TREE.aggregate(leaves[1:])
    true = deviation[1:] * np.sqrt(TREE.aggregate(np.ones(5)))

    def loss(stated):
        quantiles = None if stated is None else {0.1: base - 1.28 * stated, 0.9: base + 1.28 * stated}
        f = cc.OnlineReconciler(TREE).run(base, leaves[:-1], base_quantiles=quantiles)
        assert covered(f, outcome)[500:].mean() == pytest.approx(0.9, abs=0.015)
        misses = (outcome - f.quantile(0.9))[500:]
        return np.maximum(0.9 * misses, -0.1 * misses).mean()

    assert loss(true) < 0.7 * loss(None)
    assert loss(0.5 * true) < 0.75 * loss(None)
    assert loss(true[::-1]) < 1.02 * loss(None)


def test_quantiles_may_start_late_and_change():
    base, observed, _ = stream(TREE, 60, delay=3)
    above = np.where(np.arange(60)[:, None] // 20 == 1, base + 2, np.nan)
    whole, parts = (cc.OnlineReconciler(TREE, 3) for _ in range(2))
    f = whole.run(base, observed, base_quantiles={0.9: above})
    for rows, quantiles in ((slice(20), None), (slice(20, 40), {0.9: above[20:40]}), (slice(40, 60), {})):
        assert_array_equal(parts.run(base[rows], observed[rows], base_quantiles=quantiles).variance, f.variance[rows])
    with pytest.raises(ValueError, match="no use for base_quantiles"):
        cc.OnlineReconciler(TREE, intervals="plain").run(base, observed, base_quantiles={0.9: above})


@pytest.mark.parametrize("intervals", ["calibrated", "plain"])
def test_leaves_whose_errors_cancel(intervals, rng):
    h, noise = cc.Hierarchy.from_matrix(np.ones((1, 20))), rng.normal(size=(501, 20))
    leaves = 50 + noise - 0.95 * noise.mean(axis=1, keepdims=True)
    base = h.aggregate(np.full((500, 20), 50))
    results = []
    for full_covariance in (False, True):
        r = cc.OnlineReconciler(h, full_covariance=full_covariance, intervals=intervals)
        r.run(base[:-1], leaves[:-2])
        results.append(f := r.step(base[-1], leaves[-2]))
    assert_array_equal(results[0].variance, f.variance)
    assert_array_equal(results[0].quantile(0.9), f.quantile(0.9))
    assert_allclose(f.covariance().diagonal(), f.variance, rtol=1e-9)
    samples = f.sample(40_000, rng=0)
    assert_coherent(h, samples)
    assert_allclose(samples.var(axis=0), f.variance, rtol=0.05)


def test_variances_that_cannot_add_up_are_met_halfway():
    h = cc.Hierarchy.from_edges({"parent": ["only child"]})
    r, base = cc.OnlineReconciler(h, full_covariance=True), np.array([5.0, 5.0])
    f = r.step(base, [5.0], base_quantiles={0.9: base + np.array([1, 4])})
    assert_allclose(f.covariance(), np.sqrt(f.variance.prod()), rtol=1e-4)


def test_a_forecast_can_be_indexed_and_pickled():
    base, observed, _ = stream(TREE, 10)
    f = cc.OnlineReconciler(TREE, [1, 2]).run(np.stack([base, base], axis=1), observed)
    part = pickle.loads(pickle.dumps(f))[3:, 1]
    assert_array_equal(part.quantile(0.9), f.quantile(0.9)[3:, 1])
    assert_array_equal(part.variance, f.variance[3:, 1])
