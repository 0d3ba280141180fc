"""Sets a scoring job up, and shares it out to the kernel."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals

from cohercast._kernels.platform.arena cimport Arena, allocate, take
from cohercast._kernels.spectra_types cimport *
from cohercast._kernels.platform.threads cimport share_out

cnp.import_array()

KINDS = {"score": SCORE, "scan": SCAN, "welch": WELCH, "multiple": MULTIPLE, "errors": ERRORS}
AXES = MOST_AXES

cdef double CHUNK_VALUES = 2e7  # values transformed between looks at Ctrl-C
cdef double THREAD_VALUES = 2e5  # that repay starting a thread
cdef Py_ssize_t PORTIONS_PER_WORKER = 64
cdef Py_ssize_t CHAIN_STEPS = 128
cdef Py_ssize_t CACHED_SEGMENT = 2048  # the longest whose spectra stay in cache, a whole block at a time


cdef struct Round:
    const SpectraKernel* kernel
    const Job* job
    Scratch* scratches
    Py_ssize_t first, last, portions


cdef void carve(const Job* job, Py_ssize_t lanes, Scratch* scratch, Arena* arena) noexcept:
    cdef Py_ssize_t width = 1 if job.lengthwise else lanes  # instances at a time
    cdef Py_ssize_t tile = (job.horizon + 1) * width + lanes, spectrum = 2 * job.rows * lanes, n = job.segments
    cdef Py_ssize_t i, size = 0, block = min(n, job.block), steps = STEPS_TOGETHER if job.kind == SCAN else 1
    cdef Py_ssize_t buffer = job.segment * lanes if job.lengthwise else 2 * (job.segment + 1) * lanes
    if job.transform.input_slots == NULL:
        buffer = spectrum + 2 * lanes
    for i in range(job.transform.stage_count):
        size = max(size, job.transform.stages[i].size, job.transform.stages[i].padded)
    scratch.transform, scratch.folded = take(arena, buffer), take(arena, size * lanes)
    scratch.transformed = take(arena, 0 if job.transform.in_place or job.transform.input_slots == NULL else buffer)
    if job.kind == ERRORS:
        scratch.history, scratch.actual = take(arena, job.length * lanes), take(arena, tile)
        scratch.forecast, scratch.spectra = take(arena, tile), take(arena, spectrum)
        scratch.sums = take(arena, 2 * (job.length + job.horizon) * lanes)
        scratch.matrices, scratch.band_sums = take(arena, 4 * (job.order + 1) * lanes), take(arena, job.octaves * lanes)
        return
    if job.kind == SCAN:
        scratch.history = take(arena, job.chain_steps * job.hop * lanes + 2 * tile)
        scratch.actual = take(arena, 3 * job.ring * lanes)
        scratch.actual_spectra = take(arena, 2 * job.ring * (spectrum + 3 * lanes))
        scratch.forecast = take(arena, max(tile, 2 * job.segment * lanes))
    else:
        scratch.history, scratch.actual = take(arena, (job.length + 1) * width + lanes), take(arena, tile)
        scratch.actual_spectra = take(arena, (n if job.models or job.kind == MULTIPLE else block) * spectrum)
        scratch.forecast = take(arena, tile if job.models else 0)
    scratch.spectra = take(arena, block * spectrum)
    scratch.sums, scratch.band_sums = take(arena, 2 * spectrum * steps), take(arena, 2 * job.bands * lanes)
    scratch.offsets = take(arena, (2 * n * steps if job.kind == SCAN else 3 * job.history.channels) * lanes)
    scratch.matrices = take(arena, job.bins * (2 * n * n + 1) * lanes if job.kind == MULTIPLE else 0)
    scratch.pointers = <double**>take(arena, 2 * n * steps + SEGMENT_BLOCK)


cdef void run_portion(void* context, Py_ssize_t worker, Py_ssize_t portion) noexcept nogil:
    cdef Round* round = <Round*>context
    cdef Py_ssize_t span = round.last - round.first
    round.kernel.run(
        round.job, &round.scratches[worker],
        round.first + span * portion // round.portions, round.first + span * (portion + 1) // round.portions,
    )


cdef class Driver:
    """One job. Arrays have their instance axes first, then any channel axis, and time last."""

    def __init__(self, Kind kind, grid, transform, size_t kernel, Py_ssize_t horizon, Py_ssize_t models):
        cdef Job* job = &self.job
        self.kernel, self.owned, self.workers = <const SpectraKernel*>kernel, [transform], 1
        job.kind, job.horizon, job.models, job.difference = kind, horizon, models, grid.difference
        job.length, job.segment, job.segments = grid.length, grid.segment, grid.segments
        job.bins, job.per_windowed_value = job.segment // 2 + 1, 1.0 / (job.segment * job.segments)
        if kind == ERRORS:
            job.season, job.order, job.octaves = grid.season, grid.order, grid.octaves
        else:
            job.hop, job.taper = grid.hop, <double*>self.keep(grid.padded_taper)
            job.bands, job.band_of_bin = grid.band_count, <int*>self.keep(grid.band_of_bin)
        job.lengthwise, job.transform.in_place = transform.bins is not None, transform.in_place
        job.transform.input_slots = <int*>self.keep(transform.input_slots)
        job.transform.output_slots = <int*>self.keep(transform.output_slots)
        job.transform.plan = self.handle_of(transform.plan)
        for outer, size, inner, rest, waves, twiddles, slots, plan in transform.stages:
            job.transform.stages[job.transform.stage_count] = DftStage(
                outer, size, inner, rest, <double*>self.keep(waves), <double*>self.keep(twiddles),
                0 if slots is None else len(slots), <int*>self.keep(slots), self.handle_of(plan),
            )
            job.transform.stage_count += 1
        job.transform.places, job.rows, job.block = transform.places, job.bins, SEGMENT_BLOCK
        if job.lengthwise:
            job.rows = len(transform.bins) // self.kernel.lanes
            if job.transform.input_slots != NULL:
                job.block = self.kernel.lanes
            elif job.segment > CACHED_SEGMENT:
                job.block = 2
            if job.bands:
                job.band_of_bin = <int*>self.keep(grid.band_of_bin[transform.bins])
        if kind == WELCH:
            job.density = grid.density
        elif kind == MULTIPLE:
            job.overlap_correlation = <double*>self.keep(grid.overlap_correlation)
        elif kind == SCAN:
            job.leaky_bins, job.leakage = len(grid.leakage), <double*>self.keep(grid.leakage)
        job.forecasts = self.forecasts = <InputArray*>self.zeroed(models * sizeof(InputArray))

    cdef void* keep(self, array) except? NULL:
        if array is None:
            return NULL
        self.owned.append(array)
        return cnp.PyArray_DATA(<cnp.ndarray?>array)

    cdef void* handle_of(self, plan) except? NULL:
        if plan is None:
            return NULL
        self.job.transform.execute = <void (*)(void*, void*, void*) noexcept nogil><size_t>plan.execute
        return <void*><size_t>plan.handle

    cdef void* zeroed(self, cnp.npy_intp size) except? NULL:
        return self.keep(cnp.PyArray_ZEROS(1, &size, cnp.NPY_UINT8, 0))

    cdef void describe(self, InputArray* source, array, bint has_channels) except *:
        cdef cnp.ndarray values = array
        cdef int axis, last = cnp.PyArray_NDIM(values) - 1
        source.data, source.per_time = <char*>self.keep(array), cnp.PyArray_STRIDE(values, last)
        source.kind, source.size = ord(array.dtype.kind), cnp.PyArray_ITEMSIZE(values)
        if has_channels:
            source.channels = cnp.PyArray_DIM(values, last - 1)
            source.per_channel = cnp.PyArray_STRIDE(values, last - 1)
        self.job.axes, self.job.instances = last - has_channels, 1
        for axis in range(self.job.axes):
            source.strides[axis], self.job.shape[axis] = cnp.PyArray_STRIDE(values, axis), cnp.PyArray_DIM(values, axis)
            self.job.instances *= self.job.shape[axis]

    cdef void make_scratch(self) except *:
        cdef Arena arena = Arena(NULL, 0)
        cdef Py_ssize_t worker
        self.scratches = <Scratch*>self.zeroed(self.workers * sizeof(Scratch))
        for worker in range(self.workers):
            carve(&self.job, self.kernel.lanes, &self.scratches[worker], &arena)
        self.owned.append(allocate(&arena))
        for worker in range(self.workers):
            carve(&self.job, self.kernel.lanes, &self.scratches[worker], &arena)

    def run(self, history, actual, forecasts, out, Py_ssize_t workers, series_length=0, origin_stride=1):
        """Fill `out`; return whether an infinite or enormous value was met."""
        cdef Job* job = &self.job
        cdef Py_ssize_t i, lanes = 1 if job.lengthwise else self.kernel.lanes, pieces, groups, chunk
        for i in range(job.models):
            self.describe(&self.forecasts[i], forecasts[i], False)
        self.describe(&job.history, history, job.kind == MULTIPLE)
        self.describe(&job.actual, actual, job.kind == MULTIPLE)
        job.out = <double*>self.keep(out)
        if job.instances == 0:
            return False
        pieces = (job.instances + lanes - 1) // lanes
        cdef double values = <double>lanes * job.segment * job.segments * (2 + job.models + job.history.channels)
        if job.kind == ERRORS:
            values += <double>lanes * job.horizon * job.order
        elif job.kind == SCAN:
            job.series_length, job.origin_stride = series_length, origin_stride
            job.advance = job.hop // job.origin_stride * (job.instances // job.shape[0])
            job.chain_steps = min(CHAIN_STEPS, (job.instances + job.advance - 1) // job.advance)
            job.ring = 1 << int((job.length + 1) // job.hop + job.segments + STEPS_TOGETHER).bit_length()
            groups = (min(job.advance, job.instances) + lanes - 1) // lanes
            pieces = groups * ((job.instances - 1) // (job.advance * job.chain_steps) + 1)
            values *= job.chain_steps * (0.2 + job.models) / (2 + job.models)
        self.workers = <Py_ssize_t>min(<double>min(workers, pieces), 1 + pieces * values / THREAD_VALUES)
        self.make_scratch()

        cdef Round round = Round(self.kernel, job, self.scratches, 0, 0, 1)
        chunk = self.workers * (1 + <Py_ssize_t>(CHUNK_VALUES / values))
        while round.first < pieces:
            PyErr_CheckSignals()
            round.last = min(round.first + chunk, pieces)
            if self.workers > 1:
                round.portions = min(round.last - round.first, self.workers * PORTIONS_PER_WORKER)
            with nogil:
                share_out(run_portion, &round, round.portions, self.workers, True)
            round.first = round.last
        for i in range(self.workers):
            if self.scratches[i].overflow:
                return True
        return False
