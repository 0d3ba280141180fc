# Self-tuning: candidates (forgetting x strength) run side by side, and each leaf averages them with
# weights that fall exponentially with their recent squared error, over the whole hierarchy and on that leaf.

cdef double LOSS_DISCOUNT = 0.998
cdef double OWN_LEAF_SHARE = 0.3
cdef long long EAGER_ROWS = 256  # until then the weights move fast enough to need refreshing on every row
cdef long long REFRESH_EVERY = 4


cdef inline void score_candidates(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    cdef Py_ssize_t c, j, member, k_padded = plan.size.k_padded, m_padded = plan.size.m_padded
    cdef vec* loss = <vec*>(tick.state + plan.at.loss)
    cdef real* counters = tick.state + plan.at.counters
    cdef vec* residuals = <vec*>work.nodes
    cdef real weight = tick.weight, discount = only(tick.learns, LOSS_DISCOUNT, 1)
    cdef Members due = 0
    cdef long long rows
    for c in range(plan.size.candidates):
        form_residuals(plan, tick, tick.slot + plan.slot_at.candidates + c * m_padded, work.nodes)
        for j in range((k_padded + m_padded) // WIDTH):
            loss[j] = fused(weight * residuals[j], residuals[j], discount * loss[j])
        loss += (k_padded + m_padded) // WIDTH
    counters[TUNING_ROWS] = discount * counters[TUNING_ROWS] + weight
    for member in range(GROUP):
        rows = <long long>of_member(tick.rows_seen, member)
        due |= (rows < EAGER_ROWS or rows % REFRESH_EVERY == 0) << member
    if due & tick.learns:
        score_levels(plan.stored, work, tick)
        refresh_mixture(plan.stored, work, tick, due & tick.learns)


cdef void score_levels(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    """work.scores[c] <- the mean over levels of candidate c's excess loss over the best candidate's."""
    cdef Py_ssize_t c, j, count = plan.size.candidates, levels = plan.size.levels
    cdef Py_ssize_t padded = (count + PAD - 1) // PAD * PAD, nodes = plan.size.k_padded + plan.size.m_padded
    cdef const real* loss = tick.state + plan.at.loss
    cdef real* totals
    cdef real best
    cdef vec[LANES] square
    cdef Py_ssize_t block, i
    fill(work.scores, 0, padded * (levels + 1))
    for j in range(nodes // WIDTH):
        for block in range(padded // WIDTH):  # with a vector of candidates, a node is one addition
            for i in range(WIDTH):
                square[i] = (<const vec*>(loss + min(block * WIDTH + i, count - 1) * nodes))[j]
            transpose_nodes(square)
            for i in range(WIDTH):
                (<vec*>(work.scores + (1 + plan.level[j * WIDTH + i]) * padded))[block] += square[i]
    for j in range(levels):
        totals = work.scores + (1 + j) * padded
        best = totals[0]
        for c in range(1, count):
            best = least(best, totals[c])
        for block in range(padded // WIDTH):
            (<vec*>work.scores)[block] += log_ratio((<vec*>totals)[block], widen(best)) * (1.0 / levels)


cdef inline vec log_ratio(vec loss, vec best) noexcept nogil:
    """log(loss / best) to third order, bounded by 2."""
    return where_above(loss, best, 2.0 * (loss - best) / (loss + best), splat(0))


cdef void refresh_mixture(const Plan* plan, Workspace* work, const Tick* tick, Members members) noexcept nogil:
    cdef Py_ssize_t c, j, _, count = plan.size.candidates, width = plan.size.m_padded // WIDTH
    cdef Py_ssize_t nodes = (plan.size.k_padded + plan.size.m_padded) // WIDTH
    cdef const vec* loss = <const vec*>(tick.state + plan.at.loss + plan.size.k_padded)
    cdef vec* mixture = <vec*>(tick.state + plan.at.mixture)
    cdef real* shares = tick.state + plan.at.shares
    cdef vec* values = <vec*>work.mixture
    # Half the number of independent rows, as in a Gaussian likelihood.
    cdef real share, overlap = most(tick.pending / each(<double>plan.option.update_every), 1)
    cdef real sharpness = 0.5 * tick.state[plan.at.counters + TUNING_ROWS] / overlap
    cdef vec best, lowest, total, value
    for j in range(width):
        best, lowest, total = loss[j], splat(INFINITY), splat(0)
        for c in range(1, count):
            best = smaller(loss[c * nodes + j], best)
        for c in range(count):
            value = widen((1 - OWN_LEAF_SHARE) * work.scores[c])
            value = fused(OWN_LEAF_SHARE, log_ratio(loss[c * nodes + j], best), value)
            values[c] = fused(sharpness, value, entry(plan.barred, c * width + j, True))
            lowest = smaller(values[c], lowest)
        for c in range(count):  # exp(-s) as (1 - s / 32)^32, which is the same on every processor
            value = larger(fused(lowest - values[c], 1.0 / 32, splat(1)), splat(0))
            for _ in range(5):
                value *= value
            values[c] = value
            total += value
        total = splat(1) / total
        for c in range(count):
            mixture[c * width + j] = only(members, values[c] * total, mixture[c * width + j])
    for c in range(count):
        share = sum_of(<real*>(mixture + c * width), plan.size.m) / each(<double>plan.size.m)
        shares[c] = only(members, share, shares[c])
