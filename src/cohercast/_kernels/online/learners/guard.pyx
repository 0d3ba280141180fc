"""For the default: limits what one row can teach, and gives the candidates their variances.

A row's surprise is its squared base error over the usual one, averaged over the levels.
"""

cimport cython
from libc.math cimport pow

from cohercast._kernels.linalg.operators cimport Operator, apply
from cohercast._kernels.linalg.vectors cimport copy, unless_gap
from cohercast._kernels.online.averages cimport count_row
from cohercast._kernels.online.learners.base_errors cimport keep_known_errors, top_down_variance
from cohercast._kernels.online.learners.levels cimport weigh_levels
from cohercast._kernels.online.stage cimport PREDICT, SIZE_AWARE, TOP_DOWN, Block, Shape, Stage, Tick
from cohercast._kernels.platform.lanes cimport (
    LANES, any_above, lane_sum, larger, root, smaller, splat, vec, where_above,
)
from cohercast._kernels.platform.members cimport fused


cdef struct Rules:
    double forgetting
    double largest_surprise  # a row beyond this is weighted down to it, ...
    double largest_node_error  # ... and then each node is held to this many of its usual errors
    double patience, changed_decay  # so many such rows on end are a lasting change, and the past fades at this rate
    double outlier, recurrence  # each return of a surprise this large multiplies the one that counts in full by this
    double smallest_surprise  # a row below this suggests that the past held outliers, the more so the shorter that is
    double size_floor, largest_size  # of a forecast's size over its usual one


cdef struct State:
    Py_ssize_t mse, size, rows  # `size` is the mean squared base forecast
    Py_ssize_t node_weights, latest_variances
    Py_ssize_t rows_seen, streak, calm, peak, tolerance  # `rows_seen` counts from the last lasting change


@cython.final
cdef class Guard(Stage):
    cdef Rules rule
    cdef State at
    cdef Operator to_levels, from_levels, squared_aggregate
    cdef const vec* top_down
    cdef const vec* exists
    cdef Py_ssize_t known, levels

    def __init__(self, model, part):
        super().__init__(model, part)
        self.rule, self.at = part.constants, model.offsets(part)
        self.to_levels, self.from_levels = self.operator(model.to_levels), self.operator(model.from_levels)
        self.squared_aggregate = self.operator(model.squared_aggregate)
        self.top_down, self.exists = <vec*>self.keep(model.top_down), <vec*>self.keep(model.node_array(1.0))
        self.known, self.levels = model.scratch(self.shape.nodes_padded), model.scratch(self.to_levels.outputs_padded)

    cdef void run(self, const Block* block) noexcept nogil:
        advance_by_shape(self, block)

    cdef inline void advance(self, Shape s, const Block* block, Tick* tick) noexcept nogil:
        tick.scalars.data_weight = 1
        if tick.learns:
            self.learn(s, block, tick)
        if tick.issued or tick.learns:
            self.give_past_errors(s, block, tick)
        if tick.issued:
            self.give_variances(s, block, tick)

    cdef inline void learn(self, Shape s, const Block* block, Tick* tick) noexcept nogil:
        cdef double* state = block.state
        cdef vec* mse = <vec*>(state + self.at.mse)
        cdef vec* size = <vec*>(state + self.at.size)
        cdef const vec* node_weights = <const vec*>(state + self.at.node_weights)
        cdef const vec* error = <const vec*>tick.error
        cdef const vec* base = <const vec*>(tick.due + self.row.base)
        cdef const vec* known = self.exists
        cdef vec zero = splat(0), largest = zero, squares = zero, usual = zero, weight, gain, limit, target, square
        cdef Py_ssize_t j
        if tick.unanswered_somewhere:
            keep_known_errors(s, &self.row, tick, block.scratch + self.known)
            known = <const vec*>(block.scratch + self.known)
        for j in range(s.nodes_padded // LANES):
            square = error[j] * error[j]
            largest, squares = larger(largest, square), fused(node_weights[j], square, squares)
            usual = fused(where_above(known[j], zero, node_weights[j], zero), mse[j], usual)
        if not any_above(largest, zero):  # a closed shop or a dark night says nothing
            tick.learns = 0
            return
        cdef double surprise = min(lane_sum(squares) / lane_sum(usual), 1e200) if any_above(usual, zero) else 1
        self.weigh(state, tick, surprise)

        cdef vec decay = splat(self.rule.forgetting * tick.scalars.decay), row_weight = splat(tick.scalars.weight)
        cdef double reach = self.rule.largest_node_error ** 2 * max(surprise / self.rule.largest_surprise, 1)
        for j in range(s.nodes_padded // LANES):
            target, limit = error[j], reach * mse[j]
            if any_above(target * target, limit):
                limit = where_above(limit, zero, root(limit), larger(target, -target))
                target = larger(smaller(target, limit), -limit)
            (<vec*>tick.target)[j] = target
            weight = where_above(known[j], zero, row_weight, zero)
            gain = count_row(<vec*>(state + self.at.rows) + j, weight, decay)
            mse[j] = fused(gain, fused(target, target, -mse[j]), mse[j])
            square = where_above(weight, zero, base[j] * base[j], size[j])
            size[j] = where_above(size[j], zero, fused(gain, square - size[j], size[j]), square)
        weigh_levels(
            s, &self.to_levels, &self.from_levels, <double*>mse, <double*>node_weights, block.scratch + self.levels
        )
        copy(tick.node_weights, <double*>node_weights, s.nodes_padded)

    cdef inline void weigh(self, double* state, Tick* tick, double surprise) noexcept nogil:
        """Set the row's weight and the past's decay."""
        cdef const Rules* rule = &self.rule
        cdef double* tolerance = state + self.at.tolerance
        cdef double* peak = state + self.at.peak
        cdef double* streak = state + self.at.streak
        cdef double* calm = state + self.at.calm
        cdef double* rows_seen = state + self.at.rows_seen
        cdef double limit = rule.largest_surprise * tolerance[0]
        tick.scalars.weight, tick.scalars.decay = rule.largest_surprise / surprise if surprise > limit else 1, 1
        # One reading's echoes in later forecasts are mostly smaller than it, and earn no tolerance.
        cdef bint comes_back = streak[0] == 0 and surprise * rule.recurrence > peak[0]
        if comes_back and min(surprise, peak[0]) > max(rule.outlier, limit):
            tolerance[0] *= rule.recurrence
        streak[0] = streak[0] + 1 if surprise > limit else 0
        peak[0], tolerance[0] = max(rule.forgetting * peak[0], surprise), max(rule.forgetting * tolerance[0], 1)
        calm[0] = calm[0] + 1 if 0 < surprise < rule.smallest_surprise else 0
        if calm[0]:
            tick.scalars.decay = pow(surprise / rule.smallest_surprise, 1 / max(rows_seen[0] - calm[0], 1))
            return
        if streak[0] > rule.patience + tick.scalars.pending:
            tick.scalars.decay = rule.changed_decay
        rows_seen[0] = tick.scalars.decay * rows_seen[0] + 1

    cdef inline void give_past_errors(self, Shape s, const Block* block, Tick* tick) noexcept nogil:
        cdef const vec* rows = <const vec*>(block.state + self.at.rows)
        cdef vec fewest = splat(1)
        cdef Py_ssize_t j
        copy(tick.variances, block.state + self.at.mse, s.nodes_padded)
        for j in range(s.nodes_padded // LANES):
            fewest = smaller(fewest, rows[j] + (1.0 - self.exists[j]))
        if any_above(splat(1e-300), fewest):
            self.guess_variances(block, tick)

    cdef inline void give_variances(self, Shape s, const Block* block, Tick* tick) noexcept nogil:
        """The size-aware variance is D times the square of the forecast's size over its usual one."""
        cdef const vec* size = <const vec*>(block.state + self.at.size)
        cdef const vec* base = <const vec*>(tick.now + self.row.base)
        cdef vec* variances = <vec*>tick.variances
        cdef Py_ssize_t j, width = s.nodes_padded // LANES
        cdef vec zero = splat(0), ratio
        cdef double floor = self.rule.size_floor, scale = 1 / (1 + floor)
        for j in range(width):
            ratio = smaller((root(base[j] * base[j] / size[j]) + floor) * scale, splat(self.rule.largest_size))
            ratio = where_above(size[j], zero, unless_gap(base[j], ratio, splat(1)), splat(1))
            variances[SIZE_AWARE * width + j] = variances[j] * ratio * ratio
            variances[TOP_DOWN * width + j] = top_down_variance(variances[SIZE_AWARE * width + j], self.top_down[j])
        if block.call.mode != PREDICT:
            copy(block.state + self.at.latest_variances, tick.variances, 3 * s.nodes_padded)

    cdef void guess_variances(self, const Block* block, Tick* tick) noexcept nogil:
        """An aggregate without a past is as uncertain as its leaves' sum. Before any outcome, all leaves are alike."""
        cdef Shape s = self.shape
        cdef const double* rows = block.state + self.at.rows
        cdef const double* inputs = tick.now + self.row.inputs
        cdef double* sums = block.scratch + self.known
        cdef double incoherence = 0
        cdef Py_ssize_t j
        if block.state[self.at.rows_seen] == 0:
            for j in range(s.k):
                incoherence += inputs[j] * inputs[j]
            for j in range(s.m):  # any size gives the same means, but this one makes the inputs look usual
                tick.variances[s.k_padded + j] = incoherence * 1e6
        apply(&self.squared_aggregate, tick.variances + s.k_padded, s.m_padded, sums, s.k_padded)
        for j in range(s.k):
            if rows[j] == 0:
                tick.variances[j] = sums[j]


ctypedef Guard ThisStage
include "../each_tick.pxi"
