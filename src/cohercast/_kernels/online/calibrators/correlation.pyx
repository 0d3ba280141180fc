"""For `full_covariance`: weighted outer products of the leaves' residuals, each over its recent size."""

cimport cython

from cohercast._kernels.linalg.vectors cimport magnitude, rank_one_update
from cohercast._kernels.online.residuals cimport find_residuals
from cohercast._kernels.online.stage cimport Block, Shape, Stage, Tick
from cohercast._kernels.platform.lanes cimport LANES, larger, smaller, splat, vec, where_above


cdef struct Rules:
    double forgetting, scale_gain, largest_residual


cdef struct State:
    Py_ssize_t products, scale


@cython.final
cdef class Correlation(Stage):
    cdef Rules rule
    cdef State at
    cdef Py_ssize_t residuals

    def __init__(self, model, part):
        super().__init__(model, part)
        self.rule, self.at, self.residuals = part.constants, model.offsets(part), model.scratch(self.shape.nodes_padded)

    cdef void run(self, const Block* block) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(block.count):
            if block.ticks[i].answered:
                self.learn(self.shape, block, &block.ticks[i])

    cdef inline void learn(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef vec* scale = <vec*>(block.state + self.at.scale)
        cdef vec* leaves = <vec*>(block.scratch + self.residuals + s.k_padded)
        cdef vec zero = splat(0), size, usual
        cdef Py_ssize_t j
        find_residuals(s, &self.row, &self.aggregate, tick, block.scratch + self.residuals)
        for j in range(s.m_padded // LANES):
            size = magnitude(leaves[j])
            usual = where_above(scale[j], zero, scale[j], size)
            leaves[j] /= larger(usual, size * (1 / self.rule.largest_residual))
            leaves[j] = where_above(size, zero, leaves[j], zero)
            usual += self.rule.scale_gain * (smaller(size, self.rule.largest_residual * usual) - usual)
            scale[j] = where_above(size, zero, usual, scale[j])
        rank_one_update(
            block.state + self.at.products, s.m, s.m_padded, s.m_padded, self.rule.forgetting, 1,
            <double*>leaves, <double*>leaves,
        )
