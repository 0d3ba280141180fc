# Reading windows into tiles, and their means and variances.

cdef double LARGEST_VALUE = 1e140  # squares must not overflow when summed


cdef struct Group:  # up to LANES consecutive instances; spare lanes repeat the last
    Py_ssize_t first, count
    Py_ssize_t[LANES][MOST_AXES] index


cdef struct Prefetch:  # bytes to prefetch a little at a time, so that memory and arithmetic overlap
    const char* start
    Py_ssize_t size


cdef struct Moments:  # the mean is level + excess, kept apart so that a large offset costs no precision
    vec level, excess, variance


cdef inline Py_ssize_t vectors_for(Py_ssize_t values) noexcept nogil:
    return (values + LANES - 1) // LANES


cdef inline vec per_instance(vec sums, bint lengthwise) noexcept nogil:
    """Lengthwise, each lane holds only a part of its instance's sum."""
    return splat(lane_sum(sums)) if lengthwise else sums


cdef inline void locate_group(const Job* job, Group* group, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i, axis, carry, rest = first
    group.first, group.count = first, count
    for axis in range(job.axes - 1, 0, -1):
        rest, group.index[0][axis] = rest // job.shape[axis], rest % job.shape[axis]
    group.index[0][0] = rest
    for i in range(1, LANES):
        carry = i < count
        for axis in range(job.axes - 1, -1, -1):
            group.index[i][axis] = group.index[i - 1][axis] + carry
            carry = group.index[i][axis] == job.shape[axis]
            if carry:
                group.index[i][axis] = 0


cdef inline void locate_rows(
    const Job* job, const InputArray* source, const Group* group, Py_ssize_t channel, const char** rows
) noexcept nogil:
    cdef Py_ssize_t i, axis
    for i in range(LANES):
        rows[i] = source.data + channel * source.per_channel
        for axis in range(job.axes):
            rows[i] += group.index[i][axis] * source.strides[axis]


cdef double read_value(const InputArray* source, const char* place) noexcept nogil:
    cdef int bits
    cdef double size
    if source.kind == b"f" and source.size == 2:
        bits = (<const uint16_t*>place)[0]
        size = ldexp((bits & 0x3ff) + (0x400 if bits & 0x7c00 else 0), max(bits >> 10 & 31, 1) - 25)
        if bits & 0x7c00 == 0x7c00:
            size = NAN if bits & 0x3ff else INFINITY
        return -size if bits & 0x8000 else size
    if source.kind == b"f":
        return (<const double*>place)[0] if source.size == 8 else (<const float*>place)[0]
    if source.size == 8:
        return <double>(<const int64_t*>place)[0] if source.kind == b"i" else <double>(<const uint64_t*>place)[0]
    if source.size == 4:
        return <double>(<const int32_t*>place)[0] if source.kind == b"i" else <double>(<const uint32_t*>place)[0]
    if source.size == 2:
        return <double>(<const int16_t*>place)[0] if source.kind == b"i" else <double>(<const uint16_t*>place)[0]
    return <double>(<const int8_t*>place)[0] if source.kind == b"i" else <double>(<const uint8_t*>place)[0]


cdef inline vec load_vector(const char* place, bint doubles) noexcept nogil:
    if doubles:
        return (<const vec*>place)[0]
    return load_floats(<const float*>place)


cdef inline void load_floating(
    const char** rows, Py_ssize_t step, Py_ssize_t count, vec* tile, bint doubles
) noexcept nogil:
    cdef Py_ssize_t i, t, done = 0, size = 8 if doubles else 4
    cdef bint adjacent = True
    cdef vec[LANES] square
    for i in range(1, LANES):
        adjacent &= rows[i] == rows[0] + i * size
    if adjacent:
        for t in range(count):
            tile[t] = load_vector(rows[0] + t * step, doubles)
        return
    if step == size:
        done = count - count % LANES
        for t in range(count // LANES):
            for i in range(LANES):
                square[i] = load_vector(rows[i] + t * LANES * size, doubles)
            transpose(square)
            for i in range(LANES):
                tile[t * LANES + i] = square[i]
    for t in range(done, count):
        if doubles:
            tile[t] = gather_doubles(rows, t * step)
        else:
            tile[t] = gather_floats(rows, t * step)


cdef void load_rows(const InputArray* source, const char** rows, Py_ssize_t count, vec* tile) noexcept nogil:
    cdef Py_ssize_t i, t
    if source.kind == b"f" and source.size == 8:
        load_floating(rows, source.per_time, count, tile, True)
    elif source.kind == b"f" and source.size == 4:
        load_floating(rows, source.per_time, count, tile, False)
    else:
        for i in range(LANES):
            for t in range(count):
                (<double*>(tile + t))[i] = read_value(source, rows[i] + t * source.per_time)


cdef void load_lengthwise(
    const InputArray* source, const char* row, Py_ssize_t count, bint difference, double* tile
) noexcept nogil:
    cdef Py_ssize_t t, done = 0, step = source.per_time, wanted = count + difference
    cdef bint doubles = source.size == 8
    if source.kind == b"f" and source.size >= 4:
        if step == source.size:
            done = wanted - wanted % LANES
        for t in range(done // LANES):
            (<vec*>tile)[t] = load_vector(row + t * LANES * step, doubles)
        for t in range(done, wanted):
            tile[t] = (<const double*>(row + t * step))[0] if doubles else (<const float*>(row + t * step))[0]
    else:
        for t in range(wanted):
            tile[t] = read_value(source, row + t * step)
    if difference:
        for t in range(vectors_for(count)):
            (<vec*>tile)[t] = (<vec*>(tile + 1))[t] - (<vec*>tile)[t]
    (<vec*>(tile + count))[0] = splat(0)


cdef inline void take_differences(vec* tile, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t t
    for t in range(count):
        tile[t] = tile[t + 1] - tile[t]


cdef inline Prefetch load_tile(
    const Job* job, const InputArray* source, const Group* group, Py_ssize_t channel, Py_ssize_t count, vec* tile
) noexcept nogil:
    """Load `count` values, or differences if the job asks for those, and say where the next group's lie."""
    cdef (const char*)[LANES] rows
    cdef Py_ssize_t window_bytes = count * source.per_time, last = job.axes - 1
    locate_rows(job, source, group, channel, rows)
    if job.lengthwise:
        load_lengthwise(source, rows[0], count, job.difference, <double*>tile)
        return Prefetch(rows[0], 0)
    load_rows(source, rows, count + job.difference, tile)
    if job.difference:
        take_differences(tile, count)
    if source.per_time == source.size:  # instances end to end
        return Prefetch(rows[LANES - 1] + source.strides[last], LANES * window_bytes)
    if source.strides[last] == source.size and job.shape[last] <= 2 * LANES:  # a few channels side by side
        return Prefetch(rows[LANES - 1] + window_bytes, LANES * count * source.size)
    return Prefetch(rows[0], 0)


cdef inline bint is_unusable(vec square) noexcept nogil:
    """Whether any lane of a mean square comes from a NaN, an infinity or an enormous value."""
    return any_above(where_above(splat(LARGEST_VALUE * LARGEST_VALUE), square, splat(0), splat(1)), splat(0))


cdef void note_overflow(Scratch* scratch, const vec* tile, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t t
    for t in range(count):
        scratch.overflow |= any_above(tile[t] * tile[t], splat(LARGEST_VALUE * LARGEST_VALUE))


cdef inline void measure(
    Scratch* scratch, const vec* tile, Py_ssize_t count, Moments* moments, bint lengthwise
) noexcept nogil:
    """In one pass, about the first value: that is never far from the mean, and makes a constant exactly flat."""
    cdef vec[4] sums, squares
    cdef vec value, level = tile[0]
    cdef double share = 1.0 / count
    cdef Py_ssize_t t, i, left = count % LANES if lengthwise else 0
    for i in range(4):
        sums[i], squares[i] = splat(0), splat(0)
    if lengthwise:
        level, count = splat(lane(level, 0)), count // LANES
        sums[0] = load_first(<const double*>(tile + count), left) - load_first(<const double*>&level, left)
        squares[0] = sums[0] * sums[0]
    for t in range(0, count - 3, 4):
        for i in range(4):
            value = tile[t + i] - level
            sums[i] += value
            squares[i] += value * value
    for t in range(count & ~3, count):
        value = tile[t] - level
        sums[0] += value
        squares[0] += value * value
    moments.level, moments.excess = level, per_instance((sums[0] + sums[1]) + (sums[2] + sums[3]), lengthwise) * share
    value = per_instance((squares[0] + squares[1]) + (squares[2] + squares[3]), lengthwise) * share
    moments.variance = value - moments.excess * moments.excess
    if is_unusable(value):
        note_overflow(scratch, tile, count + (left > 0))


cdef inline vec variation(const Moments* moments) noexcept nogil:
    """The variance; 0 where the values differ by rounding alone."""
    cdef vec rounding = 2 * DBL_EPSILON * moments.level
    return where_above(rounding * rounding, moments.variance, splat(0), moments.variance)


cdef inline void store(const Job* job, const Group* group, Py_ssize_t row, vec value) noexcept nogil:
    cdef double* target = job.out + row * job.instances + group.first
    if group.count == LANES:
        (<vec*>target)[0] = value
    else:
        store_first(target, value, group.count)
