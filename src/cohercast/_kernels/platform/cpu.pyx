"""Which instruction sets this processor runs."""

cdef extern from *:
    """
    #if defined(COHERCAST_AVX_BUILDS)
    #define HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    #define HAS_AVX512 (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") \\
                        && __builtin_cpu_supports("avx512vl"))
    #else
    #define HAS_AVX2 0
    #define HAS_AVX512 0
    #endif
    """
    bint HAS_AVX2, HAS_AVX512


def instruction_sets():
    """The kernel variants that were built and can run here, fastest last."""
    return ("baseline",) + ("avx2",) * HAS_AVX2 + ("avx512",) * (HAS_AVX2 and HAS_AVX512)
