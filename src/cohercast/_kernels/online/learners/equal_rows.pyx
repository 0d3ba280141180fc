"""For explicit settings: every row counts in full, and D is their weighted mean."""

cimport cython

from cohercast._kernels.linalg.vectors cimport copy
from cohercast._kernels.online.averages cimport count_row
from cohercast._kernels.online.learners.base_errors cimport keep_known_errors
from cohercast._kernels.online.stage cimport Block, Shape, Stage, Tick
from cohercast._kernels.platform.lanes cimport splat, vec, where_above
from cohercast._kernels.platform.members cimport WIDTH, each, fused, only, real, widen


cdef struct State:
    Py_ssize_t mse, rows


@cython.final
cdef class EqualRows(Stage):
    cdef State at
    cdef double forgetting
    cdef Py_ssize_t known
    cdef bint aggregate_errors

    def __init__(self, model, part):
        super().__init__(model, part)
        self.at, self.forgetting = model.offsets(part), part.constants["forgetting"]
        self.known, self.aggregate_errors = model.scratch(self.shape.nodes_padded), model.needs_aggregate_errors

    cdef void run(self, const Block* block) noexcept nogil:
        advance_by_shape(self, block)

    cdef inline void advance(self, Shape s, const Block* block, Tick* tick) noexcept nogil:
        cdef vec* mse = <vec*>(block.state + self.at.mse)
        cdef vec* rows = <vec*>(block.state + self.at.rows)
        cdef const vec* error = <const vec*>tick.error
        cdef real* known = block.scratch + self.known
        cdef bint gaps = tick.learns and tick.unanswered_somewhere
        cdef vec weight, gain
        cdef Py_ssize_t j
        tick.target = tick.error
        tick.scalars.weight, tick.scalars.decay, tick.scalars.data_weight = only(tick.learns, 1, 0), each(1), each(1)
        if gaps:
            keep_known_errors(s, &self.row, tick, known)
        if tick.learns:
            for j in range(0 if self.aggregate_errors else s.k_padded // WIDTH, s.nodes_padded // WIDTH):
                weight = widen(tick.scalars.weight)
                if gaps:
                    weight = where_above((<vec*>known)[j], splat(0), weight, splat(0))
                gain = count_row(&rows[j], weight, splat(self.forgetting))
                mse[j] = fused(gain, fused(error[j], error[j], -mse[j]), mse[j])
        if gaps or self.aggregate_errors:
            copy(tick.variances, <real*>mse, s.nodes_padded)


ctypedef EqualRows ThisStage
include "../each_tick.pxi"
