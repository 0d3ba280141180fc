"""Which series, models and quantiles of a frame are scored."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cohercast._checks import Floats, Integers, refuse_dense
from cohercast.evaluation.metrics import shared_levels
from cohercast.evaluation.tally import numbered
from cohercast.frames.columns import CUTOFF, ID, PANEL_LIMIT, TARGET, TIME, Frame, quantile_suffixes
from cohercast.frames.panel import Cut

MODEL_COLUMNS = ("model", "model_id", ".model")  # of a frame that has rows for each model, in place of columns


def sorted_series(frame: Frame) -> tuple[Any, Integers]:
    """The series' names as an Arrow array, and each row's place among them."""
    ids = frame.coded(ID)
    order = np.argsort([str(name) for name in ids.distinct.to_pylist()])
    return ids.distinct.take(order), np.argsort(order)[ids.codes]


def cuts(
    frame: Frame, chosen: Sequence[str] | None, cut: Callable[[str], Cut]
) -> tuple[dict[str, Cut], dict[str, dict[float, Cut]]]:
    """Each model's point forecasts, and its quantiles at the levels that the models share."""
    columns = _columns(frame, chosen)
    given = {model: {q: name for q, name in own.items() if q is not None} for model, own in columns.items()}
    levels = shared_levels(given)
    forecasts = {model: cut(own[None]) for model, own in columns.items()}
    return forecasts, {model: {q: cut(own[q]) for q in levels} for model, own in given.items() if own}


def _columns(frame: Frame, chosen: Sequence[str] | None) -> dict[str, dict[float | None, str]]:
    """Each model's columns by their quantile, which is None for the point forecast."""
    models = map(frame.roles.model, frame.models(chosen, required=False))
    return {name: dict([(None, point), *quantiles.items()]) for name, point, quantiles in models}


def column_name(model: str, quantile: float | None) -> str:
    return model if quantile is None else model + next(iter(quantile_suffixes(None, quantile)))


def unstacked(frame: Frame, kinds: Integers, columns: Sequence[Mapping[str, Floats]]) -> Frame:
    """One row for each series, cutoff and time. Rows of kind k fill the columns that `columns[k]` names."""
    keys = {name: frame.coded(name) for name in (ID, CUTOFF, TIME) if name in frame.names}
    row, count = numbered(*(coded.codes.astype(np.intp) for coded in keys.values()))
    refuse_dense(f"{frame.source}, by model,", count * sum(map(len, columns)), "split the frame", PANEL_LIMIT)
    frame.refuse_repeats(row * len(columns) + kinds, count * len(columns), [*MODEL_COLUMNS, *keys])
    first = np.empty(count, np.intp)
    first[row[::-1]] = np.arange(len(row))[::-1]
    table = {name: coded.distinct.take(coded.codes[first]) for name, coded in keys.items()}
    if TARGET in frame.names:
        table[TARGET] = np.full(count, np.nan)
        frame.scatter(TARGET, table[TARGET], row)
    for own, rows in zip(columns, np.split(np.argsort(kinds), np.cumsum(np.bincount(kinds))[:-1]), strict=True):
        for name, values in own.items():
            table[name] = np.full(count, np.nan)
            table[name][row[rows]] = values[rows]
    return Frame(pa.table(table), frame.source, first if frame.lines is None else np.asarray(frame.lines)[first])


def by_column(frame: Frame) -> Frame:
    """The frame itself, unless a column of text names each row's model."""
    column = next((n for n in MODEL_COLUMNS if n in frame.names and not frame.column(n).dtype.is_numeric()), None)
    if column is None:
        return frame
    models, held = frame.coded(column), _columns(frame, None)
    columns = []
    for model in map(str, models.distinct.to_pylist()):
        names = {kind: model if len(held) == 1 else f"{model}/{kind}" for kind in held}
        columns.append({column_name(names[kind], q): name for kind, own in held.items() for q, name in own.items()})
    values = {name: frame.numbers(name) for own in held.values() for name in own.values()}
    return unstacked(
        frame, models.codes.astype(np.intp), [{new: values[old] for new, old in own.items()} for own in columns]
    )
