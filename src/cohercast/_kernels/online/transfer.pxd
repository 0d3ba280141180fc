# Between the caller's arrays, which have a row for each member, and the group's reals.

from cohercast._kernels.linalg.vectors cimport blank, read_padded
from cohercast._kernels.online.stage cimport LARGEST_VALUE, Block, Shape
from cohercast._kernels.platform.lanes cimport (
    LANES, any_above, gather_doubles, larger, load_first, splat, store_first, transpose, vec,
)
from cohercast._kernels.platform.members cimport GROUP, PAD, Members, real


cdef inline bint has_overflow(const double* values, Py_ssize_t count) noexcept nogil:
    """Whether any value is infinite or too large to square twice. NaN is a gap, not an overflow."""
    cdef Py_ssize_t j, whole = count // LANES
    cdef vec value, largest = splat(0)
    for j in range(whole):
        value = (<const vec*>values)[j]
        largest = larger(value * value, largest)
    if count % LANES:
        value = load_first(values + whole * LANES, count % LANES)
        largest = larger(value * value, largest)
    return any_above(largest, splat(LARGEST_VALUE * LARGEST_VALUE))


cdef inline void find_rows(double** rows, const Block* block, const double* first, Py_ssize_t stride) noexcept nogil:
    """Spare lanes stand on the last member's row."""
    cdef Py_ssize_t i
    for i in range(GROUP):
        rows[i] = <double*>first + min(i, block.members - 1) * stride


cdef inline const real* take_in(
    real* room, const Block* block, const double* source, Py_ssize_t stride, Py_ssize_t count, Members skipped
) noexcept nogil:
    """The group's values, with gaps for those who skip. A lone model reads the caller's own."""
    cdef (double*)[LANES] rows
    cdef vec[LANES] square
    cdef Py_ssize_t i, j, part
    if GROUP == 1 or source == NULL:
        return <const real*>source
    find_rows(rows, block, source, stride)
    if count < <Py_ssize_t>LANES:
        for j in range(count):
            (<vec*>room)[j] = gather_doubles(<const char**>rows, j * sizeof(double))
    else:
        for part in range((count + LANES - 1) // LANES):
            j = min(part * LANES, count - LANES)  # the last square overlaps the one before
            for i in range(LANES):
                square[i] = (<const vec*>(rows[i] + j))[0]
            transpose(square)
            for i in range(LANES):
                (<vec*>room)[j + i] = square[i]
    blank(room, skipped, count)
    return room


cdef inline void give_out(
    double* target, Py_ssize_t stride, const Block* block, const real* source, Py_ssize_t count
) noexcept nogil:
    cdef (double*)[LANES] rows
    cdef vec[LANES] square
    cdef Py_ssize_t i, j, part, whole = count // LANES
    if GROUP == 1:
        for j in range(whole):
            (<vec*>target)[j] = (<const vec*>source)[j]
        if count % LANES:
            store_first(target + whole * LANES, (<const vec*>source)[whole], count % LANES)
    elif whole == 0:
        for i in range(block.members):
            for j in range(count):
                target[i * stride + j] = (<const double*>(source + j))[i]
    else:
        find_rows(rows, block, target, stride)
        for part in range((count + LANES - 1) // LANES):
            j = min(part * LANES, count - LANES)
            for i in range(LANES):
                square[i] = (<const vec*>source)[j + i]
            transpose(square)
            for i in range(LANES):  # spare lanes first, for the last member to overwrite
                (<vec*>(rows[LANES - 1 - i] + j))[0] = square[LANES - 1 - i]


cdef inline void write_nodes(
    Shape s, const int* order, const Block* block, double* target, Py_ssize_t stride, const real* nodes, real* room
) noexcept nogil:
    """A node array, without its padding and in the caller's order."""
    cdef Py_ssize_t j
    if order != NULL:
        for j in range(s.k + s.m):
            room[order[j]] = nodes[j if j < s.k else j - s.k + s.k_padded]
        give_out(target, stride, block, room, s.k + s.m)
    elif PAD == 1:
        give_out(target, stride, block, nodes, s.k + s.m)
    else:
        give_out(target, stride, block, nodes, s.k)
        give_out(target + s.k, stride, block, nodes + s.k_padded, s.m)


cdef inline Members read_nodes(
    Shape s, const int* order, real* nodes, const real* source, real* room
) noexcept nogil:
    """The reverse, from what `take_in` gave; say for whom any is NaN."""
    cdef Py_ssize_t j
    if order != NULL:
        for j in range(s.k + s.m):
            room[j] = source[order[j]]
        source = room
    return read_padded(nodes, source, NULL, s.k) | read_padded(nodes + s.k_padded, source + s.k, NULL, s.m)
