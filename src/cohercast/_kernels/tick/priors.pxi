# The prior's scale, the guard against wild rows, and the systems K + Q that follow from them.

cdef double WILD = 400  # squared standard errors beyond which a row loses weight
cdef double SUSPECT = 36  # the same just after a wild row, whose echoes reach the next forecasts
cdef double WILD_WARM_UP = 1e5  # widens that while the scale rests on few rows
cdef double WILD_MEMORY = 0.998, RECURRENCE = 4
cdef long long FIRST_ROWS = 3  # and one period
cdef double FIRST_ROWS_RATIO = 5, FIRST_ROWS_SURPRISE = 1e6


cdef double first_rows_surprise(const Plan* plan, const Tick* tick) noexcept nogil:
    """Before there is a scale to speak of, compare the errors with the values themselves."""
    cdef const double* base = tick.slot + plan.slot_at.base
    cdef double error = 0, forecast = 0, outcome = 0
    cdef Py_ssize_t j
    for j in range(plan.size.k_padded, plan.size.k_padded + plan.size.m):
        if tick.error[j] != 0:
            error += fabs(tick.error[j])
            forecast += fabs(base[j])
            outcome += fabs(base[j] + tick.error[j])
    return FIRST_ROWS_SURPRISE if 0 < FIRST_ROWS_RATIO * min(forecast, outcome) < error else 0


cdef inline double largest_square(const Plan* plan, const Tick* tick, double limit) noexcept nogil:
    """The row's largest squared standardised base error, or 0 if none is above the limit."""
    cdef const double* mse = tick.state + plan.at.base_mse
    cdef Py_ssize_t j, nodes = plan.size.k_padded + plan.size.m_padded
    cdef vec value, excess = splat(0)
    cdef double largest = 0
    for j in range(nodes // LANES):
        value = (<const vec*>tick.error)[j]
        excess = larger(value * value - limit * (<const vec*>mse)[j], excess)
    if any_above(excess, splat(0)):
        for j in range(nodes):
            if mse[j] > 0:
                largest = max(largest, min(tick.error[j] * tick.error[j] / mse[j], LARGEST_VALUE))
    return largest


cdef inline double row_weight(const Plan* plan, const Tick* tick) noexcept nogil:
    """Near 0 for a wild row, unless wild rows have lasted, or keep coming back at the same size."""
    cdef double* counters = tick.state + plan.at.counters
    cdef double rows = max(tick.rows_seen - 1, 1), streak = counters[WILD_STREAK]
    cdef double limit = (SUSPECT if streak >= 2 else WILD) + WILD_WARM_UP / (rows * rows * rows)
    limit = max(limit, counters[WILD_TOLERANCE])
    cdef double square = largest_square(plan, tick, limit), surprise = max(square / limit, tick.surprise)
    if square > limit:
        # One reading's echoes in later forecasts are mostly smaller than it, and earn no tolerance.
        if not counters[WILD_LAST] and RECURRENCE * square >= counters[WILD_PEAK] and square > WILD:
            counters[WILD_TOLERANCE] = RECURRENCE * max(counters[WILD_TOLERANCE], WILD * (counters[WILD_PEAK] > WILD))
        counters[WILD_PEAK] = max(counters[WILD_PEAK], square)
    counters[WILD_LAST] = surprise > 1
    counters[WILD_PEAK] *= WILD_MEMORY
    counters[WILD_TOLERANCE] *= WILD_MEMORY
    if surprise <= 1:
        counters[WILD_STREAK] = max(streak - 1, 0.0)
        return 1
    counters[WILD_STREAK] = min(streak + 1, plan.option.probation + PAD)
    return 1 if counters[WILD_STREAK] > plan.option.probation else 1 / (surprise * surprise)


cdef inline void track_base_mse(const Plan* plan, const Tick* tick, const double* known) noexcept nogil:
    """D: each node's weighted mean squared base error, over the rows that node has."""
    cdef vec* mse = <vec*>(tick.state + plan.at.base_mse)
    cdef vec* total = <vec*>(tick.state + plan.at.base_mse_weight)
    cdef vec error, weight = splat(tick.weight), decay = splat(plan.option.scale_forgetting)
    cdef Py_ssize_t j
    for j in range((plan.size.k_padded + plan.size.m_padded) // LANES):
        if known != NULL:
            weight = where_above((<const vec*>known)[j], splat(0), splat(tick.weight), splat(0))
            decay = where_above(weight, splat(0), splat(plan.option.scale_forgetting), splat(1))
        error = (<const vec*>tick.error)[j]
        total[j] = decay * total[j] + weight
        mse[j] += where_above(total[j], splat(0), weight / total[j], splat(0)) * (error * error - mse[j])


cdef void track_intensity(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    """Schafer-Strimmer: the correlations' summed sampling variance over their summed squares."""
    cdef Py_ssize_t i, j, nodes = plan.size.k_padded + plan.size.m_padded
    cdef double* counters = tick.state + plan.at.counters
    cdef double* moments = tick.state + plan.at.moments
    cdef double* squared_moments = tick.state + plan.at.squared_moments
    cdef double* squares = work.nodes
    cdef double* inverse = work.more_nodes
    cdef double decay = plan.option.scale_forgetting, signal = 0, fourth = 0, spare_rows
    cdef vec moment, row_total

    counters[MINT_ROWS] = decay * counters[MINT_ROWS] + tick.weight
    counters[MINT_SQUARED_ROWS] = decay * decay * counters[MINT_SQUARED_ROWS] + tick.weight * tick.weight
    for j in range(nodes):
        squares[j] = tick.error[j] * tick.error[j]
    rank_one_update(moments, nodes, nodes, nodes, decay, tick.weight, tick.error, tick.error)
    rank_one_update(squared_moments, nodes, nodes, nodes, decay, tick.weight, squares, squares)

    for j in range(nodes):
        inverse[j] = 1 / moments[j * nodes + j] if moments[j * nodes + j] > 0 else 0
    for i in range(nodes):  # each pair once: a node leaves `inverse` when its row is reached
        squares[i], inverse[i] = inverse[i], 0
        row_total = splat(0)
        for j in range(i // LANES, nodes // LANES):
            moment = (<vec*>(moments + i * nodes))[j]
            row_total += moment * (<vec*>inverse)[j] * moment
        signal += lane_sum(row_total) * squares[i]
        j = i - i % PAD
        fourth += dot(squared_moments + i * nodes + j, inverse + j, nodes - j) * squares[i] * counters[MINT_ROWS]
    spare_rows = counters[MINT_ROWS] * counters[MINT_ROWS] / counters[MINT_SQUARED_ROWS] - 1
    counters[MINT_DATA_WEIGHT] = 0
    if signal > 0 and spare_rows > 0.5:
        counters[MINT_DATA_WEIGHT] = 1 - min(max((fourth - signal) / (spare_rows * signal), 0.0), 1.0)


cdef inline void form_prior(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    """Packed Q for a strength of 1: D[aggregates] + A D[leaves] A', then each regressor's mean square."""
    cdef const double* mse = tick.state + plan.at.base_mse
    cdef double rows = tick.state[plan.at.rows]
    cdef Py_ssize_t i, diagonal
    apply(&plan.overlap, mse + plan.size.k_padded, work.overlaps)
    for i in range(plan.size.k):  # the diagonal is listed first
        tick.prior[plan.overlap_positions[i]] = work.overlaps[plan.overlap_sources[i]] + mse[i]
    for i in range(plan.size.k, plan.overlap_entries):
        tick.prior[plan.overlap_positions[i]] = work.overlaps[plan.overlap_sources[i]]
    for i in range(plan.size.k, plan.size.p):
        diagonal = plan.row_starts[i] + i
        tick.prior[diagonal] = tick.state[plan.at.gram + diagonal] / rows if rows > 0 else 0


cdef inline void choose_strengths(const Plan* plan, Tick* tick) noexcept nogil:
    """Each system is data_weight K + strength Q. MinT's intensity g may be 1, so it scales both."""
    cdef Py_ssize_t c
    tick.data_weight = tick.state[plan.at.counters + MINT_DATA_WEIGHT] if plan.option.mint else 1
    for c in range(plan.size.candidates):
        if plan.option.mint:
            tick.strengths[c] = (1 - tick.data_weight) * tick.state[plan.at.rows + c]
        else:
            tick.strengths[c] = plan.strengths[c]


cdef inline void start_systems(const Plan* plan, Tick* tick) noexcept nogil:
    """Each candidate's K as it stands now, and its Q if that is constant."""
    cdef const vec* gram = <const vec*>(tick.state + plan.at.gram)
    cdef Py_ssize_t c, j, packed = plan.size.packed
    cdef double* system = tick.systems
    cdef double data_weight = tick.data_weight
    for c in range(plan.size.candidates):
        if c * plan.size.factors == plan.size.candidates:  # the second forgetting factor's candidates
            gram += packed // LANES
        if plan.option.prior == GIVEN_PRIOR:
            for j in range(packed // LANES):
                (<vec*>system)[j] = gram[j] + (<const vec*>plan.precision)[j]
        else:
            for j in range(packed // LANES):
                (<vec*>system)[j] = data_weight * gram[j]
        copy(system + packed, tick.inputs, plan.size.p_padded)
        system += packed + plan.size.p_padded


cdef inline void finish_systems(const Plan* plan, Tick* tick) noexcept nogil:
    cdef Py_ssize_t c, j
    cdef double* system = tick.systems
    for c in range(plan.size.candidates):
        if plan.option.prior != GIVEN_PRIOR:
            decay_and_add(system, 1, tick.strengths[c], tick.prior, plan.size.packed)
        if tick.issued == GAPS:  # a zero on the diagonal makes the solver leave that input out
            for j in range(plan.size.p):
                if tick.absent[j]:
                    system[plan.row_starts[j] + j] = 0
        system += plan.size.packed + plan.size.p_padded
