# The part of a tick that depends on the input alone, and so can run ahead of the solver:
# pair the outcome with its forecast, update K and the prior, and set up the systems.


cdef inline void advance_window(const Plan* plan, const Tick* tick) noexcept nogil:
    """Move each series' last `period` observations on by one."""
    cdef vec* window = <vec*>(tick.state + plan.at.window)
    cdef Py_ssize_t j, series = 0, end = plan.size.period - 1, width = plan.size.m_padded // LANES
    cdef vec moved
    for j in range(width):
        moved = next_lanes(window[j], window[j + 1] if j + 1 < width else splat(0))
        while end < min((j + 1) * LANES, plan.size.m):
            moved = with_lane(moved, end - j * LANES, NAN if tick.observed == NULL else tick.observed[series])
            series, end = series + 1, end + plan.size.period
        window[j] = moved


cdef inline void read_outcome(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    """Pair the observation with the forecast that falls due: decide tick.outcome and fill tick.error."""
    cdef const double* observed = tick.observed
    cdef const double* base = tick.slot + plan.slot_at.base
    cdef double* counters = tick.state + plan.at.counters
    cdef double issued = tick.slot[plan.slot_at.scalars + SLOT_ROW]
    cdef double* error = tick.error + plan.size.k_padded
    if plan.size.period > 1:
        advance_window(plan, tick)
        observed = tick.state + plan.at.window
    if observed == NULL or issued == <double>EMPTY:
        return
    tick.outcome = COMPLETE
    if read_padded(error, observed, base + plan.size.k_padded, plan.size.m) or issued == <double>GAPS:
        tick.outcome = mark_unknown_outcomes(plan.stored, work, tick)
    tick.pending, tick.past_unusual = counters[PENDING], tick.slot[plan.slot_at.scalars + SLOT_UNUSUAL] != 0
    if tick.outcome == COMPLETE:
        counters[LAST_OUTCOME_COMPLETE] = 1
    tick.learns = tick.outcome != EMPTY and tick.on_schedule
    if tick.learns:
        counters[ROWS_SEEN] += 1
        tick.rows_seen = <long long>counters[ROWS_SEEN]
        tick.surprise = first_rows_surprise(plan.stored, tick) if tick.rows_seen <= FIRST_ROWS + plan.size.period else 0
        copy(tick.past_inputs, tick.slot + plan.slot_at.inputs, plan.size.p_padded)
        if plan.option.tuned or plan.option.prior != GIVEN_PRIOR:  # nothing else needs the aggregates' errors
            apply(&plan.aggregate, error, tick.error)
            decay_and_add(tick.error, 1, -1, base, plan.size.k_padded)


cdef inline void learn_inputs(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    """K <- lambda K + w x x', and whatever else follows from the base forecasts' errors."""
    cdef const double* inputs = tick.past_inputs
    cdef const double* known = mark_unknown_base_errors(plan.stored, work, tick) if tick.outcome == GAPS else NULL
    cdef double* gram = tick.state + plan.at.gram
    cdef Py_ssize_t f, block, rows, length
    cdef double decay, weight
    tick.weight = weight = row_weight(plan, tick) if plan.option.tuned else 1
    track_base_mse(plan, tick, known)
    if plan.option.mint and not plan.option.windowed:
        track_intensity(plan.stored, work, tick)
    if plan.option.windowed:
        return
    for f in range(plan.size.factors):
        decay = plan.forgetting[f]
        tick.state[plan.at.rows + f] = decay * tick.state[plan.at.rows + f] + weight
        for block in range(plan.size.p_padded // PAD):  # PAD rows of one length
            rows, length = min(<Py_ssize_t>PAD, plan.size.p - block * PAD), (block + 1) * PAD
            rank_one_update(gram, rows, length, length, decay, weight, inputs + block * PAD, inputs)
            gram += rows * length


cdef inline void read_forecasts(
    const Plan* plan, Workspace* work, Tick* tick, const double* base, const double* regressors
) noexcept nogil:
    """Fill tick.base and tick.inputs, and decide tick.issued."""
    cdef Py_ssize_t j, k = plan.size.k, k_padded = plan.size.k_padded
    cdef bint has_gaps
    if plan.order != NULL:
        for j in range(k + plan.size.m):
            work.nodes[j] = base[plan.order[j]]
        base = work.nodes
    has_gaps = read_padded(tick.base, base, NULL, k)
    has_gaps |= read_padded(tick.base + k_padded, base + k, NULL, plan.size.m)
    for j in range(plan.size.p - k):
        has_gaps |= isnan(regressors[j])
    if not has_gaps:
        apply(&plan.aggregate, tick.base + k_padded, work.nodes)
        for j in range(k_padded // LANES):
            (<vec*>tick.base)[j] -= (<vec*>work.nodes)[j]
            (<vec*>tick.inputs)[j] = (<vec*>tick.base)[j]
    for j in range(plan.size.p - k):
        tick.inputs[k + j] = regressors[j]
    tick.issued = mark_absent_inputs(plan.stored, work, tick) if has_gaps else COMPLETE


cdef inline void enqueue_forecasts(const Plan* plan, const Tick* tick) noexcept nogil:
    cdef double* scalars = tick.slot + plan.slot_at.scalars
    cdef double* counters = tick.state + plan.at.counters
    counters[PENDING] += <int>(tick.issued != EMPTY) - <int>(scalars[SLOT_ROW] != <double>EMPTY)
    scalars[SLOT_ROW], scalars[SLOT_UNUSUAL] = <double>tick.issued, tick.unusual
    if tick.issued != EMPTY:
        counters[ISSUES] = GAP_MEMORY * counters[ISSUES] + 1
        counters[GAPPY_ISSUES] = GAP_MEMORY * counters[GAPPY_ISSUES] + (tick.issued == GAPS)
        copy(tick.slot + plan.slot_at.base, tick.base, plan.size.k_padded + plan.size.m_padded)
        copy(tick.slot + plan.slot_at.inputs, tick.inputs, plan.size.p_padded)


cdef inline void set_up_systems(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    choose_strengths(plan, tick)
    if plan.option.prior == VARIANCE_PRIOR:
        copy(tick.leaf_mse, tick.state + plan.at.base_mse + plan.size.k_padded, plan.size.m_padded)
    if not plan.option.windowed:
        start_systems(plan, tick)
        if plan.option.prior != GIVEN_PRIOR:
            form_prior(plan, work, tick)
