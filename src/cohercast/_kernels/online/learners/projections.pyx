"""Weighted least squares: z = (D[aggregates] + A D[leaves] A')^-1 x, and the leaves move by D[leaves] A' z.

D changes at every tick, but most aggregates of a hierarchy share no leaves. So the matrix has a sparse L D L', whose
pattern is found once; in a tree it has no more entries than the matrix. Each lane holds one tick's one system.
"""

cimport cython
from libc.math cimport INFINITY

from cohercast._kernels.linalg.systems cimport SMALLEST_PIVOT, eliminate_in_blocks, from_lanes, invert_pivot, to_lanes
from cohercast._kernels.linalg.operators cimport Operator
from cohercast._kernels.online.stage cimport SIZE_AWARE, TOP_DOWN, Block, Projector, Shape, Tick
from cohercast._kernels.platform.lanes cimport LANES, lane, splat, vec, where_above
from cohercast._kernels.platform.members cimport fused, fused_less

import numpy as np


cdef struct Scratch:  # in lanes, but for `marked`
    Py_ssize_t variances, x, overlaps, matrix, thresholds, lower, column, leaves, marked


cdef struct Waiting:  # one of each for a lane
    (const double*)[LANES] variances, x
    (double*)[LANES] corrections
    Py_ssize_t count


cdef inline vec row_times(const Operator* matrix, Py_ssize_t i, const vec* source) noexcept nogil:
    cdef vec even = splat(0), odd = splat(0)
    cdef Py_ssize_t place = matrix.starts[i], stop = matrix.starts[i + 1]
    while place + 1 < stop:
        even = fused(matrix.values[place], source[matrix.columns[place]], even)
        odd = fused(matrix.values[place + 1], source[matrix.columns[place + 1]], odd)
        place += 2
    if place < stop:
        even = fused(matrix.values[place], source[matrix.columns[place]], even)
    return even + odd


cdef inline vec* row_of(vec* matrix, size_t i) noexcept nogil:
    """The triangle has room for every entry, so that none needs looking up. Only those of the pattern are touched."""
    return matrix + i * (i + 1) // 2


@cython.final
cdef class Projections(Projector):
    cdef Scratch at
    cdef Operator spread, overlap  # A', and the distinct sums that make up A D A', with 0 as one more
    cdef const int* elimination_order  # of the aggregates; the matrix is in this order
    cdef const int* starts  # of each column's entries, the diagonal first
    cdef const int* rows
    cdef const int* sources  # the output of `overlap` that each entry starts from
    cdef const int* dense_starts  # of the rows' parts in the full columns, as systems.pxd takes them
    cdef Py_ssize_t sparse, first_candidate, count  # `sparse` columns come before the full ones
    cdef double idle

    def __init__(self, model, part):
        super().__init__(model, part)
        pattern, s = model.projection_pattern, self.shape
        self.spread, self.overlap = self.operator(model.spread), self.operator(pattern.overlap)
        self.elimination_order, self.starts = <int*>self.keep(pattern.order), <int*>self.keep(pattern.starts)
        self.rows, self.sources = <int*>self.keep(pattern.rows), <int*>self.keep(pattern.sources)
        self.idle, self.sparse = model.candidates.idle, pattern.sparse
        rows = np.minimum(np.arange(self.sparse, s.k + 5), s.k + 1)  # the right-hand side is row k, and one is spare
        self.dense_starts = <int*>self.keep((rows * (rows + 1) // 2 + self.sparse).astype(np.intc))
        self.first_candidate, self.count = model.candidates.ridges, model.candidates.count - model.candidates.ridges
        sizes = {"variances": s.nodes_padded, "overlaps": self.overlap.outputs + 1, "leaves": s.m_padded}
        sizes |= dict.fromkeys(("x", "column", "marked"), s.k_padded) | {"thresholds": 3 * s.k}
        sizes |= {"lower": int(pattern.starts[self.sparse]), "matrix": (s.k + 2) * (s.k + 3) // 2}
        self.at = model.named_scratch(**{name: LANES * size for name, size in sizes.items()})

    cdef void run(self, const Block* block) noexcept nogil:
        cdef Shape s = self.shape
        cdef Waiting waiting
        cdef const Tick* tick
        cdef const double* x
        cdef Py_ssize_t i, c, candidate
        waiting.count = 0
        for i in range(block.count if self.count else 0):
            tick = &block.ticks[i]
            if not tick.issued:
                continue
            x = self.mark_absent(block, tick, waiting.count) if tick.gappy else tick.now + self.row.inputs
            for c in range(2):
                candidate = self.first_candidate + c
                waiting.variances[waiting.count] = tick.variances + (SIZE_AWARE if c else TOP_DOWN) * s.nodes_padded
                waiting.x[waiting.count] = x
                waiting.corrections[waiting.count] = tick.now + self.row.candidates + candidate * s.m_padded
                tick.now[self.row.leverages + candidate] = 0
                waiting.count += 1
            if waiting.count == LANES:
                self.correct(block, &waiting)
        if waiting.count:
            self.correct(block, &waiting)

    cdef const double* mark_absent(self, const Block* block, const Tick* tick, Py_ssize_t place) noexcept nogil:
        """As infinite, so that they are left out with those that are too large."""
        cdef double* x = block.scratch + self.at.marked + place * self.shape.k_padded
        cdef Py_ssize_t j
        for j in range(self.shape.k):
            x[j] = INFINITY if tick.absent[j] > 0 else tick.now[self.row.inputs + j]
        return x

    cdef void correct(self, const Block* block, Waiting* waiting) noexcept nogil:
        cdef const vec* variances = <const vec*>(block.scratch + self.at.variances) + self.shape.k_padded
        cdef const vec* z = self.solve(block, waiting, self.idle)
        cdef vec* leaves = <vec*>(block.scratch + self.at.leaves)
        cdef Operator spread = self.spread
        cdef Py_ssize_t j
        for j in range(spread.outputs):
            leaves[j] = variances[j] * row_times(&spread, j, z)
        from_lanes(waiting.corrections, waiting.count, leaves, self.shape.m_padded)
        waiting.count = 0

    cdef void project(self, const Block* block, const double* variances, const double* x, double* z) noexcept nogil:
        cdef Waiting waiting
        cdef Py_ssize_t j
        waiting.variances[0], waiting.x[0], waiting.count = variances, x, 1
        cdef const vec* solution = self.solve(block, &waiting, 0)
        for j in range(self.shape.k):
            z[j] = lane(solution[j], 0)

    cdef const vec* solve(self, const Block* block, Waiting* waiting, double idle) noexcept nogil:
        cdef vec* x = <vec*>(block.scratch + self.at.x)
        cdef vec* matrix = <vec*>(block.scratch + self.at.matrix)
        cdef vec* z = row_of(matrix, self.shape.k)
        cdef const vec* lower = <const vec*>(block.scratch + self.at.lower)
        cdef vec* thresholds = <vec*>(block.scratch + self.at.thresholds)
        cdef vec value
        cdef Py_ssize_t j, entry
        to_lanes(<vec*>(block.scratch + self.at.variances), waiting.variances, waiting.count, self.shape.nodes_padded)
        to_lanes(x, waiting.x, waiting.count, self.shape.k_padded)
        self.pose(block.scratch, idle)
        self.eliminate(block.scratch)
        eliminate_in_blocks(matrix, self.dense_starts, self.shape.k - self.sparse, thresholds + self.sparse)
        for j in range(self.sparse - 1, -1, -1):
            value = z[j]
            for entry in range(self.starts[j + 1] - 1, self.starts[j], -1):
                value = fused_less(lower[entry], z[self.rows[entry]], value)
            z[j] = value
        for j in range(self.shape.k):
            x[self.elimination_order[j]] = z[j]
        return x

    cdef inline void pose(self, double* scratch, double idle) noexcept nogil:
        cdef const vec* variances = <const vec*>(scratch + self.at.variances)
        cdef const vec* x = <const vec*>(scratch + self.at.x)
        cdef vec* overlaps = <vec*>(scratch + self.at.overlaps)
        cdef vec* matrix = <vec*>(scratch + self.at.matrix)
        cdef vec diagonal
        cdef Py_ssize_t i, j, entry
        for i in range(self.overlap.outputs):
            overlaps[i] = row_times(&self.overlap, i, variances + self.shape.k_padded)
        for j in range(self.shape.k):
            i = self.elimination_order[j]
            diagonal = variances[i] + overlaps[self.sources[self.starts[j]]]
            (<vec*>(scratch + self.at.thresholds))[j] = SMALLEST_PIVOT * diagonal
            row_of(matrix, j)[j] = diagonal = where_above(idle * x[i] * x[i], diagonal, splat(0), diagonal)
            row_of(matrix, self.shape.k)[j] = where_above(diagonal, splat(0), x[i], splat(0))
            for entry in range(self.starts[j] + 1, self.starts[j + 1]):
                row_of(matrix, self.rows[entry])[j] = overlaps[self.sources[entry]]

    cdef inline void eliminate(self, double* scratch) noexcept nogil:
        """The sparse columns: fill `lower` with L, and turn z into (L D)^-1 z."""
        cdef vec* matrix = <vec*>(scratch + self.at.matrix)
        cdef vec* column = <vec*>(scratch + self.at.column)
        cdef vec* z = row_of(matrix, self.shape.k)
        cdef vec* row
        cdef const int* rows
        cdef vec inverse, factor, forward
        cdef Py_ssize_t a, b, j, first
        for j in range(self.sparse):
            inverse = invert_pivot(row_of(matrix, j)[j], (<vec*>(scratch + self.at.thresholds))[j])
            first, forward = self.starts[j] + 1, z[j]
            rows, z[j] = self.rows + first, forward * inverse
            for a in range(self.starts[j + 1] - first):
                row = row_of(matrix, rows[a])
                column[a] = row[j]
                (<vec*>(scratch + self.at.lower))[first + a] = factor = row[j] * inverse
                z[rows[a]] = fused_less(factor, forward, z[rows[a]])
                for b in range(a + 1):
                    row[rows[b]] = fused_less(factor, column[b], row[rows[b]])
