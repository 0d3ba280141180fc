# Missing values. None of this runs on a complete row.

cdef double LEAST_OBSERVED_SHARE = 0.5
# Outcomes in a row with gaps before partial ones are used: at the start, and more once a whole one has come.
cdef double PATIENCE = 20, MORE_PATIENCE = 200
cdef double GAP_MEMORY = 0.98


cdef inline bint are_gaps_unusual(const Plan* plan, const Tick* tick) noexcept nogil:
    return 2 * tick.state[plan.at.counters + GAPPY_ISSUES] < tick.state[plan.at.counters + ISSUES]


cdef inline Py_ssize_t split_gaps(double* values, double* missing, Py_ssize_t count) noexcept nogil:
    """Replace each NaN by 0, mark its place with 1, and count them."""
    cdef Py_ssize_t j, gaps = 0
    for j in range(count):
        missing[j] = 0
        if isnan(values[j]):
            values[j], missing[j] = 0, 1
            gaps += 1
    return gaps


cdef Row mark_unknown_outcomes(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    """Zero the missing errors and fill `known`.

    Reconciled leaves' errors offset each other, so a partial sum tends to overstate an aggregate's.
    It is used only when a whole one has not come for long.
    """
    cdef double* missing = work.nodes
    cdef double* leaves_known = tick.known + plan.size.k_padded
    cdef double* missed = tick.state + plan.at.missed
    cdef double* was_complete = tick.state + plan.at.counters + LAST_OUTCOME_COMPLETE
    cdef double share, longest = 0
    cdef Py_ssize_t j, gaps = split_gaps(tick.error + plan.size.k_padded, missing, plan.size.m_padded)
    if gaps == plan.size.m:
        return EMPTY
    for j in range(plan.size.m_padded):
        leaves_known[j] = 1 - missing[j]
    apply(&plan.coverage, missing, tick.known)
    for j in range(plan.size.k_padded):
        share = 1 - tick.known[j]
        missed[j] = -MORE_PATIENCE if share == 1 or was_complete[0] else missed[j] + 1
        longest = max(longest, missed[j])
        tick.known[j] = share == 1
        if missed[j] > PATIENCE and share >= LEAST_OBSERVED_SHARE - 1e-9:
            # Its variance goes as share for independent leaves, and as share^2 for identical ones.
            tick.known[j] = 1 / (share * sqrt(share))
    was_complete[0] = 0
    tick.correlates = gaps == 0 or longest > PATIENCE
    return GAPS


cdef const double* mark_unknown_base_errors(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    """Which nodes have both a forecast and an outcome; the others' errors become 0."""
    cdef Py_ssize_t j
    for j in range(plan.size.k_padded + plan.size.m_padded):
        work.variances[j] = not isnan(tick.error[j]) and (tick.outcome == COMPLETE or tick.known[j] > 0)
        if not work.variances[j]:
            tick.error[j] = 0
    return work.variances


cdef Row mark_absent_inputs(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    """Form the incoherences of forecasts with gaps: NaN in `base`, 0 in `inputs`, 1 in `absent`."""
    cdef Py_ssize_t j, k_padded = plan.size.k_padded
    copy(work.nodes + k_padded, tick.base + k_padded, plan.size.m_padded)
    if split_gaps(work.nodes + k_padded, work.more_nodes + k_padded, plan.size.m_padded) == plan.size.m:
        return EMPTY
    apply(&plan.aggregate, work.nodes + k_padded, work.nodes)
    apply(&plan.coverage, work.more_nodes + k_padded, work.more_nodes)
    for j in range(plan.size.k):
        tick.base[j] = NAN if work.more_nodes[j] > 0 else tick.base[j] - work.nodes[j]
        tick.inputs[j] = tick.base[j]
    split_gaps(tick.inputs, tick.absent, plan.size.p)
    return GAPS


cdef void impute_inputs(const Plan* plan, const Tick* tick) noexcept nogil:
    """Queue each absent input as its expectation given the others, so that learning from it changes nothing."""
    cdef double* inputs = tick.slot + plan.slot_at.inputs
    cdef const double* system = tick.systems
    cdef const double* z = tick.solutions
    cdef Py_ssize_t c, i, j
    cdef double share
    for c in range(plan.size.candidates):
        share = tick.state[plan.at.shares + c] if plan.size.candidates > 1 else 1
        for i in range(plan.size.p):
            if tick.absent[i]:
                for j in range(plan.size.p):
                    inputs[i] += share * system[plan.row_starts[max(i, j)] + min(i, j)] * z[j]
        system += plan.size.packed + plan.size.p_padded
        z += plan.size.p_padded
