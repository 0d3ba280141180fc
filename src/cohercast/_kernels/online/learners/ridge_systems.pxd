# Each of a dense learner's systems gives a correction of the leaves, all by one formula:
#
#     z = (d K + s Q)^-1 x        correction = (d L + s Q theta0)' z        leverage = d^2 z' H z
#
# d is the data's weight and s the strength. sums.pxd has K, L and H.

from cohercast._kernels.linalg.systems cimport SystemLayout
from cohercast._kernels.linalg.operators cimport Operator, apply
from cohercast._kernels.linalg.vectors cimport add_scaled, combine_rows, copy, dot, entry, fill, sum_of
from cohercast._kernels.online.learners.sums cimport Sums, cross_of, gram_of, noise_of
from cohercast._kernels.online.stage cimport Block, Row, Shape, Stage, Tick
from cohercast._kernels.platform.lanes cimport vec
from cohercast._kernels.platform.members cimport (
    WIDTH, Members, above, each, fused, most, only, pick, real, real_root,
)


cdef struct System:  # as in reconciliation/online/candidates.py
    int factor, variances, candidate, grows
    double share


cdef struct RidgeScratch:
    Py_ssize_t systems, solutions, strengths, rows  # of the systems that wait to be solved together
    Py_ssize_t prior, overlaps, inputs, leaves, pulled, product


cdef struct RidgeSystems:
    Sums sums
    SystemLayout layout
    RidgeScratch scratch
    const System* systems
    const double* strengths  # horizons x systems
    const double* leaf_choice  # systems x leaves: 1 where the leaf takes that system's correction; or NULL
    const double* precision  # packed Q of a given prior, or NULL
    const double* pull  # p x leaves: Q theta0 of a given prior, or NULL
    Operator spread, overlap  # A', and the distinct sums that make up A D A'
    const int* overlap_positions  # the entries of packed A D A', the diagonal first, ...
    const int* overlap_sources  # ... and the output of `overlap` that each one equals
    Py_ssize_t overlap_entries, count, candidates, update_every
    double idle, largest_imputed
    bint mint, pulls_by_variance


cdef inline void describe(RidgeSystems* r, Stage stage, model, part, Py_ssize_t together) except *:
    """Fill `r`, with scratch for `together` systems."""
    cdef Shape s = stage.shape
    table, (overlap, positions, sources) = model.candidates, model.ridge_overlaps
    r.sums.at, r.sums.factors, r.sums.packed = model.offsets(part), len(table.forgetting), model.packed
    r.sums.forgetting, r.sums.whole_noise = <double*>stage.keep(table.forgetting), model.settings.intervals == "plain"
    r.layout = SystemLayout(s.p, s.p_padded, model.packed, <int*>stage.keep(model.row_starts))
    r.count, r.candidates = table.ridge_systems, table.ridges
    r.systems, r.strengths = <System*>stage.keep(table.systems), <double*>stage.keep(table.strengths[:, :r.count])
    r.leaf_choice = <double*>stage.keep(model.padded_columns(table.leaf_choice))
    r.precision, r.pull = <double*>stage.keep(model.precision), <double*>stage.keep(model.padded_columns(model.pull))
    r.spread, r.overlap, r.overlap_entries = stage.operator(model.spread), stage.operator(overlap), len(sources)
    r.overlap_positions, r.overlap_sources = <int*>stage.keep(positions), <int*>stage.keep(sources)
    r.idle, r.largest_imputed, r.update_every = table.idle, table.largest_imputed, model.settings.update_every
    r.mint, r.pulls_by_variance = table.mint, model.settings.prior == "variance"
    r.scratch = model.named_scratch(
        systems=together * (model.packed + s.p_padded), solutions=together * s.p_padded, strengths=together,
        rows=together, prior=model.packed * (r.precision == NULL), overlaps=r.overlap.outputs_padded,
        inputs=s.p_padded, leaves=s.m_padded, pulled=s.m_padded, product=s.m_padded,
    )


cdef inline real given_strength(
    const RidgeSystems* r, const Block* block, const Tick* tick, Py_ssize_t system
) noexcept nogil:
    cdef real strength = each(r.strengths[block.horizon * r.count + system])
    if r.mint:  # its intensity may be 1, so it scales both sides
        return (1.0 - tick.scalars.data_weight) * block.state[r.sums.at.rows + r.systems[system].factor]
    if r.systems[system].grows:
        strength *= real_root(most(tick.scalars.pending * (1.0 / r.update_every), 1))
    return strength


cdef inline void note_strength(
    const RidgeSystems* r, const Block* block, const Tick* tick, Py_ssize_t system, Py_ssize_t first, real strength
) noexcept nogil:
    """`first` is the place of this tick's first system among those that wait."""
    cdef real rows = block.state[r.sums.at.rows + r.systems[system].factor]
    block.scratch[r.scratch.strengths + first + system] = strength
    block.scratch[r.scratch.rows + first + system] = tick.scalars.data_weight * rows + strength


cdef inline real regressor_power(const RidgeSystems* r, const Block* block, Py_ssize_t i) noexcept nogil:
    """Input i's mean square."""
    cdef real rows = block.state[r.sums.at.rows]
    return pick(above(rows, 0), block.state[r.sums.at.gram + r.layout.row_starts[i] + i] / rows, 0)


cdef inline void form_prior(
    Shape s, const RidgeSystems* r, const Block* block, const real* variances, const real* powers
) noexcept nogil:
    """Packed D[aggregates] + A D[leaves] A', and then the regressors' `powers`, or their present ones if NULL.

    Its other entries are never written, and stay 0.
    """
    cdef real* overlaps = block.scratch + r.scratch.overlaps
    cdef real* prior = block.scratch + r.scratch.prior
    cdef Py_ssize_t i
    apply(&r.overlap, variances + s.k_padded, s.m_padded, overlaps, r.overlap.outputs_padded)
    for i in range(s.k):
        prior[r.overlap_positions[i]] = overlaps[r.overlap_sources[i]] + variances[i]
    for i in range(s.k, r.overlap_entries):
        prior[r.overlap_positions[i]] = overlaps[r.overlap_sources[i]]
    for i in range(s.k, s.p):
        prior[r.layout.row_starts[i] + i] = regressor_power(r, block, i) if powers == NULL else powers[i]


cdef inline real* form_matrix(
    Shape s, const RidgeSystems* r, const Block* block, const Tick* tick, Py_ssize_t system, Py_ssize_t first
) noexcept nogil:
    """d K + s Q, after `note_strength` and any `form_prior`."""
    cdef vec* matrix = <vec*>(block.scratch + r.scratch.systems + (first + system) * (r.layout.packed + s.p_padded))
    cdef const vec* gram = <const vec*>gram_of(&r.sums, block.state, r.systems[system].factor)
    cdef const vec* prior = <const vec*>(block.scratch + r.scratch.prior)
    cdef real strength = block.scratch[r.scratch.strengths + first + system], data_weight = tick.scalars.data_weight
    cdef Py_ssize_t j, width = r.layout.packed // WIDTH
    if r.precision != NULL:
        for j in range(width):
            matrix[j] = gram[j] + entry(r.precision, j, True)
    else:
        for j in range(width):
            matrix[j] = fused(strength, prior[j], data_weight * gram[j])
    return <real*>matrix


cdef inline void pose(Shape s, const RidgeSystems* r, const Tick* tick, const real* x, real* matrix) noexcept nogil:
    """Add x. Leave out inputs that are absent, or so far beyond all earlier ones that their weights are rounding."""
    cdef real* diagonal
    cdef Members out
    cdef Py_ssize_t j
    copy(matrix + r.layout.packed, x, s.p_padded)
    for j in range(s.p):
        diagonal = matrix + r.layout.row_starts[j] + j
        out = above(r.idle * x[j] * x[j], diagonal[0])
        if tick.gappy:
            out |= above(tick.absent[j], 0)
        if out:
            diagonal[0] = only(out, 0, diagonal[0])


cdef inline void correct(
    Shape s, const RidgeSystems* r, const Row* row, const Block* block, const Tick* tick, const real* variances,
    Py_ssize_t first,
) noexcept nogil:
    """From the solutions to the slot's candidates. `variances` are those of Q."""
    cdef const real* z = block.scratch + r.scratch.solutions + first * s.p_padded
    cdef real* pulled = block.scratch + r.scratch.pulled
    cdef vec* product = <vec*>(block.scratch + r.scratch.product)
    cdef const vec* leaves = <const vec*>(variances + s.k_padded)
    cdef const System* system
    cdef vec* candidate
    cdef real strength, data_weight = tick.scalars.data_weight
    cdef Py_ssize_t c, j, width = s.m_padded // WIDTH
    for c in range(r.candidates):
        tick.now[row.leverages + c] = tick.now[row.distances + c] = each(0)
        if r.leaf_choice != NULL:
            fill(tick.now + row.candidates + c * s.m_padded, 0, s.m_padded)
    for c in range(r.count):
        system, strength = &r.systems[c], block.scratch[r.scratch.strengths + first + c]
        candidate = <vec*>(tick.now + row.candidates + system.candidate * s.m_padded)
        if r.leaf_choice == NULL:
            product = candidate
        combine_rows(<real*>product, z, cross_of(s, &r.sums, block.state, system.factor), False, s.p, s.m_padded, 2)
        if r.sums.whole_noise:
            tick.now[row.leverages + system.candidate] += (
                leverage(s, r, block, system.factor, z) * (system.share * data_weight * data_weight)
            )
        if r.candidates > 1:
            tick.now[row.distances + system.candidate] += (
                dot(z, tick.now + row.inputs, s.p_padded)
                * (block.scratch[r.scratch.rows + first + c] * (system.share / s.p))
            )
        if r.pulls_by_variance:  # Q theta0 = A D[leaves]
            apply(&r.spread, z, s.k, pulled, s.m_padded)
            for j in range(width):
                product[j] = fused(strength * leaves[j], (<vec*>pulled)[j], data_weight * product[j])
        elif r.pull != NULL:
            combine_rows(pulled, z, r.pull, True, s.p, s.m_padded, 2)
            add_scaled(<real*>product, each(1), pulled, s.m_padded)
        elif r.mint:
            for j in range(width):
                product[j] *= data_weight
        if r.leaf_choice != NULL:
            for j in range(width):
                candidate[j] = fused(entry(r.leaf_choice, c * width + j, True), product[j], candidate[j])
        z += s.p_padded


cdef inline real leverage(
    Shape s, const RidgeSystems* r, const Block* block, Py_ssize_t factor, const real* z
) noexcept nogil:
    cdef vec* terms = <vec*>(block.scratch + r.scratch.inputs)
    cdef Py_ssize_t j
    combine_rows(<real*>terms, z, noise_of(s, &r.sums, block.state, factor), False, s.p, s.p_padded, 2)
    for j in range(s.p_padded // WIDTH):
        terms[j] *= (<const vec*>z)[j]
    return most(sum_of(<real*>terms, s.p_padded), 0)


cdef inline void impute_inputs(
    const RidgeSystems* r, const Block* block, const Tick* tick, real* inputs, Py_ssize_t first
) noexcept nogil:
    """Keep each absent input as its expectation given the others, so that learning from it changes nothing."""
    cdef Py_ssize_t c, i, j, padded = r.layout.padded, size = r.layout.packed + padded
    cdef const real* matrix
    cdef const real* z
    cdef Members lacking
    cdef real expected
    for i in range(r.layout.p):
        lacking, expected = tick.issued & above(tick.absent[i], 0), each(0)
        if not lacking:
            continue
        for c in range(r.count):
            if r.systems[c].candidate:  # the first candidate's systems come first
                break
            matrix = block.scratch + r.scratch.systems + (first + c) * size
            z = block.scratch + r.scratch.solutions + (first + c) * padded
            for j in range(r.layout.p):
                expected += r.systems[c].share * matrix[r.layout.row_starts[max(i, j)] + min(i, j)] * z[j]
        inputs[i] = only(lacking, expected, inputs[i])
