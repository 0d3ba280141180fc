cdef inline cnp.ndarray contiguous(values, int dimensions):
    """Unlike a memoryview, this costs nothing on the small arrays where call overhead is most of the time."""
    return cnp.PyArray_FROMANY(values, cnp.NPY_DOUBLE, dimensions, dimensions, cnp.NPY_ARRAY_CARRAY_RO)


cdef inline double* doubles(cnp.ndarray values) noexcept:
    return <double*>cnp.PyArray_DATA(values)


cdef class PivotedCholesky:
    """LAPACK's rank-revealing Cholesky, on the matrix scaled to a unit diagonal so that units do not matter."""

    cdef cnp.ndarray factor, scale, pivots
    cdef int size, rank

    def __init__(self, values):
        cdef cnp.ndarray matrix = contiguous(values, 2)
        cdef Py_ssize_t i, j, size = len(matrix)
        cdef int info
        self.size, self.factor = size, np.empty((size, size))
        self.scale, self.pivots = np.empty(3 * size), np.empty(size, np.intc)
        cdef const double* source = doubles(matrix)
        cdef double* factor = doubles(self.factor)
        cdef double* scale = doubles(self.scale)
        cdef int* pivots = <int*>cnp.PyArray_DATA(self.pivots)
        with nogil:
            for i in range(size):
                scale[i] = 1 / sqrt(source[i * size + i]) if source[i * size + i] > 0 else 0
                scale[i] *= 1 - 1e-9 * i / size  # so that order, not rounding, breaks ties between pivots
            for i in range(size):
                for j in range(i, size):
                    factor[i * size + j] = source[i * size + j] * scale[i] * scale[j]
            if size:
                dpstrf("L", &self.size, factor, &self.size, pivots, &self.rank, &SMALLEST_PIVOT, scale + size, &info)

    def solve(self, values):
        """The solution for (size, columns) right-hand sides, with 0 for redundant unknowns."""
        cdef cnp.ndarray right = contiguous(values, 2)
        cdef int columns = cnp.PyArray_DIM(right, 1)
        cdef cnp.ndarray work = np.empty((self.rank, columns)), solution = np.zeros((self.size, columns))
        cdef const int* pivots = <int*>cnp.PyArray_DATA(self.pivots)
        cdef const double* scale = doubles(self.scale)
        cdef const double* source = doubles(right)
        cdef double* factor = doubles(self.factor)
        cdef double* kept = doubles(work)
        cdef double* target = doubles(solution)
        cdef double one = 1
        cdef Py_ssize_t i, c, row
        if self.rank == 0 or columns == 0:
            return solution
        with nogil:
            for i in range(self.rank):
                row = pivots[i] - 1
                for c in range(columns):
                    kept[i * columns + c] = source[row * columns + c] * scale[row]
            # To BLAS these rows are columns, so this solves z' L L' = x'.
            dtrsm("R", "L", "T", "N", &columns, &self.rank, &one, factor, &self.size, kept, &columns)
            dtrsm("R", "L", "N", "N", &columns, &self.rank, &one, factor, &self.size, kept, &columns)
            for i in range(self.rank):
                row = pivots[i] - 1
                for c in range(columns):
                    target[row * columns + c] = kept[i * columns + c] * scale[row]
        return solution
