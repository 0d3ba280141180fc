"""Sums by stretch of time, series and stratum, in bounded memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Floats, Integers
from cohercast._kernels import tally
from cohercast.predictability.results import ratio

STRETCH, SERIES, STRATUM, PRESENT = range(4)  # the keys of a row; the last counts the models with forecasts there
_FEWEST_STRETCHES = 32  # that are kept apart, however many series there are

type Pair = tuple[Floats, Floats]
type Rows = NDArray[np.bool_] | slice
ALL = slice(None)


@dataclass(frozen=True)
class Tally:
    """A table whose every column is a pair of sums, read as their ratio. For a mean the second is a count.

    `keys` is (4, rows). A stretch is `width` windows. If `groups` is not 0, series are pooled into that many.
    """

    keys: Integers = field(default_factory=lambda: np.zeros((4, 0), np.intp))
    columns: Mapping[str, Pair] = field(default_factory=dict)
    width: int = 1
    groups: int = 0

    def pair(self, name: str) -> Pair:
        nothing = np.broadcast_to(0.0, self.keys.shape[1])
        return self.columns.get(name, (nothing, nothing))

    def mean(self, name: str, rows: Rows = ALL) -> float:
        return float(ratio(*(sums[rows].sum() for sums in self.pair(name))))

    def total(self, name: str, rows: Rows = ALL) -> int:
        return int(self.pair(name)[0][rows].sum())

    def count(self, name: str, rows: Rows = ALL) -> int:
        return int(self.pair(name)[1][rows].sum())


def numbered(*keys: Integers) -> tuple[Integers, int]:
    """Each row's number among the distinct combinations of the keys, in their sorted order, and how many there are."""
    most = 8 * len(keys[0])  # values that a table of those that occur may have
    numbers, count = _compact(keys[0], most)
    for key in keys[1:]:
        own, span = _compact(key, most)
        if count * span > most:
            (numbers, count), (own, span) = _ranked(numbers, count), _ranked(own, span)
        numbers *= span
        numbers += own
        numbers, count = (numbers, count * span) if count * span <= most else _compact(numbers, most)
    return _ranked(numbers, count)


def _compact(key: Integers, most: int) -> tuple[Integers, int]:
    """New numbers from 0 in the same order, and a bound on them that is within `most`."""
    least, greatest = (int(key.min()), int(key.max())) if len(key) else (0, -1)
    if greatest - least < most:
        return np.subtract(key, least, dtype=np.intp), greatest - least + 1
    distinct, numbers = np.unique(key, return_inverse=True)
    return numbers, len(distinct)


def _ranked(numbers: Integers, bound: int) -> tuple[Integers, int]:
    occurs = np.zeros(bound, bool)
    occurs[numbers] = True
    count = int(np.count_nonzero(occurs))
    return numbers if count == bound else (np.cumsum(occurs) - 1)[numbers], count


def combined(parts: Sequence[Tally], most_cells: int = 0, width: int = 1, groups: int = 0) -> Tally:
    """One row for each distinct key, no finer than any part or than `width` and `groups`, leaving out NaNs.

    Stretches are widened and series pooled to leave `most_cells` combinations of the two. How far depends only on
    the instances that were ever added, and not on their order, so any two summaries of the same data line up.
    """
    width = max(width, *(part.width for part in parts))
    groups = min(filter(None, (groups, *(part.groups for part in parts))), default=0)
    keys = np.concatenate([part.keys for part in parts], axis=1)
    ends = np.cumsum([part.keys.shape[1] for part in parts])
    for part, end in zip(parts, ends, strict=True):
        keys[STRETCH, end - part.keys.shape[1] : end] >>= (width // part.width).bit_length() - 1
    if groups:
        keys[SERIES] &= groups - 1
    if most_cells and (width > 1 or groups or numbered(keys[STRETCH], keys[SERIES])[1] > most_cells):
        width, groups = _coarsen(keys, most_cells, width, groups)
    row_of, count = numbered(*keys)
    distinct = np.empty((4, count), np.intp)
    distinct[:, row_of] = keys
    columns: dict[str, Any] = {}
    for part, rows in zip(parts, np.split(row_of, ends[:-1]), strict=True):
        for name, pair in part.columns.items():
            if name not in columns:
                columns[name] = np.zeros((count, 2))
            tally.add(columns[name], rows, *pair)
    return Tally(distinct, {name: (sums[:, 0], sums[:, 1]) for name, sums in columns.items()}, width, groups)


def _coarsen(keys: Integers, most_cells: int, width: int, groups: int) -> tuple[int, int]:
    """Change the keys in place, and return their new width and groups."""
    stretches = np.unique(keys[STRETCH])
    kept = _FEWEST_STRETCHES if width > 1 else min(_FEWEST_STRETCHES, 1 << (len(stretches) - 1).bit_length())
    series = groups or numbered(keys[SERIES])[1]
    if series > most_cells // kept:
        series = groups = most_cells // kept
        keys[SERIES] &= groups - 1
    shift = 0
    while np.count_nonzero(np.diff(stretches >> shift)) >= most_cells // series:
        shift += 1
    keys[STRETCH] >>= shift
    return width << shift, groups
