# A complex DFT of many columns. FFTW has no straight-line code for primes above 13 and is slow at them,
# so those factors of the length are taken first, each as a matrix product or, if large, as a convolution.


cdef inline vec times_i(vec pairs) noexcept nogil:
    return even_lanes(-odd_lanes(pairs, pairs), pairs)


cdef inline void sum_waves(
    const DftStage* stage, vec first, const vec* folded, Py_ssize_t k, Py_ssize_t t, Py_ssize_t step, vec* sums
) noexcept nogil:
    """The cosine and sine parts of the four bins after k, from the sums and differences of opposite values.

    Those are read from place t on, `step` apart.
    """
    cdef Py_ssize_t i, half = stage.size // 2
    cdef const double* waves = stage.waves + 2 * k * half
    for i in range(4):
        sums[2 * i], sums[2 * i + 1] = first, splat(0)
    while t < half:
        for i in range(8):
            sums[i] += folded[2 * t + i % 2] * waves[8 * t + i]
        t += step


cdef inline void transform_column(const DftStage* stage, vec* column, vec* folded) noexcept nogil:
    cdef Py_ssize_t t, k, i, p = stage.size, half = stage.size // 2, step = stage.inner
    cdef vec early, late, first = column[0], total = first
    cdef vec[8] sums
    for t in range(half):
        early, late = column[(t + 1) * step], column[(p - 1 - t) * step]
        folded[2 * t], folded[2 * t + 1] = early + late, times_i(early - late)
        total += early + late
    column[0] = total
    for k in range(0, half, 4):
        sum_waves(stage, first, folded, k, 0, 1, sums)
        for i in range(4):
            if k + i < half:
                column[(k + i + 1) * step] = sums[2 * i] + sums[2 * i + 1]
                column[(p - 1 - k - i) * step] = sums[2 * i] - sums[2 * i + 1]


cdef inline vec turned(vec pairs, const double* factor) noexcept nogil:
    return pairs * factor[0] + times_i(pairs) * factor[1]


cdef void convolve_column(const Transform* transform, const DftStage* stage, vec* column, vec* padded) noexcept nogil:
    """Bluestein's identity, 2 k t = k^2 + t^2 - (k - t)^2. A second transform undoes the first, but reverses time."""
    cdef const double* chirp = stage.waves
    cdef Py_ssize_t t
    for t in range(stage.padded):
        padded[t] = splat(0)
    for t in range(stage.size):
        padded[stage.slots[t]] = turned(column[t * stage.inner], chirp + 2 * t)
    transform.execute(stage.plan, padded, padded)
    for t in range(stage.padded):
        padded[t] = turned(padded[t], stage.waves + 2 * (stage.size + t))
    transform.execute(stage.plan, padded, padded)
    for t in range(stage.size):
        column[t * stage.inner] = turned(padded[stage.slots[stage.padded - t if t else 0]], chirp + 2 * t)


cdef void run_stage(const Transform* transform, const DftStage* stage, vec* values, vec* folded) noexcept nogil:
    cdef Py_ssize_t block, j, k
    cdef const double* twiddles
    cdef vec* column
    for block in range(stage.outer):
        for j in range(stage.inner):
            column = values + block * stage.size * stage.inner + j
            if stage.padded:
                convolve_column(transform, stage, column, folded)
            else:
                transform_column(stage, column, folded)
            if stage.rest > 1:
                twiddles = stage.twiddles + 2 * stage.size * (j * stage.rest // stage.inner)
                for k in range(1, stage.size):
                    column[k * stage.inner] = turned(column[k * stage.inner], twiddles + 2 * k)


cdef inline const vec* transformed(const Job* job, Scratch* scratch) noexcept nogil:
    """The DFT of `scratch.transform`, which is used up."""
    cdef double* target = scratch.transform if job.transform.in_place else scratch.transformed
    cdef Py_ssize_t i
    for i in range(job.transform.stage_count):
        run_stage(&job.transform, &job.transform.stages[i], <vec*>scratch.transform, <vec*>scratch.folded)
    if job.transform.plan != NULL:
        job.transform.execute(job.transform.plan, scratch.transform, target)
    return <const vec*>target
