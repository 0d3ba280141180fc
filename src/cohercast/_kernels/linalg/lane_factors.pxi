cdef class LaneFactors:
    """Factors of C diag(d) C' for many d at once, one in each lane. They share the pattern of one `SparseCholesky`.

    An infinite d drops the one constraint that its node is in.
    """

    cdef SparseCholesky pattern
    cdef SparseRows constraints, transposed
    cdef Vectors memory
    cdef Py_ssize_t stride

    def __init__(self, SparseCholesky pattern, SparseRows constraints, SparseRows transposed, Py_ssize_t most):
        """Room for `most` factors. C's rows must be in the pattern's order, and each row of C' sorted."""
        self.pattern, self.constraints, self.transposed = pattern, constraints, transposed
        self.stride = pattern.size + pattern.entries
        self.memory = Vectors((most + LANES - 1) // LANES * self.stride)

    def factorise(self, const double[:, ::1] variances):
        cdef Py_ssize_t group, size = self.pattern.size
        cdef Vectors work = Vectors(size + variances.shape[1])
        cdef Py_ssize_t[::1] filled = np.empty(size, np.intp)
        cdef const int[::1] columns = self.pattern.columns_by_row()
        with nogil:
            for group in range((variances.shape[0] + LANES - 1) // LANES):
                to_lanes(variances, group * LANES, work.first + size)
                filled[:] = self.pattern.starts[:size]
                self.eliminate(work.first + size, columns, &filled[0], work.first, self.factor(group))

    cdef vec* factor(self, Py_ssize_t group) noexcept nogil:
        return self.memory.first + group * self.stride

    cdef void eliminate(
        self, const vec* variances, const int[::1] columns, Py_ssize_t* filled, vec* row, vec* inverse_diagonal
    ) noexcept nogil:
        """Row i of G solves G[:i, :i] g = B[:i, i]. G's entries follow its inverse diagonal in memory."""
        cdef vec* values = inverse_diagonal + self.pattern.size
        cdef const int* rows = &self.pattern.rows[0]
        cdef const Py_ssize_t* starts = &self.pattern.starts[0]
        cdef const int* meets = &self.transposed.columns[0]
        cdef const double* weights = &self.transposed.data[0]
        cdef Py_ssize_t i, j, entry, other, place = 0
        cdef vec value, diagonal, pivot
        for i in range(self.pattern.size):
            diagonal = splat(0)
            for entry in range(self.constraints.starts[i], self.constraints.starts[i + 1]):
                j = self.constraints.columns[entry]
                value, other = self.constraints.data[entry] * variances[j], self.transposed.starts[j]
                while meets[other] < i:
                    row[meets[other]] += weights[other] * value
                    other += 1
                diagonal += weights[other] * value
            pivot = diagonal
            while columns[place] < i:
                j, place = columns[place], place + 1
                value, row[j] = row[j] * inverse_diagonal[j], splat(0)
                for entry in range(starts[j], filled[j]):
                    row[rows[entry]] -= values[entry] * value
                values[filled[j]] = value
                filled[j] += 1
                pivot -= value * value
            place += 1
            inverse_diagonal[i] = where_above(pivot, SMALLEST_PIVOT * diagonal, splat(1) / root(pivot), splat(0))

    def pull(self, const double[:, ::1] nodes):
        """C' (C diag(d) C')^-1 C y for each row y, with the d of that row."""
        cdef Py_ssize_t group, j, entry, size = self.pattern.size
        cdef Vectors work = Vectors(size + nodes.shape[1] + LANES + nodes.shape[1] // RUN)
        cdef double[:, ::1] out = np.empty((nodes.shape[0], nodes.shape[1]))
        cdef const int* rows = &self.pattern.rows[0]
        cdef const Py_ssize_t* starts = &self.pattern.starts[0]
        cdef vec* z = work.first
        cdef vec* inverse_diagonal
        cdef vec value
        with nogil:
            for group in range((nodes.shape[0] + LANES - 1) // LANES):
                inverse_diagonal = self.factor(group)
                to_lanes(nodes, group * LANES, z + size)
                self.constraints.times(z + size, z, z + size + nodes.shape[1] + LANES)
                for j in range(size):
                    z[j] = value = z[j] * inverse_diagonal[j]
                    for entry in range(starts[j], starts[j + 1]):
                        z[rows[entry]] -= inverse_diagonal[size + entry] * value
                for j in range(size - 1, -1, -1):
                    value = z[j]
                    for entry in range(starts[j], starts[j + 1]):
                        value -= inverse_diagonal[size + entry] * z[rows[entry]]
                    z[j] = value * inverse_diagonal[j]
                self.transposed.times(z, z + size, NULL)
                from_lanes(z + size, out, group * LANES)
        return np.asarray(out)


def select(flags, yes, no):
    cdef const unsigned char[:, ::1] chosen = np.ascontiguousarray(flags).view(np.uint8)
    cdef const double[:, :] first = np.broadcast_to(np.ascontiguousarray(yes), flags.shape)
    cdef const double[:, :] second = np.broadcast_to(np.ascontiguousarray(no), flags.shape)
    cdef double[:, ::1] out = np.empty(flags.shape)
    cdef (const double*)[2] sources
    cdef Py_ssize_t i, j
    with nogil:
        for i in range(out.shape[0]):
            sources[0], sources[1] = &second[i, 0], &first[i, 0]
            for j in range(out.shape[1]):
                out[i, j] = sources[chosen[i, j]][j]
    return np.asarray(out)
