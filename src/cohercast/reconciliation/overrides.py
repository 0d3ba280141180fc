"""Setting some nodes of coherent forecasts by hand."""

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Floats, refuse_dense
from cohercast.hierarchy import Hierarchy

_BLOCK_VALUES = 2**22
_LEAST_SHARE = 1e-9  # of the largest variance, so that exact leaves give way when no others can
_ROUNDING = 1e-8


def held(hierarchy: Hierarchy, mean: Floats, variance: Floats, wanted: Floats, nonnegative: bool) -> Floats:
    """The coherent means that equal `wanted` where it is not NaN, with the least squared moves of the leaves."""
    result, targets, variances = (values.reshape(-1, mean.shape[-1]) for values in (mean.copy(), wanted, variance))
    changed = np.flatnonzero(~np.isnan(targets).all(axis=1))
    leaf_at, aggregate_at = hierarchy.leaf_positions, hierarchy.positions[: -len(hierarchy.leaf_positions)]
    used = ~np.isnan(targets[changed][:, aggregate_at]).all(axis=0)
    size = int(used.sum()) * max(len(leaf_at), int(used.sum()))
    refuse_dense(f"holding {used.sum():,} aggregates", size, "hold fewer at a time")
    sums, step = hierarchy.aggregation_matrix[used].toarray(), 1 + _BLOCK_VALUES // max(size, len(leaf_at))
    for first in range(0, len(changed), step):
        rows = changed[first : first + step]
        own = targets[rows][:, leaf_at]
        leaves = np.where(np.isnan(own), result[rows][:, leaf_at], own)
        moved = _moved(
            leaves,
            _move_weights(variances[rows][:, leaf_at], np.isnan(own)),
            sums,
            targets[rows][:, aggregate_at[used]],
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


def _moved(leaves: Floats, weights: Floats, sums: Floats, totals: Floats, nonnegative: bool) -> Floats:
    """A leaf that would go negative stops at 0 and the others make up for it, unless that leaves none to."""
    is_held = ~np.isnan(totals) & ~(np.isnan(leaves) @ (sums != 0).T)
    sums = sums * is_held[..., None]

    def solve(start: Floats, weights: Floats) -> Floats:
        pulls = sums * weights[:, None]
        gram = pulls @ sums.swapaxes(1, 2)
        unit = np.sqrt(np.einsum("rii->ri", gram))
        unit[unit == 0] = 1
        inverse = np.linalg.pinv(gram / unit[..., None] / unit[:, None], 1e-13, hermitian=True)
        for _ in range(2):  # once more, for what rounding left
            start = start + ((short_of(start) / unit)[:, None] @ inverse / unit[:, None] @ pulls)[:, 0]
        return start

    def short_of(values: Floats) -> Floats:
        return np.where(is_held, totals - np.einsum("rim,rm->ri", sums, np.nan_to_num(values)), 0)

    moved = unbounded = solve(leaves, weights)
    while nonnegative and (stopped := (moved < 0) & (weights > 0)).any():
        leaves, weights = np.where(stopped, 0, leaves), np.where(stopped, 0, weights)
        moved = solve(leaves, weights)
    fails = (np.abs(short_of(moved)) > _ROUNDING * np.abs(np.nan_to_num(totals)).max(1, keepdims=True, initial=0)).any(
        1
    )
    return np.where(fails[:, None], unbounded, moved)
