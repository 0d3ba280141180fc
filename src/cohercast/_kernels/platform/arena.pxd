# Carves zeroed, cache-aligned blocks of doubles out of one allocation.

from numpy cimport NPY_DOUBLE, PyArray_DATA, PyArray_ZEROS, ndarray, npy_intp


cdef extern from * nogil:
    """
    /* AddressSanitizer sees one allocation, so under it each block is followed by a poisoned gap. */
    #if defined(__SANITIZE_ADDRESS__)
    #include <sanitizer/asan_interface.h>
    #define ARENA_GAP 128
    #define poison_gap(start) __asan_poison_memory_region(start, ARENA_GAP * sizeof(double))
    #else
    #define ARENA_GAP 0
    #define poison_gap(start)
    #endif
    """
    enum: ARENA_GAP
    void poison_gap(double* start)


cdef struct Arena:
    double* start  # NULL while only measuring
    Py_ssize_t used


cdef inline double* take(Arena* arena, Py_ssize_t count) noexcept nogil:
    cdef double* block = NULL if arena.start == NULL else arena.start + arena.used
    arena.used += (count + 7) // 8 * 8 + ARENA_GAP
    if block != NULL:
        poison_gap(arena.start + arena.used - ARENA_GAP)
    return block


cdef inline object allocate(Arena* arena):
    """Back an arena that has been measured, and rewind it. The result owns the memory."""
    cdef npy_intp count = arena.used + 8
    memory = PyArray_ZEROS(1, &count, NPY_DOUBLE, 0)  # untouched pages cost nothing
    arena.start = <double*>((<size_t>PyArray_DATA(<ndarray>memory) + 63) // 64 * 64)
    arena.used = 0
    return memory
