cdef enum:
    RUN = 32


cdef class Vectors:
    """Zeroed vectors that do not straddle cache lines."""

    cdef cnp.ndarray memory
    cdef vec* first

    def __cinit__(self, Py_ssize_t count):
        self.memory = np.zeros((count + 1) * LANES)
        self.first = <vec*>(doubles(self.memory) + (-<size_t>doubles(self.memory) // sizeof(double)) % LANES)


cdef void to_lanes(const double[:, :] rows, Py_ssize_t first, vec* target) noexcept nogil:
    """target[j] <- column j of the LANES rows from `first`; the last row fills any lanes left over."""
    cdef Py_ssize_t i, j = 0, left, width = rows.shape[1]
    cdef vec[8] square
    while j < width:
        left = width - j
        for i in range(LANES):
            square[i] = load(&rows[min(first + i, rows.shape[0] - 1), j], left)
        transpose(square)
        for i in range(LANES):
            if i < left:
                target[j + i] = square[i]
        j += LANES


cdef void from_lanes(const vec* source, double[:, :] rows, Py_ssize_t first) noexcept nogil:
    """The reverse of `to_lanes`. `source` is read up to a whole number of squares."""
    cdef Py_ssize_t i, j = 0, width = rows.shape[1]
    cdef vec[8] square
    while j < width:
        for i in range(LANES):
            square[i] = source[j + i]
        transpose(square)
        for i in range(LANES):
            if first + i < rows.shape[0]:
                put(&rows[first + i, j], square[i], width - j)
        j += LANES


cdef class SparseRows:
    """A compressed-row matrix that multiplies several vectors at once, one in each lane.

    The large aggregates of a hierarchy mostly hold runs of consecutive leaves, so they share the sums of those.
    """

    cdef const int[::1] starts, columns
    cdef const double[::1] data
    cdef Py_ssize_t height, width

    def __init__(self, matrix):
        self.starts, self.columns = np.asarray(matrix.indptr, np.intc), np.asarray(matrix.indices, np.intc)
        self.data, (self.height, self.width) = matrix.data, matrix.shape

    def multiply(self, const double[:, :] rows, double[:, :] out):
        """out <- rows @ matrix'. Within a row, both must be contiguous."""
        cdef Py_ssize_t first = 0
        cdef Vectors work = Vectors(self.width + self.height + LANES + self.width // RUN)
        with nogil:
            while first < rows.shape[0]:
                to_lanes(rows, first, work.first)
                self.times(work.first, work.first + self.width, work.first + self.width + self.height + LANES)
                from_lanes(work.first + self.width, out, first)
                first += LANES

    cdef void times(self, const vec* source, vec* target, vec* runs) noexcept nogil:
        """`runs` is room for the sums of each RUN values of the source, or NULL to use none."""
        cdef Py_ssize_t i, j, entry, stop
        cdef vec even, odd
        for i in range(self.width // RUN if runs != NULL else 0):
            even = splat(0)
            for j in range(RUN):
                even += source[i * RUN + j]
            runs[i] = even
        for i in range(self.height):
            entry, stop, even, odd = self.starts[i], self.starts[i + 1], splat(0), splat(0)
            while entry + RUN <= stop and runs != NULL:
                j = self.columns[entry]
                if j % RUN == 0 and is_run(&self.columns[entry], &self.data[entry]):
                    odd, entry = odd + self.data[entry] * runs[j // RUN], entry + RUN
                else:
                    even, odd, entry = odd + self.data[entry] * source[j], even, entry + 1
            while entry + 1 < stop:
                even += self.data[entry] * source[self.columns[entry]]
                odd += self.data[entry + 1] * source[self.columns[entry + 1]]
                entry += 2
            if entry < stop:
                even += self.data[entry] * source[self.columns[entry]]
            target[i] = even + odd


cdef inline bint is_run(const int* columns, const double* weights) noexcept nogil:
    cdef int j, breaks = 0
    if columns[RUN - 1] != columns[0] + RUN - 1:
        return False
    for j in range(RUN):
        breaks += (columns[j] != columns[0] + j) + (weights[j] != weights[0])
    return breaks == 0


def sum_shares(const double[:, :] values, const Py_ssize_t[::1] starts, const Py_ssize_t[::1] groups, bint relative):
    """Each column's sum, and its group's count of rows without a gap. Only those rows are summed.

    Columns from starts[i] to starts[i + 1] belong to groups[i]. If `relative`, values are divided by their group's sum.
    Within a row, values must be contiguous.
    """
    cdef double[::1] sums = np.zeros(values.shape[1]), totals = np.zeros(np.max(groups) + 1)
    cdef double[::1] counts = np.zeros_like(totals)
    cdef Py_ssize_t t, run, j, stop
    cdef const double* row
    cdef double total
    cdef vec partial
    with nogil:
        for t in range(values.shape[0]):
            row = &values[t, 0]
            totals[:] = 0
            for run in range(groups.shape[0]):
                j, stop, partial = starts[run], starts[run + 1], splat(0)
                while j < stop:
                    partial += load(row + j, stop - j)
                    j += LANES
                totals[groups[run]] += lane_sum(partial)
            for j in range(totals.shape[0]):
                total = totals[j]
                counts[j] += isfinite(total) != 0
                totals[j] = 0 if not isfinite(total) or (relative and total == 0) else 1 / total if relative else 1
            for run in range(groups.shape[0]):
                if totals[groups[run]] != 0:
                    j = starts[run]
                    subtract_multiple(&sums[j], -totals[groups[run]], row + j, starts[run + 1] - j)
    return np.asarray(sums), np.asarray(counts)
