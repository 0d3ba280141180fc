# Threads that last for one call: a lasting pool would hang after fork.

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass

cdef extern from * nogil:
    """
    #define claim(flag) (!__atomic_exchange_n(flag, 1, __ATOMIC_ACQUIRE))
    #define release(flag) __atomic_store_n(flag, 0, __ATOMIC_RELEASE)
    #define take_ticket(counter) __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)

    /* Linux often queues a new thread behind its busy parent. Keeping it off that processor starts it at once. */
    static inline int start_thread(pthread_t *thread, void *(*work)(void *), void *argument, int parent_works) {
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
    #if defined(__GLIBC__)
        cpu_set_t allowed;
        int own = sched_getcpu();
        if (parent_works && own >= 0 && !sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) > 1) {
            CPU_CLR(own, &allowed);
            pthread_attr_setaffinity_np(&attributes, sizeof allowed, &allowed);
        }
    #endif
        int failed = pthread_create(thread, &attributes, work, argument);
        pthread_attr_destroy(&attributes);
        return !failed;
    }

    /* Waking from sleep takes longer than a short call's last piece, so poll for a moment first. */
    static inline void join_thread(pthread_t thread) {
    #if defined(__GLIBC__)
        for (int tries = 0; tries < 500; tries++, sched_yield())
            if (!pthread_tryjoin_np(thread, NULL)) return;
    #endif
        pthread_join(thread, NULL);
    }
    """
    bint start_thread(pthread_t* thread, void* (*work)(void*) noexcept nogil, void* argument, bint parent_works)
    void join_thread(pthread_t thread)
    bint claim(int* flag)
    void release(int* flag)
    Py_ssize_t take_ticket(Py_ssize_t* counter)

cdef enum:
    MOST_THREADS = 256

ctypedef void (*Task)(void* context, Py_ssize_t worker, Py_ssize_t piece) noexcept nogil

cdef struct Crew:
    Task task
    void* context
    Py_ssize_t pieces, workers, next_worker
    Py_ssize_t[MOST_THREADS] next_piece  # of each worker's share


cdef inline void* take_pieces(void* argument) noexcept nogil:
    """A worker does its own share, which its cache holds from the last call, and then helps with the others."""
    cdef Crew* crew = <Crew*>argument
    cdef Py_ssize_t turn, share, piece, worker = take_ticket(&crew.next_worker)
    for turn in range(crew.workers):
        share = (worker + turn) % crew.workers
        piece = take_ticket(&crew.next_piece[share])
        while piece < crew.pieces * (share + 1) // crew.workers:
            crew.task(crew.context, worker, piece)
            piece = take_ticket(&crew.next_piece[share])
    return NULL


cdef inline void share_out(
    Task task, void* context, Py_ssize_t pieces, Py_ssize_t workers, bint caller_works
) noexcept nogil:
    """Run every piece on at most `workers` threads. No signal can cut this short."""
    cdef Crew crew
    cdef pthread_t[MOST_THREADS] threads
    cdef Py_ssize_t i, _, started = 0
    crew.task, crew.context, crew.pieces = task, context, pieces
    crew.workers, crew.next_worker = min(workers, pieces, <Py_ssize_t>MOST_THREADS), 0
    for i in range(crew.workers):
        crew.next_piece[i] = pieces * i // crew.workers
    for _ in range(crew.workers - caller_works):
        started += start_thread(&threads[started], take_pieces, &crew, caller_works)
    if caller_works or started == 0:
        take_pieces(&crew)
    for i in range(started):
        join_thread(threads[i])
