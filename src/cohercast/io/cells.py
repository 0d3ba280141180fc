"""CSV files and workbooks as cells of text, so that keys such as 01 and NA stay as they are."""

import csv
import io
import re
from collections import Counter
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from cohercast._tables import optional
from cohercast.frames.columns import shorten

HEAD = 64  # rows that show a file's separator and header
_SEPARATORS = "\t;|,"  # of two that fit alike, the later is likelier to be part of a cell
_VALUE = re.compile(r"[\d\s.,:/+-]*\d\s*")


def of_csv(content: bytes, source: str, encoding: str, separator: str | None) -> tuple[pa.Table, str]:
    """One row for each of the file's, blank ones too; and the separator."""
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        row = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{source}, row {row} is not {encoding}; give --encoding, such as cp1252 or utf-16") from None
    lines = list(islice(io.StringIO(text[: 2**22], newline=""), HEAD))
    if "\0" in text[:4]:
        raise ValueError(f"{source} is not {encoding} text; give --encoding, such as utf-16-le")
    separator = separator or max(_SEPARATORS, key=lambda mark: _fit(_split(lines, mark)))
    width = max(map(len, _split(lines, separator)), default=0)
    if not width:
        raise ValueError(f"{source} has no rows")
    uneven: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        uneven[row.number] = row.text
        return "skip"

    names, data = list(map(str, range(width))), text.encode()
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=min(len(data) + 1, 2**30)),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), strings_can_be_null=True, null_values=[""], check_utf8=False
        ),
    )
    if uneven:
        rows = [_uneven_row(line, separator, width, f"{source}, row {number}") for number, line in uneven.items()]
        numbers = np.array(list(uneven)) - 1
        order = np.argsort(np.r_[np.delete(np.arange(len(table) + len(rows)), numbers), numbers], kind="stable")
        table = pa.concat_tables([table, _table(rows, width)]).take(order)
    if "\n" in (table[-1][-1].as_py() or "") and not text[-64:].rstrip().endswith('"'):
        raise ValueError(f"{source}, row {len(table)} opens a quote that is never closed")
    return table, separator


def _split(lines: list[str], separator: str) -> list[list[str]]:
    return list(csv.reader(lines, delimiter=separator))


def _fit(rows: list[list[str]]) -> tuple[int, int]:
    """The right separator leaves whole numbers and dates, in rows of one length."""
    width, count = max(Counter(len(row) for row in rows if len(row) > 1).items(), key=lambda n: n[1], default=(0, 0))
    return sum(bool(_VALUE.fullmatch(cell)) for row in rows if len(row) == width for cell in row[:HEAD]), count


def _uneven_row(line: str, separator: str, width: int, place: str) -> list[str]:
    """Spreadsheets leave out, or add, empty cells at the end of a row."""
    if re.search(rf'(^|{re.escape(separator)})"([^"]|"")*+\Z', line) and line.count('"') % 2:
        raise ValueError(f"{place} opens a quote that is never closed")
    cells = next(csv.reader([line], delimiter=separator), [])
    if any(map(str.strip, cells[width:])):
        raise ValueError(f"{place} has {len(cells)} cells, but the first rows have {width}; see --separator")
    return cells


def of_workbook(content: bytes, source: str, sheet: str | None) -> pa.Table:
    """Of its only sheet that holds a table, or else of the one named."""
    book = optional("openpyxl", "cli").load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    for each in book.worksheets:
        each.reset_dimensions()  # some programs state them wrongly
    filled = [each.title for each in book.worksheets if any(map(any, each.values))]
    tables = [name for name in filled if sum(sum(map(bool, row)) > 1 for row in islice(book[name].values, HEAD)) > 1]
    filled = filled if sheet else tables or filled  # a sheet of notes is no rival
    if not filled:
        raise ValueError(f"{source} has no rows")
    if sheet not in filled and (sheet or len(filled) > 1):
        raise ValueError(f"{source} has the sheets {shorten(filled)}; say which with --sheet")
    rows = [["" if cell is None else str(cell) for cell in row] for row in book[sheet or filled[0]].values]
    return _table(rows, max(map(len, rows)))


def _table(rows: list[list[str]], width: int) -> pa.Table:
    columns = ([row[i] or None if i < len(row) else None for row in rows] for i in range(width))
    return pa.table({str(i): pa.array(cells, pa.string()) for i, cells in enumerate(columns)})
