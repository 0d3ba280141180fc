"""What frames say about the past: actual values, fitted values, and forecasts that come again too late."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cohercast._checks import refuse_dense
from cohercast.frames.aligned import Aligned
from cohercast.frames.columns import PANEL_LIMIT, TARGET, TIME, Frame, Times, shorten
from cohercast.frames.intake import Intake
from cohercast.frames.layout import NODE, ids_of
from cohercast.frames.memory import BEFORE_ALL, LearnerKey, Memory, Panel
from cohercast.frames.steps import distinct
from cohercast.frames.timeline import Timeline

SUM = "sum"
BEYOND_REACH = "came too late to be learned; a greater reach allows more time"


def require_same_times(memory: Memory, frame: Frame, times: Times) -> None:
    if memory.kind not in (None, times.kind):
        raise ValueError(f"there are both {memory.kind} and, in {frame.source}, {times.kind}; give all times one way")


def with_actuals(memory: Memory, frame: Frame, times: Times, losses: list[str]) -> Memory:
    """Adds the frame's column of actual values. A value replaces an earlier one, and a gap does not."""
    require_same_times(memory, frame, times)
    layouts, names = memory.layouts, actual_names(memory)
    old, ids = memory.actuals, ids_of(frame)
    places = ids.among(names, ids.names if layouts[0].by_series else memory.retired)
    if layouts[0].temporal and NODE in frame.names:
        places[np.diff(layouts[-1].spans(frame))[:, 0] > 0] = -1
    earliest = min(old.times[:1].tolist() + memory.forecasts.cutoffs[:1].tolist(), default=BEFORE_ALL)
    kept = np.where(times.stamps > memory.checkpoint, times.stamps >= earliest, np.isin(times.stamps, old.times))
    stamps = np.sort(times.stamps[kept])
    refuse_dense(f"{frame.source}, aligned,", len(stamps) * len(names), "split it by time", PANEL_LIMIT)
    values = np.full((len(stamps), len(names)), np.nan)
    cells = (
        np.where(kept, np.searchsorted(stamps, times.stamps) * len(names), -len(names)).take(times.coded.codes) + places
    )
    frame.scatter(TARGET, values, cells if places.min() >= 0 else np.where(places < 0, -1, cells))
    if not len(stamps):
        return memory
    merged, _, changed = old.with_names(names).overlaid(Panel(names, stamps, stamps, {TARGET: values}))
    if (past := stamps <= memory.checkpoint).any():
        leaves = {name for series in memory.groups for name in layouts[0].observed(series)}
        late = changed[past] & np.isin(names, list(leaves.intersection(old.names)))
        if late.any():
            first, who = stamps[late.any(axis=1).argmax()], [names[i] for i in np.flatnonzero(late.any(axis=0))]
            when = times.coded.distinct[int((times.stamps == first).argmax())]
            what = f"{late.sum():,} new or revised values of {shorten(who)} in {frame.source}"
            losses.append(f"{what}, from {when} on, {BEYOND_REACH}")
    return replace(memory, actuals=merged, kind=times.kind)


def with_room_for_actuals(memory: Memory) -> Memory:
    """A row for each time that is forecast, so that a value that never comes is noticed."""
    names, due = actual_names(memory), distinct(memory.forecasts.times)
    due = due[~np.isin(due, memory.actuals.times, assume_unique=True)]
    empty = Panel(names, due, due, {TARGET: np.full((len(due), len(names)), np.nan)})
    return replace(memory, actuals=memory.actuals.with_names(names).overlaid(empty)[0])


def actual_names(memory: Memory) -> list[str]:
    return list(dict.fromkeys(name for each in memory.layouts for series in memory.groups for name in each.ids(series)))


def with_closed_cutoffs(
    memory: Memory, frame: Frame, cutoffs: Times, models: Sequence[Any], losses: list[str]
) -> Memory:
    """Names the forecasts from before the checkpoint that are not those that were learned then."""
    sums, closed = memory.sums, ~memory.is_open(cutoffs.stamps)
    known = np.isin(cutoffs.stamps, sums.cutoffs)
    forgotten = (cutoffs.stamps >= memory.first) & (cutoffs.stamps < sums.cutoffs.min(initial=memory.checkpoint))
    if (unseen := closed & ~known & ~forgotten).any():
        where = cutoffs.where(cutoffs.stamps[unseen].min())
        if not (cutoffs.stamps > memory.last_cutoff).any():
            raise ValueError(f"{where} is of a batch that {BEYOND_REACH}, but batches should arrive in order of time")
        losses.append(f"{where} is of a batch that {BEYOND_REACH}")
    if not known.any():
        return memory
    order = np.flatnonzero(known)[np.argsort(cutoffs.stamps[known])]
    values = np.full((len(order), len(sums.names)), np.nan)
    for model in (model for model in models if str(model) in sums.names):
        each = np.bincount(cutoffs.coded.codes, np.nan_to_num(frame.numbers(model)))
        values[:, sums.names.index(str(model))] = each[order]
    stamps = cutoffs.stamps[order]
    merged, rows, changed = sums.overlaid(Panel(sums.names, stamps, stamps, {SUM: values}))
    if (changed := (changed & ~np.isnan(sums.columns[SUM][rows])).any(axis=1)).any():
        losses.append(f"{cutoffs.where(stamps[changed][0])} is of a batch whose correction {BEYOND_REACH}")
    return replace(memory, sums=merged)


def residuals(
    fitted: Frame, intake: Intake, starts: dict[LearnerKey, int], freq: Any
) -> Iterator[tuple[LearnerKey, Panel]]:
    """For learners that start at these cutoffs, the errors of the fitted values that were known by then."""
    layout, times, offset = intake.layout, fitted.times(TIME), intake.memory.offset
    require_same_times(intake.memory, fitted, times)
    fitted.column(TARGET)
    parts: Any = [(None, fitted, None)]
    if layout.temporal:
        parts = layout.by_period(fitted, Timeline(times, freq=freq, holidays=False))
    for series, part, _ in parts:
        past = Aligned(part, layout.hierarchy, ())
        for key, start in starts.items():
            if key.series != series or key.model not in map(str, part.names):
                continue
            known = past.time <= start if not offset else past.time < start
            if past.cutoff is not None:  # each cutoff has fitted values of its own
                known &= past.cutoff == past.cutoff[past.cutoff <= start].max(initial=BEFORE_ALL)
            rows = np.flatnonzero(known)[: max(0, known.sum() - max(0, offset - 1) // layout.hierarchy.period)]
            if not len(rows):
                when = intake.timeline.as_given(np.array([start]))[0]
                raise ValueError(f"{part.source} has 0 rows that were known at the first forecasts, of {when}")
            column = next(name for name in part.names if str(name) == key.model)
            errors = (past.values(TARGET) - past.values(column))[rows]
            yield key, Panel(layout.nodes, past.time[rows], past.time[rows], {key.model: errors})
