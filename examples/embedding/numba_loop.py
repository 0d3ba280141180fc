"""The same two loops under numba, through the C functions that the .pxd modules export."""

from ctypes import CFUNCTYPE, c_int, c_ssize_t, c_void_p

import numba
import numpy as np
from numba.extending import get_cython_function_address

from cohercast.embed import reconciler, scorer

c_step = CFUNCTYPE(c_int, *[c_void_p] * 6)(get_cython_function_address("cohercast.embed.reconciler", "step"))
c_score = CFUNCTYPE(c_int, *[c_void_p] * 4, c_ssize_t, c_void_p)(
    get_cython_function_address("cohercast.embed.scorer", "score")
)
SCP, LUR, FIELDS = 2, 5, 10  # as in scorer.pxd


@numba.njit(nogil=True)
def _reconcile(state, base, observed):
    mean = np.empty_like(base)
    for t in range(len(base)):
        if c_step(state, base[t].ctypes.data, observed[t].ctypes.data, mean[t].ctypes.data, 0, 0):
            raise ValueError("the tick returned an error status")
    return mean


@numba.njit(nogil=True)
def _score(state, history, actual, forecast):
    out = np.empty((FIELDS, len(history)))
    if c_score(state, history.ctypes.data, actual.ctypes.data, forecast.ctypes.data, len(history), out.ctypes.data):
        raise ValueError("scoring returned an error status")
    return out[SCP], out[LUR]


def reconcile(model, base, observed):
    """Arrays must be contiguous float64: C sees only their addresses."""
    return _reconcile(reconciler.address(model), base, observed)


def score(history, actual, forecast):
    plan = scorer.Plan(history.shape[1])
    return _score(scorer.address(plan), history, actual, forecast)
