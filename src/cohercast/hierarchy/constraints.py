"""A hierarchy from general linear constraints."""

from collections.abc import Sequence

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array

from cohercast._checks import refuse_dense
from cohercast.hierarchy.structure import Name, Structure

_INDEPENDENT = 1e-9  # share of a column's length that must lie outside the span of the earlier ones


def from_constraints(matrix: csr_array, nodes: Sequence[Name]) -> Structure:
    """Solve matrix @ values = 0 for the earliest columns that it determines; the others are the leaves."""
    rows, count = matrix.shape
    refuse_dense(f"reducing {rows:,} constraints on {count:,} nodes", rows * count, "use Hierarchy.from_matrix")
    dense = matrix.toarray()
    size = np.abs(dense).max(axis=1, keepdims=True)
    dense /= np.where(size > 0, size, 1)

    basis = np.zeros((min(rows, count), rows))
    bound: list[int] = []
    for j in range(count):
        if len(bound) == len(basis):
            break
        known, rest = basis[: len(bound)], dense[:, j]
        for _ in range(2):  # once more, for what rounding left
            rest = rest - (known @ rest) @ known
        if np.linalg.norm(rest) > _INDEPENDENT * np.linalg.norm(dense[:, j]):
            basis[len(bound)] = rest / np.linalg.norm(rest)
            bound.append(j)
    if not 0 < len(bound) < count:
        raise ValueError(f"the constraints have rank {len(bound)} on {count} nodes; it must be from 1 to {count - 1}")

    free = np.setdiff1d(np.arange(count), bound)
    reduced = basis[: len(bound)] @ dense
    aggregation = -scipy.linalg.solve_triangular(reduced[:, bound], reduced[:, free])
    whole = np.round(aggregation)
    residue = np.abs(aggregation - whole) <= 1e-13 * np.abs(aggregation).max(axis=1, keepdims=True)
    order = np.concatenate([bound, free])
    labels: list[Name] = ["constrained" if is_bound else "free" for is_bound in np.isin(np.arange(count), bound)]
    in_order = np.array_equal(order, np.arange(count))
    return Structure(csr_array(np.where(residue, whole, aggregation)), nodes, labels, 1, None if in_order else order)
