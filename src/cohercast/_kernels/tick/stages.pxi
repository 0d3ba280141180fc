# The order of a tick's work.


cdef inline void admit(const Plan* plan, Workspace* work, const Call* call, Tick* tick, Py_ssize_t t) noexcept nogil:
    """Find a tick's arguments, and read its forecasts."""
    cdef Py_ssize_t member = tick.member, nodes = plan.size.k + plan.size.m, offset = call.horizon * nodes
    cdef Py_ssize_t series = call.observed.per_member, regressors = plan.size.p - plan.size.k
    cdef Members skipped = find_skipped(plan, call, tick, t) if plan.option.fleet else 0
    cdef const double* row_variance = locate(&call.row_variance, t, member, call.horizon)
    fetch_some(work)
    tick.answered = tick.learns = tick.issued = 0
    tick.gappy, tick.observed, tick.row_variance = EVERYONE, NULL, each(1)
    tick.mean = locate(&call.mean, t, member, offset)
    tick.variance = locate(&call.variance, t, member, offset)
    tick.tail = locate(&call.tail, t, member, offset)
    if skipped == EVERYONE:
        return
    tick.observed = take_in(work.observed, tick, locate(&call.observed, t, member, 0), series, series, skipped)
    if row_variance != NULL:
        tick.row_variance = pick(skipped, 1, take_in(work.nodes, tick, row_variance, call.horizons, 1, 0)[0])
    if call.mode != OBSERVE:
        read_forecasts(
            plan, work, tick,
            take_in(tick.base, tick, locate(&call.base, t, member, offset), call.base.per_member, nodes, skipped),
            take_in(
                work.regressors, tick, locate(&call.regressors, t, member, call.horizon * regressors),
                call.regressors.per_member, regressors, skipped,
            ),
        )


cdef inline void learn_uncertainty(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    cdef Members usual = tick.answered & others(tick.past_unusual), unusual = tick.answered & tick.past_unusual
    if usual:
        track_variance(plan, work, tick, plan.at.variance, usual)
    if unusual:
        track_variance(plan, work, tick, plan.at.gap_trackers, unusual)
    if plan.option.full_covariance and tick.correlates:
        track_correlation(plan.stored, work, tick)


cdef inline void run_stages(const Plan* plan, Workspace* work, const Call* call, Py_ssize_t waiting) noexcept nogil:
    """Each stage owns its part of the state and takes the ticks in order, so stages can be done one at a time.

    Within a tick each step waits for the one before; across ticks the processor can overlap them.
    """
    cdef Tick* ticks = work.ticks
    cdef Mode mode = call.mode
    cdef bint enqueue = mode != PREDICT, dense = not plan.option.windowed
    cdef Py_ssize_t i
    fetch_some(work)
    for i in range(waiting):
        if mode == STEP or mode == OBSERVE:
            read_outcome(plan, work, &ticks[i])
        ticks[i].unusual = find_unusual(plan, &ticks[i])
        if enqueue:
            enqueue_forecasts(plan, &ticks[i])
    fetch_some(work)
    for i in range(waiting):
        if ticks[i].learns:
            learn_inputs(plan, work, &ticks[i])
        if ticks[i].issued:
            set_up_systems(plan, work, &ticks[i])
    fetch_some(work)
    if dense and mode != OBSERVE:
        for i in range(waiting):
            if ticks[i].issued:
                finish_systems(plan, &ticks[i])
        solve(plan.stored, work, waiting * plan.size.candidates)
    fetch_some(work)
    for i in range(waiting):
        if ticks[i].answered:
            learn_outcome(plan, work, &ticks[i])
        fetch_some(work)
        if not dense:
            plan.window_solver(call, work, &ticks[i], enqueue)
        if ticks[i].issued:
            correct_leaves(plan, work, &ticks[i], enqueue)
        if ticks[i].issued & ticks[i].gappy and enqueue and dense:
            impute_inputs(plan.stored, &ticks[i])
    for i in range(waiting):
        add_up(plan, work, &ticks[i])
    fetch_some(work)
    for i in range(waiting):
        if ticks[i].answered:
            learn_uncertainty(plan, work, &ticks[i])
        if mode != OBSERVE:
            issue(plan, work, call, &ticks[i])
