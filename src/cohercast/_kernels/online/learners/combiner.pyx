"""Averages several models' base forecasts into one. The queue runs it on each tick, once the outcome is read.

Each level stacks the models on the Gram matrix of their errors, as far as equal weights have been shown to be wrong.
A model also loses its say at once while it is far from the others, or its latest error was far above theirs.
"""

cimport cython
from libc.math cimport INFINITY

import numpy as np

from cohercast._kernels.linalg.operators cimport Operator, apply, apply_sparse
from cohercast._kernels.linalg.vectors cimport copy, unless_gap
from cohercast._kernels.online.averages cimport count_row
from cohercast._kernels.online.learners.levels cimport weigh_levels
from cohercast._kernels.online.learners.stacking cimport Mixture, reweigh
from cohercast._kernels.online.stage cimport OBSERVE, PREDICT, Block, Shape, Stage, Tick, locate
from cohercast._kernels.online.transfer cimport read_nodes, write_nodes
from cohercast._kernels.platform.lanes cimport LANES, lane_sum, larger, smaller, splat, vec, where_above
from cohercast._kernels.platform.members cimport fused


cdef struct Rules:
    double forgetting, scale_forgetting, rate
    double pooling  # the share of a level's losses that is taken from all levels
    double largest_square, largest_loss  # of a node's error and of a model's, in usual ones
    double doubt  # the squared t statistic at which the weights start to move; at twice that they are free
    double clear_ratio  # likewise, of the worst model's losses to the best one's
    double farthest  # a squared distance or error, in usual ones, beyond which a model fades
    double lowest_score, largest_rise


cdef struct State:
    Py_ssize_t mse, rows, outcome  # `mse` is of the average
    Py_ssize_t gram, noise, scores, weights, standing, latest_trust
    Py_ssize_t forecasts  # in a slot


cdef struct Scratch:
    Py_ssize_t squares, usual, nodes, total  # the first has a node array for each model, and the others one
    Py_ssize_t levels, losses, trust


@cython.final
cdef class Combiner(Stage):
    cdef Rules rule
    cdef State at
    cdef Scratch scratch
    cdef Operator to_levels, from_levels
    cdef const double* prior
    cdef const double* level_shares
    cdef Py_ssize_t models, levels, update_every
    cdef readonly Py_ssize_t average  # in the scratch, in the caller's order

    def __init__(self, model, part):
        super().__init__(model, part)
        self.rule, self.at = part.constants, model.offsets(part)
        self.to_levels, self.from_levels = self.operator(model.to_levels), self.operator(model.from_levels)
        self.models, self.levels = len(model.settings.models), self.to_levels.outputs
        self.update_every, nodes = model.settings.update_every, self.shape.nodes_padded
        roots = np.sqrt(np.bincount(model.hierarchy.level_index))
        self.prior = <double*>self.keep(np.ones(self.models))
        self.level_shares = <double*>self.keep(roots / roots.sum())
        levels = self.to_levels.outputs_padded
        sizes = {"squares": self.models * nodes, "usual": nodes, "nodes": nodes, "total": nodes}
        sizes |= {"levels": levels, "losses": self.models**2 * levels, "trust": self.models}
        self.scratch, self.average = {name: model.scratch(size) for name, size in sizes.items()}, model.scratch(nodes)

    cdef void run(self, const Block* block) noexcept nogil:
        cdef const Tick* tick = block.ticks
        if tick.learns:
            self.take_outcome(self.shape, block, tick)
            self.find_losses(self.shape, block, tick)
            self.stack(block, max(tick.scalars.pending / self.update_every, 1))
        if block.call.mode != OBSERVE:
            self.find_trust(self.shape, block, tick)
            self.mix(self.shape, block, tick)

    cdef inline void take_outcome(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        """Keep the outcome, with NaN for gaps, and update the models' standing and the usual error."""
        cdef Py_ssize_t c, j, nodes = s.nodes_padded // LANES
        cdef const vec* average = <const vec*>(tick.due + self.row.base)
        cdef const vec* forecasts = <const vec*>(tick.due + self.at.forecasts)
        cdef vec* outcome = <vec*>(block.state + self.at.outcome)
        cdef vec* mse = <vec*>(block.state + self.at.mse)
        cdef vec* squares = <vec*>(block.scratch + self.scratch.squares)
        cdef vec zero = splat(0), best, value
        for j in range(s.k_padded // LANES, nodes):
            outcome[j] = average[j] + (<const vec*>tick.error)[j]
            if tick.unanswered_somewhere:
                outcome[j] = where_above((<const vec*>tick.known)[j], zero, outcome[j], zero * INFINITY)
        if tick.unanswered_somewhere:
            apply_sparse(&self.aggregate, <double*>outcome + s.k_padded, <double*>outcome)
        else:
            apply(&self.aggregate, <double*>outcome + s.k_padded, s.m_padded, <double*>outcome, s.k_padded)
        for j in range(nodes):
            best = splat(INFINITY)
            for c in range(self.models):
                value = outcome[j] - forecasts[c * nodes + j]
                squares[c * nodes + j] = value = value * value
                best = smaller(value, best)
            (<vec*>(block.scratch + self.scratch.usual))[j] = larger(unless_gap(best, best, zero), mse[j])
            value = (outcome[j] - average[j]) * (outcome[j] - average[j])
            value = unless_gap(value, value, zero)
            value = where_above(mse[j], zero, smaller(value, self.rule.largest_square * mse[j]), value)
            mse[j] += (value - mse[j]) * count_row(
                <vec*>(block.state + self.at.rows) + j, where_above(value, zero, splat(1), zero),
                splat(self.rule.scale_forgetting),
            )
        self.judge(s, block, block.state + self.at.standing)

    cdef inline void judge(self, Shape s, const Block* block, double* verdicts) noexcept nogil:
        """1 for a model whose `squares`, where it has any, are within `farthest` times the `usual`; otherwise less."""
        cdef Py_ssize_t c, j, nodes = s.nodes_padded // LANES
        cdef const vec* usual = <const vec*>(block.scratch + self.scratch.usual)
        cdef vec* weights = <vec*>(block.scratch + self.scratch.nodes)
        cdef vec zero = splat(0), own, allowed, square
        cdef double total
        weigh_levels(
            s, &self.to_levels, &self.from_levels, <double*>usual, <double*>weights, block.scratch + self.scratch.levels
        )
        for c in range(self.models):
            own = allowed = zero
            for j in range(nodes):
                square = (<const vec*>(block.scratch + self.scratch.squares))[c * nodes + j]
                own = fused(weights[j], unless_gap(square, square, zero), own)
                allowed = fused(weights[j], unless_gap(square, usual[j], zero), allowed)
            total = lane_sum(own)
            verdicts[c] = min(max(self.rule.farthest * lane_sum(allowed) / total, 1e-10), 1) if total > 0 else 1

    cdef inline void find_losses(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        """losses[c, d, level], in usual ones. An absent model is charged with the average's errors."""
        cdef Py_ssize_t c, d, j, nodes = s.nodes_padded // LANES, padded = self.to_levels.outputs_padded
        cdef const vec* outcome = <const vec*>(block.state + self.at.outcome)
        cdef vec* errors = <vec*>(block.scratch + self.scratch.squares)
        cdef vec* products = <vec*>(block.scratch + self.scratch.nodes)
        cdef vec* scales = <vec*>(block.scratch + self.scratch.levels)
        cdef vec* losses = <vec*>(block.scratch + self.scratch.losses)
        cdef vec* pair
        cdef vec value
        for c in range(self.models):
            for j in range(nodes):
                value = (<const vec*>(tick.due + self.at.forecasts))[c * nodes + j]
                value = outcome[j] - unless_gap(value, value, (<const vec*>(tick.due + self.row.base))[j])
                errors[c * nodes + j] = unless_gap(value, value, splat(0))
        apply(&self.to_levels, block.state + self.at.mse, s.nodes_padded, <double*>scales, padded)
        for c in range(self.models):
            for d in range(c + 1):
                pair = losses + (c * self.models + d) * (padded // LANES)
                for j in range(nodes):
                    products[j] = errors[c * nodes + j] * errors[d * nodes + j]
                apply(&self.to_levels, <double*>products, s.nodes_padded, <double*>pair, padded)
            for j in range(padded // LANES):
                scales[j] = larger(scales[j], pair[j] * (1 / self.rule.largest_loss))
        for j in range(padded // LANES):
            scales[j] = where_above(scales[j], splat(1e-300), splat(1) / scales[j], splat(0))
        for c in range(self.models):
            for d in range(c + 1):
                self.pool(<double*>losses + (c * self.models + d) * padded, <double*>scales)
                copy(
                    <double*>losses + (d * self.models + c) * padded, <double*>losses + (c * self.models + d) * padded,
                    padded,
                )

    cdef inline void pool(self, double* by_level, const double* scales) noexcept nogil:
        cdef double pooled = 0
        cdef Py_ssize_t i
        for i in range(self.levels):
            pooled += self.level_shares[i] * scales[i] * by_level[i]
        for i in range(self.levels):
            by_level[i] = self.rule.pooling * pooled + (1 - self.rule.pooling) * scales[i] * by_level[i]

    cdef inline void stack(self, const Block* block, double overlap) noexcept nogil:
        """Forecasts that are pending together repeat each other's errors, so each counts for less."""
        cdef Py_ssize_t i, count = self.models
        cdef double* state = block.state
        cdef double evidence = 0
        for i in range(self.levels):
            evidence = max(evidence, self.add_losses(block, i, overlap))
        for i in range(self.levels):
            reweigh(
                Mixture(
                    count, state + self.at.gram + i * count * count, self.prior, state + self.at.scores + i * count,
                    state + self.at.weights + i * count,
                ),
                min(max(evidence - 1, 0), 1), self.rule.lowest_score, self.rule.largest_rise,
                block.scratch + self.scratch.trust,
            )

    cdef inline double add_losses(self, const Block* block, Py_ssize_t level, double overlap) noexcept nogil:
        """Return the level's evidence against equal weights, at which the rows of the Gram matrix have equal sums."""
        cdef Py_ssize_t c, d, count = self.models, padded = self.to_levels.outputs_padded
        cdef const double* losses = block.scratch + self.scratch.losses + level
        cdef double* gram = block.state + self.at.gram + level * count * count
        cdef double* noise = block.state + self.at.noise + level * count
        cdef double weight = self.rule.rate / overlap, forgetting = self.rule.forgetting
        cdef double new_total = 0, total = 0, new_lead, lead, evidence = 0, best = INFINITY, worst = 0
        for c in range(count * count):
            gram[c] = forgetting * gram[c] + weight * losses[c * padded]
            new_total, total = new_total + losses[c * padded], total + gram[c]
        for c in range(count):
            new_lead, lead = -new_total / count, -total / count
            for d in range(count):
                new_lead, lead = new_lead + losses[(c * count + d) * padded], lead + gram[c * count + d]
            noise[c] = forgetting * forgetting * noise[c] + overlap * (weight * new_lead) ** 2
            evidence = max(evidence, lead * lead / (self.rule.doubt * noise[c] + 1e-9))
            best, worst = min(best, gram[c * count + c]), max(worst, gram[c * count + c])
        return max(evidence, worst / (self.rule.clear_ratio * best + 1e-9))

    cdef inline void find_trust(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        """By each model's distance from the median; of the two medians, the latest outcome chooses."""
        cdef Py_ssize_t c, j, nodes = s.nodes_padded // LANES
        cdef const double* given = locate(&block.call.base, block, tick)
        cdef vec* forecasts = <vec*>(tick.now + self.at.forecasts)
        cdef vec* squares = <vec*>(block.scratch + self.scratch.squares)
        cdef double* trust = block.scratch + self.scratch.trust
        cdef vec count, centre, low, high, value
        for c in range(self.models):
            read_nodes(
                s, self.order, <double*>(forecasts + c * nodes), given + c * (s.k + s.m),
                block.scratch + self.scratch.nodes,
            )
        for j in range(nodes):
            count = splat(0)
            for c in range(self.models):
                count += unless_gap(forecasts[c * nodes + j], splat(1), splat(0))
            find_medians(forecasts + j, nodes, self.models, count, &low, &high)
            centre = (<const vec*>(block.state + self.at.outcome))[j]
            centre = unless_gap(centre, larger(smaller(centre, high), low), 0.5 * (low + high))
            for c in range(self.models):
                value = forecasts[c * nodes + j] - centre
                squares[c * nodes + j] = value * value
            find_medians(squares + j, nodes, self.models, count, &low, &high)
            value = larger(count - 1.0, splat(1))  # the more models agree, the less the usual error excuses
            (<vec*>(block.scratch + self.scratch.usual))[j] = larger(
                where_above(count, splat(2), high, low), (<const vec*>(block.state + self.at.mse))[j] / (value * value)
            )
        self.judge(s, block, trust)
        for c in range(self.models):
            trust[c] *= block.state[self.at.standing + c]
            trust[c] *= trust[c] * trust[c] * trust[c]

    cdef inline void mix(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef Py_ssize_t c, i, j, nodes = s.nodes_padded // LANES
        cdef const double* trust = block.scratch + self.scratch.trust
        cdef double* by_level = block.scratch + self.scratch.levels
        cdef vec* weights = <vec*>(block.scratch + self.scratch.nodes)
        cdef vec* sums = <vec*>(block.scratch + self.scratch.usual)
        cdef vec* total = <vec*>(block.scratch + self.scratch.total)
        cdef vec zero = splat(0), value
        for j in range(nodes):
            sums[j] = total[j] = zero
        for c in range(self.models):
            for i in range(self.levels):
                by_level[i] = trust[c] * block.state[self.at.weights + i * self.models + c]
            apply(&self.from_levels, by_level, self.levels, <double*>weights, s.nodes_padded)
            for j in range(nodes):
                value = (<const vec*>(tick.now + self.at.forecasts))[c * nodes + j]
                sums[j] = fused(weights[j], unless_gap(value, value, zero), sums[j])
                total[j] += unless_gap(value, weights[j], zero)
            if block.call.mode != PREDICT:
                block.state[self.at.latest_trust + c] = trust[c]
        for j in range(nodes):
            sums[j] /= total[j]  # NaN where no model has a forecast
        write_nodes(s, self.order, block, block.scratch + self.average, 0, <double*>sums, <double*>weights)


cdef inline void find_medians(
    const vec* values, Py_ssize_t stride, Py_ssize_t models, vec count, vec* low, vec* high
) noexcept nogil:
    """The lower and the upper median of the `count` values that are not NaN."""
    cdef Py_ssize_t c, d
    cdef vec value, below
    low[0] = high[0] = splat(-INFINITY)
    for c in range(models):
        value, below = values[c * stride], splat(0)
        for d in range(models):
            below = where_above(value, values[d * stride], below + 2.0, below)
        low[0] = where_above(count, below, larger(value, low[0]), low[0])
        high[0] = where_above(below, count, high[0], larger(value, high[0]))
