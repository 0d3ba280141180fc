"""mean = S (base[leaves] + correction)"""

cimport cython

from cohercast._kernels.linalg.operators cimport apply, apply_sparse
from cohercast._kernels.linalg.vectors cimport blank, others
from cohercast._kernels.online.stage cimport OBSERVE, Block, Shape, Stage, Stream, Tick, locate
from cohercast._kernels.online.transfer cimport write_nodes
from cohercast._kernels.platform.lanes cimport vec
from cohercast._kernels.platform.members cimport WIDTH, only, real


@cython.final
cdef class Means(Stage):
    cdef Py_ssize_t room

    def __init__(self, model, part):
        super().__init__(model, part)
        self.room = model.scratch(self.shape.nodes_padded)

    cdef void run(self, const Block* block) noexcept nogil:
        if block.call.mode != OBSERVE:
            advance_by_shape(self, block)

    cdef inline void advance(self, Shape s, const Block* block, Tick* tick) noexcept nogil:
        cdef const vec* base = <const vec*>(tick.now + self.row.base + s.k_padded)
        cdef real* leaves = tick.mean + s.k_padded
        cdef real* room = block.scratch + self.room
        cdef const Stream* out = &block.call.mean
        cdef Py_ssize_t j
        for j in range(s.m_padded // WIDTH):
            (<vec*>leaves)[j] = base[j] + (<const vec*>(tick.now + self.row.correction))[j]
        if tick.issued & others(tick.gappy):
            apply(&self.aggregate, leaves, s.m_padded, tick.mean, s.k_padded)
        if tick.issued & tick.gappy:  # so that a missing leaf reaches only its ancestors
            apply_sparse(&self.aggregate, leaves, room)
            for j in range(s.k_padded // WIDTH):
                (<vec*>tick.mean)[j] = only(tick.gappy, (<vec*>room)[j], (<vec*>tick.mean)[j])
        blank(tick.mean, others(tick.issued), s.nodes_padded)
        write_nodes(s, self.order, block, locate(out, block, tick), out.per_member, tick.mean, room)


ctypedef Means ThisStage
include "each_tick.pxi"
