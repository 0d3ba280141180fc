# Each level's quantiles of z, a residual over its scale. A knot rises when more of z lies above it than should, and
# falls otherwise, so that coverage corrects itself.

from libc.math cimport sqrt

from cohercast._kernels.linalg.vectors cimport Operator, magnitude
from cohercast._kernels.online.calibrators.readers cimport KNOTS, TABLE_ROW
from cohercast._kernels.online.stage cimport Block
from cohercast._kernels.online.transfer cimport give_out
from cohercast._kernels.platform.lanes cimport LANES, larger, splat, vec, where_above
from cohercast._kernels.platform.members cimport fused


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


cdef inline void learn_knots(
    const Knots* table, double* state, const double* z, const double* weights, double overlap, double trust
) noexcept nogil:
    """z is NaN where it is not known. `weights` and `trust` are for its second moment."""
    cdef const KnotRules* rule = &table.rule
    cdef double* moment = state + table.at.second_moment
    cdef double* usual_weight = state + table.at.moment_weight
    cdef double* shortfall = state + table.at.shortfall
    cdef double count, weight, squares, newest_share, gain, excess, step, root_overlap = sqrt(overlap)
    cdef Py_ssize_t level, place, j, q, width = (KNOTS + LANES - 1) // LANES
    cdef vec[KNOT_ROW] above
    cdef vec* knots
    cdef vec miss
    for level in range(table.levels.outputs):
        knots = <vec*>(state + table.at.knots + level * KNOT_ROW)
        count = weight = squares = 0
        for q in range(width):
            above[q] = splat(0)
        for place in range(table.levels.starts[level], table.levels.starts[level + 1]):
            j = table.levels.columns[place]
            for q in range(width):
                above[q] += where_above(splat(z[j]), knots[q], splat(1), splat(0))
            if z[j] == z[j]:
                count, weight = count + 1, weight + weights[j]
                squares += weights[j] * min(z[j] * z[j], rule.largest_square * moment[level])
        if count == 0:
            continue
        state[table.at.knot_rows + level] += 1
        newest_share = 1 / (state[table.at.knot_rows + level] + rule.step_rows)
        gain = max(newest_share, 1 - rule.forgetting)
        usual_weight[level] += trust * gain / count * (weight - count * usual_weight[level])
        moment[level] += trust * gain / count * (squares - weight * moment[level]) / usual_weight[level]

        excess = 1 - ((<double*>above)[LOW_KNOT] - (<double*>above)[KNOTS - 1 - LOW_KNOT]) / count
        excess -= 2 * table.probabilities[LOW_KNOT]
        excess *= max(1 - rule.few_nodes / count, 0)  # among a few, misses are mostly chance
        shortfall[level] += gain * (excess - shortfall[level])
        state[table.at.widening + level] = (
            1 + rule.margin * sqrt(newest_share) * root_overlap + rule.shortfall_margin * max(shortfall[level], 0)
        )

        step = max(rule.first_step * sqrt(newest_share), rule.least_step) / root_overlap
        for q in range(width):
            miss = fused(above[q], 1 / count, (<const vec*>table.probabilities)[q] - 1.0)
            miss *= step * (<const vec*>table.step_sizes)[q]
            knots[q] = fused(larger(magnitude(knots[q]), splat(1)), miss, knots[q])
        sort_knots(<double*>knots)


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
