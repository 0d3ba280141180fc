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
    for j in range((count + PAD - 1) // <size_t>PAD * (PAD // LANES)):
        if j < whole:
            value = (<const vec*>source)[j]
        else:
            value = load_first(source + whole * LANES, count % LANES if j == whole else 0)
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


cdef inline bint has_overflow(const double* values, Py_ssize_t count) noexcept nogil:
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


cdef inline void update_columns(
    vec* matrix, Py_ssize_t rows, Py_ssize_t stride, double decay, double scale,
    const double* left, const vec* right, Py_ssize_t width,
) noexcept nogil:
    """`width` is a constant up to 4, so that the right-hand vectors stay in registers."""
    cdef vec[4] scaled
    cdef Py_ssize_t i, j
    for j in range(width):
        scaled[j] = scale * right[j]
    for i in range(rows):
        for j in range(width):
            matrix[j] = decay * matrix[j] + left[i] * scaled[j]
        matrix += stride


cdef inline void rank_one_update(
    double* matrix, Py_ssize_t rows, Py_ssize_t stride, Py_ssize_t padded,
    double decay, double scale, const double* left, const double* right,
) noexcept nogil:
    """matrix <- decay matrix + scale left right'"""
    cdef Py_ssize_t i, width = padded // LANES
    if width == 1:
        update_columns(<vec*>matrix, rows, stride // LANES, decay, scale, left, <const vec*>right, 1)
    elif width == 2:
        update_columns(<vec*>matrix, rows, stride // LANES, decay, scale, left, <const vec*>right, 2)
    elif width == 3:
        update_columns(<vec*>matrix, rows, stride // LANES, decay, scale, left, <const vec*>right, 3)
    elif width == 4:
        update_columns(<vec*>matrix, rows, stride // LANES, decay, scale, left, <const vec*>right, 4)
    else:
        for i in range(rows):
            decay_and_add(matrix + i * stride, decay, scale * left[i], right, padded)


cdef inline void combine_columns(
    vec* target, const double* weights, const vec* matrix, Py_ssize_t rows, Py_ssize_t stride, Py_ssize_t width
) noexcept nogil:
    """`width` is a constant up to 4. Narrow blocks take several rows at once, to hide the sums' latency."""
    cdef vec[4] sums
    cdef Py_ssize_t i, j, together = 4 // width
    cdef const double* end = weights + rows
    for j in range(4):
        sums[j] = splat(0)
    while weights + together <= end:
        for i in range(together):
            for j in range(width):
                sums[i * width + j] += weights[i] * matrix[i * stride + j]
        weights, matrix = weights + together, matrix + together * stride
    for i in range(together - 1):
        if weights + i < end:
            for j in range(width):
                sums[i * width + j] += weights[i] * matrix[i * stride + j]
    if width == 1:
        target[0] = (sums[0] + sums[1]) + (sums[2] + sums[3])
    elif width == 2:
        target[0], target[1] = sums[0] + sums[2], sums[1] + sums[3]
    else:
        for j in range(width):
            target[j] = sums[j]


cdef void combine_wide_rows(
    vec* target, const double* weights, const vec* matrix, Py_ssize_t rows, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t j, last = width & ~3
    for j in range(0, last, 4):
        combine_columns(target + j, weights, matrix + j, rows, width, 4)
    if width - last == 3:
        combine_columns(target + last, weights, matrix + last, rows, width, 3)
    elif width - last == 2:
        combine_columns(target + last, weights, matrix + last, rows, width, 2)
    elif width - last == 1:
        combine_columns(target + last, weights, matrix + last, rows, width, 1)


cdef inline void combine_rows(
    double* target, const double* weights, const double* matrix, Py_ssize_t rows, Py_ssize_t padded
) noexcept nogil:
    """target <- weights' matrix"""
    if padded == PAD:
        combine_columns(<vec*>target, weights, <const vec*>matrix, rows, PAD // LANES, PAD // LANES)
    else:
        combine_wide_rows(<vec*>target, weights, <const vec*>matrix, rows, padded // LANES)


cdef void apply_sparse(Operator matrix, const double* source, double* target) noexcept nogil:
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
        apply_sparse(matrix[0], source, target)
