"""The evenly spaced ticks that a set of times lies on, so that a time that no series has is still a gap."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cohercast._checks import Integers
from cohercast.frames.columns import WHOLE, Times, require_one_kind

_HOUR = 3_600_000_000
_DAY, _WEEK, _MONTH = 24 * _HOUR, 168 * _HOUR, 365.2425 * 2 * _HOUR
_SPARSEST = 20  # ticks for each time that occurs


@dataclass(frozen=True)
class Calendar:
    """Counts time in steps that months and daylight saving keep even, from the stamp `origin`."""

    origin: int
    step: float  # in stamps

    @classmethod
    def fitting(cls, stamps: NDArray[np.int64], kind: str) -> "Calendar":
        """For sorted, distinct stamps. The step is no longer than a natural unit, so that later times fit it too."""
        gaps, origin = np.diff(stamps), int(stamps[0])
        common = int(np.gcd.reduce(gaps))
        if kind == WHOLE:
            return cls(origin, common if common >= 60 else 1)  # such as seconds since 1970
        if not len(gaps) or gaps.min() < 23 * _HOUR or not cls(origin, _DAY).fits(stamps).all():
            return cls(origin, math.gcd(common, _HOUR))
        days = np.diff(cls(origin, _DAY).ticks(stamps))
        in_weeks = len(days) > 1 and np.gcd.reduce(days) >= 28
        monthly = days.min() >= 28 and not in_weeks and cls(origin, _MONTH).fits(stamps).all()
        return cls(origin, _MONTH if monthly else _DAY)

    def ticks(self, stamps: NDArray[np.int64]) -> Integers:
        if self.step in (_DAY, _MONTH):
            return np.round((stamps - self.origin) / self.step).astype(np.intp)
        return (stamps - self.origin) // int(self.step)

    def fits(self, stamps: NDArray[np.int64]) -> NDArray[np.bool_]:
        slack = {_DAY: _HOUR, _MONTH: 4 * _DAY}.get(self.step, 0)
        return np.asarray(np.abs(stamps - self.origin - self.ticks(stamps) * self.step) <= slack)


class Timeline:
    def __init__(self, *columns: Times) -> None:
        require_one_kind(*columns)
        self._type, self._dated = columns[0].coded.distinct.type, columns[0].kind != WHOLE
        self._stamps = np.unique(np.concatenate([times.stamps for times in columns]))
        calendar = Calendar.fitting(self._stamps, columns[0].kind)
        ticks = calendar.ticks(self._stamps)
        common = int(np.gcd.reduce(ticks)) or 1
        ticks, week = ticks // common, _WEEK / (calendar.step * common)
        if ticks[-1] > _SPARSEST * len(ticks) + 1000:
            closest = int(np.diff(self._stamps).argmin())
            first, second = self._labels(self._stamps[closest : closest + 2]).to_pylist()
            raise ValueError(
                f"the times are not evenly spaced: the closest are {first} and {second}; resample them first"
            )
        # Where some hours of the week never occur, the calendar closes, and holidays are no gaps either.
        if self._dated and week.is_integer() and ticks[-1] >= 3 * week and len(np.unique(ticks % int(week))) < week:
            ticks = np.arange(len(ticks))
        self._ticks, self.length = ticks, int(ticks[-1]) + 1

    def positions(self, times: Times) -> Integers:
        """Each row's tick."""
        return np.asarray(self._ticks[np.searchsorted(self._stamps, times.stamps)][times.coded.codes])

    def labels(self, ticks: Integers) -> Any:
        """The times of these ticks, as an Arrow array."""
        known = np.searchsorted(self._ticks, np.arange(self.length), side="right") - 1
        following = np.minimum(known + 1, len(self._ticks) - 1)
        pace = (self._stamps[following] - self._stamps[known]) // np.maximum(
            self._ticks[following] - self._ticks[known], 1
        )
        return self._labels(self._stamps[known] + pace * (np.arange(self.length) - self._ticks[known])).take(ticks)

    def _labels(self, stamps: NDArray[np.int64]) -> Any:
        if not self._dated:
            return pa.array(stamps)
        times = pa.array(stamps).cast(pa.timestamp("us", getattr(self._type, "tz", None)))
        return times.cast(self._type, safe=False) if pa.types.is_temporal(self._type) else times
