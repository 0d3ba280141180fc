# D, each node's mean squared base error, and what follows from it.

from cohercast._kernels.linalg.vectors cimport unless_gap
from cohercast._kernels.online.stage cimport LARGEST_VALUE, Row, Shape, Tick
from cohercast._kernels.platform.lanes cimport larger, root, smaller, splat, vec, where_above
from cohercast._kernels.platform.members cimport WIDTH, only, real


cdef inline void keep_known_errors(Shape s, const Row* row, Tick* tick, real* known) noexcept nogil:
    """`known` is positive for the nodes that have both a forecast and an outcome; the others' errors become 0."""
    cdef const vec* base = <const vec*>(tick.due + row.base)
    cdef vec* error = <vec*>tick.error
    cdef Py_ssize_t j
    for j in range(s.nodes_padded // WIDTH):
        (<vec*>known)[j] = unless_gap(base[j], (<vec*>tick.known)[j], splat(0))
        error[j] = where_above((<vec*>known)[j], splat(0), error[j], splat(0))


cdef inline vec top_down_variance(vec variance, vec factor) noexcept nogil:
    """These trust aggregates as OLS does, and yet leave an exact node alone. Model.top_down has the factors."""
    return root(variance) * factor


cdef inline const real* leaf_targets(
    Shape s, const Row* row, const Tick* tick, double largest, real* room
) noexcept nogil:
    """The leaves' errors to learn from. A leaf's own prediction stands in for a missing one, so its weights stay put.

    That is held to `largest` of the leaf's usual errors, or extreme inputs would feed on it and the weights diverge.
    """
    cdef const vec* predicted = <const vec*>(tick.due + row.candidates)
    cdef const vec* known = <const vec*>(tick.known + s.k_padded)
    cdef const vec* mse = <const vec*>(tick.variances + s.k_padded)
    cdef const vec* target = <const vec*>(tick.target + s.k_padded)
    cdef vec limit, imputed
    cdef Py_ssize_t j
    if not tick.unanswered_somewhere:
        return <const real*>target
    for j in range(s.m_padded // WIDTH):
        limit = where_above(mse[j], splat(0), largest * root(mse[j]), splat(LARGEST_VALUE))
        imputed = only(tick.learns, larger(smaller(predicted[j], limit), -limit), splat(0))
        (<vec*>room)[j] = where_above(known[j], splat(0), target[j], imputed)
    return room
