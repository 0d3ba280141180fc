"""The default calibrator: quantile p of a node is mean + scale knot[level, p].

A node's own scale is its mean absolute residual, times learned powers of three ratios to their usual values: its
recent residuals, its forecast's size, and its residuals at this phase of the season. The scales that a base model
states for either side are blended in by a learned share. knots.pxd learns the knots.
"""

cimport cython
from libc.math cimport NAN, sqrt

from cohercast._kernels.linalg.operators cimport Operator, apply
from cohercast._kernels.linalg.vectors cimport fill, magnitude, read_padded, unless_gap
from cohercast._kernels.online.calibrators.knots cimport KNOT_ROW, Knots, learn_knots, write_knots
from cohercast._kernels.online.residuals cimport find_residuals
from cohercast._kernels.online.stage cimport OBSERVE, Block, Call, Shape, Stage, Tick, locate
from cohercast._kernels.online.transfer cimport read_nodes, write_nodes
from cohercast._kernels.platform.lanes cimport (
    LANES, any_above, lane_sum, larger, rough_exp2, rough_log2, smaller, splat, vec, where_above,
)
from cohercast._kernels.platform.members cimport fused


cdef enum:
    RECENT, SIZE, PHASE, STATED, TERMS  # the three powers, and the base model's share


cdef struct Rules:
    double forgetting, recent_gain, phase_gain  # of a node's usual, recent and seasonal residuals
    double largest_residual  # over the usual or the recent one
    double drift_gain, largest_drift, catch_up  # a scale that keeps missing on one side forgets at this faster rate
    double ratio_floor, largest_ratio, largest_phase
    double few_rows, pooled_rows  # widen a scale that rests on few rows, and lean it on its level's
    double term_gain, term_forgetting, term_information, largest_miss, largest_power, largest_share
    double largest_moment_weight  # a scale's square over the usual one's
    double outlier_weight  # a row that the weights count for less than this counts for less here too


cdef struct State:
    Py_ssize_t usual, recent, variance, size, rows, drift, phases, phase_rows, gap_ratio, gap_rows, sign, series_sign
    Py_ssize_t terms, information
    Py_ssize_t issued_size, issued_recent, issued_scale, issued_stated  # in a slot


cdef struct Scratch:
    Py_ssize_t residuals, weights, usual, below, above, reordered, levels


@cython.final
cdef class Conformal(Stage):
    cdef Rules rule
    cdef State at
    cdef Scratch scratch
    cdef Knots knots
    cdef Operator coverage
    cdef const vec* level_shares  # nodes: 1 over the number in its level
    cdef const double* subtracts  # aggregates: positive if one has a negative weight
    cdef Py_ssize_t season
    cdef bint takes_stated

    def __init__(self, model, part):
        super().__init__(model, part)
        self.rule, self.at = part.constants, {"issued_stated": 0} | model.offsets(part)
        self.season, self.takes_stated = model.settings.season or 1, model.takes_stated
        self.coverage, tables = self.operator(model.coverage), part.tables()
        self.knots.rule, self.knots.at = part.constants, model.offsets(part)
        self.knots.levels, self.level_shares = self.operator(model.to_levels), <vec*>self.keep(tables["level_shares"])
        self.knots.probabilities = <double*>self.keep(tables["probabilities"])
        self.knots.step_sizes = <double*>self.keep(tables["steps"])
        self.subtracts = <double*>self.keep(tables["subtracts"])
        sizes = dict.fromkeys(("residuals", "weights", "usual", "below", "above", "reordered"), self.shape.nodes_padded)
        self.scratch = model.named_scratch(levels=(KNOT_ROW + 5) * self.knots.levels.outputs_padded, **sizes)

    cdef void run(self, const Block* block) noexcept nogil:
        advance_by_shape(self, block)

    cdef inline void advance(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef const Call* call = block.call
        if call.observed.data != NULL:
            if call.skipped == NULL or not call.skipped[tick.index * call.members + block.member]:
                self.watch_signs(s, block, locate(&call.observed, block, tick))
        if tick.answered:
            self.learn_scales(s, block, tick)
            learn_knots(
                &self.knots, block.state, block.scratch + self.scratch.residuals, block.scratch + self.scratch.weights,
                max(tick.scalars.pending, 1), self.trust(tick), block.scratch + self.scratch.levels,
            )
        if block.call.mode != OBSERVE:
            self.issue(s, block, tick)

    cdef inline void watch_signs(self, Shape s, const Block* block, const double* observed) noexcept nogil:
        """A series' sign is 0 until it is observed, -1 once it has been negative, and 1 otherwise."""
        cdef vec* sign = <vec*>(block.state + self.at.series_sign)
        cdef vec* values = <vec*>(block.scratch + self.scratch.usual)
        cdef vec zero = splat(0), changes = zero, new
        cdef Py_ssize_t j, series = block.call.observed.per_member
        read_padded(<double*>values, observed, NULL, series)
        for j in range((series + LANES - 1) // LANES):
            new = where_above(zero, smaller(values[j], sign[j]), splat(-1), unless_gap(values[j], splat(1), sign[j]))
            changes, sign[j] = larger(changes, magnitude(new - sign[j])), new
        if any_above(changes, zero):
            self.pass_signs_on(self.shape, block)

    cdef void pass_signs_on(self, Shape s, const Block* block) noexcept nogil:
        """A node's sign is 1 only if nothing below it may be negative."""
        cdef double* sign = block.state + self.at.sign
        cdef double* doubtful = block.scratch + self.scratch.usual
        cdef Py_ssize_t j
        fill(doubtful, 0, s.nodes_padded)
        for j in range(s.m):
            sign[s.k_padded + j] = block.state[self.at.series_sign + j // s.period]
            doubtful[s.k_padded + j] = sign[s.k_padded + j] <= 0
        apply(&self.coverage, doubtful + s.k_padded, s.m_padded, doubtful, s.k_padded)
        for j in range(s.k):
            sign[j] = -1 if doubtful[j] + self.subtracts[j] > 0 else 1

    cdef inline vec log_ratio(self, vec value, vec usual) noexcept nogil:
        cdef double floor = self.rule.ratio_floor
        cdef vec ratio = smaller((value / usual + floor) * (1 / (1 + floor)), splat(self.rule.largest_ratio))
        return where_above(usual, splat(0), rough_log2(ratio), splat(0))

    cdef inline vec* phase_of(self, Shape s, const Block* block, long long clock) noexcept nogil:
        return <vec*>(block.state + self.at.phases + self.place_in_season(clock) * s.nodes_padded)

    cdef inline Py_ssize_t place_in_season(self, long long clock) noexcept nogil:
        clock %= self.season
        return clock + self.season if clock < 0 else clock

    cdef inline vec blend(self, vec own, vec stated, double share) noexcept nogil:
        return unless_gap(stated, unless_gap(own, fused(share, stated - own, own), stated), own)

    cdef inline void learn_scales(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        """Update each node's averages and the terms, and leave residual over scale in scratch.residuals, or NaN."""
        cdef const Rules* rule = &self.rule
        cdef double* state = block.state
        cdef vec* residuals = <vec*>(block.scratch + self.scratch.residuals)
        cdef const vec* sizes = <const vec*>(tick.due + self.at.issued_size)
        cdef const vec* stated = <const vec*>(tick.due + self.at.issued_stated)
        cdef long long issued = tick.clock - block.delay
        cdef vec* phase = self.phase_of(s, block, issued) if self.season > 1 else NULL
        cdef bint unusual = tick.due[self.row.unusual] > 0
        cdef double deflation = 1 / sqrt(tick.due[self.row.row_variance]), share = state[self.at.terms + STATED]
        cdef double phase_gain = 0, gap_gain = 0, drift_gain = rule.drift_gain / sqrt(max(tick.scalars.pending, 1))
        cdef double trust = self.trust(tick)
        cdef vec* drift = <vec*>(state + self.at.drift)
        cdef vec* gap_ratio = <vec*>(state + self.at.gap_ratio)
        cdef vec* moment_weights = <vec*>(block.scratch + self.scratch.weights)
        cdef vec[TERMS] slope, information, term
        cdef vec zero = splat(0), one = splat(1), size, own, scale, side, z, miss, weight, own_share, relative, counted
        cdef Py_ssize_t j, t, width = s.nodes_padded // LANES
        find_residuals(s, &self.row, &self.aggregate, tick, <double*>residuals)
        if phase != NULL:
            phase_gain = self.next_gain(state + self.at.phase_rows + self.place_in_season(issued))
        if unusual:
            gap_gain = self.next_gain(state + self.at.gap_rows)
        for t in range(TERMS):
            slope[t] = information[t] = term[t] = zero
        for j in range(width):
            size, own = magnitude(residuals[j]), (<const vec*>(tick.due + self.at.issued_scale))[j]
            size = where_above(1e-14 * sizes[j], size, zero, size)  # a forecast that is exact but for rounding
            scale = own
            term[RECENT] = (<const vec*>(tick.due + self.at.issued_recent))[j]
            term[SIZE] = self.log_ratio(sizes[j], (<vec*>(state + self.at.size))[j])
            term[PHASE] = self.log_ratio(phase[j], one) if phase != NULL else zero
            if self.takes_stated:
                side = where_above(residuals[j], zero, stated[width + j], stated[j])
                scale = self.blend(own, side, share)
                own_share = unless_gap(side, (1 - share) * own / scale, one)
                for t in range(STATED):
                    term[t] *= own_share
                term[STATED] = unless_gap(side, larger(smaller((side - own) / scale, splat(3)), splat(-3)), zero)
            z = where_above(size, zero, where_above(scale, zero, residuals[j] / scale, splat(NAN)), splat(NAN))
            # The second moment is weighted by the squared scale, so that noise in that does not add to the variance.
            residuals[j], relative = z, scale / (<vec*>(state + self.at.usual))[j]
            moment_weights[j] = unless_gap(z, smaller(relative * relative, splat(rule.largest_moment_weight)), zero)
            # The slope of a Laplace likelihood in each term, with every level counting alike.
            weight = unless_gap(z + own, self.level_shares[j], zero)
            miss = where_above(weight, zero, smaller(magnitude(z), splat(rule.largest_miss)) - one, zero)
            for t in range(TERMS):
                counted = where_above(weight, zero, term[t], zero)
                slope[t] = fused(weight * counted, miss, slope[t])
                information[t] = fused(weight * counted, counted, information[t])
            drift[j] = where_above(weight, zero, fused(drift_gain, miss - drift[j], drift[j]), drift[j])
            size *= deflation
            if unusual:
                size /= gap_ratio[j]
                gap_ratio[j] = larger(gap_ratio[j] * fused(gap_gain, miss, one), one)
            self.learn_nodes(
                state, j, size, sizes[j], (<const vec*>tick.known)[j] if tick.unanswered_somewhere else one,
                phase, phase_gain, trust,
            )
        self.learn_terms(state, slope, information, trust / max(tick.scalars.pending, 1))

    cdef inline double trust(self, const Tick* tick) noexcept nogil:
        return min(tick.scalars.weight / self.rule.outlier_weight, 1) if tick.learns else 1

    cdef inline double next_gain(self, double* rows) noexcept nogil:
        rows[0] += 1
        return max(1 / (rows[0] + 3), self.rule.phase_gain)

    cdef inline void learn_nodes(
        self, double* state, Py_ssize_t j, vec residual, vec size, vec known, vec* phase, double phase_gain,
        double trust,
    ) noexcept nogil:
        """An exact zero is a closed shop or a dark night: it counts only while there has been nothing else."""
        cdef const Rules* rule = &self.rule
        cdef vec* usual = <vec*>(state + self.at.usual) + j
        cdef vec* recent = <vec*>(state + self.at.recent) + j
        cdef vec* variance = <vec*>(state + self.at.variance) + j
        cdef vec* sizes = <vec*>(state + self.at.size) + j
        cdef vec* rows = <vec*>(state + self.at.rows) + j
        cdef vec zero = splat(0), one = splat(1), past = where_above(usual[0], zero, rows[0], zero)
        cdef vec limit = rule.largest_residual * larger(usual[0], recent[0]), gain, ratio, decay
        residual = where_above(past, zero, smaller(residual, limit), residual)
        cdef vec drift = magnitude((<vec*>(state + self.at.drift))[j]), largest_drift = splat(rule.largest_drift)
        if phase != NULL:  # which cannot be told while the usual residual is far off
            ratio = smaller(residual / usual[0], rule.largest_phase * larger(phase[j], one))
            ratio = fused(phase_gain * trust, ratio - phase[j], phase[j])
            phase[j] = where_above(smaller(smaller(residual, past), largest_drift - drift), zero, ratio, phase[j])
        decay = where_above(drift, largest_drift, splat(rule.catch_up), splat(rule.forgetting))
        past = fused(decay, past, splat(trust))
        gain = where_above(residual, zero, splat(trust) / past, zero)
        rows[0] = where_above(residual, zero, past, rows[0] + where_above(usual[0], zero, zero, smaller(known, one)))
        usual[0] = fused(gain, residual - usual[0], usual[0])
        variance[0] = fused(gain, fused(residual, residual, -variance[0]), variance[0])
        recent[0] = fused(
            where_above(residual, zero, larger(gain, splat(rule.recent_gain)), zero), residual - recent[0], recent[0]
        )
        gain = where_above(sizes[0], zero, gain, one)
        sizes[0] = where_above(residual, zero, fused(gain, size - sizes[0], sizes[0]), sizes[0])

    cdef inline void learn_terms(self, double* state, vec* slope, vec* information, double weight) noexcept nogil:
        cdef const Rules* rule = &self.rule
        cdef double* terms = state + self.at.terms
        cdef double* known = state + self.at.information
        cdef Py_ssize_t t
        for t in range(TERMS):
            known[t] = rule.term_forgetting * known[t] + weight * lane_sum(information[t])
            terms[t] += rule.term_gain * weight * lane_sum(slope[t]) / (known[t] + rule.term_information)
            terms[t] = min(max(terms[t], 0), rule.largest_share if t == STATED else rule.largest_power)

    cdef inline void issue(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef double* spread = locate(&block.call.spread, block, tick)
        cdef double* reordered = block.scratch + self.scratch.reordered
        cdef double* below = block.scratch + self.scratch.below
        cdef double* above = block.scratch + self.scratch.above
        cdef Py_ssize_t nodes = s.k + s.m
        if tick.issued:
            self.find_scales(s, block, tick, <vec*>below, <vec*>above)
        else:
            fill(below, NAN, s.nodes_padded)
            fill(above, NAN, s.nodes_padded)
        write_nodes(s, self.order, block, spread, 0, below, reordered)
        write_nodes(s, self.order, block, spread + nodes, 0, above, reordered)
        write_knots(&self.knots, block, spread + 2 * nodes)

    cdef inline void find_scales(
        self, Shape s, const Block* block, const Tick* tick, vec* below, vec* above
    ) noexcept nogil:
        cdef double* state = block.state
        cdef const double* terms = state + self.at.terms
        cdef const vec* rows = <const vec*>(state + self.at.rows)
        cdef const vec* usual = <const vec*>(state + self.at.usual)
        cdef const vec* pooled = usual
        cdef const vec* phase = self.phase_of(s, block, tick.clock) if self.season > 1 else NULL
        cdef vec* sizes = <vec*>(tick.now + self.at.issued_size)
        cdef vec* stated = <vec*>(tick.now + self.at.issued_stated)
        cdef double row_scale = sqrt(tick.now[self.row.row_variance])
        cdef vec zero = splat(0), one = splat(1), fewest = splat(self.rule.pooled_rows), recent, power, own
        cdef Py_ssize_t j, width = s.nodes_padded // LANES
        for j in range(width):
            sizes[j] = magnitude((<const vec*>tick.mean)[j])
            fewest = smaller(where_above(self.level_shares[j], zero, rows[j], fewest), fewest)
        if any_above(splat(self.rule.pooled_rows), fewest):
            pooled = <const vec*>self.lean_on_levels(block, <const double*>sizes)
        if self.takes_stated:
            self.read_stated(s, block, tick)
        for j in range(width):
            recent = self.log_ratio((<const vec*>(state + self.at.recent))[j], usual[j])
            power = terms[SIZE] * self.log_ratio(sizes[j], (<vec*>(state + self.at.size))[j])
            power = fused(terms[RECENT], recent, power)
            if phase != NULL:
                power = fused(terms[PHASE], self.log_ratio(phase[j], one), power)
            own = row_scale * pooled[j] * rough_exp2(power) * (one + splat(self.rule.few_rows) / larger(rows[j], one))
            if tick.now[self.row.unusual] > 0:
                own *= (<const vec*>(state + self.at.gap_ratio))[j]
            (<vec*>(tick.now + self.at.issued_recent))[j] = recent
            (<vec*>(tick.now + self.at.issued_scale))[j] = below[j] = above[j] = own
            if self.takes_stated:
                below[j] = self.blend(own, stated[j], terms[STATED])
                above[j] = self.blend(own, stated[width + j], terms[STATED])
            below[j] = where_above((<const vec*>(state + self.at.sign))[j], zero, below[j], -below[j])
            if tick.gappy:
                above[j] = unless_gap(sizes[j], above[j], splat(NAN))

    cdef inline void read_stated(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef const double* given = locate(&block.call.stated, block, tick)
        cdef double* stated = tick.now + self.at.issued_stated
        cdef Py_ssize_t side
        if given == NULL:
            fill(stated, NAN, 2 * s.nodes_padded)
            return
        for side in range(2):
            read_nodes(
                s, self.order, stated + side * s.nodes_padded, given + side * (s.k + s.m),
                block.scratch + self.scratch.reordered,
            )

    cdef const double* lean_on_levels(self, const Block* block, const double* sizes) noexcept nogil:
        """Each node's usual residual, mixed with what its level's would be at its size while it has few rows."""
        cdef const double* usual = block.state + self.at.usual
        cdef const double* usual_size = block.state + self.at.size
        cdef const double* rows = block.state + self.at.rows
        cdef const Operator* levels = &self.knots.levels
        cdef double* pooled = block.scratch + self.scratch.usual
        cdef double count, total, total_size, size, guess, weight, floor = self.rule.ratio_floor ** 2
        cdef Py_ssize_t level, place, j
        for level in range(levels.outputs):
            count = total = total_size = 0
            for place in range(levels.starts[level], levels.starts[level + 1]):
                j = levels.columns[place]
                count, total, total_size = count + (rows[j] > 0), total + usual[j], total_size + usual_size[j]
            for place in range(levels.starts[level], levels.starts[level + 1]):
                j = levels.columns[place]
                size = usual_size[j] if usual_size[j] > 0 else sizes[j]
                guess = total * (size / total_size + floor / count) if total_size > 0 else total / count
                weight = max(1 - rows[j] / self.rule.pooled_rows, 0)
                pooled[j] = (rows[j] * usual[j] + weight * guess) / (rows[j] + weight)
        return pooled


ctypedef Conformal ThisStage
include "../each_tick.pxi"
