"""Welch spectra, the scores made from them, and the reference error.

Compiled once for each instruction set, and once with a single lane for lone or very long windows.
Instances never mix, so its neighbours cannot change an instance's result.
"""

from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, NAN, ldexp
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from cohercast._kernels.platform.lanes cimport *
from cohercast._kernels.spectra_types cimport *

include "tiles.pxi"
include "stages.pxi"
include "lengthwise.pxi"
include "transforms.pxi"
include "scores.pxi"
include "scan.pxi"
include "multiple.pxi"
include "reference.pxi"


cdef void run(const Job* job, Scratch* scratch, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    """Do a range of pieces: chains in a scan, otherwise groups of instances."""
    cdef Group group
    cdef Py_ssize_t piece, size = 1 if job.lengthwise else LANES
    for piece in range(first, last):
        if job.kind == SCAN:
            scan_chain(job, scratch, piece)
            continue
        locate_group(job, &group, piece * size, min(size, job.instances - piece * size))
        if job.kind == MULTIPLE:
            score_multiple(job, scratch, &group)
        elif job.kind == ERRORS:
            measure_group(job, scratch, &group)
        else:
            score_group(job, scratch, &group)


cdef SpectraKernel kernel = SpectraKernel(LANES, run)
address = <size_t>&kernel
lanes = LANES
