# A stage's loops over a few vectors cost as much as the arithmetic in them. Given their counts as constants, the
# compiler removes them; so a stage calls its inlined body once for each small shape.

from cohercast._kernels.online.stage cimport Shape
from cohercast._kernels.platform.members cimport GROUP, PAD


cdef inline bint is_small(Shape s, Py_ssize_t leaf_rows) noexcept nogil:
    """Whether the inputs fill one padded row, and the leaves this many."""
    return GROUP == 1 and s.p_padded == PAD and s.m_padded == leaf_rows * PAD


cdef inline Shape small(Shape s, Py_ssize_t leaf_rows) noexcept nogil:
    s.k_padded, s.p_padded, s.m_padded, s.nodes_padded = PAD, PAD, leaf_rows * PAD, (1 + leaf_rows) * PAD
    return s
