"""Owns a reconciler's memory, and takes its stages through arrays that are ready for them."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals

from cohercast._kernels.online.stage cimport ISSUE, LONGEST_BLOCK, OBSERVE, PREDICT, STEP, Block, Scalars, Stage, Stream
from cohercast._kernels.platform.arena cimport Arena, allocate, take
from cohercast._kernels.platform.lanes cimport flush_subnormals, prefetch, restore_subnormals
from cohercast._kernels.platform.threads cimport claim, release, share_out

import numpy as np

cnp.import_array()

MODES = {"step": STEP, "observe": OBSERVE, "issue": ISSUE, "predict": PREDICT}

cdef double CHUNK_NANOSECONDS = 2e7  # between looks at Ctrl-C
cdef double THREAD_NANOSECONDS = 2e4  # of work that repays starting a thread
cdef Py_ssize_t PIECES_PER_WORKER = 64
cdef Py_ssize_t CACHED = 2 ** 19  # doubles of pending forecasts, up to which fetching ahead costs more than it saves
cdef Py_ssize_t LARGEST_FETCHED = 2048  # doubles; the processor follows a longer run by itself


cdef struct TickRange:
    PyObject* engine
    const Call* call
    Py_ssize_t first, last, pieces
    long long clock  # of the first tick


cdef struct Upcoming:
    (const double*)[6] starts
    Py_ssize_t[6] lines  # of the cache, for each stage to fetch


cdef void run_piece(void* context, Py_ssize_t worker, Py_ssize_t piece) noexcept nogil:
    cdef const TickRange* span = <TickRange*>context
    run_groups(<Engine>span.engine, span, worker, piece)


cdef inline void run_groups(Engine engine, const TickRange* span, Py_ssize_t worker, Py_ssize_t piece) noexcept nogil:
    cdef Py_ssize_t h, group, first_group = 0, last_group = engine.groups
    cdef const Horizon* horizon
    cdef Block block
    if span.pieces > 1:
        first_group, last_group = engine.groups * piece // span.pieces, engine.groups * (piece + 1) // span.pieces
    block.ticks, block.scratch = engine.workspaces[worker].ticks, engine.workspaces[worker].scratch
    block.call, block.callers_mode = span.call, flush_subnormals()
    for h in range(engine.horizons):
        horizon = &engine.by_horizon[h]
        block.horizon, block.delay = h, horizon.delay
        for group in range(first_group, last_group):
            block.member = group * engine.group
            block.members = min(engine.group, engine.members - block.member)
            block.state = horizon.states + group * engine.state_size
            run_blocks(engine, span, &block, horizon.queues + group * horizon.slots * engine.slot_size)
    restore_subnormals(block.callers_mode)


cdef inline void run_blocks(Engine engine, const TickRange* span, Block* block, double* queue) noexcept nogil:
    """A ring has a block's worth of slots beyond the pending ones, so no stage overwrites what a later one needs.

    `predict` writes to those spare slots alone.
    """
    cdef Py_ssize_t i, slots = engine.by_horizon[block.horizon].slots, first = span.first
    cdef bint predicts = block.call.mode == PREDICT
    cdef bint fetches = block.call.mode == STEP and (engine.slot_lines or engine.row_lines and span.last > first + 1)
    cdef Py_ssize_t start = (span.clock + predicts + slots) % slots, slot = start, due
    cdef Tick* tick
    cdef Upcoming upcoming
    while first < span.last:
        block.count = min(engine.block, span.last - first)
        if predicts:
            slot = start
        for i in range(block.count):
            tick, due = &block.ticks[i], slot - block.delay
            tick.index, tick.clock = first + i, span.clock + (0 if predicts else first + i - span.first)
            tick.now, tick.due = queue + slot * engine.slot_size, queue + (due + slots * (due < 0)) * engine.slot_size
            slot = 0 if slot + 1 == slots else slot + 1
        if fetches and first + block.count < span.last:
            find_upcoming(engine, block, queue, first + block.count, slot, 0, &upcoming)
        elif fetches:
            find_upcoming(engine, block, queue, span.first, start, 1, &upcoming)
        for i in range(engine.stage_count):
            if fetches:
                fetch_part(&upcoming, i)
            (<Stage>engine.stages[i]).run(block)
        first += block.count


cdef inline void find_upcoming(
    Engine engine, const Block* block, const double* queue, Py_ssize_t t, Py_ssize_t slot, Py_ssize_t groups_on,
    Upcoming* upcoming,
) noexcept nogil:
    """What a fleet needs next lies too far away for the processor to guess: tick t, of this group or the next."""
    cdef (const Stream*)[3] streams = [&block.call.base, &block.call.mean, &block.call.spread]
    cdef Py_ssize_t i, slots = engine.by_horizon[block.horizon].slots, due = slot - block.delay
    cdef Py_ssize_t member = block.member + groups_on * engine.group
    queue += groups_on * slots * engine.slot_size
    upcoming.starts[0] = queue + (due + slots * (due < 0)) * engine.slot_size
    upcoming.starts[1], upcoming.starts[2] = block.state + engine.state_size, queue + slot * engine.slot_size
    upcoming.lines[0] = upcoming.lines[2] = engine.slot_lines
    upcoming.lines[1] = groups_on * engine.state_lines
    for i in range(3):
        upcoming.starts[3 + i] = streams[i].data + t * streams[i].per_tick + member * streams[i].per_member
        upcoming.lines[3 + i] = engine.row_lines


cdef Py_ssize_t lines_for_each_stage(Engine engine, Py_ssize_t doubles) noexcept:
    return doubles // (8 * engine.stage_count) + 1 if doubles <= LARGEST_FETCHED else 0


cdef inline void fetch_part(const Upcoming* upcoming, Py_ssize_t part) noexcept nogil:
    """A part for each stage, as the processor drops requests that come all at once."""
    cdef Py_ssize_t i, line
    for i in range(6):
        for line in range(part * upcoming.lines[i], (part + 1) * upcoming.lines[i]):
            prefetch(upcoming.starts[i] + 8 * line)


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


cdef inline object new_array(tuple shape, Py_ssize_t ticks):
    cdef cnp.npy_intp[4] sizes
    cdef Py_ssize_t i, lead = ticks >= 0
    sizes[0] = ticks
    for i in range(len(shape)):
        sizes[lead + i] = shape[i]
    return cnp.PyArray_EMPTY(lead + len(shape), sizes, cnp.NPY_DOUBLE, 0)


cdef inline Stream stream(Engine engine, const double* data, Py_ssize_t row) noexcept nogil:
    return Stream(<double*>data, engine.members * engine.horizons * row, engine.horizons * row, row)


cdef class Engine:
    """The state of every (horizon, member) model. `with engine:` keeps other threads out."""

    def __init__(self, model):
        cdef Arena arena = Arena(NULL, 0)
        cdef Py_ssize_t i, h
        self.pipeline, self.reader, self.shape = model.stages(), model.reader, model.shape
        self.source, self.stage_count = self.pipeline[0], len(self.pipeline)
        self.base_shape, self.observed_shape, self.regressor_shape = model.call_shapes
        self.row_shape, self.models = model.settings.lead_shape, len(model.settings.models) or 1
        self.mean_shape = (*self.row_shape, self.reader.nodes)
        self.stated_shape = (*self.row_shape, 2, self.reader.nodes)
        self.spread_shape = (*self.row_shape, self.reader.width)
        self.horizons, self.members, self.group = len(model.delays), model.members, model.group
        self.groups = (self.members - 1) // self.group + 1
        self.workers, self.block = min(model.settings.workers, self.groups), min(model.block, LONGEST_BLOCK)
        self.state_size, self.slot_size = model.state.size * self.group, model.slot.size * self.group
        self.tick_cost, self.takes_stated = model.tick_cost, model.takes_stated
        self.fleet, self.calls_python = model.settings.batch is not None, model.sparse_window
        self.slot_lines = self.state_lines = 0
        self.row_lines = lines_for_each_stage(self, self.reader.width * self.group) if self.group > 1 else 0
        if self.groups > 1 and sum(model.delays) * self.groups * self.slot_size > CACHED:
            self.slot_lines = lines_for_each_stage(self, self.slot_size)
            self.state_lines = lines_for_each_stage(self, self.state_size)

        carve(self, model, &arena)
        self.memory = allocate(&arena)
        carve(self, model, &arena)
        for i in range(self.stage_count):
            self.stages[i] = <PyObject*>self.pipeline[i]
        self.states = [by_member(self, self.by_horizon[h].states, (model.state.size,)) for h in range(self.horizons)]
        self.queues = [
            by_member(self, self.by_horizon[h].queues, (self.by_horizon[h].slots, model.slot.size))
            for h in range(self.horizons)
        ]

    cdef void lock(self) except *:
        if not claim(&self.busy):
            raise RuntimeError("this reconciler is in use by another thread; give each thread its own, or a lock")

    def __enter__(self):
        self.lock()

    def __exit__(self, *error):
        release(&self.busy)

    @property
    def position(self):
        """(ticks observed, whether this tick's forecasts are issued, whether any ever were)."""
        return self.clock, self.issued, self.started

    @position.setter
    def position(self, value):
        self.clock, self.issued, self.started = value

    cdef void open_call(
        self, Call* call, Mode mode, const double* base, const double* observed, double* mean, double* spread
    ) noexcept nogil:
        """Describe contiguous arrays of (ticks, members, [horizons,] values)."""
        cdef Py_ssize_t nodes = self.reader.nodes, series = self.shape.m // self.shape.period
        call.mode, call.members, call.skipped = mode, self.members, NULL
        call.observed = Stream(<double*>observed, self.members * series, series, 0)
        call.base, call.mean = stream(self, base, self.models * nodes), stream(self, mean, nodes)
        call.spread, call.stated = stream(self, spread, self.reader.width), stream(self, NULL, 2 * nodes)
        call.regressors, call.row_variance = stream(self, NULL, self.shape.p - self.shape.k), stream(self, NULL, 1)

    cdef void run_ticks(self, const Call* call, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
        cdef bint observes = call.mode == STEP or call.mode == OBSERVE
        # Issuing alone belongs to the tick that was last observed.
        cdef TickRange span = TickRange(<PyObject*>self, call, first, last, 1, self.clock - (not observes))
        cdef Py_ssize_t workers = 1
        if self.workers > 1:
            workers += <Py_ssize_t>min(
                self.workers - 1.0, (last - first) * self.members * self.tick_cost / (2 * THREAD_NANOSECONDS)
            )
        if workers > 1:
            span.pieces = min(workers * PIECES_PER_WORKER, self.groups)
        if self.calls_python:  # which runs off the main thread, where Ctrl-C cannot split a tick
            share_out(run_piece, &span, span.pieces, workers, False)
        elif workers > 1:
            share_out(run_piece, &span, span.pieces, workers, True)
        else:
            run_piece(&span, 0, 0)
        if observes:
            self.clock += last - first
        if call.mode != PREDICT:
            self.issued = call.mode != OBSERVE
            self.started |= self.issued

    def advance(self, Mode mode, bint many, base, observed, regressors, row_variance, stated, tuple out):
        """Return (mean, spread, skipped); or None, with nothing changed, if an argument is not ready."""
        cdef Call call
        cdef Py_ssize_t ticks = -1
        cdef double newest
        if many:
            leader = observed if mode == OBSERVE else base
            if not cnp.PyArray_CheckExact(leader) or cnp.PyArray_NDIM(<cnp.ndarray>leader) == 0:
                return None
            ticks = cnp.PyArray_DIM(<cnp.ndarray>leader, 0)
        self.open_call(
            &call, mode, ready_data(base, self.base_shape, ticks, False),
            ready_data(observed, self.observed_shape, ticks, False), NULL, NULL,
        )
        if not many and len(self.observed_shape) == 0 and isinstance(observed, float):
            newest = observed
            call.observed.data = &newest
        if call.observed.data == NULL and observed is not None:
            return None

        mean = spread = skipped = None
        if mode != OBSERVE:
            call.regressors.data = ready_data(regressors, self.regressor_shape, ticks, False)
            call.row_variance.data = ready_data(row_variance, self.row_shape, ticks, False)
            call.stated.data = ready_data(stated, self.stated_shape, ticks, False)
            if call.base.data == NULL or (call.row_variance.data == NULL and row_variance is not None):
                return None
            if call.regressors.data == NULL and (self.shape.p > self.shape.k or regressors is not None):
                return None
            if stated is not None and (call.stated.data == NULL or not self.takes_stated):
                return None
            if out is None:
                mean, spread = new_array(self.mean_shape, ticks), new_array(self.spread_shape, ticks)
            else:
                mean, spread, skipped = out
            call.mean.data = ready_data(mean, self.mean_shape, ticks, True)
            call.spread.data = ready_data(spread, self.spread_shape, ticks, True)
            if call.mean.data == NULL or call.spread.data == NULL:
                return None
        if self.fleet:
            shape = tuple([ticks, self.members] if many else [self.members])
            if not (cnp.PyArray_CheckExact(skipped) and skipped.shape == shape and skipped.dtype == bool
                    and cnp.PyArray_ISCARRAY(<cnp.ndarray>skipped)):
                skipped = np.empty(shape, bool)
            call.skipped = <unsigned char*>cnp.PyArray_DATA(<cnp.ndarray>skipped)

        ticks = ticks if many else 1
        if not self.fleet and self.source.refuses(&call, ticks):
            return None
        self.lock()
        try:
            if mode == ISSUE and self.issued:
                raise RuntimeError(
                    "forecasts were already issued at this tick: call observe() first, with None if nothing "
                    "arrived, or use predict(), which changes nothing"
                )
            self.run_interruptibly(&call, ticks)
        finally:
            release(&self.busy)
        return mean, spread, skipped

    cdef void run_interruptibly(self, const Call* call, Py_ssize_t ticks) except *:
        cdef Py_ssize_t first = 0
        cdef Py_ssize_t chunk = <Py_ssize_t>(CHUNK_NANOSECONDS * self.workers / (self.tick_cost * self.members))
        chunk = chunk - chunk % LONGEST_BLOCK if chunk >= LONGEST_BLOCK else chunk + 1
        while first < ticks:
            if first:
                PyErr_CheckSignals()
            with nogil:
                self.run_ticks(call, first, min(first + chunk, ticks))
            if self.calls_python:
                for stage in self.pipeline:
                    failure, stage.failure = stage.failure, None
                    if failure is not None:
                        raise failure
            first += chunk


cdef void carve(Engine engine, model, Arena* arena) except *:
    """Lay out all memory. While the arena only measures, nothing is written to it."""
    cdef Py_ssize_t i, h, worker, group = engine.group, nodes = engine.shape.nodes_padded * group
    cdef bint backed = arena.start != NULL
    cdef Horizon horizon
    cdef Workspace space
    cdef Tick tick
    engine.stages = <PyObject**>take(arena, engine.stage_count)
    engine.by_horizon = <Horizon*>take(arena, engine.horizons * sizeof(Horizon) // sizeof(double))
    engine.workspaces = <Workspace*>take(arena, engine.workers * sizeof(Workspace) // sizeof(double))
    for h in range(engine.horizons):
        horizon.delay, horizon.slots = model.delays[h], model.delays[h] + engine.block
        horizon.states = take(arena, engine.groups * engine.state_size)
        horizon.queues = take(arena, engine.groups * horizon.slots * engine.slot_size)
        if backed:
            engine.by_horizon[h] = horizon
    for worker in range(engine.workers):
        space.ticks = <Tick*>take(arena, engine.block * sizeof(Tick) // sizeof(double))
        for i in range(engine.block):
            tick.scalars = <Scalars*>take(arena, sizeof(Scalars) // sizeof(double) * group)
            tick.error, tick.known, tick.target = take(arena, nodes), take(arena, nodes), take(arena, nodes)
            tick.node_weights, tick.mean = take(arena, nodes), take(arena, nodes)
            tick.absent, tick.variances = take(arena, engine.shape.p_padded * group), take(arena, 3 * nodes)
            if backed:
                space.ticks[i] = tick
        space.scratch = take(arena, 0)
        for size in model.scratch_sizes:
            take(arena, size * group)
        if backed:
            engine.workspaces[worker] = space


def scratch_offset(sizes, Py_ssize_t group):
    """Where a block of scratch that follows those of these sizes will start, in reals."""
    cdef Arena arena = Arena(NULL, 0)
    for size in [0, *sizes]:
        take(&arena, size * group)
    return arena.used // group


cdef object by_member(Engine engine, const double* start, tuple shape):
    """A view of (groups, members of a group, *shape), which owns its memory."""
    cdef Py_ssize_t offset = (start - <double*>cnp.PyArray_DATA(engine.memory)) * sizeof(double)
    return np.moveaxis(np.ndarray((engine.groups, *shape, engine.group), np.float64, engine.memory, offset), -1, 1)
