# A tick is a list of stages. Each takes a block of consecutive ticks in order before the next one starts, which
# lets the processor overlap ticks. A stage owns its constants, its part of the state and its scratch, and meets the
# others only through the structs below. reconciliation/online/schema.py chooses the stages and lays out their state.
#
# k aggregates, m leaves, p inputs (the k incoherences, then any regressors). Arrays are padded with zeros to a
# multiple of PAD. A node array is [aggregates | leaves], each part padded. Sizes and offsets count reals.

from cohercast._kernels.linalg.operators cimport Operator
from cohercast._kernels.platform.members cimport Members, real


cdef extern from *:
    const double LARGEST_VALUE "1e60"  # fourth powers must not overflow

cdef enum Mode:  # what a call does with each tick
    STEP, OBSERVE, ISSUE, PREDICT

cdef enum:  # how much of a row of forecasts exists
    EMPTY, COMPLETE, GAPPY

cdef enum:  # the sets in Tick.variances; without the guard there is only the first
    PAST_ERRORS, TOP_DOWN, SIZE_AWARE

cdef enum:
    LONGEST_BLOCK = 8


cdef struct Shape:
    Py_ssize_t k, m, p
    Py_ssize_t k_padded, m_padded, p_padded, nodes_padded
    Py_ssize_t period  # ticks that a leaf series spans; 1 unless temporal


cdef struct Row:  # where stages leave what others need in a slot, which keeps one tick until its outcome arrives
    Py_ssize_t status, row_variance
    Py_ssize_t unusual  # 1 if issued with gaps, in a stream where most forecasts are complete
    Py_ssize_t base  # nodes: NaN where missing, and above a missing leaf
    Py_ssize_t inputs
    Py_ssize_t candidates  # each one's correction of the leaves, ...
    Py_ssize_t leverages  # ... z' H z, the share that its weights' error adds to the variance, ...
    Py_ssize_t distances  # ... and how far the inputs lie outside those that it learned from, 1 being usual
    Py_ssize_t correction, leverage  # what was applied; the same places as the above if nothing comes between


cdef struct Scalars:  # of a tick
    real pending  # forecasts awaiting their outcomes, whose errors therefore overlap
    real weight, decay  # of the row that is learned from, and of all earlier ones beyond their forgetting
    real data_weight  # of K and L against the prior; 1 except for MinT


cdef struct Tick:
    real* now  # the slot of this tick's forecasts
    const real* due  # the slot of those whose outcome arrives
    long long clock
    Py_ssize_t index  # in the call
    Members answered, unanswered_somewhere  # have some of an outcome; have less than all of one
    Members learns  # have an outcome that the weights learn from
    Members issued, gappy  # have some of a row of forecasts; have less than all of one
    Scalars* scalars
    real* error  # nodes: outcome less base, 0 where unknown
    real* known  # nodes, when an outcome has gaps: 0, or the factor that makes up for missing leaves
    real* target  # nodes: the errors that the weights learn from
    real* absent  # inputs, when forecasts have gaps: 1 where missing
    real* variances  # sets of nodes: of the base errors, as the candidates' priors take them
    real* node_weights  # nodes: give each level's usual squared error the same total
    real* mean  # nodes


cdef struct Stream:  # a caller's array of (ticks, members, [horizons,] values), with strides in doubles
    double* data
    Py_ssize_t per_tick, per_member, per_horizon


cdef struct Call:
    Mode mode
    Stream base, observed, regressors, row_variance
    Stream stated  # the base model's own scales below and above its forecasts
    Stream mean, spread  # the calibrator's Reader gives the form of a spread
    unsigned char* skipped  # ticks x members; NULL unless a fleet
    Py_ssize_t members


cdef struct Block:  # some ticks of one horizon of one group of members
    const Call* call
    Tick* ticks
    Py_ssize_t count
    Py_ssize_t member, members  # the group's first, and how many it has: a fleet's last group may have spare lanes
    Py_ssize_t horizon, delay
    real* state
    real* scratch
    unsigned callers_mode  # of floating point; stages run with subnormals flushed


cdef class Stage:
    cdef Shape shape
    cdef Row row
    cdef Operator aggregate
    cdef const int* order  # the caller's position of each node, or NULL
    cdef list kept
    cdef public object failure  # raised once the block is done

    cdef void* keep(self, array) except? NULL
    cdef Operator operator(self, matrix) except *
    cdef void run(self, const Block* block) noexcept nogil


cdef class InputStage(Stage):
    cdef bint refuses(self, const Call* call, Py_ssize_t ticks) noexcept nogil


cdef class Projector(Stage):
    cdef void project(self, const Block* block, const double* variances, const double* x, double* z) noexcept nogil


cdef inline double* locate(const Stream* stream, const Block* block, const Tick* tick) noexcept nogil:
    if stream.data == NULL:
        return NULL
    return (
        stream.data + tick.index * stream.per_tick + block.member * stream.per_member
        + block.horizon * stream.per_horizon
    )
