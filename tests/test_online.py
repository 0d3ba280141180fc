"""The recursion against independent statements of it."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc
from benches.baselines import lean_recursion, looped_recursion, published_recursion
from benches.synthetic import DAY, TREE, random_hierarchy, stream
from tests import twins
from tests.twins import assert_close, assert_coherent, assert_identical

pytestmark = pytest.mark.usefixtures("isa")
FIXED = {"forgetting": 0.99, "strength": 2.0}


@pytest.mark.parametrize("k", [*range(1, 19), 37, 101])
def test_means_equal_the_published_recursion_at_every_small_size(k):
    h, delay = random_hierarchy(k, k + k % 5, seed=k), 1 + k % 3
    base, observed, _ = stream(h, 60, delay)
    f = cc.OnlineReconciler(h, delay, 0.98, prior=cc.Prior(precision=2.0)).run(base, observed)
    assert_allclose(f.mean, published_recursion(twins.parts(h)[0], base, observed, delay, 0.98, 2.0)[0], rtol=1e-9)


def test_the_baselines_that_are_timed_give_the_published_numbers():
    base, observed, _ = stream(TREE, 40, 2)
    expected, *others = (
        form(twins.parts(TREE)[0], base, observed, 2, 0.98, 2.0)
        for form in (published_recursion, lean_recursion, looped_recursion)
    )
    assert_allclose(others, [expected] * 2, rtol=1e-10)


@pytest.mark.parametrize("window", [None, 500])
@pytest.mark.parametrize("prior", ["variance", "bottom_up", "given"])
def test_the_recursion_equals_one_weighted_ridge_solve(prior, window, rng):
    base, observed, outcome = stream(TREE, 90, delay=3)
    extra, u = np.column_stack([np.ones(90), rng.normal(size=90)]), rng.uniform(0.5, 2, 90)
    root = rng.normal(size=(5, 5))
    settings = (
        {"prior": cc.Prior(root @ root.T, rng.normal(size=(5, 5)))}
        if prior == "given"
        else {"prior": prior, "strength": 2}
    )
    r = cc.OnlineReconciler(TREE, 3, 0.97, window=window, intervals="plain", **settings)
    f = r.run(base, observed, regressors=extra, row_variance=u)
    theta, psi = twins.one_shot(TREE, base[:-3], outcome[:-3], 0.97, regressors=extra[:-3], u=u[:-3], **settings)
    assert_close(f.mean[-1], twins.corrected(TREE, base[-1], theta, extra[-1]), 1e-11)
    weights = r.weights()
    assert_close(weights.theta, theta)
    assert_close(weights.psi, psi)
    x = np.r_[base[-1, :3] - twins.parts(TREE)[0] @ base[-1, 3:], extra[-1]]
    coherent = r.predict(TREE.aggregate(base[-1, 3:]), regressors=[0, 0])
    assert_allclose(f.variance[-1] / coherent.variance, u[-1] + x @ psi @ x, rtol=1e-9)


@pytest.mark.parametrize("window", [None, 100])
def test_the_mint_prior_without_forgetting_is_batch_mint(window):
    base, observed, outcome = stream(TREE, 50)
    r = cc.OnlineReconciler(TREE, forgetting=1, strength="mint", window=window)
    f = r.run(base, observed)
    covariance, intensity = twins.shrunk_covariance((outcome - base)[:-1])
    assert_close(f.mean[-1], twins.gls_projection(TREE, covariance) @ base[-1])
    assert_close(r.weights().projection(), twins.gls_projection(TREE, covariance))
    assert r.tuning().strength == pytest.approx(49 * intensity / (1 - intensity))


@pytest.mark.parametrize(
    "h", [DAY, cc.Hierarchy.temporal([6, 3, 1], "mean"), TREE.cross(cc.Hierarchy.temporal([3, 1]))]
)
def test_temporal_hierarchies_keep_their_own_window(h):
    base, observed, outcome = stream(h, 120)
    f = cc.OnlineReconciler(h, **FIXED).run(base, observed)
    theta, _ = twins.one_shot(h, base[: -h.period], outcome[: -h.period], **FIXED)
    assert_close(f.mean[-1], twins.corrected(h, base[-1], theta))


def test_a_lead_pairs_each_forecast_with_a_later_period():
    base, observed, outcome = stream(DAY, 130)
    f = cc.OnlineReconciler(DAY, lead=12, **FIXED).run(base[12:], observed[:-12])
    theta, _ = twins.one_shot(DAY, base[12:-36], outcome[12:-36], **FIXED)
    assert_close(f.mean[-1], twins.corrected(DAY, base[-1], theta))


def test_updating_once_in_n_ticks_learns_every_nth_row():
    base, observed, outcome = stream(DAY, 24 * 9 + 5)
    f = cc.OnlineReconciler(DAY, update_every=24, **FIXED).run(base, observed)
    theta, _ = twins.one_shot(DAY, base[:-24:24], outcome[:-24:24], **FIXED)
    assert_close(f.mean[-1], twins.corrected(DAY, base[-1], theta))


def test_each_horizon_has_its_own_delay_and_strength(rng):
    base, observed, _ = stream(TREE, 40)
    bases = base[:, None] + rng.normal(size=(40, 2, 8))
    f = cc.OnlineReconciler(TREE, [1, 4], 0.99, [9.0, 0.5]).run(bases, observed)
    for i, (horizon, strength) in enumerate([(1, 9.0), (4, 0.5)]):
        assert_array_equal(
            f.mean[:, i], cc.OnlineReconciler(TREE, horizon, 0.99, strength).run(bases[:, i], observed).mean
        )


def test_strength_may_differ_within_a_temporal_hierarchy():
    base, observed, _ = stream(DAY, 100)
    f = cc.OnlineReconciler(DAY, forgetting=0.99, strength=[50.0] * 6 + [0.5] * 18).run(base, observed)
    strong, weak = (cc.OnlineReconciler(DAY, forgetting=0.99, strength=s).run(base, observed).mean for s in (50, 0.5))
    assert_close(f.mean, DAY.aggregate(np.hstack([strong[:, 7:13], weak[:, 13:]])), 1e-12)


@pytest.mark.parametrize("settings", [{}, {"window": 50}, {"prior": "bottom_up"}, {"prior": cc.Prior(1.0)}], ids=str)
def test_the_defaults_weights_are_the_map_that_it_applied(settings):
    base, observed, _ = stream(TREE, 100)
    base[[50, 99], 3] *= 5
    r = cc.OnlineReconciler(TREE, **settings)
    for t in range(100):
        f = r.step(base[t], observed[t], regressors=[t % 2])
        assert_close(r.weights().apply(base[t], [t % 2]), f.mean, 1e-11)


def test_the_default_says_what_it_leans_on(rng):
    _, observed, outcome = stream(TREE, 1000)

    def tuning(base):
        r = cc.OnlineReconciler(TREE)
        r.run(base, observed)
        assert sum(r.tuning().shares.values()) == pytest.approx(1)
        return r.tuning()

    noise = rng.normal(size=outcome.shape)
    shared = tuning(outcome + rng.normal(size=(1000, 1)) * rng.normal(size=8) * 10 + 0.1 * noise)
    assert shared.strength < 2 < 20 < tuning(outcome + noise).strength
    assert re.match(r"Tuning\(\d+% weights learned from recent ticks", repr(shared))
    spike = outcome + noise
    spike[-1, 3] *= 100
    assert tuning(spike).shares["size-aware projection"] > 0.99


def test_intervals_cover_on_gaussian_data_with_many_aggregates():
    h = cc.Hierarchy.temporal([24, 12, 8, 6, 4, 3, 2, 1])
    h = cc.Hierarchy.from_matrix(h.aggregation_matrix)
    base, observed, outcome = stream(h, 3000)
    f = cc.OnlineReconciler(h, forgetting=0.99, prior=cc.Prior(1.0)).run(base, observed)
    assert np.isnan(f.variance[0]).all()
    for level in (0.8, 0.95):
        lower, upper = f.interval(level)
        assert ((lower < outcome) & (outcome < upper))[500:].mean() == pytest.approx(level, abs=0.015)


def test_full_covariance_is_coherent_and_samples_follow_it():
    base, observed, outcome = stream(TREE, 3000)
    r = cc.OnlineReconciler(TREE, forgetting=1, strength=1, full_covariance=True, intervals="plain")
    past = r.run(base[:-1], observed[:-1])
    f = r.step(base[-1], observed[-1])
    covariance, samples = f.covariance(), f.sample(100_000, rng=1)
    assert_close(covariance.diagonal(), f.variance, 1e-12)
    assert_close(covariance, np.cov((outcome[:-1] - past.mean)[20:].T), 0.1)
    assert_coherent(TREE, covariance)
    assert_coherent(TREE, samples)
    assert_close(np.cov(samples.T), covariance, 0.02)
    weights = r.weights()
    assert_close(weights.covariance()[:3, 3:6], weights.leaf_covariance[0, 1] * weights.psi)
    with pytest.raises(ValueError, match="not of run"):
        past.covariance()


def test_sparse_weights_solve_the_elastic_net():
    from sklearn.linear_model import ElasticNet

    base, observed, outcome = stream(TREE, 200)
    r = cc.OnlineReconciler(TREE, forgetting=1, strength=1)
    r.run(base, observed)
    x, y = (base[:, :3] - base[:, 3:] @ twins.parts(TREE)[0].T)[:-1], (outcome - base)[:-1, 3:]
    x_size, y_size = np.sqrt((x**2).mean(axis=0)), np.sqrt((y**2).mean(axis=0))
    peer = ElasticNet(0.15, l1_ratio=2 / 3, fit_intercept=False, tol=1e-14).fit(x / x_size, y / y_size)
    weights = r.sparse_weights(l1=0.1, l2=0.05)
    assert_close(weights.theta, peer.coef_.T * y_size / x_size[:, None], 1e-7)
    assert 0 < np.count_nonzero(weights.theta) < 15
    assert_coherent(TREE, weights.apply(base))


def test_nonnegative_output_adds_up():
    base, observed, _ = stream(TREE, 100)
    base, observed = base - TREE.aggregate(np.full(5, 50)), np.maximum(observed - 50, 0)
    f = cc.OnlineReconciler(TREE, nonnegative=True, **FIXED).run(base, observed)
    free = cc.OnlineReconciler(TREE, **FIXED).run(base, observed).mean
    assert (free < 0).any()
    assert_coherent(TREE, f.mean)
    assert_array_equal(f.mean[(free >= 0).all(axis=1)], free[(free >= 0).all(axis=1)])
    assert f.mean.min() == np.nanmin(f.interval(0.9)[0]) == 0


@pytest.mark.parametrize("settings", [{}, FIXED], ids=str)
def test_general_constraints_hold_in_the_callers_order(settings):
    matrix = np.array([[0, 1, 1, -1, 0], [0, 1, 1, 0, -1]])
    h = cc.Hierarchy.from_constraints(matrix)
    base, observed, _ = stream(h, 50)
    order = [1, 3, 0, 2, 4]
    f = cc.OnlineReconciler(h, **settings).run(base, observed, base_quantiles={0.9: base + np.arange(5)})
    in_order = cc.Hierarchy.from_matrix(h.aggregation_matrix, levels=np.take(h.level_labels, order))
    base, above = base[:, order], base[:, order] + order
    plain = cc.OnlineReconciler(in_order, **settings).run(base, observed, base_quantiles={0.9: above})
    assert_close(f.variance[:, order], plain.variance, 1e-13)
    assert_allclose(f.mean @ matrix.T, 0, atol=1e-12)


def test_a_system_too_large_for_the_cache_equals_one_ridge_solve():
    h = random_hierarchy(1470, 6)
    base, observed, outcome = stream(h, 4)
    f = cc.OnlineReconciler(h, forgetting=0.9, prior=cc.Prior(50.0), intervals="plain").run(base, observed)
    theta, _ = twins.one_shot(h, base[:-1], outcome[:-1], 0.9, prior=cc.Prior(50.0))
    assert_close(f.mean[-1], twins.corrected(h, base[-1], theta))


def test_halves_predict_and_out_agree_with_step():
    base, observed, _ = stream(DAY, 60)
    whole, halves = cc.OnlineReconciler(DAY), cc.OnlineReconciler(DAY)
    out = None
    for t in range(60):
        halves.observe(observed[t])
        predicted = halves.predict(base[t])
        out = whole.step(base[t], observed[t], out=out)
        assert_identical(out, predicted)
        assert_identical(out, halves.issue(base[t]))
    assert_array_equal(halves.predict(base[-2:]).mean[1], out.mean)
    with pytest.raises(RuntimeError, match="already issued"):
        halves.issue(base[0])
