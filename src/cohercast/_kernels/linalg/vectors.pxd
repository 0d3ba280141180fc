# Operations on padded arrays. Every count is in reals, and no sum's order depends on the build.

from libc.math cimport INFINITY, NAN

from cohercast._kernels.platform.lanes cimport LANES, larger, load_first, splat, vec, where_above
from cohercast._kernels.platform.members cimport (
    EVERYONE, GROUP, PAD, WIDTH, Members, above_anywhere, each, fused, node_sum, only, real, widen,
)


cdef inline Members others(Members members) noexcept nogil:
    return members ^ EVERYONE


cdef inline vec unless_gap(vec value, vec present, vec missing) noexcept nogil:
    return where_above(splat(INFINITY), value, present, missing)


cdef inline vec magnitude(vec value) noexcept nogil:
    return larger(value, -value)


cdef inline vec entry(const void* values, Py_ssize_t j, bint shared) noexcept nogil:
    """Vector j of an array of reals, or of doubles that all members share."""
    if shared and GROUP > 1:
        return splat((<const double*>values)[j])
    return (<const vec*>values)[j]


cdef inline void fill(real* target, double value, Py_ssize_t padded) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(padded // WIDTH):
        (<vec*>target)[j] = splat(value)


cdef inline void blank(real* target, Members members, Py_ssize_t padded) noexcept nogil:
    cdef Py_ssize_t j
    if not members:
        return
    for j in range(padded // WIDTH):
        (<vec*>target)[j] = only(members, splat(NAN), (<vec*>target)[j])


cdef inline void copy(real* target, const real* source, Py_ssize_t padded) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(padded // WIDTH):
        (<vec*>target)[j] = (<const vec*>source)[j]


cdef inline Members read_padded(real* target, const real* source, const real* less, Py_ssize_t count) noexcept nogil:
    """Copy values into a padded array, less another if given; say for whom any result is NaN."""
    cdef Py_ssize_t j, whole = count // WIDTH
    cdef vec value, total = splat(0)
    for j in range((count + PAD - 1) // <size_t>PAD * (PAD // WIDTH)):
        if j < whole:
            value = (<const vec*>source)[j]
        else:
            value = load_first(<const double*>(source + whole * WIDTH), count % WIDTH if j == whole else 0)
        if less != NULL:
            value -= (<const vec*>less)[j]
        if GROUP == 1 or target != source:
            (<vec*>target)[j] = value
        total += value
    return above_anywhere(unless_gap(total, splat(0), splat(1)), splat(0))


cdef inline real add_lanes(vec* sums) noexcept nogil:
    """LANES running sums, which take GROUP vectors, added pairwise as the lanes of one vector are."""
    cdef Py_ssize_t i, _, parts = GROUP
    for _ in range(3):
        parts //= 2
        for i in range(parts):
            sums[i] += sums[i + parts]
    return node_sum(sums[0])


cdef inline real sum_of(const real* values, Py_ssize_t count) noexcept nogil:
    cdef vec[LANES] sums
    cdef Py_ssize_t i, j, whole = count // WIDTH
    for i in range(GROUP):
        sums[i] = splat(0)
    for j in range((whole + GROUP - 1) // GROUP):
        for i in range(GROUP):
            if j * GROUP + i < whole:
                sums[i] += (<const vec*>values)[j * GROUP + i]
    if count % WIDTH:
        sums[0] += load_first(<const double*>(values + whole * WIDTH), count % WIDTH)
    return add_lanes(sums)


cdef inline void add_scaled(real* target, real scale, const real* source, Py_ssize_t padded) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(padded // WIDTH):
        (<vec*>target)[j] = fused(scale, (<const vec*>source)[j], (<vec*>target)[j])


cdef inline void update_columns(
    vec* matrix, Py_ssize_t rows, Py_ssize_t stride, real decay, real scale,
    const real* left, const vec* right, Py_ssize_t width,
) noexcept nogil:
    """`width` is a constant up to 4, so that the right-hand vectors stay in registers."""
    cdef vec[4] scaled
    cdef vec value
    cdef Py_ssize_t i, j
    for j in range(width):
        scaled[j] = scale * right[j]
    for i in range(rows):
        value = widen(left[i])
        for j in range(width):
            matrix[j] = fused(value, scaled[j], decay * matrix[j])
        matrix += stride


cdef inline void update_rows(
    real* matrix, Py_ssize_t rows, Py_ssize_t stride, Py_ssize_t padded,
    real decay, real scale, const real* left, const real* right,
) noexcept nogil:
    """matrix <- decay matrix + scale left right', for a few rows."""
    cdef Py_ssize_t j, width = padded // WIDTH, last = width & ~3, step = stride // WIDTH
    for j in range(0, last, 4):
        update_columns(<vec*>matrix + j, rows, step, decay, scale, left, <const vec*>right + j, 4)
    if width - last == 3:
        update_columns(<vec*>matrix + last, rows, step, decay, scale, left, <const vec*>right + last, 3)
    elif width - last == 2:
        update_columns(<vec*>matrix + last, rows, step, decay, scale, left, <const vec*>right + last, 2)
    elif width - last == 1:
        update_columns(<vec*>matrix + last, rows, step, decay, scale, left, <const vec*>right + last, 1)


cdef inline void rank_one_update(
    real* matrix, Py_ssize_t rows, Py_ssize_t stride, Py_ssize_t padded,
    real decay, real scale, const real* left, const real* right,
) noexcept nogil:
    """The same for any number of rows, taken eight at a time so that memory is read nearly in order."""
    cdef Py_ssize_t i
    for i in range(0, rows, 8):
        update_rows(matrix + i * stride, min(rows - i, 8), stride, padded, decay, scale, left + i, right)


cdef inline void combine_columns(
    vec* target, const real* weights, const void* matrix, bint shared, Py_ssize_t first,
    Py_ssize_t rows, Py_ssize_t stride, Py_ssize_t width, Py_ssize_t chains,
) noexcept nogil:
    """`width` is a constant up to 4. Rows go in turn to 2 or 4 `chains` of sums, to hide their latency."""
    cdef vec[4][4] sums
    cdef Py_ssize_t i, j
    cdef const real* end = weights + rows
    for i in range(chains):
        for j in range(width):
            sums[i][j] = splat(0)
    while weights + chains <= end:
        for i in range(chains):
            for j in range(width):
                sums[i][j] = fused(weights[i], entry(matrix, first + i * stride + j, shared), sums[i][j])
        weights, first = weights + chains, first + chains * stride
    for i in range(chains - 1):
        if weights + i < end:
            for j in range(width):
                sums[i][j] = fused(weights[i], entry(matrix, first + i * stride + j, shared), sums[i][j])
    for j in range(width):
        target[j] = sums[0][j] + sums[1][j] if chains == 2 else (sums[0][j] + sums[1][j]) + (sums[2][j] + sums[3][j])


cdef inline void combine_rows(
    real* target, const real* weights, const void* matrix, bint shared,
    Py_ssize_t rows, Py_ssize_t padded, Py_ssize_t chains,
) noexcept nogil:
    """target <- weights' matrix"""
    cdef Py_ssize_t j, width = padded // WIDTH, last = width & ~3
    for j in range(0, last, 4):
        combine_columns(<vec*>target + j, weights, matrix, shared, j, rows, width, 4, chains)
    if width - last == 3:
        combine_columns(<vec*>target + last, weights, matrix, shared, last, rows, width, 3, chains)
    elif width - last == 2:
        combine_columns(<vec*>target + last, weights, matrix, shared, last, rows, width, 2, chains)
    elif width - last == 1:
        combine_columns(<vec*>target + last, weights, matrix, shared, last, rows, width, 1, chains)


cdef inline real dot(const real* left, const real* right, Py_ssize_t padded) noexcept nogil:
    """Unlike sum_of, its rounding depends on the build."""
    cdef vec total = splat(0)
    cdef Py_ssize_t j
    for j in range(padded // WIDTH):
        total = fused((<const vec*>left)[j], (<const vec*>right)[j], total)
    return node_sum(total)
