"""Checks a frame of forecasts and adds it to the memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cohercast._checks import Floats, Integers, refuse_dense
from cohercast.frames.columns import CUTOFF, ID, PANEL_LIMIT, TIME, Frame, Times, shorten
from cohercast.frames.layout import NODE, RowNames, ids_of
from cohercast.frames.memory import BEFORE_ALL, COMBINED, HierarchyChange, Memory, Panel
from cohercast.frames.steps import Stamps, distinct
from cohercast.frames.timeline import EarlierTimes, Timeline

_SHARED_HORIZONS = 12  # times one cutoff's; with more, the cutoffs have no horizons in common to learn


class Timing(NamedTuple):
    """What a frame may leave unsaid about its times."""

    horizon: int | None
    lead: int | None
    freq: str | int | None


class Intake:
    """Aligns the rows of `frame` whose cutoffs are open.

    Attributes
    ----------
    memory : Memory
        With the frame's forecasts.
    cells : array of int
        Each row's place in the flattened arrays of ``memory.forecasts``.
    first_wanted : int
        The first row of those arrays to reconcile: from the first cutoff that is new or changed, or of the latest
        batch if it only comes again.
    """

    def __init__(
        self, memory: Memory, frame: Frame, models: Sequence[Any], timing: Timing, regressors: Sequence[str] = ()
    ) -> None:
        self.frame, self.layout, self._before = frame, memory.layouts[-1], memory
        self.models = [str(model) for model in models]
        self.times, with_cutoffs = frame.times(TIME), CUTOFF in frame.names
        cutoffs = frame.times(CUTOFF) if with_cutoffs else None
        self._offset = 0 if with_cutoffs else timing.horizon or 1 + (timing.lead or 0)
        self.timeline = self._timeline(cutoffs, timing.freq)
        named = self.layout.named(frame)
        if self.layout.by_series:
            memory = replace(memory, series=tuple(dict.fromkeys([*memory.series, *ids_of(frame).names])))
        layouts = self._before.layouts
        names = [name for layout in layouts for series in memory.groups for name in layout.names(series)]
        names = list(dict.fromkeys(names))

        places = named.among(names)
        rows, pairs = self._pairs(cutoffs, timing.lead)
        self.cells = rows * len(names) + places
        size = len(pairs[0]) * len(names)
        refuse_dense(f"{frame.source}, aligned,", size * len(models), "split it by cutoff", PANEL_LIMIT)
        frame.refuse_repeats(self.cells, size, [ID, *[NODE] * self.layout.temporal, CUTOFF, TIME])
        roles: dict[Any, tuple[str, float | None]] = {}
        for model in models:
            roles[model] = (str(model), None)
            roles |= {name: (str(model), quantile) for name, quantile in frame.quantile_columns(model).items()}
        given = np.zeros((len(pairs[0]), len(names)), bool)
        given.reshape(-1)[self.cells] = True
        new = Panel(names, *pairs, {str(name): self._spread(name, given) for name in (*roles, *regressors)})
        for name in regressors:
            self._require_shared(name, new.columns[str(name)])
        if memory.last_cutoff == BEFORE_ALL and not self.layout.by_series:
            self._require_every_node(named, new, models)

        merged, rows_of_new, changed = memory.forecasts.with_names(names).overlaid(new, given)
        self.merged = merged is not new
        if self.merged:
            self.cells = rows_of_new[rows] * len(names) + places
        self.cutoffs = distinct(new.cutoffs)
        is_fresh = self.cutoffs > memory.last_cutoff
        batch = int(self.cutoffs[is_fresh][0]) if is_fresh.any() else memory.batch
        self.repeated = not is_fresh.any() and not changed.any()
        wanted = min(batch, int(new.cutoffs[changed.any(axis=1)].min(initial=batch)))
        self.first_wanted = int(np.searchsorted(merged.cutoffs, wanted))
        changes = self._changes(new, merged, given, wanted)
        if len(layouts) > 1 and is_fresh.any():
            outside = ~np.isin(named.names, [n for s in memory.groups for n in self.layout.names(s)])
            if (unknown := outside[named.codes] & (new.cutoffs >= batch)[rows]).any():
                raise named.unknown_name(int(named.codes[unknown.argmax()]), unknown)
        self.memory = replace(
            memory,
            forecasts=merged,
            changes=changes,
            roles={**memory.roles, **{str(name): role for name, role in roles.items()}},
            kind=self.times.kind,
            offset=self._offset,
            calendar=self.timeline.numbering,
            unpaired=self._unpaired(),
            batch=batch,
        )

    def add_plain_mean(self) -> None:
        """It shows where any model has a forecast, and is what a report compares with."""
        forecasts = self.memory.forecasts
        models = [forecasts.columns[model] for model in self.memory.models if model in forecasts.columns]
        with np.errstate(invalid="ignore"):
            mean = np.nansum(models, axis=0) / (~np.isnan(models)).sum(axis=0)
        self.memory = replace(self.memory, forecasts=replace(forecasts, columns={**forecasts.columns, COMBINED: mean}))

    def _require_shared(self, name: str, values: Floats) -> None:
        if (differs := (values < np.fmax.reduce(values, axis=1, keepdims=True)).take(self.cells)).any():
            raise ValueError(
                f"{self.frame.place(name, differs.argmax())}: a regressor must be the same for all series at one "
                "cutoff and time; give each series' own in a column of its own"
            )

    def _timeline(self, cutoffs: Times | None, freq: str | int | None) -> Timeline:
        memory, temporal = self._before, self.layout.temporal
        adjacent = np.flatnonzero(np.diff(memory.calendar.ticks) == 1)
        starts = np.concatenate([memory.calendar.stamps[adjacent], memory.forecasts.cutoffs])
        earlier = EarlierTimes(
            memory.calendar.stamps,
            starts,
            np.concatenate([memory.calendar.stamps[adjacent + 1], memory.forecasts.times]),
        )
        if cutoffs is None:
            # So a weekend or a gap can only make a forecast older than `horizon` says, never newer.
            return Timeline(self.times, freq=freq, holidays=not temporal, listed=not temporal, earlier=earlier)
        return Timeline(self.times, cutoffs, freq=freq, forecasts=True, holidays=not temporal, earlier=earlier)

    def _pairs(self, cutoffs: Times | None, lead: int | None) -> tuple[Integers, tuple[Stamps, Stamps]]:
        """Each row's number among the distinct pairs of a cutoff and a time or period, and those pairs."""
        frame, timeline = self.frame, self.timeline
        due = self.layout.period_starts(frame, self.times, timeline)
        if self.layout.temporal and (unknown := ~np.isin(due, timeline.ticks)).any():
            raise self._fault(unknown, "is in a period that has no row for its first tick")
        if cutoffs is None:
            rows, ticks = _ranks(due)
            stamps = timeline.stamps[np.searchsorted(timeline.ticks, ticks)]
            return rows, (stamps, stamps)
        order = np.argsort(cutoffs.stamps)
        issues, rank = timeline.ticks_of(cutoffs.stamps[order]), np.argsort(order).take(cutoffs.coded.codes)
        ahead = due - issues.take(rank)
        if ahead.min() <= 0:
            raise self._fault(
                ahead <= 0,
                "is in a period that starts by its cutoff" if self.layout.temporal else "is not after its cutoff",
            )
        if lead is not None and (ahead != lead + 1).any():
            raise self._fault(
                ahead != lead + 1, f"is in a period whose cutoff does not give lead={lead}; leave lead out"
            )
        place, horizons = _ranks(ahead)
        refuse_dense(f"{frame.source}, aligned,", len(issues) * len(horizons), "split it by cutoff", PANEL_LIMIT)
        rows, pairs = _ranks(rank * len(horizons) + place)
        if timeline.is_sparse and len(horizons) > _SHARED_HORIZONS * len(pairs) / len(issues):
            raise timeline.uneven()
        rank, place = np.divmod(pairs, len(horizons))
        times = timeline.stamps[np.searchsorted(timeline.ticks, issues[rank] + horizons[place])]
        return rows, (cutoffs.stamps[order][rank], times)

    def _fault(self, rows: Any, problem: str) -> ValueError:
        row = rows.argmax()
        return ValueError(f"{self.times.place(row)}: {self.times.coded.label(row)} {problem}")

    def _spread(self, column: Any, given: Any) -> Floats:
        values = np.empty(given.shape) if given.size == len(self.cells) else np.full(given.shape, np.nan)
        values.reshape(-1)[self.cells] = self.frame.numbers(column)
        return values

    def _require_every_node(self, named: RowNames, new: Panel, models: Sequence[Any]) -> None:
        """In the first frame a lack is taken for a mistake; later it only leaves some output empty."""
        if absent := sorted(set(self.layout.nodes) - set(named.names)):
            raise ValueError(f"{self.frame.source} has no rows for {shorten(absent)}, which the hierarchy has")
        leaves = self.layout.hierarchy.leaf_positions
        if all(np.isnan(new.columns[str(model)])[:, leaves].any(axis=1).all() for model in models):
            raise ValueError(
                f"{self.frame.source} has no cutoff and time with a forecast for every leaf; give all series the "
                "same cutoffs"
            )

    def _changes(self, new: Panel, merged: Panel, given: Any, wanted: int) -> tuple[HierarchyChange, ...]:
        """A new hierarchy holds from the first new cutoff, or from an earlier one that comes again with its nodes."""
        changes = self._before.changes
        if not changes or changes[-1].cutoff is not None:
            return changes
        was, becomes = (np.isin(new.names, layout.nodes) for layout in self._before.layouts[-2:])
        suits = given[:, becomes & ~was].all(axis=1) & ~given[:, was & ~becomes].any(axis=1)
        starts = new.cutoffs[(suits & (new.cutoffs >= wanted)) | (new.cutoffs > self._before.last_cutoff)]
        if not len(starts):
            return changes
        for values in merged.columns.values():  # what came for the old nodes at those cutoffs is void
            values[np.ix_(merged.cutoffs >= starts[0], was & ~becomes)] = np.nan
        earlier = (change for change in changes if change.cutoff is not None and change.cutoff < starts[0])
        return (*earlier, HierarchyChange(int(starts[0]), changes[-1].hierarchy))

    def _unpaired(self) -> tuple[int, int] | None:
        """What the checkpoint has issued waits for a number of ticks, which must mean what they meant then."""
        memory, timeline = self._before, self.timeline
        if not memory.learners:
            return None
        ticks = timeline.ticks_of(memory.calendar.stamps)
        if len(ticks) > 1 and np.diff(ticks).min() != np.diff(memory.calendar.ticks).min():
            nearest = int(np.diff(timeline.stamps).argmin()) + 1
            raise timeline.refusal(nearest, "does not keep to the step of the earlier forecasts")
        at = int(np.searchsorted(memory.calendar.stamps, memory.checkpoint))
        longest = max(
            max(r.settings.horizons) + r.hierarchy.period - 1 + (key.lead or 0)
            for key, (r, _) in memory.learners.items()
        )
        old, new = memory.calendar.ticks[at:] - memory.calendar.ticks[at], ticks[at:] - ticks[at]
        moved = np.flatnonzero((old != new) & (np.minimum(old, new) <= longest - self._offset))
        if not len(moved):
            return memory.unpaired
        return int(memory.calendar.stamps[at + moved[0] - 1]), int(longest - self._offset - old[moved[0] - 1])


def _ranks(values: Integers) -> tuple[Integers, Integers]:
    """Like `np.unique` with its inverse, for small whole numbers, in linear time."""
    occurs = np.zeros(values.max() + 1, bool)
    occurs[values] = True
    found = np.flatnonzero(occurs)
    if found[-1] - found[0] + 1 == len(found):
        return (values - found[0] if found[0] else values), found
    return (np.cumsum(occurs) - 1).take(values), found
