"""Chooses how segments of one length are Fourier-transformed."""

import os
import threading
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Floats
from cohercast.predictability.grid import LONGEST_CACHED

_CODELETS = frozenset((*range(2, 17), 20, 25, 32, 64, 128))  # lengths that FFTW does in straight-line code
_SHORTEST_IN_PLACE = 2**15  # for other lengths, which FFTW does faster into a second array while both are in cache
_LONGEST_DIRECT = 64  # per lane, for lengths with a large prime factor

# FFTW's planner is not re-entrant, and a child forked in the middle of planning would inherit its lock held.
_planning = threading.RLock()
os.register_at_fork(before=_planning.acquire, after_in_parent=_planning.release, after_in_child=_planning.release)


class Transform(NamedTuple):
    plan: Any = None
    input_slots: NDArray[np.intc] | None = None
    output_slots: NDArray[np.intc] | None = None
    waves: Floats | None = None


def transform_for(segment: int, lanes: int) -> Transform:
    return (_cached if segment * lanes <= 2 * LONGEST_CACHED else _make)(segment, lanes)


def _make(segment: int, lanes: int) -> Transform:
    from cohercast._kernels.fftw import Plan

    factors = _prime_powers(segment)
    if max(factors) > 13 and segment <= _LONGEST_DIRECT * lanes and max(factors) ** 2 * lanes > 8 * segment:
        return Transform(waves=_waves(segment))
    # A DFT of coprime lengths a b is an a x b one with permuted indices and no twiddle factors (Good-Thomas).
    # The permutations cost nothing, as windowing writes every value anyway, and FFTW plans this form far better.
    shape = _merged(sorted(factors.values())) if lanes > 1 else (segment,)
    time = sum(np.ix_(*(np.arange(size) * (segment // size) for size in shape)), np.zeros(1, int)) % segment
    frequencies = np.ravel_multi_index([np.arange(segment + 1) % size for size in shape], shape)
    input_slots = np.empty(segment, np.intc)
    input_slots[time.ravel()] = np.arange(segment)
    in_place = _CODELETS.issuperset(shape) or segment >= _SHORTEST_IN_PLACE
    with _planning:
        return Transform(Plan((*shape, lanes), in_place), input_slots, frequencies.astype(np.intc))


_cached = lru_cache(maxsize=32)(_make)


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


def _waves(segment: int) -> Floats:
    """exp(-2 pi i k t / segment) as (blocks of 4 bins, time, 4) complex numbers, for the first half of time."""
    bins = segment // 2 + 1
    k = np.arange(-(-bins // 4) * 4).reshape(-1, 1, 4)
    return np.exp(-2j * np.pi * (k * np.arange(bins)[:, None] % segment) / segment).view(float)
