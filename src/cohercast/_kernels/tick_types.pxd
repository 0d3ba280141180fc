# The plain structs of the reconciliation tick. reconciliation/layout.py decides every size and offset.
#
# k aggregates, m leaves, p inputs (the k incoherences, then any regressors). Arrays are padded with
# zeros to a multiple of PAD, whatever the lane width. A node array is [aggregates | leaves], each part
# padded. A packed matrix holds the lower triangle row by row, each row padded. Sizes count reals.

from cohercast._kernels.arena cimport Arena
from cohercast._kernels.members cimport PAD, Members, real


cdef enum PriorKind:
    GIVEN_PRIOR, BOTTOM_UP_PRIOR, VARIANCE_PRIOR

cdef enum Mode:  # what a call does with each tick
    STEP, OBSERVE, ISSUE, PREDICT

cdef enum:  # how much of a queued row of forecasts exists
    EMPTY, COMPLETE, GAPS

cdef enum:  # entries of a model's counters
    MINT_DATA_WEIGHT, MINT_ROWS, MINT_SQUARED_ROWS, ROWS_SEEN, TUNING_ROWS, PENDING, SKIPPED_OBSERVATION
    WILD_STREAK, WILD_LAST, WILD_PEAK, WILD_TOLERANCE, GAPPY_ISSUES, ISSUES, LAST_OUTCOME_COMPLETE

cdef enum:  # entries of a queue slot's scalars
    SLOT_ROW, SLOT_ROW_VARIANCE, SLOT_INFLATION, SLOT_UNUSUAL


cdef struct Sizes:
    Py_ssize_t k, m, p
    Py_ssize_t k_padded, m_padded, p_padded
    Py_ssize_t packed  # of a packed p x p matrix
    Py_ssize_t factors  # forgetting factors
    Py_ssize_t candidates  # factors x strengths
    Py_ssize_t levels
    Py_ssize_t period  # ticks that a leaf series spans; 1 unless temporal
    Py_ssize_t ticks_per_solve
    Py_ssize_t state, slot  # of one model's state, and of one slot of its queue


cdef struct StateOffsets:
    Py_ssize_t counters, rows, gram, cross, window
    Py_ssize_t base_mse, base_mse_weight
    Py_ssize_t variance, recent_variance, deviation, variance_weight  # end to end
    Py_ssize_t correlation
    Py_ssize_t loss, mixture, shares
    Py_ssize_t moments, squared_moments
    Py_ssize_t missed, gap_trackers  # these come last, and are not touched while there are no gaps


cdef struct SlotOffsets:
    Py_ssize_t scalars, base, inputs, correction, candidates


cdef struct Options:
    int prior
    bint tuned, mint, nonnegative, full_covariance, fleet, lapack, windowed
    Py_ssize_t delay, update_every
    double scale_forgetting, variance_forgetting
    double probation  # wild rows in a row that make a lasting change


cdef struct Operator:  # a matrix, as compressed sparse rows and, where that is faster, dense and transposed
    Py_ssize_t inputs, outputs, outputs_padded
    const double* dense
    const int* starts
    const int* columns
    const double* values


cdef struct Tick:  # one group's tick, as it passes from stage to stage; reals first, to align them
    real pending  # forecasts awaiting their outcomes, whose errors therefore overlap
    real rows_seen, surprise, weight, data_weight, row_variance, inflation, past_inflation
    real* state
    real* slot
    const real* observed
    double* mean
    double* variance
    double* tail
    Py_ssize_t member, members  # the group's first, and how many it has: a fleet's last group may have spare lanes
    bint on_schedule
    Members answered, unanswered_somewhere  # have some of an outcome; have less than all of one
    Members issued, gappy  # have some of a row of forecasts; have less than all of one
    Members learns
    Members unusual, past_unusual  # issued with gaps, in a stream where most forecasts are complete
    Members correlates  # have an outcome that the correlations learn from
    real* error  # nodes: outcome less base, 0 where unknown
    real* known  # nodes, when an outcome has gaps: 0, or the factor that makes up for missing leaves
    real* residuals  # nodes: outcome less the reconciled forecast
    real* past_inputs
    real* base  # nodes: incoherences, then the leaves' forecasts, NaN where missing; in the end, the means
    real* inputs
    real* absent  # inputs, when forecasts have gaps: 1 where missing
    real* leaf_mse
    real* strengths
    real* prior
    real* systems  # for each candidate, a packed matrix and its right-hand side
    real* solutions


cdef struct Span:
    const char* start
    const char* end


cdef struct Workspace:  # one thread's scratch
    Tick[PAD] ticks
    Span wanted_state  # memory that the next tick will need
    Span[6] wanted
    Span* next_wanted
    Span* last_wanted
    real* systems  # of all the ticks, end to end
    real* solutions
    real* products  # candidates x [L'z | Hz]
    real* leverages
    real* factor
    double* dense_factor
    real* overlaps
    real* scores
    real* mixture
    real* nodes
    real* more_nodes
    real* variances
    real* tails
    real* correction
    real* observed
    real* regressors


cdef struct Stream:  # a caller's array, with strides in doubles
    double* data
    Py_ssize_t per_tick, per_member


cdef struct Call:
    Mode mode
    void* owner  # the engine, for the window solver
    double* states
    double* queues
    long long clock  # ticks observed before the streams' first
    Py_ssize_t first_tick, last_tick, first_group, last_group
    Py_ssize_t horizon, horizons
    Stream base, observed, regressors, row_variance, mean, variance, tail
    unsigned char* skipped  # ticks x members
    Py_ssize_t members


cdef struct Plan:  # one horizon's constants
    const Plan* stored  # this plan's own address; see advance_small
    Sizes size
    StateOffsets at
    SlotOffsets slot_at
    Options option
    Operator aggregate, spread, coverage, overlap
    const double* forgetting
    const double* strengths
    const double* barred  # candidates x leaves: a penalty where the leaf may not use the candidate
    const double* precision  # packed Q of a given prior
    const double* pull  # p x leaves: Q theta0 of a given prior, or NULL
    const int* row_starts  # where each row of a packed matrix starts, then the right-hand side, then spare rows
    const int* overlap_positions  # the entries of packed A D A' ...
    const int* overlap_sources  # ... and the output of `overlap` that each one equals
    Py_ssize_t overlap_entries
    const int* level  # of each node
    const int* order  # the caller's position of each node, or NULL
    # With a window, K, L and H do not exist: this learns the row and fills the solutions and products.
    void (*window_solver)(const Call* call, Workspace* work, Tick* tick, bint enqueue) noexcept nogil


cdef struct TickKernel:
    Py_ssize_t group
    Workspace* (*carve)(const Plan* plan, Arena* arena) noexcept nogil
    void (*advance)(const Plan* plan, Workspace* work, const Call* call) noexcept nogil
    bint (*has_overflow)(const double* values, Py_ssize_t count) noexcept nogil
