"""The ways to read a column of times: as it stands, by the local clock, or as codes such as 2024010113."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cohercast.frames.steps import DAY, HOUR, MONTH, SECOND, WEEK, Stamps, Step

_CODES = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_FIELDS = ((1, 31, DAY), (0, 24, HOUR), (0, 59, 60 * SECOND), (0, 59, SECOND))  # least, most, length


class Clock(NamedTuple):
    """Rising times: microseconds since 1970 if `dated`. `code` is the format that whole numbers were read in."""

    times: Stamps
    dated: bool
    code: str | None = None

    def stamps_after(self, stamps: Stamps, known: Stamps, steps: Stamps, step: Step) -> Stamps:
        """The stamps that lie these many steps after ``stamps[known]``."""
        start = self.times[known]
        moved = start + steps * step.length
        if self.dated and step.slack > DAY:
            moved = start + np.round(steps * step.length / DAY).astype(np.int64) * DAY
            if step.length % MONTH == 0:
                for shift in (0, DAY):  # the same day of each month, or its last
                    months = _months(self.times + shift)
                    if not np.ptp(into := self.times + shift - _starts(months)):
                        moved = _starts(months[known] + steps * (step.length // MONTH)) + into[0] - shift
        if self.code is None:
            return np.asarray(stamps[known] + moved - start)
        coded, epoch = stamps[known], datetime(1970, 1, 1)
        for i in np.flatnonzero(steps):
            coded[i] = int((epoch + timedelta(microseconds=int(moved[i]))).strftime(self.code))
        return coded


def clocks(stamps: Stamps, dated: bool, zone: str | None) -> Iterator[Clock]:
    """Every reading of sorted, distinct stamps that keeps them apart and in order."""
    others = _decoded(stamps) if not dated else [Clock(local(stamps, zone), True)] if zone else []
    yield from (clock for clock in others if dated and (np.diff(clock.times) > 0).all())
    yield Clock(stamps, dated)
    yield from (clock for clock in others if not dated and (np.diff(clock.times) > 0).all())


def local(stamps: Stamps, zone: str) -> Stamps:
    return np.asarray(pc.local_timestamp(pa.array(stamps, pa.timestamp("us", zone))).cast(pa.int64()))


def _decoded(codes: Stamps) -> list[Clock]:
    digits = len(str(codes[0]))
    if digits not in _CODES or not 1900 <= codes[0] // 10 ** (digits - 4) <= codes[-1] // 10 ** (digits - 4) < 2200:
        return []
    second, *rest = (codes // 10**power % 100 for power in range(digits - 6, -1, -2))
    january, found = (codes // 10 ** (digits - 4) - 1970) * 12, []
    fields = list(zip(rest, _FIELDS, strict=False))
    if _within(second, 1, 12) and all(_within(part, least, most) for part, (least, most, _) in fields):
        into = sum((part - least) * length for part, (least, _, length) in fields)
        found.append(Clock(_starts(january + second - 1) + into, True, _CODES[digits]))
    if not rest and _within(second, 1, 53):  # week 1 holds 4 January
        fourth = _starts(january) + 3 * DAY
        found.append(Clock(fourth - (fourth + 3 * DAY) % WEEK + (second - 1) * WEEK, True, "%G%V"))
    return found


def _within(values: Stamps, least: int, most: int) -> bool:
    return bool(least <= values.min() and values.max() <= most)


def _months(times: Stamps) -> Stamps:
    return times.astype("M8[us]").astype("M8[M]").astype(np.int64)


def _starts(months: Stamps) -> Stamps:
    return months.astype("M8[M]").astype("M8[us]").astype(np.int64)
