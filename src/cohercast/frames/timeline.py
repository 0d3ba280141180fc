"""The evenly spaced ticks that a set of times lies on, so that a time that no series has is still a gap."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cohercast._checks import Integers
from cohercast.frames.columns import Times, require_one_kind

_HOUR = 3_600_000_000
_DAY, _WEEK = 24 * _HOUR, 168 * _HOUR
_SPARSEST = 20  # ticks for each time that occurs


class Timeline:
    def __init__(self, *columns: Times) -> None:
        require_one_kind(*columns)
        self._type, self._dated = columns[0].coded.distinct.type, columns[0].dated
        self._stamps = np.unique(np.concatenate([times.stamps for times in columns]))
        units, per_week = self._units()
        step = int(np.gcd.reduce(np.diff(units))) or 1
        ticks = (units - units[0]) // step
        if ticks[-1] > _SPARSEST * len(ticks) + 1000:
            closest = int(np.diff(self._stamps).argmin())
            first, second = self._labels(self._stamps[closest : closest + 2]).to_pylist()
            raise ValueError(
                f"the times are not evenly spaced: the closest are {first} and {second}; resample them first"
            )
        if per_week and per_week % step == 0 and ticks[-1] >= 3 * (cycle := per_week // step):
            open_slots = np.unique(ticks % cycle)  # weekends and nights that never occur are not gaps
            ticks = ticks // cycle * len(open_slots) + np.searchsorted(open_slots, ticks % cycle)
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

    def _units(self) -> tuple[NDArray[np.int64], int]:
        """The times in a unit that calendars and daylight saving keep even, and how many of it make a week."""
        stamps, closest = self._stamps, np.diff(self._stamps).min(initial=2**62)
        if not self._dated:
            return stamps, 0
        if closest < 23 * _HOUR:
            return stamps, _WEEK
        days = (stamps - stamps[0] + _DAY // 2) // _DAY
        if closest < 27 * _DAY or np.gcd.reduce(np.diff(days)) >= 28:
            return days, 7
        return np.round(days / (365.2425 / 12)).astype(np.int64), 0
