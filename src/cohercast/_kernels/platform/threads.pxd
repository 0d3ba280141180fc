cdef extern from * nogil:
    """
    #define claim(flag) (!__atomic_exchange_n(flag, 1, __ATOMIC_ACQUIRE))
    #define release(flag) __atomic_store_n(flag, 0, __ATOMIC_RELEASE)
    """
    bint claim(int* flag)
    void release(int* flag)

ctypedef void (*Task)(void* context, Py_ssize_t worker, Py_ssize_t piece) noexcept nogil

cdef void share_out(Task task, void* context, Py_ssize_t pieces, Py_ssize_t workers, bint caller_works) noexcept nogil
