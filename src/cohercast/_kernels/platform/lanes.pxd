# Cython takes `vec` for a double, so ordinary arithmetic on it compiles to vector instructions.

cdef extern from "lanes.h" nogil:
    enum:
        LANES "((size_t)LANES)"  # unsigned, so that dividing by it is one shift
    ctypedef double vec

    vec splat(double value)
    double lane(vec v, int i)
    double lane_sum(vec v)
    vec where_above(vec a, vec b, vec yes, vec no)
    bint any_above(vec a, vec b)
    vec larger(vec a, vec b)
    vec smaller(vec a, vec b)
    vec root(vec v)
    vec rough_root(vec v, bint inverse)
    vec rough_log2(vec positive)
    vec rough_exp2(vec v)
    vec even_lanes(vec a, vec b)
    vec odd_lanes(vec a, vec b)
    void transpose(vec* square)

    vec load_floats(const float* source)
    vec load_first(const double* source, Py_ssize_t count)
    void store_first(double* target, vec v, Py_ssize_t count)
    vec gather_doubles(const char** rows, Py_ssize_t offset)
    vec gather_floats(const char** rows, Py_ssize_t offset)
    void prefetch(const void* address)

    unsigned flush_subnormals()
    void restore_subnormals(unsigned mode)
