from numpy cimport npy_intp

from cohercast._kernels.spectra_types cimport Job, Scratch, InputArray, SpectraKernel


cdef class Driver:
    cdef Job job
    cdef const SpectraKernel* kernel
    cdef Scratch* scratches  # one a worker
    cdef InputArray* forecasts
    cdef Py_ssize_t workers
    cdef list owned
    cdef int busy

    cdef void* keep(self, array) except? NULL
    cdef void* handle_of(self, plan) except? NULL
    cdef void* zeroed(self, npy_intp size) except? NULL
    cdef void describe(self, InputArray* source, array, bint has_channels) except *
    cdef void make_scratch(self) except *
