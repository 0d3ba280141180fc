"""Forecast hubs' model output: one row for each round, location, target date and quantile."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cohercast.evaluation.tally import numbered
from cohercast.frames import scored
from cohercast.frames.columns import CUTOFF, ID, TARGET, TIME, Frame, require_one_kind

# The hubs' names for the columns, the likeliest first. A round's date is read as the cutoff, and then corrected.
_FORECAST_NAMES = {
    ID: ("location",),
    TIME: ("target_end_date", "target_date"),
    CUTOFF: ("reference_date", "origin_date", "forecast_date"),
}
_TRUTH_NAMES = {ID: ("location",), TIME: ("target_end_date", "date"), TARGET: ("observation", "oracle_value", "value")}
MARK, _LEVEL, _VALUE, _TASK = "output_type", "output_type_id", "value", "target"
TEXTS = (_LEVEL, "model_id")


def aliases(header: list[str]) -> dict[str, str]:
    """From the columns of a hub's forecasts or target data to those of a long frame."""
    if "location" not in header or ID in header:
        return {}
    known = _FORECAST_NAMES if MARK in header and _VALUE in header else _TRUTH_NAMES
    found = {name: next((c for c in choices if c in header), None) for name, choices in known.items()}
    return {column: name for name, column in found.items() if column and name not in header}


def files_in(path: Path) -> list[Path]:
    """The rounds' files under a hub's folder; for anything else, the path itself."""
    rounds = path.rglob("????-??-??-*") if path.is_dir() else ()
    return sorted(file for file in rounds if file.suffix in (".csv", ".gz", ".parquet")) or [path]


def tasks(files: Mapping[Path, Frame], truth: Frame) -> Iterator[tuple[str, Frame, Frame, list[str]]]:
    """For each target: its name, a long frame of every model's quantiles, its truth, and what was left out."""
    parts = [_quantile_rows(path, frame) for path, frame in files.items()]
    rows = pa.concat_tables(parts, promote_options="permissive")
    source = str(next(iter(files))) + f" and {len(files) - 1:,} more" * (len(files) > 1)
    if not len(rows):
        raise ValueError(f"{source} has no row whose {MARK} is 'quantile'")
    others = sum(len(frame.table) for frame in files.values()) - len(rows)
    for target in rows[_TASK].unique().to_pylist():
        own = Frame(rows.filter(pc.equal(rows[_TASK], target)), source)
        frame, notes = _by_model(own, known := _truth_of(truth, target))
        yield target, frame, known, [f"{others:,} rows that are not quantiles are left out."] * (others > 0) + notes


def _quantile_rows(path: Path, frame: Frame) -> pa.Table:
    def text(name: str, default: str) -> Any:
        return (
            frame.column(name).to_arrow().cast(pa.string())
            if name in frame.names
            else pa.repeat(default, len(frame.table))
        )

    table = {name: frame.column(name).to_arrow() for name in (TIME, CUTOFF)}
    table |= {
        ID: frame.column(ID).to_arrow().cast(pa.string()),
        _VALUE: frame.numbers(_VALUE),
        _TASK: text(_TASK, _TASK),
    }
    # A hub names each file after its round and its model.
    table["model"] = text(
        "model_id", re.sub(r"^\d{4}-\d\d-\d\d-", "", path.name.removesuffix(".gz").rpartition(".")[0])
    )
    table[_LEVEL] = frame.column(_LEVEL).to_arrow().cast(pa.string())
    rows = pa.table(table).filter(pc.equal(text(MARK, ""), "quantile"))
    try:
        return rows.set_column(len(table) - 1, _LEVEL, rows[_LEVEL].cast(pa.float64()))
    except pa.ArrowInvalid as error:
        raise ValueError(f"{path}, column {_LEVEL!r} must hold each quantile's level: {error}") from None


def _truth_of(truth: Frame, target: str) -> Frame:
    """The rows of this target, and of its quantiles where the file is a hub's oracle output."""
    for column, wanted in ((_TASK, target), (MARK, "quantile")):
        if column in truth.names and wanted in (names := (coded := truth.coded(column)).distinct.to_pylist()):
            truth = truth.subset(coded.codes == names.index(wanted))
    return truth


def _by_model(rows: Frame, truth: Frame) -> tuple[Frame, list[str]]:
    """With the steps that all models forecast, and as each round's cutoff the last date observed before the first."""
    rounds, times, observed = rows.times(CUTOFF), rows.times(TIME), truth.times(TIME)
    require_one_kind(rounds, times, observed)
    due, models = times.stamps[times.coded.codes], rows.coded("model")
    step, steps = numbered(due - rounds.stamps[rounds.coded.codes])
    forecast = np.zeros((steps, len(models.distinct)), bool)
    forecast[step, models.codes] = True
    kept = np.asarray(forecast.all(axis=1))[step]
    if not kept.any():
        raise ValueError(f"the models of {rows.source} have no horizon in common")
    first = np.full(len(rounds.stamps), due.max())
    np.minimum.at(first, rounds.coded.codes[kept], due[kept])
    order = np.argsort(observed.stamps)
    latest = np.searchsorted(observed.stamps[order], first) - 1
    if latest.min() < 0:
        raise ValueError(
            f"{truth.source} has no date before the first forecast of {rounds.coded.distinct[latest.argmin()]}"
        )
    # Rounds after the last observation would share a cutoff, and have nothing to be scored on.
    unknown = (first > observed.stamps.max())[rounds.coded.codes] & kept
    notes = [
        f"{n:,} rows {why} are left out."
        for why, n in (
            ("at horizons that some model lacks", (~kept).sum()),
            ("of rounds without outcomes", unknown.sum()),
        )
        if n
    ]
    if (kept == unknown).all():
        raise ValueError(f"{truth.source} ends before the first forecast, so nothing can be scored")
    table = rows.table.to_native()
    cutoffs = observed.coded.distinct.take(order[latest][rounds.coded.codes])
    rows = Frame(table.set_column(table.column_names.index(CUTOFF), CUTOFF, cutoffs), rows.source).subset(
        kept & ~unknown
    )
    models, levels, values = rows.coded("model"), rows.coded(_LEVEL), rows.numbers(_VALUE)
    kinds, count = numbered(models.codes.astype(np.intp), levels.codes.astype(np.intp))
    example = np.empty(count, np.intp)
    example[kinds] = np.arange(len(kinds))
    columns = [{scored.column_name(models.label(row), levels.label(row)): values} for row in example]
    return scored.unstacked(rows, kinds, columns), notes
