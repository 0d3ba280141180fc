cdef class SparseCholesky:
    """G G' = B for a sparse, positive semi-definite B, eliminated in the order given.

    A redundant row (pivot <= 1e-12 of its diagonal) is dropped: its part of every solution is 0.
    Constraints are often redundant, which general sparse solvers refuse.
    """

    cdef Py_ssize_t size
    cdef readonly Py_ssize_t entries
    cdef readonly double operations
    cdef const int[::1] row_starts, row_columns
    cdef int[::1] parent, rows
    cdef object by_row
    cdef Py_ssize_t[::1] starts
    cdef double[::1] values, inverse_diagonal

    def __init__(self, const int[::1] starts, const int[::1] columns):
        """Find the elimination tree and count G's entries, from B's compressed rows."""
        cdef Py_ssize_t i, j, entry, size = starts.shape[0] - 1
        cdef int[::1] seen = np.empty(size, np.intc)
        cdef Py_ssize_t[::1] counts = np.zeros(size + 1, np.intp)
        self.size, self.row_starts, self.row_columns = size, starts, columns
        self.parent = np.full(size, -1, np.intc)
        with nogil:
            for i in range(size):
                seen[i] = i
                for entry in range(starts[i], starts[i + 1]):
                    j = columns[entry]
                    while j < i and seen[j] != i:  # row i of G holds the tree's paths from B's entries up to i
                        seen[j] = i
                        counts[j + 1] += 1
                        if self.parent[j] < 0:
                            self.parent[j] = i
                        j = self.parent[j]
        self.starts = np.cumsum(counts)
        self.entries, self.operations = self.starts[size], np.square(counts, dtype=float).sum()

    def factorise(self, const double[::1] data):
        """Fill G's columns, LANES rows at a time, so that each column is read once for all of them."""
        cdef Py_ssize_t i, j, entry, top, length, stop, first = 0, size = self.size
        cdef int[::1] order = np.empty(size, np.intc)
        cdef unsigned char[::1] wanted = np.zeros(size, np.uint8)  # a bit for each of the rows that hold this column
        cdef Py_ssize_t[::1] filled = np.array(self.starts)
        cdef Vectors work = Vectors(size)
        cdef vec* row = work.first
        cdef double[8] diagonal
        cdef vec value
        self.rows, self.values = np.empty(self.entries + 1, np.intc), np.empty(self.entries + 1)
        self.inverse_diagonal = np.zeros(size)
        cdef int* rows = &self.rows[0]
        cdef double* values = &self.values[0]
        with nogil:
            while first < size:
                top, stop = size, min(first + <Py_ssize_t>LANES, size)
                for i in range(first, stop):
                    for entry in range(self.row_starts[i], self.row_starts[i + 1]):
                        j, length = self.row_columns[entry], 0
                        if j > i:
                            continue
                        (<double*>(row + j))[i - first] = data[entry]
                        while 0 <= j < stop and not wanted[j]:
                            order[length], wanted[j] = j, 1 << (i - first)
                            length += 1
                            j = self.parent[j]
                        wanted[self.row_columns[entry]] |= 1 << (i - first)
                        while length:  # stacked so that children come before their parents
                            top, length = top - 1, length - 1
                            order[top] = order[length]
                    diagonal[i - first] = lane(row[i], i - first)
                for length in range(top, size):
                    j = order[length]
                    if j >= first and lane(row[j], j - first) > SMALLEST_PIVOT * diagonal[j - first]:
                        self.inverse_diagonal[j] = 1 / sqrt(lane(row[j], j - first))
                    value, row[j] = row[j] * self.inverse_diagonal[j], splat(0)
                    for i in range(max(first, j + 1), stop):
                        if wanted[j] >> (i - first) & 1:
                            rows[filled[j]], values[filled[j]] = i, lane(value, i - first)
                            filled[j] += 1
                    for entry in range(self.starts[j], filled[j]):
                        row[rows[entry]] -= values[entry] * value
                    if 0 <= self.parent[j] < stop:
                        wanted[self.parent[j]] |= wanted[j]
                    wanted[j] = 0
                first = stop

    def columns_by_row(self):
        """The columns of each row of G in turn, rising to its diagonal."""
        if self.by_row is None:
            shape, rows = (self.size, self.size), np.asarray(self.rows[:self.entries])
            below = csc_array((np.ones(self.entries, bool), rows, np.asarray(self.starts)), shape).tocsr()
            self.by_row = np.insert(below.indices, below.indptr[1:], np.arange(self.size)).astype(np.intc)
        return self.by_row

    def forward(self, double[:, ::1] block):
        """block <- G^-1 block"""
        cdef Py_ssize_t j, c, entry, width = block.shape[1]
        with nogil:
            for j in range(self.size if width else 0):
                for c in range(width):
                    block[j, c] *= self.inverse_diagonal[j]
                for entry in range(self.starts[j], self.starts[j + 1]):
                    subtract_multiple(&block[self.rows[entry], 0], self.values[entry], &block[j, 0], width)

    def backward(self, double[:, ::1] block):
        """block <- G'^-1 block"""
        cdef Py_ssize_t j, c, entry, width = block.shape[1]
        with nogil:
            for j in range(self.size - 1 if width else -1, -1, -1):
                for entry in range(self.starts[j], self.starts[j + 1]):
                    subtract_multiple(&block[j, 0], self.values[entry], &block[self.rows[entry], 0], width)
                for c in range(width):
                    block[j, c] *= self.inverse_diagonal[j]

    def inverse_forms(self, const int[::1] starts, const int[::1] columns, const double[::1] data):
        """c' B^-1 c for each sparse row c, whose entries must all meet each other in B.

        Such entries lie on one path of the elimination tree, so only that path is solved.
        """
        cdef Py_ssize_t i, j, entry
        cdef double[::1] forms = np.zeros(starts.shape[0] - 1), work = np.zeros(self.size)
        cdef double value
        with nogil:
            for i in range(forms.shape[0]):
                j = -1
                for entry in range(starts[i], starts[i + 1]):
                    work[columns[entry]] = data[entry]
                    j = columns[entry] if j < 0 else min(j, <Py_ssize_t>columns[entry])
                while j >= 0:
                    value, work[j] = work[j] * self.inverse_diagonal[j], 0
                    forms[i] += value * value
                    for entry in range(self.starts[j], self.starts[j + 1]):
                        work[self.rows[entry]] -= self.values[entry] * value
                    j = self.parent[j]
        return np.asarray(forms)


cdef inline void subtract_multiple(double* target, double scale, const double* source, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t c
    for c in range(count // LANES):
        (<vec*>target)[c] -= scale * (<const vec*>source)[c]
    for c in range(count - count % LANES, count):
        target[c] -= scale * source[c]
