"""Shares one call's pieces between threads.

Starting a thread takes as long as a short call, so a helper waits a moment for the next call before it ends.
No call depends on finding one, and a fork first sees them out, so that nothing can hang after it.
"""

from libc.stdlib cimport atexit
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef extern from "pythread.h" nogil:  # Cython's own declarations ask for the GIL, which these do not need
    ctypedef void* PyThread_type_lock
    PyThread_type_lock PyThread_allocate_lock()
    void PyThread_free_lock(PyThread_type_lock lock)
    bint PyThread_acquire_lock(PyThread_type_lock lock, bint wait)
    void PyThread_release_lock(PyThread_type_lock lock)

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_atfork(void (*prepare)() noexcept nogil, void* parent, void (*child)() noexcept nogil)
    int pthread_join(pthread_t thread, void** result)
    int sched_yield()

cdef extern from * nogil:
    """
    #define add_to(counter, amount) __atomic_fetch_add(counter, amount, __ATOMIC_ACQ_REL)
    #define look_at(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
    #define exchange_if(word, expected, wanted) __sync_bool_compare_and_swap(word, expected, wanted)

    /* Linux often queues a new thread behind its busy parent. Keeping it off that processor starts it at once. */
    static int start_thread(pthread_t *thread, void *(*work)(void *), void *argument, int parent_works) {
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
    """
    Py_ssize_t add_to(Py_ssize_t* counter, Py_ssize_t amount)
    size_t look_at(size_t* word)
    bint exchange_if(size_t* word, size_t expected, size_t wanted)
    bint start_thread(pthread_t* thread, void* (*work)(void*) noexcept nogil, void* argument, bint parent_works)

cdef double PATIENCE_SECONDS = 2.5e-4

cdef enum:
    MOST_THREADS = 256

cdef enum:  # what a mailbox holds when it is not the address of a share on offer
    VACANT, IDLE, TAKEN, LEAVING, DISMISSED


cdef struct Mailbox:  # where one helper looks for work
    size_t state
    pthread_t helper
    char[48] rest_of_cache_line


cdef struct Share:  # a run of pieces, which its worker's cache holds from the last call
    Team* team
    Mailbox* mailbox
    Py_ssize_t first, end, left
    char[24] rest_of_cache_line


cdef struct Team:  # the workers of one call
    Task task
    void* context
    Py_ssize_t workers, unfinished
    PyThread_type_lock finished  # released by the helper that finishes last
    Share* shares


cdef Mailbox[MOST_THREADS] mailboxes


cdef inline void dismiss(Mailbox* mailbox, size_t state) noexcept nogil:
    """If the mailbox's helper is in this state, wait until it is gone."""
    if look_at(&mailbox.state) == state and exchange_if(&mailbox.state, state, DISMISSED):
        pthread_join(mailbox.helper, NULL)
        exchange_if(&mailbox.state, DISMISSED, VACANT)


cdef void dismiss_helpers() noexcept nogil:
    """A thread takes locks as it starts and ends, such as the allocator's, which a forked child could find held."""
    cdef Py_ssize_t i
    for i in range(MOST_THREADS):
        dismiss(&mailboxes[i], IDLE)
        dismiss(&mailboxes[i], LEAVING)


cdef void forget_helpers() noexcept nogil:
    """Those that were working for the parent's other threads."""
    cdef Py_ssize_t i
    for i in range(MOST_THREADS):
        mailboxes[i].state = VACANT


pthread_atfork(dismiss_helpers, NULL, forget_helpers)
atexit(dismiss_helpers)  # one that has ended is otherwise joined only when its mailbox is next needed


cdef double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


cdef void take_pieces(Team* team, Py_ssize_t worker) noexcept nogil:
    """A worker does its own share, and then helps with the others from the far end.

    A faster worker thus takes the same pieces at every call, and finds them in its cache.
    """
    cdef Share* share = &team.shares[worker]
    cdef Py_ssize_t turn, piece = share.first
    while add_to(&share.left, -1) > 0:
        team.task(team.context, worker, piece)
        piece += 1
    for turn in range(1, team.workers):
        share = &team.shares[(worker + turn) % team.workers]
        while add_to(&share.left, -1) > 0:
            team.task(team.context, worker, add_to(&share.end, -1) - 1)


cdef void* help_out(void* argument) noexcept nogil:
    cdef Mailbox* mailbox = <Mailbox*>argument
    cdef double deadline = now() + PATIENCE_SECONDS
    cdef size_t offer
    cdef Team* team
    while True:
        offer = look_at(&mailbox.state)
        if offer == DISMISSED:
            return NULL
        if offer != IDLE and exchange_if(&mailbox.state, offer, TAKEN):
            team = (<Share*>offer).team
            take_pieces(team, <Share*>offer - team.shares)
            exchange_if(&mailbox.state, TAKEN, IDLE)
            if add_to(&team.unfinished, -1) == 1:
                PyThread_release_lock(team.finished)
            deadline = now() + PATIENCE_SECONDS
        elif now() > deadline and exchange_if(&mailbox.state, IDLE, LEAVING):
            return NULL
        else:
            sched_yield()


cdef Mailbox* offer_share(Share* share, bint caller_works) noexcept nogil:
    """To a helper that is waiting, or else to a new one. NULL if there can be none."""
    cdef Py_ssize_t i
    for i in range(MOST_THREADS):
        if look_at(&mailboxes[i].state) == IDLE and exchange_if(&mailboxes[i].state, IDLE, <size_t>share):
            return &mailboxes[i]
    for i in range(MOST_THREADS):
        dismiss(&mailboxes[i], LEAVING)
        if exchange_if(&mailboxes[i].state, VACANT, <size_t>share):
            if start_thread(&mailboxes[i].helper, help_out, &mailboxes[i], caller_works):
                return &mailboxes[i]
            exchange_if(&mailboxes[i].state, <size_t>share, VACANT)
            break
    return NULL


cdef void wait_for(Team* team, double patience) noexcept nogil:
    """Waking from sleep takes longer than a short call's last piece, so poll first."""
    cdef double deadline = now() + patience
    while not PyThread_acquire_lock(team.finished, now() >= deadline):
        sched_yield()


cdef void share_out(Task task, void* context, Py_ssize_t pieces, Py_ssize_t workers, bint caller_works) noexcept nogil:
    """Run every piece on at most `workers` threads. No signal can cut this short."""
    cdef Share[MOST_THREADS] shares
    cdef Py_ssize_t i, absent = 0, count = min(workers, pieces, <Py_ssize_t>MOST_THREADS)
    cdef Team team = Team(task, context, count, count + 1 - caller_works, NULL, &shares[0])
    if count > caller_works:
        team.finished = PyThread_allocate_lock()
    for i in range(count):
        shares[i].team, shares[i].mailbox = &team, NULL
        shares[i].first, shares[i].end = pieces * i // count, pieces * (i + 1) // count
        shares[i].left = shares[i].end - shares[i].first
    if team.finished == NULL:
        take_pieces(&team, 0)
        return
    PyThread_acquire_lock(team.finished, True)
    for i in range(caller_works, count):
        shares[i].mailbox = offer_share(&shares[i], caller_works)
        absent += shares[i].mailbox == NULL
    if caller_works or absent == count:
        take_pieces(&team, 0)
        for i in range(count):  # nothing is left for a helper that has yet to begin
            absent += shares[i].mailbox != NULL and exchange_if(&shares[i].mailbox.state, <size_t>&shares[i], IDLE)
    if add_to(&team.unfinished, -1 - absent) != 1 + absent:
        wait_for(&team, PATIENCE_SECONDS * caller_works)
    PyThread_free_lock(team.finished)
