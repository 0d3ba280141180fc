"""Routines on whole arrays that reconciliation needs outside the tick, compiled once for each instruction set."""

cimport numpy as cnp
from libc.math cimport copysign, fabs, sqrt
from scipy.linalg.cython_blas cimport dsyrk, dtrsm
from scipy.linalg.cython_lapack cimport dpstrf

from cohercast._kernels.platform.lanes cimport LANES, lane_sum, load_first, splat, store_first, vec

import numpy as np

cnp.import_array()

cdef double SMALLEST_PIVOT = 1e-12

include "dense.pxi"
include "sparse.pxi"
include "moments.pxi"
include "lasso.pxi"
