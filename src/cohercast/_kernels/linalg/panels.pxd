# One symmetric matrix at a time, with vectors along its rows. Pivots go PAD at a time: first they are eliminated from
# their own panel of rows, and then from the rest in one product, whose tiles stay in registers.
#
# Only the lower triangle is read, in rows that are padded to whole panels.

from cohercast._kernels.linalg.systems cimport SMALLEST_PIVOT
from cohercast._kernels.linalg.vectors cimport add_scaled, copy, dot, fill, update_rows
from cohercast._kernels.platform.lanes cimport LANES, splat, transpose, vec
from cohercast._kernels.platform.members cimport fused_less


cdef extern from *:
    const double SMALLEST_TO_INVERT "1e-6"  # an inverse loses the digits that a pivot has lost, and a solve does not

cdef enum:
    PANEL = 8  # also the step of loops below, where Cython needs a literal
    BAND = 32  # rows whose panels go over the rest of a matrix together, so that a large one is read less often
    CACHED = 1 << 20  # doubles of a matrix for which that does not pay


cdef inline void subtract_tile(
    double* target, Py_ssize_t stride, const double* left, const double* right, Py_ssize_t step, Py_ssize_t rank,
    Py_ssize_t width,
) noexcept nogil:
    """Four rows of `width` vectors, which is a constant up to 4."""
    cdef vec[4][4] tile
    cdef vec factor
    cdef Py_ssize_t i, j, _
    for i in range(4):
        for j in range(width):
            tile[i][j] = (<vec*>(target + i * stride))[j]
    for _ in range(rank):
        for i in range(4):
            factor = splat(left[i])
            for j in range(width):
                tile[i][j] = fused_less(factor, (<const vec*>right)[j], tile[i][j])
        left, right = left + step, right + step
    for i in range(4):
        for j in range(width):
            (<vec*>(target + i * stride))[j] = tile[i][j]


cdef inline void subtract_products(
    double* target, Py_ssize_t stride, Py_ssize_t length,
    const double* left, const double* right, Py_ssize_t step, Py_ssize_t rank,
) noexcept nogil:
    """A panel's first `length` columns, less left' right. Those two have `rank` rows, `step` apart."""
    cdef Py_ssize_t i, j, widest = 4 if LANES == 8 else 2
    for i in range(0, PANEL, 4):
        j = 0
        while j + widest * <Py_ssize_t>LANES <= length:
            subtract_tile(target + i * stride + j, stride, left + i, right + j, step, rank, widest)
            j += widest * LANES
        if LANES == 8 and length - j == 24:
            subtract_tile(target + i * stride + j, stride, left + i, right + j, step, rank, 3)
        elif LANES == 8 and length - j == 16:
            subtract_tile(target + i * stride + j, stride, left + i, right + j, step, rank, 2)
        elif LANES == 8 and length - j == 8:
            subtract_tile(target + i * stride + j, stride, left + i, right + j, step, rank, 1)


cdef inline void solve_by_panels(
    const double* system, const int* starts, Py_ssize_t p, Py_ssize_t padded, double* z, double* room
) noexcept nogil:
    """U D U' from the last row up, so that each pivot's column is a row in memory. Terms are as in systems.pxd."""
    cdef double* inverses = room + BAND * padded
    cdef double* matrix = inverses + padded
    cdef double* x = matrix + starts[p]
    cdef double* scaled
    cdef double* row
    cdef Py_ssize_t i, j, t, first, length, rank, top, band = BAND if starts[p] > CACHED else PANEL
    copy(matrix, system, starts[p] + padded)
    for first in reversed(range(0, padded, 8)):
        length, rank, top = first + PANEL, min(p - first, PANEL), first - first % band
        scaled = room + (first - top) * padded
        for t in range(rank - 1, -1, -1):
            j, row = first + t, matrix + starts[first + t]
            inverses[j] = 1 / row[j] if row[j] > SMALLEST_PIVOT * system[starts[j] + j] else 0
            for i in range(length // LANES):
                (<vec*>(scaled + t * length))[i] = inverses[j] * (<vec*>row)[i]
            update_rows(matrix + starts[first], t, length, length, 1, -1, scaled + t * length + first, row)
            z[j] = x[j]
            add_scaled(x, -x[j], scaled + t * length, length)
        # Rows of this band take each panel at once. The others wait for its last, and then take them all.
        for i in range(top if first > top else 0, first, 8):
            for j in range(first, first + PANEL if first > top else min(top + band, padded), 8):
                subtract_products(
                    matrix + starts[i], i + PANEL, i + PANEL, room + (j - top) * padded + i, matrix + starts[j],
                    j + PANEL, min(p - j, PANEL),
                )
    copy(x, z, padded)
    fill(z, 0, padded)
    for first in range(0, p, 8):
        rank = min(p - first, PANEL)
        for j in range(first, first + rank):
            x[j] -= dot(matrix + starts[j], z, first)
        for j in range(first, first + rank):
            for t in range(first, j):
                x[j] -= matrix[starts[j] + t] * z[t]
            z[j] = inverses[j] * x[j]


cdef inline void copy_transposed(double* target, const double* source, Py_ssize_t stride) noexcept nogil:
    """A square of PANEL rows."""
    cdef vec[LANES] square
    cdef Py_ssize_t i, j, t
    for i in range(PANEL // LANES):
        for j in range(PANEL // LANES):
            for t in range(LANES):
                square[t] = (<const vec*>(source + (i * LANES + t) * stride))[j]
            transpose(square)
            for t in range(LANES):
                (<vec*>(target + (j * LANES + t) * stride))[i] = square[t]


cdef inline void mirror_panel(double* panel, const double* matrix, Py_ssize_t first, Py_ssize_t size) noexcept nogil:
    """Give a panel that starts at row `first` its entries right of the diagonal."""
    cdef Py_ssize_t i, t
    for t in range(PANEL):
        for i in range(t):
            panel[i * size + first + t] = panel[t * size + first + i]
    for i in range(first + PANEL, size, 8):
        copy_transposed(panel + i, matrix + i * size + first, size)


cdef inline bint invert(
    const double* system, const int* starts, Py_ssize_t p, Py_ssize_t size, double* inverse, double* room
) noexcept nogil:
    """The whole (size, size) inverse, by sweeping the negated matrix; or false if it is too near singular.

    A zero on the diagonal gives a row and a column of zeros.
    """
    cdef double* left = room
    cdef double* right = left + PANEL * size
    cdef double* panel
    cdef double pivot, diagonal
    cdef Py_ssize_t i, j, t, first, rank
    fill(inverse + p * size, 0, (size - p) * size)
    for i in range(p):
        for j in range((i // PANEL + 1) * PANEL // LANES):
            (<vec*>(inverse + i * size))[j] = -(<const vec*>(system + starts[i]))[j]
    for first in range(0, size, 8):
        panel, rank = inverse + first * size, min(p - first, PANEL)
        mirror_panel(panel, inverse, first, size)
        for t in range(rank):
            j = first + t
            pivot, diagonal = panel[t * size + j], system[starts[j] + j]
            if diagonal > 0 and not -pivot > SMALLEST_TO_INVERT * diagonal:
                return False
            pivot = 1 / pivot if diagonal > 0 else 0
            sweep_panel(panel, first, t, rank, size, pivot, left + t * size, right + t * size)
        for i in range(0, size, 8):
            if i != first:
                subtract_products(inverse + i * size, size, i + PANEL, left + i, right, size, rank)
            if i > first:
                copy_transposed(inverse + i * size + first, panel + i, size)
    for first in range(0, size, 8):
        mirror_panel(inverse + first * size, inverse, first, size)
    return True


cdef inline void sweep_panel(
    double* panel, Py_ssize_t first, Py_ssize_t t, Py_ssize_t rank, Py_ssize_t size, double inverse,
    double* scaled, double* row,
) noexcept nogil:
    """Sweep on the panel's row t. That row is left in `row`, and over its pivot in `scaled`."""
    cdef Py_ssize_t i
    for i in range(size // LANES):
        (<vec*>row)[i] = (<vec*>(panel + t * size))[i]
        (<vec*>scaled)[i] = inverse * (<vec*>row)[i]
    update_rows(panel, rank, size, size, 1, -1, row + first, scaled)
    copy(panel + t * size, scaled, size)
    for i in range(rank):
        panel[i * size + first + t] = scaled[first + i]
    panel[t * size + first + t] = -inverse
