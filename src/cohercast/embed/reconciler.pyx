"""The C-level tick. reconciler.pxd is the interface."""

cimport cython
from libc.string cimport memcpy

from cohercast._kernels.online.engine cimport Engine
from cohercast._kernels.online.stage cimport ISSUE, OBSERVE, PREDICT, STEP, Call, Mode
from cohercast._kernels.platform.threads cimport claim, release

import numpy as np

from cohercast.reconciliation.online.reconciler import OnlineReconciler


@cython.final
cdef class Handle:
    """What a Reconciler* points to: the engine, and its latest forecasts."""

    cdef Engine engine
    cdef double[::1] mean, spread
    cdef unsigned char[::1] skipped
    cdef Py_ssize_t rows

    def __init__(self, Engine engine):
        self.engine, self.rows = engine, engine.members * engine.horizons
        self.mean = np.full(self.rows * engine.reader.nodes, np.nan)
        self.spread, self.skipped = np.zeros(self.rows * engine.reader.width), np.zeros(engine.members, np.uint8)

    cdef int tick(
        self, Mode mode, const double* base, const double* observed, double* mean, double* variance, double* tail
    ) noexcept nogil:
        cdef Call call
        cdef int status = OK
        if not claim(&self.engine.busy):
            return BUSY
        self.engine.open_call(&call, mode, base, observed, &self.mean[0], &self.spread[0])
        call.skipped = &self.skipped[0] if self.engine.fleet else NULL
        if mode == ISSUE and self.engine.issued:
            status = ALREADY_ISSUED
        elif not self.engine.fleet and self.engine.source.refuses(&call, 1):
            status = BAD_VALUE
        else:
            self.engine.run_ticks(&call, 0, 1)
            if mean != NULL:
                memcpy(mean, call.mean.data, self.mean.shape[0] * sizeof(double))
            if variance != NULL:
                self.engine.reader.variances(call.spread.data, variance, self.rows)
            if tail != NULL:
                self.engine.reader.tails(call.spread.data, tail, self.rows)
        release(&self.engine.busy)
        return status

    cdef int quantile(self, double p, double* out) noexcept nogil:
        if not 0 < p < 1:
            return BAD_VALUE
        if not claim(&self.engine.busy):
            return BUSY
        self.engine.reader.quantiles(p, &self.mean[0], &self.spread[0], out, self.rows)
        release(&self.engine.busy)
        return OK


def address(reconciler):
    """`attach` as an integer, for numba and ctypes."""
    return <size_t>attach(reconciler)


cdef Reconciler* attach(object reconciler) except NULL:
    if not isinstance(reconciler, OnlineReconciler):
        raise TypeError(f"expected an OnlineReconciler, not {type(reconciler).__name__}")
    cdef Engine engine = reconciler._engine
    if engine.shape.p > engine.shape.k or engine.calls_python or reconciler.settings.fixed:
        raise ValueError("the C-level tick takes neither regressors, fixed nodes nor a window that is solved in Python")
    if engine.handle is None:
        with engine:
            engine.handle = engine.handle or Handle(engine)
    return <Reconciler*><void*>engine.handle


cdef int tick(
    Reconciler* state, Mode mode, const double* base, const double* observed,
    double* mean, double* variance, double* tail,
) noexcept nogil:
    if state == NULL or (mode != OBSERVE and (base == NULL or mean == NULL)):
        return NULL_ARGUMENT
    return (<Handle><void*>state).tick(mode, base, observed, mean, variance, tail)


cdef int step(
    Reconciler* state, const double* base, const double* observed, double* mean, double* variance, double* tail
) noexcept nogil:
    return tick(state, STEP, base, observed, mean, variance, tail)


cdef int observe(Reconciler* state, const double* observed) noexcept nogil:
    return tick(state, OBSERVE, NULL, observed, NULL, NULL, NULL)


cdef int issue(Reconciler* state, const double* base, double* mean, double* variance, double* tail) noexcept nogil:
    return tick(state, ISSUE, base, NULL, mean, variance, tail)


cdef int predict(Reconciler* state, const double* base, double* mean, double* variance, double* tail) noexcept nogil:
    return tick(state, PREDICT, base, NULL, mean, variance, tail)


cdef int quantile(Reconciler* state, double p, double* out) noexcept nogil:
    return NULL_ARGUMENT if state == NULL or out == NULL else (<Handle><void*>state).quantile(p, out)
