# From summed spectra to scores.


cdef struct Future:  # what models are measured against
    const vec* tile
    Spectra spectra
    vec poison  # 0, or NaN where the history or the future has a gap
    vec per_power  # 1 / sum(Syy); NaN where the future is flat
    vec share


cdef inline void clear(vec* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        values[i] = splat(0)


cdef inline void add_to_band(const Job* job, vec* by_band, Py_ssize_t row, vec value) noexcept nogil:
    cdef Py_ssize_t i
    if job.lengthwise:
        for i in range(LANES):
            (<double*>&by_band[job.band_of_bin[row * LANES + i]])[i] += lane(value, i)
    else:
        by_band[job.band_of_bin[row]] += value


cdef inline void finish_sums(const Job* job, vec* sums, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        sums[i] = per_instance(sums[i], job.lengthwise)


cdef inline vec share_of_power(vec power, const Moments* future) noexcept nogil:
    return where_above(variation(future), splat(0), inverse_above(power, splat(0)), splat(NAN))


cdef inline void store_bound(
    const Job* job, const Group* group, Py_ssize_t row, vec share, vec shift, vec variance
) noexcept nogil:
    """mse_bound = shift^2 + var(y) (1 - share), and scp = max(0, 1 - mse_bound / var(y))."""
    cdef vec bound = shift * shift + where_above(variance, splat(0), variance * (1.0 - share), variance)
    store(job, group, row + SHARE, share)
    store(job, group, row + BOUND, bound)
    store(job, group, row + SCP, larger(splat(0), 1.0 - bound / variance) + 0.0 * share)
    store(job, group, row + VARIANCE, variance)


cdef void score_instance(
    const Job* job, Scratch* scratch, const Group* group, const BinSums* sums,
    const Moments* x, const Moments* y, Future* future,
) noexcept nogil:
    cdef vec* by_band = <vec*>scratch.band_sums
    cdef vec coherent, power = splat(0), explained = splat(0), least = empty_bin_power(job, x)
    cdef Py_ssize_t k, bands = job.bands
    clear(by_band, 2 * bands)
    for k in range(job.rows):
        coherent = coherent_power(&sums[k], inverse_above(sums[k].xx, least))
        power += sums[k].yy
        explained += coherent
        if bands:
            add_to_band(job, by_band, k, sums[k].yy)
            add_to_band(job, by_band + bands, k, coherent)
    power, explained = per_instance(power, job.lengthwise), per_instance(explained, job.lengthwise)
    finish_sums(job, by_band, 2 * bands)
    future.poison = 0.0 * (x.variance + y.variance)
    future.per_power = share_of_power(power, y) + future.poison
    future.share = smaller(splat(1), explained * future.per_power)
    store_bound(job, group, 0, future.share, (y.level - x.level) + (y.excess - x.excess), variation(y) + future.poison)
    for k in range(2 * bands):
        store(job, group, INSTANCE_FIELDS + k, by_band[k] * future.per_power)


cdef inline void measure_errors(
    const Job* job, Scratch* scratch, const vec* forecast, const vec* actual, vec* bias, vec* mse
) noexcept nogil:
    cdef vec[2] sums, squares
    cdef vec error
    cdef Py_ssize_t t, i, count = vectors_for(job.horizon) if job.lengthwise else job.horizon
    for i in range(2):
        sums[i], squares[i] = splat(0), splat(0)
    for t in range(0, count, 2):
        for i in range(2):
            if t + i < count:
                error = forecast[t + i] - actual[t + i]
                sums[i] += error
                squares[i] += error * error
    bias[0] = per_instance(sums[0] + sums[1], job.lengthwise) * (1.0 / job.horizon)
    mse[0] = per_instance(squares[0] + squares[1], job.lengthwise) * (1.0 / job.horizon)
    if is_unusable(mse[0]):
        note_overflow(scratch, forecast, count)
        note_overflow(scratch, actual, count)


cdef void score_model(
    const Job* job, Scratch* scratch, const Group* group, const Future* future, Py_ssize_t model
) noexcept nogil:
    cdef vec* tile = <vec*>scratch.forecast
    cdef BinSums* sums = <BinSums*>scratch.sums
    cdef vec* by_band = <vec*>scratch.band_sums
    cdef (vec*)[SEGMENT_BLOCK] segments
    cdef Spectra forecast = Spectra(&segments[0], NULL), actual = future.spectra
    cdef Moments moments
    cdef Py_ssize_t k, count, first = 0, row = INSTANCE_FIELDS + 2 * job.bands + model * (MODEL_FIELDS + 2 * job.bands)
    cdef vec bias, mse, poison, least, inverse, coherent, wrong, spread
    cdef vec zero = splat(0), used = zero, mismatch = zero, error = zero

    cdef Prefetch ahead = load_tile(job, &job.forecasts[model], group, 0, job.horizon, tile)
    measure(scratch, tile, job.length, &moments, job.lengthwise)
    measure_errors(job, scratch, tile, future.tile, &bias, &mse)
    point_at(job, segments, scratch.spectra, SEGMENT_BLOCK)
    while first < job.segments:
        count = min(job.block, job.segments - first)
        transform_window(job, scratch, tile, &moments, ahead, first, count, segments)
        sum_products(job, &forecast, &actual, count, sums, job.rows, first > 0)
        first += count
        actual.segments += count
        if actual.offsets != NULL:
            actual.offsets += count

    # The error's spectrum Syy - 2 Re Sfy + Sff is the incoherent Syy - |Sfy|^2 / Sff
    # plus |Sff - Sfy|^2 / Sff, which the right gain and phase would remove.
    least = empty_bin_power(job, &moments)
    clear(by_band, 2 * job.bands)
    for k in range(job.rows):
        inverse = inverse_above(sums[k].xx, least)
        coherent, wrong = coherent_power(&sums[k], inverse), sums[k].xx - sums[k].real
        used += coherent
        mismatch += wrong * inverse * wrong + sums[k].imaginary * inverse * sums[k].imaginary
        error += sums[k].yy - sums[k].real + wrong
        if job.bands:
            add_to_band(job, by_band, k, coherent)
            add_to_band(job, by_band + job.bands, k, sums[k].yy - sums[k].real + wrong)
    used, mismatch = per_instance(used, job.lengthwise), per_instance(mismatch, job.lengthwise)
    error = per_instance(error, job.lengthwise)
    finish_sums(job, by_band, 2 * job.bands)

    poison = future.poison + 0.0 * mse
    used = used * future.per_power + poison
    spread, inverse = larger(zero, mse - bias * bias) + poison, inverse_above(error, zero)
    store(job, group, row + MSE, mse + poison)
    store(job, group, row + LUR, where_above(future.share, zero, used / future.share, splat(NAN)))
    store(job, group, row + USED, used)
    store(job, group, row + BIAS, bias + poison)
    store(job, group, row + MISMATCH, spread * smaller(splat(1), mismatch * inverse))
    store(job, group, row + REMOVED, 1.0 - error * future.per_power + poison)
    for k in range(job.bands):
        store(job, group, row + MODEL_FIELDS + k, by_band[k] * future.per_power + poison)
        store(job, group, row + MODEL_FIELDS + job.bands + k, spread * by_band[job.bands + k] * inverse)


cdef void store_welch(
    const Job* job, Scratch* scratch, const Group* group, const Moments* x, const Moments* y
) noexcept nogil:
    """One-sided densities: `out` is Sxx, Syy and coherence, each (instances, bins), then complex Sxy."""
    cdef const BinSums* sums = <const BinSums*>scratch.sums
    cdef vec x_least = empty_bin_power(job, x), y_least = empty_bin_power(job, y), zero = splat(0)
    cdef vec poison = 0.0 * (x.variance + y.variance), scale, inverse_xx, inverse_yy
    cdef vec[5][LANES] blocks  # the last two are one run of (real, imaginary) pairs
    cdef Py_ssize_t block, i, k, part, count, bins = job.bins, plane = job.instances * job.bins
    cdef double* target
    for block in range(vectors_for(bins)):
        for i in range(LANES):
            k = min(<Py_ssize_t>(block * LANES) + i, bins - 1)
            scale = (job.density if k == 0 or 2 * k == job.segment else 2 * job.density) + poison
            inverse_xx, inverse_yy = inverse_above(sums[k].xx, x_least), inverse_above(sums[k].yy, y_least)
            blocks[0][i], blocks[1][i] = sums[k].xx * scale, sums[k].yy * scale
            blocks[2][i] = smaller(splat(1), coherent_power(&sums[k], inverse_xx) * inverse_yy) + poison
            blocks[2][i] = where_above(smaller(inverse_xx, inverse_yy), zero, blocks[2][i], splat(NAN))
            blocks[3 + 2 * i // LANES][2 * i % LANES] = sums[k].real * scale
            blocks[3 + (2 * i + 1) // LANES][(2 * i + 1) % LANES] = sums[k].imaginary * scale
        for part in range(5):
            transpose(blocks[part])
            count = bins - block * LANES
            target = job.out + part * plane + group.first * bins + block * LANES
            if part >= 3:
                count = 2 * count - (part - 3) * LANES
                target = job.out + 3 * plane + 2 * (group.first * bins + block * LANES) + (part - 3) * LANES
            for i in range(group.count if count > 0 else 0):
                store_first(target + i * bins * (1 + (part >= 3)), blocks[part][i], min(count, <Py_ssize_t>LANES))


cdef void score_group(const Job* job, Scratch* scratch, const Group* group) noexcept nogil:
    cdef vec* history = <vec*>scratch.history
    cdef vec* actual = <vec*>scratch.actual
    cdef (vec*)[SEGMENT_BLOCK] x_segments
    cdef Spectra x_spectra = Spectra(&x_segments[0], NULL), y_spectra = Spectra(<vec**>scratch.pointers, NULL)
    cdef Future future
    cdef Moments x, y
    cdef Segment a, b
    cdef Py_ssize_t s, count, first = 0
    future.tile, future.spectra = actual, y_spectra
    cdef Prefetch x_ahead = load_tile(job, &job.history, group, 0, job.length, history)
    cdef Prefetch y_ahead = load_tile(job, &job.actual, group, 0, job.horizon, actual)
    measure(scratch, history, job.length, &x, job.lengthwise)
    measure(scratch, actual, job.length, &y, job.lengthwise)
    # Only models need the future's spectra again.
    point_at(job, x_segments, scratch.spectra, SEGMENT_BLOCK)
    point_at(job, y_spectra.segments, scratch.actual_spectra, job.segments if job.models else SEGMENT_BLOCK)
    while first < job.segments:
        count = min(job.block, job.segments - first)
        if job.lengthwise:
            transform_lengthwise(job, scratch, history, &x, first, count, x_segments)
            transform_lengthwise(job, scratch, actual, &y, first, count, y_spectra.segments)
        else:
            for s in range(count):
                a = cut(job, history, &x, first + s, x_segments[s], x_ahead)
                b = cut(job, actual, &y, first + s, y_spectra.segments[s], y_ahead)
                transform_pair(job, scratch, &a, &b)
        sum_products(job, &x_spectra, &y_spectra, count, <BinSums*>scratch.sums, job.rows, first > 0)
        first += count
        if job.models:
            y_spectra.segments += count
    if job.kind == WELCH:
        store_welch(job, scratch, group, &x, &y)
        return
    score_instance(job, scratch, group, <BinSums*>scratch.sums, &x, &y, &future)
    for s in range(job.models):
        score_model(job, scratch, group, &future, s)
