cdef Py_ssize_t BLOCK_VALUES = 2**19
cdef int FEW_NODES = 48


cdef inline vec load(const double* source, Py_ssize_t left) noexcept nogil:
    if left >= <Py_ssize_t>LANES:
        return (<const vec*>source)[0]
    return load_first(source, left)


cdef inline void put(double* target, vec value, Py_ssize_t left) noexcept nogil:
    if left >= <Py_ssize_t>LANES:
        (<vec*>target)[0] = value
    else:
        store_first(target, value, left)


def copy_residuals(values, bint center):
    """A copy, centred if asked; each column's variance; and the sum of all squares, NaN if there are gaps."""
    cdef cnp.ndarray residuals = contiguous(values, 2)
    cdef Py_ssize_t t, j, rows = cnp.PyArray_DIM(residuals, 0), nodes = cnp.PyArray_DIM(residuals, 1)
    cdef Py_ssize_t width = (nodes + LANES - 1) // LANES
    cdef cnp.ndarray copy = np.empty((rows, nodes)), sums = np.zeros(2 * width * LANES)
    cdef const double* source = doubles(residuals)
    cdef double* target = doubles(copy)
    cdef vec* squares = <vec*>doubles(sums)
    cdef vec* means = squares + width
    cdef vec value, total = splat(0)
    with nogil:
        for t in range(rows if center else 0):
            for j in range(width):
                means[j] += load(source + t * nodes + j * LANES, nodes - j * LANES) * (1.0 / rows)
        for t in range(rows):
            for j in range(width):
                value = load(source + t * nodes + j * LANES, nodes - j * LANES) - means[j]
                put(target + t * nodes + j * LANES, value, nodes - j * LANES)
                squares[j] += value * value
        for j in range(width):
            total += squares[j] + means[j] * means[j]
            squares[j] *= 1.0 / (rows - center)
    return copy, sums[:nodes], lane_sum(total)


def shrinkage_intensity(values, power, weights):
    """The summed sampling variance of the correlations over their summed squares, clipped to [0, 1].

    With Z the columns scaled to unit length, the squared correlations sum to |Z'Z|^2 = |ZZ'|^2, so the
    smaller Gram matrix serves, and the fourth moments need only each row's sums of squares.
    """
    cdef cnp.ndarray residuals = contiguous(values, 2), lengths = contiguous(power, 1)
    cdef cnp.ndarray row_weights = None if weights is None else contiguous(weights, 1)
    cdef int rows = cnp.PyArray_DIM(residuals, 0), nodes = cnp.PyArray_DIM(residuals, 1), size = min(rows, nodes)
    cdef int count, step = nodes if nodes <= rows else min(nodes, max(rows, BLOCK_VALUES // rows))
    cdef int stride = (step + LANES - 1) // LANES * LANES
    cdef cnp.ndarray memory = np.empty((<Py_ssize_t>rows + 1) * stride)
    cdef cnp.ndarray sums = np.zeros(size * <Py_ssize_t>size + 2 * rows)
    cdef const double* source = doubles(residuals)
    cdef const double* squared_length = doubles(lengths)
    cdef const double* weight = NULL if weights is None else doubles(row_weights)
    cdef double* scale = doubles(memory)
    cdef double* block = scale + stride
    cdef double* row_sums = doubles(sums)
    cdef double* gram = row_sums + 2 * rows
    cdef double one = 1, signal = 0, fourth = 0, total = 0, total_squared = 0, w
    cdef vec value, squares, fourths
    cdef Py_ssize_t t, j, first = 0
    with nogil:
        while first < nodes:
            count = min(step, nodes - first)
            for j in range(stride):
                scale[j] = 1 / sqrt(squared_length[first + j]) if j < count and squared_length[first + j] > 0 else 0
            for t in range(rows):
                squares, fourths = splat(0), splat(0)
                for j in range((count + LANES - 1) // LANES):
                    value = load(source + t * nodes + first + j * LANES, count - j * LANES) * (<vec*>scale)[j]
                    (<vec*>(block + t * stride))[j] = value
                    value *= value
                    squares += value
                    fourths += value * value
                row_sums[2 * t] += lane_sum(squares)
                row_sums[2 * t + 1] += lane_sum(fourths)
            if nodes <= min(rows, FEW_NODES):  # for small sizes, BLAS has a faster general product
                dgemm("N", "T", &size, &size, &rows, &one, block, &stride, block, &stride, &one, gram, &size)
            elif nodes <= rows:
                dsyrk("U", "N", &size, &rows, &one, block, &stride, &one, gram, &size)
            else:
                dsyrk("U", "T", &size, &count, &one, block, &stride, &one, gram, &size)
            first += count
        for t in range(size):
            for j in range(t):
                signal += 2 * gram[t * size + j] * gram[t * size + j]
        for t in range(rows):
            w = 1 if weight == NULL else weight[t]
            total, total_squared = total + w, total_squared + w * w
            if w > 0:
                fourth += (row_sums[2 * t] * row_sums[2 * t] - row_sums[2 * t + 1]) / w
            if nodes > rows:  # ZZ' has other terms on its diagonal, and holds each column's correlation with itself
                signal += row_sums[2 * t] * row_sums[2 * t] - row_sums[2 * t]
    return intensity_from(signal, fourth, total, total * total / total_squared - 1, nodes)


cpdef double intensity_from(double signal, double fourth, double total, double spare_rows, Py_ssize_t nodes) noexcept:
    """From the sums, over pairs of different nodes, of the squared correlations and of the products of Z^2."""
    if not (spare_rows > 0.5 and signal > 1e-12 * nodes):
        return 1.0
    return min(max((total * fourth - signal) / (spare_rows * signal), 0.0), 1.0)
