def coordinate_descent(const double[:, ::1] gram, double[:, ::1] gradient, double l1, double tolerance, int sweeps):
    """Minimise t' gram t / 2 - t' c + l1 |t|_1 for each row c of `gradient`, which is overwritten.

    Returns the minimisers as rows, and whether all converged.
    """
    cdef double[:, ::1] theta = np.zeros_like(gradient)
    cdef Py_ssize_t row, i, j, p = gram.shape[0]
    cdef double value, change, largest = 0
    cdef bint converged = True
    cdef int _
    with nogil:
        for row in range(gradient.shape[0]):
            for _ in range(sweeps):
                largest = 0
                for i in range(p):
                    value = gradient[row, i] + gram[i, i] * theta[row, i]
                    value = copysign(fabs(value) - l1, value) / gram[i, i] if fabs(value) > l1 else 0
                    change, theta[row, i] = value - theta[row, i], value
                    if change != 0:
                        largest = max(largest, fabs(change))
                        for j in range(p):
                            gradient[row, j] -= change * gram[i, j]
                if largest <= tolerance:
                    break
            converged &= largest <= tolerance
    return np.asarray(theta), converged
