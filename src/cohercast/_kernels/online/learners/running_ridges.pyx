"""The dense learner that takes one tick at a time: for the default, for windows and for large systems.

While the default holds its prior, each system's inverse follows the rows at the cost of a product. That only saves
time: it is formed afresh with each new prior, and wherever it would be inaccurate the system is factorised instead.
"""

cimport cython

from cohercast._kernels.linalg.panels cimport BAND, invert, solve_by_panels
from cohercast._kernels.linalg.systems cimport FEW_INPUTS, eliminate_few
from cohercast._kernels.linalg.vectors cimport combine_rows, dot, magnitude, rank_one_update
from cohercast._kernels.online.learners.base_errors cimport leaf_targets
from cohercast._kernels.online.learners.held_prior cimport (
    Holding, VariancePrior, describe_holding, held_prior, is_held, longest_hold, renew_prior,
)
from cohercast._kernels.online.learners.ridge_systems cimport (
    RidgeSystems, correct, describe, form_matrix, form_prior, given_strength, impute_inputs, note_strength, pose,
    regressor_power,
)
from cohercast._kernels.online.learners.sliding cimport (
    KeptRow, Ring, add_row, fade_rows, kept_row, oldest_place, resum, slide,
)
from cohercast._kernels.online.stage cimport Block, Shape, Stage, Tick
from cohercast._kernels.platform.lanes cimport LANES, any_above, splat, vec, where_above


cdef enum:  # the inverses
    OUTDATED, CURRENT, UNUSED

cdef enum:
    ROWS_TO_REPAY = 3  # an inversion costs as much as this many factorisations


cdef extern from *:  # factors by which one row may change a determinant; an update loses as many digits
    const double LARGEST_STEP "1e5"
    const double SMALLEST_STEP "1e-3"  # a row that leaves also magnifies earlier rounding


cdef struct State:
    Py_ssize_t inverses, inverses_are


@cython.final
cdef class RunningRidges(Stage):
    cdef RidgeSystems ridges
    cdef Ring ring
    cdef Holding holding
    cdef State at
    cdef Py_ssize_t solver, powers

    def __init__(self, model, part):
        super().__init__(model, part)
        describe(&self.ridges, self, model, part, model.candidates.ridge_systems)
        self.solver = model.scratch(model.packed + (BAND + 2) * self.shape.p_padded)
        self.powers = model.scratch(self.shape.p_padded)
        describe_holding(&self.holding, model)
        if self.holding.systems:
            self.at = model.offsets(part)
        if model.settings.window is not None:
            self.ring.at, self.ring.length = model.offsets(model.parts["window"]), model.settings.window
            self.ring.remaining = <double*>self.keep(model.candidates.forgetting ** self.ring.length)

    cdef void run(self, const Block* block) noexcept nogil:
        advance_by_shape(self, block)

    cdef inline void advance(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        if tick.learns:
            self.learn(s, block, tick)
        if tick.issued:
            self.issue(s, block, tick)

    cdef inline void learn(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef const RidgeSystems* r = &self.ridges
        cdef const double* y = leaf_targets(s, &self.row, tick, r.largest_imputed, block.scratch + r.scratch.leaves)
        cdef KeptRow row = KeptRow(
            <double*>tick.due + self.row.inputs, <double*>y, tick.scalars.weight, tick.due[self.row.row_variance]
        )
        cdef double decay = tick.scalars.decay
        cdef Py_ssize_t c, f
        for c in range(self.holding.systems):
            f = r.systems[c].factor
            block.state[self.holding.at.strengths + c] *= r.sums.forgetting[f] * decay
            self.update_inverse(s, block, c, r.sums.forgetting[f] * decay, row.weight, row.x)
        for f in range(r.sums.factors):
            add_row(s, &r.sums, block.state, f, r.sums.forgetting[f] * decay, row, 1)
        if self.ring.length:
            self.drop_oldest(s, block, decay, row)
        if self.holding.systems:
            self.follow_prior(s, block, tick)

    cdef inline VariancePrior present_prior(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef double* strengths = block.scratch + self.ridges.scratch.strengths
        cdef Py_ssize_t j
        for j in range(s.k, s.p):
            block.scratch[self.powers + j] = regressor_power(&self.ridges, block, j)
        for j in range(self.ridges.count):
            strengths[j] = given_strength(&self.ridges, block, tick, j)
        return VariancePrior(tick.variances, block.scratch + self.powers, strengths)

    cdef inline void follow_prior(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef double rows = block.state[self.ridges.sums.at.rows]
        cdef double* inverses_are = block.state + self.at.inverses_are
        if renew_prior(s, &self.holding, block.state, self.present_prior(s, block, tick), rows):
            inverses_are[0] = OUTDATED if longest_hold(&self.holding, rows) >= ROWS_TO_REPAY else UNUSED
        if inverses_are[0] == OUTDATED:
            inverses_are[0] = CURRENT if self.invert_systems(block, tick) else UNUSED

    cdef inline void drop_oldest(self, Shape s, const Block* block, double decay, KeptRow new) noexcept nogil:
        cdef const RidgeSystems* r = &self.ridges
        cdef Py_ssize_t c, place = oldest_place(&self.ring, block.state)
        fade_rows(&self.ring, block.state, decay)
        cdef KeptRow old = kept_row(s, &self.ring, block.state, place)
        for c in range(self.holding.systems):
            self.update_inverse(s, block, c, 1, -old.weight * self.ring.remaining[r.systems[c].factor], old.x)
        if slide(s, &self.ring, &r.sums, block.state, decay, new, place):
            self.resum_window(block)

    cdef void resum_window(self, const Block* block) noexcept nogil:
        resum(self.shape, &self.ring, &self.ridges.sums, block.state)

    cdef inline double* inverse(self, Shape s, const Block* block, Py_ssize_t system) noexcept nogil:
        return block.state + self.at.inverses + system * s.p_padded * s.p_padded

    cdef inline void update_inverse(
        self, Shape s, const Block* block, Py_ssize_t system, double decay, double weight, const double* x
    ) noexcept nogil:
        """(decay M + weight x x')^-1, by Sherman and Morrison's formula."""
        cdef double* inverse = self.inverse(s, block, system)
        cdef double* gain = block.scratch + self.ridges.scratch.inputs
        cdef vec left_out = splat(0)
        cdef Py_ssize_t j
        if block.state[self.at.inverses_are] != CURRENT:
            return
        combine_rows(gain, x, inverse, False, s.p, s.p_padded, 2)
        for j in range(s.p_padded // LANES):
            left_out += where_above(magnitude((<vec*>gain)[j]), splat(0), splat(0), magnitude((<const vec*>x)[j]))
        cdef double growth = 1 / decay, step = 1 + weight * growth * dot(gain, x, s.p_padded)
        if SMALLEST_STEP < step < LARGEST_STEP and not any_above(left_out, splat(0)):
            rank_one_update(inverse, s.p, s.p_padded, s.p_padded, growth, -weight * growth * growth / step, gain, gain)
        else:
            block.state[self.at.inverses_are] = OUTDATED

    cdef bint invert_systems(self, const Block* block, const Tick* tick) noexcept nogil:
        cdef const RidgeSystems* r = &self.ridges
        cdef VariancePrior prior = held_prior(&self.holding, block.state)
        cdef Shape s = self.shape
        cdef Py_ssize_t c
        form_prior(s, r, block, prior.variances, prior.powers)
        for c in range(r.count):
            note_strength(r, block, tick, c, 0, prior.strengths[c])
            if not invert(
                form_matrix(s, r, block, tick, c, 0), r.layout.row_starts, s.p, s.p_padded, self.inverse(s, block, c),
                block.scratch + self.solver,
            ):
                return False
        return True

    cdef inline void issue(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef const RidgeSystems* r = &self.ridges
        cdef bint held = is_held(&self.holding, block.state)
        cdef VariancePrior prior
        cdef Py_ssize_t c
        prior = held_prior(&self.holding, block.state) if held else self.present_prior(s, block, tick)
        for c in range(r.count):
            note_strength(r, block, tick, c, 0, prior.strengths[c])
        if not (held and self.apply_inverses(s, block, tick)):
            self.factorise(block, tick, prior)
        correct(s, r, &self.row, block, tick, prior.variances, 0)
        if tick.gappy:
            impute_inputs(r, block, tick, tick.now + self.row.inputs, 0)

    cdef inline bint apply_inverses(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        """False if they do not serve, as when an input is absent or may have to be left out."""
        cdef const double* x = tick.now + self.row.inputs
        cdef double* z = block.scratch + self.ridges.scratch.solutions
        cdef Py_ssize_t c
        if tick.gappy or block.state[self.at.inverses_are] != CURRENT:
            return False
        for c in range(self.ridges.count):
            combine_rows(z, x, self.inverse(s, block, c), False, s.p, s.p_padded, 2)
            if not self.ridges.idle * dot(z, x, s.p_padded) < 1:
                return False
            z += s.p_padded
        return True

    cdef void factorise(self, const Block* block, const Tick* tick, VariancePrior prior) noexcept nogil:
        cdef const RidgeSystems* r = &self.ridges
        cdef Shape s = self.shape
        cdef double* system
        cdef double* z
        cdef Py_ssize_t c
        if r.precision == NULL:
            form_prior(s, r, block, prior.variances, prior.powers)
        for c in range(r.count):
            system, z = form_matrix(s, r, block, tick, c, 0), block.scratch + r.scratch.solutions + c * s.p_padded
            pose(s, r, tick, tick.now + self.row.inputs, system)
            if s.p <= FEW_INPUTS:
                eliminate_few(system, r.layout.packed, s.p, z, True)
            else:
                solve_by_panels(system, r.layout.row_starts, s.p, s.p_padded, z, block.scratch + self.solver)


ctypedef RunningRidges ThisStage
include "../each_tick.pxi"
