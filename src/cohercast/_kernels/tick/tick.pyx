"""The reconciliation tick, compiled twice for each instruction set: see members.pxd.

A tick has two halves with a linear solve between them, which takes one system a lane. A fleet's lanes are
its members. A lone model fills them with its candidates and with the ticks of a replay, whose first halves
depend on the input alone and so can run ahead. Lanes never mix, so the grouping changes no result.
"""

from libc.math cimport INFINITY, M_2_PI, NAN
from scipy.linalg.cython_blas cimport dtrsv
from scipy.linalg.cython_lapack cimport dpotrf

from cohercast._kernels.arena cimport Arena, take
from cohercast._kernels.lanes cimport *
from cohercast._kernels.members cimport *
from cohercast._kernels.tick_types cimport *

include "workspace.pxi"
include "vectors.pxi"
include "transfer.pxi"
include "fetch.pxi"
include "solve.pxi"
include "gaps.pxi"
include "priors.pxi"
include "uncertainty.pxi"
include "tuning.pxi"
include "first_half.pxi"
include "second_half.pxi"
include "stages.pxi"


cdef inline Py_ssize_t remainder(long long value, Py_ssize_t divisor) noexcept nogil:
    if divisor == 1:
        return 0
    value %= divisor
    return value + divisor if value < 0 else value


cdef inline void advance_any(const Plan* plan, Workspace* work, const Call* call) noexcept nogil:
    """Take a range of groups through a range of ticks."""
    cdef Py_ssize_t group, t, slot, phase, waiting = 0, delay = plan.option.delay, every = plan.option.update_every
    # Issuing alone belongs to the tick that was last observed.
    cdef long long now = call.clock + call.first_tick - (call.mode == ISSUE or call.mode == PREDICT)
    cdef Py_ssize_t first_slot = remainder(now, delay), first_phase = remainder(now - delay, every)
    cdef bint streaming = (call.last_tick - call.first_tick) * call.base.per_tick > LARGEST_CACHED
    cdef unsigned float_mode = flush_subnormals()
    cdef Tick* tick
    for group in range(call.first_group, call.last_group):
        slot, phase = first_slot, first_phase
        for t in range(call.first_tick, call.last_tick):
            tick = &work.ticks[waiting]
            tick.member, tick.on_schedule = group * GROUP, phase == 0
            tick.members = 1 if GROUP == 1 else min(<Py_ssize_t>GROUP, call.members - tick.member)
            tick.state = <real*>call.states + group * plan.size.state
            tick.slot = <real*>call.queues + (group * delay + slot) * plan.size.slot
            slot = 0 if slot + 1 == delay else slot + 1
            phase = 0 if phase + 1 == every else phase + 1
            if GROUP > 1:
                want_next(plan, work, call, group, t, slot, first_slot)
            elif streaming:
                fetch_later_rows(call, group, t + PAD)
            admit(plan, work, call, tick, t)
            waiting += 1
            # Imputed inputs come from the solution, and a later tick will read them.
            if GROUP > 1 or waiting == plan.size.ticks_per_solve or tick.issued & tick.gappy:
                run_stages(plan, work, call, waiting)
                waiting = 0
    if waiting:
        run_stages(plan, work, call, waiting)
    restore_subnormals(float_mode)


cdef inline void advance_small(
    const Plan* general, Workspace* work, const Call* call, Py_ssize_t m_padded
) noexcept nogil:
    """The same tick with its vector widths as constants, so that the compiler removes the loops over them.

    It can only while the copy's address goes to inlined functions alone. The others take `plan.stored`.
    """
    cdef Plan plan = general[0]
    plan.size.k_padded = plan.size.p_padded = PAD
    plan.size.m_padded = m_padded
    plan.aggregate.inputs = plan.overlap.inputs = plan.spread.outputs_padded = m_padded
    plan.aggregate.outputs_padded = plan.spread.inputs = PAD
    plan.option.windowed = plan.option.lapack = plan.option.mint = plan.option.full_covariance = False
    plan.order = NULL
    advance_any(&plan, work, call)


cdef void advance(const Plan* plan, Workspace* work, const Call* call) noexcept nogil:
    cdef bint special = plan.option.windowed or plan.option.mint or plan.option.full_covariance or plan.order != NULL
    if GROUP > 1 or special or plan.size.p_padded > PAD or plan.size.m_padded > 3 * PAD:
        advance_any(plan, work, call)
    elif plan.size.m_padded == PAD:
        advance_small(plan, work, call, PAD)
    elif plan.size.m_padded == 2 * PAD:
        advance_small(plan, work, call, 2 * PAD)
    else:
        advance_small(plan, work, call, 3 * PAD)


cdef TickKernel kernel = TickKernel(GROUP, carve, advance, has_overflow)
address, group, pad = <size_t>&kernel, GROUP, PAD
