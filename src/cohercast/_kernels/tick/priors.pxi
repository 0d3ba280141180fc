# The prior's scale, the guard against wild rows, and the systems K + Q that follow from them.

cdef double WILD = 400  # squared standard errors beyond which a row loses weight
cdef double SUSPECT = 36  # the same just after a wild row, whose echoes reach the next forecasts
cdef double WILD_WARM_UP = 1e5  # widens that while the scale rests on few rows
cdef double WILD_MEMORY = 0.998, RECURRENCE = 4
cdef double GRACE = 8  # calm rows that a lasting change may have without being doubted again
cdef long long FIRST_ROWS = 3  # and one period
cdef double FIRST_ROWS_RATIO = 5, FIRST_ROWS_SURPRISE = 1e6


cdef real first_rows_surprise(const Plan* plan, const Tick* tick) noexcept nogil:
    """Before there is a scale to speak of, compare the errors with the values themselves."""
    cdef const real* base = tick.slot + plan.slot_at.base
    cdef real size, value, error = each(0), forecast = each(0), outcome = each(0)
    cdef Py_ssize_t j
    for j in range(plan.size.k_padded, plan.size.k_padded + plan.size.m):
        size = most(tick.error[j], -tick.error[j])
        value = pick(above(size, 0), base[j], 0)
        error += size
        forecast += most(value, -value)
        value += tick.error[j]
        outcome += most(value, -value)
    size = FIRST_ROWS_RATIO * least(forecast, outcome)
    return pick(above(size, 0) & above(error, size), FIRST_ROWS_SURPRISE, 0)


cdef inline real largest_square(const Plan* plan, const Tick* tick, real limit) noexcept nogil:
    """The row's largest squared standardised base error, or 0 if none is above the limit."""
    cdef const real* mse = tick.state + plan.at.base_mse
    cdef Py_ssize_t j, nodes = plan.size.k_padded + plan.size.m_padded
    cdef vec value, excess = splat(0)
    cdef real square, largest = each(0)
    for j in range(nodes // WIDTH):
        value = (<const vec*>tick.error)[j]
        excess = larger(fused(value, value, -limit * (<const vec*>mse)[j]), excess)
    cdef Members exceeding = above_anywhere(excess, splat(0))
    for j in range(nodes if exceeding else 0):
        square = least(tick.error[j] * tick.error[j] / mse[j], LARGEST_VALUE)
        largest = pick(exceeding & above(mse[j], 0), most(largest, square), largest)
    return largest


cdef inline real row_weight(const Plan* plan, const Tick* tick) noexcept nogil:
    """Near 0 for a wild row, unless wild rows have lasted, or keep coming back at the same size."""
    cdef real* counters = tick.state + plan.at.counters
    cdef real rows = most(tick.rows_seen - 1.0, 1), streak = counters[WILD_STREAK]
    cdef real peak = counters[WILD_PEAK], tolerance = counters[WILD_TOLERANCE]
    cdef real limit = most(pick(above(2, streak), WILD, SUSPECT) + each(WILD_WARM_UP) / (rows * rows * rows), tolerance)
    cdef real square = largest_square(plan, tick, limit), surprise = most(square / limit, tick.surprise)
    cdef Members recurring, beyond = above(square, limit), wild = above(surprise, 1)
    if beyond:
        # One reading's echoes in later forecasts are mostly smaller than it, and earn no tolerance.
        recurring = beyond & above(square, WILD)
        recurring &= others(above(counters[WILD_LAST], 0) | above(peak, RECURRENCE * square))
        tolerance = pick(recurring, RECURRENCE * most(tolerance, pick(above(peak, WILD), WILD, 0)), tolerance)
        peak = only(beyond, most(peak, square), peak)
    streak = pick(wild, least(streak + 1.0, plan.option.probation + GRACE), most(streak - 1.0, 0))
    counters[WILD_LAST] = only(tick.learns, pick(wild, 1, 0), counters[WILD_LAST])
    counters[WILD_PEAK] = only(tick.learns, WILD_MEMORY * peak, counters[WILD_PEAK])
    counters[WILD_TOLERANCE] = only(tick.learns, WILD_MEMORY * tolerance, counters[WILD_TOLERANCE])
    counters[WILD_STREAK] = only(tick.learns, streak, counters[WILD_STREAK])
    return pick(wild & others(above(streak, plan.option.probation)), each(1) / (surprise * surprise), 1)


cdef inline bint scales_aggregates(const Plan* plan) noexcept nogil:
    """Whether anything needs the aggregates' base errors."""
    return plan.option.tuned or plan.option.prior != GIVEN_PRIOR


cdef inline void track_base_mse(const Plan* plan, const Tick* tick, const real* known) noexcept nogil:
    """D: each node's weighted mean squared base error, over the rows that node has."""
    cdef vec* mse = <vec*>(tick.state + plan.at.base_mse)
    cdef vec* total = <vec*>(tick.state + plan.at.base_mse_weight)
    cdef const vec* error = <const vec*>tick.error
    cdef vec gain, weight = widen(tick.weight), decay = splat(plan.option.scale_forgetting)
    cdef Py_ssize_t j, first = 0 if scales_aggregates(plan) else plan.size.k_padded
    for j in range(first // WIDTH, (plan.size.k_padded + plan.size.m_padded) // WIDTH):
        if known != NULL:
            weight = where_above((<const vec*>known)[j], splat(0), widen(tick.weight), splat(0))
            decay = where_above(weight, splat(0), splat(plan.option.scale_forgetting), splat(1))
        total[j] = fused(decay, total[j], weight)
        gain = where_above(total[j], splat(0), weight / total[j], splat(0))
        mse[j] = fused(gain, fused(error[j], error[j], -mse[j]), mse[j])


cdef void track_intensity(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    """Schafer-Strimmer: the correlations' summed sampling variance over their summed squares."""
    cdef Py_ssize_t i, j, nodes = plan.size.k_padded + plan.size.m_padded
    cdef real* counters = tick.state + plan.at.counters
    cdef real* moments = tick.state + plan.at.moments
    cdef real* squared_moments = tick.state + plan.at.squared_moments
    cdef real* squares = work.nodes
    cdef real* signals = work.more_nodes
    cdef real* fourths = work.tails
    cdef real decay = only(tick.learns, plan.option.scale_forgetting, 1), signal = each(0), fourth = each(0)
    cdef real inverse, spare_rows, intensity
    cdef vec moment

    counters[MINT_ROWS] = decay * counters[MINT_ROWS] + tick.weight
    counters[MINT_SQUARED_ROWS] = decay * decay * counters[MINT_SQUARED_ROWS] + tick.weight * tick.weight
    for j in range(nodes // WIDTH):
        (<vec*>squares)[j] = (<vec*>tick.error)[j] * (<vec*>tick.error)[j]
    rank_one_update(moments, nodes, nodes, nodes, decay, tick.weight, tick.error, tick.error)
    rank_one_update(squared_moments, nodes, nodes, nodes, decay, tick.weight, squares, squares)

    fill(signals, 0, nodes)
    fill(fourths, 0, nodes)
    for i in range(nodes):  # each pair once: a node's column is summed over the rows before its own
        inverse = moments[i * nodes + i]
        inverse = pick(above(inverse, 0), each(1) / inverse, 0)
        signal += signals[i] * inverse
        fourth += fourths[i] * inverse
        for j in range((i + 1) // WIDTH, nodes // WIDTH):
            moment = (<vec*>(moments + i * nodes))[j]
            (<vec*>signals)[j] = fused(moment * inverse, moment, (<vec*>signals)[j])
            (<vec*>fourths)[j] = fused(inverse, (<vec*>(squared_moments + i * nodes))[j], (<vec*>fourths)[j])
    spare_rows = counters[MINT_ROWS] * counters[MINT_ROWS] / counters[MINT_SQUARED_ROWS] - 1.0
    intensity = least(most((fourth * counters[MINT_ROWS] - signal) / (spare_rows * signal), 0), 1)
    counters[MINT_DATA_WEIGHT] = pick(above(signal, 0) & above(spare_rows, 0.5), 1.0 - intensity, 0)


cdef inline void form_prior(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    """Packed Q for a strength of 1: D[aggregates] + A D[leaves] A', then each regressor's mean square."""
    cdef const real* mse = tick.state + plan.at.base_mse
    cdef real rows = tick.state[plan.at.rows]
    cdef Py_ssize_t i, diagonal
    apply(&plan.overlap, mse + plan.size.k_padded, work.overlaps)
    for i in range(plan.size.k):  # the diagonal is listed first
        tick.prior[plan.overlap_positions[i]] = work.overlaps[plan.overlap_sources[i]] + mse[i]
    for i in range(plan.size.k, plan.overlap_entries):
        tick.prior[plan.overlap_positions[i]] = work.overlaps[plan.overlap_sources[i]]
    for i in range(plan.size.k, plan.size.p):
        diagonal = plan.row_starts[i] + i
        tick.prior[diagonal] = pick(above(rows, 0), tick.state[plan.at.gram + diagonal] / rows, 0)


cdef inline void choose_strengths(const Plan* plan, Tick* tick) noexcept nogil:
    """Each system is data_weight K + strength Q. MinT's intensity g may be 1, so it scales both."""
    cdef Py_ssize_t c
    tick.data_weight = tick.state[plan.at.counters + MINT_DATA_WEIGHT] if plan.option.mint else each(1)
    for c in range(plan.size.candidates):
        if plan.option.mint:
            tick.strengths[c] = (1.0 - tick.data_weight) * tick.state[plan.at.rows + c]
        else:
            tick.strengths[c] = each(plan.strengths[c])


cdef inline void start_systems(const Plan* plan, Tick* tick) noexcept nogil:
    """Each candidate's K as it stands now, and its Q if that is constant."""
    cdef const vec* gram = <const vec*>(tick.state + plan.at.gram)
    cdef Py_ssize_t c, j, packed = plan.size.packed
    cdef real* system = tick.systems
    cdef real data_weight = tick.data_weight
    for c in range(plan.size.candidates):
        if c * plan.size.factors == plan.size.candidates:  # the second forgetting factor's candidates
            gram += packed // WIDTH
        if plan.option.prior == GIVEN_PRIOR:
            for j in range(packed // WIDTH):
                (<vec*>system)[j] = gram[j] + entry(plan.precision, j, True)
        else:
            for j in range(packed // WIDTH):
                (<vec*>system)[j] = data_weight * gram[j]
        copy(system + packed, tick.inputs, plan.size.p_padded)
        system += packed + plan.size.p_padded


cdef inline void finish_systems(const Plan* plan, Tick* tick) noexcept nogil:
    cdef Py_ssize_t c, j
    cdef real* system = tick.systems
    cdef real* diagonal
    for c in range(plan.size.candidates):
        if plan.option.prior != GIVEN_PRIOR:
            add_scaled(system, tick.strengths[c], tick.prior, plan.size.packed)
        for j in range(plan.size.p if tick.gappy else 0):  # a zero there makes the solver leave that input out
            diagonal = system + plan.row_starts[j] + j
            diagonal[0] = pick(above(tick.absent[j], 0), 0, diagonal[0])
        system += plan.size.packed + plan.size.p_padded
