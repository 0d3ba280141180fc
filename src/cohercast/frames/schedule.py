"""When each row of a long frame was issued and falls due, in ticks of an online reconciler."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Floats, Integers, refuse_dense, whole_number
from cohercast.frames.columns import CUTOFF, PANEL_LIMIT, TIME, Frame, Times, require_one_kind


@dataclass
class Progress:
    """What a resumed run must know of earlier frames. It is kept in the reconciler's notes."""

    models: list[str]
    dated: bool
    horizon: int | None  # for frames without cutoffs
    latest: int | None = None  # the last cutoff, or without cutoffs the last time, that was reconciled
    times: list[int] = field(default_factory=list)  # those seen but not yet observed ...
    first_tick: int = 0  # ... the tick of the first ...
    actuals: list[list[float | None]] = field(default_factory=list)  # ... and the leaves' values, where known already
    runs: int = 1
    batches: list[list[int]] = field(default_factory=list)  # the first and last cutoff of recent frames


class Schedule:
    """A tick is one of the distinct times, so forecasts meet their outcomes by time however times are spaced.

    Ticks here count from the reconciler's next. `fresh` marks the rows not reconciled before; None means all.
    """

    def __init__(self, frame: Frame, horizon: int | None, progress: Progress | None, clock: int) -> None:
        self.times = frame.times(TIME)
        if (CUTOFF in frame.names) == (horizon is not None):
            raise ValueError(
                f"{frame.source} has a cutoff column, which gives the horizons; leave horizon out"
                if horizon is not None
                else f"{frame.source} has no cutoff column, so give horizon: how many ticks ahead it forecasts"
            )
        self.horizon = None if horizon is None else whole_number("horizon", horizon)
        self.key: Times = self.times if horizon is not None else frame.times(CUTOFF)
        require_one_kind(self.times, self.key)
        if progress is not None and (progress.dated, progress.horizon) != (self.times.dated, self.horizon):
            raise ValueError(
                f"{frame.source} gives its times or horizons in another way than the saved state's frames did"
            )
        if horizon is None:
            early = self.times.stamps[self.times.coded.codes] <= self.key.stamps[self.key.coded.codes]
            for row in np.flatnonzero(early):
                raise ValueError(f"{frame.place(TIME, row)}: {self.times.coded.label(row)} is not after its cutoff")

        latest = None if progress is None else progress.latest
        is_new = np.ones(len(self.key.stamps), bool) if latest is None else self.key.stamps > latest
        self.fresh = None if is_new.all() else is_new[self.key.coded.codes]
        self.new_keys, self.old_keys = np.sort(self.key.stamps[is_new]), self.key.stamps[~is_new]
        time_codes, key_codes = self.rows(self.times.coded.codes), self.rows(self.key.coded.codes)
        due = self.times.stamps if self.fresh is None else self.times.stamps[np.unique(time_codes)]
        pending = np.array([] if progress is None else progress.times, np.int64)
        self.stamps = np.unique(np.concatenate([pending, due, self.new_keys]))
        if not np.array_equal(self.stamps[: len(pending)], pending):
            raise ValueError(
                f"{frame.source} has times between those of forecasts that are still pending; every frame must "
                "hold each time from its cutoff to its last horizon"
            )
        self.first_tick = (self.horizon or 0) if progress is None else progress.first_tick - clock
        self.length = self.first_tick + len(self.stamps)
        refuse_dense("the ticks of this horizon", self.length, "use a shorter one", PANEL_LIMIT)
        self.issue_ticks = self.ticks_of(self.new_keys) - (self.horizon or 0)
        self.issue_of_row = np.searchsorted(self.new_keys, self.key.stamps)[key_codes]
        self.due_of_row = self.ticks_of(self.times.stamps)[time_codes]

    def rows(self, values: NDArray[np.generic] | Floats) -> Integers:
        """Only the fresh rows."""
        return values if self.fresh is None else values[self.fresh]  # type: ignore[return-value]

    def ticks_of(self, stamps: NDArray[np.int64]) -> Integers:
        """-1 for times that are not ticks."""
        place = np.searchsorted(self.stamps, stamps)
        return np.where(np.isin(stamps, self.stamps), place + self.first_tick, -1)
