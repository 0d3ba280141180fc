"""Sums by stretch of time and stratum, in bounded memory, and the block bootstrap over them."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cohercast._checks import Floats, Integers
from cohercast._kernels import tally

_REPLICATES = 1000
_FEWEST_RUNS = 4


class Tally:
    """cells[stretch, stratum, quantity] = (sum, count). Stretches double in width to stay within `most`."""

    def __init__(self, names: Sequence[str], strata: int, most: int) -> None:
        self.index = {name: i for i, name in enumerate(names)}
        self.most, self.width = most, 1
        self.cells = np.zeros((most, strata, len(names), 2))

    def add(self, positions: Integers, strata: Integers, quantities: Mapping[str, Floats]) -> None:
        while positions.max() >= self.most * self.width:
            self.widen(2 * self.width)
        cell_of = (positions >> (self.width.bit_length() - 1)) * self.cells.shape[1] + strata
        flat = self.cells.reshape(-1, *self.cells.shape[2:])
        for name, i in self.index.items():
            tally.add(flat, i, cell_of, quantities[name])

    def widen(self, width: int) -> None:
        if width > self.width:
            merged = np.add.reduceat(self.cells, np.arange(0, self.most, min(width // self.width, self.most)))
            self.cells = np.zeros(self.cells.shape)
            self.cells[: len(merged)], self.width = merged, width

    def pairs(self, name: str, stratum: int | None = None) -> Floats:
        """(stretches, 2): one quantity's sum and count, in one stratum or all."""
        cells = self.cells[:, :, self.index[name]]
        return np.asarray(cells.sum(axis=1) if stratum is None else cells[:, stratum])

    def mean(self, name: str, stratum: int | None = None) -> float:
        return float(mean_of(self.pairs(name, stratum).sum(axis=0)))

    def count(self, name: str, stratum: int | None = None) -> int:
        return int(self.pairs(name, stratum)[:, 1].sum())


def mean_of(pairs: Floats) -> Floats:
    return np.asarray(pairs[..., 0] / np.where(pairs[..., 1] > 0, pairs[..., 1], np.nan))


def paired(first: Tally, name: str, second: Tally, other: str, stratum: int | None) -> tuple[Floats, Floats]:
    """Two quantities' `pairs`, over only the cells where both have as many instances."""
    strata = slice(None) if stratum is None else slice(stratum, stratum + 1)
    a, b = first.cells[:, strata, first.index[name]], second.cells[:, strata, second.index[other]]
    alike = a[..., 1:] == b[..., 1:]
    return (a * alike).sum(axis=1), (b * alike).sum(axis=1)


class Bootstrap:
    """A circular block bootstrap over stretches, in runs long enough to hold windows that overlap."""

    def __init__(self, occupied: Integers, overlapping: float) -> None:
        self._occupied, count = occupied, len(occupied)
        shortest = max(1, math.ceil(overlapping))
        # Runs of twice the overlap lose little of the dependence at their ends.
        length = max(shortest, min(max(math.ceil(2 * overlapping), round(count ** (1 / 3))), count // 6))
        self._runs = count / length
        self._weights = np.zeros((0, count))
        if self._runs >= _FEWEST_RUNS:
            starts = np.random.default_rng(0).integers(0, count, (_REPLICATES, math.ceil(self._runs), 1))
            drawn = ((starts + np.arange(length)) % count).reshape(_REPLICATES, -1)[:, :count]
            drawn = drawn + count * np.arange(_REPLICATES)[:, None]
            self._weights = np.bincount(drawn.ravel(), minlength=_REPLICATES * count).reshape(-1, count).astype(float)

    def interval(self, statistic: Callable[..., Floats], *pairs: Floats, level: float) -> tuple[float, float, float]:
        """(estimate, lower, upper) of a function of means; the limits are NaN if there is too little data."""
        from scipy.special import stdtrit

        with np.errstate(divide="ignore", invalid="ignore"):
            estimate = float(statistic(*(mean_of(p.sum(axis=0)) for p in pairs)))
            replicates = statistic(*(mean_of(self._weights @ p[self._occupied]) for p in pairs))
        replicates = replicates[np.isfinite(replicates)]
        if len(replicates) < 0.9 * _REPLICATES:
            return estimate, math.nan, math.nan
        # Few runs understate the spread, and make it uncertain.
        half = replicates.std() * math.sqrt(self._runs / (self._runs - 1)) * stdtrit(self._runs - 1, (1 + level) / 2)
        return estimate, estimate - float(half), estimate + float(half)
