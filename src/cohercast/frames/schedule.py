"""When each row of a long frame was issued and falls due, in ticks of an online reconciler."""

import math
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Integers, whole_number
from cohercast.frames.columns import CUTOFF, TIME, WHOLE, Frame, Times, require_one_kind

_SPARSEST = 1000  # ticks for each time that occurs
_CUTOFFS_KEPT = 5000
_HOUR = 3_600_000_000
_DAY, _MONTH = 24 * _HOUR, 365.2425 * 2 * _HOUR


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


@dataclass
class Progress:
    """What a resumed run must know of earlier frames. It is kept in the reconciler's notes.

    Without a cutoff column, each time is its own cutoff here.
    """

    models: list[str]
    kind: str  # of the times
    horizon: int | None  # without cutoffs
    calendar: list[Any] | None  # with cutoffs
    cutoffs: list[int]  # the latest that were reconciled ...
    forgotten: int  # ... how many came before those ...
    batch: int  # ... and the first of the last run
    runs: int
    actuals: list[list[float | None]]  # the leaves' values at the coming ticks, where known already


class Schedule:
    """Ticks count from the reconciler's next. `fresh` marks the rows not reconciled before; None means all.

    With cutoffs, a tick is a step of the calendar. Without, it is one of the frame's own times, so
    that a weekend or a gap can only make a forecast older than `horizon` says, never newer.
    """

    def __init__(self, frame: Frame, horizon: int | None, progress: Progress | None, clock: int) -> None:
        self.times, self._progress, self._clock = frame.times(TIME), progress, clock
        if CUTOFF in frame.names and horizon is not None:
            raise ValueError(f"{frame.source} has a cutoff column, which gives the horizons; leave horizon out")
        if CUTOFF not in frame.names and horizon is None:
            raise ValueError(f"{frame.source} has no cutoff column, so give horizon: how many ticks ahead it forecasts")
        self.horizon = None if horizon is None else whole_number("horizon", horizon, most=10**6)
        key = self.times if horizon is not None else frame.times(CUTOFF)
        require_one_kind(self.times, key)
        if progress is not None and (progress.kind, progress.horizon) != (self.times.kind, self.horizon):
            raise ValueError(f"{frame.source} gives its times or horizons in another way than the saved state's did")

        is_new = np.ones(len(key.stamps), bool) if progress is None else key.stamps > progress.cutoffs[-1]
        self.fresh = None if is_new.all() else is_new[key.coded.codes]
        self.new_cutoffs, self.old_cutoffs = np.sort(key.stamps[is_new]), key.stamps[~is_new]
        self._calendar = None if horizon is not None else self._fit_calendar(frame, key)
        self.issue_ticks = self.ticks_of(self.new_cutoffs) - (self.horizon or 0)
        if (np.diff(self.issue_ticks, prepend=-1) <= 0).any():
            raise ValueError(f"{frame.source} has cutoffs that are closer together than the saved state's step of time")
        self.issue_of_row = np.searchsorted(self.new_cutoffs, key.stamps)[self.rows(key.coded.codes)]
        due = self.ticks_of(self.times.stamps)[self.rows(self.times.coded.codes)]
        self.ahead = due - self.issue_ticks[self.issue_of_row]
        self.length = max(int(due.max(initial=-1)) + 1, 0 if progress is None else len(progress.actuals))
        for row in self.rows(np.arange(len(frame.table)))[self.ahead <= 0] if self.ahead.min(initial=1) <= 0 else ():
            raise ValueError(f"{frame.place(TIME, row)}: {self.times.coded.label(row)} is not after its cutoff")
        if self.length > _SPARSEST * (len(self.times.stamps) + 1000):
            raise ValueError(f"the times of {frame.source} span {self.length:,} of their smallest step; resample them")

    def rows(self, values: NDArray[Any]) -> NDArray[Any]:
        """Only the fresh rows."""
        return values if self.fresh is None else values[self.fresh]

    def ticks_of(self, stamps: NDArray[np.int64]) -> Integers:
        """Negative for times that are past, or are no ticks."""
        if self._calendar is not None:
            return np.where(self._calendar.fits(stamps), self._calendar.ticks(stamps) - self._clock, -1)
        horizon, earlier = self.horizon or 0, [] if self._progress is None else self._progress.cutoffs
        pending = earlier[max(len(earlier) - horizon, 0) :]
        known = np.concatenate([np.array(pending, np.int64), self.new_cutoffs])
        return np.where(np.isin(stamps, known), np.searchsorted(known, stamps) + horizon - len(pending), -1)

    def progress(self, models: list[str], actuals: list[list[float | None]]) -> Progress:
        """After this frame's forecasts are issued."""
        before = self._progress
        cutoffs = ([] if before is None else before.cutoffs) + self.new_cutoffs.tolist()
        dropped = max(0, len(cutoffs) - max(_CUTOFFS_KEPT, self.horizon or 0))
        return Progress(
            models,
            self.times.kind,
            self.horizon,
            None if self._calendar is None else list(astuple(self._calendar)),
            cutoffs[dropped:],
            dropped + (0 if before is None else before.forgotten),
            int(self.new_cutoffs[0]),
            1 + (0 if before is None else before.runs),
            actuals,
        )

    def _fit_calendar(self, frame: Frame, cutoffs: Times) -> Calendar:
        if self._progress is None or self._progress.calendar is None:
            stamps = np.union1d(self.times.stamps, cutoffs.stamps)
            return Calendar.fitting(stamps, self.times.kind)
        calendar = Calendar(*self._progress.calendar)
        for name, times in ((CUTOFF, cutoffs), (TIME, self.times)):
            for code in np.flatnonzero(~calendar.fits(times.stamps)):
                row = (times.coded.codes == code).argmax()
                raise ValueError(
                    f"{frame.place(name, row)}: {times.coded.label(row)} lies between the steps of time that the "
                    "saved state began with; start a new state from a batch that shows the finest step"
                )
        return calendar
