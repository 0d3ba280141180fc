# Each node's predictive variance and tail weight, from its own out-of-sample residuals.
#
# `variance` is a weighted mean of clipped squares, and `recent_variance` the same over about ten rows.
# When the recent one is well above or below it, `variance` loses weight quickly, and so catches up.
# When it is far above, `variance` is held and the recent one reported: a passing upset then leaves no
# trace, and a change that lasts until the weight has drained away replaces it. An exact zero
# is a closed shop or a dark night, and says nothing of the variance when there is one.
#
# Forecasts issued with unusual gaps are less accurate, and have a second set of these trackers.

cdef double CLIP = 400, RECENT_CLIP = 36, OUTLYING = 9  # squared standard deviations
cdef double RECENT_GAIN = 0.1
cdef double FAR_ABOVE = 25, WELL_ABOVE = 2.5
cdef double WELL_BELOW = 2  # over a function of the weight: the more rows stand behind the variance, the further below
cdef double HELD_DECAY = 0.99, CATCH_UP_DECAY = 0.9
cdef double SETTLED_ROWS = 3
cdef double ONLY_ZEROS = 1e-9  # the weight of a variance that has seen nothing else
cdef double DRIFT = 0.03  # the variance moves, so it is never known better than from 1 / DRIFT rows
cdef double HEAVIEST_TAIL = 0.4  # 1 / degrees of freedom; the variance must exist


cdef inline void blend(vec* variance, vec* deviation, vec gain, vec square) noexcept nogil:
    variance[0] = (1.0 - gain) * variance[0] + gain * square
    deviation[0] = (1.0 - gain) * deviation[0] + gain * root(square)


cdef inline void track_variance(const Plan* plan, const Tick* tick, Py_ssize_t trackers) noexcept nogil:
    cdef Py_ssize_t width = (plan.size.k_padded + plan.size.m_padded) // LANES
    cdef vec* variance = <vec*>(tick.state + trackers)
    cdef vec* recent = variance + width
    cdef vec* deviation = recent + width
    cdef vec* weight = deviation + width
    # Residuals already hold the weights' error, so take out the leverage that they were issued with.
    cdef double deflation = 1 / tick.past_inflation
    cdef vec forgetting = splat(plan.option.variance_forgetting), catch_up = smaller(forgetting, splat(CATCH_UP_DECAY))
    cdef vec zero = splat(0), one = splat(1), settled = splat(SETTLED_ROWS), known = one
    # Overlapping forecasts repeat their errors, so that a run of large ones says less.
    cdef double well_above = min(WELL_ABOVE * max(tick.pending, 1.0), FAR_ABOVE)
    cdef bint suspect = tick.learns and tick.weight < 1  # in a wild row, only the recent variance hears of outliers
    cdef bint usual = tick.outcome == COMPLETE and not suspect
    cdef vec square, learns, scale, new_recent, far, decay, new_weight, gain
    cdef Py_ssize_t j
    for j in range(width):
        square = (<const vec*>tick.residuals)[j] * (<const vec*>tick.residuals)[j] * deflation
        if tick.outcome == GAPS:
            known = (<const vec*>tick.known)[j]
            square *= known
        new_recent = recent[j] + RECENT_GAIN * (square - recent[j])
        far = larger(square - RECENT_CLIP * variance[j], new_recent - well_above * variance[j])
        if usual and not any_above(larger(far, WELL_BELOW * variance[j] - new_recent * weight[j]), zero):
            # None of the rules below applies.
            new_weight = forgetting * weight[j] + 1.0
            recent[j] = where_above(square, zero, new_recent, recent[j])
            weight[j] = where_above(square, zero, new_weight, larger(weight[j], splat(ONLY_ZEROS)))
            blend(&variance[j], &deviation[j], where_above(square, zero, one / new_weight, zero), square)
            continue

        learns = square
        scale = where_above(weight[j], settled, larger(variance[j], recent[j]), zero)
        new_recent = where_above(scale, zero, smaller(square, RECENT_CLIP * scale), square)
        new_recent = recent[j] + RECENT_GAIN * (new_recent - recent[j])
        far = where_above(weight[j], settled, new_recent - FAR_ABOVE * variance[j], zero)

        decay = WELL_BELOW * variance[j] - new_recent * larger(weight[j] * larger(0.02 * weight[j], one), splat(8))
        decay = where_above(larger(new_recent - well_above * variance[j], decay), zero, catch_up, forgetting)
        square = where_above(scale, zero, smaller(square, CLIP * variance[j]), square)
        new_weight = decay * weight[j] + 1.0
        gain = one / new_weight
        if suspect:
            scale = where_above(weight[j], zero, square - OUTLYING * variance[j], zero)
            new_weight, gain = where_above(scale, zero, weight[j], new_weight), where_above(scale, zero, zero, gain)
        if any_above(far, zero):
            square = where_above(far, zero, new_recent, square)
            scale = HELD_DECAY * weight[j]
            new_weight = where_above(far, zero, where_above(scale, settled, scale, one), new_weight)
            gain = where_above(far, zero, where_above(scale, settled, zero, one), gain)
        recent[j] = where_above(learns, zero, new_recent, recent[j])
        weight[j] = where_above(learns, zero, new_weight, larger(weight[j], smaller(known, splat(ONLY_ZEROS))))
        blend(&variance[j], &deviation[j], where_above(learns, zero, gain, zero), square)


cdef inline void predict_variance(
    const Plan* plan, Workspace* work, const Tick* tick, Py_ssize_t trackers, bint only_if_larger
) noexcept nogil:
    """Fill work.variances and work.tails with each node's Student-t: its variance, and 1 / degrees of freedom."""
    cdef Py_ssize_t j, width = (plan.size.k_padded + plan.size.m_padded) // LANES
    cdef const vec* variance = <const vec*>(tick.state + trackers)
    cdef const vec* recent = variance + width
    cdef const vec* deviation = recent + width
    cdef const vec* weight = deviation + width
    cdef vec* variances = <vec*>work.variances
    cdef vec* tails = <vec*>work.tails
    cdef vec zero = splat(0), fewest_rows = splat(1 / (HEAVIEST_TAIL - DRIFT)), level, tail, rows, excess, divisor
    for j in range(width):
        level = where_above(recent[j], FAR_ABOVE * variance[j], recent[j], variance[j])
        rows = where_above(level, variance[j], splat(2 / RECENT_GAIN), larger(weight[j], fewest_rows))
        # Not knowing the variance makes a t with 1 / rows + DRIFT as its tail, and this much more variance.
        level = tick.inflation * level * rows / ((1 - 2 * DRIFT) * rows - 2.0)
        level, tail = where_above(weight[j], zero, level, splat(NAN)), zero
        if tick.tail != NULL:
            # The errors' own tail adds to that. If their squared ratio of mean absolute to root-mean-square
            # size is 2 / pi - d, the t with that ratio has a tail near d / (0.3 + 1.7 d).
            excess = larger(M_2_PI * variance[j] - deviation[j] * deviation[j], zero)
            excess = where_above(recent[j], FAR_ABOVE * variance[j], zero, excess)
            divisor = where_above(excess, zero, 0.3 * variance[j] + 1.7 * excess, splat(1))
            tail = smaller((excess * rows + divisor) / (divisor * rows) + DRIFT, splat(HEAVIEST_TAIL))
        if only_if_larger:
            tail = where_above(level, larger(variances[j], zero), tail, tails[j])
            level = where_above(level, larger(variances[j], zero), level, variances[j])
        variances[j], tails[j] = level, tail


cdef void track_correlation(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    """Weighted outer products of the leaves' standardised, clipped residuals."""
    cdef const double* variance = tick.state + plan.at.variance + plan.size.k_padded
    cdef const double* recent = tick.state + plan.at.recent_variance + plan.size.k_padded
    cdef const double* leaves = tick.residuals + plan.size.k_padded
    cdef double scale
    cdef Py_ssize_t j, padded = plan.size.m_padded
    for j in range(padded):
        scale = recent[j] if recent[j] > FAR_ABOVE * variance[j] else variance[j]
        scale = max(scale * tick.past_inflation, leaves[j] * leaves[j] / RECENT_CLIP)
        work.more_nodes[j] = leaves[j] / sqrt(scale) if scale > 0 else 0
    rank_one_update(
        tick.state + plan.at.correlation, plan.size.m, padded, padded,
        plan.option.variance_forgetting, 1, work.more_nodes, work.more_nodes,
    )


cdef void aggregate_variances(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    """Replace the aggregates' variances by the diagonal of A V A', V being the leaves' covariance."""
    cdef const double* products = tick.state + plan.at.correlation
    cdef const double* variances = work.variances + plan.size.k_padded
    cdef const Operator* a = &plan.aggregate
    cdef double* scale = work.more_nodes
    cdef double total, inner
    cdef Py_ssize_t i, j, entry, other, padded = plan.size.m_padded
    for j in range(plan.size.m):
        scale[j] = sqrt(variances[j] / products[j * padded + j]) if products[j * padded + j] > 0 else 0
    for i in range(plan.size.k):
        total = 0
        for entry in range(a.starts[i], a.starts[i + 1]):
            j, inner = a.columns[entry], 0
            for other in range(a.starts[i], entry):
                inner += a.values[other] * scale[a.columns[other]] * products[j * padded + a.columns[other]]
            total += a.values[entry] * (a.values[entry] * variances[j] + 2 * scale[j] * inner)
        work.variances[i] = 0 if total < 0 else total
