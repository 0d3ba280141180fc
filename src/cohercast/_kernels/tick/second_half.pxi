# The part of a tick that needs earlier ticks' results or its own solution:
# update the variances, the mixture, L and H, then issue the forecast.


cdef inline void form_residuals(
    const Plan* plan, const Tick* tick, const real* correction, real* residuals
) noexcept nogil:
    """Every node's error after a correction of the leaves; a leaf without an outcome counts as exact."""
    cdef Py_ssize_t j, k_padded = plan.size.k_padded
    cdef const vec* error = <const vec*>(tick.error + k_padded)
    cdef const vec* known = <const vec*>(tick.known + k_padded)
    cdef vec* leaves = <vec*>(residuals + k_padded)
    for j in range(plan.size.m_padded // WIDTH):
        leaves[j] = error[j] - (<const vec*>correction)[j]
    if tick.unanswered_somewhere:
        for j in range(plan.size.m_padded // WIDTH):
            leaves[j] = where_above(known[j], splat(0), leaves[j], splat(0))
    apply(&plan.aggregate, residuals + k_padded, residuals)


cdef inline void learn_outcome(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    """L <- lambda L + w x y' and H <- lambda^2 H + w^2 u x x', kept side by side as [L | H]."""
    cdef Py_ssize_t f, p = plan.size.p, m_padded = plan.size.m_padded, stride = m_padded + plan.size.p_padded
    cdef const real* correction = tick.slot + plan.slot_at.correction
    cdef const real* scalars = tick.slot + plan.slot_at.scalars
    cdef real* error = tick.error + plan.size.k_padded
    cdef real* cross = tick.state + plan.at.cross
    cdef real decay, noise = only(tick.learns, tick.weight * tick.weight * scalars[SLOT_ROW_VARIANCE], 0)
    tick.past_inflation = only(tick.answered, scalars[SLOT_INFLATION], 1)
    form_residuals(plan, tick, correction, tick.residuals)
    fetch_some(work)
    if not tick.learns:
        return
    if plan.option.tuned:
        score_candidates(plan, work, tick)
    if tick.unanswered_somewhere:
        impute_outcomes(plan.stored, tick)
    if plan.option.windowed:
        return
    for f in range(plan.size.factors):
        decay = only(tick.learns, plan.forgetting[f], 1)
        rank_one_update(cross, p, stride, m_padded, decay, tick.weight, tick.past_inputs, error)
        fetch_some(work)
        rank_one_update(
            cross + m_padded, p, stride, plan.size.p_padded, decay * decay, noise, tick.past_inputs, tick.past_inputs
        )
        cross += p * stride


cdef inline real mix_corrections(
    const Plan* plan, Workspace* work, const Tick* tick, vec* correction, bint enqueue
) noexcept nogil:
    """correction <- the candidates' (L + Q theta0)' z, averaged; return their average leverage z' H z."""
    cdef Py_ssize_t c, j, p = plan.size.p, count = plan.size.candidates
    cdef Py_ssize_t m_padded = plan.size.m_padded, stride = m_padded + plan.size.p_padded
    cdef const real* cross = tick.state + plan.at.cross
    cdef const vec* mixture = <const vec*>(tick.state + plan.at.mixture)
    cdef const vec* leaf_mse = <const vec*>tick.leaf_mse
    cdef real* product = work.products
    cdef const real* z = tick.solutions
    cdef vec* candidate = correction
    cdef vec* pull = <vec*>work.nodes
    cdef vec* leverages = <vec*>work.leverages
    cdef real strength, share = each(1), data_weight = tick.data_weight
    fill(work.leverages, 0, plan.size.p_padded)
    if count > 1:
        fill(<real*>correction, 0, m_padded)
        candidate = <vec*>work.more_nodes
    for c in range(count):
        if c * plan.size.factors == count:
            cross += p * stride
        if plan.option.windowed:
            product = work.products + c * stride
        else:
            combine_rows(product, z, cross, False, p, stride, 2)
        fetch_some(work)
        if plan.option.tuned and enqueue:
            candidate = <vec*>(tick.slot + plan.slot_at.candidates + c * m_padded)
        if plan.option.prior == VARIANCE_PRIOR:  # Q theta0 = strength A D[leaves]
            apply(&plan.spread, z, work.nodes)
            strength = tick.strengths[c]
            for j in range(m_padded // WIDTH):
                candidate[j] = fused(strength * leaf_mse[j], pull[j], data_weight * (<vec*>product)[j])
        else:
            for j in range(m_padded // WIDTH):
                candidate[j] = data_weight * (<vec*>product)[j]
            if plan.pull != NULL:
                combine_shared_rows(work.nodes, z, plan.pull, p, m_padded)
                add_scaled(<real*>candidate, each(1), work.nodes, m_padded)
        if count > 1:
            share = tick.state[plan.at.shares + c]
            for j in range(m_padded // WIDTH):
                correction[j] = fused(mixture[j], candidate[j], correction[j])
            mixture += m_padded // WIDTH
        for j in range(plan.size.p_padded // WIDTH):
            leverages[j] = fused(share * (<const vec*>z)[j], (<vec*>(product + m_padded))[j], leverages[j])
        z += plan.size.p_padded
    return most(sum_of(work.leverages, plan.size.p_padded), 0) * data_weight * data_weight


cdef inline void correct_leaves(const Plan* plan, Workspace* work, Tick* tick, bint enqueue) noexcept nogil:
    cdef vec* leaves = <vec*>(tick.base + plan.size.k_padded)
    cdef vec* correction = <vec*>(tick.slot + plan.slot_at.correction if enqueue else work.correction)
    cdef Py_ssize_t j
    tick.inflation = tick.row_variance + mix_corrections(plan, work, tick, correction, enqueue)
    for j in range(plan.size.m_padded // WIDTH):
        if plan.option.nonnegative:
            correction[j] = larger(-leaves[j], correction[j])
        leaves[j] += correction[j]
    if enqueue:
        tick.slot[plan.slot_at.scalars + SLOT_ROW_VARIANCE] = tick.row_variance
        tick.slot[plan.slot_at.scalars + SLOT_INFLATION] = tick.inflation


cdef inline void add_up(const Plan* plan, Workspace* work, Tick* tick) noexcept nogil:
    cdef Py_ssize_t j
    if tick.issued & others(tick.gappy):
        apply(&plan.aggregate, tick.base + plan.size.k_padded, tick.base)
    if tick.issued & tick.gappy:  # so that a missing leaf reaches only its ancestors
        apply_sparse(plan.aggregate, tick.base + plan.size.k_padded, work.nodes)
        for j in range(plan.size.k_padded // WIDTH):
            (<vec*>tick.base)[j] = only(tick.gappy, (<vec*>work.nodes)[j], (<vec*>tick.base)[j])


cdef inline void issue(const Plan* plan, Workspace* work, const Call* call, const Tick* tick) noexcept nogil:
    cdef Py_ssize_t j, nodes = plan.size.k_padded + plan.size.m_padded
    cdef vec* variances = <vec*>work.variances
    if tick.issued:
        predict_variance(plan, work, tick, plan.at.variance, 0)
        if tick.unusual:
            predict_variance(plan, work, tick, plan.at.gap_trackers, tick.unusual)
        if plan.option.full_covariance:
            aggregate_variances(plan.stored, work, tick)
    if tick.gappy:
        blank(tick.base, others(tick.issued), nodes)
        blank(work.tails, others(tick.issued), nodes)
        for j in range(nodes // WIDTH):
            variances[j] = unless_gap((<vec*>tick.base)[j], variances[j], splat(NAN))
    write_nodes(plan, work, call, tick, tick.mean, tick.base)
    write_nodes(plan, work, call, tick, tick.variance, work.variances)
    write_nodes(plan, work, call, tick, tick.tail, work.tails)
