"""Routines on whole arrays that reconciliation needs outside the tick, compiled once for each instruction set."""

cimport numpy as cnp
from libc.math cimport copysign, fabs, isfinite, sqrt
from libc.stdint cimport uint64_t
from scipy.linalg.cython_blas cimport dgemm, dsyrk, dtrsm
from scipy.linalg.cython_lapack cimport dpstrf

from cohercast._kernels.platform.lanes cimport (
    LANES, lane, lane_sum, load_first, root, splat, store_first, transpose, vec, where_above,
)

import numpy as np
from scipy.sparse import csc_array

cnp.import_array()

cdef extern from * nogil:
    int count_bits "__builtin_popcountll" (uint64_t bits)
    int lowest_bit "__builtin_ctzll" (uint64_t bits)

cdef double SMALLEST_PIVOT = 1e-12

include "dense.pxi"
include "products.pxi"
include "ordering.pxi"
include "sparse.pxi"
include "lane_factors.pxi"
include "moments.pxi"
include "lasso.pxi"
