# Missing values. None of this runs while every member's rows are complete.

from libc.math cimport NAN

from cohercast._kernels.linalg.operators cimport Operator, apply
from cohercast._kernels.linalg.vectors cimport blank, copy, others, unless_gap
from cohercast._kernels.online.stage cimport Shape, Tick
from cohercast._kernels.platform.lanes cimport splat, vec
from cohercast._kernels.platform.members cimport WIDTH, Members, above, each, node_sum, only, pick, real, real_root


cdef struct GapRules:
    double least_share  # of an aggregate's leaves, for their sum to stand in for it
    double patience, more_patience  # outcomes with gaps before that happens: at first, and more after a whole one
    double memory  # of how often forecasts have gaps


cdef struct GapState:
    Py_ssize_t missed, last_outcome_complete, issues, gappy_issues


cdef struct Gaps:
    GapRules rule
    GapState at
    Operator coverage  # each aggregate's equal shares of its leaves


cdef inline real split_gaps(real* values, real* missing, Py_ssize_t padded) noexcept nogil:
    """Replace each NaN by 0, mark its place with 1, and count them."""
    cdef vec value, gaps = splat(0)
    cdef Py_ssize_t j
    for j in range(padded // WIDTH):
        value = (<vec*>values)[j]
        (<vec*>values)[j] = unless_gap(value, value, splat(0))
        (<vec*>missing)[j] = unless_gap(value, splat(0), splat(1))
        gaps += (<vec*>missing)[j]
    return node_sum(gaps)


cdef inline void mark_unknown_outcomes(
    Shape s, const Gaps* gaps, real* state, Tick* tick, real* missing
) noexcept nogil:
    """Zero the leaves' missing errors, fill `known`, and settle who is answered.

    Reconciled leaves' errors offset each other, so a partial sum tends to overstate an aggregate's.
    It is used only when a whole one has not come for long.
    """
    cdef real* missed = state + gaps.at.missed
    cdef real* was_complete = state + gaps.at.last_outcome_complete
    cdef real share, run
    cdef Members partly, whole, uses_partial_sum
    cdef Py_ssize_t j
    blank(tick.error + s.k_padded, others(tick.answered), s.m_padded)
    tick.answered = above(<double>s.m, split_gaps(tick.error + s.k_padded, missing, s.m_padded))
    if not tick.answered:
        return
    partly = tick.answered & tick.unanswered_somewhere
    for j in range(s.m_padded // WIDTH):
        (<vec*>(tick.known + s.k_padded))[j] = 1.0 - (<vec*>missing)[j]
    apply(&gaps.coverage, missing, s.m_padded, tick.known, s.k_padded)
    for j in range(s.k_padded):
        share = 1.0 - tick.known[j]
        whole = others(above(1, share))
        run = pick(whole | above(was_complete[0], 0), -gaps.rule.more_patience, missed[j] + 1.0)
        missed[j] = only(partly, run, missed[j])
        tick.known[j] = pick(whole & tick.answered, 1, 0)
        uses_partial_sum = partly & above(run, gaps.rule.patience) & above(share, gaps.rule.least_share - 1e-9)
        if uses_partial_sum:  # its variance goes as share for independent leaves, and as share^2 for identical ones
            tick.known[j] = only(uses_partial_sum, each(1) / (share * real_root(share)), tick.known[j])
    was_complete[0] = only(partly, 0, was_complete[0])


cdef inline void mark_absent_inputs(
    Shape s, const Gaps* gaps, const Operator* aggregate, Tick* tick, real* base, real* inputs, real* room
) noexcept nogil:
    """Form the incoherences of forecasts with gaps: NaN in `base`, 0 in `inputs`, 1 in `absent`.

    `room` holds two node arrays.
    """
    cdef real* sums = room
    cdef real* missing = room + s.nodes_padded
    cdef Py_ssize_t j
    copy(sums + s.k_padded, base + s.k_padded, s.m_padded)
    tick.issued = above(<double>s.m, split_gaps(sums + s.k_padded, missing + s.k_padded, s.m_padded))
    if not tick.issued:
        return
    apply(aggregate, sums + s.k_padded, s.m_padded, sums, s.k_padded)
    apply(&gaps.coverage, missing + s.k_padded, s.m_padded, missing, s.k_padded)
    for j in range(s.k):
        base[j] = pick(above(missing[j], 0), NAN, base[j])
        inputs[j] = base[j] - sums[j]
    split_gaps(inputs, tick.absent, s.p_padded)


cdef inline Members count_issue(const Gaps* gaps, real* state, const Tick* tick, bint counts) noexcept nogil:
    """Say who has issued with gaps, although most of their forecasts are complete."""
    cdef real* issues = state + gaps.at.issues
    cdef real* gappy_issues = state + gaps.at.gappy_issues
    cdef Members gappy = tick.issued & tick.gappy
    cdef Members unusual = gappy & above(issues[0], 2.0 * gappy_issues[0]) if gappy else 0
    cdef real memory = only(tick.issued, gaps.rule.memory, 1)
    if counts:
        issues[0] = memory * issues[0] + pick(tick.issued, 1, 0)
        gappy_issues[0] = memory * gappy_issues[0] + pick(gappy, 1, 0)
    return unusual
