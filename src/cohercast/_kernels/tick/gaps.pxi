# Missing values. None of this runs while every member's rows are complete.

cdef double LEAST_OBSERVED_SHARE = 0.5
# Outcomes in a row with gaps before partial ones are used: at the start, and more once a whole one has come.
cdef double PATIENCE = 20, MORE_PATIENCE = 200
cdef double GAP_MEMORY = 0.98
cdef double LARGEST_IMPUTED = 4  # root-mean-square base errors


cdef inline Members find_unusual(const Plan* plan, const Tick* tick) noexcept nogil:
    cdef const real* counters = tick.state + plan.at.counters
    if not tick.issued & tick.gappy:
        return 0
    return tick.issued & tick.gappy & above(counters[ISSUES], 2.0 * counters[GAPPY_ISSUES])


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


cdef void mark_unknown_outcomes(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    """Zero the missing errors, fill `known`, and settle who is answered.

    Reconciled leaves' errors offset each other, so a partial sum tends to overstate an aggregate's.
    It is used only when a whole one has not come for long.
    """
    cdef real* missing = work.nodes
    cdef real* missed = tick.state + plan.at.missed
    cdef real* was_complete = tick.state + plan.at.counters + LAST_OUTCOME_COMPLETE
    cdef real share, run, gaps
    cdef Members partly, whole, overdue, makes_do
    cdef Py_ssize_t j
    blank(tick.error + plan.size.k_padded, others(tick.answered), plan.size.m_padded)
    gaps = split_gaps(tick.error + plan.size.k_padded, missing, plan.size.m_padded)
    tick.answered = above(<double>plan.size.m, gaps)
    if not tick.answered:
        return
    partly = tick.answered & tick.unanswered_somewhere
    tick.correlates = others(above(gaps, 0))
    for j in range(plan.size.m_padded // WIDTH):
        (<vec*>(tick.known + plan.size.k_padded))[j] = 1.0 - (<vec*>missing)[j]
    apply(&plan.coverage, missing, tick.known)
    for j in range(plan.size.k_padded):
        share = 1.0 - tick.known[j]
        whole = others(above(1, share))
        run = pick(whole | above(was_complete[0], 0), -MORE_PATIENCE, missed[j] + 1.0)
        missed[j] = only(partly, run, missed[j])
        overdue = partly & above(run, PATIENCE)
        tick.correlates |= overdue
        tick.known[j] = pick(whole & tick.answered, 1, 0)
        makes_do = overdue & above(share, LEAST_OBSERVED_SHARE - 1e-9)
        if makes_do:  # its variance goes as share for independent leaves, and as share^2 for identical ones
            tick.known[j] = only(makes_do, each(1) / (share * real_root(share)), tick.known[j])
    was_complete[0] = only(partly, 0, was_complete[0])


cdef const real* mark_unknown_base_errors(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    """Positive for the nodes that have both a forecast and an outcome; the others' errors become 0."""
    cdef vec* error = <vec*>tick.error
    cdef vec* known = <vec*>work.variances
    cdef Py_ssize_t j
    for j in range((plan.size.k_padded + plan.size.m_padded) // WIDTH):
        known[j] = unless_gap(error[j], (<vec*>tick.known)[j], splat(0))
        error[j] = where_above(known[j], splat(0), error[j], splat(0))
    return work.variances


cdef void mark_absent_inputs(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    """Form the incoherences of forecasts with gaps: NaN in `base`, 0 in `inputs`, 1 in `absent`."""
    cdef Py_ssize_t j, k_padded = plan.size.k_padded
    copy(work.nodes + k_padded, tick.base + k_padded, plan.size.m_padded)
    tick.issued = above(
        <double>plan.size.m, split_gaps(work.nodes + k_padded, work.more_nodes + k_padded, plan.size.m_padded)
    )
    if not tick.issued:
        return
    apply(&plan.aggregate, work.nodes + k_padded, work.nodes)
    apply(&plan.coverage, work.more_nodes + k_padded, work.more_nodes)
    for j in range(plan.size.k):
        tick.base[j] = pick(above(work.more_nodes[j], 0), NAN, tick.base[j] - work.nodes[j])
        tick.inputs[j] = tick.base[j]
    split_gaps(tick.inputs, tick.absent, plan.size.p_padded)


cdef void impute_outcomes(const Plan* plan, const Tick* tick) noexcept nogil:
    """A leaf's own prediction stands in for its missing error, and leaves its weights where they are.

    It is held to a size that the leaf has shown, or wild inputs would feed on it and the weights grow without end.
    """
    cdef const vec* correction = <const vec*>(tick.slot + plan.slot_at.correction)
    cdef const vec* known = <const vec*>(tick.known + plan.size.k_padded)
    cdef const vec* mse = <const vec*>tick.leaf_mse
    cdef vec* error = <vec*>(tick.error + plan.size.k_padded)
    cdef vec limit, imputed
    cdef Py_ssize_t j
    for j in range(plan.size.m_padded // WIDTH):
        limit = where_above(mse[j], splat(0), LARGEST_IMPUTED * root(mse[j]), splat(LARGEST_VALUE))
        imputed = only(tick.learns, larger(smaller(correction[j], limit), -limit), splat(0))
        error[j] = where_above(known[j], splat(0), error[j], imputed)


cdef void impute_inputs(const Plan* plan, const Tick* tick) noexcept nogil:
    """Queue each absent input as its expectation given the others, so that learning from it changes nothing."""
    cdef real* inputs = tick.slot + plan.slot_at.inputs
    cdef const real* system = tick.systems
    cdef const real* z = tick.solutions
    cdef Py_ssize_t c, i, j
    cdef Members lacking
    cdef real share, expected
    for c in range(plan.size.candidates):
        share = tick.state[plan.at.shares + c] if plan.size.candidates > 1 else each(1)
        for i in range(plan.size.p):
            lacking = tick.issued & above(tick.absent[i], 0)
            if lacking:
                expected = inputs[i]
                for j in range(plan.size.p):
                    expected += share * system[plan.row_starts[max(i, j)] + min(i, j)] * z[j]
                inputs[i] = only(lacking, expected, inputs[i])
        system += plan.size.packed + plan.size.p_padded
        z += plan.size.p_padded
