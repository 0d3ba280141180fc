"""The frame that an update returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cohercast._checks import Floats, Integers
from cohercast.frames.columns import CUTOFF, ID, TIME, Frame, shorten
from cohercast.frames.intake import Intake
from cohercast.frames.layout import NODE
from cohercast.frames.memory import COMBINED, Memory


def empty(frame: Frame, models: Sequence[Any], suffixes: Mapping[str, float]) -> Any:
    return frame.with_columns(dict.fromkeys(added(models, suffixes), np.zeros(0)), np.zeros(len(frame.table), bool))


def added(models: Sequence[Any], suffixes: Mapping[str, float]) -> list[str]:
    return [f"{model}/online{suffix}" for model in models for suffix in ("", *suffixes)]


def filled(
    intake: Intake, memory: Memory, results: Mapping[str, Mapping[str, Floats]], losses: list[str], remarks: list[str]
) -> tuple[Any, int]:
    """The wanted rows with their results, and their number. A cutoff that came in parts is returned whole."""
    frame, wanted = intake.frame, memory.forecasts[intake.first_wanted :]
    cells = intake.cells - intake.first_wanted * len(wanted.names) if intake.first_wanted else intake.cells
    if intake.first_wanted and cells.min() < 0:
        frame, cells = frame.subset(cells >= 0), cells[cells >= 0]
    given, columns = len(cells), {}
    if intake.merged:
        own = np.isin(wanted.cutoffs, intake.cutoffs)[:, None]
        known = {model: own & ~np.isnan(each[""] + wanted.columns[model]) for model, each in results.items()}
        results = {
            model: each for model, each in results.items() if model in (*intake.models, COMBINED) or known[model].any()
        }
        earlier = np.logical_or.reduce(list(known.values())).reshape(-1)
        earlier[cells] = False
        if len(others := np.flatnonzero(earlier)):
            frame, cells = (
                _with_rows(frame, intake, intake.first_wanted * len(wanted.names) + others),
                np.r_[cells, others],
            )
        for name, (model, _) in memory.roles.items():
            is_used = model in results or COMBINED in results
            if is_used and name in wanted.columns and (len(others) or name not in map(str, frame.names)):
                values = wanted.columns[name].take(cells)
                if not np.isnan(values).all():
                    columns[name] = values
    for model, each in results.items():
        columns |= {f"{model}/online{suffix}": values.take(cells) for suffix, values in each.items()}
        mean, last = (columns[f"{model}/online{suffix}"] for suffix in ("", list(each)[-1]))
        if (lacking := np.isnan(mean)).all():
            remarks.append(f"{model}/online is empty, as {model!r} has no forecasts")
        elif lacking.any():
            losses.append(
                f"{model}/online is empty {_where(intake, cells[lacking])}, as forecasts of leaves are missing"
            )
        if (lacking := np.isnan(last) & ~lacking).any():
            remarks.append(
                f"{model}/online has no intervals {_where(intake, cells[lacking])}, as no errors are known yet"
            )
    return frame.with_columns(columns), given


def _where(intake: Intake, cells: Integers) -> str:
    forecasts = intake.memory.forecasts
    rows, names = np.divmod(cells, len(forecasts.names))
    who = shorten([forecasts.names[i] for i in np.unique(names)])
    first = intake.timeline.as_given(forecasts.times[intake.first_wanted + rows].min(keepdims=True))[0]
    return f"in {len(cells):,} rows of {who}, from {first} on"


def _with_rows(frame: Frame, intake: Intake, cells: Integers) -> Frame:
    """The frame, and then rows that hold only the keys of these cells."""
    forecasts, timeline, layout = intake.memory.forecasts, intake.timeline, intake.layout
    rows, places = np.divmod(cells, len(forecasts.names))
    names, due = [forecasts.names[i] for i in places], timeline.ticks_of(forecasts.times[rows])
    keys: dict[str, Any] = {ID: names}
    if layout.temporal:
        keys[ID], _, keys[NODE] = zip(*(name.rpartition("@") for name in names), strict=True)
        due += [layout.blocks[block][1] for block in keys[NODE]]
    keys |= {TIME: timeline.labels(due), CUTOFF: timeline.as_given(forecasts.cutoffs[rows])}
    table = frame.table.to_arrow().select(list(map(str, frame.names))).replace_schema_metadata()
    extra = {name: pa.array(values).cast(table[name].type) for name, values in keys.items() if name in frame.names}
    return Frame(frame.alike(pa.concat_tables([table, pa.table(extra)], promote_options="default")), frame.source)
