"""Moves the means to the nearest coherent ones with no negative leaf.

Nearness is least squares with the top-down variances D, so what one leaf gains is taken from the others. With the
leaves in a set held at 0, the others move by -D A' z, where z solves the projection for what raising the held ones adds
to the aggregates. The set is then those leaves that would be negative, until it repeats.
"""

cimport cython

from cohercast._kernels.linalg.operators cimport Operator, apply
from cohercast._kernels.linalg.vectors cimport copy, dot, unless_gap
from cohercast._kernels.online.learners.base_errors cimport top_down_variance
from cohercast._kernels.online.stage cimport Block, Projector, Shape, Stage, Tick
from cohercast._kernels.platform.lanes cimport LANES, any_above, larger, splat, vec, where_above


cdef struct Scratch:
    Py_ssize_t wanted, moved, raised, variances, free_variances, x, z


@cython.final
cdef class Nonnegative(Stage):
    cdef Projector projector
    cdef Scratch scratch
    cdef Operator spread
    cdef const vec* top_down
    cdef const vec* alike
    cdef Py_ssize_t proposed
    cdef double most_rounds

    def __init__(self, model, part):
        super().__init__(model, part)
        self.projector, self.spread = model.projector, self.operator(model.spread)
        self.most_rounds = part.constants["most_rounds"]
        self.top_down, self.alike = <vec*>self.keep(model.top_down), <vec*>self.keep(model.structural)
        is_corrected = model.candidates.count > 1 or model.settings.feedback
        self.proposed = self.row.correction if is_corrected else self.row.candidates
        sizes = dict.fromkeys(("wanted", "moved", "raised"), self.shape.m_padded)
        sizes |= dict.fromkeys(("variances", "free_variances"), self.shape.nodes_padded)
        sizes |= dict.fromkeys(("x", "z"), self.shape.p_padded)
        self.scratch = model.named_scratch(**sizes)

    cdef void run(self, const Block* block) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(block.count):
            if block.ticks[i].issued:
                self.constrain(self.shape, block, &block.ticks[i])

    cdef inline void constrain(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef const vec* base = <const vec*>(tick.now + self.row.base + s.k_padded)
        cdef vec* correction = <vec*>(tick.now + self.row.correction)
        cdef vec* wanted = <vec*>(block.scratch + self.scratch.wanted)
        cdef vec* moved = <vec*>(block.scratch + self.scratch.moved)
        cdef bint negative = False
        cdef Py_ssize_t j
        copy(<double*>correction, tick.now + self.proposed, s.m_padded)
        for j in range(s.m_padded // LANES):
            wanted[j] = moved[j] = unless_gap(base[j], base[j] + correction[j], splat(0))
            negative |= any_above(splat(0), wanted[j])
        if negative:
            self.choose_variances(s, block, tick)
            self.search(s, block)
            for j in range(s.m_padded // LANES):
                correction[j] = unless_gap(base[j], larger(moved[j], splat(0)) - base[j], correction[j])

    cdef inline void choose_variances(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        cdef const vec* mse = <const vec*>tick.variances
        cdef const vec* base = <const vec*>(tick.now + self.row.base)
        cdef vec* variances = <vec*>(block.scratch + self.scratch.variances)
        cdef Py_ssize_t j
        if not dot(tick.variances, <const double*>self.alike, s.nodes_padded) > 0:
            mse = self.alike
        for j in range(s.nodes_padded // LANES):
            variances[j] = top_down_variance(mse[j], self.top_down[j])
        for j in range(s.k_padded // LANES, s.nodes_padded // LANES):
            variances[j] = unless_gap(base[j], variances[j], splat(0))

    cdef inline void search(self, Shape s, const Block* block) noexcept nogil:
        """Leave in `moved` each leaf's value if it were free; the held ones' are negative."""
        cdef double* scratch = block.scratch
        cdef const vec* wanted = <const vec*>(scratch + self.scratch.wanted)
        cdef const vec* variances = <const vec*>(scratch + self.scratch.variances + s.k_padded)
        cdef vec* free_variances = <vec*>(scratch + self.scratch.free_variances + s.k_padded)
        cdef vec* moved = <vec*>(scratch + self.scratch.moved)
        cdef vec* raised = <vec*>(scratch + self.scratch.raised)
        cdef vec zero = splat(0), one = splat(1), value, flipped
        cdef Py_ssize_t j, rounds = 0
        cdef bint changed = True
        copy(scratch + self.scratch.free_variances, scratch + self.scratch.variances, s.k_padded)
        while changed and rounds < self.most_rounds:
            for j in range(s.m_padded // LANES):
                free_variances[j] = where_above(zero, moved[j], zero, variances[j])
                raised[j] = where_above(zero, moved[j], -wanted[j], zero)
            apply(&self.aggregate, <double*>raised, s.m_padded, scratch + self.scratch.x, s.k_padded)
            self.projector.project(
                block, scratch + self.scratch.free_variances, scratch + self.scratch.x, scratch + self.scratch.z
            )
            apply(&self.spread, scratch + self.scratch.z, s.k, <double*>raised, s.m_padded)
            changed, rounds = False, rounds + 1
            for j in range(s.m_padded // LANES):
                value = wanted[j] - variances[j] * raised[j]
                flipped = where_above(zero, value, one, zero) - where_above(zero, moved[j], one, zero)
                changed |= any_above(flipped * flipped, zero)
                moved[j] = value
