from cohercast._kernels.platform.lanes cimport splat, vec, where_above
from cohercast._kernels.platform.members cimport fused


cdef inline vec count_row(vec* rows, vec weight, vec decay) noexcept nogil:
    """Add a row to a discounted count, and return its share of the whole. A row of no weight discounts nothing."""
    rows[0] = fused(where_above(weight, splat(0), decay, splat(1)), rows[0], weight)
    return where_above(rows[0], splat(0), weight / rows[0], splat(0))
