# The part of a tick that needs earlier ticks' results or its own solution:
# update the variances, the mixture, L and H, then issue the forecast.


cdef inline void form_residuals(
    const Plan* plan, const Tick* tick, const double* correction, double* residuals
) noexcept nogil:
    """Every node's error after a correction of the leaves; a leaf without an outcome counts as exact."""
    cdef Py_ssize_t j, k_padded = plan.size.k_padded
    cdef vec* leaves = <vec*>(residuals + k_padded)
    for j in range(plan.size.m_padded // LANES):
        leaves[j] = (<const vec*>(tick.error + k_padded))[j] - (<const vec*>correction)[j]
    if tick.outcome == GAPS:
        for j in range(plan.size.m_padded // LANES):
            leaves[j] *= (<const vec*>(tick.known + k_padded))[j]
    apply(&plan.aggregate, residuals + k_padded, residuals)


cdef inline void learn_outcome(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    """L <- lambda L + w x y' and H <- lambda^2 H + w^2 u x x', kept side by side as [L | H]."""
    cdef Py_ssize_t f, j, p = plan.size.p, m_padded = plan.size.m_padded, stride = m_padded + plan.size.p_padded
    cdef const double* correction = tick.slot + plan.slot_at.correction
    cdef double* error = tick.error + plan.size.k_padded
    cdef double* cross = tick.state + plan.at.cross
    cdef double decay, noise = tick.weight * tick.weight * tick.slot[plan.slot_at.scalars + SLOT_ROW_VARIANCE]
    tick.past_inflation = tick.slot[plan.slot_at.scalars + SLOT_INFLATION]
    form_residuals(plan, tick, correction, tick.residuals)
    if not tick.learns:
        return
    if plan.option.tuned:
        score_candidates(plan, work, tick)
    if tick.outcome == GAPS:  # a leaf's own prediction leaves its weights where they are
        for j in range(plan.size.m):
            if tick.known[plan.size.k_padded + j] == 0:
                error[j] = correction[j]
    if plan.option.windowed:
        return
    for f in range(plan.size.factors):
        decay = plan.forgetting[f]
        rank_one_update(cross, p, stride, m_padded, decay, tick.weight, tick.past_inputs, error)
        rank_one_update(
            cross + m_padded, p, stride, plan.size.p_padded, decay * decay, noise, tick.past_inputs, tick.past_inputs
        )
        cross += p * stride


cdef inline double mix_corrections(
    const Plan* plan, Workspace* work, const Tick* tick, vec* correction, bint enqueue
) noexcept nogil:
    """correction <- the candidates' (L + Q theta0)' z, averaged; return their average leverage z' H z."""
    cdef Py_ssize_t c, j, p = plan.size.p, count = plan.size.candidates
    cdef Py_ssize_t m_padded = plan.size.m_padded, stride = m_padded + plan.size.p_padded
    cdef const double* cross = tick.state + plan.at.cross
    cdef const vec* mixture = <const vec*>(tick.state + plan.at.mixture)
    cdef double* product = work.products
    cdef const double* z = tick.solutions
    cdef vec* candidate = correction
    cdef vec* pull = <vec*>work.nodes
    cdef vec leverage = splat(0)
    cdef double strength, share = 1, data_weight = tick.data_weight
    if count > 1:
        fill(<double*>correction, 0, m_padded)
        candidate = <vec*>work.more_nodes
    for c in range(count):
        if c * plan.size.factors == count:
            cross += p * stride
        if plan.option.windowed:
            product = work.products + c * stride
        else:
            combine_rows(product, z, cross, p, stride)
        if plan.option.tuned and enqueue:
            candidate = <vec*>(tick.slot + plan.slot_at.candidates + c * m_padded)
        if plan.option.prior == VARIANCE_PRIOR:  # Q theta0 = strength A D[leaves]
            apply(&plan.spread, z, work.nodes)
            strength = tick.strengths[c]
            for j in range(m_padded // LANES):
                candidate[j] = data_weight * (<vec*>product)[j] + strength * (<vec*>tick.leaf_mse)[j] * pull[j]
        else:
            for j in range(m_padded // LANES):
                candidate[j] = data_weight * (<vec*>product)[j]
            if plan.pull != NULL:
                combine_rows(work.nodes, z, plan.pull, p, m_padded)
                decay_and_add(<double*>candidate, 1, 1, work.nodes, m_padded)
        if count > 1:
            share = tick.state[plan.at.shares + c]
            for j in range(m_padded // LANES):
                correction[j] += mixture[j] * candidate[j]
            mixture += m_padded // LANES
        for j in range(plan.size.p_padded // LANES):
            leverage += share * (<const vec*>z)[j] * (<vec*>(product + m_padded))[j]
        z += plan.size.p_padded
    return max(lane_sum(leverage), 0.0) * data_weight * data_weight


cdef inline void write_nodes(const Plan* plan, double* target, const double* nodes) noexcept nogil:
    cdef Py_ssize_t j, k = plan.size.k
    if target == NULL:
        return
    if plan.order == NULL:
        write_exact(target, nodes, k)
        write_exact(target + k, nodes + plan.size.k_padded, plan.size.m)
    else:
        for j in range(k + plan.size.m):
            target[plan.order[j]] = nodes[j if j < k else j - k + plan.size.k_padded]


cdef inline void correct_leaves(const Plan* plan, Workspace* work, Tick* tick, bint enqueue) noexcept nogil:
    cdef vec* leaves = <vec*>(tick.base + plan.size.k_padded)
    cdef vec* correction = <vec*>(tick.slot + plan.slot_at.correction if enqueue else work.correction)
    cdef Py_ssize_t j
    tick.inflation = tick.row_variance + mix_corrections(plan, work, tick, correction, enqueue)
    for j in range(plan.size.m_padded // LANES):
        if plan.option.nonnegative:
            correction[j] = larger(-leaves[j], correction[j])
        leaves[j] += correction[j]
    if enqueue:
        tick.slot[plan.slot_at.scalars + SLOT_ROW_VARIANCE] = tick.row_variance
        tick.slot[plan.slot_at.scalars + SLOT_INFLATION] = tick.inflation


cdef inline void add_up(const Plan* plan, Tick* tick) noexcept nogil:
    if tick.issued == COMPLETE:
        apply(&plan.aggregate, tick.base + plan.size.k_padded, tick.base)
    elif tick.issued == GAPS:  # so that a missing leaf reaches only its ancestors
        apply_sparse(plan.aggregate, tick.base + plan.size.k_padded, tick.base)


cdef inline void issue(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    cdef Py_ssize_t j
    predict_variance(plan, work, tick, plan.at.variance, False)
    if tick.unusual:
        predict_variance(plan, work, tick, plan.at.gap_trackers, True)
    if plan.option.full_covariance:
        aggregate_variances(plan.stored, work, tick)
    if tick.issued == GAPS:
        for j in range(plan.size.k_padded + plan.size.m_padded):
            if isnan(tick.base[j]):
                work.variances[j] = NAN
    write_nodes(plan, tick.mean, tick.base)
    write_nodes(plan, tick.variance, work.variances)
    write_nodes(plan, tick.tail, work.tails)


cdef void issue_nothing(const Plan* plan, Workspace* work, const Tick* tick) noexcept nogil:
    fill(work.nodes, NAN, plan.size.k_padded + plan.size.m_padded)
    write_nodes(plan, tick.mean, work.nodes)
    write_nodes(plan, tick.variance, work.nodes)
    write_nodes(plan, tick.tail, work.nodes)
