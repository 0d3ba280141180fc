"""FFTW plans, through pyfftw's Cython interface. No other module touches pyfftw."""

from pyfftw cimport FFTW, fftw_exe

import pyfftw


cdef class Plan:
    """A complex DFT over all axes but the last, for any 64-byte-aligned arrays of that shape."""

    cdef FFTW plan
    cdef readonly size_t execute, handle
    cdef readonly bint in_place

    def __init__(self, tuple shape, bint in_place):
        source = pyfftw.empty_aligned(shape, "complex128", n=64)
        target = source if in_place else pyfftw.empty_aligned(shape, "complex128", n=64)
        # Estimated plans repeat exactly, and a threaded one would hang after fork.
        flags = ("FFTW_ESTIMATE", "FFTW_DESTROY_INPUT")
        self.plan = pyfftw.FFTW(source, target, axes=range(len(shape) - 1), flags=flags, threads=1)
        self.in_place = in_place
        cdef fftw_exe executor = self.plan.get_fftw_exe()
        self.execute, self.handle = <size_t>executor._fftw_execute, <size_t>executor._plan
