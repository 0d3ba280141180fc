# A fleet outgrows the cache, so each tick asks for the memory of the next. The processor drops requests
# when more than about twenty are on their way, so the tick asks for a little wherever it passes.

cdef enum:
    LINE = 64
    LINES_AT_ONCE = 16


cdef inline void want(Workspace* work, const void* start, Py_ssize_t doubles) noexcept nogil:
    if start != NULL and doubles > 0:
        work.last_wanted[0] = Span(<const char*>start, <const char*>start + doubles * sizeof(double))
        work.last_wanted += 1


cdef inline void want_rows(Workspace* work, const Stream* stream, Py_ssize_t t, Py_ssize_t group) noexcept nogil:
    want(work, locate(stream, t, group * GROUP, 0), GROUP * stream.per_member)


cdef inline void want_tick(
    const Plan* plan, Workspace* work, const Call* call, Py_ssize_t group, Py_ssize_t t, Py_ssize_t slot
) noexcept nogil:
    work.next_wanted = work.last_wanted = work.wanted
    want_rows(work, &call.base, t, group)
    want_rows(work, &call.observed, t, group)
    want(work, <real*>call.queues + (group * plan.option.delay + slot) * plan.size.slot, GROUP * plan.size.slot)
    want_rows(work, &call.mean, t, group)
    want_rows(work, &call.variance, t, group)
    want_rows(work, &call.tail, t, group)


cdef inline void want_state(
    const Plan* plan, Workspace* work, const Call* call, Py_ssize_t group, Py_ssize_t turn, Py_ssize_t turns
) noexcept nogil:
    """One of `turns` parts of it."""
    cdef Py_ssize_t part = (plan.at.missed + turns - 1) // turns
    want(work, <real*>call.states + group * plan.size.state + turn * part, GROUP * part)


cdef inline void fetch_some(Workspace* work) noexcept nogil:
    cdef Span* span = work.next_wanted
    cdef Py_ssize_t j
    if GROUP > 1 and span != work.last_wanted:
        for j in range(LINES_AT_ONCE):
            prefetch(span.start + j * LINE)
        span.start += LINES_AT_ONCE * LINE
        work.next_wanted += span.start >= span.end
