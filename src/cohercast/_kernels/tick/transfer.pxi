# Between the caller's arrays, which have a row for each member, and the group's reals.


cdef inline double* locate(const Stream* stream, Py_ssize_t t, Py_ssize_t member, Py_ssize_t offset) noexcept nogil:
    if stream.data == NULL:
        return NULL
    return stream.data + t * stream.per_tick + member * stream.per_member + offset


cdef inline bint has_overflow(const double* values, Py_ssize_t count) noexcept nogil:
    """Whether any value is infinite or too large to square twice. NaN is a gap, not an overflow."""
    cdef Py_ssize_t j, whole = count // LANES
    cdef vec value, largest = splat(0)
    for j in range(whole):
        value = (<const vec*>values)[j]
        largest = larger(value * value, largest)
    if count % LANES:
        value = load_first(values + whole * LANES, count % LANES)
        largest = larger(value * value, largest)
    return any_above(largest, splat(LARGEST_VALUE * LARGEST_VALUE))


cdef inline Members find_skipped(const Plan* plan, const Call* call, const Tick* tick, Py_ssize_t t) noexcept nogil:
    """The fleet members that have a bad value at this tick, at any horizon."""
    cdef real* after_observing = tick.state + plan.at.counters + SKIPPED_OBSERVATION
    cdef (const Stream*)[3] streams = [&call.base, &call.observed, &call.regressors]
    cdef const double* values
    cdef Py_ssize_t i, member, row
    cdef Members bad = above(after_observing[0], 0) if call.mode == ISSUE else 0
    for i in range(3):
        values, row = locate(streams[i], t, tick.member, 0), streams[i].per_member
        if values != NULL and has_overflow(values, tick.members * row):
            for member in range(tick.members):
                bad |= has_overflow(values + member * row, row) << member
    values = locate(&call.row_variance, t, tick.member, 0)
    for member in range(tick.members if values != NULL else 0):
        for i in range(call.horizons):
            bad |= (not 0 < values[member * call.horizons + i] <= LARGEST_VALUE) << member
    if call.mode == OBSERVE:
        after_observing[0] = pick(bad, 1, 0)
    if call.skipped != NULL and call.horizon == 0:
        for member in range(tick.members):
            call.skipped[t * call.members + tick.member + member] = bad >> member & 1
    if bad >> (tick.members - 1) & 1:  # spare lanes follow the last member
        bad |= EVERYONE >> tick.members << tick.members
    return bad


cdef inline void find_rows(double** rows, const Tick* tick, const double* first, Py_ssize_t stride) noexcept nogil:
    """Spare lanes stand on the last member's row."""
    cdef Py_ssize_t i
    for i in range(GROUP):
        rows[i] = <double*>first + min(i, tick.members - 1) * stride


cdef inline const real* take_in(
    real* room, const Tick* tick, const double* source, Py_ssize_t stride, Py_ssize_t count, Members skipped
) noexcept nogil:
    """The group's values, with gaps for those who skip. A lone model reads the caller's own."""
    cdef (double*)[LANES] rows
    cdef vec[LANES] square
    cdef Py_ssize_t i, j, block
    if GROUP == 1 or source == NULL:
        return <const real*>source
    find_rows(rows, tick, source, stride)
    if count < <Py_ssize_t>LANES:
        for j in range(count):
            (<vec*>room)[j] = gather_doubles(<const char**>rows, j * sizeof(double))
    else:
        for block in range((count + LANES - 1) // LANES):
            j = min(block * LANES, count - LANES)  # the last square overlaps the one before
            for i in range(LANES):
                square[i] = (<const vec*>(rows[i] + j))[0]
            transpose(square)
            for i in range(LANES):
                (<vec*>room)[j + i] = square[i]
    blank(room, skipped, count)
    return room


cdef inline void give_out(
    double* target, Py_ssize_t stride, const Tick* tick, const real* source, Py_ssize_t count
) noexcept nogil:
    cdef (double*)[LANES] rows
    cdef vec[LANES] square
    cdef Py_ssize_t i, j, block, whole = count // LANES
    if GROUP == 1:
        for j in range(whole):
            (<vec*>target)[j] = (<const vec*>source)[j]
        if count % LANES:
            store_first(target + whole * LANES, (<const vec*>source)[whole], count % LANES)
    elif whole == 0:
        for i in range(tick.members):
            for j in range(count):
                target[i * stride + j] = (<const double*>(source + j))[i]
    else:
        find_rows(rows, tick, target, stride)
        for block in range((count + LANES - 1) // LANES):
            j = min(block * LANES, count - LANES)
            for i in range(LANES):
                square[i] = (<const vec*>source)[j + i]
            transpose(square)
            for i in range(LANES):  # spare lanes first, for the last member to overwrite
                (<vec*>(rows[LANES - 1 - i] + j))[0] = square[LANES - 1 - i]


cdef inline void write_nodes(
    const Plan* plan, Workspace* work, const Call* call, const Tick* tick, double* target, const real* nodes
) noexcept nogil:
    cdef Py_ssize_t j, k = plan.size.k, stride = call.base.per_member
    if target == NULL:
        return
    fetch_some(work)
    if plan.order != NULL:
        for j in range(k + plan.size.m):
            work.nodes[plan.order[j]] = nodes[j if j < k else j - k + plan.size.k_padded]
        give_out(target, stride, tick, work.nodes, k + plan.size.m)
    elif PAD == 1:
        give_out(target, stride, tick, nodes, k + plan.size.m)
    else:
        give_out(target, stride, tick, nodes, k)
        give_out(target + k, stride, tick, nodes + plan.size.k_padded, plan.size.m)
