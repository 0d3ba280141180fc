# Self-tuning: candidates (forgetting x strength) run side by side, and each leaf averages them with
# weights that fall exponentially with their recent squared error, over the whole hierarchy and on that leaf.

cdef double LOSS_DISCOUNT = 0.998
cdef double OWN_LEAF_SHARE = 0.3
cdef long long EAGER_ROWS = 256  # until then the weights move fast enough to need refreshing on every row
cdef long long REFRESH_EVERY = 4


cdef inline void score_candidates(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    cdef Py_ssize_t c, j, k_padded = plan.size.k_padded, m_padded = plan.size.m_padded
    cdef vec* loss = <vec*>(tick.state + plan.at.loss)
    cdef double* counters = tick.state + plan.at.counters
    cdef vec* residuals = <vec*>work.nodes
    cdef double weight = tick.weight
    for c in range(plan.size.candidates):
        form_residuals(plan, tick, tick.slot + plan.slot_at.candidates + c * m_padded, work.nodes)
        for j in range((k_padded + m_padded) // LANES):
            loss[j] = LOSS_DISCOUNT * loss[j] + weight * residuals[j] * residuals[j]
        loss += (k_padded + m_padded) // LANES
    counters[TUNING_ROWS] = LOSS_DISCOUNT * counters[TUNING_ROWS] + weight
    if tick.rows_seen < EAGER_ROWS or tick.rows_seen % REFRESH_EVERY == 0:
        score_levels(plan.stored, work, tick)
        refresh_mixture(plan.stored, work, tick)


cdef void score_levels(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    """work.scores[c] <- the mean over levels of candidate c's excess loss over the best candidate's."""
    cdef Py_ssize_t c, j, count = plan.size.candidates, levels = plan.size.levels
    cdef Py_ssize_t padded = (count + PAD - 1) // PAD * PAD, nodes = plan.size.k_padded + plan.size.m_padded
    cdef const double* loss = tick.state + plan.at.loss
    cdef double* totals
    cdef double best
    cdef vec total
    cdef vec[LANES] square
    cdef Py_ssize_t group, i
    fill(work.scores, 0, padded * (levels + 1))
    for group in range(padded // LANES):  # with a candidate in each lane, a node is one addition
        for j in range(nodes // LANES):
            for i in range(LANES):
                square[i] = (<const vec*>(loss + min(group * LANES + i, count - 1) * nodes))[j]
            transpose(square)
            for i in range(LANES):
                (<vec*>(work.scores + (1 + plan.level[j * LANES + i]) * padded))[group] += square[i]
    for j in range(levels):
        totals = work.scores + (1 + j) * padded
        best = totals[0]
        for c in range(1, count):
            best = min(best, totals[c])
        for group in range(padded // LANES):
            total = (<vec*>totals)[group]
            (<vec*>work.scores)[group] += log_ratio(total, splat(best)) * (1.0 / levels)


cdef inline vec log_ratio(vec loss, vec best) noexcept nogil:
    """log(loss / best) to third order, bounded by 2."""
    return where_above(loss, best, 2.0 * (loss - best) / (loss + best), splat(0))


cdef void refresh_mixture(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    cdef Py_ssize_t c, j, _, count = plan.size.candidates, width = plan.size.m_padded // LANES
    cdef Py_ssize_t nodes = (plan.size.k_padded + plan.size.m_padded) // LANES
    cdef const vec* loss = <const vec*>(tick.state + plan.at.loss + plan.size.k_padded)
    cdef vec* mixture = <vec*>(tick.state + plan.at.mixture)
    # Half the number of independent rows, as in a Gaussian likelihood.
    cdef double overlap = max(tick.pending / plan.option.update_every, 1.0)
    cdef double sharpness = 0.5 * tick.state[plan.at.counters + TUNING_ROWS] / overlap
    cdef vec best, lowest, total, value
    for j in range(width):
        best, lowest, total = loss[j], splat(INFINITY), splat(0)
        for c in range(1, count):
            best = smaller(loss[c * nodes + j], best)
        for c in range(count):
            value = (1 - OWN_LEAF_SHARE) * work.scores[c] + OWN_LEAF_SHARE * log_ratio(loss[c * nodes + j], best)
            value = sharpness * value + (<const vec*>plan.barred)[c * width + j]
            mixture[c * width + j] = value
            lowest = smaller(value, lowest)
        for c in range(count):  # exp(-s) as (1 - s / 32)^32, which is the same on every processor
            value = larger(1.0 - (mixture[c * width + j] - lowest) * (1.0 / 32), splat(0))
            for _ in range(5):
                value *= value
            mixture[c * width + j] = value
            total += value
        total = splat(1) / total
        for c in range(count):
            mixture[c * width + j] *= total
    for c in range(count):
        total = load_first(<double*>(mixture + c * width + plan.size.m // LANES), plan.size.m % LANES)
        for j in range(plan.size.m // LANES):
            total += mixture[c * width + j]
        tick.state[plan.at.shares + c] = lane_sum(total) / plan.size.m
