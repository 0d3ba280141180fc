from functools import partial

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import splu

import cohercast as cc
from benches.synthetic import DAY, TREE, grouped, retail, stream
from cohercast.reconciliation.systems import factorise, ordered_cholesky, weighted_gram
from tests import twins
from tests.twins import assert_close, assert_coherent

PAIR = cc.Hierarchy.from_edges({"total": ["a", "b"]})
SHAPES = {
    "tree": TREE,
    "day": DAY,
    "cross": TREE.cross(cc.Hierarchy.temporal([4, 2, 1], "mean")),
    "constraints": cc.Hierarchy.from_constraints([[0, 1, 1, -1, 0], [0, 1, 1, 0, -2]]),
    "sparse": grouped(40),
}
LEAST_SQUARES = ["ols", "wls_struct", "wls_var", "wls_level", "mint_cov", "mint_shrink"]


def case(h, rows=60):
    base, _, outcome = stream(h, rows + 4)
    return base[:4], (outcome - base)[4:]


def constraint_form(h, covariance):
    """The projection for a covariance that may be singular."""
    c = scipy.linalg.null_space(h.summing_matrix.toarray().T).T
    return np.eye(len(covariance)) - covariance @ c.T @ np.linalg.solve(c @ covariance @ c.T, c)


def covariance_of(method, h, e):
    level = np.array(
        [list(h.levels).index(next(name for name, nodes in h.levels.items() if node in nodes)) for node in h.nodes]
    )
    return {
        "ols": lambda: np.eye(e.shape[1]),
        "wls_struct": lambda: np.diag((h.summing_matrix.toarray() ** 2).sum(axis=1)),
        "wls_var": lambda: np.diag((e**2).mean(axis=0)),
        "wls_level": lambda: np.diag([(e[:, level == i] ** 2).mean() for i in level]),
        "mint_cov": lambda: e.T @ e / len(e),
        "mint_shrink": lambda: twins.shrunk_covariance(e)[0],
    }[method]()


@pytest.mark.parametrize("method", LEAST_SQUARES)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_method_is_generalised_least_squares(shape, method, isa):
    h = SHAPES[shape]
    base, e = case(h, 400 if method == "mint_cov" else 60)
    covariance = covariance_of(method, h, e)
    projection = twins.gls_projection(h, covariance)
    f = cc.reconcile(base, h, method, e)
    assert_close(f.mean, base @ projection.T)
    assert_close(cc.reconcile(base, h, covariance).mean, f.mean)
    errors, refit = e @ projection.T, partial(twins.gls_projection, h)
    if method == "mint_shrink":
        errors = twins.held_out_errors(e, refit)
    elif method == "mint_cov":
        errors = twins.held_out_errors(
            e, partial(constraint_form, h), False, size=(400 - len(h.nodes) + len(h.leaves)) // 5
        )
    expected = errors.T @ errors / len(e)
    assert_close(f.covariance(), expected)
    assert_close(f.variance[0], expected.diagonal())
    assert_close(f.interval(0.95)[1], f.mean + 1.959963984540054 * np.sqrt(expected.diagonal()))


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("shape", ["tree", "sparse"])
def test_fixed_nodes_solve_the_constrained_problem(shape, center):
    h = SHAPES[shape]
    base, e = case(h)
    fixed, summing = [0, 1, len(h.nodes) - 1], h.summing_matrix.toarray()

    def projection(covariance):
        weighted = np.linalg.solve(covariance, summing).T
        system = np.block([[weighted @ summing, summing[fixed].T], [summing[fixed], np.zeros((3, 3))]])
        return summing @ np.linalg.solve(system, np.vstack([weighted, np.eye(len(h.nodes))[fixed]]))[:-3]

    names, centred = [h.nodes[i] for i in fixed], e - center * e.mean(axis=0)
    f = cc.reconcile(base, h, residuals=e, center=center, fixed=names)
    assert_close(f.mean, base @ projection(twins.shrunk_covariance(centred)[0]).T)
    assert_close(f.variance[0], (twins.held_out_errors(e, projection, center=center) ** 2).sum(axis=0) / (60 - center))
    given = np.diag(e.var(axis=0))
    assert_close(cc.reconcile(base, h, given, fixed=names).variance[0], (projection(given) ** 2) @ given.diagonal())


def test_fixed_nodes_may_be_redundant_but_not_contradictory():
    assert_allclose(cc.reconcile([9, 4, 5], PAIR, "ols", fixed=PAIR.nodes).mean, [9, 4, 5])
    with pytest.raises(ValueError, match="fixed nodes do not add up"):
        cc.reconcile([10, 4, 5], PAIR, "ols", fixed=PAIR.nodes)
    assert_allclose(
        cc.reconcile([3, -4, 5], PAIR, "ols", nonnegative=True, fixed=["total"]).mean, [3, 0, 3], atol=1e-12
    )
    with pytest.raises(ValueError, match="negative leaf"):
        cc.reconcile([-3, 4, 5], PAIR, "ols", nonnegative=True, fixed=["total"])


@pytest.mark.parametrize("method", ["ols", "wls_var", "mint_shrink"])
@pytest.mark.parametrize("shape", ["tree", "day", "cross", "sparse"])
def test_nonnegative_equals_a_reference_solver(shape, method):
    h = SHAPES[shape]
    base, e = case(h)
    base -= h.aggregate(np.full(len(h.leaves), 50))
    expected = [twins.nonnegative_gls(h, covariance_of(method, h, e), row) for row in base]
    assert_close(cc.reconcile(base, h, method, e, nonnegative=True).mean, expected)


def test_nonnegative_meets_the_optimality_conditions_with_thousands_of_leaves(rng):
    h = retail(300)
    base = h.aggregate(rng.normal(0.1, 1, 3000)) + rng.normal(size=len(h.nodes))
    mean = cc.reconcile(base, h, "ols", nonnegative=True).mean
    leaves, gradient = mean[-3000:], h.summing_matrix.T @ (mean - base)
    assert leaves.min() == 0
    assert (leaves == 0).sum() > 1000
    assert gradient.min() > -1e-8
    assert abs(gradient[leaves > 0]).max() < 1e-8


def test_single_level_methods_by_hand():
    base, history = [100, 30, 10, 1, 1, 2, 0, 0], [[1, 1, 2, 3, 3], [0, 0, 0, 0, 0], [10, 10, 10, 5, 5]]

    def leaves(method, **options):
        return cc.reconcile(base, TREE, method, **options).mean[3:]

    assert_array_equal(leaves("bottom_up"), base[3:])
    assert_allclose(leaves("top_down"), [18.75, 18.75, 37.5, 12.5, 12.5])
    assert_allclose(
        leaves("top_down", proportions="average_proportions", history=history), [17.5, 17.5, 22.5, 21.25, 21.25]
    )
    assert_allclose(leaves("top_down", proportions="proportions_of_averages", history=history), [22, 22, 24, 16, 16])
    assert_allclose(leaves("middle_out", level="level 1"), [7.5, 7.5, 15, 5, 5])
    assert_array_equal(cc.reconcile([10, 0, 0], PAIR, "top_down").mean, [10, 5, 5])
    assert_allclose(cc.reconcile([4, 1, 3], cc.Hierarchy.temporal([2, 1], "mean"), "top_down").mean, [4, 2, 6])
    e = case(TREE)[1]
    assert cc.reconcile(base, TREE, "top_down", e).variance[0] == pytest.approx((e[:, 0] ** 2).mean())


def test_samples_bootstrap_and_paths_are_coherent():
    base, e = case(TREE, 200)
    fitted = cc.fit(TREE, "mint_shrink", e)
    f = fitted.apply(base)
    samples, paths = f.sample(30_000, rng=0), f.bootstrap(50, rng=0)
    assert_coherent(TREE, samples)
    assert_close(np.cov(samples[:, 2].T), f.covariance(), 0.03)
    assert_close(fitted.apply(paths).mean, paths)
    reconciled_errors = twins.held_out_errors(e, partial(twins.gls_projection, TREE))
    for path in paths - f.mean:  # each is a run of consecutive rows
        start = abs(reconciled_errors - path[0]).sum(axis=1).argmin()
        assert_close(path, reconciled_errors.take(range(start, start + 4), axis=0, mode="wrap"))


def test_a_fit_keeps_no_hold_on_the_callers_residuals():
    base, e = case(TREE)
    expected, f = cc.reconcile(base, TREE, residuals=e).variance, cc.reconcile(base, TREE, residuals=e)
    e[:] = 0
    assert_array_equal(f.variance, expected)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("method", LEAST_SQUARES)
def test_hard_residuals_give_a_coherent_answer_in_any_unit(method, center):
    base, e = case(TREE)
    e -= e.mean(axis=0)
    e[:, 4] = 0
    f = cc.reconcile(base, TREE, method, e, center)
    assert_coherent(TREE, f.mean)
    if method in ("wls_var", "mint_cov", "mint_shrink"):
        assert_allclose(f.mean[:, 4], base[:, 4], rtol=1e-7)
    for unit in (1e-9, 1e9):
        assert_close(cc.reconcile(unit * base, TREE, method, unit * e, center).mean / unit, f.mean)
    assert_close(cc.reconcile(f.mean, TREE, method, e, center).mean, f.mean, 1e-13)
    assert_array_equal(cc.reconcile(0 * base, TREE, method, 0 * e, center).mean, 0)


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_few_rows_are_enough_for_shrinkage(rows):
    h = cc.Hierarchy.from_matrix([[1, 1, 1], [1, 1, 1], [1, 0, 0], *np.eye(3)])
    base, e = case(h, rows)
    e[:, 1] = e[:, 0]
    assert_coherent(h, cc.reconcile(base, h, residuals=e).mean)
    with pytest.raises(ValueError, match=f"{rows} rows"):
        cc.reconcile(base, h, "mint_cov", e)


@pytest.mark.parametrize("center", [False, True])
def test_a_series_with_gaps_takes_its_variance_from_the_rows_it_has(center):
    base, e = case(TREE)
    e[15:, 3] = np.nan
    variances = np.nanvar(e, axis=0, ddof=1) if center else np.nanmean(e**2, axis=0)
    assert_close(
        cc.reconcile(base, TREE, "wls_var", e, center).mean, base @ twins.gls_projection(TREE, np.diag(variances)).T
    )
    assert_coherent(TREE, cc.reconcile(base, TREE, "mint_shrink", e, center).mean)


def test_float32_leaves_are_added_in_float64():
    assert cc.reconcile(np.float32([0, 2**24, 1]), PAIR, "bottom_up").mean[0] == 2**24 + 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cc.reconcile([1, 2, 3], PAIR), "needs residuals"),
        (lambda: cc.reconcile([1, 2, 3], PAIR, residuals=np.zeros((0, 3))), "0 rows"),
        (lambda: cc.reconcile([1, 2, 3], PAIR, residuals=[[1, np.nan, 1]]), "'a' has 0 residuals"),
        (lambda: cc.reconcile([1, 2, 3], PAIR, residuals=[[1, 1, np.inf]]), "inf at row 0, node 'b'"),
        (lambda: cc.reconcile([[1, np.inf, 3]], PAIR, "ols"), "inf at row 0, node 'a'"),
        (lambda: cc.reconcile([1, 2], PAIR, "ols"), "3 nodes"),
        (lambda: cc.reconcile([1, 2, 3], PAIR, "mint"), "one of"),
        (lambda: cc.reconcile([1, 2, 3], PAIR, "ols", fixed=["c"]), "'c'"),
        (lambda: cc.reconcile([1, 2, 3], PAIR, "ols").interval(0.9), "need residuals"),
        (lambda: cc.reconcile([1, 2, 3], PAIR, [[1, 2, 0], [2, 1, 0], [0, 0, 1]]), "semi-definite"),
        (lambda: cc.fit(grouped(), "top_down"), "needs a tree"),
        (
            lambda: cc.reconcile(np.ones(14_154), retail(1000), "ols", np.ones((2, 14_154))).covariance(),
            "GiB.*use variance",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_mint_cov_survives_residuals_that_add_up(dtype):
    base, e = case(TREE)
    assert_close(
        cc.reconcile(base, TREE, "mint_cov", TREE.aggregate(e[:, 3:]).astype(dtype)).mean, TREE.aggregate(base[:, 3:])
    )


def test_redundant_fixed_nodes_have_one_variance():
    base, e = case(TREE)
    f = cc.reconcile(TREE.aggregate(base[0, 3:]), TREE, residuals=e, fixed=TREE.nodes[:3])
    assert_close(f.variance, f.covariance().diagonal())
    assert_array_equal(cc.reconcile(base, TREE, residuals=0 * e).variance, 0)


def test_nonnegative_keeps_a_top_down_total_and_refuses_differences():
    assert_array_equal(cc.reconcile([10, 1, -0.999], PAIR, "top_down", nonnegative=True).mean, [10, 10, 0])
    with pytest.raises(ValueError, match="'a' subtracts"):
        cc.fit(cc.Hierarchy.from_constraints([[1, 1, -1]], "abT"), "ols", nonnegative=True)


def test_variances_from_far_more_rows_than_nodes(rng):
    residuals = TREE.aggregate(rng.normal(size=(100_000, 5))) + rng.normal(size=(100_000, 8))
    covariance, _ = twins.shrunk_covariance(residuals)
    projection = twins.gls_projection(TREE, covariance)
    variance = cc.reconcile(np.ones(8), TREE, residuals=residuals).variance
    # Held out, they are larger by about twice the 3 weights' share of the rows.
    assert_allclose(variance / ((residuals @ projection.T) ** 2).mean(axis=0), 1 + 6e-5, rtol=0, atol=4e-5)


def test_the_sparse_factor_is_ordered_and_drops_redundant_equations(isa, rng):
    h = grouped(12).cross(cc.Hierarchy.temporal([12, 6, 4, 3, 2, 1]))
    constraints = h._constraints[np.r_[: h._constraints.shape[0], 5, 700]]
    matrix = weighted_gram(constraints, rng.uniform(1, 9, len(h.nodes)))
    right = matrix @ rng.normal(size=(matrix.shape[0], 3))
    assert_close(matrix @ factorise(matrix, np.zeros((len(right), 0))).solve(right), right)
    ordered = splu((matrix + scipy.sparse.eye_array(len(right))).tocsc(), "MMD_AT_PLUS_A", 0)
    assert ordered_cholesky(matrix)[0].entries < 1.05 * ordered.L.nnz
