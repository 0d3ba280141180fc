from cohercast._kernels.tick_types cimport Call, Mode, Plan, TickKernel, Workspace


cdef struct Core:  # all that a tick needs without the GIL
    const TickKernel* kernel
    Plan* plans  # one a horizon
    double** states
    double** queues
    Workspace** workspaces  # workers x horizons
    Py_ssize_t horizons, members, groups, workers, nodes, series, regressors
    double tick_cost  # rough nanoseconds for one member
    long long clock
    bint issued  # at the current tick
    bint started  # has ever issued, which fixes the number of regressors
    int busy


cdef void open_call(
    const Core* core, Call* call, Mode mode, const double* base, const double* observed,
    double* mean, double* variance, double* tail,
) noexcept nogil
cdef bint is_refused(const Core* core, const Call* call, Py_ssize_t ticks) noexcept nogil
cdef void run_ticks(Core* core, Call* call, Py_ssize_t first, Py_ssize_t last) noexcept nogil


cdef class Engine:
    cdef Core core
    cdef list owned
    cdef tuple base_shape, observed_shape, regressor_shape, row_shape
    cdef readonly list states, queues, window_solvers
    cdef object failure

    cdef void* keep(self, array) except? NULL
    cdef void load_plan(self, Plan* plan, model) except *
    cdef void lock(self) except *
    cdef void run_interruptibly(self, Call* call, Py_ssize_t ticks) except *
