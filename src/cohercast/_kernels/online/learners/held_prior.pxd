# The default holds its ridges' prior s Q still for some rows, and lets it fade as K does. A row then changes K + s Q
# by rank one. Accuracy does not suffer, since the variances behind Q are averages over many more rows than that.

from cohercast._kernels.linalg.vectors cimport copy
from cohercast._kernels.online.stage cimport Shape
from cohercast._kernels.platform.lanes cimport LANES, any_above, lane_sum, larger, splat, vec


cdef struct HoldingRules:  # a prior is held no longer than for ...
    double most_rows, share_of_rows  # ... so many rows, or this share of those seen, ...
    double variance_factor, strength_factor  # ... or until the present one differs from it by these


cdef struct HoldingState:
    Py_ssize_t variances, powers, strengths
    Py_ssize_t age  # 1 and the rows since the prior was taken; 0 while there is none


cdef struct Holding:
    HoldingRules rule
    HoldingState at
    Py_ssize_t systems  # 0 if no prior is ever held


cdef struct VariancePrior:
    const double* variances  # nodes
    const double* powers  # inputs: the regressors' mean squares, and 0 for the others
    const double* strengths  # systems


cdef inline void describe_holding(Holding* holding, model) except *:
    if "prior" in model.parts:
        part = model.parts["prior"]
        holding.rule, holding.at, holding.systems = part.constants, model.offsets(part), model.candidates.ridge_systems


cdef inline bint is_held(const Holding* holding, const double* state) noexcept nogil:
    return holding.systems and state[holding.at.age] > 0


cdef inline VariancePrior held_prior(const Holding* holding, const double* state) noexcept nogil:
    return VariancePrior(state + holding.at.variances, state + holding.at.powers, state + holding.at.strengths)


cdef inline double longest_hold(const Holding* holding, double rows) noexcept nogil:
    return min(holding.rule.most_rows, holding.rule.share_of_rows * rows)


cdef inline bint differ(const double* held, const double* present, Py_ssize_t padded, double factor) noexcept nogil:
    """An exact forecast's variance is rounding error, whose changes must not decide anything."""
    cdef vec a, b, excess = splat(0), total = splat(0)
    cdef Py_ssize_t j
    for j in range(padded // LANES):
        a, b = (<const vec*>held)[j], (<const vec*>present)[j]
        excess, total = larger(excess, larger(a - factor * b, b - factor * a)), total + b
    return any_above(excess, splat(1e-18 * lane_sum(total)))


cdef inline bint renew_prior(
    Shape s, const Holding* holding, double* state, VariancePrior present, double rows
) noexcept nogil:
    """After a row is learned and the held strengths have faded, take the present prior if it is time to."""
    cdef VariancePrior held = held_prior(holding, state)
    cdef double factor = holding.rule.strength_factor, age = state[holding.at.age] + 1
    cdef bint renews = age == 1 or age > longest_hold(holding, rows)
    cdef Py_ssize_t c
    for c in range(holding.systems):
        renews |= max(held.strengths[c], present.strengths[c]) > factor * min(held.strengths[c], present.strengths[c])
    renews |= differ(held.variances, present.variances, s.nodes_padded, holding.rule.variance_factor)
    if s.p > s.k:
        renews |= differ(held.powers, present.powers, s.p_padded, holding.rule.variance_factor)
    state[holding.at.age] = 1 if renews else age
    if renews:
        copy(state + holding.at.variances, present.variances, s.nodes_padded)
        copy(state + holding.at.powers, present.powers, s.p_padded)
        for c in range(holding.systems):
            state[holding.at.strengths + c] = present.strengths[c]
    return renews
