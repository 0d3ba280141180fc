"""The reconciliation tick, compiled once for each instruction set.

A tick has two halves with a linear solve between them. The first half depends on the input alone,
so several run ahead and their systems are solved together, one a lane: the ticks of a replay, the
members of a fleet, or the candidates of one tick. Lanes never mix, so the grouping changes no result.
"""

from libc.math cimport INFINITY, M_2_PI, NAN, fabs, isnan, sqrt
from scipy.linalg.cython_blas cimport dtrsv
from scipy.linalg.cython_lapack cimport dpotrf

from cohercast._kernels.lanes cimport *
from cohercast._kernels.tick_types cimport *

include "vectors.pxi"
include "solve.pxi"
include "gaps.pxi"
include "priors.pxi"
include "uncertainty.pxi"
include "tuning.pxi"
include "first_half.pxi"
include "second_half.pxi"

cdef Py_ssize_t LARGEST_FETCH = 4096  # doubles of state; beyond it the processor prefetches well enough alone


cdef inline double* locate(const Stream* stream, Py_ssize_t t, Py_ssize_t member, Py_ssize_t offset) noexcept nogil:
    if stream.data == NULL:
        return NULL
    return stream.data + t * stream.per_tick + member * stream.per_member + offset


cdef inline bint must_skip(const Plan* plan, const Call* call, const Tick* tick, Py_ssize_t t) noexcept nogil:
    """Whether a fleet member has a bad value at this tick, at any horizon."""
    cdef double* after_observing = tick.state + plan.at.counters + SKIPPED_OBSERVATION
    cdef Py_ssize_t member = tick.member
    cdef (const Stream*)[3] streams = [&call.base, &call.observed, &call.regressors]
    cdef const double* row_variance = locate(&call.row_variance, t, member, 0)
    cdef Py_ssize_t i
    cdef bint bad = call.mode == ISSUE and after_observing[0] != 0
    for i in range(3):
        if streams[i].data != NULL:
            bad |= has_overflow(locate(streams[i], t, member, 0), streams[i].per_member)
    if row_variance != NULL:
        for i in range(call.horizons):
            bad |= not 0 < row_variance[i] <= LARGEST_VALUE
    if call.mode == OBSERVE:
        after_observing[0] = bad
    if call.skipped != NULL and call.horizon == 0:
        call.skipped[t * call.members + member] = bad
    return bad


cdef inline void admit(const Plan* plan, Workspace* work, const Call* call, Tick* tick, Py_ssize_t t) noexcept nogil:
    """Find a tick's arguments, and read its forecasts."""
    cdef Py_ssize_t member = tick.member, offset = call.horizon * (plan.size.k + plan.size.m)
    cdef bint skip = plan.option.fleet and must_skip(plan, call, tick, t)
    cdef const double* row_variance = locate(&call.row_variance, t, member, call.horizon)
    tick.outcome, tick.issued, tick.learns = EMPTY, EMPTY, False
    tick.observed = NULL if skip else locate(&call.observed, t, member, 0)
    tick.mean = locate(&call.mean, t, member, offset)
    tick.variance = locate(&call.variance, t, member, offset)
    tick.tail = locate(&call.tail, t, member, offset)
    tick.row_variance = 1 if row_variance == NULL else row_variance[0]
    if call.mode != OBSERVE and not skip:
        read_forecasts(
            plan, work, tick, locate(&call.base, t, member, offset),
            locate(&call.regressors, t, member, call.horizon * (plan.size.p - plan.size.k)),
        )


cdef inline void run_stages(const Plan* plan, Workspace* work, const Call* call, Py_ssize_t waiting) noexcept nogil:
    """Each stage owns its part of the state and takes the ticks in order, so stages can be done one at a time.

    Within a tick each step waits for the one before; across ticks the processor can overlap them.
    """
    cdef Tick* ticks = work.ticks
    cdef Mode mode = call.mode
    cdef bint enqueue = mode != PREDICT, dense = not plan.option.windowed
    cdef Py_ssize_t i
    for i in range(waiting):
        if mode == STEP or mode == OBSERVE:
            read_outcome(plan, work, &ticks[i])
        ticks[i].unusual = ticks[i].issued == GAPS and are_gaps_unusual(plan, &ticks[i])
        if enqueue:
            enqueue_forecasts(plan, &ticks[i])
    for i in range(waiting):
        if ticks[i].learns:
            learn_inputs(plan, work, &ticks[i])
        if ticks[i].issued != EMPTY:
            set_up_systems(plan, work, &ticks[i])
    if dense and mode != OBSERVE:
        for i in range(waiting):
            if ticks[i].issued != EMPTY:
                finish_systems(plan, &ticks[i])
        solve(plan.stored, work, waiting * plan.size.candidates)
    for i in range(waiting):
        if plan.option.fleet:
            fetch_ahead(plan, call, &ticks[i], i)
        if ticks[i].outcome != EMPTY:
            learn_outcome(plan, work, &ticks[i])
        if not dense:
            plan.window_solver(call, work, &ticks[i], enqueue)
        if ticks[i].issued != EMPTY:
            correct_leaves(plan, work, &ticks[i], enqueue)
        if ticks[i].issued == GAPS and enqueue and dense:
            impute_inputs(plan.stored, &ticks[i])
    for i in range(waiting):
        add_up(plan, &ticks[i])
    for i in range(waiting):
        if ticks[i].outcome != EMPTY:
            track_variance(plan, &ticks[i], plan.at.gap_trackers if ticks[i].past_unusual else plan.at.variance)
            if plan.option.full_covariance and (ticks[i].outcome == COMPLETE or ticks[i].correlates):
                track_correlation(plan.stored, work, &ticks[i])
        if ticks[i].issued != EMPTY:
            issue(plan, work, &ticks[i])
        else:
            issue_nothing(plan.stored, work, &ticks[i])


cdef inline void fetch(const double* start, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t j
    if start != NULL:
        for j in range(count // <size_t>PAD + 2):  # it may start and end within a cache line
            prefetch(start + j * PAD)


cdef inline void fetch_ahead(const Plan* plan, const Call* call, const Tick* tick, Py_ssize_t place) noexcept nogil:
    """A fleet outgrows the cache: ask for what the same place in the next batch of ticks will need."""
    cdef Py_ssize_t members = 1 if call.last_tick - call.first_tick >= PAD else PAD
    cdef Py_ssize_t ahead = members * call.base.per_member, nodes = plan.size.k + plan.size.m
    cdef Py_ssize_t portion = plan.at.missed * members // <size_t>PAD
    if tick.member + members >= call.members or plan.size.state > LARGEST_FETCH:
        return
    fetch(tick.state + members * plan.size.state + (place * portion if members == 1 else 0), portion)
    fetch(tick.slot + members * plan.option.delay * plan.size.slot, plan.size.slot)
    if tick.observed != NULL:
        fetch(tick.observed + members * call.observed.per_member, call.observed.per_member)
    if tick.mean != NULL:
        fetch(call.base.data + (tick.mean - call.mean.data) + ahead, nodes)
        fetch(tick.mean + ahead, nodes)
    if tick.variance != NULL:
        fetch(tick.variance + ahead, nodes)
    if tick.tail != NULL:
        fetch(tick.tail + ahead, nodes)


cdef inline Py_ssize_t remainder(long long value, Py_ssize_t divisor) noexcept nogil:
    if divisor == 1:
        return 0
    value %= divisor
    return value + divisor if value < 0 else value


cdef inline void advance_any(const Plan* plan, Workspace* work, const Call* call) noexcept nogil:
    """Take a range of members through a range of ticks."""
    cdef Py_ssize_t member, t, slot, phase, first_slot, first_phase, waiting = 0, first = call.first_tick, last
    cdef Py_ssize_t delay = plan.option.delay, every = plan.option.update_every
    cdef long long now
    cdef unsigned float_mode = flush_subnormals()
    cdef Tick* tick
    while first < call.last_tick:  # a few ticks at a time, so that a fleet's arrays are read nearly in order
        last = min(first + PAD, call.last_tick) if plan.option.fleet else call.last_tick
        # Issuing alone belongs to the tick that was last observed.
        now = call.clock + first - (call.mode == ISSUE or call.mode == PREDICT)
        first_slot, first_phase = remainder(now, delay), remainder(now - delay, every)
        for member in range(call.first_member, call.last_member):
            slot, phase = first_slot, first_phase
            for t in range(first, last):
                tick = &work.ticks[waiting]
                tick.member, tick.on_schedule = member, phase == 0
                tick.state = call.states + member * plan.size.state
                tick.slot = call.queues + (member * delay + slot) * plan.size.slot
                admit(plan, work, call, tick, t)
                waiting += 1
                # Imputed inputs come from the solution, and a later tick will read them.
                if waiting == plan.size.ticks_per_solve or tick.issued == GAPS:
                    run_stages(plan, work, call, waiting)
                    waiting = 0
                slot = 0 if slot + 1 == delay else slot + 1
                phase = 0 if phase + 1 == every else phase + 1
        first = last
    if waiting:
        run_stages(plan, work, call, waiting)
    restore_subnormals(float_mode)


cdef inline void advance_small(
    const Plan* general, Workspace* work, const Call* call, Py_ssize_t m_padded
) noexcept nogil:
    """The same tick with its vector widths as constants, so that the compiler removes the loops over them.

    It can only while the copy's address goes to inlined functions alone. The others take `plan.stored`.
    """
    cdef Plan plan = general[0]
    plan.size.k_padded = plan.size.p_padded = PAD
    plan.size.m_padded = m_padded
    plan.aggregate.inputs = plan.overlap.inputs = plan.spread.outputs_padded = m_padded
    plan.aggregate.outputs_padded = plan.spread.inputs = PAD
    plan.option.windowed = plan.option.lapack = plan.option.mint = plan.option.full_covariance = False
    plan.order = NULL
    advance_any(&plan, work, call)


cdef void advance(const Plan* plan, Workspace* work, const Call* call) noexcept nogil:
    cdef bint special = plan.option.windowed or plan.option.mint or plan.option.full_covariance or plan.order != NULL
    if special or plan.size.p_padded > PAD or plan.size.m_padded > 3 * PAD:
        advance_any(plan, work, call)
    elif plan.size.m_padded == PAD:
        advance_small(plan, work, call, PAD)
    elif plan.size.m_padded == 2 * PAD:
        advance_small(plan, work, call, 2 * PAD)
    else:
        advance_small(plan, work, call, 3 * PAD)


cdef TickKernel kernel = TickKernel(advance, has_overflow)
address = <size_t>&kernel
