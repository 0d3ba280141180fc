def minimum_degree(const int[::1] starts, const int[::1] columns):
    """An order of elimination with little fill, for a symmetric pattern: always the row with the fewest entries left.

    Each row is a set of bits, so eliminating one adds its set to those of its neighbours, a word at a time.
    Neighbours that then have nothing else go at once, since they cause no more fill.
    """
    cdef Py_ssize_t i, j, entry, word, first, last, count, best, done = 0, size = starts.shape[0] - 1
    cdef Py_ssize_t words = (size + 63) // 64
    cdef uint64_t[:, ::1] sets = np.zeros((size, words), np.uint64)
    cdef int[::1] degree = np.zeros(size, np.intc), order = np.empty(size, np.intc)
    cdef int[::1] used = np.empty(words, np.intc), neighbours = np.empty(size, np.intc)
    cdef uint64_t[::1] left = np.full(words, -1).view(np.uint64)
    cdef uint64_t bits
    cdef int least, added
    with nogil:
        for i in range(size):
            sets[i, i // 64] = <uint64_t>1 << i % 64
            for entry in range(starts[i], starts[i + 1]):
                sets[i, columns[entry] >> 6] |= <uint64_t>1 << (columns[entry] & 63)
            for word in range(words):
                degree[i] += count_bits(sets[i, word])
        while done < size:
            least, best = size + 1, 0
            for i in range(size):
                least = min(least, degree[i])
            while degree[best] != least:
                best += 1
            last, count = 0, 0
            for word in range(words):
                bits = sets[best, word] = sets[best, word] & left[word]
                used[last] = word
                last += bits != 0
                while bits:
                    neighbours[count], count, bits = 64 * word + lowest_bit(bits), count + 1, bits & (bits - 1)
            first = done
            for entry in range(count):
                j, added = neighbours[entry], 0
                for word in range(last):
                    bits = sets[best, used[word]] & ~sets[j, used[word]]
                    if bits:
                        added += count_bits(bits)
                        sets[j, used[word]] |= bits
                degree[j] += added
                if degree[j] == least:
                    order[done], done = j, done + 1
            for entry in range(count):
                degree[neighbours[entry]] -= done - first
            for entry in range(first, done):
                degree[order[entry]] = size + 1
                left[order[entry] >> 6] &= ~(<uint64_t>1 << (order[entry] & 63))
    return np.asarray(order)
