"""What a `frames.Reconciler` holds between updates: a checkpoint, and the inputs since."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cohercast._checks import Floats, Integers
from cohercast.frames.layout import Layout
from cohercast.frames.steps import Stamps
from cohercast.frames.timeline import Numbering
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.online.reconciler import OnlineReconciler

BEFORE_ALL = -(2**63)
COMBINED = "combined"  # names the learner of all models together, and a column of their plain mean


def _no_stamps() -> Stamps:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Panel:
    """Arrays of (rows, names), with a row for each pair of a cutoff and a time, in that order. They never change."""

    names: list[str] = field(default_factory=list)
    cutoffs: Stamps = field(default_factory=_no_stamps)
    times: Stamps = field(default_factory=_no_stamps)
    columns: Mapping[str, Floats] = field(default_factory=dict)

    def __getitem__(self, rows: Any) -> Panel:
        return Panel(self.names, self.cutoffs[rows], self.times[rows], {k: v[rows] for k, v in self.columns.items()})

    def with_names(self, names: list[str]) -> Panel:
        """NaN under the names that are new."""
        if names == self.names:
            return self
        position = {name: i for i, name in enumerate(self.names)}
        taken = [position.get(name, -1) for name in names]
        padded = {k: np.pad(v, ((0, 0), (0, 1)), constant_values=np.nan) for k, v in self.columns.items()}
        return Panel(names, self.cutoffs, self.times, {k: v.take(taken, axis=1) for k, v in padded.items()})

    def overlaid(self, other: Panel, given: Any = None) -> tuple[Panel, Integers, Any]:
        """The rows of both, with the values of `other` wherever `given`; by default wherever it has any.

        Returns that panel, where each row of `other` went, and which of its cells changed anything.
        """
        if not len(self.times):
            return other, np.arange(len(other.times)), np.broadcast_to(True, (len(other.times), len(other.names)))
        if not len(other.times):
            return self, np.zeros(0, np.intp), np.zeros((0, len(self.names)), bool)
        cutoffs, times = np.concatenate([self.cutoffs, other.cutoffs]), np.concatenate([self.times, other.times])
        order = np.lexsort((times, cutoffs))
        first = np.concatenate([[True], (np.diff(cutoffs[order]) != 0) | (np.diff(times[order]) != 0)])
        mine, theirs = np.split((np.cumsum(first) - 1)[np.argsort(order)], [len(self.times)])
        columns, changed = {}, np.zeros((len(theirs), len(other.names)), bool)
        for name in {**self.columns, **other.columns}:
            columns[name] = values = np.full((np.count_nonzero(first), len(other.names)), np.nan)
            if name in self.columns:
                values[mine] = self.columns[name]
            if name in other.columns:
                old, new = values[theirs], other.columns[name]
                values[theirs] = new = np.where(~np.isnan(new) if given is None else given, new, old)
                changed |= ~(np.abs(new - old) <= 1e-9 * np.abs(old)) & ~(np.isnan(new) & np.isnan(old))
        return Panel(other.names, cutoffs[order[first]], times[order[first]], columns), theirs, changed


class LearnerKey(NamedTuple):
    """What one `OnlineReconciler` serves. Only temporal hierarchies have a `lead`, and only pure ones a `series`."""

    model: str
    series: str | None = None
    lead: int | None = None


class Learner(NamedTuple):
    reconciler: OnlineReconciler
    ticks: int  # that it had at the checkpoint

    @classmethod
    def of(cls, reconciler: OnlineReconciler) -> Learner:
        return cls(reconciler, reconciler.ticks)

    def whole(self) -> OnlineReconciler:
        if self.reconciler.ticks != self.ticks:
            raise RuntimeError(
                "with a reach of 0, updates work in place, and one failed or was made on a copy; load the saved state"
            )
        return self.reconciler


class HierarchyChange(NamedTuple):
    cutoff: int | None  # the first that the hierarchy is for; None until its forecasts come
    hierarchy: Hierarchy


@dataclass(frozen=True)
class Memory:
    """Times are stamps, so that the calendar can be fitted afresh. Without cutoffs, a time is its own cutoff here.

    The `learners` have observed the values up to `checkpoint`, and have issued the forecasts from before it.
    """

    hierarchy: Hierarchy  # the learners'
    changes: tuple[HierarchyChange, ...] = ()
    checkpoint: int = BEFORE_ALL
    learners: Mapping[LearnerKey, Learner] = field(default_factory=dict)
    forecasts: Panel = Panel()  # from the checkpoint on
    actuals: Panel = Panel()  # with some from before the checkpoint, to tell when those are revised
    sums: Panel = Panel()  # of each model's forecasts at the cutoffs before the checkpoint, likewise
    residuals: Mapping[LearnerKey, Panel] = field(default_factory=dict)  # for learners that start after the checkpoint
    roles: Mapping[str, tuple[str, float | None]] = field(default_factory=dict)  # a column's model and quantile
    series: tuple[str, ...] = ()  # under a purely temporal hierarchy
    retired: tuple[str, ...] = ()  # ids that only earlier hierarchies had
    kind: str | None = None  # of the times
    offset: int = 0  # ticks from issuing a forecast to its cutoff here: 0 if frames have cutoffs
    calendar: Numbering = field(default_factory=Numbering)  # of the latest times
    unpaired: tuple[int, int] | None = None  # so many ticks after this time are hidden, since the calendar changed
    first: int = BEFORE_ALL  # cutoff of all
    batch: int = BEFORE_ALL  # the first cutoff that the latest update with new ones added
    reach: int | None = None  # in the latest update

    @property
    def newest_hierarchy(self) -> Hierarchy:
        return self.changes[-1].hierarchy if self.changes else self.hierarchy

    @cached_property
    def layouts(self) -> list[Layout]:
        """Of every hierarchy, oldest first."""
        return [Layout(self.hierarchy), *(Layout(change.hierarchy) for change in self.changes)]

    @property
    def groups(self) -> Sequence[str | None]:
        """The `series` of each `LearnerKey`."""
        return self.series or [None]

    @property
    def last_cutoff(self) -> int:
        return int(self.forecasts.cutoffs.max(initial=self.checkpoint))

    @property
    def models(self) -> list[str]:
        return [model for model, quantile in self.roles.values() if quantile is None]

    def is_open(self, cutoffs: Stamps) -> Any:
        """Whether forecasts with these cutoffs can still be added or corrected."""
        return (cutoffs >= self.checkpoint) & (cutoffs > self.sums.cutoffs.max(initial=BEFORE_ALL))
