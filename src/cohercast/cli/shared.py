"""What the commands that read files have in common."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from cohercast._files import replacing
from cohercast.frames.columns import ID, TARGET, TIME
from cohercast.io import writing
from cohercast.io.reading import Dialect

LEVELS = (80, 95)  # of the intervals, unless others are asked for
MOST_SERIES = 12  # in a report on a purely temporal hierarchy


def take_dialect(options: dict[str, Any]) -> Dialect:
    given = {options.pop(f"{role}_column"): name for role, name in (("id", ID), ("time", TIME), ("target", TARGET))}
    names = {column: name for column, name in given.items() if column}
    return Dialect(options.pop("encoding"), options.pop("decimal"), options.pop("date_format"), names)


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
