"""Reads tables from CSV, workbooks, Parquet and Feather."""

import csv
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unicodedata import normalize
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cohercast._tables import optional
from cohercast.frames import keyed, scored
from cohercast.frames.columns import CUTOFF, ID, TARGET, TIME, Frame, is_text
from cohercast.frames.roles import SAVED_INDEX
from cohercast.io import cells, keys, spellings

EDGE_COLUMNS = ("parent", "child")
PARQUET, FEATHER, WORKBOOK = (".parquet", ".pq"), (".feather", ".arrow", ".ipc"), (".xlsx", ".xlsm")
STANDARD_INPUT = Path("-")
_ENDINGS = {b"PAR1": ".parquet", b"ARRO": ".feather", b"PK\3\4": ".xlsx"}  # by a file's first bytes
_MODEL, _MEAN = ".model", ".mean"  # of a fable
_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}"
_ESCAPED = r"^'([=+\-@])"


@dataclass(frozen=True)
class Dialect:
    """What a file cannot say about itself. `names` maps its columns to unique_id, ds and y.

    `aliases` gives more such names, from a file's header. The columns in `texts` are never read as numbers.
    Those in `keys` together name a series.
    """

    encoding: str = "utf-8"
    decimal: str | None = None
    date_format: str | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    aliases: Callable[[list[str]], Mapping[str, str]] | None = None
    texts: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    separator: str | None = None
    sheet: str | None = None

    def rename(self, columns: list[str], path: str, timed: bool) -> list[str]:
        chosen = {_folded(given): name for given, name in self.names.items()}
        known = {_folded(name): name for name in (ID, TIME, CUTOFF, TARGET, *EDGE_COLUMNS, *self.keys)}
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
    return read_keyed(path, dialect, timed)[0]


def read_keyed(path: Path, dialect: Dialect, timed: bool) -> tuple[Frame, list[str]]:
    """Also the columns that its unique_id was made of, if any."""
    source = "standard input" if path == STANDARD_INPUT else str(path)
    try:
        found = _contents(path, source, dialect)
        if isinstance(found, tuple):
            columns, lines = _under_header(source, found[0], dialect, timed)
        else:
            names, lines = dialect.rename(found.column_names, source, timed), np.arange(1, len(found) + 1)
            columns = dict(zip(names, map(_without_periods, found.schema, found.columns, strict=True), strict=True))
        if not len(lines) or not columns:
            raise ValueError(f"{source} has no rows")
        naming = _key_columns(columns, dialect)

        def place(column: str, row: int) -> str:
            return f"{source}, column {column!r}, row {lines[row]}"

        columns = _arranged(columns, naming, timed)
        if isinstance(found, tuple):
            columns = _typed(columns, naming, timed, dialect, found[1], place)
        elif spelled := {
            name: columns[name] for name in (TIME, CUTOFF) if name in columns and is_text(columns[name].type)
        }:
            columns |= spellings.times(spelled, dialect.date_format, place)
    except (pa.ArrowException, OSError, csv.Error, BadZipFile, ParseError, KeyError, UnicodeError) as error:
        raise ValueError(f"{source} cannot be used: {' '.join(str(error).split())[:300]}") from None
    frame = Frame(pa.table(columns), source, lines)
    frame = keys.with_ids(frame, naming) if naming else frame
    return scored.by_column(frame) if timed and _MODEL in columns else frame, naming


def _contents(path: Path, source: str, dialect: Dialect) -> Any:
    """A table with types; or cells of text, and their separator, which is None for a workbook."""
    if path.is_dir() and path != STANDARD_INPUT:
        return _partitioned(path)
    if path.is_file() and path != STANDARD_INPUT:
        content = pa.input_stream(path).read()  # decompresses by the ending
    else:
        content = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
    ending = _ENDINGS.get(content[:4], path.suffix.lower())
    if ending in PARQUET:
        return pq.ParquetFile(pa.BufferReader(content)).read()
    if ending in FEATHER:
        return pa.ipc.open_file(content).read_all()
    if ending in (".xls", ".xlsb", ".ods") or path.suffix.lower() in (".ods", ".zip"):
        raise ValueError(f"{source} is of a kind that is not read; save it as xlsx or CSV")
    if ending in WORKBOOK:
        return cells.of_workbook(content, source, dialect.sheet), None
    return cells.of_csv(content, source, dialect.encoding, dialect.separator)


def _partitioned(folder: Path) -> pa.Table:
    """The values in the folders' names stay text, as keys do. A column may be in only some of the files."""
    import pyarrow.dataset as ds

    found = ds.dataset(folder, format="parquet", partitioning="hive")
    if not found.files:
        raise ValueError(f"{folder} is a folder without Parquet files")
    stored = pa.unify_schemas([part.physical_schema for part in found.get_fragments()], promote_options="permissive")
    parts = pa.schema([(name, pa.string()) for name in found.schema.names if name not in stored.names])
    schema = pa.schema([*stored, *parts])
    return ds.dataset(folder, schema, format="parquet", partitioning=ds.partitioning(parts, flavor="hive")).to_table()


def _without_periods(column: pa.Field, values: Any) -> Any:
    """pandas stores its periods as counts, which only it can turn into times."""
    notes = column.metadata or {}
    if getattr(column.type, "extension_name", None) == "pandas.period":
        counts, freq = values.combine_chunks().storage, column.type.freq
    elif notes.get(b"ARROW:extension:name") == b"pandas.period":
        counts, freq = values, json.loads(notes[b"ARROW:extension:metadata"])["freq"]
    else:
        return values
    ordinals = counts.fill_null(np.iinfo(np.int64).min).to_numpy()
    return pa.chunked_array(
        [optional("pandas", "frames").PeriodIndex.from_ordinals(ordinals, freq=freq).to_timestamp()]
    )


def _key_columns(columns: Mapping[str, Any], dialect: Dialect) -> list[str]:
    """As given; or else, in a table that marks sums as fable or sktime does, the columns that have such marks."""
    if ID in columns or EDGE_COLUMNS[0] in columns:
        return []
    if dialect.keys:
        return list(dialect.keys) if dialect.keys[0] in columns else []
    if _MODEL in columns and (before := list(columns)[: list(columns).index(_MODEL)]):
        return [name for name in before if not SAVED_INDEX.fullmatch(name)]
    texts = (name for name, column in columns.items() if is_text(column.type) and not _is_fraction(column[0].as_py()))
    return [name for name in texts if pc.any(pc.is_in(columns[name], pa.array(keyed.MARKS))).as_py()]


def _is_fraction(cell: str | None) -> bool:
    """Spares a search of the columns of values."""
    return bool(re.fullmatch(r"-?\d*[.,]\d+", cell or ""))


def _arranged(columns: dict[str, Any], naming: list[str], timed: bool) -> dict[str, Any]:
    """Without a saved index, unless that is what names the times or a summing matrix's nodes."""
    indexes = [name for name in columns if SAVED_INDEX.fullmatch(name)]
    if not timed and not naming and not {ID, *EDGE_COLUMNS} & set(columns):
        first = next((n for n in indexes if is_text(columns[n].type) and not spellings.looks_numeric(columns[n])), None)
        first = next((name for name in columns if name not in indexes), "") if first is None else first
        columns = {ID if name == first else name: column for name, column in columns.items()}
    if naming or {ID, TIME, *EDGE_COLUMNS} & set(columns):
        columns = {name: column for name, column in columns.items() if name not in indexes}
    if _MODEL in columns and _MEAN in columns:  # the distribution, which is named after the variable, is only text
        distribution = list(columns)[list(columns).index(_MEAN) - 1]
        if is_text(columns[distribution].type) and "(" in (columns[distribution][0].as_py() or ""):
            del columns[distribution]
    if naming and timed and TIME not in columns:
        others = (name for name in columns if name not in (*naming, _MODEL, CUTOFF))
        time = next((name for name in others if _is_dated(columns[name])), None)
        columns = {TIME if name == time else name: column for name, column in columns.items()}
    return columns


def _is_dated(column: Any) -> bool:
    return spellings.looks_dated(column) if is_text(column.type) else bool(pa.types.is_temporal(column.type))


def _typed(
    columns: dict[str, Any],
    naming: list[str],
    timed: bool,
    dialect: Dialect,
    separator: str | None,
    place: spellings.Place,
) -> dict[str, Any]:
    timing = [name for name in (TIME, CUTOFF) if name in columns]
    if timed and not timing and ID not in columns and not naming:
        timing = [next((name for name in columns if spellings.looks_dated(columns[name])), next(iter(columns)))]
    if "" not in timing:
        columns.pop("", None)
    names = (ID, *EDGE_COLUMNS, *dialect.texts, *naming)
    texts = {name: _as_key(columns[name]) for name in names if name in columns}
    rest = {name: column for name, column in columns.items() if name not in (*timing, *texts)}
    numeric = {name: column for name, column in rest.items() if name == TARGET or spellings.looks_numeric(column)}
    columns |= texts | spellings.numbers(numeric, dialect.decimal if separator else ".", separator or ",", place)
    if timing:
        spelled = {name: columns[name] for name in timing}
        stored_as_times = not separator and re.match(r"\d{4}-\d\d-\d\d", columns[timing[0]][0].as_py() or "")
        columns |= spellings.times(spelled, None if stored_as_times else dialect.date_format, place)
    return {timing[0]: columns[timing[0]], **columns} if timing and TIME not in columns else columns


def _as_key(column: Any) -> Any:
    """Without padding, or the apostrophe that `writing.write` adds."""
    text = pc.utf8_trim_whitespace(column)
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():  # one name may have its accents stored in two ways
        distinct = text.unique()
        composed = pa.array([name and normalize("NFC", name) for name in distinct.to_pylist()], text.type)
        text = composed.take(pc.index_in(text, distinct)) if len(composed.unique()) < len(distinct) else text
    return pc.replace_substring_regex(text, _ESCAPED, r"\1") if pc.any(pc.starts_with(text, "'")).as_py() else text


def _under_header(path: str, table: pa.Table, dialect: Dialect, timed: bool) -> tuple[dict[str, Any], Any]:
    """The named columns, and each row's number. Title rows are those above the first that is as full as most."""
    filled = np.array([~pc.utf8_is_space(column).fill_null(True).to_numpy() for column in table.columns]).reshape(
        table.num_columns, -1
    )
    used = np.flatnonzero(filled.any(axis=0))
    if len(used) < 2:
        raise ValueError(f"{path} has no rows under its header")
    fullness = filled[min(1, len(filled) - 1) :, used[: cells.HEAD]].sum(axis=0)  # an index column may have no name
    header, rows = used[(fullness >= np.percentile(fullness, 75, method="lower")).argmax()], used
    rows = rows[rows > header]
    names: list[str] = []
    columns = []
    for i, column in enumerate(table.columns):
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


def _distinct(path: str, names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError(f"{path} has more than one column {Counter(names).most_common(1)[0][0]!r}")
    return names


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
