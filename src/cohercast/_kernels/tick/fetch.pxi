# A fleet outgrows the cache, so each tick asks for the next one's memory. The processor drops requests
# when more than about twenty are on their way, so the tick asks for a few wherever it passes.

cdef enum:
    LINE = 64
    ROW_LINES = 8
    STATE_LINES = 10
    LARGEST_CACHED = 1 << 17  # forecasts in a call whose arrays can be taken to be in cache


cdef inline Span span_of(const void* start, Py_ssize_t doubles) noexcept nogil:
    return Span(<const char*>start, <const char*>start + doubles * sizeof(double))


cdef inline void want(Workspace* work, const void* start, Py_ssize_t doubles) noexcept nogil:
    if start != NULL and doubles > 0:
        work.last_wanted[0] = span_of(start, doubles)
        work.last_wanted += 1


cdef inline void want_rows(Workspace* work, const Stream* stream, Py_ssize_t t, Py_ssize_t group) noexcept nogil:
    want(work, locate(stream, t, group * GROUP, 0), GROUP * stream.per_member)


cdef inline void want_next(
    const Plan* plan, Workspace* work, const Call* call, Py_ssize_t group, Py_ssize_t t,
    Py_ssize_t next_slot, Py_ssize_t first_slot,
) noexcept nogil:
    """What follows tick t: the group's next tick, or else the next group's first, with its state."""
    cdef Py_ssize_t delay = plan.option.delay
    work.next_wanted = work.last_wanted = work.wanted
    if t + 1 < call.last_tick:
        t += 1
    else:
        group, t, next_slot = group + 1, call.first_tick, first_slot
    if group * GROUP >= call.members:
        return
    if t == call.first_tick:
        work.wanted_state = span_of(<real*>call.states + group * plan.size.state, GROUP * plan.at.missed)
    want_rows(work, &call.base, t, group)
    want_rows(work, &call.observed, t, group)
    if t - call.first_tick < delay:  # later ticks come back to the same slots
        want(work, <real*>call.queues + (group * delay + next_slot) * plan.size.slot, GROUP * plan.size.slot)
    want_rows(work, &call.mean, t, group)
    want_rows(work, &call.variance, t, group)
    want_rows(work, &call.tail, t, group)


cdef inline bint fetch_lines(Span* span, Py_ssize_t lines) noexcept nogil:
    """Say whether that used the span up."""
    cdef Py_ssize_t j
    for j in range(lines):
        prefetch(span.start + j * LINE)
    span.start += lines * LINE
    return span.start >= span.end


cdef inline void fetch_some(Workspace* work) noexcept nogil:
    if GROUP > 1 and work.next_wanted != work.last_wanted:
        work.next_wanted += fetch_lines(work.next_wanted, ROW_LINES)
    if GROUP > 1 and work.wanted_state.start < work.wanted_state.end:
        fetch_lines(&work.wanted_state, STATE_LINES)


cdef inline void fetch_later_rows(const Call* call, Py_ssize_t member, Py_ssize_t t) noexcept nogil:
    """A lone model has several ticks under way, and asks for a later one's rows all at once."""
    cdef (const Stream*)[4] streams = [&call.base, &call.mean, &call.variance, &call.tail]
    cdef Span span
    cdef Py_ssize_t i
    for i in range(4 if t < call.last_tick else 0):
        if streams[i].data != NULL:
            span = span_of(locate(streams[i], t, member, 0), 0)
            fetch_lines(&span, min(streams[i].per_member // 8 + 2, <Py_ssize_t>ROW_LINES))
