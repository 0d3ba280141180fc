"""Setting some nodes of coherent forecasts by hand."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from cohercast._checks import Floats, Integers
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.systems import factorise, weighted_gram

_BLOCK_VALUES = 2**20
_LEAST_SHARE = 1e-9  # of the largest variance, so that exact leaves give way when no others can
_ROUNDING = 1e-8


def held(hierarchy: Hierarchy, mean: Floats, variance: Floats, wanted: Floats, nonnegative: bool) -> Floats:
    """The coherent means that equal `wanted` where it is not NaN, with the least squared moves of the leaves."""
    result, targets, variances = (values.reshape(-1, mean.shape[-1]) for values in (mean.copy(), wanted, variance))
    changed = np.flatnonzero(~np.isnan(targets).all(axis=1))
    leaf_at, aggregate_at = hierarchy.leaf_positions, hierarchy.positions[: -len(hierarchy.leaf_positions)]
    sums = hierarchy._fastest_matrix
    step = 1 + _BLOCK_VALUES // (len(leaf_at) + hierarchy.aggregation_matrix.nnz)
    for first in range(0, len(changed), step):
        rows = changed[first : first + step]
        own = targets[rows][:, leaf_at]
        leaves = np.where(np.isnan(own), result[rows][:, leaf_at], own)
        moved = _moved(
            leaves,
            _move_weights(variances[rows][:, leaf_at], np.isnan(own)),
            sums,
            targets[rows][:, aggregate_at],
            nonnegative,
        )
        result[rows] = hierarchy.aggregate(moved)
    scale = np.fmax.reduce(np.abs(result[changed]), axis=1, keepdims=True)
    if (missed := np.abs(result[changed] - targets[changed]) > _ROUNDING * scale).any():
        row, node = np.argwhere(missed)[0]
        raise ValueError(
            f"{hierarchy.nodes[node]!r} cannot be {targets[changed[row], node]:g}: the values that are held do not add "
            "up; hold fewer"
        )
    return result.reshape(mean.shape)


def _move_weights(variances: Floats, free: NDArray[np.bool_]) -> Floats:
    """How readily each leaf moves. Those whose variance is not known yet move as the most uncertain does."""
    largest = np.fmax.reduce(variances, axis=1, keepdims=True)
    shares = np.divide(variances, largest, out=np.ones(variances.shape), where=(largest > 0) & ~np.isnan(variances))
    return np.asarray(np.maximum(shares, _LEAST_SHARE) * free)


def _moved(leaves: Floats, weights: Floats, sums: Any, totals: Floats, nonnegative: bool) -> Floats:
    """A leaf that would go negative stops at 0 and the others make up for it, unless that leaves none to."""
    is_held = ~np.isnan(totals)
    if (gaps := np.isnan(leaves)).any():
        is_held &= (abs(sums) @ gaps.T).T == 0
    row, aggregate = np.nonzero(is_held)
    constraints, wanted = _side_by_side(sums, row, aggregate, len(leaves)), totals[is_held]

    def short_of(values: Floats) -> Floats:
        return np.asarray(wanted - constraints @ np.where(gaps, 0, values).ravel())

    def solve(start: Floats, weights: Floats) -> Floats:
        system = factorise(weighted_gram(constraints, weights.ravel()), np.zeros((len(row), 0)))
        for _ in range(2):  # once more, for what rounding left
            start = start + weights * (constraints.T @ system.solve(short_of(start)[:, None])).reshape(start.shape)
        return start

    moved = unbounded = solve(leaves, weights)
    if not nonnegative:
        return moved
    while (stopped := (moved < 0) & (weights > 0)).any():
        leaves, weights = np.where(stopped, 0, leaves), np.where(stopped, 0, weights)
        moved = solve(leaves, weights)
    fails = row[np.abs(short_of(moved)) > _ROUNDING * np.fmax.reduce(np.abs(totals), axis=1)[row]]
    moved[fails] = unbounded[fails]
    return moved


def _side_by_side(sums: Any, row: Integers, aggregate: Integers, rows: int) -> Any:
    """These aggregates' sums, each over the leaves of its own row of forecasts, as one system for all rows."""
    if rows == 1:
        return sums[aggregate]
    own, width = csr_array(sums)[aggregate], sums.shape[1]
    columns = own.indices + np.repeat(row * width, np.diff(own.indptr))
    return csr_array((own.data, columns, own.indptr), (len(row), rows * width))
