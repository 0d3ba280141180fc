"""FFTW plans, through pyfftw's Cython interface."""

from pyfftw cimport FFTW, fftw_exe

from pyfftw.pyfftw import empty_aligned

from cohercast._forks import fork_waits


cdef class DftPlan:
    """A DFT along some axes, for any 64-byte-aligned arrays of that shape."""

    cdef FFTW plan
    cdef object lock
    cdef readonly size_t execute, handle

    def __init__(self, tuple shape, axes, bint in_place):
        source = empty_aligned(shape, "complex128", n=64)
        target = source if in_place else empty_aligned(shape, "complex128", n=64)
        self.lock = fork_waits  # pyfftw locks FFTW's planner to make a plan, and to destroy one
        with self.lock:
            # Estimated plans repeat exactly, and a threaded one would hang after fork.
            self.plan = FFTW(source, target, axes=axes, flags=("FFTW_ESTIMATE", "FFTW_DESTROY_INPUT"), threads=1)
        cdef fftw_exe executor = self.plan.get_fftw_exe()
        self.execute, self.handle = <size_t>executor._fftw_execute, <size_t>executor._plan

    def __del__(self):
        if self.plan is not None:
            with self.lock:
                self.plan = None
