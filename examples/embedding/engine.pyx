# cython: language_level=3, boundscheck=False
"""A forecasting engine's inner loops, which reconcile and score without the GIL."""

from cohercast.embed cimport reconciler, scorer

import numpy as np

from cohercast.embed.scorer import Plan


def reconcile(model, const double[:, ::1] base, const double[:, ::1] observed):
    """Each tick's reconciled means. `model` is an OnlineReconciler, and learns as this runs."""
    cdef reconciler.Reconciler* state = reconciler.attach(model)
    cdef double[:, ::1] mean = np.empty_like(base)
    cdef Py_ssize_t t = 0
    cdef int status = reconciler.OK
    with nogil:
        while t < base.shape[0] and status == reconciler.OK:
            status = reconciler.step(state, &base[t, 0], &observed[t, 0], &mean[t, 0], NULL, NULL)
            t += 1
    if status != reconciler.OK:
        raise ValueError(f"status {status} at tick {t - 1}")
    return np.asarray(mean)


def score(const double[:, ::1] history, const double[:, ::1] actual, const double[:, ::1] forecast):
    """Each instance's (SCP, LUR)."""
    plan = Plan(history.shape[1])
    cdef scorer.Scorer* state = scorer.attach(plan)
    cdef double[:, ::1] out = np.empty((scorer.FIELDS, history.shape[0]))
    cdef int status
    with nogil:
        status = scorer.score(state, &history[0, 0], &actual[0, 0], &forecast[0, 0], history.shape[0], &out[0, 0])
    if status != scorer.OK:
        raise ValueError(f"status {status}")
    return np.asarray(out[<int>scorer.SCP]), np.asarray(out[<int>scorer.LUR])
