# Sums over the last `length` rows alone: each row is kept in a ring, and subtracted when it leaves.
#
# Subtracting leaves rounding errors in proportion to what has left. So every column of the ring has a margin: the
# weighted squares that it holds, less a share of those that have left. When one is used up, the sums are formed again.

from cohercast._kernels.linalg.vectors cimport copy
from cohercast._kernels.online.learners.sums cimport Sums, add_errors, add_inputs
from cohercast._kernels.online.stage cimport Shape
from cohercast._kernels.platform.lanes cimport LANES, any_above, smaller, splat, vec
from cohercast._kernels.platform.members cimport fused


cdef extern from *:
    const double SHARE_OF_THOSE_LEFT "1e-3"


cdef struct RingState:
    Py_ssize_t inputs, errors, weights, noise, learned  # the weights are before forgetting
    Py_ssize_t input_margins, error_margins, noise_margin


cdef struct Ring:
    RingState at
    Py_ssize_t length
    const double* remaining  # of a row's weight when it leaves, for each forgetting factor


cdef struct KeptRow:
    double* x
    double* y
    double weight, variance


cdef inline KeptRow kept_row(Shape s, const Ring* ring, double* state, Py_ssize_t place) noexcept nogil:
    return KeptRow(
        state + ring.at.inputs + place * s.p_padded, state + ring.at.errors + place * s.m_padded,
        state[ring.at.weights + place], state[ring.at.noise + place],
    )


cdef inline Py_ssize_t oldest_place(const Ring* ring, const double* state) noexcept nogil:
    return <Py_ssize_t>state[ring.at.learned] % ring.length


cdef inline void fade_rows(const Ring* ring, double* state, double decay) noexcept nogil:
    cdef Py_ssize_t i
    if decay != 1:
        for i in range(ring.length):
            state[ring.at.weights + i] *= decay


cdef inline void add_row(
    Shape s, const Sums* sums, double* state, Py_ssize_t factor, double decay, KeptRow row, double share
) noexcept nogil:
    """With a negative share of its weight, the row is taken out."""
    cdef double weight = share * row.weight
    add_inputs(s, sums, state, factor, decay, weight, row.x)
    add_errors(s, sums, state, factor, decay, weight, weight * abs(weight) * row.variance, row.x, row.y)


cdef inline vec update_margins(
    vec* margins, double decay, double weight, const vec* values, Py_ssize_t padded, vec least
) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(padded // LANES):
        margins[j] = fused(weight * values[j], values[j], decay * margins[j])
        least = smaller(least, margins[j])
    return least


cdef inline bint count_in_margins(
    Shape s, const Ring* ring, double* state, double decay, KeptRow row, double share
) noexcept nogil:
    """Say whether a margin is used up."""
    cdef double weight = share * row.weight
    state[ring.at.noise_margin] = decay * state[ring.at.noise_margin] + weight * row.variance
    cdef vec least = splat(state[ring.at.noise_margin])
    least = update_margins(<vec*>(state + ring.at.input_margins), decay, weight, <vec*>row.x, s.p_padded, least)
    least = update_margins(<vec*>(state + ring.at.error_margins), decay, weight, <vec*>row.y, s.m_padded, least)
    return any_above(splat(0), least)


cdef inline bint slide(
    Shape s, const Ring* ring, const Sums* sums, double* state, double decay, KeptRow new, Py_ssize_t place
) noexcept nogil:
    """Take the row at `place` out of sums that already hold the new one, which replaces it. Say whether to `resum`."""
    cdef KeptRow old = kept_row(s, ring, state, place)
    cdef Py_ssize_t f
    for f in range(sums.factors):
        add_row(s, sums, state, f, 1, old, -ring.remaining[f])
    # The first factor has the longest memory, so what leaves counts most there.
    count_in_margins(s, ring, state, sums.forgetting[0] * decay, new, 1)
    cdef bint used_up = count_in_margins(s, ring, state, 1, old, -ring.remaining[0] * (1 + SHARE_OF_THOSE_LEFT))
    copy(old.x, new.x, s.p_padded)
    copy(old.y, new.y, s.m_padded)
    state[ring.at.weights + place], state[ring.at.noise + place] = new.weight, new.variance
    state[ring.at.learned] += 1
    return used_up


cdef inline void resum(Shape s, const Ring* ring, const Sums* sums, double* state) noexcept nogil:
    cdef Py_ssize_t i, f, oldest = oldest_place(ring, state)
    cdef KeptRow row
    for i in range(ring.length):
        row = kept_row(s, ring, state, (oldest + i) % ring.length)
        for f in range(sums.factors):
            add_row(s, sums, state, f, sums.forgetting[f] if i else 0, row, 1)
        count_in_margins(s, ring, state, sums.forgetting[0] if i else 0, row, 1)
