# Each node's predictive variance and tail weight, from its own out-of-sample residuals.
#
# `variance` is a weighted mean of clipped squares, and `recent_variance` the same over about ten rows.
# When the recent one is well above or below it, `variance` loses weight quickly, and so catches up.
# When it is far above, `variance` is held and the recent one reported: a passing upset then leaves no
# trace, and a change that lasts until the weight has drained away replaces it.

cdef double CLIP = 36, OUTLYING = 9  # squared standard deviations
cdef double RECENT_GAIN = 0.1
cdef double FAR_ABOVE = 25, WELL_ABOVE = 2.5
cdef double WELL_BELOW = 2  # over the weight: the more rows stand behind the variance, the further below
cdef double HELD_DECAY = 0.99, CATCH_UP_DECAY = 0.9
cdef double SETTLED_ROWS = 3
cdef double DRIFT = 0.03  # the variance moves, so it is never known better than from 1 / DRIFT rows
cdef double HEAVIEST_TAIL = 0.4  # 1 / degrees of freedom; the variance must exist


cdef inline void blend(vec* variance, vec* deviation, vec gain, vec square) noexcept nogil:
    variance[0] = (1.0 - gain) * variance[0] + gain * square
    deviation[0] = (1.0 - gain) * deviation[0] + gain * root(square)


cdef inline void track_variance(const Plan* plan, const Tick* tick) noexcept nogil:
    cdef vec* variance = <vec*>(tick.state + plan.at.variance)
    cdef vec* recent = <vec*>(tick.state + plan.at.recent_variance)
    cdef vec* deviation = <vec*>(tick.state + plan.at.deviation)
    cdef vec* weight = <vec*>(tick.state + plan.at.variance_weight)
    # Residuals already hold the weights' error, so take out the leverage that they were issued with.
    cdef double deflation = 1 / tick.past_inflation
    cdef vec forgetting = splat(plan.option.variance_forgetting), catch_up = smaller(forgetting, splat(CATCH_UP_DECAY))
    cdef vec zero = splat(0), one = splat(1), settled = splat(SETTLED_ROWS), known = one
    # Overlapping forecasts repeat their errors, so that a run of large ones says less.
    cdef double well_above = min(WELL_ABOVE * plan.option.delay, FAR_ABOVE)
    cdef bint suspect = tick.learns and tick.weight < 1  # in a wild row, only the recent variance hears of outliers
    cdef bint usual = tick.outcome == COMPLETE and not suspect
    cdef vec square, scale, new_recent, far, decay, new_weight, gain
    cdef Py_ssize_t j
    for j in range((plan.size.k_padded + plan.size.m_padded) // LANES):
        square = (<const vec*>tick.residuals)[j] * (<const vec*>tick.residuals)[j] * deflation
        if tick.outcome == GAPS:
            known = (<const vec*>tick.known)[j]
            square *= known
        new_recent = recent[j] + RECENT_GAIN * (square - recent[j])
        if usual and not any_above(
            larger(
                larger(square - CLIP * variance[j], new_recent - well_above * variance[j]),
                WELL_BELOW * variance[j] - new_recent * weight[j],
            ),
            zero,
        ):  # none of the rules below applies
            recent[j], weight[j] = new_recent, forgetting * weight[j] + 1.0
            blend(&variance[j], &deviation[j], one / weight[j], square)
            continue

        scale = where_above(weight[j], settled, larger(variance[j], recent[j]), zero)
        square = where_above(scale, zero, smaller(square, CLIP * scale), square)
        new_recent = recent[j] + RECENT_GAIN * (square - recent[j])
        far = where_above(weight[j], settled, new_recent - FAR_ABOVE * variance[j], zero)

        # An exact zero is a closed shop or a dark night, not a fall in the variance.
        decay = where_above(square, zero, WELL_BELOW * variance[j] - new_recent * larger(weight[j], splat(8)), zero)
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
        if tick.outcome == GAPS:
            gain = where_above(known, zero, gain, zero)
            new_weight = where_above(known, zero, new_weight, weight[j])
            new_recent = where_above(known, zero, new_recent, recent[j])
        recent[j], weight[j] = new_recent, new_weight
        blend(&variance[j], &deviation[j], gain, square)


cdef inline void predict_variance(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    """Fill work.variances and work.tails with each node's Student-t: its variance, and 1 / degrees of freedom."""
    cdef const vec* variance = <const vec*>(tick.state + plan.at.variance)
    cdef const vec* recent = <const vec*>(tick.state + plan.at.recent_variance)
    cdef const vec* deviation = <const vec*>(tick.state + plan.at.deviation)
    cdef const vec* weight = <const vec*>(tick.state + plan.at.variance_weight)
    cdef vec zero = splat(0), fewest_rows = splat(1 / (HEAVIEST_TAIL - DRIFT)), level, rows, excess, divisor
    cdef Py_ssize_t j
    for j in range((plan.size.k_padded + plan.size.m_padded) // LANES):
        level = where_above(recent[j], FAR_ABOVE * variance[j], recent[j], variance[j])
        rows = where_above(level, variance[j], splat(2 / RECENT_GAIN), larger(weight[j], fewest_rows))
        # Not knowing the variance makes a t with 1 / rows + DRIFT as its tail, and this much more variance.
        level = tick.inflation * level * rows / ((1 - 2 * DRIFT) * rows - 2.0)
        (<vec*>work.variances)[j] = where_above(weight[j], zero, level, splat(NAN))
        if tick.tail != NULL:
            # The errors' own tail adds to that. If their squared ratio of mean absolute to root-mean-square
            # size is 2 / pi - d, the t with that ratio has a tail near d / (0.3 + 1.7 d).
            excess = larger(M_2_PI * variance[j] - deviation[j] * deviation[j], zero)
            excess = where_above(recent[j], FAR_ABOVE * variance[j], zero, excess)
            divisor = where_above(excess, zero, 0.3 * variance[j] + 1.7 * excess, splat(1))
            (<vec*>work.tails)[j] = smaller((excess * rows + divisor) / (divisor * rows) + DRIFT, splat(HEAVIEST_TAIL))


cdef void track_correlation(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    """Weighted outer products of the leaves' standardised, clipped residuals."""
    cdef const double* variance = tick.state + plan.at.variance + plan.size.k_padded
    cdef const double* recent = tick.state + plan.at.recent_variance + plan.size.k_padded
    cdef const double* leaves = tick.residuals + plan.size.k_padded
    cdef double scale
    cdef Py_ssize_t j, padded = plan.size.m_padded
    for j in range(padded):
        scale = recent[j] if recent[j] > FAR_ABOVE * variance[j] else variance[j]
        scale = max(scale * tick.past_inflation, leaves[j] * leaves[j] / CLIP)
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
