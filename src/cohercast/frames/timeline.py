"""The one calendar of reconciling, scoring and aggregating: it numbers times as ticks."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cohercast._checks import Integers
from cohercast.frames import steps
from cohercast.frames.clocks import Clock, clocks
from cohercast.frames.columns import WHOLE, ZONED, Times, require_one_kind
from cohercast.frames.steps import IRREGULAR, Stamps, Step, TimeGrid

_SPARSEST, _SPARSEST_FORECASTS = 20, 1000  # ticks for each time that occurs
_NONE = np.zeros(0, np.int64)


class EarlierTimes(NamedTuple):
    """Times from earlier frames, and pairs of them that a forecast spanned."""

    stamps: Stamps = _NONE
    starts: Stamps = _NONE
    ends: Stamps = _NONE


class Numbering(NamedTuple):
    """What a timeline has settled: rising stamps and their ticks."""

    stamps: Stamps = _NONE
    ticks: Stamps = _NONE
    slack: int = 0  # by which a time may miss its stamp
    season: int | None = None  # the ticks in a day, a week or a year

    def ticks_of(self, stamps: Any) -> Any:
        """-1 for those that are none of the known times."""
        place = np.minimum(np.searchsorted(self.stamps, stamps - self.slack), len(self.stamps) - 1)
        return np.where(np.abs(self.stamps[place] - stamps) <= self.slack, self.ticks[place], -1)


class Timeline:
    """A step that no column has is a gap, unless the calendar is closed then, as on weekends and their holidays.

    Parameters
    ----------
    columns : Times
    freq : str or int, optional
        Overrules the step and the pattern that the times show.
    forecasts : bool
        Whether the only columns are a frame's times and its cutoffs. They may leave out times that exist,
        so the calendar closes only where forecasts show it, by passing over a time.
    holidays : bool
        Whether a calendar that closes regularly is taken as closed, too, at any other step that no column has.
    listed : bool
        Whether each time that occurs is one tick, unless `freq` is given.

    Attributes
    ----------
    stamps, ticks : array of int
        Each distinct time in rising order, and its tick, from 0.
    numbering : Numbering
    """

    def __init__(
        self,
        *columns: Times,
        freq: Any = None,
        forecasts: bool = False,
        holidays: bool = True,
        listed: bool = False,
        earlier: EarlierTimes = EarlierTimes(),  # noqa: B008
    ) -> None:
        require_one_kind(*columns)
        self._columns, self._type, self._dated = columns, columns[0].coded.distinct.type, columns[0].kind != WHOLE
        self.zone: str | None = getattr(self._type, "tz", None)
        self.stamps = steps.distinct(np.concatenate([earlier.stamps, *(times.stamps for times in columns)]))
        freq = steps.plain_freq(freq)
        self._clock, grid = self._best_reading(freq, forecasts)
        ticks = grid.ticks
        if grid.pattern is not None and freq is None and forecasts:
            spanned = self._spanned(grid, earlier)
            if spanned is None:  # nothing shows that the calendar closes
                grid = TimeGrid(grid.step, grid.slots)
            ticks = grid.ticks
            if spanned is not None and holidays:
                ticks = np.concatenate([[0], np.cumsum(np.where(spanned, 1, np.diff(ticks)))])
        elif (grid.pattern is not None and freq is None and holidays) or (listed and freq is None):
            ticks = np.arange(len(ticks))
        self._grid, self.ticks, self.length = grid, ticks, int(ticks[-1]) + 1
        slack = grid.step.slack * self._dated if freq else min(grid.step.slack * self._dated, steps.HOUR)
        self.numbering = Numbering(self.stamps, ticks, slack, grid.season() if self._dated else None)
        if grid.off_pattern is not None:
            raise self.refusal(grid.off_pattern, "breaks the pattern of the other times")
        self.is_sparse = self.length > _SPARSEST * len(ticks) + 1000
        if self.length > _SPARSEST_FORECASTS * (len(ticks) + 1000) if forecasts else self.is_sparse:
            raise self.uneven()

    @property
    def step(self) -> int:
        """Its usual length, in microseconds for dates and times."""
        return self._grid.step.length

    def positions(self, times: Times) -> Integers:
        """Each row's tick."""
        return np.asarray(self.ticks[np.searchsorted(self.stamps, times.stamps)].take(times.coded.codes))

    def ticks_of(self, stamps: Stamps) -> Integers:
        return np.asarray(self.numbering.ticks_of(stamps))

    def labels(self, ticks: Integers) -> Any:
        """The times of these ticks, as an Arrow array."""
        grid, known = self._grid, np.searchsorted(self.ticks, ticks, side="right") - 1
        ahead = ticks - self.ticks[known]
        if not ahead.any():
            return self.as_given(self.stamps[known])
        if grid.pattern is not None:
            ahead = grid.pattern.slots(grid.ticks[known] + ahead) - grid.slots[known]
        return self.as_given(self._clock.stamps_after(self.stamps, known, ahead, grid.step))

    def as_given(self, stamps: Stamps) -> Any:
        """Stamps as an Arrow array of the first column's type."""
        if not self._dated:
            return pa.array(stamps)
        times = pa.array(stamps).cast(pa.timestamp("us", self.zone))
        return times.cast(self._type, safe=False) if pa.types.is_temporal(self._type) else times

    def refusal(self, index: int, problem: str) -> ValueError:
        """Names the row of one of `stamps`, or of the nearest one that is not from an earlier frame."""
        given = np.flatnonzero(np.isin(self.stamps, np.concatenate([times.stamps for times in self._columns])))
        stamp = self.stamps[given[np.abs(given - index).argmin()]]
        times = next(times for times in self._columns if stamp in times.stamps)
        return ValueError(f"{times.where(stamp)} {problem}; correct it, or give the step of time with freq")

    def uneven(self) -> ValueError:
        nearest = int(np.diff(self.stamps).argmin()) + 1
        return self.refusal(nearest, "is so near the time before that the times are not evenly spaced")

    def _best_reading(self, freq: str | int | None, sampled: bool) -> tuple[Clock, TimeGrid]:
        """The one that leaves the fewest gaps."""
        if freq == IRREGULAR:
            return Clock(self.stamps, self._dated), TimeGrid(Step(1), np.arange(len(self.stamps)))
        zoned, found = self._columns[0].kind == ZONED, []
        for clock in clocks(self.stamps, self._dated, self.zone):
            if freq is None:
                found.append((clock, steps.fitted_grid(clock.times, clock.dated, zoned, sampled)))
            elif clock.dated != isinstance(freq, int):
                found.append((clock, steps.given_grid(clock.times, freq, zoned)))
        if not found:
            raise ValueError(f"freq={freq!r} does not suit {self._columns[0].kind}")
        # A pattern among whole numbers may only stand in for the calendar that they are codes of.
        return min(found, key=lambda f: ((f[1].ticks if self._dated else f[1].slots)[-1], f[1].off_pattern is not None))

    def _spanned(self, grid: TimeGrid, earlier: EarlierTimes) -> Any:
        """Which gaps between stamps a forecast passes over; None unless closing makes horizons more regular."""
        ends, starts = (
            np.concatenate(
                [np.searchsorted(self.stamps, times.stamps)[times.coded.codes], self.stamps.searchsorted(old)]
            )
            for times, old in zip(self._columns, (earlier.ends, earlier.starts), strict=True)
        )
        always, if_closed = (steps.distinct(ticks[ends] - ticks[starts]) for ticks in (grid.slots, grid.ticks))
        if len(if_closed) >= len(always) and (not grid.weekdays or np.array_equal(always, if_closed)):
            return None
        count = len(self.stamps)
        return np.cumsum(np.bincount(starts, minlength=count) - np.bincount(ends, minlength=count))[:-1] > 0
