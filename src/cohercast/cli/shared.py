"""What the commands that read files have in common."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from cohercast._files import replacing
from cohercast.frames.columns import CUTOFF, ID, TARGET, TIME, Frame, shorten
from cohercast.frames.tslib import PREDICTED
from cohercast.io import writing
from cohercast.io.reading import FEATHER, PARQUET, STANDARD_INPUT, WORKBOOK, Dialect

LEVELS = (80, 95)  # of the intervals, unless others are asked for
MOST_SERIES = 12  # in a report on a purely temporal hierarchy


def take_dialect(options: dict[str, Any], inputs: Iterable[Path | None]) -> Dialect:
    """An option that suits none of the inputs is refused."""
    ids = options.pop("id_column")
    columns = {
        "id_column": ids,
        "time_column": options.pop("time_column"),
        "target_column": options.pop("target_column"),
    }
    of_csv = {name: options.pop(name) for name in ("encoding", "decimal", "separator")}
    date_format, sheet, paths = options.pop("date_format"), options.pop("sheet"), list(filter(None, inputs))
    tables = [path for path in paths if path.suffix.lower() != ".json" and not (path / PREDICTED).exists()]
    endings = {path.suffix.lower() for path in tables}
    if paths.count(STANDARD_INPUT) > 1:
        raise ValueError("standard input can be read only once; give - for one file")
    if not tables:
        refuse_options("is for tables, and none is given", **columns, date_format=date_format)
    if endings <= {*PARQUET, *FEATHER, *WORKBOOK}:
        refuse_options("is for CSV files, and none is given", **of_csv)
    if not endings & {*WORKBOOK, ""}:
        refuse_options("is for workbooks, and none is given", sheet=sheet)
    given = {ID: ids[0] if len(ids) == 1 else None, TIME: columns["time_column"], TARGET: columns["target_column"]}
    return Dialect(
        of_csv["encoding"] or "utf-8",
        of_csv["decimal"],
        date_format,
        {column: name for name, column in given.items() if column},
        keys=ids if len(ids) > 1 else (),
        separator=of_csv["separator"],
        sheet=sheet,
    )


def columns_used(frame: Frame, what: str, used: Iterable[Any]) -> str:
    """For the log, where the columns were chosen by their names and contents."""
    used = list(used)
    bounds = [column for name in used for column in frame.roles.model(name).quantiles.values() if column != name]
    known = {ID, TIME, CUTOFF, TARGET, *used, *bounds}
    others = [name for name in frame.names if name not in known and not frame.column(name).dtype.is_temporal()]
    parts = {what: used, "quantiles": bounds, "other columns": others}
    return "; ".join(f"{label} {shorten(names)}" for label, names in parts.items() if names)


def check_outputs(inputs: Iterable[Path | None], outputs: Iterable[Path | None]) -> None:
    """Before any work: each output can be written, and would overwrite nothing that this command uses."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise ValueError(f"{path} is named twice, and would be overwritten; write to another file")
        if not path.resolve().parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
        taken.add(path.resolve())


def require_ending(path: Path | None, *endings: str) -> None:
    if path is not None and path.suffix.lower() not in endings:
        raise ValueError(f"cannot write {path}: its name must end in {' or '.join(endings)}")


def refuse_options(reason: str, **options: Any) -> None:
    for name, value in options.items():
        if value not in (None, (), ""):
            raise ValueError(f"--{name.replace('_', '-')} {reason}")


def progress(length: int, label: str, items: Iterable[Any] | None = None) -> Any:
    return click.progressbar(items, length=length, label=label, file=sys.stderr, hidden=not sys.stderr.isatty())


def write_table(table: Any, path: Path | None, keep_others: bool = False) -> None:
    """Without a path, as CSV on standard output."""
    if path is None:
        writing.write_csv(table, sys.stdout.buffer)
        sys.stdout.flush()
    else:
        writing.write(table, path, keep_others)


def write_page(path: Path, html: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(html, encoding="utf-8")
