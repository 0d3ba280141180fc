"""What all stages share. stage.pxd explains the terms."""

cimport numpy as cnp

from cohercast._kernels.linalg.operators cimport Span

import numpy as np

cnp.import_array()


cdef class Stage:
    """`model` is a reconciliation.online.model.Model, and `part` this stage's entry in its schema."""

    def __init__(self, model, part):
        self.kept, self.shape, self.row = [], model.shape, model.row
        self.aggregate, self.order = self.operator(model.aggregate), <int*>self.keep(model.order)

    cdef void* keep(self, array) except? NULL:
        """The array's contents, aligned to the cache, for as long as this stage lives."""
        if array is None:
            return NULL
        cdef cnp.ndarray memory = np.empty(array.nbytes + 64, np.uint8)
        cdef size_t start = -<size_t>cnp.PyArray_DATA(memory) % 64
        np.ndarray(array.shape, array.dtype, memory, start)[...] = array
        self.kept.append(memory)
        return <char*>cnp.PyArray_DATA(memory) + start

    cdef Operator operator(self, matrix) except *:
        """Not a copy: stages share these."""
        cdef Operator result
        self.kept.append(matrix)
        result.outputs, result.inputs = matrix.shape
        result.outputs_padded = matrix.outputs_padded
        result.form, result.table = matrix.form, <double*>cnp.PyArray_DATA(matrix.table)
        result.spans = <Span*>cnp.PyArray_DATA(matrix.spans)
        result.starts, result.columns = <int*>cnp.PyArray_DATA(matrix.starts), <int*>cnp.PyArray_DATA(matrix.columns)
        result.values = <double*>cnp.PyArray_DATA(matrix.values)
        return result

    cdef void run(self, const Block* block) noexcept nogil:
        pass


cdef class InputStage(Stage):
    """The first stage, which reads the caller's arrays."""

    cdef bint refuses(self, const Call* call, Py_ssize_t ticks) noexcept nogil:
        """Whether the input holds a value that must not reach the state."""
        return False


cdef class Projector(Stage):
    """A stage that can also solve a projection for another."""

    cdef void project(self, const Block* block, const double* variances, const double* x, double* z) noexcept nogil:
        """z <- (D[aggregates] + A D[leaves] A')^-1 x, for a lone model and the nodes' variances D."""
        pass
