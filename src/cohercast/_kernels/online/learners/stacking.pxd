from libc.math cimport INFINITY, exp


cdef struct Mixture:  # weights w that follow the minimum of scale w' G w + KL(w, prior)
    Py_ssize_t count
    const double* gram
    const double* prior
    double* scores  # log(w / prior), less their largest
    double* weights


cdef inline void reweigh(Mixture x, double scale, double lowest, double largest_rise, double* moves) noexcept nogil:
    """One damped step toward the optimum, at which the scores are -2 scale G w plus a constant. `moves` is room."""
    cdef double slope, step, curvature = 0, mean_move = 0, best = -INFINITY, total = 0
    cdef Py_ssize_t c, d
    for c in range(x.count):
        slope = 0
        for d in range(x.count):
            slope += x.gram[c * x.count + d] * x.weights[d]
        curvature += x.weights[c] * (x.gram[c * x.count + c] - slope)
        moves[c] = -2 * scale * slope - x.scores[c]
        mean_move += x.weights[c] * moves[c]
    step = 1 / (1 + 2 * scale * max(curvature, 0))
    for c in range(x.count):
        if largest_rise < INFINITY:
            x.scores[c] += min(step * (moves[c] - mean_move), largest_rise)
        else:
            x.scores[c] += step * moves[c]
        best = max(best, x.scores[c])
    for c in range(x.count):
        x.scores[c] = max(x.scores[c] - best, lowest)
        x.weights[c] = x.prior[c] * exp(x.scores[c])
        total += x.weights[c]
    for c in range(x.count):
        x.weights[c] *= 1 / total
