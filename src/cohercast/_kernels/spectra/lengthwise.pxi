# Segment spectra of one long window, with several bins in each vector. Places that hold no bin are 0.

cdef extern from * nogil:
    """
    #define ZIP_LOW(i) i / 2 + i % 2 * LANES
    #define ZIP_HIGH(i) (LANES + i) / 2 + i % 2 * LANES
    /* Real and imaginary parts, stored in turn. */
    HELPER void store_complex(double *place, vec real, vec imaginary) {
    #if LANES > 1
        ((vec *)place)[0] = SHUFFLE(real, imaginary, EACH_LANE(ZIP_LOW));
        ((vec *)place)[1] = SHUFFLE(real, imaginary, EACH_LANE(ZIP_HIGH));
    #endif
    }
    """
    void store_complex(double* place, vec real, vec imaginary)


cdef inline vec windowed(const Job* job, const double* values, Py_ssize_t t, vec level, vec excess) noexcept nogil:
    return ((<const vec*>(values + t))[0] - level - excess) * (<const vec*>(job.taper + t))[0]


cdef inline void put_bin(
    double* column, Py_ssize_t width, const vec* twiddles, Py_ssize_t k, vec real, vec imaginary
) noexcept nogil:
    cdef vec cosine = twiddles[2 * k - 2], sine = twiddles[2 * k - 1]
    store_complex(column + 2 * k * width, real * cosine - imaginary * sine, real * sine + imaginary * cosine)


ctypedef void (*PutBins)(const DftStage*, vec, const vec*, const vec*, double*) noexcept nogil


cdef void put_each_bin(
    const DftStage* stage, vec first, const vec* folded, const vec* twiddles, double* column
) noexcept nogil:
    cdef vec[8] sums
    cdef Py_ssize_t k, i, half = stage.size // 2
    for k in range(0, half, 4):
        sum_waves(stage, first, folded, k, 0, 1, sums)
        for i in range(4):
            if k + i < half:
                put_bin(column, stage.inner, twiddles, k + i + 1, sums[2 * i], sums[2 * i + 1])


cdef void put_bins_in_pairs(
    const DftStage* stage, vec first, const vec* folded, const vec* twiddles, double* column
) noexcept nogil:
    """Where the size is even, bins k and size / 2 - k differ only in the signs of the even and the odd times' sums."""
    cdef vec[8] even, odd
    cdef Py_ssize_t k, i, j, width = stage.inner, half = stage.size // 2
    for k in range(0, half // 2, 4):
        sum_waves(stage, first, folded, k, 1, 2, even)
        sum_waves(stage, splat(0), folded, k, 0, 2, odd)
        for i in range(4):
            if k + i < half // 2:
                j = 2 * i
                put_bin(column, width, twiddles, half - k - i - 1, even[j] - odd[j], odd[j + 1] - even[j + 1])
                put_bin(column, width, twiddles, k + i + 1, even[j] + odd[j], odd[j + 1] + even[j + 1])


cdef inline void transform_in_rows(
    const Job* job, Scratch* scratch, const double* values, const Moments* moments, vec* spectrum
) noexcept nogil:
    """The segment is a matrix. Its columns are transformed here, and then FFTW gets short contiguous rows.

    Row k ends up with bins k, k + size, and so on. The values are real, so a bin above the middle stands for its
    mirror image, and half of the rows are enough.
    """
    cdef DftStage stage = job.transform.stages[0]
    cdef double* rows = scratch.transform
    cdef vec* folded = <vec*>scratch.folded
    cdef const vec* twiddles
    cdef vec early, late, first, total, alternating, level = moments.level, excess = moments.excess
    cdef Py_ssize_t column, at, t, width = stage.inner, half = stage.size // 2, columns = vectors_for(width)
    cdef PutBins put_bins = put_each_bin  # called through a pointer: once inlined, its sums spill from registers
    cdef bint in_pairs = stage.size % 2 == 0 and width >= LANES  # a short row spills, so rows must go in order
    if in_pairs:
        put_bins = put_bins_in_pairs
    for column in range(columns - 1, -1, -1):  # the last one spills into the next row
        at = column * LANES
        total = alternating = first = windowed(job, values, at, level, excess)
        for t in range(1, half + 1):
            early, late = windowed(job, values, t * width + at, level, excess), splat(0)
            if 2 * t < stage.size:
                late = windowed(job, values, job.segment - t * width + at, level, excess)
            folded[2 * t - 2], folded[2 * t - 1] = early + late, early - late
            total, alternating = total + (early + late), (early + late) - alternating
        store_complex(rows + 2 * at, total, splat(0))
        twiddles = <const vec*>stage.twiddles + 2 * column * half
        put_bins(&stage, first, folded, twiddles, rows + 2 * at)
        if in_pairs:
            put_bin(rows + 2 * at, width, twiddles, half, -alternating if half % 2 else alternating, splat(0))
    job.transform.execute(job.transform.plan, rows, spectrum)
    # The first row holds its own mirror image, and so may the last.
    clear_doubles(<double*>spectrum, 2 * (width // 2 + 1), 2 * width)
    clear_doubles(<double*>spectrum, 2 * job.transform.places, 2 * LANES * job.rows)


cdef inline void clear_doubles(double* values, Py_ssize_t first, Py_ssize_t end) noexcept nogil:
    while first < end:
        store_first(values + first, splat(0), min(end - first, <Py_ssize_t>LANES))
        first += LANES


cdef inline void transform_side_by_side(
    const Job* job, Scratch* scratch, const double* values, const Moments* moments, Py_ssize_t count, vec** spectra
) noexcept nogil:
    """One segment a lane, so that neighbouring lanes are the parts of a complex number."""
    cdef const int* slots = job.transform.input_slots
    cdef vec[LANES] sums, differences
    cdef vec plus, minus, level = moments.level, excess = moments.excess
    cdef Py_ssize_t row, i, k, t, segment = job.segment
    for row in range(vectors_for(segment)):
        t = row * LANES
        for i in range(LANES):
            sums[i] = 0.5 * windowed(job, values + min(i, count - 1) * job.hop, t, level, excess)
        transpose(sums)
        for i in range(LANES):
            if t + i < segment:
                (<vec*>scratch.transform)[slots[t + i]] = sums[i]
    cdef const vec* buffer = transformed(job, scratch)
    slots = job.transform.output_slots
    for row in range(job.rows):
        for i in range(LANES):
            k, plus, minus = row * LANES + i, splat(0), splat(0)
            if k < job.bins:
                plus, minus = buffer[slots[k]], buffer[slots[segment - k]]
            sums[i], differences[i] = plus + minus, times_i(minus - plus)
        transpose(sums)
        transpose(differences)
        for i in range(LANES):
            if i < count:
                spectra[i][2 * row], spectra[i][2 * row + 1] = sums[i], differences[i]


cdef void transform_lengthwise(
    const Job* job, Scratch* scratch, const vec* tile, const Moments* moments,
    Py_ssize_t first, Py_ssize_t count, vec** spectra,
) noexcept nogil:
    cdef const double* values = <const double*>tile + first * job.hop
    cdef Py_ssize_t s
    if job.transform.input_slots != NULL:
        transform_side_by_side(job, scratch, values, moments, count, spectra)
        return
    for s in range(count):
        transform_in_rows(job, scratch, values + s * job.hop, moments, spectra[s])
