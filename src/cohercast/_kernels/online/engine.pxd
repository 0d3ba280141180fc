from cpython.ref cimport PyObject

from cohercast._kernels.online.calibrators.readers cimport Reader
from cohercast._kernels.online.stage cimport Call, InputStage, Mode, Shape, Tick


cdef struct Horizon:  # one horizon's memory. The forecasts of tick t are in slot t mod `slots`
    double* states
    double* queues
    Py_ssize_t delay, slots


cdef struct Workspace:  # one thread's
    double* scratch
    Tick* ticks


cdef class Engine:
    cdef PyObject** stages
    cdef Horizon* by_horizon
    cdef Workspace* workspaces
    cdef Shape shape
    cdef Py_ssize_t stage_count, horizons, members, group, groups, workers, block, state_size, slot_size
    cdef double tick_cost  # rough nanoseconds for one member
    cdef long long clock
    cdef bint issued  # at the current tick
    cdef bint started  # has ever issued, which fixes the number of regressors
    cdef Py_ssize_t state_lines, slot_lines, row_lines  # that each stage fetches ahead
    cdef bint fleet, calls_python, takes_stated
    cdef int busy
    cdef InputStage source
    cdef readonly Reader reader
    cdef readonly list states, queues
    cdef public object handle  # what embed/reconciler.pyx gave out, if anything
    cdef list pipeline
    cdef object memory
    cdef Py_ssize_t models
    cdef tuple base_shape, mean_shape, observed_shape, regressor_shape, row_shape, stated_shape, spread_shape

    cdef void open_call(
        self, Call* call, Mode mode, const double* base, const double* observed, double* mean, double* spread
    ) noexcept nogil
    cdef void run_ticks(self, const Call* call, Py_ssize_t first, Py_ssize_t last) noexcept nogil
    cdef void run_interruptibly(self, const Call* call, Py_ssize_t ticks) except *
    cdef void lock(self) except *
