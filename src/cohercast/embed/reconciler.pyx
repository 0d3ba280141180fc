"""The C-level tick. reconciler.pxd is the interface."""

from cohercast._kernels.engine cimport Core, Engine, is_refused, open_call, run_ticks
from cohercast._kernels.threads cimport claim, release
from cohercast._kernels.tick_types cimport ISSUE, OBSERVE, PREDICT, STEP, Call, Mode

from cohercast.reconciliation.online.reconciler import OnlineReconciler


def address(reconciler):
    """`attach` as an integer, for numba and ctypes."""
    return <size_t>attach(reconciler)


cdef Reconciler* attach(object reconciler) except NULL:
    if not isinstance(reconciler, OnlineReconciler):
        raise TypeError(f"expected an OnlineReconciler, not {type(reconciler).__name__}")
    cdef Engine engine = reconciler._engine
    if engine.core.regressors or engine.core.plans[0].option.windowed:
        raise ValueError("the C-level tick takes neither regressors nor a window")
    engine.core.started = True  # or a later call with regressors would replace this engine
    return <Reconciler*>&engine.core


cdef int tick(
    Core* core, Mode mode, const double* base, const double* observed, double* mean, double* variance, double* tail
) noexcept nogil:
    cdef Call call
    cdef int status = OK
    if core == NULL or (mode != OBSERVE and (base == NULL or mean == NULL)):
        return NULL_ARGUMENT
    if not claim(&core.busy):
        return BUSY
    open_call(core, &call, mode, base, observed, mean, variance, tail)
    if mode == ISSUE and core.issued:
        status = ALREADY_ISSUED
    elif is_refused(core, &call, 1):
        status = BAD_VALUE
    else:
        run_ticks(core, &call, 0, 1)
    release(&core.busy)
    return status


cdef int step(
    Reconciler* state, const double* base, const double* observed, double* mean, double* variance, double* tail
) noexcept nogil:
    return tick(<Core*>state, STEP, base, observed, mean, variance, tail)


cdef int observe(Reconciler* state, const double* observed) noexcept nogil:
    return tick(<Core*>state, OBSERVE, NULL, observed, NULL, NULL, NULL)


cdef int issue(Reconciler* state, const double* base, double* mean, double* variance, double* tail) noexcept nogil:
    return tick(<Core*>state, ISSUE, base, NULL, mean, variance, tail)


cdef int predict(Reconciler* state, const double* base, double* mean, double* variance, double* tail) noexcept nogil:
    return tick(<Core*>state, PREDICT, base, NULL, mean, variance, tail)
