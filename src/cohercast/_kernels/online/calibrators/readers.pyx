"""A calibrator describes each tick by a row of numbers, its spread. A reader turns those into what users ask for."""

cimport cython
from libc.math cimport INFINITY, M_PI, M_SQRT1_2, atan2, copysign, erfc, exp, fabs, log, pow, sin, sqrt
from libc.string cimport memcpy, memset

import numpy as np

cdef double[KNOTS] probabilities = [0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975, 0.995]
cdef double LIGHTEST_TAIL = 0.01, HEAVIEST_TAIL = 0.4  # 1 / degrees of freedom; the variance must exist
PROBABILITIES = tuple(probabilities)


cpdef double t4_quantile(double p) noexcept nogil:
    """Of Student's t with four degrees of freedom, whose mean absolute value is 1."""
    cdef double cosine = 2 * sqrt(p * (1 - p)), third = atan2(2 * p - 1, cosine) / 3
    return (-2 if p < 0.5 else 2) * sqrt(2 * sin(2 * third) * sin(third) / cosine)


cdef double normal_quantile(double p) noexcept nogil:
    """By Newton's method on the logarithm of the tail, which converges from above."""
    cdef double tail = min(p, 1 - p), z = sqrt(-2 * log(2 * tail)), beyond
    cdef int _
    for _ in range(6):
        beyond = erfc(z * M_SQRT1_2) / 2
        if beyond > 0:
            z += log(beyond / tail) * sqrt(2 * M_PI) * exp(z * z / 2 + log(beyond))
    return -z if p < 0.5 else z


cdef class Reader:
    """For a spread that is each node's Gaussian variance."""

    def __init__(self, Py_ssize_t nodes, bint nonnegative):
        self.nodes, self.width, self.nonnegative = nodes, nodes, nonnegative

    def __reduce__(self):
        return Reader, (self.nodes, self.nonnegative)

    def quantile(self, double p, mean, spread):
        cdef const double[:, ::1] means = as_rows(mean, self.nodes), spreads = as_rows(spread, self.width)
        cdef double[:, ::1] out = np.empty_like(means)
        if len(means) != len(spreads):
            raise ValueError(f"there are {len(means)} rows of means, but {len(spreads)} of spreads")
        if len(out):
            with nogil:
                self.quantiles(p, &means[0, 0], &spreads[0, 0], &out[0, 0], out.shape[0])
        return np.asarray(out).reshape(mean.shape)

    def variance(self, spread):
        return spread if type(self) is Reader else self._describe(spread, False)

    def tail(self, spread):
        return self._describe(spread, True)

    def _describe(self, spread, bint tails):
        cdef const double[:, ::1] spreads = as_rows(spread, self.width)
        cdef double[:, ::1] out = np.empty((len(spreads), self.nodes))
        if len(out) and tails:
            self.tails(&spreads[0, 0], &out[0, 0], len(out))
        elif len(out):
            self.variances(&spreads[0, 0], &out[0, 0], len(out))
        return np.asarray(out).reshape(*spread.shape[:spread.ndim - 1], self.nodes)

    cdef void quantiles(
        self, double p, const double* mean, const double* spread, double* out, Py_ssize_t rows
    ) noexcept nogil:
        cdef double z = normal_quantile(p), lowest = 0 if self.nonnegative else -INFINITY
        cdef Py_ssize_t j
        for j in range(rows * self.nodes):
            out[j] = at_least(lowest, mean[j] + z * sqrt(spread[j]))

    cdef void variances(self, const double* spread, double* out, Py_ssize_t rows) noexcept nogil:
        memcpy(out, spread, rows * self.nodes * sizeof(double))

    cdef void tails(self, const double* spread, double* out, Py_ssize_t rows) noexcept nogil:
        memset(out, 0, rows * self.nodes * sizeof(double))


@cython.final
cdef class KnotReader(Reader):
    """For a spread that is each node's scale below, its scale above, and then a table row for each level.

    The scale below is negated where the node can be negative.
    """

    cdef const Py_ssize_t[::1] level
    cdef const Py_ssize_t[::1] run_starts  # of nodes of one level, and then their count

    def __init__(self, level, bint nonnegative):
        super().__init__(len(level), nonnegative)
        self.level, self.width = level, 2 * len(level) + TABLE_ROW * (level.max() + 1)
        self.run_starts = np.flatnonzero(np.diff(level, prepend=-1, append=-1))

    def __reduce__(self):
        return KnotReader, (np.asarray(self.level), self.nonnegative)

    cdef void quantiles(
        self, double p, const double* mean, const double* spread, double* out, Py_ssize_t rows
    ) noexcept nogil:
        """Between knots, linear in a t's quantile. Beyond them, a power of p that follows the level's tail."""
        cdef Py_ssize_t j, _, run, nodes = self.nodes, knot = 0
        cdef double outermost = probabilities[0], next_in = probabilities[1], beyond = min(p, 1 - p)
        cdef double z, tail, share, unbounded = 0 if self.nonnegative else INFINITY
        cdef const double* table
        cdef const double* scales
        while knot < KNOTS - 2 and p >= probabilities[knot + 1]:
            knot += 1
        share = t4_quantile(probabilities[knot])
        share = (t4_quantile(p) - share) / (t4_quantile(probabilities[knot + 1]) - share)
        for _ in range(rows):
            for run in range(self.run_starts.shape[0] - 1):
                table = spread + 2 * nodes + self.level[self.run_starts[run]] * TABLE_ROW
                if beyond < outermost:
                    tail = tail_of(table)
                    share = (pow(outermost / beyond, tail) - 1) / (1 - pow(outermost / next_in, tail))
                    share = -share if p < 0.5 else 1 + share
                z = table[knot] + share * (table[knot + 1] - table[knot])
                scales = spread if z < 0 else spread + nodes
                for j in range(self.run_starts[run], self.run_starts[run + 1]):  # no branch, so it is vectorised
                    out[j] = at_least(min(copysign(unbounded, spread[j]), 0), mean[j] + z * fabs(scales[j]))
            mean, spread, out = mean + nodes, spread + self.width, out + nodes

    cdef void variances(self, const double* spread, double* out, Py_ssize_t rows) noexcept nogil:
        cdef Py_ssize_t j, _, nodes = self.nodes
        for _ in range(rows):
            for j in range(nodes):
                out[j] = (spread[j] ** 2 + spread[nodes + j] ** 2) / 2
                out[j] *= spread[2 * nodes + self.level[j] * TABLE_ROW + KNOTS]
            spread, out = spread + self.width, out + nodes

    cdef void tails(self, const double* spread, double* out, Py_ssize_t rows) noexcept nogil:
        cdef Py_ssize_t j, _
        for _ in range(rows):
            for j in range(self.nodes):
                if j and self.level[j] == self.level[j - 1]:
                    out[j] = out[j - 1]
                else:
                    out[j] = tail_of(spread + 2 * self.nodes + self.level[j] * TABLE_ROW)
            spread, out = spread + self.width, out + self.nodes


cdef inline double tail_of(const double* knots) noexcept nogil:
    """Within 0.015 of that of the t whose 95% interval is as many times as wide as its 50% one."""
    cdef double excess = log((knots[9] - knots[1]) / (knots[6] - knots[4]) / 2.906)
    if not excess < 1:
        return HEAVIEST_TAIL
    return min(max(1.1 * excess / (1 + 0.45 * max(excess, 0)), LIGHTEST_TAIL), HEAVIEST_TAIL)


cdef inline double at_least(double lowest, double value) noexcept nogil:
    """NaN stays NaN."""
    return lowest if value < lowest else value


cdef object as_rows(values, Py_ssize_t width):
    return np.ascontiguousarray(values, float).reshape(-1, width)
