"""Writes CSV and Parquet files."""

import csv
import io
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from cohercast._files import replacing
from cohercast.frames.columns import CUTOFF, ID, TIME, Frame, encode, require_one_kind
from cohercast.io.reading import PARQUET

_FORMULA = r"^[=+\-@\t\r]"


def write(table: pa.Table, path: Path, keep_others: bool = False) -> None:
    """Atomically, as Parquet or CSV by the ending. With `keep_others`, the file's rows of other cutoffs stay."""
    is_parquet = path.suffix.lower() in PARQUET
    table = table if is_parquet else _for_csv(table)
    if keep_others and path.is_file() and path.stat().st_size:
        table = _after_earlier_rows(table, path, is_parquet)
    with replacing(path) as scratch:
        if is_parquet:
            coded = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
            pq.write_table(table, scratch, use_dictionary=coded)
        else:
            with scratch.open("wb") as file:
                _write_csv(table, file)


def write_csv(table: pa.Table, file: BinaryIO) -> None:
    _write_csv(_for_csv(table), file)


def _for_csv(table: pa.Table) -> pa.Table:
    """Text that a spreadsheet would run gets an apostrophe."""
    names = ["'" + name if re.match(_FORMULA, name) else name for name in table.column_names]
    return pa.table([_for_spreadsheets(column) for column in table.columns], names=names)


def _write_csv(table: pa.Table, file: BinaryIO) -> None:
    quoted = any(pa.types.is_large_string(column.type) and _needs_quotes(column) for column in table.columns)
    csv.writer(header := io.StringIO(), lineterminator="\n").writerow(table.column_names)
    file.write(header.getvalue().encode())
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="needed" if quoted else "none")
    columns = (
        table.columns if quoted else list(map(_with_times_spelled, table.columns))
    )  # as text, they would be quoted
    pyarrow.csv.write_csv(pa.table(columns, names=table.column_names), file, options)


def _with_times_spelled(column: Any) -> Any:
    """Spelling a time is slow, and most are repeated."""
    if not pa.types.is_timestamp(column.type):
        return column
    codes, distinct = encode(column)
    return pa.DictionaryArray.from_arrays(codes, distinct.cast(pa.string()))


def _after_earlier_rows(table: pa.Table, path: Path, is_parquet: bool) -> pa.Table:
    """Without a cutoff column, each time is its own. CSV cells stay text, so that they come out as they went in."""
    key = CUTOFF if CUTOFF in table.column_names else TIME
    try:
        earlier = pq.ParquetFile(path).read() if is_parquet else _read_text(path)
        if not {ID, TIME, key} <= set(earlier.column_names):
            raise ValueError(f"it lacks one of the columns {ID}, {TIME} and {key}")
        new, old = Frame(table, "the output").times(key), earlier[key]
        if not is_parquet and pa.types.is_temporal(kind := new.coded.distinct.type):
            old = old.cast(pa.timestamp("us", getattr(kind, "tz", None)))
        elif not is_parquet:
            old = old.cast(kind)
        if len(earlier):
            times = Frame(pa.table({key: old}), "it").times(key)
            require_one_kind(times, new)
            earlier = earlier.filter(~np.isin(times.stamps, new.stamps)[times.coded.codes])
        if not len(earlier):
            return table
        if not is_parquet:
            table = table.cast(pa.schema([(name, pa.large_string()) for name in table.column_names]))
        return _stacked(earlier, table)
    except (ValueError, pa.ArrowException) as error:
        raise ValueError(
            f"{path} exists, but its rows cannot be kept beside the new ones: {error}; move it, or write elsewhere"
        ) from None


def _read_text(path: Path) -> pa.Table:
    with path.open(encoding="utf-8-sig", newline="") as file:
        types = dict.fromkeys(next(csv.reader(file), []), pa.large_string())
    return pyarrow.csv.read_csv(
        path,
        parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True),
        convert_options=pyarrow.csv.ConvertOptions(column_types=types, strings_can_be_null=True, null_values=[""]),
    )


def _stacked(first: pa.Table, second: pa.Table) -> pa.Table:
    """Where Arrow finds no type for a column of both, the later one's holds."""
    for i, field in enumerate(first.schema):
        if field.name in second.column_names:
            try:
                pa.unify_schemas([pa.schema([field]), second.select([field.name]).schema], promote_options="permissive")
            except pa.ArrowException:
                first = first.set_column(i, field.name, first[i].cast(second[field.name].type))
    return pa.concat_tables([first, second], promote_options="permissive").replace_schema_metadata()


def _needs_quotes(text: Any) -> bool:
    """By the bytes of all cells together, which is far quicker than a search of each."""
    buffers = (chunk.buffers()[2] for chunk in text.chunks)
    return any(mark in content for content in map(bytes, filter(None, buffers)) for mark in b'",\r\n')


def _holds(text: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text.unique(), pattern)).as_py())


def _for_spreadsheets(column: Any) -> Any:
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_nan(column), None, column)
    if pa.types.is_timestamp(column.type):
        zone = column.type.tz and "UTC"
        times = column.cast(pa.timestamp(column.type.unit, zone))
        whole = times.cast(pa.timestamp("s", zone), safe=False)
        return whole if whole.cast(times.type).equals(times) else times
    if pa.types.is_nested(column.type) or pa.types.is_duration(column.type):  # Arrow has no spelling for these
        column = pa.array([None if value is None else str(value) for value in column.to_pylist()], pa.string())
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        text = column.cast(pa.large_string())
        return pc.replace_substring_regex(text, _FORMULA, r"'\0") if _holds(text, _FORMULA) else text
    return column
