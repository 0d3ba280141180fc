"""C-level scoring. scorer.pxd is the interface."""

from cohercast._kernels.spectra_types cimport InputArray, Job, Scratch, SpectraKernel
from cohercast._kernels.platform.threads cimport claim, release
from cohercast._kernels.welch cimport Driver

import numpy as np

from cohercast._checks import whole_number
from cohercast.predictability import jobs
from cohercast.predictability.grid import make_grid


cdef struct Route:
    const SpectraKernel* kernel
    Job* job
    Scratch* scratch
    InputArray* forecast


cdef struct State:
    Route alone, together  # a lone instance would leave lanes idle
    int busy


cdef class Plan:
    """Plan(length, segment=None, overlap=0.5, window="hann", difference=False)

    The transforms and scratch for scoring windows of one length. The options are those of `score`.
    """

    cdef State state
    cdef list drivers

    def __cinit__(self, length, segment=None, overlap=0.5, window="hann", difference=False):
        grid = make_grid(whole_number("length", length, most=2**26), segment, overlap, window, None, difference)
        self.drivers = []
        self.state.alone, self.state.together = self.route(grid, length, 1), self.route(grid, length, 64)

    cdef Route route(self, grid, length, instances) except *:
        cdef Driver driver = jobs.driver_for("score", grid, instances, grid.length, 1)
        layout = np.empty((2, length))
        driver.describe(&driver.job.history, layout, False)
        driver.job.actual = driver.forecasts[0] = driver.job.history
        driver.make_scratch()
        self.drivers.append(driver)
        return Route(driver.kernel, &driver.job, driver.scratches, driver.forecasts)


def address(plan):
    """`attach` as an integer, for numba and ctypes."""
    return <size_t>attach(plan)


cdef Scorer* attach(object plan) except NULL:
    if not isinstance(plan, Plan):
        raise TypeError(f"expected a cohercast.embed.scorer.Plan, not {type(plan).__name__}")
    return <Scorer*>&(<Plan>plan).state


cdef int score(
    Scorer* state, const double* history, const double* actual, const double* forecast, Py_ssize_t count, double* out
) noexcept nogil:
    cdef State* own = <State*>state
    if own == NULL or history == NULL or actual == NULL or out == NULL or count < 0:
        return BAD_ARGUMENT
    if not claim(&own.busy):
        return BUSY
    cdef Route* route = &own.together if 3 * count > own.together.kernel.lanes else &own.alone
    cdef Job* job = route.job
    job.history.data, job.actual.data, route.forecast.data = <char*>history, <char*>actual, <char*>forecast
    job.instances, job.shape[0], job.models, job.out = count, count, forecast != NULL, out
    route.scratch.overflow = False
    cdef Py_ssize_t width = 1 if job.lengthwise else route.kernel.lanes
    route.kernel.run(job, route.scratch, 0, (count + width - 1) // width)
    cdef int status = BAD_VALUE if route.scratch.overflow else OK
    release(&own.busy)
    return status
