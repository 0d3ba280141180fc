# Operations on padded vectors. Every count is in doubles.

cdef double LARGEST_VALUE = 1e60  # fourth powers must not overflow


cdef inline void fill(double* target, double value, Py_ssize_t padded) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(padded // LANES):
        (<vec*>target)[j] = splat(value)


cdef inline void copy(double* target, const double* source, Py_ssize_t padded) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(padded // LANES):
        (<vec*>target)[j] = (<const vec*>source)[j]


cdef inline bint read_padded(
    double* target, const double* source, const double* less, Py_ssize_t count
) noexcept nogil:
    """Copy a caller's values into a padded vector, less another if given; say whether any result is NaN."""
    cdef Py_ssize_t j, whole = count // LANES
    cdef vec value, total = splat(0)
    for j in range((count + LANES - 1) // LANES):
        value = (<const vec*>source)[j] if j < whole else load_first(source + j * LANES, count - j * LANES)
        if less != NULL:
            value -= (<const vec*>less)[j]
        (<vec*>target)[j] = value
        total += value
    return any_above(where_above(splat(INFINITY), total, splat(0), splat(1)), splat(0))


cdef inline void write_exact(double* target, const double* source, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t j, whole = count // LANES
    for j in range(whole):
        (<vec*>target)[j] = (<const vec*>source)[j]
    if count % LANES:
        store_first(target + whole * LANES, (<const vec*>source)[whole], count % LANES)


cdef bint has_overflow(const double* values, Py_ssize_t count) noexcept nogil:
    """Whether any value is infinite or too large to square twice. NaN is a gap, not an overflow."""
    cdef Py_ssize_t j, whole = count // LANES
    cdef vec value = load_first(values + whole * LANES, count % LANES)
    cdef vec high = larger(value, splat(0)), low = smaller(value, splat(0))
    for j in range(whole):
        value = (<const vec*>values)[j]
        high, low = larger(value, high), smaller(value, low)
    return any_above(larger(high, -low), splat(LARGEST_VALUE))


cdef inline double dot(const double* a, const double* b, Py_ssize_t padded) noexcept nogil:
    cdef Py_ssize_t j
    cdef vec total = splat(0)
    for j in range(padded // LANES):
        total += (<const vec*>a)[j] * (<const vec*>b)[j]
    return lane_sum(total)


cdef inline void decay_and_add(
    double* target, double decay, double scale, const double* source, Py_ssize_t padded
) noexcept nogil:
    """target <- decay target + scale source"""
    cdef Py_ssize_t j
    for j in range(padded // LANES):
        (<vec*>target)[j] = decay * (<vec*>target)[j] + scale * (<const vec*>source)[j]


cdef inline void rank_one_update(
    double* matrix, Py_ssize_t rows, Py_ssize_t stride, Py_ssize_t padded,
    double decay, double scale, const double* left, const double* right,
) noexcept nogil:
    """matrix <- decay matrix + scale left right'"""
    cdef Py_ssize_t i, j, width = padded // LANES
    cdef vec* row
    cdef vec value
    if rows > width and rows * stride <= 4096:  # in cache, the longer loop goes inside
        for j in range(width):
            value = scale * (<const vec*>right)[j]
            row = <vec*>matrix + j
            for i in range(rows):
                row[0] = decay * row[0] + left[i] * value
                row += stride // LANES
    else:
        for i in range(rows):
            decay_and_add(matrix + i * stride, decay, scale * left[i], right, padded)


cdef inline void combine_rows(
    double* target, const double* weights, const double* matrix, Py_ssize_t rows, Py_ssize_t padded
) noexcept nogil:
    """target <- weights' matrix, with four sums in flight to hide their latency."""
    cdef Py_ssize_t i, j = 0, width = padded // LANES
    cdef vec* out = <vec*>target
    cdef const vec* row
    cdef vec a, b, c, d
    while j + 4 <= width:
        a, b, c, d = splat(0), splat(0), splat(0), splat(0)
        row = <const vec*>matrix + j
        for i in range(rows):
            a += weights[i] * row[0]
            b += weights[i] * row[1]
            c += weights[i] * row[2]
            d += weights[i] * row[3]
            row += width
        out[j], out[j + 1], out[j + 2], out[j + 3] = a, b, c, d
        j += 4
    if j + 3 == width:
        a, b, c = splat(0), splat(0), splat(0)
        row = <const vec*>matrix + j
        for i in range(rows):
            a += weights[i] * row[0]
            b += weights[i] * row[1]
            c += weights[i] * row[2]
            row += width
        out[j], out[j + 1], out[j + 2] = a, b, c
        return
    while j < width:
        a, b, c, d = splat(0), splat(0), splat(0), splat(0)
        row = <const vec*>matrix + j
        for i in range(0, rows - 3, 4):
            a += weights[i] * row[0]
            b += weights[i + 1] * row[width]
            c += weights[i + 2] * row[2 * width]
            d += weights[i + 3] * row[3 * width]
            row += 4 * width
        for i in range(rows - rows % 4, rows):
            a += weights[i] * row[0]
            row += width
        out[j] = (a + b) + (c + d)
        j += 1


cdef void apply_sparse(const Operator* matrix, const double* source, double* target) noexcept nogil:
    cdef Py_ssize_t i, entry, stop
    cdef double even, odd
    for i in range(matrix.outputs):
        even = odd = 0
        entry, stop = matrix.starts[i], matrix.starts[i + 1]
        while entry + 1 < stop:
            even += matrix.values[entry] * source[matrix.columns[entry]]
            odd += matrix.values[entry + 1] * source[matrix.columns[entry + 1]]
            entry += 2
        if entry < stop:
            even += matrix.values[entry] * source[matrix.columns[entry]]
        target[i] = even + odd
    for i in range(matrix.outputs, matrix.outputs_padded):
        target[i] = 0


cdef inline void apply(const Operator* matrix, const double* source, double* target) noexcept nogil:
    """target <- matrix source, for a source without NaN."""
    if matrix.dense != NULL:
        combine_rows(target, source, matrix.dense, matrix.inputs, matrix.outputs_padded)
    else:
        apply_sparse(matrix, source, target)
