"""The paper's Gaussian variance: a weighted mean of each node's squared residuals, times the tick's inflation."""

cimport cython
from libc.math cimport NAN

from cohercast._kernels.linalg.vectors cimport unless_gap
from cohercast._kernels.online.averages cimport count_row
from cohercast._kernels.online.residuals cimport find_residuals
from cohercast._kernels.online.stage cimport OBSERVE, Block, Row, Shape, Stage, Stream, Tick, locate
from cohercast._kernels.online.transfer cimport write_nodes
from cohercast._kernels.platform.lanes cimport splat, vec, where_above
from cohercast._kernels.platform.members cimport WIDTH, each, fused, only, real


cdef struct State:
    Py_ssize_t variance, rows


cdef inline real inflation(const Row* row, const real* slot) noexcept nogil:
    """A tick's variance over the usual one. Its residual holds the weights' error too, so that is counted once."""
    return slot[row.row_variance] + slot[row.leverage]


@cython.final
cdef class Plain(Stage):
    cdef State at
    cdef double forgetting
    cdef Py_ssize_t nodes, reordered

    def __init__(self, model, part):
        super().__init__(model, part)
        self.at, self.forgetting = model.offsets(part), part.constants["forgetting"]
        self.nodes, self.reordered = model.scratch(self.shape.nodes_padded), model.scratch(self.shape.nodes_padded)

    cdef void run(self, const Block* block) noexcept nogil:
        advance_by_shape(self, block)

    cdef inline void advance(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        if tick.answered:
            self.learn(s, block, tick)
        if block.call.mode != OBSERVE:
            self.issue(s, block, tick)

    cdef inline void learn(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef vec* variance = <vec*>(block.state + self.at.variance)
        cdef vec* residuals = <vec*>(block.scratch + self.nodes)
        cdef real deflation = only(tick.answered, each(1) / inflation(&self.row, tick.due), 0)
        cdef vec gain, weight = splat(1)
        cdef Py_ssize_t j
        find_residuals(s, &self.row, &self.aggregate, tick, <real*>residuals)
        for j in range(s.nodes_padded // WIDTH):
            if tick.unanswered_somewhere:
                weight = where_above((<const vec*>tick.known)[j], splat(0), splat(1), splat(0))
            gain = count_row(<vec*>(block.state + self.at.rows) + j, weight, splat(self.forgetting))
            variance[j] = fused(gain, fused(residuals[j] * deflation, residuals[j], -variance[j]), variance[j])

    cdef inline void issue(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef const vec* variance = <const vec*>(block.state + self.at.variance)
        cdef const vec* rows = <const vec*>(block.state + self.at.rows)
        cdef const Stream* out = &block.call.spread
        cdef vec* result = <vec*>(block.scratch + self.nodes)
        cdef real* reordered = block.scratch + self.reordered
        cdef real factor = inflation(&self.row, tick.now)
        cdef Py_ssize_t j
        for j in range(s.nodes_padded // WIDTH):
            result[j] = where_above(rows[j], splat(0), factor * variance[j], splat(NAN))
            if tick.gappy:
                result[j] = unless_gap((<const vec*>tick.mean)[j], result[j], splat(NAN))
        write_nodes(s, self.order, block, locate(out, block, tick), out.per_member, <real*>result, reordered)


ctypedef Plain ThisStage
include "../each_tick.pxi"
