"""Sums and counts by cell, for summaries."""

from libc.math cimport isnan


def add(double[:, :, ::1] cells, Py_ssize_t quantity, const Py_ssize_t[::1] cell_of, const double[:] values):
    """Add each value that is not NaN to cells[its cell, quantity] = (sum, count)."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(values.shape[0]):
            if not isnan(values[i]):
                cells[cell_of[i], quantity, 0] += values[i]
                cells[cell_of[i], quantity, 1] += 1
