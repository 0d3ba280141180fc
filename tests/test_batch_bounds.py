"""Bounds, and nodes without forecasts."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc
from benches.synthetic import TREE, retail
from tests import twins
from tests.test_batch import LEAST_SQUARES, PAIR, SHAPES, case, covariance_of
from tests.twins import assert_close, assert_coherent


def assert_optimal(h, covariance, base, mean, lower, upper):
    """The mean is feasible, and the gradient is a non-negative mix of the normals of the bounds that it touches."""
    assert_coherent(h, mean)
    assert ((lower <= mean) & (mean <= upper)).all()
    summing, known = h.summing_matrix.toarray(), ~np.isnan(base)
    forces = np.linalg.solve(covariance[np.ix_(known, known)], (mean - base)[known])
    normals = np.vstack([summing[mean - lower < 1e-7], -summing[upper - mean < 1e-7], 0 * summing[:1]])
    rest = scipy.optimize.nnls(normals.T, forces @ summing[known], maxiter=10**5)[1]
    assert rest <= 1e-7 * np.linalg.norm(forces) + 1e-12


def tight_bounds(h, rng):
    """On about half of all sides, near a coherent point."""
    inside = h.aggregate(rng.normal(50, 2, len(h.leaves)))
    slack = np.where(rng.random((2, len(inside))) < 0.5, rng.exponential(1, (2, len(inside))), np.inf)
    return inside - slack[0], inside + slack[1]


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("method", ["ols", "wls_var", "mint_cov", "mint_shrink"])
@pytest.mark.parametrize("shape", SHAPES)
def test_bounds_give_the_constrained_optimum(shape, method, gaps, rng):
    h = SHAPES[shape]
    (base, e), (lower, upper) = case(h, 400 if method == "mint_cov" else 60), tight_bounds(h, rng)
    if gaps:
        base[:, [h.positions[1], h.leaf_positions[-1]]] = np.nan
    f = cc.reconcile(base, h, method, e, bounds=(lower, upper))
    known, covariance = ~np.isnan(base[0]), np.eye(len(h.nodes))
    covariance[np.ix_(known, known)] = (
        twins.shrunk_covariance(e[:, known])[0]
        if method == "mint_shrink"
        else covariance_of(method, h, e)[known][:, known]
    )
    for row, mean in zip(base, f.mean, strict=True):
        assert_optimal(h, covariance, row, mean, lower, upper)
    assert_close(f.reconciler.apply(base[0]).mean, f.mean[0])
    for quantiles in (*f.interval(0.99), f[1:].quantile(0.999)):
        assert ((lower <= quantiles) & (quantiles <= upper)).all()


@pytest.mark.parametrize("method", ["ols", "mint_shrink"])
def test_many_rows_of_a_large_hierarchy_on_every_instruction_set(method, isa, rng):
    h = retail(14)
    e, (lower, upper) = case(h)[1], tight_bounds(h, rng)
    base = h.aggregate(rng.normal(50, 3, (11, len(h.leaves)))) + rng.normal(size=(11, len(h.nodes)))
    mean, covariance = cc.reconcile(base, h, method, e, bounds=(lower, upper)).mean, covariance_of(method, h, e)
    for row in (0, 7, 10):
        assert_optimal(h, covariance, base[row], mean[row], lower, upper)


@pytest.mark.parametrize("method", ["wls_var", "mint_shrink"])
@pytest.mark.parametrize("shape", ["day", "sparse"])
def test_nonnegative_with_variances_far_apart_and_nodes_that_were_never_wrong(shape, method, rng):
    h = SHAPES[shape]
    base, e = case(h)
    base, e = base - h.aggregate(np.full(len(h.leaves), 50)), e * np.exp(2 * rng.normal(size=e.shape[1]))
    e[:, [1, -2, -1]] = 0
    fitted, variances = cc.fit(h, method, e, nonnegative=True), (e**2).mean(axis=0)
    diagonal, intensity = np.diag(np.maximum(variances, 1e-8 * variances[variances > 0].min())), fitted.intensity or 1
    covariance = intensity * diagonal + (1 - intensity) * e.T @ e / len(e)
    expected = [twins.nonnegative_gls(h, covariance, row) for row in base]
    assert_close(fitted.apply(base).mean, expected, 1e-6)


@pytest.mark.parametrize(
    "bounds",
    [
        {"a": (None, 4.5)},
        (None, {"a": 4.5}),
        (-np.inf, [np.nan, 4.5, np.inf]),
        (0, pd.Series({"b": 99, "a": 4.5, "total": None})),
    ],
)
def test_bounds_by_name_or_position(bounds):
    assert_allclose(cc.reconcile([12, 4, 5], PAIR, "ols", bounds=bounds).mean, [10.75, 4.5, 6.25])


def test_bounds_with_fixed_nodes_nonnegative_and_samples():
    f = cc.reconcile([9, -4, 5], PAIR, np.ones(3), nonnegative=True, fixed=["total"], bounds={"b": (None, 7)})
    assert_allclose(f.mean, [9, 2, 7])
    assert f.sample(100, rng=0)[:, 2].max() == 7
    difference = cc.Hierarchy.from_edges({"net": {"in": 1, "out": -1}})
    assert_allclose(cc.reconcile([-2, 1, 3], difference, "ols", bounds=(0, None)).mean, [0, 2, 2])


CROSSED = cc.Hierarchy.from_edges({"x": ["a", "b"], "y": ["c", "d"], "z": ["a", "b", "c", "d"]})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cc.fit(PAIR, "ols", bounds=(2, 1)), "lower bound of 'total', 2, is above"),
        (lambda: cc.fit(PAIR, "ols", bounds=(1, 1.5)), "'total' cannot lie from 1 to 1.5"),
        (lambda: cc.fit(PAIR, "ols", nonnegative=True, bounds={"a": (None, -1)}), "'a' cannot lie"),
        (lambda: cc.fit(PAIR, "ols", bounds={"c": (0, 1)}), "'c', which is not"),
        (lambda: cc.fit(PAIR, "ols", bounds={"a": 1}), "must be a pair"),
        (lambda: cc.fit(PAIR, "ols", bounds=([0, 0], None)), "each of 3 nodes"),
        (lambda: cc.fit(PAIR, "ols", bounds=(np.inf, None)), "no forecast can meet"),
        (lambda: cc.fit(PAIR, "bottom_up", bounds=(0, 9)), "cannot hold nodes within bounds"),
        (lambda: cc.reconcile([9, 4, 5], PAIR, "ols", fixed=["a"], bounds=(None, {"a": 3})), "'a' cannot stay at 4"),
        (
            lambda: cc.reconcile(np.ones(7), CROSSED, "ols", bounds=({"x": 3, "y": 3}, {"z": 5})),
            "no coherent forecast meets all the bounds",
        ),
        (lambda: cc.reconcile([[3, 1, 2], [3, np.nan, np.nan]], PAIR, "ols"), "row 1, node 'a', which the other"),
        (lambda: cc.reconcile([9, 4, 5, np.nan, 1, 2, np.nan, np.nan], TREE, "ols"), "node 'd', which the other"),
        (lambda: cc.reconcile([np.nan, 1, 2], PAIR, "ols", fixed=["total"]), "'total', which is to be held fixed"),
        (lambda: cc.reconcile([3, np.nan, np.nan], PAIR, "top_down"), "proportions='average_proportions'"),
    ],
)
def test_what_cannot_be_done_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("method", LEAST_SQUARES)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_node_without_a_forecast_carries_no_information(shape, method):
    h = SHAPES[shape]
    (base, e), summing = case(h, 400 if method == "mint_cov" else 60), h.summing_matrix.toarray()
    base[1, h.positions[0]] = base[2, h.leaf_positions[-1]] = base[3, h.positions[: -len(h.leaves)]] = np.nan
    f = cc.reconcile(base, h, method, e)
    for row, mean, variance in zip(base, f.mean, f.variance, strict=True):
        known = ~np.isnan(row)
        with np.errstate(invalid="ignore"):
            weights = covariance_of(method, h, e)[known][:, known]
        if method == "mint_shrink":
            weights = twins.shrunk_covariance(e[:, known])[0]
        elif method == "wls_level":
            level = h.level_index[known]
            weights = np.diag([(e[:, known][:, level == i] ** 2).mean() for i in level])

        def projection(covariance, known=known):
            weighted = np.linalg.solve(covariance, summing[known]).T
            return summing @ np.linalg.solve(weighted @ summing[known], weighted)

        assert_close(mean, projection(weights) @ row[known])
        if method == "mint_shrink":
            assert_close(variance, (twins.held_out_errors(e[:, known], projection) ** 2).mean(axis=0))
        elif method != "mint_cov":
            assert_close(variance, ((e[:, known] @ projection(weights).T) ** 2).mean(axis=0))


@pytest.mark.parametrize("center", [False, True])
def test_a_node_without_forecasts_needs_no_residuals(center):
    base, e = case(TREE)
    base[:, [1, 7]] = np.nan
    expected = cc.reconcile(base, TREE, residuals=e, center=center)
    f = cc.reconcile(base, TREE, residuals=e + 0 * base[0], center=center)
    assert_close(f.mean, expected.mean)
    assert_close(f.variance, expected.variance)
    with pytest.raises(ValueError, match="'east' has 0"):
        f.reconciler.apply(np.ones(8))


@pytest.mark.parametrize("given", [False, True])
def test_rows_with_different_gaps_have_their_own_spread(given):
    base, e = case(TREE)
    base[1, :3] = base[3, 4] = np.nan
    options = {"method": e.var(axis=0)} if given else {"residuals": np.stack([e, 2 * e], axis=1)}
    f = cc.reconcile(base.reshape(2, 2, 8), TREE, **options)
    assert_allclose(np.einsum("...jj->...j", f.covariance()), f.variance)
    for draws in [f.sample(10_000, rng=0)] + ([] if given else [f.bootstrap(10_000, rng=0)]):
        assert_allclose(((draws - f.mean) ** 2).mean(axis=0), f.variance, rtol=0.08)


@pytest.mark.parametrize("method", [*LEAST_SQUARES, "bottom_up", "top_down"])
@pytest.mark.parametrize("shape", ["tree", "sparse"])
def test_a_fitted_reconciler_and_its_forecasts_pickle(shape, method):
    h = SHAPES[shape]
    base, e = case(h, 400 if method == "mint_cov" else 60)
    split = {"proportions": "average_proportions", "history": base} if method == "top_down" else {}
    fitted = cc.fit(h, method, e, nonnegative=True, **split)
    base = base - h.aggregate(np.full(len(h.leaves), 50))
    base[0, 1] = np.nan
    f = fitted.apply(base)
    for copy in (pickle.loads(pickle.dumps(fitted)).apply(base), pickle.loads(pickle.dumps(f))):
        assert_array_equal(copy.interval(0.9), f.interval(0.9))
