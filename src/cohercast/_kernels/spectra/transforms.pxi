# Segment spectra and their sums. Two real segments share one complex transform; each is first scaled to
# about unit variance, or the larger one's rounding error would swamp the smaller.

cdef double EMPTY_BIN = 1e-26  # share of a window's power below which a bin holds only rounding error


cdef struct Segment:
    const vec* values
    const Moments* moments  # what to centre and scale by
    vec* spectrum
    const char* ahead  # prefetched while windowing, `pace` bytes a step
    Py_ssize_t pace


cdef struct Spectra:  # a window's segment spectra
    vec** segments
    vec* offsets  # or NULL: for each segment, a constant still to be added to its values


cdef struct BinSums:
    vec xx, yy, real, imaginary  # the last two of conj(X) Y


cdef inline Segment cut(
    const Job* job, const vec* tile, const Moments* moments, Py_ssize_t s, vec* spectrum, Prefetch ahead
) noexcept nogil:
    cdef Py_ssize_t pace = <Py_ssize_t>(ahead.size * job.per_windowed_value) + (ahead.size > 0)
    return Segment(tile + s * job.hop, moments, spectrum, ahead.start + s * job.segment * pace, pace)


cdef void transform_pair(const Job* job, Scratch* scratch, const Segment* a, const Segment* b) noexcept nogil:
    cdef vec* buffer = <vec*>scratch.transform
    cdef const int* slots = job.transform.input_slots
    cdef const vec* a_values = a.values
    cdef const vec* b_values = b.values
    cdef const double* taper = job.taper
    cdef vec zero = splat(0), a_level = a.moments.level, b_level = b.moments.level
    cdef vec a_variance = a.moments.variance, b_variance = b.moments.variance
    cdef vec a_scale = where_above(a_variance, zero, rough_root(a_variance, True), zero)
    cdef vec b_scale = where_above(b_variance, zero, rough_root(b_variance, True), zero)
    cdef const char* a_ahead = a.ahead
    cdef const char* b_ahead = b.ahead
    cdef Py_ssize_t a_pace = a.pace, b_pace = b.pace
    cdef vec a_shift = a.moments.excess * a_scale, b_shift = b.moments.excess * b_scale
    cdef vec first, second, plus_real, plus_imaginary, minus_real, minus_imaginary
    cdef vec* place
    cdef Py_ssize_t t, k, segment = job.segment
    for t in range(segment):
        first = ((a_values[t] - a_level) * a_scale - a_shift) * taper[t]
        second = ((b_values[t] - b_level) * b_scale - b_shift) * taper[t]
        prefetch(a_ahead + t * a_pace)
        prefetch(b_ahead + t * b_pace)
        place = buffer + 2 * slots[t]
        place[0], place[1] = even_lanes(first, second), odd_lanes(first, second)
    buffer = <vec*>transformed(job, scratch)

    # With Z the transform of a + i b: A[k] = (Z[k] + conj Z[-k]) / 2 and B[k] = (Z[k] - conj Z[-k]) / 2i.
    cdef vec* a_out = a.spectrum
    cdef vec* b_out = b.spectrum
    slots = job.transform.output_slots
    cdef vec a_size = where_above(a_variance, zero, 0.5 * rough_root(a_variance, False), zero)
    cdef vec b_size = where_above(b_variance, zero, 0.5 * rough_root(b_variance, False), zero)
    for k in range(job.bins):
        place = buffer + 2 * slots[k]
        plus_real, plus_imaginary = even_lanes(place[0], place[1]), odd_lanes(place[0], place[1])
        place = buffer + 2 * slots[segment - k]
        minus_real, minus_imaginary = even_lanes(place[0], place[1]), odd_lanes(place[0], place[1])
        b_out[2 * k] = (plus_imaginary + minus_imaginary) * b_size
        b_out[2 * k + 1] = (minus_real - plus_real) * b_size
        a_out[2 * k] = (plus_real + minus_real) * a_size
        a_out[2 * k + 1] = (plus_imaginary - minus_imaginary) * a_size


cdef inline void transform_window(
    const Job* job, Scratch* scratch, const vec* tile, const Moments* moments, Prefetch ahead,
    Py_ssize_t first, Py_ssize_t count, vec** spectra,
) noexcept nogil:
    """Segments of one window, paired with each other so that they share nothing with another series."""
    cdef Segment a, b
    cdef Py_ssize_t s, other
    if job.lengthwise:
        transform_lengthwise(job, scratch, tile, moments, first, count, spectra)
        return
    for s in range(0, count, 2):
        other = min(s + 1, count - 1)
        a = cut(job, tile, moments, first + s, spectra[s], ahead)
        b = cut(job, tile, moments, first + other, spectra[other], ahead)
        transform_pair(job, scratch, &a, &b)


cdef inline void point_at(const Job* job, vec** pointers, double* memory, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t s
    for s in range(count):
        pointers[s] = <vec*>memory + s * 2 * job.rows


cdef inline BinSums no_sums() noexcept nogil:
    return BinSums(splat(0), splat(0), splat(0), splat(0))


cdef inline void add_products(BinSums* sums, const vec* x, const vec* y) noexcept nogil:
    sums.xx = sums.xx + x[0] * x[0] + x[1] * x[1]
    sums.yy = sums.yy + y[0] * y[0] + y[1] * y[1]
    sums.real = sums.real + x[0] * y[0] + x[1] * y[1]
    sums.imaginary = sums.imaginary + x[0] * y[1] - x[1] * y[0]


cdef inline void shift_bin(const Job* job, const Spectra* spectra, Py_ssize_t s, Py_ssize_t k, vec* out) noexcept nogil:
    cdef Py_ssize_t part
    for part in range(2):
        out[part] = spectra.segments[s][2 * k + part]
        if spectra.offsets != NULL:
            out[part] += spectra.offsets[s] * job.leakage[2 * k + part]


cdef inline void split_parts(const vec* pairs, vec* parts) noexcept nogil:
    parts[0], parts[1] = even_lanes(pairs[0], pairs[1]), odd_lanes(pairs[0], pairs[1])


cdef void sum_products(
    const Job* job, const Spectra* x, const Spectra* y, Py_ssize_t count, BinSums* sums, Py_ssize_t bins, bint resume
) noexcept nogil:
    """Sxx, Syy and Sxy over `count` segments for the first `bins`, added to `sums` if resuming."""
    cdef Py_ssize_t k, s, leaky = 0 if y.offsets == NULL else job.leaky_bins
    cdef vec[2] x_bin, y_bin
    cdef BinSums total
    for k in range(bins):
        total = sums[k] if resume else no_sums()
        if k < leaky:
            for s in range(count):
                shift_bin(job, x, s, k, x_bin)
                shift_bin(job, y, s, k, y_bin)
                add_products(&total, x_bin, y_bin)
        elif job.transform.input_slots == NULL:  # these spectra are as FFTW left them
            for s in range(count):
                split_parts(x.segments[s] + 2 * k, x_bin)
                split_parts(y.segments[s] + 2 * k, y_bin)
                add_products(&total, x_bin, y_bin)
        else:
            for s in range(count):
                add_products(&total, x.segments[s] + 2 * k, y.segments[s] + 2 * k)
        sums[k] = total


cdef inline vec empty_bin_power(const Job* job, const Moments* moments) noexcept nogil:
    """Power that a bin must exceed to count. No bin of a flat window does."""
    cdef vec variance = variation(moments)
    return where_above(variance, splat(0), variance * (EMPTY_BIN * job.segment * job.segments), splat(INFINITY))


cdef inline vec inverse_above(vec value, vec threshold) noexcept nogil:
    return where_above(value, threshold, splat(1) / value, splat(0))


cdef inline vec coherent_power(const BinSums* sums, vec inverse_xx) noexcept nogil:
    """|Sxy|^2 / Sxx, which is coherence times Syy, without forming a fourth power."""
    return sums.real * inverse_xx * sums.real + sums.imaginary * inverse_xx * sums.imaginary
