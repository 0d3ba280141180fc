# One tick of an OnlineReconciler, without the GIL and without allocating. See docs/embedding.md.
# Arrays are contiguous doubles, shaped as for OnlineReconciler.step. NaN marks a missing value.

cdef struct Reconciler  # opaque

cdef enum:
    OK = 0
    BAD_VALUE = 1  # an infinite or enormous input, or a probability outside (0, 1); nothing changed
    BUSY = 2  # another thread is using this reconciler; nothing changed
    ALREADY_ISSUED = 3  # issue() twice in one tick; nothing changed
    NULL_ARGUMENT = 4

# Needs the GIL. The result is valid while the Python object is alive, and shares its state.
cdef Reconciler* attach(object reconciler) except NULL

# `observed` may be NULL if nothing arrived. `variance` and `tail` (1 / degrees of freedom) may be NULL.
cdef int step(
    Reconciler* state, const double* base, const double* observed, double* mean, double* variance, double* tail
) noexcept nogil
cdef int observe(Reconciler* state, const double* observed) noexcept nogil
cdef int issue(Reconciler* state, const double* base, double* mean, double* variance, double* tail) noexcept nogil
cdef int predict(Reconciler* state, const double* base, double* mean, double* variance, double* tail) noexcept nogil

# Quantile p of each of the forecasts that step, issue or predict last returned; NaN before any. `out` is like `mean`.
cdef int quantile(Reconciler* state, double p, double* out) noexcept nogil
