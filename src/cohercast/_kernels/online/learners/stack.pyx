"""Averages the candidates, with the weights w that minimise rate w' G w + KL(w, prior).

G is the Gram matrix of their past errors, so candidates whose errors offset each other are used together. The last
candidate is the anchor: where the inputs are unlike those that the ridges have seen, the others fade to it.
"""

cimport cython
from libc.math cimport INFINITY, sqrt

from cohercast._kernels.linalg.operators cimport apply_to_each
from cohercast._kernels.online.learners.stacking cimport Mixture, reweigh
from cohercast._kernels.online.stage cimport PREDICT, Block, Shape, Stage, Tick
from cohercast._kernels.platform.lanes cimport LANES, lane_sum, splat, vec, where_above
from cohercast._kernels.platform.members cimport fused


cdef enum:
    STEADY, QUICK  # the two ridges come first
    MOST = 4


cdef struct Rules:
    double forgetting, rate
    double largest_loss  # a row is weighted down until no candidate's loss, in usual ones, is above this
    double farthest, farthest_quick  # the distances beyond which all candidates fade, and the quick ridge does more so
    double lowest_score  # so that a candidate can come back


cdef struct State:
    Py_ssize_t gram, scores, weights, latest_shares


@cython.final
cdef class Stack(Stage):
    cdef Rules rule
    cdef State at
    cdef double[MOST] prior
    cdef Py_ssize_t count, update_every, errors

    def __init__(self, model, part):
        super().__init__(model, part)
        self.rule, self.at = part.constants, model.offsets(part)
        for c, weight in enumerate(part.constants["prior"][:MOST]):
            self.prior[c] = weight
        self.count, self.update_every = model.candidates.count, model.settings.update_every
        self.errors = model.scratch(self.count * self.shape.nodes_padded)

    cdef void run(self, const Block* block) noexcept nogil:
        advance_by_shape(self, block)

    cdef inline void advance(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        if self.count == MOST:
            self.advance_with(s, block, tick, MOST)
        else:
            self.advance_with_ridges_alone(block, tick)

    cdef void advance_with_ridges_alone(self, const Block* block, const Tick* tick) noexcept nogil:
        self.advance_with(self.shape, block, tick, QUICK + 1)

    cdef inline void advance_with(self, Shape s, const Block* block, const Tick* tick, Py_ssize_t count) noexcept nogil:
        cdef Mixture mixture = Mixture(
            count, block.state + self.at.gram, &self.prior[0], block.state + self.at.scores,
            block.state + self.at.weights,
        )
        cdef double[MOST] moves
        if tick.learns:
            self.learn(s, block, tick, count)
            reweigh(mixture, 1, self.rule.lowest_score, INFINITY, moves)
        if tick.issued:
            self.mix(s, block, tick, count)

    cdef inline void find_trust(self, const double* slot, double* trust, Py_ssize_t count) noexcept nogil:
        cdef const double* distances = slot + self.row.distances
        cdef Py_ssize_t c
        for c in range(count):
            trust[c] = self.rule.farthest / max(distances[STEADY], self.rule.farthest)
        trust[QUICK] *= sqrt(self.rule.farthest_quick / max(distances[QUICK], self.rule.farthest_quick))

    cdef inline void learn(self, Shape s, const Block* block, const Tick* tick, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t c, d, j, width = s.m_padded // LANES, nodes = s.nodes_padded // LANES
        cdef const vec* candidates = <const vec*>(tick.due + self.row.candidates)
        cdef vec* errors = <vec*>(block.scratch + self.errors)
        cdef vec* leaves = errors + s.k_padded // LANES
        cdef double* gram = block.state + self.at.gram
        cdef double[MOST] trust
        cdef double[MOST][MOST] losses
        cdef vec[MOST][MOST] sums
        cdef vec anchor, left, error
        cdef double weight, largest = self.rule.largest_loss
        self.find_trust(tick.due, trust, count)
        for j in range(width):
            anchor = candidates[(count - 1) * width + j]
            left = (<const vec*>(tick.error + s.k_padded))[j] - anchor
            for c in range(count):
                error = fused(trust[c], anchor - candidates[c * width + j], left)
                if tick.unanswered_somewhere:
                    error = where_above((<const vec*>(tick.known + s.k_padded))[j], splat(0), error, splat(0))
                leaves[c * nodes + j] = error
        apply_to_each(&self.aggregate, <double*>leaves, s.m, <double*>errors, s.k_padded, count, s.nodes_padded)
        for c in range(count):
            for d in range(c + 1):
                sums[c][d] = splat(0)
        for j in range(nodes):
            for c in range(count):
                error = (<const vec*>tick.node_weights)[j] * errors[c * nodes + j]
                for d in range(c + 1):
                    sums[c][d] = fused(error, errors[d * nodes + j], sums[c][d])
        for c in range(count):
            for d in range(c + 1):
                losses[c][d] = losses[d][c] = lane_sum(sums[c][d])
            largest = max(largest, losses[c][c])
        # Forecasts that are pending together repeat each other's errors.
        weight = self.rule.rate * self.rule.largest_loss / (largest * max(tick.scalars.pending / self.update_every, 1))
        for c in range(count):
            for d in range(count):
                gram[c * count + d] = self.rule.forgetting * gram[c * count + d] + weight * losses[c][d]

    cdef inline void mix(self, Shape s, const Block* block, const Tick* tick, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t c, j, last = count - 1, width = s.m_padded // LANES
        cdef const vec* candidates = <const vec*>(tick.now + self.row.candidates)
        cdef double[MOST] shares
        cdef double leverage = 0
        cdef vec total
        self.find_trust(tick.now, shares, count)
        shares[last] = 1
        for c in range(last):
            shares[c] *= block.state[self.at.weights + c]
            shares[last] -= shares[c]
        for j in range(width):
            total = shares[last] * candidates[last * width + j]
            for c in range(last):
                total = fused(shares[c], candidates[c * width + j], total)
            (<vec*>(tick.now + self.row.correction))[j] = total
        for c in range(count):
            leverage += shares[c] * shares[c] * tick.now[self.row.leverages + c]
            if block.call.mode != PREDICT:
                block.state[self.at.latest_shares + c] = shares[c]
        tick.now[self.row.leverage] = leverage


ctypedef Stack ThisStage
include "../each_tick.pxi"
