"""Owns a reconciler's memory, and drives the tick over arrays that are ready for it."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals

from cohercast._kernels.arena cimport Arena, allocate, take
from cohercast._kernels.threads cimport claim, release, share_out
from cohercast._kernels.tick_types cimport *

import numpy as np

cnp.import_array()

MODES = {"step": STEP, "observe": OBSERVE, "issue": ISSUE, "predict": PREDICT}
PRIORS = {"given": GIVEN_PRIOR, "bottom_up": BOTTOM_UP_PRIOR, "variance": VARIANCE_PRIOR}

cdef double CHUNK_NANOSECONDS = 2e7  # between looks at Ctrl-C
cdef double THREAD_NANOSECONDS = 2e4  # of work that repays starting a thread
cdef Py_ssize_t PIECES_PER_WORKER = 64


cdef struct Job:
    const Core* core
    const Call* call
    Py_ssize_t pieces


cdef void open_call(
    const Core* core, Call* call, Mode mode, const double* base, const double* observed,
    double* mean, double* variance, double* tail,
) noexcept nogil:
    """Describe contiguous arrays of (ticks, members, [horizons,] values)."""
    cdef Py_ssize_t row = core.horizons * core.nodes
    call.mode, call.clock, call.horizons, call.members = mode, core.clock, core.horizons, core.members
    call.base, call.observed = stream(core, <double*>base, row), stream(core, <double*>observed, core.series)
    call.mean, call.variance, call.tail = stream(core, mean, row), stream(core, variance, row), stream(core, tail, row)
    call.regressors = stream(core, NULL, core.horizons * core.regressors)
    call.row_variance = stream(core, NULL, core.horizons)
    call.skipped = NULL


cdef inline Stream stream(const Core* core, double* data, Py_ssize_t row) noexcept nogil:
    return Stream(data, core.members * row, row)


cdef bint is_refused(const Core* core, const Call* call, Py_ssize_t ticks) noexcept nogil:
    """Whether the input holds a value that must not reach the state. A fleet skips those instead."""
    cdef (const Stream*)[4] streams = [&call.base, &call.observed, &call.regressors, &call.row_variance]
    cdef Py_ssize_t i
    if core.plans[0].option.fleet:
        return False
    for i in range(4):
        if streams[i].data != NULL and core.kernel.has_overflow(streams[i].data, ticks * streams[i].per_tick):
            return True
    if call.row_variance.data != NULL:
        for i in range(ticks * call.row_variance.per_tick):
            if not call.row_variance.data[i] > 0:
                return True
    return False


cdef void run_groups(void* context, Py_ssize_t worker, Py_ssize_t piece) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef const Core* core = job.core
    cdef Call call = job.call[0]
    cdef Py_ssize_t h
    call.first_group, call.last_group = 0, core.groups
    if job.pieces > 1:
        call.first_group = core.groups * piece // job.pieces
        call.last_group = core.groups * (piece + 1) // job.pieces
    for h in range(core.horizons):
        call.horizon, call.states, call.queues = h, core.states[h], core.queues[h]
        core.kernel.advance(&core.plans[h], core.workspaces[worker * core.horizons + h], &call)


cdef void run_ticks(Core* core, Call* call, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef Job job = Job(core, call, 1)
    cdef Py_ssize_t workers = 1
    call.first_tick, call.last_tick = first, last
    if core.workers > 1:
        workers += <Py_ssize_t>min(
            core.workers - 1.0, (last - first) * core.members * core.tick_cost / (2 * THREAD_NANOSECONDS)
        )
    if workers > 1:
        job.pieces = min(workers * PIECES_PER_WORKER, core.groups)
    if core.plans[0].option.windowed:  # its Python runs off the main thread, where Ctrl-C cannot split a tick
        share_out(run_groups, &job, job.pieces, workers, False)
    elif workers > 1:
        share_out(run_groups, &job, job.pieces, workers, True)
    else:
        run_groups(&job, 0, 0)
    if call.mode == STEP or call.mode == OBSERVE:
        core.clock += last - first
    if call.mode != PREDICT:
        core.issued = call.mode != OBSERVE
        core.started |= core.issued


cdef inline object view(const double* data, Py_ssize_t count):
    return cnp.PyArray_SimpleNewFromData(1, <cnp.npy_intp*>&count, cnp.NPY_DOUBLE, <void*>data)


cdef void solve_window(const Call* call, Workspace* work, Tick* tick, bint enqueue) noexcept with gil:
    cdef Engine engine = <Engine>call.owner
    cdef const Plan* plan = &engine.core.plans[call.horizon]
    cdef const Sizes* size = &plan.size
    cdef Py_ssize_t count = size.candidates
    try:
        solver = engine.window_solvers[call.horizon][tick.member]
        if tick.learns:
            solver.learn(
                view(tick.past_inputs, size.p), view(tick.error + size.k_padded, size.m),
                tick.weight, tick.slot[plan.slot_at.scalars + SLOT_ROW_VARIANCE],
            )
        if tick.issued:
            tick.data_weight = solver.solve(
                view(tick.inputs, size.p),
                view(tick.absent, size.p) > 0 if tick.gappy else None,
                view(tick.strengths, count),
                view(work.solutions, count * size.p_padded).reshape(count, -1),
                view(work.products, count * (size.m_padded + size.p_padded)).reshape(count, -1),
                view(tick.slot + plan.slot_at.inputs, size.p) if enqueue else None,
            )
    except BaseException as error:
        engine.failure = error
        tick.issued, tick.gappy = 0, 1


cdef inline double* ready_data(array, tuple shape, Py_ssize_t ticks, bint writable) noexcept:
    """The data of a plain float64 array of (ticks, *shape), or of `shape` if ticks < 0; otherwise NULL."""
    cdef Py_ssize_t i, lead = ticks >= 0
    if not cnp.PyArray_CheckExact(array):
        return NULL
    cdef cnp.ndarray values = <cnp.ndarray>array
    if cnp.PyArray_TYPE(values) != cnp.NPY_DOUBLE or cnp.PyArray_NDIM(values) != lead + len(shape):
        return NULL
    if not (cnp.PyArray_ISCARRAY(values) if writable else cnp.PyArray_ISCARRAY_RO(values)):
        return NULL
    if lead and cnp.PyArray_DIM(values, 0) != ticks:
        return NULL
    for i in range(len(shape)):
        if cnp.PyArray_DIM(values, lead + i) != <Py_ssize_t>shape[i]:
            return NULL
    return <double*>cnp.PyArray_DATA(values)


cdef inline object new_like(array):
    cdef cnp.ndarray values = <cnp.ndarray>array
    return cnp.PyArray_EMPTY(cnp.PyArray_NDIM(values), cnp.PyArray_DIMS(values), cnp.NPY_DOUBLE, 0)


cdef class Engine:
    """The state of every (horizon, member) model. `with engine:` keeps other threads out."""

    def __init__(self, models, shapes, Py_ssize_t members, Py_ssize_t workers, size_t kernel):
        cdef Core* core = &self.core
        cdef Arena arena = Arena(NULL, 0)
        cdef Py_ssize_t h, horizons = len(models)
        self.owned, self.states, self.queues, self.window_solvers = [], [], [], []
        self.base_shape, self.observed_shape, self.regressor_shape = shapes
        self.row_shape = self.base_shape[:len(self.base_shape) - 1]
        core.kernel = <const TickKernel*>kernel
        core.horizons, core.members, core.groups = horizons, members, (members - 1) // core.kernel.group + 1
        core.workers = min(workers, core.groups)
        core.plans = <Plan*>self.keep(np.zeros(horizons * sizeof(Plan), np.uint8))
        core.states = <double**>self.keep(np.zeros(horizons, np.uintp))
        core.queues = <double**>self.keep(np.zeros(horizons, np.uintp))
        core.workspaces = <Workspace**>self.keep(np.zeros(core.workers * horizons, np.uintp))
        for h in range(horizons):
            self.load_plan(&core.plans[h], models[h])
            core.tick_cost += models[h].tick_cost
        core.nodes = core.plans.size.k + core.plans.size.m
        core.series = core.plans.size.m // core.plans.size.period
        core.regressors = core.plans.size.p - core.plans.size.k

        carve_all(core, &arena)
        memory = allocate(&arena)
        carve_all(core, &arena)
        for h in range(horizons):
            size, delay = core.plans[h].size, core.plans[h].option.delay
            self.states.append(by_member(core, memory, core.states[h], (size.state,)))
            self.queues.append(by_member(core, memory, core.queues[h], (delay, size.slot)))

    cdef void* keep(self, array) except? NULL:
        """A cache-aligned copy that lives as long as the engine."""
        if array is None:
            return NULL
        cdef cnp.ndarray memory = np.empty(array.nbytes + 64, np.uint8)
        cdef size_t start = -<size_t>cnp.PyArray_DATA(memory) % 64
        np.ndarray(array.shape, array.dtype, memory, start)[...] = array
        self.owned.append(memory)
        return <char*>cnp.PyArray_DATA(memory) + start

    cdef void load_plan(self, Plan* plan, model) except *:
        cdef (Operator*)[4] operators = [&plan.aggregate, &plan.spread, &plan.coverage, &plan.overlap]
        cdef Operator* operator
        cdef Py_ssize_t i
        plan.size, plan.at, plan.slot_at, plan.option = model.sizes, model.at, model.slot_at, model.options
        for i, matrix in enumerate(model.operators):
            operator = operators[i]
            operator.outputs, operator.inputs = matrix.shape
            operator.outputs_padded = matrix.outputs_padded
            operator.dense, operator.values = <double*>self.keep(matrix.dense), <double*>self.keep(matrix.values)
            operator.starts, operator.columns = <int*>self.keep(matrix.starts), <int*>self.keep(matrix.columns)
        plan.forgetting, plan.strengths = <double*>self.keep(model.forgetting), <double*>self.keep(model.strengths)
        plan.barred = <double*>self.keep(model.barred)
        plan.precision, plan.pull = <double*>self.keep(model.precision), <double*>self.keep(model.pull)
        plan.row_starts = <int*>self.keep(model.row_starts)
        plan.overlap_positions = <int*>self.keep(model.overlap_positions)
        plan.overlap_sources = <int*>self.keep(model.overlap_sources)
        plan.overlap_entries = len(model.overlap_sources)
        plan.level, plan.order = <int*>self.keep(model.level), <int*>self.keep(model.order)
        plan.window_solver, plan.stored = solve_window, plan

    cdef void lock(self) except *:
        if not claim(&self.core.busy):
            raise RuntimeError("this reconciler is in use by another thread; give each thread its own, or a lock")

    def __enter__(self):
        self.lock()

    def __exit__(self, *error):
        release(&self.core.busy)

    @property
    def position(self):
        """(ticks observed, whether this tick's forecasts are issued, whether any ever were)."""
        return self.core.clock, self.core.issued, self.core.started

    @position.setter
    def position(self, value):
        self.core.clock, self.core.issued, self.core.started = value

    def advance(self, Mode mode, bint many, base, observed, regressors, row_variance, tuple out):
        """Return (mean, variance, tail, skipped); or None, with nothing changed, if an argument is not ready."""
        cdef Core* core = &self.core
        cdef Call call
        cdef Py_ssize_t ticks = -1
        cdef double newest
        if many:
            leader = observed if mode == OBSERVE else base
            if not cnp.PyArray_CheckExact(leader) or cnp.PyArray_NDIM(<cnp.ndarray>leader) == 0:
                return None
            ticks = cnp.PyArray_DIM(<cnp.ndarray>leader, 0)
        open_call(
            core, &call, mode, ready_data(base, self.base_shape, ticks, False),
            ready_data(observed, self.observed_shape, ticks, False), NULL, NULL, NULL,
        )
        if not many and len(self.observed_shape) == 0 and isinstance(observed, float):
            newest = observed
            call.observed.data = &newest
        if call.observed.data == NULL and observed is not None:
            return None

        mean = variance = tail = skipped = None
        if mode != OBSERVE:
            call.regressors.data = ready_data(regressors, self.regressor_shape, ticks, False)
            call.row_variance.data = ready_data(row_variance, self.row_shape, ticks, False)
            if call.base.data == NULL or (call.row_variance.data == NULL and row_variance is not None):
                return None
            if call.regressors.data == NULL and (core.regressors or regressors is not None):
                return None
            if out is None and many:  # one block, since fresh pages cost as much as the ticks that fill them
                mean, variance, tail = np.empty((3, *base.shape))
            elif out is None:
                mean, variance, tail = new_like(base), new_like(base), new_like(base)
            else:
                mean, variance, tail, skipped = out
            call.mean.data = ready_data(mean, self.base_shape, ticks, True)
            call.variance.data = ready_data(variance, self.base_shape, ticks, True)
            call.tail.data = ready_data(tail, self.base_shape, ticks, True)
            if call.mean.data == NULL or call.variance.data == NULL or call.tail.data == NULL:
                return None
        if core.plans[0].option.fleet:
            shape = tuple([ticks, core.members] if many else [core.members])
            if not (cnp.PyArray_CheckExact(skipped) and skipped.shape == shape and skipped.dtype == bool
                    and cnp.PyArray_ISCARRAY(<cnp.ndarray>skipped)):
                skipped = np.empty(shape, bool)
            call.skipped = <unsigned char*>cnp.PyArray_DATA(<cnp.ndarray>skipped)

        ticks = ticks if many else 1
        if is_refused(core, &call, ticks):
            return None
        self.lock()
        try:
            if mode == ISSUE and core.issued:
                raise RuntimeError(
                    "forecasts were already issued at this tick: call observe() first, with None if nothing "
                    "arrived, or use predict(), which changes nothing"
                )
            call.clock, call.owner = core.clock, <void*>self
            self.run_interruptibly(&call, ticks)
        finally:
            release(&core.busy)
        return mean, variance, tail, skipped

    cdef void run_interruptibly(self, Call* call, Py_ssize_t ticks) except *:
        cdef Core* core = &self.core
        cdef Py_ssize_t first = 0
        cdef Py_ssize_t chunk = <Py_ssize_t>(CHUNK_NANOSECONDS * core.workers / (core.tick_cost * core.members))
        chunk = chunk - chunk % PAD if chunk >= PAD else chunk + 1
        while first < ticks:
            if first:
                PyErr_CheckSignals()
            with nogil:
                run_ticks(core, call, first, min(first + chunk, ticks))
            if self.failure is not None:
                failure, self.failure = self.failure, None
                raise failure
            first += chunk


cdef void carve_all(Core* core, Arena* arena) noexcept:
    cdef Py_ssize_t h, worker, lanes = core.groups * core.kernel.group
    for h in range(core.horizons):
        core.states[h] = take(arena, lanes * core.plans[h].size.state)
        core.queues[h] = take(arena, lanes * core.plans[h].option.delay * core.plans[h].size.slot)
        for worker in range(core.workers):
            core.workspaces[worker * core.horizons + h] = core.kernel.carve(&core.plans[h], arena)


cdef object by_member(const Core* core, cnp.ndarray memory, const double* start, tuple shape):
    """A view of (groups, members of a group, *shape), which owns its memory."""
    cdef Py_ssize_t offset = (start - <double*>cnp.PyArray_DATA(memory)) * sizeof(double)
    return np.moveaxis(np.ndarray((core.groups, *shape, core.kernel.group), np.float64, memory, offset), -1, 1)
