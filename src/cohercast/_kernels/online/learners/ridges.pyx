"""The dense learner. Each of its systems gives a correction of the leaves, all by one formula:

    z = (d K + s Q)^-1 x        correction = (d L + s Q theta0)' z        leverage = d^2 z' H z

d is the data's weight and s the strength. A projection is a system with no K, L or H.

The solver takes one system a lane. A fleet's lanes are its members. A lone model fills them with several
ticks' systems, which depend on the input alone. Lanes never mix, so the grouping changes no result.
"""

cimport cython

from cohercast._kernels.linalg.systems cimport Systems, solve, solver_room
from cohercast._kernels.linalg.vectors cimport (
    Operator, add_scaled, apply, combine_rows, copy, dot, entry, fill, rank_one_update, sum_of, update_rows,
)
from cohercast._kernels.online.learners.base_errors cimport leaf_targets
from cohercast._kernels.online.small cimport is_small, small
from cohercast._kernels.online.stage cimport Block, Learner, Shape, Tick
from cohercast._kernels.platform.lanes cimport splat, vec
from cohercast._kernels.platform.members cimport (
    PAD, WIDTH, Members, above, each, fused, most, only, pick, real, real_root,
)


cdef struct State:
    Py_ssize_t gram, cross, noise, rows  # K, L, H and the sum of the row weights, for each forgetting factor


cdef struct System:  # as in reconciliation/online/candidates.py
    int factor, variances, candidate, grows
    double share


cdef struct Room:
    Py_ssize_t systems, solutions, strengths, rows, solver, priors, overlaps, inputs, leaves, pulled, product


@cython.final
cdef class Ridges(Learner):
    cdef State at
    cdef Room room
    cdef Systems form
    cdef const System* systems
    cdef const double* forgetting
    cdef const double* strengths  # horizons x systems
    cdef const double* leaf_choice  # systems x leaves: 1 where the leaf takes that system's correction; or NULL
    cdef const double* precision  # packed Q of a given prior, or NULL
    cdef const double* pull  # p x leaves: Q theta0 of a given prior, or NULL
    cdef Operator spread, overlap  # A', and the distinct sums that make up A D A'
    cdef const int* overlap_positions  # the entries of packed A D A', the diagonal first, ...
    cdef const int* overlap_sources  # ... and the output of `overlap` that each one equals
    cdef Py_ssize_t overlap_entries, count, factors, candidates, variance_sets, ticks_together, update_every
    cdef double idle, largest_imputed
    cdef bint mint, pulls_by_variance, needs_leverage

    def __init__(self, model, part):
        super().__init__(model, part)
        table, s = model.candidates, self.shape
        self.at, self.idle, self.largest_imputed = model.offsets(part), table.idle, table.largest_imputed
        self.form = Systems(s.p, s.p_padded, model.packed, <int*>self.keep(model.row_starts), model.lapack)
        self.count, self.factors, self.candidates = len(table.systems), len(table.forgetting), table.count
        self.systems, self.variance_sets = <System*>self.keep(table.systems), table.variance_sets
        self.forgetting, self.strengths = <double*>self.keep(table.forgetting), <double*>self.keep(table.strengths)
        self.leaf_choice = <double*>self.keep(model.padded_columns(table.leaf_choice))
        self.precision = <double*>self.keep(model.precision)
        self.pull = <double*>self.keep(model.padded_columns(model.pull))
        self.mint, self.pulls_by_variance = table.mint, model.settings.prior == "variance"
        self.needs_leverage, self.update_every = model.settings.intervals == "plain", model.settings.update_every
        overlap, positions, sources = model.overlaps
        self.spread, self.overlap = self.operator(model.spread), self.operator(overlap)
        self.overlap_entries = len(sources)
        self.overlap_positions, self.overlap_sources = <int*>self.keep(positions), <int*>self.keep(sources)
        self.ticks_together = 1 if model.lapack else max(1, WIDTH // self.count)
        together = self.ticks_together * self.count
        sizes = {
            "systems": together * (model.packed + s.p_padded),
            "solutions": (together + PAD) * s.p_padded,
            "strengths": together,
            "rows": together,
            "solver": solver_room(&self.form),
            "priors": (self.variance_sets + model.settings.nonnegative) * model.packed,
            "overlaps": self.overlap.outputs_padded,
            "inputs": s.p_padded,
        } | dict.fromkeys(("leaves", "pulled", "product"), s.m_padded)
        self.room = {name: model.scratch(size) for name, size in sizes.items()}

    cdef void run(self, const Block* block) noexcept nogil:
        if is_small(self.shape, 2):
            self.advance(small(self.shape, 2), block)
        elif is_small(self.shape, 3):
            self.advance(small(self.shape, 3), block)
        else:
            self.advance(self.shape, block)

    cdef inline void advance(self, Shape s, const Block* block) noexcept nogil:
        cdef Py_ssize_t i, first = 0, last = 0, waiting
        cdef Tick* tick
        while first < block.count:
            waiting = 0
            while last < block.count and waiting < self.ticks_together * self.count:
                tick, last = &block.ticks[last], last + 1
                if tick.learns:
                    self.learn_inputs(s, block, tick)
                if tick.issued:
                    self.set_up(s, block, tick, waiting)
                    waiting += self.count
                    if tick.gappy:  # its imputed inputs come from the solution, and a later tick will read them
                        break
            self.solve_systems(block, waiting)
            waiting = 0
            for i in range(first, last):
                tick = &block.ticks[i]
                if tick.learns:
                    self.learn_errors(s, block, tick)
                if tick.issued:
                    self.correct(s, block, tick, waiting)
                    if tick.issued & tick.gappy:
                        self.impute_inputs(block, tick, waiting)
                    waiting += self.count
            first = last

    cdef void solve_systems(self, const Block* block, Py_ssize_t count) noexcept nogil:
        cdef real* scratch = block.scratch
        solve(
            &self.form, scratch + self.room.solver, scratch + self.room.systems, scratch + self.room.solutions, count,
            block.callers_mode,
        )

    cdef inline const real* past_inputs(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        """A member that does not learn may have anything in its slot."""
        cdef const vec* due = <const vec*>(tick.due + self.row.inputs)
        cdef vec* inputs = <vec*>(block.scratch + self.room.inputs)
        cdef Py_ssize_t j
        if not tick.unanswered_somewhere:
            return <const real*>due
        for j in range(s.p_padded // WIDTH):
            inputs[j] = only(tick.learns, due[j], splat(0))
        return <const real*>inputs

    cdef inline void learn_inputs(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        """K <- lambda K + w x x'"""
        cdef const real* x = self.past_inputs(s, block, tick)
        cdef real* gram = block.state + self.at.gram
        cdef real* rows = block.state + self.at.rows
        cdef Py_ssize_t f, part, count, length
        cdef real decay, weight = tick.notes.weight
        for f in range(self.factors):
            decay = only(tick.learns, self.forgetting[f] * tick.notes.decay, 1)
            rows[f] = decay * rows[f] + weight
            for part in range(s.p_padded // <size_t>PAD):  # PAD rows of one length
                count, length = min(<Py_ssize_t>PAD, s.p - part * PAD), (part + 1) * PAD
                update_rows(gram, count, length, length, decay, weight, x + part * PAD, x)
                gram += count * length

    cdef inline void learn_errors(self, Shape s, const Block* block, const Tick* tick) noexcept nogil:
        """L <- lambda L + w x y' and H <- lambda^2 H + w^2 u x x'"""
        cdef const real* x = self.past_inputs(s, block, tick)
        cdef const real* y = leaf_targets(s, &self.row, tick, self.largest_imputed, block.scratch + self.room.leaves)
        cdef real decay, weight = tick.notes.weight
        cdef real noise = only(tick.learns, weight * weight * tick.due[self.row.row_variance], 0)
        cdef Py_ssize_t f
        for f in range(self.factors):
            decay = only(tick.learns, self.forgetting[f] * tick.notes.decay, 1)
            rank_one_update(self.cross(s, block, f), s.p, s.m_padded, s.m_padded, decay, weight, x, y)
            rank_one_update(self.noise(s, block, f), s.p, s.p_padded, s.p_padded, decay * decay, noise, x, x)

    cdef inline real* cross(self, Shape s, const Block* block, Py_ssize_t factor) noexcept nogil:
        return block.state + self.at.cross + factor * s.p * s.m_padded

    cdef inline real* noise(self, Shape s, const Block* block, Py_ssize_t factor) noexcept nogil:
        return block.state + self.at.noise + factor * s.p * s.p_padded

    cdef inline void form_prior(self, Shape s, const Block* block, const real* variances, real* prior) noexcept nogil:
        """Packed D[aggregates] + A D[leaves] A'. Its other entries are never written, and stay 0."""
        cdef real* overlaps = block.scratch + self.room.overlaps
        cdef Py_ssize_t i
        apply(&self.overlap, variances + s.k_padded, s.m_padded, overlaps, self.overlap.outputs_padded)
        for i in range(s.k):
            prior[self.overlap_positions[i]] = overlaps[self.overlap_sources[i]] + variances[i]
        for i in range(s.k, self.overlap_entries):
            prior[self.overlap_positions[i]] = overlaps[self.overlap_sources[i]]

    cdef inline void set_up(self, Shape s, const Block* block, const Tick* tick, Py_ssize_t first) noexcept nogil:
        cdef Py_ssize_t c, i, j, diagonal, packed = self.form.packed
        cdef real* priors = block.scratch + self.room.priors
        cdef real* system = block.scratch + self.room.systems + first * (packed + s.p_padded)
        cdef const real* x = tick.now + self.row.inputs
        cdef const vec* gram
        cdef const vec* prior
        cdef real strength, rows = block.state[self.at.rows], data_weight = tick.notes.data_weight
        for i in range(self.variance_sets):
            self.form_prior(s, block, tick.variances + i * s.nodes_padded, priors + i * packed)
        if self.variance_sets:
            for i in range(s.k, s.p):  # a regressor's mean square
                diagonal = self.form.row_starts[i] + i
                priors[diagonal] = pick(above(rows, 0), block.state[self.at.gram + diagonal] / rows, 0)
        for c in range(self.count):
            strength = each(self.strengths[block.horizon * self.count + c])
            if self.systems[c].grows:
                strength *= real_root(most(tick.notes.pending * (1.0 / self.update_every), 1))
            prior = <const vec*>(priors + self.systems[c].variances * packed)
            if self.systems[c].factor < 0:
                for j in range(packed // WIDTH):
                    (<vec*>system)[j] = strength * prior[j]
            else:
                gram = <const vec*>(block.state + self.at.gram + self.systems[c].factor * packed)
                rows = block.state[self.at.rows + self.systems[c].factor]
                if self.mint:  # its intensity may be 1, so it scales both sides
                    strength = (1.0 - data_weight) * rows
                if self.precision != NULL:
                    for j in range(packed // WIDTH):
                        (<vec*>system)[j] = gram[j] + entry(self.precision, j, True)
                else:
                    for j in range(packed // WIDTH):
                        (<vec*>system)[j] = fused(strength, prior[j], data_weight * gram[j])
                block.scratch[self.room.rows + first + c] = data_weight * rows + strength
            block.scratch[self.room.strengths + first + c] = strength
            copy(system + packed, x, s.p_padded)
            self.leave_out(s, tick, x, system)
            system += packed + s.p_padded

    cdef inline void leave_out(self, Shape s, const Tick* tick, const real* x, real* system) noexcept nogil:
        """Inputs that are absent, or so far beyond all earlier ones that their weights are rounding error."""
        cdef real* diagonal
        cdef Members out
        cdef Py_ssize_t j
        for j in range(s.p):
            diagonal = system + self.form.row_starts[j] + j
            out = above(self.idle * x[j] * x[j], diagonal[0])
            if tick.gappy:
                out |= above(tick.absent[j], 0)
            if out:
                diagonal[0] = only(out, 0, diagonal[0])

    cdef inline void correct(self, Shape s, const Block* block, const Tick* tick, Py_ssize_t first) noexcept nogil:
        cdef const real* z = block.scratch + self.room.solutions + first * s.p_padded
        cdef real* pulled = block.scratch + self.room.pulled
        cdef vec* product = <vec*>(block.scratch + self.room.product)
        cdef const System* system
        cdef const vec* variances
        cdef vec* candidate
        cdef real strength, data_weight = tick.notes.data_weight
        cdef Py_ssize_t c, j, width = s.m_padded // WIDTH
        for c in range(self.candidates):
            tick.now[self.row.leverages + c] = tick.now[self.row.distances + c] = each(0)
            if self.leaf_choice != NULL:
                fill(tick.now + self.row.candidates + c * s.m_padded, 0, s.m_padded)
        for c in range(self.count):
            system, strength = &self.systems[c], block.scratch[self.room.strengths + first + c]
            candidate = <vec*>(tick.now + self.row.candidates + system.candidate * s.m_padded)
            if self.leaf_choice == NULL:
                product = candidate
            if system.factor < 0:
                fill(<real*>product, 0, s.m_padded)
            else:
                combine_rows(<real*>product, z, self.cross(s, block, system.factor), False, s.p, s.m_padded, 2)
                if self.needs_leverage:
                    tick.now[self.row.leverages + system.candidate] += (
                        self.leverage(s, block, system.factor, z) * (system.share * data_weight * data_weight)
                    )
                if self.candidates > 1:
                    tick.now[self.row.distances + system.candidate] += (
                        dot(z, tick.now + self.row.inputs, s.p_padded)
                        * (block.scratch[self.room.rows + first + c] * (system.share / s.p))
                    )
            if self.pulls_by_variance or system.factor < 0:  # Q theta0 = A D[leaves]
                apply(&self.spread, z, s.k, pulled, s.m_padded)
                variances = <const vec*>(tick.variances + system.variances * s.nodes_padded + s.k_padded)
                for j in range(width):
                    product[j] = fused(strength * variances[j], (<vec*>pulled)[j], data_weight * product[j])
            elif self.pull != NULL:
                combine_rows(pulled, z, self.pull, True, s.p, s.m_padded, 2)
                add_scaled(<real*>product, each(1), pulled, s.m_padded)
            elif self.mint:
                for j in range(width):
                    product[j] *= data_weight
            if self.leaf_choice != NULL:
                for j in range(width):
                    candidate[j] = fused(entry(self.leaf_choice, c * width + j, True), product[j], candidate[j])
            z += s.p_padded

    cdef inline real leverage(self, Shape s, const Block* block, Py_ssize_t factor, const real* z) noexcept nogil:
        cdef vec* terms = <vec*>(block.scratch + self.room.inputs)
        cdef Py_ssize_t j
        combine_rows(<real*>terms, z, self.noise(s, block, factor), False, s.p, s.p_padded, 2)
        for j in range(s.p_padded // WIDTH):
            terms[j] *= (<const vec*>z)[j]
        return most(sum_of(<real*>terms, s.p_padded), 0)

    cdef void impute_inputs(self, const Block* block, const Tick* tick, Py_ssize_t first) noexcept nogil:
        """Keep each absent input as its expectation given the others, so that learning from it changes nothing."""
        cdef Py_ssize_t c, i, j, padded = self.form.padded, size = self.form.packed + padded
        cdef real* inputs = tick.now + self.row.inputs
        cdef const real* system
        cdef const real* z
        cdef Members lacking
        cdef real expected
        for i in range(self.form.p):
            lacking, expected = tick.issued & above(tick.absent[i], 0), each(0)
            if not lacking:
                continue
            for c in range(self.count):
                if self.systems[c].candidate:  # the first candidate's systems come first
                    break
                system = block.scratch + self.room.systems + (first + c) * size
                z = block.scratch + self.room.solutions + (first + c) * padded
                for j in range(self.form.p):
                    expected += self.systems[c].share * system[self.form.row_starts[max(i, j)] + min(i, j)] * z[j]
            inputs[i] = only(lacking, expected, inputs[i])

    cdef void project(self, const Block* block, const double* variances, const double* x, double* z) noexcept nogil:
        cdef Py_ssize_t packed = self.form.packed, padded = self.form.padded
        cdef real* prior = block.scratch + self.room.priors + self.variance_sets * packed
        cdef real* system = block.scratch + self.room.systems
        self.form_prior(self.shape, block, <const real*>variances, prior)
        copy(system, prior, packed)
        copy(system + packed, <const real*>x, padded)
        self.solve_systems(block, 1)
        copy(<real*>z, block.scratch + self.room.solutions, padded)
