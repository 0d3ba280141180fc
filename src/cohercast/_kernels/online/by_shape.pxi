# Loops over a few vectors cost as much as the arithmetic in them. Given their counts as constants, the compiler
# removes them; so `advance_block` is inlined once for each small shape. The including file defines it, and ThisStage.

from cohercast._kernels.platform.lanes cimport LANES
from cohercast._kernels.platform.members cimport GROUP, PAD


cdef inline void advance_by_shape(ThisStage stage, const Block* block) noexcept nogil:
    cdef bint few_inputs = GROUP == 1 and LANES > 2 and stage.shape.p_padded == PAD  # two lanes make long loops
    if few_inputs and stage.shape.m_padded == 2 * PAD:
        advance_block(stage, with_constant_sizes(stage.shape, 2), block)
    elif few_inputs and stage.shape.m_padded == 3 * PAD:
        advance_block(stage, with_constant_sizes(stage.shape, 3), block)
    else:
        advance_block(stage, stage.shape, block)


cdef inline Shape with_constant_sizes(Shape s, Py_ssize_t leaf_rows) noexcept nogil:
    s.k_padded, s.p_padded, s.m_padded, s.nodes_padded = PAD, PAD, leaf_rows * PAD, (1 + leaf_rows) * PAD
    return s
