"""A planner's overrides, from node names or a table, aligned with the forecasts."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from cohercast._checks import Floats
from cohercast.frames.columns import CUTOFF, ID, TARGET, TIME, Frame, require_one_kind, shorten
from cohercast.frames.intake import Intake
from cohercast.frames.layout import NODE


def is_table(fixed: Any) -> bool:
    return isinstance(fixed, Frame) or hasattr(fixed, "columns")


def node_names(fixed: Any) -> list[Any]:
    return list(fixed) if isinstance(fixed, Iterable) and not isinstance(fixed, str) else [fixed]


def held_values(fixed: Any, intake: Intake, model: str) -> Floats:
    """For the rows from `intake.first_wanted` on: the values to hold, with NaN elsewhere."""
    memory, layout, timeline = intake.memory, intake.layout, intake.timeline
    wanted = memory.forecasts[intake.first_wanted :]
    if not is_table(fixed):
        nodes = [str(node) for node in node_names(fixed)]
        if unknown := sorted(set(nodes) - set(layout.nodes)):
            raise ValueError(f"fixed names {shorten(unknown)}, which the hierarchy lacks")
        names = [f"{series}@{node}" for series in memory.series for node in nodes] or nodes
        return np.where(np.isin(wanted.names, names), wanted.columns[model], np.nan)

    frame = Frame.of(fixed, "fixed")
    times, places = frame.times(TIME), layout.named(frame).among(wanted.names, memory.retired)
    require_one_kind(times, intake.times)
    due = memory.calendar.ticks_of(times.stamps)[times.coded.codes]
    between = (due < 0) & ((times.stamps > wanted.times.min()) & (times.stamps < wanted.times.max()))[times.coded.codes]
    if between.any():
        raise ValueError(
            f"{times.where(times.stamps[times.coded.codes[between.argmax()]])} is not a time that is forecast"
        )
    keys = np.where(due < 0, -1, due - layout.spans(frame)[:, 1] if layout.temporal else due)
    pairs = memory.calendar.ticks_of(wanted.times)
    if CUTOFF in frame.names:
        cutoffs = frame.times(CUTOFF)
        issues = memory.calendar.ticks_of(cutoffs.stamps)[cutoffs.coded.codes]
        keys = np.where((keys < 0) | (issues < 0), -1, issues * timeline.length + keys)
        pairs = memory.calendar.ticks_of(wanted.cutoffs) * timeline.length + pairs
    distinct, pair = np.unique(pairs, return_inverse=True)
    cells = np.where(
        np.isin(keys, distinct) & (places >= 0), np.searchsorted(distinct, keys) * len(wanted.names) + places, -1
    )
    values = np.full((len(distinct), len(wanted.names)), np.nan)
    if (column := _value_column(frame, model, memory.models)) is not None:
        frame.scatter(column, values, cells)
        return np.asarray(values[pair])
    if not set(map(str, frame.names)) & set(memory.models):
        values.reshape(-1)[cells[cells >= 0]] = 0
    return np.asarray(values[pair] + wanted.columns[model])


def _value_column(frame: Frame, model: str, models: list[str]) -> Any:
    """The model's own; or, in a table that names no model, its one column of numbers, if it has any."""
    columns = {str(name): name for name in frame.names}
    if set(columns) & set(models):
        return columns.get(model)
    numbers = frame.models(None, required=False) or [TARGET] * (TARGET in columns)
    numbers = numbers or [
        name for name in frame.names if name not in (ID, TIME, CUTOFF, NODE, "level")
    ]  # to be refused
    if len(numbers) > 1:
        raise ValueError(
            f"{frame.source} has the columns {shorten(numbers)} beside {ID} and {TIME}; give one of values, or name "
            "each after its model"
        )
    return numbers[0] if numbers else None
