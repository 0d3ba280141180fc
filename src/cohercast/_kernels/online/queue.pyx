"""The start of a tick: reading forecasts, and pairing them with outcomes."""

cimport cython
from libc.math cimport INFINITY, NAN

from cohercast._kernels.linalg.operators cimport apply
from cohercast._kernels.linalg.vectors cimport add_scaled, others, read_padded
from cohercast._kernels.online.gaps cimport Gaps, count_issue, mark_absent_inputs, mark_unknown_outcomes
from cohercast._kernels.online.stage cimport (
    COMPLETE, EMPTY, ISSUE, LARGEST_VALUE, OBSERVE, PREDICT, STEP, Block, Call, Shape, InputStage, Stage, Stream, Tick,
    locate,
)
from cohercast._kernels.online.transfer cimport has_overflow, read_nodes, take_in
from cohercast._kernels.platform.lanes cimport splat, vec
from cohercast._kernels.platform.members cimport (
    EVERYONE, GROUP, PAD, WIDTH, Members, above, each, least, next_nodes, pick, real, with_node,
)

group, pad = GROUP, PAD


cdef struct State:
    Py_ssize_t recent  # each series' last `period` observations
    Py_ssize_t pending, were_pending, skipped_observation  # `were_pending` when this tick began


@cython.final
cdef class Queue(InputStage):
    cdef State at
    cdef Gaps gaps
    cdef Stage combiner
    cdef Py_ssize_t update_every, room, observed, average
    cdef bint aggregate_errors

    def __init__(self, model, part):
        super().__init__(model, part)
        self.at = self.gaps.at = model.offsets(part)
        self.gaps.rule, self.gaps.coverage = part.constants, self.operator(model.coverage)
        self.update_every, self.aggregate_errors = model.settings.update_every, model.needs_aggregate_errors
        self.room = model.scratch(2 * self.shape.nodes_padded + self.shape.p_padded)
        self.observed = model.scratch(self.shape.m // self.shape.period)
        if model.settings.models:
            self.combiner = combiner = model.stage(model.parts["combiner"])
            self.average = combiner.average

    cdef bint refuses(self, const Call* call, Py_ssize_t ticks) noexcept nogil:
        return is_bad(call, 0, 0, ticks * call.members)

    cdef void run(self, const Block* block) noexcept nogil:
        advance_by_shape(self, block)

    cdef inline void advance(self, Shape s, const Block* block, Tick* tick) noexcept nogil:
        cdef const Call* call = block.call
        cdef Members skipped = 0 if call.skipped == NULL else self.find_skipped(block, tick)
        cdef const real* observed = NULL
        cdef real issued
        tick.answered = tick.learns = tick.issued = 0
        tick.gappy = EVERYONE
        if call.mode == STEP or call.mode == OBSERVE:
            if skipped != EVERYONE:
                observed = take_in(
                    block.scratch + self.observed, block, locate(&call.observed, block, tick), call.observed.per_member,
                    call.observed.per_member, skipped,
                )
            if s.period > 1:
                advance_window(s, block.state + self.at.recent, observed)
                observed = block.state + self.at.recent
            block.state[self.at.were_pending] = block.state[self.at.pending]
            block.state[self.at.pending] -= least(tick.due[self.row.status], 1)
            if observed != NULL and above(tick.due[self.row.status], EMPTY):
                self.read_outcome(s, block, tick, observed)
        tick.scalars.pending = block.state[self.at.were_pending]
        if self.combiner is not None and skipped != EVERYONE:
            self.combine(block, tick)
        if call.mode != OBSERVE and skipped != EVERYONE:
            self.read_forecasts(s, block, tick, skipped)
        issued = pick(tick.issued, 1, 0)
        tick.now[self.row.status] = issued + pick(tick.issued & tick.gappy, 1, 0)
        if tick.issued:
            tick.now[self.row.unusual] = pick(count_issue(&self.gaps, block.state, tick, call.mode != PREDICT), 1, 0)
            if call.mode != PREDICT:
                block.state[self.at.pending] += issued

    cdef inline void read_outcome(self, Shape s, const Block* block, Tick* tick, const real* observed) noexcept nogil:
        """Decide who is answered and who learns, and fill tick.error."""
        cdef real status = tick.due[self.row.status]
        cdef real* was_complete = block.state + self.gaps.at.last_outcome_complete
        cdef real* leaves = tick.error + s.k_padded
        cdef Py_ssize_t j
        tick.answered = above(status, EMPTY)
        tick.unanswered_somewhere = read_padded(leaves, observed, tick.due + self.row.base + s.k_padded, s.m)
        tick.unanswered_somewhere |= others(tick.answered) | above(status, COMPLETE)
        if tick.unanswered_somewhere:
            self.mark_unknown(block, tick)
        was_complete[0] = pick(tick.unanswered_somewhere, was_complete[0], 1)
        if self.update_every == 1 or (tick.clock - block.delay) % self.update_every == 0:
            tick.learns = tick.answered
        if tick.learns and self.aggregate_errors:
            apply(&self.aggregate, leaves, s.m_padded, tick.error, s.k_padded)
            add_scaled(tick.error, each(-1), tick.due + self.row.inputs, s.k_padded)
            for j in range(s.k, min(s.p, s.k_padded)):  # regressors, which share that padding
                tick.error[j] = each(0)

    cdef inline void read_forecasts(self, Shape s, const Block* block, Tick* tick, Members skipped) noexcept nogil:
        """Decide who has issued, and fill the slot's base and inputs."""
        cdef const Call* call = block.call
        cdef real* room = block.scratch + self.room
        cdef real* base = tick.now + self.row.base
        cdef real* inputs = tick.now + self.row.inputs
        cdef double* source = locate(&call.base, block, tick) if self.combiner is None else <double*>(
            block.scratch + self.average
        )
        cdef const real* given = take_in(base, block, source, call.base.per_member, s.k + s.m, skipped)
        cdef Py_ssize_t j
        tick.issued, tick.gappy = EVERYONE, read_nodes(s, self.order, base, given, room)
        if not tick.gappy:
            apply(&self.aggregate, base + s.k_padded, s.m_padded, room, s.k_padded)
            for j in range(s.k_padded // WIDTH):
                (<vec*>inputs)[j] = (<vec*>base)[j] - (<vec*>room)[j]
        if s.p > s.k:
            given = take_in(
                room, block, locate(&call.regressors, block, tick), call.regressors.per_member, s.p - s.k, skipped
            )
            for j in range(s.p - s.k):
                inputs[s.k + j] = given[j]
                tick.gappy |= others(above(INFINITY, given[j]))
        if tick.gappy:
            self.mark_absent(block, tick)
        given = take_in(room, block, locate(&call.row_variance, block, tick), call.row_variance.per_member, 1, 0)
        tick.now[self.row.row_variance] = each(1) if given == NULL else pick(skipped, 1, given[0])

    cdef void combine(self, const Block* block, Tick* tick) noexcept nogil:
        cdef Block alone = block[0]
        alone.ticks, alone.count = tick, 1
        self.combiner.run(&alone)

    cdef void mark_unknown(self, const Block* block, Tick* tick) noexcept nogil:
        mark_unknown_outcomes(self.shape, &self.gaps, block.state, tick, block.scratch + self.room)

    cdef void mark_absent(self, const Block* block, Tick* tick) noexcept nogil:
        mark_absent_inputs(
            self.shape, &self.gaps, &self.aggregate, tick, tick.now + self.row.base, tick.now + self.row.inputs,
            block.scratch + self.room,
        )

    cdef inline Members find_skipped(self, const Block* block, const Tick* tick) noexcept nogil:
        """The fleet members that have a bad value at this tick, at any horizon."""
        cdef const Call* call = block.call
        cdef real* after_observing = block.state + self.at.skipped_observation
        cdef Members bad = above(after_observing[0], 0) if call.mode == ISSUE else 0
        cdef Py_ssize_t i
        if is_bad(call, tick.index, block.member, block.members):
            for i in range(block.members):
                bad |= is_bad(call, tick.index, block.member + i, 1) << i
        if call.mode == OBSERVE:
            after_observing[0] = pick(bad, 1, 0)
        if block.horizon == 0:
            for i in range(block.members):
                call.skipped[tick.index * call.members + block.member + i] = bad >> i & 1
        if bad >> (block.members - 1) & 1:  # spare lanes follow the last member
            bad |= EVERYONE >> block.members << block.members
        return bad


cdef bint is_bad(const Call* call, Py_ssize_t t, Py_ssize_t member, Py_ssize_t rows) noexcept nogil:
    """Whether any of these consecutive members' rows holds an infinite or enormous value."""
    cdef (const Stream*)[4] streams = [&call.base, &call.observed, &call.regressors, &call.stated]
    cdef Py_ssize_t i, first = t * call.members + member
    for i in range(4):
        if streams[i].data != NULL:
            if has_overflow(streams[i].data + first * streams[i].per_member, rows * streams[i].per_member):
                return True
    if call.row_variance.data != NULL:
        for i in range(first * call.row_variance.per_member, (first + rows) * call.row_variance.per_member):
            if not 0 < call.row_variance.data[i] <= LARGEST_VALUE:
                return True
    return False


cdef inline void advance_window(Shape s, real* recent, const real* observed) noexcept nogil:
    """Move each series' last `period` observations on by one."""
    cdef vec* window = <vec*>recent
    cdef Py_ssize_t j, series = 0, end = s.period - 1, last = s.m_padded // WIDTH - 1
    cdef real newest
    for j in range(last):
        window[j] = next_nodes(window[j], window[j + 1])
    window[last] = next_nodes(window[last], splat(0))
    while end < s.m:
        newest = each(NAN) if observed == NULL else observed[series]
        window[end // WIDTH] = with_node(window[end // WIDTH], end % WIDTH, newest)
        series, end = series + 1, end + s.period


ctypedef Queue ThisStage
include "each_tick.pxi"
