"""Finds the step of a set of times, and any pattern of closed steps, such as weekends, that repeats among them."""

import re
from collections.abc import Iterator
from datetime import timedelta
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Stamps = NDArray[np.int64]

SECOND = 10**6
HOUR = 3600 * SECOND
DAY, WEEK, MONTH = 24 * HOUR, 168 * HOUR, 2_629_746 * SECOND
WEEKDAYS, IRREGULAR = "B", "irregular"

_UNITS = {
    "us": 1,
    "ms|L": 1000,
    "s|S": SECOND,
    "min|m|T": 60 * SECOND,
    "h|H": HOUR,
    "d|D|B": DAY,
    "w|W": WEEK,
    "SM[SE]?": MONTH // 2,
    "mo|B?M[SE]?": MONTH,
    "q|B?Q[SE]?": 3 * MONTH,
    "y|B?[YA][SE]?": 12 * MONTH,
}
_LONGEST_PATTERN = 32  # times in a cycle that is not a week
_LONGEST_SEASON = 400


class Step(NamedTuple):
    """A length of time. Months and local days vary, so a gap may miss a whole number of steps by `slack`."""

    length: int
    slack: int = 0

    @classmethod
    def of(cls, length: int, zoned: bool) -> Step:
        if length % (MONTH // 6) == 0:
            return cls(length, min(5 * DAY, length // 4))
        shifts = length % DAY == 0 or (zoned and length >= 3 * HOUR and DAY % length == 0)  # with daylight saving
        return cls(length, HOUR if shifts else 0)

    def counts(self, gaps: Stamps) -> Stamps:
        return np.maximum((gaps + self.length // 2) // self.length, 1)

    def misfits(self, gaps: Stamps) -> NDArray[np.bool_]:
        return np.asarray(np.abs(gaps - self.counts(gaps) * self.length) > self.slack)


class Pattern(NamedTuple):
    """Of every `cycle` steps, only those in `open` occur."""

    cycle: int
    open: Stamps

    def ticks(self, slots: Stamps) -> Stamps:
        return np.asarray(slots // self.cycle * len(self.open) + np.searchsorted(self.open, slots % self.cycle))

    def slots(self, ticks: Stamps) -> Stamps:
        return np.asarray(ticks // len(self.open) * self.cycle + self.open[ticks % len(self.open)])


class TimeGrid(NamedTuple):
    """`slots` counts the steps from the first time to each. `off_pattern` is a time that breaks step or pattern."""

    step: Step
    slots: Stamps
    pattern: Pattern | None = None
    weekdays: bool = False  # whether the pattern is Monday to Friday
    off_pattern: int | None = None

    @property
    def ticks(self) -> Stamps:
        return self.slots if self.pattern is None else self.pattern.ticks(self.slots)

    def season(self) -> int | None:
        """For dates and times: the ticks in a day, or else in a week, or else in a year."""
        length, pattern = self.step.length, self.pattern
        if length > DAY:
            ticks = round(12 * MONTH / length) if length >= WEEK else 0
        else:
            ticks, rest = divmod(WEEK if length == DAY else DAY, length)
            if rest or (pattern is not None and pattern.cycle % ticks):
                return None
            ticks = ticks if pattern is None else len(np.unique(pattern.open % ticks))
        return ticks if 1 < ticks <= _LONGEST_SEASON else None


def distinct(stamps: Stamps) -> Stamps:
    """In rising order. On times, which come nearly sorted, this is several times as fast as `np.unique`."""
    ordered = np.sort(stamps)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def plain_freq(freq: Any) -> str | int | None:
    """`freq` as text or a whole number, checked."""
    if freq is None or (isinstance(freq, Integral) and not isinstance(freq, bool) and int(freq) > 0):
        return None if freq is None else int(freq)
    text = f"{freq // timedelta(microseconds=1)}us" if isinstance(freq, timedelta) else getattr(freq, "freqstr", freq)
    if isinstance(text, str) and text.isdigit():
        return plain_freq(int(text))
    if text != IRREGULAR:
        _length(text)
    return str(text)


def _length(freq: Any) -> int:
    if parts := isinstance(freq, str) and re.fullmatch(r"([1-9]\d{0,17})?([A-Za-z]+)(-\w+)?", freq):
        for spellings, unit in _UNITS.items():
            length = int(parts[1] or 1) * unit
            if re.fullmatch(spellings, parts[2]) and length < 2**60 and (parts[2] != WEEKDAYS or freq == WEEKDAYS):
                return length
    raise ValueError(
        "freq must be a step such as '15min', 'h', 'D', 'B', 'W', 'MS' or 'QS', a whole number for times that are "
        f"whole numbers, or {IRREGULAR!r} to count each time that occurs as one step; got {freq!r}"
    )


def given_grid(stamps: Stamps, freq: str | int, zoned: bool) -> TimeGrid:
    """For sorted, distinct stamps, with the step that the user states."""
    gaps = np.diff(stamps)
    step = Step(freq) if isinstance(freq, int) else Step.of(_length(freq), zoned)
    step = step if isinstance(freq, int) else _in_whole_weeks(step, gaps)
    grid = _grid(step, gaps)
    if freq != WEEKDAYS or grid.off_pattern is not None:
        return grid
    return _on_weekdays(grid, int(stamps[0]), zoned)


def fitted_grid(stamps: Stamps, dated: bool, zoned: bool, sampled: bool) -> TimeGrid:
    """For sorted, distinct stamps. If `sampled`, they need not show every day that is open."""
    gaps, coarser = np.diff(stamps), []
    if not len(gaps):
        return _grid(Step(1), gaps)
    for step in _candidates(gaps, dated, zoned):
        if not (misfits := int(step.misfits(gaps).sum())):
            break
        coarser.append((misfits, step))
    grid = _grid(step, gaps)
    if grid.slots[-1] == len(gaps):
        return grid
    if (far := _far_off(grid, dated)) is not None:
        return grid._replace(off_pattern=far)
    patterned = _patterned(grid, dated, zoned)
    if dated and step.length == DAY and (sampled or patterned is None):
        weekdays = _on_weekdays(grid, int(stamps[0]), zoned)
        if weekdays.off_pattern is None and weekdays.ticks[-1] < grid.slots[-1]:
            return weekdays
    if patterned is None or patterned.off_pattern is not None:
        for misfits, coarse in sorted(coarser):
            # One stray time spoils two gaps. Among few times, only a far finer step gives it away.
            few = 5 * misfits <= len(gaps) or (misfits <= 2 and coarse.length >= 100 * step.length)
            if few and coarse.length > step.length:
                return _grid(coarse, gaps)
    return patterned or grid


def _grid(step: Step, gaps: Stamps) -> TimeGrid:
    misfits, off_pattern = step.misfits(gaps), None
    if misfits.any():
        first = int(misfits.argmax())
        off_pattern = 0 if first == 0 and len(gaps) > 1 and not misfits[1] else first + 1
    return TimeGrid(step, np.concatenate([[0], np.cumsum(step.counts(gaps))]), off_pattern=off_pattern)


def _candidates(gaps: Stamps, dated: bool, zoned: bool) -> Iterator[Step]:
    """Likeliest first. The last fits any gaps."""
    lengths, counts = np.unique(gaps, return_counts=True)
    usual = int(lengths[counts.argmax()])
    yield Step(usual)
    if dated:
        for length in (round(usual / DAY) * DAY or usual, round(usual / MONTH) * MONTH, MONTH // 2, MONTH // 3):
            step = _in_whole_weeks(Step.of(length, zoned), gaps)
            if length and abs(usual - length) <= step.slack:
                yield step
        for unit in (MONTH, DAY):
            if lengths[0] > 0.9 * unit:
                yield Step.of(unit * int(np.gcd.reduce(Step(unit).counts(lengths))), zoned)
    yield Step(int(np.gcd.reduce(lengths)))


def _in_whole_weeks(step: Step, gaps: Stamps) -> Step:
    """A retailer's months last four, five or, in a long year, six weeks."""
    retail = step.length % MONTH == 0 and not Step(WEEK, HOUR).misfits(gaps).any() and (gaps > 27 * DAY).all()
    return Step(step.length, 12 * DAY) if retail else step


def _on_weekdays(grid: TimeGrid, start: int, zoned: bool) -> TimeGrid:
    """In UTC, Monday may begin on Sunday."""
    firsts = [(start + shift) // DAY + 3 for shift in (0, zoned * DAY // 2)]  # 1 January 1970 was a Thursday
    first = min(firsts, key=lambda day: np.count_nonzero((day + grid.slots) % 7 >= 5))
    closed = np.flatnonzero((first + grid.slots) % 7 >= 5)
    pattern = Pattern(7, np.flatnonzero((first + np.arange(7)) % 7 < 5))
    return TimeGrid(grid.step, grid.slots, pattern, True, int(closed[0]) if len(closed) else None)


def _far_off(grid: TimeGrid, dated: bool) -> int | None:
    """A few times that lie further from the rest than those span, as 1970 does from any recent date."""
    counts = np.diff(grid.slots)
    widest = int(counts.argmax())
    before, after, width = widest + 1, len(counts) - widest, int(counts[widest])
    is_far = width > max(1000, grid.slots[-1] - width) and (not dated or width * grid.step.length > 12 * MONTH)
    if not is_far or 3 * min(before, after) > max(before, after):
        return None
    return widest + (after < before)


def _patterned(grid: TimeGrid, dated: bool, zoned: bool) -> TimeGrid | None:
    """The grid with the pattern that its slots show three times or more, if there is one."""
    slots, length = grid.slots, grid.step.length
    for cycle in _cycles(slots, WEEK // length if dated and WEEK % length == 0 else 1):
        phases, first, counts = np.unique(slots % cycle, return_index=True, return_counts=True)
        usual = 10 * counts > counts.max()
        if slots[-1] < 3 * cycle or usual.sum() == cycle or len(slots) < 0.6 * usual.sum() * slots[-1] / cycle:
            continue
        if zoned and length <= HOUR:  # in UTC, opening hours move with daylight saving
            usual |= np.isin(phases, np.add.outer(phases[usual], [-(HOUR // length), HOUR // length]) % cycle)
        if 0 < counts[~usual].sum() <= max(1, len(slots) // 200):
            return grid._replace(pattern=Pattern(cycle, phases[usual]), off_pattern=int(first[~usual].min()))
        if len(phases) < cycle:
            return grid._replace(pattern=Pattern(cycle, phases))
    return None


def _cycles(slots: Stamps, week: int) -> Iterator[int]:
    """A week, and then the spans that a fixed number of times mostly takes."""
    yield week
    recent = slots[-1000:]
    for times in range(2, min(_LONGEST_PATTERN, len(recent) // 3) + 1):
        spans = np.sort(recent[times:] - recent[:-times])
        if (cycle := int(spans[len(spans) // 2])) > times and (spans == cycle).mean() >= 0.7:
            yield cycle
