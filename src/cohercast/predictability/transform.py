"""Chooses how segments of one length are Fourier-transformed."""

import sys
from functools import cache, lru_cache
from importlib.util import find_spec, module_from_spec
from itertools import product
from math import log2, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Integers
from cohercast._forks import fork_waits, imported
from cohercast.predictability.grid import LONGEST_CACHED

_CODELETS = frozenset((*range(2, 17), 20, 25, 32, 64, 128))  # lengths that FFTW does in straight-line code
_SHORTEST_IN_PLACE = 2**15  # for other lengths, which FFTW does faster into a second array while both are in cache
_LARGEST_PRODUCT = {2: 80, 4: 200, 8: 288}  # by lanes: a larger prime is faster as a convolution than as a product


class DftStage(NamedTuple):
    """As in spectra_types.pxd."""

    outer: int
    size: int
    inner: int
    rest: int
    waves: NDArray[np.complex128]
    twiddles: NDArray[Any]
    slots: NDArray[np.intc] | None = None
    plan: Any = None


class Transform(NamedTuple):
    plan: Any
    stages: tuple[DftStage, ...]
    places: int
    bins: Integers | None  # for a lengthwise job: the bin in each lane of each vector
    in_place: bool = False
    input_slots: NDArray[np.intc] | None = None
    output_slots: NDArray[np.intc] | None = None


def transform_for(segment: int, lanes: int, lengthwise: bool) -> Transform:
    held = segment * (1 if lengthwise else lanes)
    return (_cached if held <= 2 * LONGEST_CACHED else _make)(segment, lanes, lengthwise)


def _make(segment: int, lanes: int, lengthwise: bool) -> Transform:
    powers, columns = _prime_powers(segment), lanes // 2 if lengthwise else lanes
    if lengthwise and max(powers) in _CODELETS:
        return _in_rows(segment, lanes)
    # A DFT of coprime lengths a b is an a x b one with permuted indices and no twiddle factors (Good-Thomas).
    # The permutations cost nothing, as windowing writes every value anyway, and FFTW plans this form far better.
    staged = {prime: power for prime, power in powers.items() if prime not in _CODELETS and lanes > 1}
    planned = _merged(sorted(powers[p] for p in powers if p not in staged)) if lanes > 1 else (segment,)
    input_slots = _slots((*planned, *staged.values()))
    bins, outer, stages = np.arange(segment + 1), prod(planned), []
    output_slots = np.ravel_multi_index([bins % size for size in planned], planned) if planned else 0 * bins
    for prime, power in staged.items():
        rest = power
        while rest > 1:  # a prime that repeats does need twiddle factors, and leaves a bin's digits reversed
            output_slots = output_slots * prime + bins // (power // rest) % prime
            rest //= prime
            twiddles = _roots(np.outer(np.arange(rest), np.arange(prime)), prime * rest)
            inner = segment // (outer * prime) * 2 * columns // lanes
            if prime <= _LARGEST_PRODUCT[lanes]:
                stages.append(DftStage(outer, prime, inner, rest, _waves(prime), twiddles))
            else:
                waves, slots, plan = _convolution(prime, lanes // 2)
                stages.append(DftStage(outer, prime, inner, rest, waves, twiddles, slots, plan))
            outer *= prime
    in_place = _CODELETS.issuperset(planned) or segment >= _SHORTEST_IN_PLACE
    layout = (*planned, prod(staged.values()) * columns)
    plan = _fftw().DftPlan(layout, range(len(planned)), in_place) if planned else None
    places = segment // 2 + 1
    order = np.arange(_whole(places, lanes)) % places if lengthwise else None
    return Transform(plan, tuple(stages), places, order, in_place, input_slots, output_slots.astype(np.intc))


def _slots(shape: tuple[int, ...]) -> NDArray[np.intc]:
    """The place of each time step in an array whose axes have coprime lengths."""
    length = prod(shape)
    time = sum(np.ix_(*(np.arange(size) * (length // size) for size in shape)), np.zeros(1, int)) % length
    slots = np.empty(length, np.intc)
    slots[time.ravel()] = np.arange(length)
    return slots


def _convolution(prime: int, columns: int) -> tuple[NDArray[np.complex128], NDArray[np.intc], Any]:
    """The waves, slots and plan of a stage. It is padded to a product of FFTW's fastest lengths, on few axes."""
    factors = product((8, 16, 32, 64, 128), (1, 3, 9), (1, 5, 25), (1, 7), (1, 11), (1, 13))
    shapes = [
        _merged([size for size in sizes if size > 1]) for sizes in factors if 2 * prime <= prod(sizes) <= 4 * prime
    ]
    shape = min(shapes, key=lambda shape: prod(shape) * (3 + len(shape)), default=(2 << prime.bit_length(),))
    slots, time = _slots(shape), np.arange(1 - prime, prime)
    chirp, response = _roots(time**2, 2 * prime), np.zeros(len(slots), complex)
    response[slots[time]] = chirp.conj() / len(slots)
    waves = np.concatenate([chirp[prime - 1 :], np.fft.fftn(response.reshape(shape)).ravel()])
    return waves, slots, _fftw().DftPlan((*shape, columns), range(len(shape)), True)


def _in_rows(segment: int, lanes: int) -> Transform:
    """For one real segment at a time. FFTW is twice as fast at short contiguous rows as at one long transform."""

    def cost(size: int) -> float:
        """Of a value, as fitted to timings."""
        width = segment // size
        in_fftw = log2(width + 1) * (0.15 if width in _CODELETS else 0.26 if width & (width - 1) else 0.18)
        in_columns = (9.6 + 0.27 * _whole(size // (2 if size % 2 else 4), 4)) / lanes * _whole(width, lanes) / width
        return (in_fftw + 0.85) * (size // 2 + 1) * 2 / size + in_columns

    size = min((size for size in range(2, 130) if segment % size == 0), key=cost)
    width, half = segment // size, size // 2
    turns = np.arange(_whole(width, lanes)).reshape(-1, 1, lanes) * np.arange(1, half + 1)[:, None]
    twiddles = _roots(turns, segment)
    stage = DftStage(1, size, width, 1, _waves(size), np.stack([twiddles.real, twiddles.imag], axis=2))
    place = np.arange(_whole((half + 1) * width, lanes)).reshape(-1, 2, lanes // 2).swapaxes(1, 2).ravel()
    bins = (place // width + place % width * size) % segment
    places = half * width + (width if size % 2 else (width + 1) // 2)
    plan = _fftw().DftPlan((half + 1, width), [1], False)
    return Transform(plan, (stage,), places, np.minimum(bins, segment - bins))


_cached = lru_cache(maxsize=32)(_make)


@cache
def _fftw() -> Any:
    """pyfftw's extension is imported under a bare package, as the real one imports Dask and more of SciPy."""
    with fork_waits:
        spec = None if "pyfftw" in sys.modules else find_spec("pyfftw")
        if spec is not None:
            sys.modules["pyfftw"] = module_from_spec(spec)
        try:
            return imported("cohercast._kernels.fftw")
        finally:
            if spec is not None:
                del sys.modules["pyfftw"]
                sys.modules.pop("pyfftw.pyfftw", None)


def _prime_powers(number: int) -> dict[int, int]:
    powers: dict[int, int] = {}
    prime = 2
    while number > 1:
        prime = prime if prime * prime <= number else number
        if number % prime:
            prime += 1
        else:
            powers[prime], number = powers.get(prime, 1) * prime, number // prime
    return powers


def _merged(sizes: list[int]) -> tuple[int, ...]:
    """Fewer axes, where the product of two still has a codelet."""
    for i, first in enumerate(sizes):
        for second in sizes[i + 1 :]:
            if first * second in _CODELETS:
                return _merged(sorted([first * second, *(size for size in sizes if size not in (first, second))]))
    return tuple(sizes)


def _whole(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _roots(turns: Integers, size: int) -> NDArray[np.complex128]:
    return np.asarray(np.exp(-2j * np.pi * (turns % size) / size))


def _waves(size: int) -> NDArray[np.complex128]:
    bins, time = 1 + np.arange(_whole(size // 2, 4)), 1 + np.arange(size // 2)
    return _roots(bins.reshape(-1, 1, 4) * time[:, None], size)
