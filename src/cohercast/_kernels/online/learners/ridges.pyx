"""The dense learner for small systems that are factorised at every tick. ridge_systems.pxd has its formulas.

The solver takes one system a lane. A fleet's lanes are its members. A lone model fills them with several
ticks' systems, which depend on the input alone. Lanes never mix, so the grouping changes no result.
"""

cimport cython

from cohercast._kernels.linalg.systems cimport lanes_room, solve_lanes
from cohercast._kernels.online.learners.base_errors cimport leaf_targets
from cohercast._kernels.online.learners.ridge_systems cimport (
    RidgeSystems, correct, describe, form_matrix, form_prior, given_strength, impute_inputs, note_strength, pose,
)
from cohercast._kernels.online.learners.sums cimport add_errors, add_inputs
from cohercast._kernels.online.stage cimport Block, Shape, Stage, Tick
from cohercast._kernels.platform.lanes cimport splat, vec
from cohercast._kernels.platform.members cimport WIDTH, only, real


@cython.final
cdef class Ridges(Stage):
    cdef RidgeSystems ridges
    cdef Py_ssize_t together, solver

    def __init__(self, model, part):
        super().__init__(model, part)
        count = model.candidates.ridge_systems
        self.together = count * max(1, WIDTH // count)
        describe(&self.ridges, self, model, part, self.together)
        self.solver = model.scratch(lanes_room(&self.ridges.layout))

    cdef void run(self, const Block* block) noexcept nogil:
        advance_by_shape(self, block)

    cdef inline const real* past_inputs(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        """A member that does not learn may have anything in its slot."""
        cdef const vec* due = <const vec*>(tick.due + self.row.inputs)
        cdef vec* inputs = <vec*>(block.scratch + self.ridges.scratch.inputs)
        cdef Py_ssize_t j
        if not tick.unanswered_somewhere:
            return <const real*>due
        for j in range(s.p_padded // WIDTH):
            inputs[j] = only(tick.learns, due[j], splat(0))
        return <const real*>inputs

    cdef inline real decay(self, const Tick* tick, Py_ssize_t factor) noexcept nogil:
        return only(tick.learns, self.ridges.sums.forgetting[factor] * tick.scalars.decay, 1)

    cdef inline void learn_inputs(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef const real* x = self.past_inputs(s, block, tick)
        cdef Py_ssize_t f
        for f in range(self.ridges.sums.factors):
            add_inputs(s, &self.ridges.sums, block.state, f, self.decay(tick, f), tick.scalars.weight, x)

    cdef inline void learn_errors(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef const RidgeSystems* r = &self.ridges
        cdef const real* x = self.past_inputs(s, block, tick)
        cdef const real* y = leaf_targets(s, &self.row, tick, r.largest_imputed, block.scratch + r.scratch.leaves)
        cdef real weight = tick.scalars.weight
        cdef real noise = only(tick.learns, weight * weight * tick.due[self.row.row_variance], 0)
        cdef Py_ssize_t f
        for f in range(r.sums.factors):
            add_errors(s, &r.sums, block.state, f, self.decay(tick, f), weight, noise, x, y)

    cdef inline void set_up(self, Shape s, const Block* block, const Tick* tick, Py_ssize_t first) noexcept nogil:
        cdef const RidgeSystems* r = &self.ridges
        cdef Py_ssize_t c
        if r.precision == NULL:
            form_prior(s, r, block, tick.variances, NULL)
        for c in range(r.count):
            note_strength(r, block, tick, c, first, given_strength(r, block, tick, c))
            pose(s, r, tick, tick.now + self.row.inputs, form_matrix(s, r, block, tick, c, first))

    cdef void solve(self, const Block* block, Py_ssize_t count) noexcept nogil:
        cdef const RidgeSystems* r = &self.ridges
        cdef Py_ssize_t first = 0
        while first < count:
            solve_lanes(
                &r.layout, block.scratch + self.solver,
                block.scratch + r.scratch.systems + first * (r.layout.packed + r.layout.padded),
                block.scratch + r.scratch.solutions + first * r.layout.padded, min(<Py_ssize_t>WIDTH, count - first),
            )
            first += WIDTH


cdef inline void advance_block(Ridges stage, Shape s, const Block* block) noexcept nogil:
    cdef Py_ssize_t i, first = 0, last = 0, waiting
    cdef Tick* tick
    while first < block.count:
        waiting = 0
        while last < block.count and waiting < stage.together:
            tick, last = &block.ticks[last], last + 1
            if tick.learns:
                stage.learn_inputs(s, block, tick)
            if tick.issued:
                stage.set_up(s, block, tick, waiting)
                waiting += stage.ridges.count
                if tick.gappy:  # its imputed inputs come from the solution, and a later tick will read them
                    break
        stage.solve(block, waiting)
        waiting = 0
        for i in range(first, last):
            tick = &block.ticks[i]
            if tick.learns:
                stage.learn_errors(s, block, tick)
            if tick.issued:
                correct(s, &stage.ridges, &stage.row, block, tick, tick.variances, waiting)
                if tick.issued & tick.gappy:
                    impute_inputs(&stage.ridges, block, tick, tick.now + stage.row.inputs, waiting)
                waiting += stage.ridges.count
        first = last


ctypedef Ridges ThisStage
include "../by_shape.pxi"
