"""Predicts the reconciled forecast's residual from six summaries of its past, and adds that as far as it has paid.

The summaries are coherent, and all nodes share their coefficients. Squares are summed with weights under which each
level counts alike and a usual residual has size 1.
"""

cimport cython
from libc.math cimport NAN, sqrt

from cohercast._kernels.linalg.operators cimport Operator, apply
from cohercast._kernels.linalg.vectors cimport copy, unless_gap
from cohercast._kernels.online.averages cimport count_row
from cohercast._kernels.online.learners.levels cimport weigh_levels
from cohercast._kernels.online.residuals cimport find_residuals
from cohercast._kernels.online.stage cimport PREDICT, Block, Row, Shape, Stage, Tick
from cohercast._kernels.platform.lanes cimport LANES, lane_sum, larger, root, smaller, splat, vec, where_above
from cohercast._kernels.platform.members cimport fused


cdef enum:  # the summaries, as schema.SUMMARIES describes them
    LATEST, RECENT, BEFORE_LATEST, SAME_PHASE, USUAL_AT_PHASE, PERSISTENCE, COUNT
    RUNNING = 3  # the first ones do not depend on the forecast


cdef struct Rules:
    double forgetting, scale_forgetting
    double recent_gain, phase_gain
    double strength  # of the ridge, in rows for each forecast that is pending
    double largest_size  # of a row, beyond which it is weighted down, and is shrunk before it enters the summaries
    double largest_change  # of a leaf from its latest outcome, in usual residuals
    double doubt, few_rows  # standard errors that are taken off the earnings; twice as many after this many rows
    double stake  # the share of the earnings that the pending forecasts may put at risk


cdef struct State:
    Py_ssize_t mse, rows, node_weights
    Py_ssize_t running, phases, outcome, answered_at, usual_age
    Py_ssize_t gram, cross, gram_rows, coefficients
    Py_ssize_t paid, spent, noise, overlap, latest_share
    Py_ssize_t reconciled, summaries, proposal, age  # in a slot


@cython.final
cdef class Feedback(Stage):
    cdef Rules rule
    cdef State at
    cdef Row before  # a slot, with the correction as it was before feedback
    cdef Operator to_levels, from_levels
    cdef Py_ssize_t season, update_every, proposed, residuals, levels

    def __init__(self, model, part):
        super().__init__(model, part)
        self.rule, self.at = part.constants, model.offsets(part)
        self.before = model.row | {"correction": self.at.reconciled}
        self.to_levels, self.from_levels = self.operator(model.to_levels), self.operator(model.from_levels)
        self.season, self.update_every = model.settings.season or 1, model.settings.update_every
        self.proposed = self.row.correction if model.candidates.count > 1 else self.row.candidates
        self.residuals = model.scratch(self.shape.nodes_padded)
        self.levels = model.scratch(self.to_levels.outputs_padded)

    cdef void run(self, const Block* block) noexcept nogil:
        advance_by_shape(self, block)

    cdef inline void advance(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        if tick.answered:
            self.take_outcome(s, block, tick)
        if tick.issued:
            self.propose(s, block, tick)

    cdef inline vec* phase(self, Shape s, const Block* block, long long clock) noexcept nogil:
        """The latest residual of the forecasts issued at this phase of the season, and then their running mean."""
        return <vec*>(block.state + self.at.phases + 2 * s.nodes_padded * ((clock + self.season) % self.season))

    cdef inline void take_outcome(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef const vec* residuals = <const vec*>(block.scratch + self.residuals)
        cdef const vec* base = <const vec*>(tick.due + self.row.base + s.k_padded)
        cdef vec* running = <vec*>(block.state + self.at.running)
        cdef vec* phase = self.phase(s, block, tick.clock - block.delay)
        cdef Py_ssize_t j, nodes = s.nodes_padded // LANES
        cdef vec value
        find_residuals(s, &self.before, &self.aggregate, tick, <double*>residuals)
        cdef double shrink = sqrt(self.rule.largest_size / max(self.size(s, block, residuals), self.rule.largest_size))
        if tick.learns:
            self.follow_scale(s, block, tick, shrink)
            self.learn(s, block, tick)
            self.solve(block.state)
        for j in range(nodes):
            value = shrink * residuals[j]
            running[LATEST * nodes + j], running[BEFORE_LATEST * nodes + j] = value, phase[j]
            running[RECENT * nodes + j] += self.rule.recent_gain * (value - running[RECENT * nodes + j])
            phase[j] = value
            phase[nodes + j] += self.rule.phase_gain * (value - phase[nodes + j])
        for j in range(s.m_padded // LANES):
            value = base[j] + (<const vec*>(tick.error + s.k_padded))[j]
            if tick.unanswered_somewhere:
                value = where_above((<const vec*>(tick.known + s.k_padded))[j], splat(0), value, splat(NAN))
            (<vec*>(block.state + self.at.outcome))[j] = value
        block.state[self.at.answered_at] = tick.clock

    cdef inline double size(self, Shape s, const Block* block, const vec* values) noexcept nogil:
        cdef vec total = splat(0)
        cdef Py_ssize_t j
        for j in range(s.nodes_padded // LANES):
            total = fused((<const vec*>(block.state + self.at.node_weights))[j] * values[j], values[j], total)
        return lane_sum(total)

    cdef inline void follow_scale(self, Shape s, const Block* block, const Tick* tick, double shrink) noexcept nogil:
        cdef vec* mse = <vec*>(block.state + self.at.mse)
        cdef vec weight = splat(1), decay = splat(self.rule.scale_forgetting * tick.scalars.decay), value, gain
        cdef Py_ssize_t j
        for j in range(s.nodes_padded // LANES):
            if tick.unanswered_somewhere:
                weight = where_above((<const vec*>tick.known)[j], splat(0), splat(1), splat(0))
            gain = count_row(<vec*>(block.state + self.at.rows) + j, weight, decay)
            value = shrink * (<const vec*>(block.scratch + self.residuals))[j]
            mse[j] = fused(gain, fused(value, value, -mse[j]), mse[j])
        weigh_levels(
            s, &self.to_levels, &self.from_levels, <double*>mse, block.state + self.at.node_weights,
            block.scratch + self.levels,
        )

    cdef inline void learn(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        """Add the row to the regression, and to the account of what the proposals have earned."""
        cdef double* state = block.state
        cdef const vec* summaries = <const vec*>(tick.due + self.at.summaries)
        cdef Py_ssize_t c, d, j, nodes = s.nodes_padded // LANES
        cdef vec[COUNT][COUNT] gram
        cdef vec[COUNT] cross
        cdef double[COUNT] squares
        cdef vec zero = splat(0), size = zero, paid = zero, spent = zero, weight, weighted, residual, proposal
        for c in range(COUNT):
            cross[c] = zero
            for d in range(c + 1):
                gram[c][d] = zero
        for j in range(nodes):
            weight = (<const vec*>(state + self.at.node_weights))[j]
            if tick.unanswered_somewhere:
                weight = where_above((<const vec*>tick.known)[j], zero, weight, zero)
            residual = (<const vec*>(block.scratch + self.residuals))[j]
            proposal = (<const vec*>(tick.due + self.at.proposal))[j]
            size = fused(weight * residual, residual, size)
            paid, spent = fused(weight * proposal, residual, paid), fused(weight * proposal, proposal, spent)
            for c in range(COUNT):
                weighted = weight * summaries[c * nodes + j]
                cross[c] = fused(weighted, residual, cross[c])
                for d in range(c + 1):
                    gram[c][d] = fused(weighted, summaries[d * nodes + j], gram[c][d])

        cdef double largest = max(lane_sum(size), self.rule.largest_size)
        for c in range(COUNT):
            squares[c] = lane_sum(gram[c][c])
            largest = max(largest, squares[c])
        cdef double share = self.rule.largest_size / largest, decay = self.rule.forgetting * tick.scalars.decay
        cdef double* total = state + self.at.gram
        for c in range(COUNT):
            state[self.at.cross + c] = decay * state[self.at.cross + c] + share * lane_sum(cross[c])
            total[c * COUNT + c] = decay * total[c * COUNT + c] + share * squares[c]
            for d in range(c):
                total[c * COUNT + d] = decay * total[c * COUNT + d] + share * lane_sum(gram[c][d])
        cdef double earned = share * lane_sum(paid), cost = share * lane_sum(spent), gain = earned - cost / 2
        state[self.at.gram_rows] = decay * state[self.at.gram_rows] + 1
        state[self.at.paid] = decay * state[self.at.paid] + earned
        state[self.at.spent] = decay * state[self.at.spent] + cost
        state[self.at.noise] = decay * decay * state[self.at.noise] + gain * gain
        state[self.at.usual_age] += self.rule.phase_gain * (tick.due[self.at.age] - state[self.at.usual_age])
        # Forecasts that are pending together repeat each other's errors.
        state[self.at.overlap] = max(
            tick.scalars.pending / self.update_every, self.rule.scale_forgetting * state[self.at.overlap], 1
        )

    cdef inline void solve(self, double* state) noexcept nogil:
        """One Gauss-Seidel sweep keeps up with a system that changes by one row."""
        cdef const double* gram = state + self.at.gram
        cdef double* coefficients = state + self.at.coefficients
        cdef double left, ridge = 1 + self.rule.strength * state[self.at.overlap] / state[self.at.gram_rows]
        cdef Py_ssize_t c, d
        for c in range(COUNT):
            left = state[self.at.cross + c]
            for d in range(c + 1, COUNT):
                left -= gram[d * COUNT + c] * coefficients[d]
            for d in range(c):
                left -= gram[c * COUNT + d] * coefficients[d]
            coefficients[c] = left * (1 / (ridge * gram[c * COUNT + c] + 1e-9))

    cdef inline void propose(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef double* state = block.state
        cdef Py_ssize_t c, j, nodes = s.nodes_padded // LANES, first = s.k_padded // LANES
        cdef const vec* running = <const vec*>(state + self.at.running)
        cdef const vec* phase = self.phase(s, block, tick.clock)
        cdef const vec* base = <const vec*>(tick.now + self.row.base + s.k_padded)
        cdef vec* reconciled = <vec*>(tick.now + self.at.reconciled)
        cdef vec* summaries = <vec*>(tick.now + self.at.summaries)
        cdef vec* proposal = <vec*>(tick.now + self.at.proposal)
        cdef vec* changes = summaries + PERSISTENCE * nodes
        cdef vec value, limit, total
        copy(<double*>reconciled, tick.now + self.proposed, s.m_padded)
        for j in range(s.m_padded // LANES):  # the limit also leaves alone a leaf that is always forecast exactly
            value = (<const vec*>(state + self.at.outcome))[j] - (base[j] + reconciled[j])
            limit = self.rule.largest_change * root((<const vec*>(state + self.at.mse))[first + j])
            changes[first + j] = larger(smaller(unless_gap(value * value, value, splat(0)), limit), -limit)
        apply(&self.aggregate, <double*>(changes + first), s.m_padded, <double*>changes, s.k_padded)

        # After an unusually long wait for outcomes, the summaries are stale.
        cdef double age = tick.clock - state[self.at.answered_at]
        cdef double freshness = min((1 + state[self.at.usual_age]) / (1 + age), 1) ** 2
        tick.now[self.at.age] = min(age, 2 * state[self.at.usual_age] + 1)
        for j in range(nodes):
            total = splat(0)
            for c in range(COUNT):
                if c < RUNNING:
                    value = running[c * nodes + j]
                else:
                    value = changes[j] if c == PERSISTENCE else phase[(c - RUNNING) * nodes + j]
                summaries[c * nodes + j] = value = freshness * value
                total = fused(state[self.at.coefficients + c], value, total)
            proposal[j] = total

        cdef double share = self.earned_share(state, self.size(s, block, proposal))
        for j in range(s.m_padded // LANES):
            (<vec*>(tick.now + self.row.correction))[j] = fused(share, proposal[first + j], reconciled[j])
        if block.call.mode != PREDICT:
            state[self.at.latest_share] = share * freshness

    cdef inline double earned_share(self, const double* state, double size) noexcept nogil:
        """A proposal far larger than those that earned the trust could lose it all at once, as when a trend turns."""
        cdef double overlap = state[self.at.overlap]
        cdef double doubt = self.rule.doubt * (1 + self.rule.few_rows / max(state[self.at.gram_rows], 1))
        cdef double earnings = state[self.at.paid] - doubt * sqrt(state[self.at.noise] * overlap)
        return min(earnings / max(state[self.at.spent], overlap * size / self.rule.stake), 1) if earnings > 0 else 0


ctypedef Feedback ThisStage
include "../each_tick.pxi"
