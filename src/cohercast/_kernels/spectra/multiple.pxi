# Regularised multiple coherence. In each bin, G is the n x n Gram matrix over segments of p inputs of
# unit power, and P = G (G + a I)^-1 = I - a (G + a I)^-1 with a = p / n. The share is y* P y / y* y,
# and its floor trace(P R) / n, with R the correlation between overlapping segments of noise.
# A matrix is (real, imaginary) vectors in row order, and is followed by its bin's floor.


cdef inline void add_input(const Job* job, vec** spectra, vec least, vec* matrices) noexcept nogil:
    cdef Py_ssize_t k, s, t, n = job.segments
    cdef vec power, real, imaginary
    cdef vec* row
    for k in range(job.bins):
        power = splat(0)
        for s in range(n):
            power += spectra[s][2 * k] * spectra[s][2 * k] + spectra[s][2 * k + 1] * spectra[s][2 * k + 1]
        power = inverse_above(power, least)
        for s in range(n):
            real, imaginary = spectra[s][2 * k] * power, spectra[s][2 * k + 1] * power
            row = matrices + k * (2 * n * n + 1) + 2 * s * n
            for t in range(s + 1):
                row[2 * t] += real * spectra[t][2 * k] + imaginary * spectra[t][2 * k + 1]
                row[2 * t + 1] += imaginary * spectra[t][2 * k] - real * spectra[t][2 * k + 1]


cdef inline void invert(vec* matrix, Py_ssize_t n) noexcept nogil:
    """Gauss-Jordan in place. The matrix is Hermitian and positive definite, so its pivots are real."""
    cdef Py_ssize_t j, s, t
    cdef vec scale, real, imaginary
    cdef vec* pivot
    cdef vec* row
    for j in range(n):
        pivot = matrix + 2 * j * n
        scale = splat(1) / pivot[2 * j]
        pivot[2 * j], pivot[2 * j + 1] = splat(1), splat(0)
        for t in range(2 * n):
            pivot[t] *= scale
        for s in range(n):
            if s != j:
                row = matrix + 2 * s * n
                real, imaginary = row[2 * j], row[2 * j + 1]
                row[2 * j], row[2 * j + 1] = splat(0), splat(0)
                for t in range(n):
                    row[2 * t] -= real * pivot[2 * t] - imaginary * pivot[2 * t + 1]
                    row[2 * t + 1] -= real * pivot[2 * t + 1] + imaginary * pivot[2 * t]


cdef inline void form_complement(vec* matrix, Py_ssize_t n, const double* correlation) noexcept nogil:
    """From G's lower triangle to I - P = (G / a + I)^-1, followed by the floor."""
    cdef Py_ssize_t s, t
    cdef vec scale = splat(0), trace = splat(0)
    for s in range(n):
        scale += matrix[2 * (s * n + s)]
    scale = <double>n * inverse_above(scale, splat(0))
    for s in range(n):
        for t in range(s + 1):
            matrix[2 * (s * n + t)] = matrix[2 * (s * n + t)] * scale + <double>(s == t)
            matrix[2 * (s * n + t) + 1] *= scale
            matrix[2 * (t * n + s)], matrix[2 * (t * n + s) + 1] = matrix[2 * (s * n + t)], -matrix[2 * (s * n + t) + 1]
    invert(matrix, n)
    for s in range(n):
        trace += matrix[2 * (s * n + s)]
        for t in range(s):
            trace += 2 * correlation[2 * (s - t)] * matrix[2 * (s * n + t)]
            trace += 2 * correlation[2 * (s - t) + 1] * matrix[2 * (s * n + t) + 1]
    matrix[2 * n * n] = 1.0 - trace * (1.0 / n)


cdef void score_multiple(const Job* job, Scratch* scratch, const Group* group) noexcept nogil:
    """For each target: INSTANCE_FIELDS rows, then its floor. Target j's own history is input j."""
    cdef Py_ssize_t j, k, s, t, row, n = job.segments, size = 2 * job.segments * job.segments + 1
    cdef vec* tile = <vec*>scratch.history
    cdef vec* matrices = <vec*>scratch.matrices
    cdef Moments* histories = <Moments*>scratch.offsets
    cdef vec** y = <vec**>scratch.pointers
    cdef const vec* entry
    cdef vec poison = splat(0), power, total, rest, floor, square, per_power
    cdef Moments moments
    cdef Prefetch ahead
    point_at(job, y, scratch.actual_spectra, n)
    clear(matrices, job.bins * size)
    for j in range(job.history.channels):
        ahead = load_tile(job, &job.history, group, j, job.length, tile)
        measure(scratch, tile, job.length, &histories[j], False)
        poison += 0.0 * histories[j].variance
        transform_window(job, scratch, tile, &histories[j], ahead, 0, n, y)
        add_input(job, y, empty_bin_power(job, &histories[j]), matrices)
    for k in range(job.bins):
        form_complement(matrices + k * size, n, job.overlap_correlation + 2 * k * n)

    for j in range(job.actual.channels):
        ahead = load_tile(job, &job.actual, group, j, job.length, tile)
        measure(scratch, tile, job.length, &moments, False)
        transform_window(job, scratch, tile, &moments, ahead, 0, n, y)
        total, rest, floor = splat(0), splat(0), splat(0)
        for k in range(job.bins):
            power = splat(0)
            for s in range(n):
                entry = matrices + k * size + 2 * s * n
                square = y[s][2 * k] * y[s][2 * k] + y[s][2 * k + 1] * y[s][2 * k + 1]
                power += square
                square *= 0.5 * entry[2 * s]
                for t in range(s):
                    square += entry[2 * t] * (y[s][2 * k] * y[t][2 * k] + y[s][2 * k + 1] * y[t][2 * k + 1])
                    square -= entry[2 * t + 1] * (y[s][2 * k] * y[t][2 * k + 1] - y[s][2 * k + 1] * y[t][2 * k])
                rest += 2.0 * square
            total += power
            floor += power * matrices[k * size + size - 1]
        per_power, row = share_of_power(total, &moments) + poison, j * (INSTANCE_FIELDS + 1)
        store_bound(
            job, group, row, (total - rest) * per_power,
            (moments.level - histories[j].level) + (moments.excess - histories[j].excess), variation(&moments) + poison,
        )
        store(job, group, row + INSTANCE_FIELDS, floor * per_power)
