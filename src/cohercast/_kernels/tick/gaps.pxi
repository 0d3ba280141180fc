# Missing values. None of this runs on a complete row.

cdef double LEAST_OBSERVED_SHARE = 0.75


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
    """Zero the missing errors and fill `known`. An aggregate with most of its leaves still counts."""
    cdef double* missing = work.nodes
    cdef double* leaves_known = tick.known + plan.size.k_padded
    cdef double share
    cdef Py_ssize_t j
    if split_gaps(tick.error + plan.size.k_padded, missing, plan.size.m_padded) == plan.size.m:
        return EMPTY
    for j in range(plan.size.m_padded):
        leaves_known[j] = 1 - missing[j]
    apply(&plan.coverage, missing, tick.known)
    for j in range(plan.size.k_padded):
        # The variance of a partial sum goes as share (independent leaves) to share^2 (identical ones).
        share = 1 - tick.known[j]
        tick.known[j] = 1 / (share * sqrt(share)) if share >= LEAST_OBSERVED_SHARE else 0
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
