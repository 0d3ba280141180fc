# The plain structs of the scoring kernels. Each lane is one instance; a "tile" is a window of values,
# one vector a time step; a spectrum is (real, imaginary) vectors for each one-sided bin.
# A "lengthwise" job takes one instance at a time instead, and its vectors run along time and along the bins.

cdef enum:
    MOST_AXES = 8
    SEGMENT_BLOCK = 8  # the most segments whose spectra are held at once
    MOST_STAGES = 8
    STEPS_TOGETHER = 7  # of a scan

cdef enum Kind:
    SCORE, SCAN, WELCH, MULTIPLE, ERRORS

cdef enum:  # rows of the output; after them, each band's energy, then its predictable energy
    SHARE, BOUND, SCP, VARIANCE, INSTANCE_FIELDS

cdef enum:  # rows that follow for each model; after them, each band's used energy, then its error
    MSE, LUR, USED, BIAS, MISMATCH, REMOVED, MODEL_FIELDS

cdef enum:  # rows of the output of ERRORS; after them, each model's errors
    LEVELS_ERROR, STEPS_ERROR, SEASONAL_ERROR, ABSOLUTE_SCALE, SQUARED_SCALE, HISTORY_VARIANCE, SINCE_GAP
    KNOWN_STEPS, FUTURE_SIZE, FUTURE_VARIANCE, ERROR_FIELDS


cdef struct DftStage:  # a DFT of a prime size, along the middle axis of (outer, size, inner) vectors of complex numbers
    Py_ssize_t outer, size, inner
    Py_ssize_t rest  # the power of the same prime that later stages take
    const double* waves  # (blocks of 4 bins, time, 4, cosine and sine), both from 1 to half the size
    const double* twiddles  # (rest, size, cosine and sine)
    # A large size is a convolution instead, of `padded` values. Its waves are the chirp and then the filter's spectrum.
    Py_ssize_t padded
    const int* slots  # where each of those values goes
    void* plan


# A complex DFT of (segment, columns). One without slots is of a single real segment, as a (size, inner) matrix:
# its one stage has any size, and twiddles of (vectors of a row, rows from 1, cosines and sines).
cdef struct Transform:
    void (*execute)(void* plan, void* source, void* target) noexcept nogil
    void* plan  # NULL if the stages do it all
    bint in_place
    const int* input_slots  # where each time step goes
    const int* output_slots  # where each frequency comes out; one more entry repeats the first
    Py_ssize_t places  # complex numbers in a spectrum
    Py_ssize_t stage_count
    DftStage[MOST_STAGES] stages


cdef struct InputArray:  # a caller's array, with strides in bytes
    const char* data
    char kind  # NumPy's
    int size
    Py_ssize_t per_time, per_channel, channels
    Py_ssize_t[MOST_AXES] strides


cdef struct Job:
    Kind kind
    Transform transform
    bint lengthwise
    const double* taper  # followed by a vector of zeros
    Py_ssize_t length, horizon  # values scored, and values whose error counts; after any differencing
    Py_ssize_t segment, hop, segments, bins
    Py_ssize_t rows, block  # pairs of vectors in a spectrum, and spectra held at once
    double per_windowed_value  # 1 / (segment x segments)
    bint difference
    Py_ssize_t bands
    const int* band_of_bin  # lengthwise, in the order that the bins lie in

    int axes
    Py_ssize_t[MOST_AXES] shape
    Py_ssize_t instances, models
    InputArray history, actual
    const InputArray* forecasts
    double* out  # (rows, instances), except for WELCH

    # SCAN: a chain is a group of origins that moves on by one hop at each step.
    Py_ssize_t series_length, origin_stride, advance, chain_steps, ring
    Py_ssize_t leaky_bins  # those that a constant reaches through the taper ...
    const double* leakage  # ... and by how much, (bins, 2)

    double density  # WELCH: the scale of the spectra
    const double* overlap_correlation  # MULTIPLE: (bins, segments, 2), by lag

    # ERRORS: the one segment is the whole history, padded with zeros.
    Py_ssize_t season, order, octaves


cdef struct Scratch:  # one thread's
    double* transform
    double* transformed
    double* folded
    double* history
    double* actual
    double* forecast
    double* spectra
    double* actual_spectra
    double* sums
    double* band_sums
    double* offsets
    double* matrices
    double** pointers
    bint overflow  # an infinite or enormous value was met


cdef struct SpectraKernel:
    Py_ssize_t lanes
    void (*run)(const Job* job, Scratch* scratch, Py_ssize_t first, Py_ssize_t last) noexcept nogil
