"""Nodes without a forecast. An aggregate's constraint is dropped; a leaf first changes places with an aggregate."""

import numpy as np
import scipy.linalg
import scipy.sparse
from numpy.typing import NDArray

from cohercast._checks import Floats, Integers, refuse_dense
from cohercast.hierarchy import Hierarchy
from cohercast.hierarchy.structure import Structure

type Flags = NDArray[np.bool_]
_INDEPENDENT = 1e-9


def patterns(absent: Flags) -> list[Integers]:
    """The rows that share each pattern of gaps, in order of first appearance."""
    groups: dict[bytes, list[int]] = {}
    for row, bits in enumerate(np.packbits(absent, axis=1)):
        groups.setdefault(bits.tobytes(), []).append(row)
    return list(map(np.array, groups.values()))


def undetermined(hierarchy: Hierarchy, absent: Flags) -> int | None:
    """A leaf whose value does not follow from those of the nodes that are not absent, if there is one."""
    gone = hierarchy.leaf_positions[absent[hierarchy.leaf_positions]]
    if not len(gone) or len((found := _stand_ins(hierarchy, absent))[0]) == len(gone):
        return None
    return int(gone[np.argmax((found[1] ** 2).sum(axis=1) < 1 - _INDEPENDENT)])


def rebased(hierarchy: Hierarchy, absent: Flags) -> Hierarchy:
    """The same constraints on the same nodes, with no absent node among the leaves. None may be `undetermined`."""
    gone = absent[hierarchy.leaf_positions]
    if not gone.any():
        return hierarchy
    summing, stand_ins = hierarchy.summing_matrix, _stand_ins(hierarchy, absent)[0]
    leaves = np.r_[hierarchy.leaf_positions[~gone], stand_ins]
    sums = summing[stand_ins]
    through = summing[:, gone] @ scipy.sparse.csr_array(np.linalg.inv(sums[:, gone].toarray()))
    matrix = scipy.sparse.hstack([summing[:, ~gone] - through @ sums[:, ~gone], through], format="csr")
    aggregates = np.setdiff1d(np.arange(len(absent)), leaves)
    order = np.r_[aggregates, leaves]
    return Hierarchy(Structure(matrix[aggregates], hierarchy.nodes, hierarchy.level_labels, hierarchy.period, order))


def _stand_ins(hierarchy: Hierarchy, absent: Flags) -> tuple[Integers, Floats]:
    """Forecast aggregates that are independent on the absent leaves, and a basis of what they say about those."""
    matrix = hierarchy.aggregation_matrix
    aggregates = hierarchy.positions[: matrix.shape[0]]
    block = matrix[:, absent[hierarchy.leaf_positions]]
    rows = np.flatnonzero(~absent[aggregates] & (np.diff(block.indptr) > 0))
    if not len(rows):
        return rows, np.zeros((block.shape[1], 0))
    refuse_dense(f"{block.shape[1]:,} leaves without forecasts", len(rows) * block.shape[1], "forecast more of them")
    dense = block[rows].toarray()
    # Small aggregates are preferred, which keeps the new sums sparse.
    scale = 1 / np.diff(matrix.indptr)[rows]
    dense *= (scale / np.linalg.norm(dense, axis=1))[:, None]
    basis, triangle, pivots = scipy.linalg.qr(dense.T, mode="economic", pivoting=True)
    independent = np.flatnonzero(abs(triangle.diagonal()) > _INDEPENDENT * scale[pivots[: len(triangle)]])
    return aggregates[rows[pivots[independent]]], basis[:, independent]
