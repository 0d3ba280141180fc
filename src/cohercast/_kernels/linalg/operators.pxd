# Products with a hierarchy's constant matrices. reconciliation/online/operators.py picks each one's fastest form.

from cohercast._kernels.linalg.vectors cimport add_lanes, combine_rows, entry, fill
from cohercast._kernels.platform.lanes cimport LANES, splat, vec
from cohercast._kernels.platform.members cimport GROUP, WIDTH, each, fused, real


cdef enum Form:
    DENSE  # `table` is the transposed matrix, padded
    ROW_SPANS  # `table` has each row from its first entry to its last, which in a hierarchy are often close
    COLUMN_SPANS  # the same for each column
    SPARSE


cdef struct Span:
    int first, stop  # in the row or column; `first` is a multiple of 8
    int place  # in the table


cdef struct Operator:
    Py_ssize_t inputs, outputs, outputs_padded
    Form form
    const double* table
    const Span* spans
    const int* starts  # compressed sparse rows, whatever the form
    const int* columns
    const double* values


ctypedef void (*Product)(const Operator* matrix, const real* source, real* target) noexcept nogil


cdef inline void apply_sparse(const Operator* matrix, const real* source, real* target) noexcept nogil:
    cdef Py_ssize_t i, place, stop
    cdef real even, odd
    for i in range(matrix.outputs):
        even = odd = each(0)
        place, stop = matrix.starts[i], matrix.starts[i + 1]
        while place + 1 < stop:
            even += matrix.values[place] * source[matrix.columns[place]]
            odd += matrix.values[place + 1] * source[matrix.columns[place + 1]]
            place += 2
        if place < stop:
            even += matrix.values[place] * source[matrix.columns[place]]
        target[i] = even + odd
    for i in range(matrix.outputs, matrix.outputs_padded):
        target[i] = each(0)


cdef inline void apply_row_spans(const Operator* matrix, const real* source, real* target) noexcept nogil:
    cdef vec[2 * LANES] sums  # two for each lane, to hide their latency
    cdef const vec* values
    cdef const double* weights
    cdef Py_ssize_t i, j, n, count
    fill(target, 0, matrix.outputs_padded)
    for i in range(matrix.outputs):
        values, weights = <const vec*>(source + matrix.spans[i].first), matrix.table + matrix.spans[i].place
        count, j = (matrix.spans[i].stop - matrix.spans[i].first) // WIDTH, 0
        for n in range(2 * GROUP):
            sums[n] = splat(0)
        while j < count:
            for n in range(2 * GROUP):
                if j + n < count:
                    sums[n] = fused(entry(weights, j + n, True), values[j + n], sums[n])
            j += 2 * GROUP
        for n in range(GROUP):
            sums[n] += sums[GROUP + n]
        target[i] = add_lanes(sums)


cdef inline void apply_column_spans(const Operator* matrix, const real* source, real* target) noexcept nogil:
    cdef vec* sums
    cdef const double* weights
    cdef real value
    cdef Py_ssize_t i, j
    fill(target, 0, matrix.outputs_padded)
    for i in range(matrix.inputs):
        sums, weights, value = <vec*>(target + matrix.spans[i].first), matrix.table + matrix.spans[i].place, source[i]
        for j in range((matrix.spans[i].stop - matrix.spans[i].first) // WIDTH):
            sums[j] = fused(value, entry(weights, j, True), sums[j])


cdef inline void apply(
    const Operator* matrix, const real* source, Py_ssize_t inputs, real* target, Py_ssize_t padded
) noexcept nogil:
    """target <- matrix source, for a source without NaN. The caller gives the sizes, which may be constants to it."""
    cdef Product[4] products
    if matrix.form == DENSE and padded > 8:
        combine_rows(target, source, matrix.table, True, inputs, padded, 2)
    elif matrix.form == DENSE:
        combine_rows(target, source, matrix.table, True, inputs, padded, 4 if LANES == 8 else 2)
    else:  # called through a table, or every caller would hold a copy of all three
        products[<int>ROW_SPANS], products[<int>COLUMN_SPANS] = apply_row_spans, apply_column_spans
        products[<int>SPARSE] = apply_sparse
        products[<int>matrix.form](matrix, source, target)


cdef inline void apply_to_each(
    const Operator* matrix, const real* sources, Py_ssize_t inputs, real* targets, Py_ssize_t padded,
    Py_ssize_t count, Py_ssize_t stride,
) noexcept nogil:
    """`apply` for a constant `count` of up to 4 arrays, `stride` apart, which reads the matrix once."""
    cdef real[4] sums
    cdef Py_ssize_t c, i, place, width = padded // WIDTH
    if matrix.form == DENSE:
        for i in range(0, width - 1, 2):
            apply_columns(matrix.table, sources, inputs, targets, width, count, stride, i, 2)
        if width % 2:
            apply_columns(matrix.table, sources, inputs, targets, width, count, stride, width - 1, 1)
    elif matrix.form == SPARSE:
        for i in range(matrix.outputs):
            for c in range(count):
                sums[c] = each(0)
            for place in range(matrix.starts[i], matrix.starts[i + 1]):
                for c in range(count):
                    sums[c] += matrix.values[place] * sources[c * stride + matrix.columns[place]]
            for c in range(count):
                targets[c * stride + i] = sums[c]
    else:
        for c in range(count):
            apply(matrix, sources + c * stride, inputs, targets + c * stride, padded)


cdef inline void apply_columns(
    const double* dense, const real* sources, Py_ssize_t inputs, real* targets, Py_ssize_t step,
    Py_ssize_t count, Py_ssize_t stride, Py_ssize_t first, Py_ssize_t width,
) noexcept nogil:
    cdef vec[4][2] sums
    cdef Py_ssize_t c, i, j
    for c in range(count):
        for j in range(width):
            sums[c][j] = splat(0)
    for i in range(inputs):
        for c in range(count):
            for j in range(width):
                sums[c][j] = fused(sources[c * stride + i], entry(dense, i * step + first + j, True), sums[c][j])
    for c in range(count):
        for j in range(width):
            (<vec*>(targets + c * stride))[first + j] = sums[c][j]
