# Lays out one thread's scratch.


cdef inline real* take_reals(Arena* arena, Py_ssize_t count) noexcept nogil:
    return <real*>take(arena, count * GROUP)


cdef Workspace* carve(const Plan* plan, Arena* arena) noexcept nogil:
    cdef const Sizes* size = &plan.size
    cdef Py_ssize_t i, nodes = size.k_padded + size.m_padded, systems = size.ticks_per_solve * size.candidates
    cdef Workspace measured
    cdef Workspace* carved = <Workspace*>take(arena, sizeof(Workspace) // sizeof(double) + 1)
    cdef Workspace* work = &measured if carved == NULL else carved
    cdef Tick* tick
    work.solutions = take_reals(arena, (systems + PAD) * size.p_padded)
    work.systems = take_reals(arena, systems * (size.packed + size.p_padded))
    for i in range(size.ticks_per_solve):
        tick = &work.ticks[i]
        if carved != NULL:
            tick.solutions = work.solutions + i * size.candidates * size.p_padded
            tick.systems = work.systems + i * size.candidates * (size.packed + size.p_padded)
        tick.error, tick.residuals = take_reals(arena, nodes), take_reals(arena, nodes)
        tick.base, tick.known = take_reals(arena, nodes), take_reals(arena, nodes)
        tick.past_inputs, tick.inputs = take_reals(arena, size.p_padded), take_reals(arena, size.p_padded)
        tick.absent, tick.leaf_mse = take_reals(arena, size.p_padded), take_reals(arena, size.m_padded)
        tick.strengths = take_reals(arena, size.candidates)
        tick.prior = take_reals(arena, 0 if plan.option.prior == GIVEN_PRIOR else size.packed)
    work.nodes, work.more_nodes = take_reals(arena, nodes), take_reals(arena, nodes)
    work.variances, work.tails = take_reals(arena, nodes), take_reals(arena, nodes)
    work.correction, work.leverages = take_reals(arena, size.m_padded), take_reals(arena, size.p_padded)
    work.observed, work.regressors = take_reals(arena, size.m // size.period), take_reals(arena, size.p - size.k)
    work.scores = take_reals(arena, (size.candidates + PAD) * (size.levels + 1))
    work.mixture = take_reals(arena, size.candidates * WIDTH)
    work.overlaps = take_reals(arena, plan.overlap.outputs_padded)
    work.products = take_reals(arena, size.candidates * (size.m_padded + size.p_padded))
    work.dense_factor = take(arena, size.p_padded * size.p_padded if plan.option.lapack else 0)
    work.factor = take_reals(arena, 0 if plan.option.windowed else PAD * (size.packed + 5 * size.p_padded + 2))
    return carved
