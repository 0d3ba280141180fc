"""A hierarchy's matrices, in the form that the kernels multiply by."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, tril

from cohercast._checks import Floats
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.online.layout import padded

Positions = NDArray[np.intc]


class Operator(NamedTuple):
    shape: tuple[int, int]
    outputs_padded: int
    starts: Positions
    columns: Positions
    values: Floats
    dense: Floats | None  # transposed and padded


def operator(matrix: csr_array, unit: int) -> Operator:
    outputs, inputs = matrix.shape
    vector_products = inputs * -(-outputs // 8)  # whatever the padding, for both builds to sum in one order
    dense = None
    if vector_products <= matrix.nnz + 4 * outputs:
        dense = _aligned_zeros(padded(inputs, unit), padded(outputs, unit))
        dense[:inputs, :outputs] = matrix.T.toarray()
    starts, columns = (part.astype(np.intc, copy=False) for part in (matrix.indptr, matrix.indices))
    return Operator(matrix.shape, padded(outputs, unit), starts, columns, np.ascontiguousarray(matrix.data), dense)


def _aligned_zeros(rows: int, columns: int) -> Floats:
    memory = np.zeros(rows * columns + 8)
    return memory[-memory.ctypes.data % 64 // 8 :][: rows * columns].reshape(rows, columns)


def with_values(matrix: csr_array, values: Any) -> csr_array:
    return csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def structural_variances(hierarchy: Hierarchy) -> Floats:
    """Of the aggregates and then the leaves, if the leaves' errors were alike and independent."""
    a = hierarchy.aggregation_matrix
    rows = np.repeat(np.arange(a.shape[0]), np.diff(a.indptr))
    return np.concatenate([np.bincount(rows, a.data**2, a.shape[0]), np.ones(a.shape[1])])


def leaf_counts(hierarchy: Hierarchy) -> Floats:
    a = hierarchy.aggregation_matrix
    return np.concatenate([np.maximum(np.diff(a.indptr), 1), np.ones(a.shape[1])])


def distinct_overlaps(a: csr_array) -> tuple[csr_array, Positions, Positions, Positions]:
    """Entry (i, j) of A D A' sums D over the leaves that i and j share, and few such sums are distinct.

    Returns the matrix that gives those from D; and the lower triangle's rows, columns and sums, the diagonal first.
    """
    # Two sums are the same if they agree at a random D. Each distinct weight stands in as a random number near 1,
    # or a tiny one would be lost in rounding.
    rng, (weights, which) = np.random.default_rng(0), np.unique(a.data, return_inverse=True)
    stand_ins, d = ((rng.uniform(1, 2, (count, 2)) @ [1, 1j]) for count in (len(weights), a.shape[1]))
    scaled, plain = with_values(a, stand_ins[which] * d[a.indices]), with_values(a, stand_ins[which])
    products = scaled @ plain.T
    below = tril(products, -1).tocoo()
    row, column = np.r_[: a.shape[0], below.row], np.r_[: a.shape[0], below.col]
    _, first, source = np.unique(np.r_[products.diagonal(), below.data], return_index=True, return_inverse=True)
    return a[row[first]].multiply(a[column[first]]).tocsr(), row, column, source.astype(np.intc)
