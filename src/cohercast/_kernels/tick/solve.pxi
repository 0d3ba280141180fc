# z = (K + Q)^-1 x for a batch of systems, factorised afresh: inverse updates drift and blow up on idle input.
# K + Q may be singular, so z[j] is 0 where pivot j <= SMALLEST_PIVOT max((K + Q)[j, j], x[j]^2).

cdef double SMALLEST_PIVOT = 1e-12


cdef inline void load_lanes(vec* target, const double* systems, Py_ssize_t size, Py_ssize_t count) noexcept nogil:
    """Transpose `count` systems so that each is one lane; spare lanes repeat the last."""
    cdef vec[LANES] square
    cdef (const vec*)[LANES] sources
    cdef Py_ssize_t i, j
    for i in range(LANES):
        sources[i] = <const vec*>(systems + min(i, count - 1) * size)
    for j in range(size // LANES):
        for i in range(LANES):
            square[i] = sources[i][j]
        transpose(square)
        for i in range(LANES):
            target[j * LANES + i] = square[i]


cdef inline void update_column_pair(
    vec* matrix, const int* starts, Py_ssize_t j, Py_ssize_t rows, const vec* first, const vec* second
) noexcept nogil:
    """Subtract all earlier columns' share from columns j and j + 1, four rows at a time."""
    cdef vec[4] left, right
    cdef (vec*)[4] row
    cdef Py_ssize_t i, r, t
    for i in range(j, rows, 4):
        for r in range(4):
            row[r] = matrix + starts[i + r]
            left[r], right[r] = row[r][j], row[r][j + 1]
        for t in range(j):
            for r in range(4):
                left[r] -= row[r][t] * first[t]
                right[r] -= row[r][t] * second[t]
        for r in range(4):
            row[r][j], row[r][j + 1] = left[r], right[r]


cdef inline vec invert_pivot(vec pivot, vec threshold) noexcept nogil:
    return where_above(pivot, threshold, splat(1) / pivot, splat(0))


cdef inline void eliminate_in_blocks(vec* matrix, const int* starts, Py_ssize_t p, vec* inverse) noexcept nogil:
    cdef vec* first = inverse + p
    cdef vec* second = first + p
    cdef vec* z = matrix + starts[p]
    cdef vec* row
    cdef vec value
    cdef Py_ssize_t i, j, t
    for j in range(p):  # each pivot's threshold waits where its inverse will go
        inverse[j] = SMALLEST_PIVOT * larger(matrix[starts[j] + j], z[j] * z[j])
    for j in range(0, p, 2):
        if j:
            for t in range(j):
                first[t] = matrix[starts[j] + t] * inverse[t]
                second[t] = matrix[starts[j + 1] + t] * inverse[t]
            update_column_pair(matrix, starts, j, p + 1, first, second)
        inverse[j] = invert_pivot(matrix[starts[j] + j], inverse[j])
        if j + 1 == p:
            z[p] = splat(0)
            break
        value = matrix[starts[j + 1] + j] * inverse[j]
        for i in range(j + 1, p + 1):
            row = matrix + starts[i] + j
            row[1] -= row[0] * value
        inverse[j + 1] = invert_pivot(matrix[starts[j + 1] + j + 1], inverse[j + 1])
    for j in range(p - 1, -1, -1):
        value = z[j] * inverse[j]
        z[j] = value
        row = matrix + starts[j]
        for t in range(j):
            z[t] -= row[t] * value


cdef inline void eliminate_in_registers(vec* matrix, Py_ssize_t p) noexcept nogil:
    """For p <= PAD. The compiler unrolls these constant loops whole, so that no pivot waits on memory."""
    cdef vec[PAD][PAD] lower
    cdef vec[PAD] z, inverse, scaled
    cdef vec* right = matrix + p * PAD
    cdef vec pivot
    cdef Py_ssize_t i, j, t
    for i in range(PAD):
        z[i], inverse[i] = splat(0), splat(0)
        if i < p:
            pivot, z[i] = matrix[i * PAD + i], right[i]
            for j in range(i):
                scaled[j] = matrix[i * PAD + j]
                for t in range(j):
                    scaled[j] -= scaled[t] * lower[j][t]
                lower[i][j] = scaled[j] * inverse[j]
                pivot -= scaled[j] * lower[i][j]
                z[i] -= z[j] * lower[i][j]
            inverse[i] = invert_pivot(pivot, SMALLEST_PIVOT * larger(matrix[i * PAD + i], right[i] * right[i]))
    for i in range(PAD):
        if i < p:
            z[i] *= inverse[i]
    for i in range(PAD - 1, -1, -1):
        if i < p:
            right[i] = z[i]
            for t in range(i):
                z[t] -= lower[i][t] * z[i]


cdef void solve_lanes(
    const Plan* plan, Workspace* work, const double* systems, double* solutions, Py_ssize_t count
) noexcept nogil:
    """L D L' with one system a lane. The right-hand side is the matrix's last row, and becomes the solution."""
    cdef Py_ssize_t i, j, p = plan.size.p, padded = plan.size.p_padded
    cdef vec* matrix = <vec*>work.factor + 3 * padded
    cdef vec[LANES] square
    load_lanes(matrix, systems, plan.size.packed + padded, count)
    if p <= PAD:
        eliminate_in_registers(matrix, p)
    else:
        eliminate_in_blocks(matrix, plan.row_starts, p, <vec*>work.factor)
    for j in range(padded // LANES):
        for i in range(LANES):
            square[i] = matrix[plan.size.packed + j * LANES + i]
        transpose(square)
        for i in range(LANES):
            (<vec*>(solutions + i * padded))[j] = square[i]


cdef bint solve_lapack(const Plan* plan, Workspace* work, const double* system, double* z) noexcept nogil:
    """Cholesky of one large system; false if it meets a pivot that must be dropped."""
    cdef int p = plan.size.p, padded = plan.size.p_padded, one = 1, info
    cdef const int* starts = plan.row_starts
    cdef double* factor = work.dense_factor
    cdef Py_ssize_t i, j, stride = padded
    cdef double pivot
    copy(z, system + plan.size.packed, padded)
    for i in range(p):  # LAPACK's lower form is its faster one, and is column by column
        for j in range(i + 1):
            factor[j * stride + i] = system[starts[i] + j]
    for i in range(p):
        if system[starts[i] + i] == 0:  # an absent or idle input: cut it loose
            for j in range(p):
                factor[min(i, j) * stride + max(i, j)] = i == j
            z[i] = 0
    dpotrf("L", &p, factor, &padded, &info)
    if info:
        return False
    for i in range(p):
        pivot = factor[i * stride + i]
        if pivot * pivot <= SMALLEST_PIVOT * max(system[starts[i] + i], z[i] * z[i]):
            return False
    dtrsv("L", "N", "N", &p, factor, &padded, z, &one)
    dtrsv("L", "T", "N", &p, factor, &padded, z, &one)
    return True


cdef void solve(const Plan* plan, Workspace* work, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t first = 0, size = plan.size.packed + plan.size.p_padded, together
    cdef double* z
    while first < count:
        together = 1 if plan.option.lapack else min(<Py_ssize_t>LANES, count - first)
        z = work.solutions + first * plan.size.p_padded
        if not (plan.option.lapack and solve_lapack(plan, work, work.systems + first * size, z)):
            solve_lanes(plan, work, work.systems + first * size, z, together)
        first += together
