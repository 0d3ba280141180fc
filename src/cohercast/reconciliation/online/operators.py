"""A hierarchy's matrices, in the form that the kernels multiply by."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, tril

from cohercast._checks import Floats, Integers
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.online.layout import padded
from cohercast.reconciliation.systems import ordered_cholesky

Positions = NDArray[np.intc]
_DENSE, _ROW_SPANS, _COLUMN_SPANS, _SPARSE = range(4)  # as in _kernels/linalg/operators.pxd
_CACHED_VECTORS = 512  # a table beyond this comes from a slower cache


class Operator(NamedTuple):
    shape: tuple[int, int]
    outputs_padded: int
    starts: Positions
    columns: Positions
    values: Floats
    form: int
    table: Floats
    spans: Positions


class Overlaps(NamedTuple):
    """The lower triangle of A D A', the diagonal first: each entry is its source's row of `sums`, times D."""

    sums: csr_array
    rows: Positions
    columns: Positions
    sources: Positions


class FactorPattern(NamedTuple):
    """The entries of that matrix's sparse factor, as _kernels/online/learners/projections.pyx takes them."""

    overlap: Operator
    sparse: int  # the columns before those that are taken as full
    order: Positions
    starts: Positions
    rows: Positions
    sources: Positions


def operator(matrix: csr_array, unit: int) -> Operator:
    """The form does not depend on `unit`, so that both builds sum in one order."""
    (outputs, inputs), transposed = matrix.shape, matrix.T.tocsr()
    rows, columns = _extents(matrix), _extents(transposed)
    cycles = {
        _DENSE: _reading(inputs * padded(outputs, 8)),
        _ROW_SPANS: _reading(np.diff(rows).sum() + 4 * outputs) + 4 * outputs + 25,
        _COLUMN_SPANS: 1.5 * _reading(np.diff(columns).sum() + 4 * inputs) + 4 * inputs + outputs / 8 + 15,
        _SPARSE: matrix.nnz + 2 * outputs + 25,
    }
    form, table, spans = min(cycles, key=cycles.__getitem__), _aligned_zeros(0), np.zeros(0, np.intc)
    if form == _DENSE:
        table = _aligned_zeros(padded(inputs, unit) * padded(outputs, unit)).reshape(-1, padded(outputs, unit))
        table[:inputs, :outputs] = transposed.toarray()
    elif form != _SPARSE:
        table, spans = _spans(matrix, rows, unit) if form == _ROW_SPANS else _spans(transposed, columns, unit)
    starts, places = (part.astype(np.intc, copy=False) for part in (matrix.indptr, matrix.indices))
    values = np.ascontiguousarray(matrix.data)
    return Operator(matrix.shape, padded(outputs, unit), starts, places, values, form, table, spans)


def _reading(values: int) -> float:
    return values / 8 * (0.75 if values / 8 <= _CACHED_VECTORS else 1.5)


def _extents(matrix: csr_array) -> Integers:
    """(rows, 2): from the vector that holds each row's first entry, to just past its last."""
    extents, used = np.zeros((matrix.shape[0], 2), np.intp), np.diff(matrix.indptr) > 0
    if used.any():
        extents[used, 0] = np.minimum.reduceat(matrix.indices, matrix.indptr[:-1][used]) // 8 * 8
        extents[used, 1] = np.maximum.reduceat(matrix.indices, matrix.indptr[:-1][used]) + 1
    return extents


def _spans(matrix: csr_array, extents: Integers, unit: int) -> tuple[Floats, Positions]:
    first, stop = extents[:, 0], -(-extents[:, 1] // unit) * unit
    places = np.r_[0, np.cumsum(stop - first)]
    table = _aligned_zeros(places[-1])
    table[np.repeat(places[:-1] - first, np.diff(matrix.indptr)) + matrix.indices] = matrix.data
    return table, np.column_stack([first, stop, places[:-1]]).astype(np.intc)


def _aligned_zeros(count: int) -> Floats:
    memory = np.zeros(count + 8)
    return memory[-memory.ctypes.data % 64 // 8 :][:count]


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


def distinct_overlaps(a: csr_array) -> Overlaps:
    """Entry (i, j) of A D A' sums D over the leaves that i and j share, and few such sums are distinct."""
    # Two sums are the same if they agree at a random D. Each distinct weight stands in as a random number near 1,
    # or a tiny one would be lost in rounding.
    rng, (weights, which) = np.random.default_rng(0), np.unique(a.data, return_inverse=True)
    stand_ins, d = ((rng.uniform(1, 2, (count, 2)) @ [1, 1j]) for count in (len(weights), a.shape[1]))
    scaled, plain = with_values(a, stand_ins[which] * d[a.indices]), with_values(a, stand_ins[which])
    products = scaled @ plain.T
    below = tril(products, -1).tocoo()
    row, column = np.r_[: a.shape[0], below.row], np.r_[: a.shape[0], below.col]
    _, first, source = np.unique(np.r_[products.diagonal(), below.data], return_index=True, return_inverse=True)
    return Overlaps(a[row[first]].multiply(a[column[first]]).tocsr(), row, column, source.astype(np.intc))


def factor_pattern(overlaps: Overlaps, sums: Operator) -> FactorPattern:
    k, source = int(overlaps.rows.max()) + 1, overlaps.sources + 1.0
    lower = csr_array((source, (overlaps.rows, overlaps.columns)), (k, k))
    both = (lower + tril(lower, -1).T).tocsr()
    factor, order = ordered_cholesky(both)
    columns = factor.columns_by_row()
    diagonal = np.unique(columns, return_index=True)[1]  # no row before a column's own has an entry in it
    by_column = csr_array((np.ones(len(columns)), columns, np.r_[0, diagonal + 1]), (k, k)).tocsc()
    # The last columns fill up, and a dense elimination takes them about three times as fast.
    saved = np.cumsum(3 * np.diff(by_column.indptr)[::-1] ** 2.0 - np.arange(1, k + 1) ** 2.0)
    sparse = k - 1 - int(saved.argmax())
    rows = np.r_[by_column.indices[: by_column.indptr[sparse]], sparse + np.triu_indices(k - sparse)[1]]
    counts = np.r_[np.diff(by_column.indptr)[:sparse], np.arange(k - sparse, 0, -1)]
    found = both[order[rows], np.repeat(order, counts)]
    starts, sources = np.r_[0, np.cumsum(counts)], np.where(found > 0, found - 1, sums.shape[0])
    return FactorPattern(sums, sparse, *(array.astype(np.intc) for array in (order, starts, rows, sources)))
