# The ridge's sums over past rows, one of each for every forgetting factor:
#
#     K <- lambda K + w x x'        L <- lambda L + w x y'        H <- lambda^2 H + w^2 u x x'        n <- lambda n + w
#
# x is a row's inputs, y its leaves' errors, w its weight and u its variance.

from cohercast._kernels.linalg.vectors cimport rank_one_update, update_rows
from cohercast._kernels.online.stage cimport Shape
from cohercast._kernels.platform.members cimport PAD, real


cdef struct SumsState:
    Py_ssize_t gram, cross, noise, rows  # K, L, H and n


cdef struct Sums:
    SumsState at
    Py_ssize_t factors, packed
    const double* forgetting
    bint whole_noise  # as every tick multiplies by H; otherwise it is a triangle, like K


cdef inline real* gram_of(const Sums* sums, real* state, Py_ssize_t factor) noexcept nogil:
    return state + sums.at.gram + factor * sums.packed


cdef inline real* cross_of(Shape s, const Sums* sums, real* state, Py_ssize_t factor) noexcept nogil:
    return state + sums.at.cross + factor * s.p * s.m_padded


cdef inline real* noise_of(Shape s, const Sums* sums, real* state, Py_ssize_t factor) noexcept nogil:
    return state + sums.at.noise + factor * (s.p * s.p_padded if sums.whole_noise else sums.packed)


cdef inline void update_triangle(Shape s, real* triangle, real decay, real weight, const real* x) noexcept nogil:
    cdef Py_ssize_t part, count, length
    for part in range(s.p_padded // <size_t>PAD):  # PAD rows of one length
        count, length = min(<Py_ssize_t>PAD, s.p - part * PAD), (part + 1) * PAD
        update_rows(triangle, count, length, length, decay, weight, x + part * PAD, x)
        triangle += count * length


cdef inline void add_inputs(
    Shape s, const Sums* sums, real* state, Py_ssize_t factor, real decay, real weight, const real* x
) noexcept nogil:
    """K and n"""
    state[sums.at.rows + factor] = decay * state[sums.at.rows + factor] + weight
    update_triangle(s, gram_of(sums, state, factor), decay, weight, x)


cdef inline void add_errors(
    Shape s, const Sums* sums, real* state, Py_ssize_t factor, real decay, real weight, real noise,
    const real* x, const real* y,
) noexcept nogil:
    """L and H; `noise` is w^2 u."""
    rank_one_update(cross_of(s, sums, state, factor), s.p, s.m_padded, s.m_padded, decay, weight, x, y)
    if sums.whole_noise:
        rank_one_update(noise_of(s, sums, state, factor), s.p, s.p_padded, s.p_padded, decay * decay, noise, x, x)
    else:
        update_triangle(s, noise_of(s, sums, state, factor), decay * decay, noise, x)
