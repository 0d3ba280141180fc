# Each level's quantiles of z, a residual over its scale. A knot rises when more of z lies above it than should, and
# falls otherwise, so that coverage corrects itself.

from libc.math cimport INFINITY, sqrt

from cohercast._kernels.linalg.operators cimport Operator
from cohercast._kernels.linalg.vectors cimport magnitude
from cohercast._kernels.online.calibrators.readers cimport KNOTS, TABLE_ROW
from cohercast._kernels.online.stage cimport Block
from cohercast._kernels.online.transfer cimport give_out
from cohercast._kernels.platform.lanes cimport LANES, any_above, larger, root, smaller, splat, vec, where_above
from cohercast._kernels.platform.members cimport fused, least, next_nodes, with_node


cdef enum:
    KNOT_ROW = 16  # a level's knots with their padding
    LOW_KNOT = 2  # where the 90% interval starts


cdef struct KnotRules:
    double forgetting, first_step, step_rows, least_step
    double margin, shortfall_margin, few_nodes  # widen knots that rest on few rows, or have lately held too little
    double largest_square  # of z, over its second moment


cdef struct KnotState:
    Py_ssize_t knots, knot_rows, widening, shortfall, second_moment, moment_weight


cdef struct Knots:
    KnotRules rule
    KnotState at
    Operator levels  # whose rows list their nodes
    const double* probabilities
    const double* step_sizes


cdef struct Tally:  # of one tick, by level
    double* count
    double* weight
    double* squares
    double* excess  # nodes outside the 90% interval
    double* above  # KNOT_ROW for each: nodes above each knot


cdef inline void learn_knots(
    const Knots* table, double* state, const double* z, const double* weights, double overlap, double trust,
    double* room,
) noexcept nogil:
    """z is NaN where it is not known, and `weights` 0. Those and `trust` are for its second moment."""
    cdef Py_ssize_t level, padded = table.levels.outputs_padded
    cdef Tally tally = Tally(room, room + padded, room + 2 * padded, room + 3 * padded, room + 5 * padded)
    cdef double* steps = room + 4 * padded
    for level in range(table.levels.outputs):
        count_level(table, state, level, z, weights, tally)
    for level in range(padded // LANES):
        (<vec*>steps)[level] = learn_levels(table, state, level, tally, sqrt(overlap), trust)
    for level in range(table.levels.outputs):
        move_knots(table, state + table.at.knots + level * KNOT_ROW, tally, level, steps[level])


cdef inline void count_level(
    const Knots* table, const double* state, Py_ssize_t level, const double* z, const double* weights, Tally tally
) noexcept nogil:
    cdef const vec* own = <const vec*>(state + table.at.knots + level * KNOT_ROW)
    cdef double* counts = tally.above + level * KNOT_ROW
    cdef double weight = 0, squares = 0, largest = table.rule.largest_square * state[table.at.second_moment + level]
    cdef vec[KNOT_ROW] knots, above
    cdef Py_ssize_t place, j, q, width = KNOTS // LANES + 1
    for q in range(width):
        knots[q], above[q] = own[q], splat(0)
    knots[width - 1] = with_node(knots[width - 1], KNOTS % LANES, -INFINITY)  # which counts the known
    for place in range(table.levels.starts[level], table.levels.starts[level + 1]):
        j = table.levels.columns[place]
        for q in range(width):
            above[q] = where_above(splat(z[j]), knots[q], above[q] + 1.0, above[q])
        weight, squares = weight + weights[j], squares + weights[j] * least(z[j] * z[j], largest)
    for q in range(width):
        (<vec*>counts)[q] = above[q]
    tally.count[level], tally.weight[level], tally.squares[level] = counts[KNOTS], weight, squares
    tally.excess[level] = counts[KNOTS] - (counts[LOW_KNOT] - counts[KNOTS - 1 - LOW_KNOT])


cdef inline vec learn_levels(
    const Knots* table, double* state, Py_ssize_t j, Tally tally, double root_overlap, double trust
) noexcept nogil:
    """Update vector j of the levels, and return their knots' steps for each node that is known."""
    cdef const KnotRules* rule = &table.rule
    cdef vec* rows = <vec*>(state + table.at.knot_rows) + j
    cdef vec* moment = <vec*>(state + table.at.second_moment) + j
    cdef vec* usual_weight = <vec*>(state + table.at.moment_weight) + j
    cdef vec* shortfall = <vec*>(state + table.at.shortfall) + j
    cdef vec* widening = <vec*>(state + table.at.widening) + j
    cdef vec zero = splat(0), count = (<vec*>tally.count)[j], weight = (<vec*>tally.weight)[j]
    cdef vec share = where_above(count, zero, splat(1) / count, zero)
    rows[0] += smaller(count, splat(1))
    cdef vec newest_share = splat(1) / (rows[0] + rule.step_rows), root_share = root(newest_share)
    cdef vec gain = where_above(count, zero, larger(newest_share, splat(1 - rule.forgetting)), zero)
    usual_weight[0] += trust * gain * share * (weight - count * usual_weight[0])
    moment[0] += trust * gain * share * ((<vec*>tally.squares)[j] - weight * moment[0]) / usual_weight[0]

    cdef vec excess = (<vec*>tally.excess)[j] * share - 2 * table.probabilities[LOW_KNOT]
    excess *= larger(1.0 - rule.few_nodes * share, zero)  # among a few, misses are mostly chance
    shortfall[0] += gain * (excess - shortfall[0])
    widening[0] = where_above(
        count, zero, 1.0 + rule.margin * root_overlap * root_share + rule.shortfall_margin * larger(shortfall[0], zero),
        widening[0],
    )
    return larger(rule.first_step * root_share, splat(rule.least_step)) * share * (1 / root_overlap)


cdef inline void move_knots(const Knots* table, double* row, Tally tally, Py_ssize_t level, double step) noexcept nogil:
    cdef const vec* above = <const vec*>(tally.above + level * KNOT_ROW)
    cdef vec[KNOT_ROW] knots
    cdef vec miss, crossing = splat(0)
    cdef Py_ssize_t q, width = KNOTS // LANES + 1
    for q in range(width):
        miss = fused(tally.count[level], (<const vec*>table.probabilities)[q] - 1.0, above[q])
        miss *= step * (<const vec*>table.step_sizes)[q]
        (<vec*>row)[q] = knots[q] = fused(larger(magnitude((<vec*>row)[q]), splat(1)), miss, (<vec*>row)[q])
    knots[width] = splat(0)
    for q in range(width):  # the padding has no probability, and the last knot nothing to cross
        miss = next_nodes((<const vec*>table.probabilities)[q], (<const vec*>table.probabilities)[q + 1])
        crossing = larger(crossing, miss * (knots[q] - next_nodes(knots[q], knots[q + 1])))
    if any_above(crossing, splat(0)):
        sort_knots(row)


cdef inline void sort_knots(double* knots) noexcept nogil:
    """By insertion, since they seldom cross."""
    cdef Py_ssize_t i, j
    for i in range(1, KNOTS):
        j = i
        while j and knots[j] < knots[j - 1]:
            knots[j - 1], knots[j] = knots[j], knots[j - 1]
            j -= 1


cdef inline void write_knots(const Knots* table, const Block* block, double* target) noexcept nogil:
    """The table that KnotReader takes."""
    cdef vec[KNOT_ROW] widened
    cdef Py_ssize_t q, level
    for level in range(table.levels.outputs):
        for q in range((KNOTS + LANES - 1) // LANES):
            widened[q] = (<vec*>(block.state + table.at.knots + level * KNOT_ROW))[q]
            widened[q] *= block.state[table.at.widening + level]
        give_out(target + level * TABLE_ROW, 0, block, <double*>widened, KNOTS)
        target[level * TABLE_ROW + KNOTS] = block.state[table.at.second_moment + level]
