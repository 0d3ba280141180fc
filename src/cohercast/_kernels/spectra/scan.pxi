# Scores at every origin of a series. Origins a hop apart share all but one segment, so a chain of them
# keeps its spectra in a ring. Each is centred on its own mean; a window's mean is applied afterwards.


cdef struct SegmentRing:
    vec* memory  # slots of Moments, then a spectrum
    const vec* tile  # where the ring's segment 0 starts
    Py_ssize_t size, slot


cdef inline Moments* ring_moments(const SegmentRing* ring, Py_ssize_t index) noexcept nogil:
    return <Moments*>(ring.memory + (index & (ring.size - 1)) * ring.slot)


cdef inline void prepare_segment(
    const Job* job, Scratch* scratch, const SegmentRing* ring, Py_ssize_t index, vec* spare, Segment* segment
) noexcept nogil:
    cdef Moments* moments = ring_moments(ring, index)
    cdef const vec* values = ring.tile + index * job.hop
    cdef Py_ssize_t t
    measure(scratch, values, job.segment, moments, False)
    if is_unusable(moments.variance):  # a gap must not reach the other segment of the pair
        for t in range(job.segment):
            spare[t] = where_above(splat(LARGEST_VALUE * LARGEST_VALUE), moments.variance, values[t], splat(0))
        values = spare
        measure(scratch, values, job.segment, moments, False)
    segment[0] = Segment(values, moments, <vec*>(moments + 1), <const char*>values, 0)


cdef inline void gather_window(
    const Job* job, const SegmentRing* ring, Py_ssize_t first, const Moments* window, Spectra* spectra
) noexcept nogil:
    cdef Moments* moments
    cdef Py_ssize_t s
    for s in range(job.segments):
        moments = ring_moments(ring, first + s)
        spectra.segments[s] = <vec*>(moments + 1)
        spectra.offsets[s] = (moments.level - window.level) + (moments.excess - window.excess)


cdef void load_chain(const Job* job, const Group* group, Py_ssize_t count, vec* tile) noexcept nogil:
    """Lanes that run off the end of the series repeat its last value; no window that is stored reads those."""
    cdef (const char*)[LANES] rows
    cdef Py_ssize_t i, t, left, shared = min(count, job.series_length - group.index[LANES - 1][0] * job.origin_stride)
    locate_rows(job, &job.history, group, 0, rows)
    load_rows(&job.history, rows, shared, tile)
    for i in range(LANES):
        left = job.series_length - group.index[i][0] * job.origin_stride
        for t in range(shared, count):
            if t < left:
                (<double*>(tile + t))[i] = read_value(&job.history, rows[i] + t * job.history.per_time)
            else:
                (<double*>(tile + t))[i] = (<double*>(tile + t - 1))[i]
    if job.difference:
        take_differences(tile, count - 1)


cdef struct Step:  # one group of origins
    Moments x, y
    Spectra history
    Future future
    BinSums* sums


cdef inline void add_segment(BinSums* sums, const Step* step, Py_ssize_t s, Py_ssize_t k) noexcept nogil:
    add_products(sums, step.history.segments[s] + 2 * k, step.future.spectra.segments[s] + 2 * k)


cdef inline void sum_shared_bins(const Job* job, Step* steps, Py_ssize_t count) noexcept nogil:
    """Each step's sum is a suffix of the first step's segments plus a prefix of the later ones.

    So every product is formed once and, unlike in a sliding sum, none is ever subtracted.
    """
    cdef Py_ssize_t i, k, n = job.segments
    cdef BinSums running
    cdef BinSums* sums
    for k in range(job.leaky_bins, job.bins):
        running = no_sums()
        for i in range(n - 1, -1, -1):
            add_segment(&running, steps, i, k)
            if i < count:
                steps[i].sums[k] = running
        running = no_sums()
        for i in range(1, count):
            add_segment(&running, &steps[i], n - 1, k)
            sums = &steps[i].sums[k]
            sums.xx, sums.yy = sums.xx + running.xx, sums.yy + running.yy
            sums.real, sums.imaginary = sums.real + running.real, sums.imaginary + running.imaginary


cdef void finish_steps(
    const Job* job, Scratch* scratch, Step* steps, Py_ssize_t count, Py_ssize_t first, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t i, model
    cdef Group group
    cdef Step* step
    for i in range(count):  # these bins depend on each window's mean
        step = &steps[i]
        sum_products(job, &step.history, &step.future.spectra, job.segments, step.sums, job.leaky_bins, False)
    sum_shared_bins(job, steps, count)
    for i in range(count):  # in order: models reuse the first step's sums
        step = &steps[i]
        group.first = first + i * job.advance
        group.count = min(width, job.instances - group.first)
        score_instance(job, scratch, &group, step.sums, &step.x, &step.y, &step.future)
        if job.models:
            locate_group(job, &group, group.first, group.count)
        for model in range(job.models):
            score_model(job, scratch, &group, &step.future, model)


cdef void scan_chain(const Job* job, Scratch* scratch, Py_ssize_t piece) noexcept nogil:
    cdef Py_ssize_t groups = vectors_for(min(job.advance, job.instances))
    cdef Py_ssize_t lead = piece % groups * LANES, width = min(<Py_ssize_t>LANES, job.advance - lead)
    cdef Py_ssize_t first = piece // groups * job.chain_steps * job.advance + lead
    if first >= job.instances:
        return
    cdef Py_ssize_t length = min(job.chain_steps, (job.instances - first + job.advance - 1) // job.advance)
    cdef Py_ssize_t i, place = 0, done = 0, gap = job.length + job.difference, n = job.segments
    # When the future starts a whole number of hops after the history, one ring serves both.
    cdef Py_ssize_t lag = gap // job.hop if gap % job.hop == 0 else 0
    cdef vec* tile = <vec*>scratch.history
    cdef vec* spare = <vec*>scratch.forecast
    cdef Moments* futures = <Moments*>scratch.actual  # kept until they are histories
    cdef SegmentRing past = SegmentRing(<vec*>scratch.actual_spectra, tile, job.ring, 2 * job.bins + 3), ahead = past
    cdef Step[STEPS_TOGETHER] steps
    cdef Step* step
    cdef Group group
    cdef Segment a, b
    if not lag:
        ahead.memory, ahead.tile = past.memory + past.size * past.slot, tile + gap
    for i in range(STEPS_TOGETHER):
        steps[i].history = Spectra(<vec**>scratch.pointers + 2 * i * n, <vec*>scratch.offsets + 2 * i * n)
        steps[i].future.spectra = Spectra(steps[i].history.segments + n, steps[i].history.offsets + n)
        steps[i].sums = <BinSums*>scratch.sums + i * job.bins
    locate_group(job, &group, first, min(width, job.instances - first))
    load_chain(job, &group, length * job.hop + 2 * gap, tile)

    for i in range(length):
        while done < i + lag + n:
            prepare_segment(job, scratch, &past, done, spare, &a)
            prepare_segment(job, scratch, &ahead, done + (lag > 0), spare + job.segment, &b)
            transform_pair(job, scratch, &a, &b)
            done += 1 + (lag > 0)
        step = &steps[place]
        if lag and i >= lag:
            step.x = futures[(i - lag) & (job.ring - 1)]
        else:
            measure(scratch, tile + i * job.hop, job.length, &step.x, False)
        step.future.tile = tile + i * job.hop + gap
        measure(scratch, step.future.tile, job.length, &step.y, False)
        futures[i & (job.ring - 1)] = step.y
        gather_window(job, &past, i, &step.x, &step.history)
        gather_window(job, &ahead, i + lag, &step.y, &step.future.spectra)
        place += 1
        if place == min(n, <Py_ssize_t>STEPS_TOGETHER) or i + 1 == length:
            finish_steps(job, scratch, steps, place, first + (i + 1 - place) * job.advance, width)
            place = 0
