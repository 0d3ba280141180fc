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


cdef inline void blend(vec* variance, vec* deviation, vec gain, vec square, vec size) noexcept nogil:
    variance[0] = fused(gain, square, (1.0 - gain) * variance[0])
    deviation[0] = fused(gain, size, (1.0 - gain) * deviation[0])


cdef inline void track_variance(
    const Plan* plan, Workspace* work, const Tick* tick, Py_ssize_t trackers, Members members
) noexcept nogil:
    cdef Py_ssize_t width = (plan.size.k_padded + plan.size.m_padded) // WIDTH
    cdef vec* variance = <vec*>(tick.state + trackers)
    cdef vec* recent = variance + width
    cdef vec* deviation = recent + width
    cdef vec* weight = deviation + width
    cdef const vec* residuals = <const vec*>tick.residuals
    # Residuals already hold the weights' error, so take out the leverage that they were issued with.
    cdef real deflation = only(members, each(1) / real_root(tick.past_inflation), 0)
    cdef vec forgetting = splat(plan.option.variance_forgetting), catch_up = smaller(forgetting, splat(CATCH_UP_DECAY))
    cdef vec zero = splat(0), one = splat(1), settled = splat(SETTLED_ROWS)
    cdef vec if_known = only(members, splat(ONLY_ZEROS), zero), least_weight = if_known
    # Overlapping forecasts repeat their errors, so that a run of large ones says less.
    cdef real well_above = least(WELL_ABOVE * most(tick.pending, 1), FAR_ABOVE)
    # In a wild row, only the recent variance hears of outliers.
    cdef Members suspect = members & tick.learns & above(1, tick.weight)
    cdef const vec* known = <const vec*>tick.known if tick.unanswered_somewhere else NULL
    cdef vec size, square, learns, scale, new_recent, far, decay, new_weight, gain
    cdef Py_ssize_t j
    for j in range(width):
        if j % 4 == 0:
            fetch_some(work)
        size = larger(residuals[j], -residuals[j]) * deflation
        if known != NULL:
            size, least_weight = size * root(known[j]), smaller(known[j], if_known)
        square = size * size
        new_recent = fused(RECENT_GAIN, square - recent[j], recent[j])
        far = larger(fused(-RECENT_CLIP, variance[j], square), fused(-well_above, variance[j], new_recent))
        if not suspect and not any_above(larger(far, fused(-new_recent, weight[j], WELL_BELOW * variance[j])), zero):
            # None of the rules below applies. They give these very bits, so neighbours in the vector do not matter.
            new_weight = fused(forgetting, weight[j], one)
            recent[j] = where_above(square, zero, new_recent, recent[j])
            weight[j] = where_above(square, zero, new_weight, larger(weight[j], least_weight))
            blend(&variance[j], &deviation[j], where_above(square, zero, one / new_weight, zero), square, size)
            continue

        learns = square
        scale = where_above(weight[j], settled, larger(variance[j], recent[j]), zero)
        new_recent = where_above(scale, zero, smaller(square, RECENT_CLIP * scale), square)
        new_recent = fused(RECENT_GAIN, new_recent - recent[j], recent[j])
        far = where_above(weight[j], settled, fused(-FAR_ABOVE, variance[j], new_recent), zero)

        decay = larger(weight[j] * larger(0.02 * weight[j], one), splat(8))
        decay = larger(fused(-well_above, variance[j], new_recent), fused(-new_recent, decay, WELL_BELOW * variance[j]))
        square = where_above(scale, zero, smaller(square, CLIP * variance[j]), square)
        new_weight = fused(where_above(decay, zero, catch_up, forgetting), weight[j], one)
        gain = one / new_weight
        if suspect:
            scale = only(suspect, where_above(weight[j], zero, square - OUTLYING * variance[j], zero), zero)
            new_weight, gain = where_above(scale, zero, weight[j], new_weight), where_above(scale, zero, zero, gain)
        if any_above(far, zero):
            square = where_above(far, zero, new_recent, square)
            scale = HELD_DECAY * weight[j]
            new_weight = where_above(far, zero, where_above(scale, settled, scale, one), new_weight)
            gain = where_above(far, zero, where_above(scale, settled, zero, one), gain)
        recent[j] = where_above(learns, zero, new_recent, recent[j])
        weight[j] = where_above(learns, zero, new_weight, larger(weight[j], least_weight))
        size = where_above(larger(learns, square), smaller(learns, square), root(square), size)
        blend(&variance[j], &deviation[j], where_above(learns, zero, gain, zero), square, size)


cdef inline void predict_variance(
    const Plan* plan, Workspace* work, const Tick* tick, Py_ssize_t trackers, Members widened
) noexcept nogil:
    """Fill work.variances and work.tails with each node's Student-t: its variance, and 1 / degrees of freedom.

    If members are to be `widened`, only theirs change, and only where the variance grows.
    """
    cdef Py_ssize_t j, width = (plan.size.k_padded + plan.size.m_padded) // WIDTH
    cdef const vec* variance = <const vec*>(tick.state + trackers)
    cdef const vec* recent = variance + width
    cdef const vec* deviation = recent + width
    cdef const vec* weight = deviation + width
    cdef vec* variances = <vec*>work.variances
    cdef vec* tails = <vec*>work.tails
    cdef vec zero = splat(0), fewest_rows = splat(1 / (HEAVIEST_TAIL - DRIFT)), level, tail, rows, excess, divisor
    cdef real inflation = tick.inflation
    cdef bint wants_tails = tick.tail != NULL
    for j in range(width):
        if j % 4 == 0:
            fetch_some(work)
        level = where_above(recent[j], FAR_ABOVE * variance[j], recent[j], variance[j])
        rows = where_above(level, variance[j], splat(2 / RECENT_GAIN), larger(weight[j], fewest_rows))
        # Not knowing the variance makes a t with 1 / rows + DRIFT as its tail, and this much more variance.
        level = inflation * level * rows / fused(1 - 2 * DRIFT, rows, splat(-2))
        level, tail = where_above(weight[j], zero, level, splat(NAN)), zero
        if wants_tails:
            # The errors' own tail adds to that. If their squared ratio of mean absolute to root-mean-square
            # size is 2 / pi - d, the t with that ratio has a tail near d / (0.3 + 1.7 d).
            excess = larger(fused(-deviation[j], deviation[j], M_2_PI * variance[j]), zero)
            excess = where_above(recent[j], FAR_ABOVE * variance[j], zero, excess)
            divisor = where_above(excess, zero, fused(1.7, excess, 0.3 * variance[j]), splat(1))
            tail = smaller(fused(excess, rows, divisor) / (divisor * rows) + DRIFT, splat(HEAVIEST_TAIL))
        if widened:
            level = only(widened, level, zero)
            tail = where_above(level, larger(variances[j], zero), tail, tails[j])
            level = where_above(level, larger(variances[j], zero), level, variances[j])
        variances[j], tails[j] = level, tail


cdef void track_correlation(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    """Weighted outer products of the leaves' standardised, clipped residuals."""
    cdef const vec* variance = <const vec*>(tick.state + plan.at.variance + plan.size.k_padded)
    cdef const vec* recent = <const vec*>(tick.state + plan.at.recent_variance + plan.size.k_padded)
    cdef const vec* leaves = <const vec*>(tick.residuals + plan.size.k_padded)
    cdef vec scale
    cdef Py_ssize_t j, padded = plan.size.m_padded
    for j in range(padded // WIDTH):
        scale = where_above(recent[j], FAR_ABOVE * variance[j], recent[j], variance[j])
        scale = larger(scale * tick.past_inflation, leaves[j] * leaves[j] / splat(RECENT_CLIP))
        (<vec*>work.more_nodes)[j] = where_above(scale, splat(0), leaves[j] / root(scale), splat(0))
    rank_one_update(
        tick.state + plan.at.correlation, plan.size.m, padded, padded,
        only(tick.correlates, plan.option.variance_forgetting, 1), only(tick.correlates, 1, 0),
        work.more_nodes, work.more_nodes,
    )


cdef void aggregate_variances(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    """Replace the aggregates' variances by the diagonal of A V A', V being the leaves' covariance."""
    cdef const real* products = tick.state + plan.at.correlation
    cdef const real* variances = work.variances + plan.size.k_padded
    cdef const Operator* a = &plan.aggregate
    cdef real* scale = work.more_nodes
    cdef real total, inner, own
    cdef Py_ssize_t i, j, place, other, padded = plan.size.m_padded
    for j in range(plan.size.m):
        own = products[j * padded + j]
        scale[j] = pick(above(own, 0), real_root(variances[j] / own), 0)
    for i in range(plan.size.k):
        total = each(0)
        for place in range(a.starts[i], a.starts[i + 1]):
            j, inner = a.columns[place], each(0)
            for other in range(a.starts[i], place):
                inner += a.values[other] * scale[a.columns[other]] * products[j * padded + a.columns[other]]
            total += a.values[place] * (a.values[place] * variances[j] + 2.0 * scale[j] * inner)
        work.variances[i] = pick(above(0, total), 0, total)
