"""Long frames as (rows, nodes) arrays for the batch methods, and what was known when each forecast was made."""

from collections.abc import Sequence
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Floats, Integers, refuse_dense
from cohercast.frames.columns import CUTOFF, ID, PANEL_LIMIT, TARGET, TIME, Frame, Row, require_one_kind
from cohercast.frames.timeline import Timeline
from cohercast.hierarchy import Hierarchy
from cohercast.hierarchy.structure import Name

_UNEVEN = 0.25  # steps by which unequal months may shift a time between two others


class Aligned:
    """A long frame as (rows, nodes), with one row for each cutoff and time, in that order."""

    def __init__(self, frame: Frame, hierarchy: Hierarchy, required: Sequence[Name]) -> None:
        self.frame, self.times = frame, frame.times(TIME)
        self.cutoffs = frame.times(CUTOFF) if CUTOFF in frame.names else None
        stamps, key = np.sort(self.times.stamps), np.argsort(np.argsort(self.times.stamps))[self.times.coded.codes]
        self.time, self.cutoff, row = stamps, None, key
        if self.cutoffs is not None:
            require_one_kind(self.times, self.cutoffs)
            cutoffs = np.sort(self.cutoffs.stamps)
            key += np.searchsorted(cutoffs, self.cutoffs.stamps)[self.cutoffs.coded.codes] * len(stamps)
            pairs, row = np.unique(key, return_inverse=True)
            self.time, self.cutoff = stamps[pairs % len(stamps)], cutoffs[pairs // len(stamps)]
        # The latest time whose value a forecast may use.
        self.issued = np.full(len(self.time), self.time[0] - 1) if self.cutoff is None else self.cutoff
        self.shape = (len(self.time), len(hierarchy.nodes))
        refuse_dense(f"{frame.source}, aligned,", self.shape[0] * self.shape[1], "split it", PANEL_LIMIT)
        self.cells = row * self.shape[1] + frame.nodes(hierarchy, required)
        frame.refuse_repeats(self.cells, self.shape[0] * self.shape[1], [ID, CUTOFF, TIME])

    def values(self, column: str) -> Floats:
        array = np.full(self.shape, np.nan)
        array.reshape(-1)[self.cells] = self.frame.numbers(column)
        return array

    @cached_property
    def actual(self) -> Floats:
        return self.values(TARGET) if TARGET in self.frame.names else np.full(self.shape, np.nan)

    def stated_variance(self, model: str) -> Floats | None:
        """What a model's own intervals imply if they are Gaussian; NaN where they are missing or upside down."""
        if (interval := self.frame.widest_interval(model)) is None:
            return None
        level, lower, upper = interval
        deviation = (self.values(upper) - self.values(lower)) / (2 * NormalDist().inv_cdf(0.5 + level / 200))
        return np.where(deviation >= 0, deviation**2, np.nan)

    def label(self, row: Row, column: str) -> Any:
        return self.frame.coded(column).label(int((self.cells // self.shape[1] == row).argmax()))


class Stretch(NamedTuple):
    """Rows of forecasts, and the rows of fitted values that they may use."""

    rows: slice
    known: slice


def without_leakage(ahead: Aligned, past: Aligned) -> list[Stretch]:
    require_one_kind(ahead.times, past.times)
    if past.cutoff is None:
        first, last = np.zeros(len(ahead.time), int), np.searchsorted(past.time, ahead.issued, side="right")
    else:  # each cutoff has fitted values of its own
        cutoffs = np.full(len(ahead.time), past.cutoff[-1]) if ahead.cutoff is None else ahead.cutoff
        first = np.searchsorted(past.cutoff, cutoffs)
        in_time = np.r_[0, np.cumsum(past.time <= (ahead.issued[0] if ahead.cutoff is None else past.cutoff))]
        last = first + in_time[np.searchsorted(past.cutoff, cutoffs, side="right")] - in_time[first]
    if len(empty := np.flatnonzero(first == last)):
        where = "before the first forecast, for" if ahead.cutoff is None else "for the cutoff"
        label = ahead.label(empty[0], TIME if ahead.cutoff is None else CUTOFF)
        raise ValueError(f"{past.frame.source} has 0 rows {where} {label}")
    starts = np.flatnonzero(np.diff(last, prepend=-1) | np.diff(first, prepend=-1)).tolist()
    return [
        Stretch(slice(start, stop), slice(int(first[start]), int(last[start])))
        for start, stop in zip(starts, [*starts[1:], len(first)], strict=True)
    ]


def horizons(ahead: Aligned, past: Aligned, freq: Any) -> Integers:
    """Each row's steps after its cutoff, or else after the step before the first forecast."""
    timeline = Timeline(past.times, ahead.times, freq=freq)
    due = timeline.ticks_of(ahead.time)
    if ahead.cutoff is None:
        return np.asarray(due - due[0] + 1)
    # A cutoff need not be one of the times: it may lie after the fitted values, or be the hour of issue.
    between = np.interp(ahead.cutoff, timeline.stamps, timeline.ticks) + _UNEVEN
    following = np.r_[timeline.ticks, timeline.length][np.searchsorted(timeline.stamps, ahead.cutoff, side="right")]
    return np.asarray(np.maximum(due - np.minimum(between.astype(np.intp), following - 1), 1))


def outcomes(ahead: Aligned, past: Aligned | None) -> Floats:
    """The actual value for each forecast, from its own row or from the fitted values; NaN where unknown."""
    if past is None:
        return ahead.actual
    order = np.argsort(past.time, kind="stable")
    match = order[np.searchsorted(past.time[order], ahead.time, side="right") - 1]
    wanted = np.isnan(ahead.actual) & (past.time[match] == ahead.time)[:, None]
    return np.where(wanted, past.actual[match], ahead.actual)


def never_negative(ahead: Aligned, past: Aligned | None) -> NDArray[np.bool_]:
    """For each forecast, whether its series had values by its cutoff, and none below 0."""
    never = np.iinfo(np.int64).max
    firsts = [
        [
            np.broadcast_to(source.time[:, None], source.shape).min(axis=0, where=found, initial=never)
            for found in (source.actual >= 0, source.actual < 0)
        ]
        for source in ([ahead] if past is None else [past, ahead])
    ]
    above, below = np.min(firsts, axis=0)
    return np.asarray((above <= ahead.issued[:, None]) & (ahead.issued[:, None] < below))
