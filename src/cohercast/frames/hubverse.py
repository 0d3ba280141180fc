"""Forecast hubs' model output: one row for each round, location, target date and quantile."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cohercast.evaluation.tally import numbered
from cohercast.frames import dates, scored
from cohercast.frames.columns import CUTOFF, ID, TARGET, TIME, Frame, encode, loosely_spelled, require_one_kind, shorten

MARK, _LEVEL, _VALUE, _TASK, _DUE = "output_type", "output_type_id", "value", "target", "target_end_date"
TEXTS = (_LEVEL, "model_id")
# The hubs' names for the columns, the likeliest first. A round's date is read as the cutoff, and then corrected.
_FORECAST_NAMES = {
    ID: ("location",),
    _DUE: (_DUE, "target_date"),  # not read as times, since targets such as a season's peak leave it empty
    CUTOFF: ("reference_date", "origin_date", "forecast_date"),
}
_TRUTH_NAMES = {ID: ("location",), TIME: (_DUE, "date"), TARGET: ("observation", "oracle_value", "value")}


def aliases(header: list[str]) -> dict[str, str]:
    """From the columns of a hub's forecasts or target data, in any letter case, to those of a long frame."""
    spelled = {re.sub(r"\W+", "_", column.casefold()): column for column in header}
    if "location" not in spelled or ID in header:
        return {}
    own = {name: (name,) for name in (MARK, _VALUE, _TASK, *TEXTS)}
    known = own | (_FORECAST_NAMES if MARK in spelled and _VALUE in spelled else _TRUTH_NAMES)
    found = {name: next((c for c in choices if c in spelled), None) for name, choices in known.items()}
    return {spelled[column]: name for name, column in found.items() if column and name not in header}


def files_in(path: Path) -> list[Path]:
    """The rounds' files under a hub's folder; for anything else, the path itself."""
    rounds = path.rglob("????-??-??-*") if path.is_dir() else ()
    return sorted(file for file in rounds if file.suffix in (".csv", ".gz", ".parquet")) or [path]


def tasks(
    files: Mapping[Path, Frame], truth: Frame, date_format: str | None
) -> Iterator[tuple[str, Frame, Frame, list[str]]]:
    """For each target: its name, a long frame of every model's quantiles, its truth, and what was left out."""
    if ID not in truth.names:
        raise ValueError(f"{truth.source} has no column 'location', which a hub's target data needs")
    parts = [_quantile_rows(path, frame, date_format) for path, frame in files.items()]
    rows = pa.concat_tables(parts, promote_options="permissive")
    source = str(next(iter(files))) + f" and {len(files) - 1:,} more" * (len(files) > 1)
    if not len(rows):
        raise ValueError(f"{source} has no row with a date whose {MARK} is 'quantile'")
    targets, left_out = Frame(rows, source).coded(_TASK).distinct.to_pylist(), []
    if others := sum(len(frame.table) for frame in files.values()) - len(rows):
        left_out.append(f"Rows that are no quantiles for a date are left out: {others:,}.")
    if _TASK in truth.names:
        observed = _text(truth, _TASK).unique().to_pylist()
        if absent := [target for target in targets if target not in observed]:
            left_out.append(f"{truth.source} has no outcomes of {shorten(absent)}.")
        if not (targets := [target for target in targets if target in observed]):
            raise ValueError(left_out[-1])
    elif len(targets) > 1:
        raise ValueError(f"{truth.source} needs a column {_TASK!r}, as there are forecasts of {shorten(targets)}")
    for target in targets:
        own = Frame(rows.filter(pc.equal(rows[_TASK], target)), source)
        _refuse_misspelt(own)
        frame, notes = _by_model(own, known := _truth_of(truth, target))
        yield target, frame, known, left_out + notes


def _text(frame: Frame, name: str, default: str = "") -> Any:
    if name not in frame.names:
        return pa.repeat(default, len(frame.table))
    return pc.utf8_trim_whitespace(frame.column(name).to_arrow().cast(pa.string()))


def _quantile_rows(path: Path, frame: Frame, date_format: str | None) -> pa.Table:
    # A hub names each file after its round and its model.
    model = re.sub(r"^\d{4}-\d\d-\d\d-", "", path.name.removesuffix(".gz").rpartition(".")[0])
    frame.column(_DUE)  # refuses a file without it
    table = {CUTOFF: frame.column(CUTOFF).to_arrow()}
    table |= {ID: _text(frame, ID), _TASK: _text(frame, _TASK, _TASK), "model": _text(frame, "model_id", model)}
    due, levels = _text(frame, _DUE), pc.replace_substring(_text(frame, _LEVEL), ",", ".")
    kept = pc.and_(pc.equal(pc.utf8_lower(_text(frame, MARK)), "quantile"), pc.not_equal(due, "NA"))
    places = pc.indices_nonzero(kept).to_numpy()
    rows, due = pa.table(table | {_VALUE: frame.numbers(_VALUE)}).take(places), encode(due.take(places))
    for column, name in ((ID, ID), (_TASK, _TASK), ("model", "model_id")):
        if rows[column].null_count:
            raise ValueError(f"{frame.place(name, places[pc.index(rows[column].is_null(), True).as_py()])} is empty")

    def fault(code: int, problem: str) -> ValueError:
        return ValueError(
            f"{frame.place(_DUE, places[(due.codes == code).argmax()])}: '{due.distinct[code]}' {problem}"
        )

    spelled = date_format if frame.column(_DUE).dtype == nw.String else None
    times = dates.parse(due.distinct, spelled, fault) if len(places) else pa.nulls(0)
    try:
        rows = rows.append_column(_LEVEL, levels.take(places).cast(pa.float64()))
    except pa.ArrowInvalid as error:
        raise ValueError(f"{path}: a quantile needs its level in {_LEVEL!r}: {error}") from None
    return rows.append_column(TIME, times.take(due.codes))


def _refuse_misspelt(rows: Frame) -> None:
    """A slip in a model's name would make a model of a few rows, and only the horizons that it has would be scored."""
    first: dict[str, str] = {}
    for name in rows.coded("model").distinct.to_pylist():
        if (other := first.setdefault(loosely_spelled(name), name)) != name:
            raise ValueError(f"{rows.source} has the models {other!r} and {name!r}; if they are one, spell them alike")


def _truth_of(truth: Frame, target: str) -> Frame:
    """The rows of this target, and of its quantiles where the file is a hub's oracle output."""
    for column, wanted in ((_TASK, target), (MARK, "quantile")):
        rows = pc.equal(_text(truth, column), wanted).fill_null(False).to_numpy(zero_copy_only=False)
        truth = truth.subset(rows) if rows.any() else truth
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
