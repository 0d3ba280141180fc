# Scoring without the GIL and without allocating. See docs/embedding.md.

cdef struct Scorer  # opaque

cdef enum:
    OK = 0
    BAD_VALUE = 1  # an infinite or enormous input; only its own instance's scores are spoiled
    BUSY = 2  # another thread is using this scorer; give each thread its own
    BAD_ARGUMENT = 4  # a NULL pointer or a negative count

cdef enum:  # the rows of `out`; the last six only with a forecast
    COHERENT_SHARE, MSE_BOUND, SCP, VARIANCE, MSE, LUR, USED_SHARE, BIAS, GAIN_PHASE_ERROR, REMOVED_SHARE, FIELDS

# Needs the GIL. Takes a cohercast.embed.scorer.Plan, and is valid while that is alive.
cdef Scorer* attach(object plan) except NULL

# Inputs are contiguous (count, length) doubles, and `forecast` may be NULL. `out` is (FIELDS, count).
cdef int score(
    Scorer* state, const double* history, const double* actual, const double* forecast, Py_ssize_t count, double* out
) noexcept nogil
