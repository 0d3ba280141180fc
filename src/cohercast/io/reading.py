"""Reads CSV and Parquet files."""

import glob
import io
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cohercast._tables import optional
from cohercast.frames.columns import CUTOFF, ID, TARGET, TIME, Frame
from cohercast.io import spellings

EDGE_COLUMNS = ("parent", "child")
PARQUET = (".parquet", ".pq")
_ROWS_FOR_HEADER = 64
_AS_TEXT = """(
    ?, quote = '"', escape = '"', comment = '', hive_partitioning = false,
    header = false, all_varchar = true, null_padding = true, parallel = false
)"""
_END = "END"  # a last line of our own: after an unclosed quote, DuckDB can drop the rest of a file without a word
_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}"
_ESCAPED = r"^'([=+\-@])"


@dataclass(frozen=True)
class Dialect:
    """What a file cannot say about itself. `names` maps its columns to unique_id, ds and y.

    `aliases` gives more such names, from a file's header. The columns in `texts` are never read as numbers.
    """

    encoding: str = "utf-8"
    decimal: str | None = None
    date_format: str | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    aliases: Callable[[list[str]], Mapping[str, str]] | None = None
    texts: tuple[str, ...] = ()

    def rename(self, columns: list[str], path: Path, timed: bool) -> list[str]:
        chosen = {_folded(given): name for given, name in self.names.items()}
        known = {_folded(name): name for name in (ID, TIME, CUTOFF, TARGET, *EDGE_COLUMNS)}
        renamed = [
            chosen.get(_folded(name)) or (name if (new := known.get(_folded(name), name)) in columns else new)
            for name in columns
        ]
        for given, name in self.names.items():
            if timed and _folded(given) not in map(_folded, columns) and (name != TARGET or name in renamed):
                raise ValueError(f"{path} has no column {given!r}")
            if renamed.count(name) > 1:
                raise ValueError(
                    f"{path} has both {given!r} and {name!r}, which would mean the same; remove or rename one"
                )
        aliases = self.aliases(renamed) if self.aliases else {}
        return _distinct(path, [aliases.get(name, name) for name in renamed])


def read(path: Path, dialect: Dialect, timed: bool = True) -> Frame:
    """A `timed` table without a ds or unique_id column is wide, and one of its columns is taken as the time."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    with _naming(path):
        return (
            _read_parquet(path, dialect, timed) if path.suffix.lower() in PARQUET else _read_csv(path, dialect, timed)
        )


def _read_parquet(path: Path, dialect: Dialect, timed: bool) -> Frame:
    table = pq.ParquetFile(path).read()
    table = table.rename_columns(dialect.rename(table.column_names, path, timed))
    if ID in table.column_names:  # pandas saved its index
        table = table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])
    return Frame(table, str(path), range(1, len(table) + 1))


def _read_csv(path: Path, dialect: Dialect, timed: bool) -> Frame:
    """Every cell comes as text, so that keys such as 01 and NA stay as they are."""
    with _connection() as connection, TemporaryDirectory() as folder:
        arguments = [glob.escape(str(_plain_copy(path, dialect.encoding, Path(folder))))]
        cells = connection.sql(f"from read_csv{_AS_TEXT}", params=arguments).to_arrow_table()
        if not len(cells) or cells[0][-1].as_py() != _END:
            raise ValueError(f"{path}, row {len(cells) + 1} opens a quote that is never closed")
        columns, lines = _under_header(path, cells[:-1], dialect, timed)

        def place(column: str, row: int) -> str:
            return f"{path}, column {column!r}, row {lines[row]}"

        def separator() -> str:
            sniffed = connection.sql(f"select Delimiter from sniff_csv{_AS_TEXT}", params=arguments)
            return str(sniffed.fetchall()[0][0])

        timing = [name for name in (TIME, CUTOFF) if name in columns]
        if timed and not timing and ID not in columns:
            timing = [next((name for name in columns if spellings.looks_dated(columns[name])), next(iter(columns)))]
        if "" not in timing:
            columns.pop("", None)  # a saved index
        keys = {name: _as_key(columns[name]) for name in (ID, *EDGE_COLUMNS, *dialect.texts) if name in columns}
        rest = {name: cells for name, cells in columns.items() if name not in (*timing, *keys)}
        numeric = {name: cells for name, cells in rest.items() if name == TARGET or spellings.looks_numeric(cells)}
        columns |= keys | spellings.numbers(numeric, dialect.decimal, separator, place)
        if timing:
            columns |= spellings.times(connection, {name: columns[name] for name in timing}, dialect.date_format, place)
    if timing and TIME not in columns:
        columns = {timing[0]: columns[timing[0]], **columns}
    return Frame(pa.table(columns), str(path), lines)


def _plain_copy(path: Path, encoding: str, folder: Path) -> Path:
    """In UTF-8 with one kind of line ending, which is all that DuckDB reads."""
    copy = folder / "table.csv"
    with io.TextIOWrapper(pa.input_stream(path), encoding) as source, copy.open("w", encoding="utf-8") as target:
        shutil.copyfileobj(source, target)
        target.write(f"\n{_END}\n")
    return copy


def _as_key(cells: Any) -> Any:
    """Without padding, or the apostrophe that `writing.write` adds."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.replace_substring_regex(cells, _ESCAPED, r"\1") if pc.any(pc.starts_with(cells, "'")).as_py() else cells


def _under_header(path: Path, cells: pa.Table, dialect: Dialect, timed: bool) -> tuple[dict[str, Any], Any]:
    """The named columns, and each row's number. Title rows are those above the first that is as full as most."""
    filled = np.array([~pc.utf8_is_space(column).fill_null(True).to_numpy() for column in cells.columns]).reshape(
        cells.num_columns, -1
    )
    used = np.flatnonzero(filled.any(axis=0))
    if len(used) < 2:
        raise ValueError(f"{path} has no rows under its header")
    fullness = filled[min(1, len(filled) - 1) :, used[:_ROWS_FOR_HEADER]].sum(
        axis=0
    )  # an index column may have no name
    header, rows = used[(fullness >= np.percentile(fullness, 75, method="lower")).argmax()], used
    rows = rows[rows > header]
    names: list[str] = []
    columns = []
    for i, column in enumerate(cells.columns):
        name = re.sub(_ESCAPED, r"\1", (column[int(header)].as_py() or "").strip())
        if re.match(_DATE, name) and spellings.looks_dated(column):
            raise ValueError(f"{path}, row {header + 1} holds data, but no row above it names every column")
        if name or (filled[i, rows].any() and not names):
            names.append(name)
            columns.append(column[header + 1 :] if len(rows) == len(column) - header - 1 else column.take(rows))
        elif filled[i, rows].any():
            raise ValueError(
                f"{path}, column {i + 1}, row {rows[filled[i, rows].argmax()] + 1} has a value, but the column "
                "has no name"
            )
    if not len(rows):
        raise ValueError(f"{path} has no rows under its header")
    return dict(zip(dialect.rename(names, path, timed), columns, strict=True)), rows + 1


def _distinct(path: Path, names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError(f"{path} has more than one column {Counter(names).most_common(1)[0][0]!r}")
    return names


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _connection() -> Any:
    connection = optional("duckdb", "cli").connect(config={"autoinstall_known_extensions": False})
    connection.execute("set TimeZone = 'UTC'; set enable_progress_bar = false")
    return connection


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A reader's complaint as one line that names the file."""
    try:
        yield
    except (optional("duckdb", "cli").Error, pa.ArrowException, UnicodeError, OSError) as error:
        text = " ".join(str(error).split()).partition(" Possible fixes")[0]
        if isinstance(error, UnicodeError):
            text = "its text is in another encoding; give --encoding, such as cp1252 or utf-16"
        elif "sniffing" in text:
            text = "its separators or quotes are not the same throughout; or it needs --encoding"
        raise ValueError(f"{path} cannot be used: {text[:300]}") from None
    except RuntimeError as error:
        if "interrupted" in str(error):  # DuckDB's form of Ctrl-C
            raise KeyboardInterrupt from None
        raise
