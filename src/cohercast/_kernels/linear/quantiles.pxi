def student_quantiles(
    const double[::1] mean, const double[::1] variance, const double[::1] tail,
    const double[::1] chebyshev, double heaviest_tail, double[::1] out,
):
    """out <- mean + scale t, where the Chebyshev series gives t's quantile over tails from 0 to the heaviest."""
    cdef Py_ssize_t i, term, count
    cdef vec weight, x, last, before, value
    with nogil:
        for i in range((mean.shape[0] + LANES - 1) // LANES):
            count = min(<Py_ssize_t>LANES, mean.shape[0] - i * LANES)
            weight = load_first(&tail[i * LANES], count)
            x = weight * (2 / heaviest_tail) - 1.0
            last, before = splat(0), splat(0)
            for term in range(chebyshev.shape[0] - 1, 0, -1):
                last, before = 2.0 * x * last + (chebyshev[term] - before), last
            value = root(load_first(&variance[i * LANES], count) * (1.0 - 2.0 * weight))
            value = load_first(&mean[i * LANES], count) + value * (x * last + (chebyshev[0] - before))
            store_first(&out[i * LANES], value, count)
