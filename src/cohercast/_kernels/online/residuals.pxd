from cohercast._kernels.linalg.operators cimport Operator, apply
from cohercast._kernels.online.stage cimport Row, Shape, Tick
from cohercast._kernels.platform.lanes cimport root, splat, vec, where_above
from cohercast._kernels.platform.members cimport WIDTH, real


cdef inline void find_residuals(
    Shape s, const Row* row, const Operator* aggregate, const Tick* tick, real* residuals
) noexcept nogil:
    """Every node's outcome less its reconciled forecast; 0 where that is not known."""
    cdef const vec* error = <const vec*>(tick.error + s.k_padded)
    cdef const vec* correction = <const vec*>(tick.due + row.correction)
    cdef const vec* known = <const vec*>tick.known
    cdef vec* leaves = <vec*>(residuals + s.k_padded)
    cdef Py_ssize_t j
    for j in range(s.m_padded // WIDTH):
        leaves[j] = error[j] - correction[j]
        if tick.unanswered_somewhere:
            leaves[j] = where_above(known[s.k_padded // WIDTH + j], splat(0), leaves[j], splat(0))
    apply(aggregate, <real*>leaves, s.m_padded, residuals, s.k_padded)
    if tick.unanswered_somewhere:
        for j in range(s.k_padded // WIDTH):
            (<vec*>residuals)[j] *= root(known[j])
