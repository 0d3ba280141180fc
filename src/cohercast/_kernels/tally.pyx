"""Sums by cell, for summaries."""

from libc.math cimport isnan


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
