# A complex DFT of many columns. FFTW has no straight-line code for primes above 13 and is slow at them,
# so those factors of the length are taken first, each as a matrix product.


cdef inline vec times_i(vec pairs) noexcept nogil:
    return even_lanes(-odd_lanes(pairs, pairs), pairs)


cdef inline void sum_waves(const DftStage* stage, vec first, const vec* folded, Py_ssize_t k, vec* sums) noexcept nogil:
    """The cosine and sine parts of the four bins after k, from the sums and differences of values t and -t."""
    cdef Py_ssize_t t, i, half = stage.size // 2
    cdef const double* waves = stage.waves + 2 * k * half
    for i in range(4):
        sums[2 * i], sums[2 * i + 1] = first, splat(0)
    for t in range(half):
        for i in range(8):
            sums[i] += folded[2 * t + i % 2] * waves[8 * t + i]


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
        sum_waves(stage, first, folded, k, sums)
        for i in range(4):
            if k + i < half:
                column[(k + i + 1) * step] = sums[2 * i] + sums[2 * i + 1]
                column[(p - 1 - k - i) * step] = sums[2 * i] - sums[2 * i + 1]


cdef void run_stage(const DftStage* stage, vec* values, vec* folded) noexcept nogil:
    cdef Py_ssize_t block, j, k
    cdef const double* twiddles
    cdef vec* column
    cdef vec value
    for block in range(stage.outer):
        for j in range(stage.inner):
            column = values + block * stage.size * stage.inner + j
            transform_column(stage, column, folded)
            if stage.rest > 1:
                twiddles = stage.twiddles + 2 * stage.size * (j * stage.rest // stage.inner)
                for k in range(1, stage.size):
                    value = column[k * stage.inner]
                    column[k * stage.inner] = value * twiddles[2 * k] + times_i(value) * twiddles[2 * k + 1]


cdef inline const vec* transformed(const Job* job, Scratch* scratch) noexcept nogil:
    """The DFT of `scratch.transform`, which is used up."""
    cdef double* target = scratch.transform if job.transform.in_place else scratch.transformed
    cdef Py_ssize_t i
    for i in range(job.transform.stage_count):
        run_stage(&job.transform.stages[i], <vec*>scratch.transform, <vec*>scratch.folded)
    if job.transform.plan != NULL:
        job.transform.execute(job.transform.plan, scratch.transform, target)
    return <const vec*>target
