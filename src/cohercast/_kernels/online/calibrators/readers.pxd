cdef enum:
    KNOTS = 11
    TABLE_ROW = 12  # a level's knots, and the second moment of residual over scale


cdef class Reader:
    cdef readonly Py_ssize_t nodes, width  # of a row of means, and of its spread
    cdef readonly bint nonnegative

    cdef void quantiles(
        self, double p, const double* mean, const double* spread, double* out, Py_ssize_t rows
    ) noexcept nogil
    cdef void variances(self, const double* spread, double* out, Py_ssize_t rows) noexcept nogil
    cdef void tails(self, const double* spread, double* out, Py_ssize_t rows) noexcept nogil
