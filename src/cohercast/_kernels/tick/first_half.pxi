# The part of a tick that depends on the input alone, and so can run ahead of the solver:
# pair the outcome with its forecast, update K and the prior, and set up the systems.


cdef inline void advance_window(const Plan* plan, const Tick* tick) noexcept nogil:
    """Move each series' last `period` observations on by one."""
    cdef vec* window = <vec*>(tick.state + plan.at.window)
    cdef Py_ssize_t j, series = 0, end = plan.size.period - 1, last = plan.size.m_padded // WIDTH - 1
    cdef real newest
    for j in range(last):
        window[j] = next_nodes(window[j], window[j + 1])
    window[last] = next_nodes(window[last], splat(0))
    while end < plan.size.m:
        newest = each(NAN) if tick.observed == NULL else tick.observed[series]
        window[end // WIDTH] = with_node(window[end // WIDTH], end % WIDTH, newest)
        series, end = series + 1, end + plan.size.period


cdef inline void read_outcome(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    """Pair the observation with the forecast that falls due: decide who is answered, and fill tick.error."""
    cdef const real* observed = tick.observed
    cdef const real* base = tick.slot + plan.slot_at.base
    cdef const real* scalars = tick.slot + plan.slot_at.scalars
    cdef real* counters = tick.state + plan.at.counters
    cdef real* error = tick.error + plan.size.k_padded
    cdef Members early, due = above(scalars[SLOT_ROW], EMPTY)
    cdef Py_ssize_t j
    if plan.size.period > 1:
        advance_window(plan, tick)
        observed = tick.state + plan.at.window
    if observed == NULL or not due:
        return
    tick.answered = tick.correlates = due
    tick.unanswered_somewhere = read_padded(error, observed, base + plan.size.k_padded, plan.size.m)
    tick.unanswered_somewhere |= others(due) | above(scalars[SLOT_ROW], COMPLETE)
    if tick.unanswered_somewhere:
        mark_unknown_outcomes(plan.stored, work, tick)
    tick.pending, tick.past_unusual = counters[PENDING], above(scalars[SLOT_UNUSUAL], 0)
    counters[LAST_OUTCOME_COMPLETE] = pick(tick.unanswered_somewhere, counters[LAST_OUTCOME_COMPLETE], 1)
    tick.learns = tick.answered if tick.on_schedule else 0
    if not tick.learns:
        return
    counters[ROWS_SEEN] += only(tick.learns, 1, 0)
    tick.rows_seen = counters[ROWS_SEEN]
    for j in range(plan.size.p_padded // WIDTH):
        (<vec*>tick.past_inputs)[j] = only(tick.learns, (<vec*>(tick.slot + plan.slot_at.inputs))[j], splat(0))
    if plan.option.tuned:
        early = tick.learns & others(above(tick.rows_seen, <double>(FIRST_ROWS + plan.size.period)))
        tick.surprise = only(early, first_rows_surprise(plan.stored, tick), 0) if early else each(0)
    if scales_aggregates(plan):
        apply(&plan.aggregate, error, tick.error)
        add_scaled(tick.error, each(-1), base, plan.size.k_padded)


cdef inline void note_leaf_mse(const Plan* plan, Tick* tick) noexcept nogil:
    """For the second half, by when later ticks may have moved it."""
    copy(tick.leaf_mse, tick.state + plan.at.base_mse + plan.size.k_padded, plan.size.m_padded)


cdef inline void learn_inputs(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    """K <- lambda K + w x x', and whatever else follows from the base forecasts' errors."""
    cdef const real* inputs = tick.past_inputs
    cdef const real* known = mark_unknown_base_errors(plan.stored, work, tick) if tick.unanswered_somewhere else NULL
    cdef real* gram = tick.state + plan.at.gram
    cdef Py_ssize_t f, block, rows, length
    cdef real decay, weight = row_weight(plan, tick) if plan.option.tuned else each(1)
    tick.weight = weight = only(tick.learns, weight, 0)
    track_base_mse(plan, tick, known)
    if known != NULL:
        note_leaf_mse(plan, tick)
    fetch_some(work)
    if plan.option.mint and not plan.option.windowed:
        track_intensity(plan.stored, work, tick)
    if plan.option.windowed:
        return
    for f in range(plan.size.factors):
        decay = only(tick.learns, plan.forgetting[f], 1)
        tick.state[plan.at.rows + f] = decay * tick.state[plan.at.rows + f] + weight
        for block in range(plan.size.p_padded // <size_t>PAD):  # PAD rows of one length
            rows, length = min(<Py_ssize_t>PAD, plan.size.p - block * PAD), (block + 1) * PAD
            update_rows(gram, rows, length, length, decay, weight, inputs + block * PAD, inputs)
            gram += rows * length


cdef inline void read_forecasts(
    const Plan* plan, Workspace* work, Tick* tick, const real* base, const real* regressors
) noexcept nogil:
    """Fill tick.base and tick.inputs, and decide who has issued."""
    cdef Py_ssize_t j, k = plan.size.k, k_padded = plan.size.k_padded
    cdef Members gappy
    if plan.order != NULL:
        for j in range(k + plan.size.m):
            work.more_nodes[j] = base[plan.order[j]]
        base = work.more_nodes
    gappy = read_padded(tick.base, base, NULL, k) | read_padded(tick.base + k_padded, base + k, NULL, plan.size.m)
    for j in range(plan.size.p - k):
        gappy |= others(above(INFINITY, regressors[j]))
    fetch_some(work)
    if not gappy:
        apply(&plan.aggregate, tick.base + k_padded, work.nodes)
        for j in range(k_padded // WIDTH):
            (<vec*>tick.base)[j] -= (<vec*>work.nodes)[j]
            (<vec*>tick.inputs)[j] = (<vec*>tick.base)[j]
    for j in range(plan.size.p - k):
        tick.inputs[k + j] = regressors[j]
    tick.issued, tick.gappy = EVERYONE, gappy
    if gappy:
        mark_absent_inputs(plan.stored, work, tick)


cdef inline void enqueue_forecasts(const Plan* plan, const Tick* tick) noexcept nogil:
    cdef real* scalars = tick.slot + plan.slot_at.scalars
    cdef real* counters = tick.state + plan.at.counters
    cdef real issues = pick(tick.issued, 1, 0), gappy = pick(tick.issued & tick.gappy, 1, 0), memory
    counters[PENDING] += issues - least(scalars[SLOT_ROW], 1)
    scalars[SLOT_ROW], scalars[SLOT_UNUSUAL] = issues + gappy, pick(tick.unusual, 1, 0)
    if tick.issued:
        memory = only(tick.issued, GAP_MEMORY, 1)
        counters[ISSUES] = memory * counters[ISSUES] + issues
        counters[GAPPY_ISSUES] = memory * counters[GAPPY_ISSUES] + gappy
        copy(tick.slot + plan.slot_at.base, tick.base, plan.size.k_padded + plan.size.m_padded)
        copy(tick.slot + plan.slot_at.inputs, tick.inputs, plan.size.p_padded)


cdef inline void set_up_systems(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    choose_strengths(plan, tick)
    if plan.option.prior == VARIANCE_PRIOR:
        note_leaf_mse(plan, tick)
    if not plan.option.windowed:
        start_systems(plan, tick)
        if plan.option.prior != GIVEN_PRIOR:
            form_prior(plan, work, tick)
