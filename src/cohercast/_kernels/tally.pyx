"""Sums of errors and losses that leave out gaps, for summaries and `evaluate`."""

from libc.math cimport fabs, isnan

import numpy as np


def add(double[:, ::1] sums, const Py_ssize_t[::1] cell_of, const double[:] tops, const double[:] bottoms):
    """Add each pair that has no NaN to sums[its cell]."""
    cdef Py_ssize_t i
    if not tops.shape[0] == bottoms.shape[0] == cell_of.shape[0]:
        raise ValueError("a tally needs one pair of values for each instance")
    with nogil:
        for i in range(tops.shape[0]):
            if not (isnan(tops[i]) or isnan(bottoms[i])):
                sums[cell_of[i], 0] += tops[i]
                sums[cell_of[i], 1] += bottoms[i]


def add_pinball(
    double[::1] losses, const double[::1] outcomes, const double[::1] values, double scale, double q, double weight
):
    """Add this multiple of the pinball loss of `scale` times the values, as quantile q."""
    cdef Py_ssize_t i
    cdef double excess
    if not losses.shape[0] == outcomes.shape[0] == values.shape[0]:
        raise ValueError("a pinball loss needs one quantile for each outcome")
    with nogil:
        for i in range(losses.shape[0]):
            excess = scale * values[i] - outcomes[i]
            losses[i] += weight * (0.5 * fabs(excess) + (0.5 - q) * excess)


def known_sums(const double[:, ::1] values, const double[:, ::1] gaps):
    """(2, columns): each column's sum and count, of the values where `gaps` is not NaN."""
    cdef double[:, ::1] sums = np.zeros((2, values.shape[1]))
    cdef Py_ssize_t t, j
    cdef double value
    if gaps.shape[0] != values.shape[0] or gaps.shape[1] != values.shape[1]:
        raise ValueError("values and their gaps must have one shape")
    with nogil:
        for t in range(values.shape[0]):
            for j in range(values.shape[1]):
                value = values[t, j]
                sums[0, j] += value if gaps[t, j] == gaps[t, j] else 0.0
                sums[1, j] += 1.0 if gaps[t, j] == gaps[t, j] else 0.0
    return np.asarray(sums)


def trailing_squares(const double[:, ::1] errors, double forgetting, Py_ssize_t delay):
    """Each column's weighted mean square over the rows up to `delay` earlier, without NaNs."""
    cdef double[:, ::1] out = np.full((errors.shape[0], errors.shape[1]), np.nan), sums = np.zeros((2, errors.shape[1]))
    cdef Py_ssize_t t, j
    cdef double square
    with nogil:
        for t in range(errors.shape[0] - delay):
            for j in range(errors.shape[1]):
                square = errors[t, j] * errors[t, j]
                sums[0, j] = forgetting * sums[0, j] + (square if square == square else 0.0)
                sums[1, j] = forgetting * sums[1, j] + (1.0 if square == square else 0.0)
                out[t + delay, j] = sums[0, j] / sums[1, j]
    return np.asarray(out)
