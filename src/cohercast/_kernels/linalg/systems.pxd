# z = M^-1 x for a batch of symmetric systems, factorised afresh.
# M may be singular, so z[j] is 0 where pivot j <= SMALLEST_PIVOT M[j, j]. A zero on the diagonal leaves that input out.
#
# A system is M's lower triangle, row by row with each row padded, and then x.

from cohercast._kernels.platform.lanes cimport LANES, lane, splat, vec, where_above
from cohercast._kernels.platform.members cimport GROUP, PAD, WIDTH, fused_less, real, transpose_nodes


cdef extern from *:
    const double SMALLEST_PIVOT "1e-12"

cdef enum:
    FEW_INPUTS = 8


cdef struct SystemLayout:
    Py_ssize_t p, padded, packed  # inputs; the same with padding; the reals in a triangle
    const int* row_starts  # where each row starts, then the right-hand side, then spare rows


cdef inline Py_ssize_t lanes_room(const SystemLayout* layout) noexcept nogil:
    """The reals of scratch that `solve_lanes` needs."""
    return PAD * (layout.packed + 5 * layout.padded + 2)


cdef inline void to_lanes(vec* target, const real** sources, Py_ssize_t count, Py_ssize_t padded) noexcept nogil:
    """Transpose `count` arrays so that each is one lane. Spare lanes repeat the last."""
    cdef vec[LANES] square
    cdef Py_ssize_t i, j
    for i in range(count, WIDTH):
        sources[i] = sources[count - 1]
    for j in range(padded // WIDTH):
        for i in range(WIDTH):
            square[i] = (<const vec*>sources[i])[j]
        transpose_nodes(square)
        for i in range(WIDTH):
            target[j * WIDTH + i] = square[i]


cdef inline void from_lanes(real** targets, Py_ssize_t count, const vec* source, Py_ssize_t padded) noexcept nogil:
    cdef vec[LANES] square
    cdef Py_ssize_t i, j
    for i in range(count, WIDTH):
        targets[i] = targets[count - 1]
    for j in range(padded // WIDTH):
        for i in range(WIDTH):
            square[i] = source[j * WIDTH + i]
        transpose_nodes(square)
        for i in range(WIDTH):
            (<vec*>targets[i])[j] = square[i]


cdef inline void update_column_pair(
    vec* matrix, const int* starts, Py_ssize_t j, Py_ssize_t rows, const vec* first, const vec* second
) noexcept nogil:
    """Subtract all earlier columns' share from columns j and j + 1, below row j, four rows at a time."""
    cdef vec[4] left, right
    cdef (vec*)[4] row
    cdef Py_ssize_t i, r, t
    for i in range(j + 1, rows, 4):
        for r in range(4):
            row[r] = matrix + starts[i + r]
            left[r], right[r] = row[r][j], row[r][j + 1]
        for t in range(j):
            for r in range(4):
                left[r] = fused_less(row[r][t], first[t], left[r])
                right[r] = fused_less(row[r][t], second[t], right[r])
        for r in range(4):
            row[r][j], row[r][j + 1] = left[r], right[r]


cdef inline vec invert_pivot(vec pivot, vec threshold) noexcept nogil:
    return where_above(pivot, threshold, splat(1) / pivot, splat(0))


cdef inline void eliminate_in_blocks(vec* matrix, const int* starts, Py_ssize_t p, vec* inverse) noexcept nogil:
    """`inverse` has room for 3 p. Each pivot's threshold waits there, where its inverse will go."""
    cdef vec* first = inverse + p
    cdef vec* second = first + p
    cdef vec* z = matrix + starts[p]
    cdef vec* row
    cdef vec value, pivot
    cdef Py_ssize_t i, j, t
    for j in range(0, p, 2):
        row = matrix + starts[j]
        pivot = row[j]
        for t in range(j):
            first[t], second[t] = row[t] * inverse[t], matrix[starts[j + 1] + t] * inverse[t]
            pivot = fused_less(row[t], first[t], pivot)
        inverse[j] = invert_pivot(pivot, inverse[j])
        if j:
            update_column_pair(matrix, starts, j, p + 1, first, second)
        if j + 1 == p:
            z[p] = splat(0)
            break
        value = matrix[starts[j + 1] + j] * inverse[j]
        for i in range(j + 1, p + 1):
            row = matrix + starts[i] + j
            row[1] = fused_less(row[0], value, row[1])
        inverse[j + 1] = invert_pivot(matrix[starts[j + 1] + j + 1], inverse[j + 1])
    for j in range(p - 1, -1, -1):
        value = z[j] * inverse[j]
        z[j] = value
        row = matrix + starts[j]
        for t in range(j):
            z[t] = fused_less(row[t], value, z[t])


cdef inline vec in_lanes(const double* values, Py_ssize_t j, bint alone) noexcept nogil:
    return splat(values[j]) if alone else (<const vec*>values)[j]


cdef inline void eliminate_in_registers(
    const double* system, Py_ssize_t packed, Py_ssize_t p, double* solution, bint alone
) noexcept nogil:
    """`p` is a constant, and the compiler unrolls these loops whole. A system that is `alone` is not in lanes."""
    cdef vec[FEW_INPUTS][FEW_INPUTS] lower
    cdef vec[FEW_INPUTS] z, inverse, scaled
    cdef vec pivot, threshold
    cdef Py_ssize_t i, j, t, row = 0
    for i in range(p):
        pivot, z[i] = in_lanes(system, row + i, alone), in_lanes(system, packed + i, alone)
        threshold = SMALLEST_PIVOT * pivot
        for j in range(i):
            scaled[j] = in_lanes(system, row + j, alone)
            for t in range(j):
                scaled[j] = fused_less(scaled[t], lower[j][t], scaled[j])
            lower[i][j] = scaled[j] * inverse[j]
            pivot = fused_less(scaled[j], lower[i][j], pivot)
            z[i] = fused_less(z[j], lower[i][j], z[i])
        inverse[i] = invert_pivot(pivot, threshold)
        row += (i // PAD + 1) * PAD
    for i in range(p):
        z[i] *= inverse[i]
    for i in range(p - 1, -1, -1):
        if alone:
            solution[i] = lane(z[i], 0)
        else:
            (<vec*>solution)[i] = z[i]
        for t in range(i):
            z[t] = fused_less(lower[i][t], z[i], z[t])


cdef inline void eliminate_few(
    const double* system, Py_ssize_t packed, Py_ssize_t p, double* solution, bint alone
) noexcept nogil:
    """One copy for each size: with p unknown, the compiler keeps the pivots in memory."""
    if p == 1:
        eliminate_in_registers(system, packed, 1, solution, alone)
    elif p == 2:
        eliminate_in_registers(system, packed, 2, solution, alone)
    elif p == 3:
        eliminate_in_registers(system, packed, 3, solution, alone)
    elif p == 4:
        eliminate_in_registers(system, packed, 4, solution, alone)
    elif p == 5:
        eliminate_in_registers(system, packed, 5, solution, alone)
    elif p == 6:
        eliminate_in_registers(system, packed, 6, solution, alone)
    elif p == 7:
        eliminate_in_registers(system, packed, 7, solution, alone)
    else:
        eliminate_in_registers(system, packed, FEW_INPUTS, solution, alone)


cdef inline void solve_lanes(
    const SystemLayout* layout, real* room, const real* systems, real* solutions, Py_ssize_t count
) noexcept nogil:
    """L D L' of up to WIDTH systems. The right-hand side is the matrix's last row, and becomes the solution."""
    cdef Py_ssize_t i, j, p = layout.p, padded = layout.padded, packed = layout.packed
    cdef vec* matrix = <vec*>room + 3 * padded
    cdef (const real*)[LANES] sources
    cdef (real*)[LANES] targets
    if p <= FEW_INPUTS and (GROUP > 1 or count == 1):  # nothing to transpose, and nothing is overwritten
        eliminate_few(<const double*>systems, packed, p, <double*>solutions, GROUP == 1)
        return
    for i in range(count):
        sources[i], targets[i] = systems + i * (packed + padded), solutions + i * padded
    to_lanes(matrix, sources, count, packed + padded)
    if p <= FEW_INPUTS:
        eliminate_few(<const double*>matrix, packed, p, <double*>(matrix + packed), False)
    else:
        for j in range(p):
            (<vec*>room)[j] = SMALLEST_PIVOT * matrix[layout.row_starts[j] + j]
        eliminate_in_blocks(matrix, layout.row_starts, p, <vec*>room)
    from_lanes(targets, count, matrix + packed, padded)
