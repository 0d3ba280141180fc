import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtri

import cohercast as cc
from benches.synthetic import TREE, grouped, stream
from tests.twins import assert_close, assert_coherent

PAIR = cc.Hierarchy.from_edges({"total": ["a", "b"]})
BASE, _, OUTCOME = stream(TREE, 90)
ERRORS = OUTCOME - BASE
BY_HORIZON = np.stack([ERRORS, 2 * ERRORS + np.roll(ERRORS, 1, axis=1), 3 * ERRORS], axis=1)
METHODS = {
    **{name: {"method": name} for name in ("bottom_up", "top_down", "ols", "wls_var", "mint_cov", "mint_shrink")},
    "middle_out": {"method": "middle_out", "level": "level 1"},
    "historical": {"method": "top_down", "proportions": "average_proportions", "history": OUTCOME[-40:]},
    "fixed and centred": {"fixed": ["east"], "center": True},
    "given": {"method": ERRORS.T @ ERRORS},
}


def with_gaps(residuals):
    residuals = residuals.copy()
    residuals[-1, 1:] = residuals[-2, 2:] = residuals[:10, 0] = residuals[20:50, :, 4] = np.nan
    return residuals


@pytest.mark.parametrize("residuals", [ERRORS, BY_HORIZON, with_gaps(BY_HORIZON)], ids=["plain", "horizons", "gaps"])
@pytest.mark.parametrize("name", METHODS)
def test_variance_covariance_samples_and_bootstrap_agree(name, residuals):
    f = cc.reconcile(BASE[:3] * [[1], [1], [1.5]] ** np.arange(8) ** 0.5, TREE, residuals=residuals, **METHODS[name])
    covariance = np.broadcast_to(f.covariance(), (3, 8, 8))
    assert_allclose(np.einsum("hjj->hj", covariance), f.variance, rtol=1e-9)
    scale = np.sqrt(f.variance[:, None] * f.variance[..., None])
    for draws in (f.sample(20_000, rng=0), f.bootstrap(20_000, rng=0)):
        assert_coherent(TREE, draws[:50])
        errors = (draws - f.mean).swapaxes(0, 1)
        assert_allclose(errors.swapaxes(1, 2) @ errors / 20_000 / scale, covariance / scale, atol=0.05)


@pytest.mark.parametrize("given", [ERRORS.var(axis=0), ERRORS.T @ ERRORS])
def test_a_covariance_without_residuals_is_taken_at_its_word(given):
    f, matrix = cc.reconcile(BASE[0], TREE, given), np.diag(given) if given.ndim == 1 else given
    summing = TREE.summing_matrix.toarray()
    expected = summing @ np.linalg.solve(summing.T @ np.linalg.solve(matrix, summing), summing.T)
    assert_close(f.covariance(), expected)
    assert_close(f.variance, expected.diagonal())
    assert_close(np.cov(f.sample(20_000, rng=0).T), expected, 0.04)


def test_each_horizon_is_fitted_on_its_own_residuals():
    base, residuals = BASE[:6].reshape(2, 3, 8), with_gaps(BY_HORIZON)
    f = cc.reconcile(base, TREE, residuals=residuals)
    for j in range(3):
        alone = cc.reconcile(base[:, j], TREE, residuals=residuals[:, j])
        assert_array_equal(f.interval(0.9)[0][:, j], alone.interval(0.9)[0])
        assert_allclose(f[:, j].interval(0.9), alone.interval(0.9))
        assert f.reconciler.intensity[j] == alone.reconciler.intensity
    with pytest.raises(ValueError, match="the residuals' 3 horizons"):
        f.reconciler.apply(BASE[:4])
    residuals[:, 2, 3:5] = np.nan
    with pytest.raises(ValueError, match=r"residuals\[:, 2\], node 'a' has 0 residuals"):
        cc.fit(TREE, residuals=residuals)


def test_a_bootstrap_takes_all_horizons_from_one_row():
    residuals = BY_HORIZON.copy()
    residuals[:9, 0] = np.nan
    f = cc.reconcile(BASE[:3], TREE, "bottom_up", residuals)
    errors = f.bootstrap(2000, rng=0) - f.mean
    assert np.isclose(errors[:, 2], 3 * errors[:, 0]).all(axis=1).mean() == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(("method", "rows"), [("mint_shrink", 40), ("mint_cov", 100)])
def test_intervals_hold_on_new_rows_where_the_weights_overfit(method, rows, center, rng):
    h, held = grouped(8), []
    for _ in range(40):
        errors = rng.normal(size=(rows + 100, 12)) @ rng.normal(size=(12, len(h.nodes)))
        errors += rng.normal(size=errors.shape)
        lower, upper = cc.reconcile(errors[rows:], h, method, errors[:rows], center).interval(0.9)
        held.append((lower < 0) & (upper > 0))
    assert 0.885 < np.mean(held) < 0.95


@pytest.mark.parametrize("proportions", ["forecast_proportions", "average_proportions"])
def test_top_down_splits_errors_as_it_splits_the_mean(proportions, rng):
    outcome = PAIR.aggregate(rng.normal([1000, 10], [30, 0.5], (4000, 2)))
    base = rng.normal([1010, 1000, 10], [5, 5, 0.1], (4000, 3))
    history = {"history": outcome[:500]} if proportions == "average_proportions" else {}
    f = cc.reconcile(base[500:], PAIR, "top_down", (outcome - base)[:500], proportions=proportions, **history)
    lower, upper = f.interval(0.8)
    assert_allclose(((lower < outcome[500:]) & (outcome[500:] < upper)).mean(axis=0), 0.8, atol=0.04)
    assert_allclose((upper - f.mean)[:, 2], 0.7, atol=0.1)


@pytest.mark.parametrize("steps", [1, 6])
def test_intervals_from_historical_shares_hold_where_the_shares_drift(steps, rng):
    h = cc.Hierarchy.from_matrix(np.ones((1, 500)))
    values = h.aggregate(1000 + rng.normal(size=(206, 500)).cumsum(axis=0) + np.outer(range(206), rng.normal(size=500)))
    residuals = np.stack([values[6:200] - values[6 - j : 200 - j] for j in range(1, 7)], axis=1)
    options = {"proportions": "average_proportions", "history": values[:200]}
    lower, upper = cc.reconcile(values[[199] * 6], h, "top_down", residuals, **options)[steps - 1].interval(0.9)
    outcome = values[199 + steps]
    assert ((lower < outcome) & (outcome < upper)).mean() > 0.88
    assert np.median((upper - lower) / 2 / abs(outcome - (upper + lower) / 2)) < 2


@pytest.mark.parametrize(
    ("h", "options"),
    [
        (TREE, {"method": "top_down"}),
        (cc.Hierarchy.temporal([12, 6, 3, 1], "mean"), {"method": "top_down"}),
        (cc.Hierarchy.temporal([12, 6, 3, 1], "mean"), {"method": "middle_out", "level": "k6"}),
        (cc.Hierarchy.temporal([6, 3, 2, 1]), {"method": "middle_out", "level": "k2"}),
    ],
)
def test_split_variances_equal_a_numerical_derivative(h, options, rng):
    """To first order, an error moves the split as that change of the base forecasts would."""
    base, errors = rng.uniform(1, 9, (3, len(h.nodes))), rng.normal(size=(30, len(h.nodes)))
    f = cc.reconcile(base, h, residuals=errors, **options)
    coherent, step = cc.reconcile(base, h, **options).mean, 1e-6
    moved = cc.reconcile(coherent + step * errors[:, None], h, **options).mean
    assert_allclose(f.variance, (((moved - coherent) / step) ** 2).mean(axis=0), rtol=1e-4)


def test_series_that_stayed_at_or_above_zero_get_no_negative_quantile(rng):
    history = np.c_[rng.poisson(0.3, 50), rng.normal(size=50)]
    errors = PAIR.aggregate(history - history.mean(axis=0))
    free, f = (cc.reconcile([[0.3, 0.3, 0]], PAIR, "ols", errors, history=past) for past in (None, history))
    assert free.quantile(0.05).max() < 0
    assert_array_equal(f.quantile(0.05), free.quantile(0.05) * [1, 0, 1])
    assert_allclose(f[0].quantile(0.05), f.quantile(0.05)[0])
    assert_array_equal(f.sample(5, rng=0), free.sample(5, rng=0))
    assert f.reconciler.apply([-50, -50, 0]).quantile(0.95)[1] < -45


def test_a_far_quantile_is_the_gaussians():
    f = cc.reconcile(BASE[0], TREE, residuals=ERRORS)
    assert_allclose(f.quantile(1e-40), f.mean + ndtri(1e-40) * np.sqrt(f.variance))


@pytest.mark.parametrize(
    ("name", "read"), [("bottom_up", slice(3, 8)), ("historical", [0]), ("middle_out", slice(1, 8))]
)
def test_a_method_needs_only_the_nodes_that_it_reads(name, read):
    kept = np.full(8, np.nan)
    kept[read] = 1
    full, f = (cc.reconcile(BASE[:2] * k, TREE, residuals=ERRORS * k, **METHODS[name]) for k in (1, kept))
    assert_allclose(f.interval(0.9), full.interval(0.9))
    with pytest.raises(ValueError, match="base holds nan"):
        f.reconciler.apply(BASE[0] * np.roll(kept, 1))


@pytest.mark.parametrize("rows", [2, 3, 6])
@pytest.mark.parametrize("center", [False, True])
def test_few_or_repeated_rows_give_finite_variances_in_any_unit(rows, center):
    for errors in (ERRORS[:rows], np.outer(np.arange(1, rows + 1), ERRORS[0])):
        variance = cc.reconcile(BASE[0], TREE, residuals=errors, center=center).variance
        assert 0 <= variance.min() <= variance.max() < 100 * (errors**2).max()
        scaled = cc.reconcile(BASE[0], TREE, residuals=2.0**-40 * errors, center=center).variance
        assert_allclose(scaled * 2.0**80, variance)
