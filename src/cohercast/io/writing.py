"""Writes CSV and Parquet files."""

import csv
import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from cohercast._files import replacing
from cohercast.io.reading import PARQUET

_FORMULA = r"^[=+\-@\t\r]"


def write(table: pa.Table, path: Path) -> None:
    """Atomically, as Parquet or CSV by the ending. In CSV, text that a spreadsheet would run gets an apostrophe."""
    with replacing(path) as scratch:
        if path.suffix.lower() in PARQUET:
            pq.write_table(
                table, scratch, use_dictionary=[f.name for f in table.schema if not pa.types.is_floating(f.type)]
            )
            return
        names = ["'" + name if re.match(_FORMULA, name) else name for name in table.column_names]
        columns = [_for_spreadsheets(column) for column in table.columns]
        quoted = any(pa.types.is_large_string(column.type) and _holds(column, '[",\r\n]') for column in columns)
        options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="needed" if quoted else "none")
        with scratch.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow(names)
            file.flush()
            pyarrow.csv.write_csv(pa.table(columns, names=names), file.buffer, options)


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
