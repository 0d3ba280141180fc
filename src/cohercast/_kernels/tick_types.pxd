# The plain structs of the reconciliation tick. reconciliation/layout.py decides every size and offset.
#
# k aggregates, m leaves, p inputs (the k incoherences, then any regressors). Vectors are padded with
# zeros to a multiple of PAD doubles, whatever the lane width. A node vector is [aggregates | leaves],
# each part padded. A packed matrix holds the lower triangle row by row, each row padded.

cdef enum:
    PAD = 8

cdef enum PriorKind:
    GIVEN_PRIOR, BOTTOM_UP_PRIOR, VARIANCE_PRIOR

cdef enum Mode:  # what a call does with each tick
    STEP, OBSERVE, ISSUE, PREDICT

cdef enum Row:  # how much of a row of input exists
    EMPTY, COMPLETE, GAPS

cdef enum:  # entries of a model's counters
    MINT_DATA_WEIGHT, MINT_ROWS, MINT_SQUARED_ROWS, ROWS_SEEN, TUNING_ROWS, PENDING, SKIPPED_OBSERVATION
    WILD_STREAK, WILD_LAST, WILD_PEAK, WILD_TOLERANCE, GAPPY_ISSUES, ISSUES, LAST_OUTCOME_COMPLETE

cdef enum:  # entries of a queue slot's scalars
    SLOT_ROW, SLOT_ROW_VARIANCE, SLOT_INFLATION, SLOT_UNUSUAL


cdef struct Sizes:
    Py_ssize_t k, m, p
    Py_ssize_t k_padded, m_padded, p_padded
    Py_ssize_t packed  # doubles in a packed p x p matrix
    Py_ssize_t factors  # forgetting factors
    Py_ssize_t candidates  # factors x strengths
    Py_ssize_t levels
    Py_ssize_t period  # ticks that a leaf series spans; 1 unless temporal
    Py_ssize_t ticks_per_solve
    Py_ssize_t state, slot  # doubles in one model's state, and in one slot of its queue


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


cdef struct Tick:  # one model's tick, as it passes from stage to stage
    double* state
    double* slot
    const double* observed
    double* mean
    double* variance
    double* tail
    Py_ssize_t member
    Row outcome, issued
    bint on_schedule, learns
    bint unusual, past_unusual  # issued with gaps, in a stream where most forecasts are complete
    bint correlates  # an outcome with gaps that the correlations still learn from
    double pending  # forecasts awaiting their outcomes, whose errors therefore overlap
    long long rows_seen
    double surprise, weight, data_weight, row_variance, inflation, past_inflation
    double* error  # nodes: outcome less base, 0 where unknown
    double* known  # nodes, when the outcome has gaps: 0, or the factor that makes up for missing leaves
    double* residuals  # nodes: outcome less the reconciled forecast
    double* past_inputs
    double* base  # nodes: incoherences, then the leaves' forecasts, NaN where missing; in the end, the means
    double* inputs
    double* absent  # inputs, when the forecasts have gaps: 1 where missing
    double* leaf_mse
    double* strengths
    double* prior
    double* systems  # for each candidate, a packed matrix and its right-hand side
    double* solutions


cdef struct Workspace:  # one thread's scratch
    Tick[PAD] ticks
    double* systems  # of all the ticks, end to end
    double* solutions
    double* products  # candidates x [L'z | Hz]
    double* factor
    double* dense_factor
    double* overlaps
    double* scores
    double* nodes
    double* more_nodes
    double* variances
    double* tails
    double* correction


cdef struct Stream:  # a caller's array, with strides in doubles
    double* data
    Py_ssize_t per_tick, per_member


cdef struct Call:
    Mode mode
    void* owner  # the engine, for the window solver
    double* states
    double* queues
    long long clock  # ticks observed before the streams' first
    Py_ssize_t first_tick, last_tick, first_member, last_member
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
    void (*advance)(const Plan* plan, Workspace* work, const Call* call) noexcept nogil
    bint (*has_overflow)(const double* values, Py_ssize_t count) noexcept nogil
