# Three plain forecasts made from the history, and their errors and the models' errors on the future.
# A history starts at its first known value, so lanes may differ in length. Unknown future values are left out.

cdef double LEVEL_LOADING = 0.02  # share added to the variance of the levels, which shrinks their autoregression


cdef struct Autoregression:  # of the history's levels, or of its steps
    vec* values  # less their mean, 0 before the history starts, and followed by their forecasts
    vec* covariances  # by lag, in any unit
    vec* weights  # of lags 1, 2, ...
    vec mean, variance


cdef inline vec if_known(vec value, vec yes, vec no) noexcept nogil:
    return where_above(value * value, splat(-1), yes, no)


cdef inline vec magnitude(vec value) noexcept nogil:
    return larger(value, -value)


cdef void store_scales(const Job* job, const Group* group, const vec* history) noexcept nogil:
    """The seasonal naive forecast's mean errors within the history, which MASE and RMSSE divide by."""
    cdef vec change, zero = splat(0), pairs = zero, absolute = zero, squared = zero
    cdef Py_ssize_t t
    for t in range(job.season, job.length):
        change = history[t] - history[t - job.season]
        pairs += if_known(change, splat(1), zero)
        change = if_known(change, change, zero)
        absolute += magnitude(change)
        squared += change * change
    store(job, group, ABSOLUTE_SCALE, absolute / pairs)
    store(job, group, SQUARED_SCALE, squared / pairs)


cdef vec bridge_gaps(const Job* job, const Group* group, vec* history) noexcept nogil:
    """Fill each gap from a season earlier, or else with the value before it. Return the history's length."""
    cdef vec filler, previous = splat(NAN), length = splat(0), last_gap = splat(-INFINITY)
    cdef Py_ssize_t t
    for t in range(job.length):
        filler = previous
        if 1 < job.season <= t:
            filler = if_known(history[t - job.season], history[t - job.season], previous)
        last_gap = if_known(history[t], last_gap, if_known(previous, splat(t), last_gap))
        previous = history[t] = if_known(history[t], history[t], filler)
        length += if_known(previous, splat(1), splat(0))
    store(job, group, SINCE_GAP, (job.length - 1.0) - last_gap)
    return length


cdef inline void centre(Autoregression* model, Py_ssize_t size, vec count) noexcept nogil:
    cdef vec* values = model.values
    cdef vec zero = splat(0), mean = zero, squares = zero, share = inverse_above(count, zero)
    cdef Py_ssize_t t
    for t in range(size):
        mean += if_known(values[t], values[t], zero)
    mean *= share
    for t in range(size):
        values[t] = if_known(values[t], values[t] - mean, zero)
        squares += values[t] * values[t]
    model.mean, model.variance = mean, squares * share


cdef inline void put_pair(const Job* job, Scratch* scratch, Py_ssize_t t, vec real, vec imaginary) noexcept nogil:
    cdef vec* place = <vec*>scratch.transform + 2 * job.transform.input_slots[t]
    place[0], place[1] = even_lanes(real, imaginary), odd_lanes(real, imaginary)


cdef inline void get_pair(const Job* job, const vec* spectrum, Py_ssize_t k, vec* pair) noexcept nogil:
    split_parts(spectrum + 2 * job.transform.output_slots[k], pair)


cdef void find_covariances(const Job* job, Scratch* scratch, Autoregression* a, Autoregression* b) noexcept nogil:
    """The transform of a power spectrum is the autocovariance. Both series share each complex transform."""
    cdef vec zero = splat(0)
    cdef vec a_scale = where_above(a.variance, zero, rough_root(a.variance, True), zero)
    cdef vec b_scale = where_above(b.variance, zero, rough_root(b.variance, True), zero)
    cdef vec* power = <vec*>scratch.spectra
    cdef vec[2] plus, minus
    cdef Py_ssize_t t, k, size = job.segment
    for t in range(job.length):
        put_pair(job, scratch, t, a.values[t] * a_scale, b.values[t] * b_scale)
    for t in range(job.length, size):  # so that no lag wraps around
        put_pair(job, scratch, t, zero, zero)
    cdef const vec* spectrum = transformed(job, scratch)
    for k in range(job.bins):
        get_pair(job, spectrum, k, plus)
        get_pair(job, spectrum, size - k, minus)
        power[2 * k] = (plus[0] + minus[0]) * (plus[0] + minus[0]) + (plus[1] - minus[1]) * (plus[1] - minus[1])
        power[2 * k + 1] = (plus[1] + minus[1]) * (plus[1] + minus[1]) + (plus[0] - minus[0]) * (plus[0] - minus[0])
    for t in range(size):
        k = min(t, size - t)
        put_pair(job, scratch, t, power[2 * k], power[2 * k + 1])
    spectrum = transformed(job, scratch)
    for k in range(job.order + 1):
        get_pair(job, spectrum, k, plus)
        a.covariances[k] = where_above(a.variance, zero, plus[0], zero)
        b.covariances[k] = where_above(b.variance, zero, plus[1], zero)


cdef inline vec lagged_sum(const vec* weights, const vec* latest, Py_ssize_t count) noexcept nogil:
    """The sum of weights[j] latest[-j]. The oldest come first, as the newest may still be on its way."""
    cdef vec[4] sums
    cdef Py_ssize_t i, j = count
    for i in range(4):
        sums[i] = splat(0)
    while j >= 4:
        j -= 4
        for i in range(4):
            sums[i] += weights[j + i] * latest[-j - i]
    while j:
        j -= 1
        sums[0] += weights[j] * latest[-j]
    return sums[0] + (sums[1] + (sums[2] + sums[3]))


cdef void fit_and_forecast(const Job* job, Autoregression* models, vec length) noexcept nogil:
    """Durbin's recursion for both models, each lane stopping at a quarter of its own length."""
    cdef vec reflection, early, late, zero = splat(0), order = splat(1)
    cdef vec[2] unexplained
    cdef vec* weights
    cdef Py_ssize_t i, j, k, t
    for k in range(2, job.order + 1):
        order += where_above(length, splat(4 * k - 0.5), splat(1), zero)
    unexplained[0] = models[0].covariances[0] * (1 + LEVEL_LOADING)
    unexplained[1] = models[1].covariances[0] * (1.0 + 0.5 * order / length)
    for k in range(job.order):
        for i in range(2):
            weights = models[i].weights
            reflection = models[i].covariances[k + 1] - lagged_sum(weights, models[i].covariances + k, k)
            reflection = where_above(order, splat(k), reflection * inverse_above(unexplained[i], zero), zero)
            for j in range((k + 1) // 2):
                early, late = weights[j], weights[k - 1 - j]
                weights[j], weights[k - 1 - j] = early - reflection * late, late - reflection * early
            weights[k] = reflection
            unexplained[i] *= 1.0 - reflection * reflection
    for t in range(job.length, job.length + job.horizon):
        for i in range(2):
            models[i].values[t] = lagged_sum(models[i].weights, models[i].values + t - 1, job.order)


cdef void repeat_season(const Job* job, const vec* history, vec length, vec* forecast) noexcept nogil:
    """A history shorter than the season is repeated whole."""
    cdef Py_ssize_t i, t, period = min(job.season, job.length)
    for t in range(job.horizon):
        forecast[t] = history[job.length - period + t] if t < period else forecast[t - period]
    for i in range(LANES):
        if 0 < lane(length, i) < period:
            for t in range(job.horizon):
                (<double*>(forecast + t))[i] = lane(
                    history[job.length - <Py_ssize_t>lane(length, i) + t % <Py_ssize_t>lane(length, i)], i
                )


cdef vec describe_future(const Job* job, const Group* group, const vec* actual, vec* per_octave) noexcept nogil:
    """Return one over the count of known values; `per_octave` gets the same for steps 1, 2, 3-4, 5-8 and so on."""
    cdef vec value, count, zero = splat(0), level = zero, known = zero, size = zero, sums = zero, squares = zero
    cdef Py_ssize_t t, octave
    for t in range(job.horizon):
        level = if_known(actual[t], actual[t], level)
    for octave in range(job.octaves):
        count = zero
        for t in range((<Py_ssize_t>1 << octave) >> 1, min(<Py_ssize_t>1 << octave, job.horizon)):
            count += if_known(actual[t], splat(1), zero)
            size += if_known(actual[t], magnitude(actual[t]), zero)
            value = if_known(actual[t], actual[t] - level, zero)
            sums += value
            squares += value * value
        per_octave[octave] = splat(1) / count
        known += count
    cdef vec share = splat(1) / known
    cdef Moments moments = Moments(level, sums * share, squares * share - (sums * share) * (sums * share))
    store(job, group, KNOWN_STEPS, known)
    store(job, group, FUTURE_SIZE, size * share)
    store(job, group, FUTURE_VARIANCE, variation(&moments))
    return share


cdef void store_errors(
    const Job* job, const Group* group, const vec* forecast, const vec* actual, const vec* per_octave, vec share,
    Py_ssize_t row,
) noexcept nogil:
    """Rows of mean squared and mean absolute error: over the whole horizon, and then in each octave of steps."""
    cdef vec error, squared, absolute, zero = splat(0), all_squared = zero, all_absolute = zero
    cdef Py_ssize_t t, octave
    for octave in range(job.octaves):
        squared, absolute = zero, zero
        for t in range((<Py_ssize_t>1 << octave) >> 1, min(<Py_ssize_t>1 << octave, job.horizon)):
            error = if_known(actual[t], forecast[t] - actual[t], zero)
            squared += error * error
            absolute += magnitude(error)
        store(job, group, row + 2 + 2 * octave, squared * per_octave[octave])
        store(job, group, row + 3 + 2 * octave, absolute * per_octave[octave])
        all_squared += squared
        all_absolute += absolute
    store(job, group, row, all_squared * share)
    store(job, group, row + 1, all_absolute * share)


cdef void store_references(
    const Job* job, const Group* group, const Autoregression* models, const vec* seasonal, const vec* actual,
    vec last, vec share,
) noexcept nogil:
    cdef vec[3] errors, squares
    cdef vec walked = splat(0)
    cdef Py_ssize_t i, t
    clear(squares, 3)
    for t in range(job.horizon):
        walked += models[1].values[job.length + t] + models[1].mean
        errors[0] = (actual[t] - last) - (models[0].values[job.length + t] + models[0].mean)
        errors[1] = (actual[t] - last) - walked
        errors[2] = actual[t] - seasonal[t]
        for i in range(3):
            squares[i] += if_known(actual[t], errors[i] * errors[i], splat(0))
    for i in range(3):
        store(job, group, LEVELS_ERROR + i, squares[i] * share)


cdef void measure_group(const Job* job, Scratch* scratch, const Group* group) noexcept nogil:
    cdef vec* history = <vec*>scratch.history
    cdef vec* actual = <vec*>scratch.actual
    cdef vec* forecast = <vec*>scratch.forecast
    cdef vec* per_octave = <vec*>scratch.band_sums
    cdef Autoregression[2] models
    cdef Py_ssize_t i, t, n = job.length
    load_tile(job, &job.history, group, 0, n, history)
    load_tile(job, &job.actual, group, 0, job.horizon, actual)
    note_overflow(scratch, history, n)
    note_overflow(scratch, actual, job.horizon)
    store_scales(job, group, history)
    cdef vec length = bridge_gaps(job, group, history), last = history[n - 1]
    cdef vec share = describe_future(job, group, actual, per_octave)

    for i in range(2):
        models[i].values = <vec*>scratch.sums + i * (n + job.horizon)
        models[i].covariances = <vec*>scratch.matrices + 2 * i * (job.order + 1)
        models[i].weights = models[i].covariances + job.order + 1
    for t in range(n):  # about the last value, so that a large offset costs no precision
        models[0].values[t] = history[t] - last
        models[1].values[t] = history[t] - history[t - 1] if t else splat(NAN)
    centre(&models[0], n, length)
    centre(&models[1], n, length - 1.0)
    store(job, group, HISTORY_VARIANCE, models[0].variance)
    find_covariances(job, scratch, &models[0], &models[1])
    fit_and_forecast(job, models, length)
    repeat_season(job, history, length, forecast)
    store_references(job, group, models, forecast, actual, last, share)

    for i in range(job.models):
        load_tile(job, &job.forecasts[i], group, 0, job.horizon, forecast)
        note_overflow(scratch, forecast, job.horizon)
        store_errors(job, group, forecast, actual, per_octave, share, ERROR_FIELDS + 2 * i * (1 + job.octaves))
