from cohercast._kernels.linalg.operators cimport Operator, apply
from cohercast._kernels.online.stage cimport Shape
from cohercast._kernels.platform.lanes cimport LANES, splat, vec, where_above
from cohercast._kernels.platform.members cimport real


cdef inline void weigh_levels(
    Shape s, const Operator* to_levels, const Operator* from_levels, const real* mse, real* weights, real* room
) noexcept nogil:
    """Weights of the nodes under which each level's mean squared errors have the same total, and all together 1."""
    cdef vec* levels = <vec*>room
    cdef Py_ssize_t j, count = to_levels.outputs, padded = to_levels.outputs_padded
    apply(to_levels, mse, s.nodes_padded, room, padded)
    for j in range(padded // LANES):
        levels[j] = where_above(levels[j], splat(1e-150), splat(1.0 / count) / levels[j], splat(0))
    apply(from_levels, room, count, weights, s.nodes_padded)
