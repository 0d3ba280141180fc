"""Text cells as numbers and times. A spelling is used only if it fits every cell and no other gives another answer."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cohercast.frames import dates
from cohercast.frames.columns import encode
from cohercast.frames.roles import GAPS

Place = Callable[[str, int], str]  # of a column and row, for errors

_NOT_FINITE = "|[-+]?inf(inity)?"
_NUMBER = {  # by decimal mark; groups of thousands are optional, and _ stands for a space between them
    ".": rf"^([-+]?((\d+|[1-9]\d{{0,2}}([,_]\d{{3}})+)(\.\d*)?|\.\d+)(e[-+]?\d+)?{_NOT_FINITE})$",
    ",": rf"^([-+]?((\d+|[1-9]\d{{0,2}}([._]\d{{3}})+)(,\d*)?|,\d+)(e[-+]?\d+)?{_NOT_FINITE})$",
}


def looks_numeric(cells: Any) -> bool:
    """A wholly empty column counts. So do amounts such as 3%, $5 or (2), to be refused rather than pass for labels."""
    with suppress(pa.ArrowInvalid):  # in a wide table, compiling the patterns for each column takes most of the time
        (sample := _sample(cells))[:8].cast(pa.float64())  # a cast that fails on every cell is slow
        sample.cast(pa.float64())
        return True
    return _mostly(
        cells, "|".join([*_NUMBER.values(), r"^[-+]?[\d.,_]+(%|\p{Sc})$|^[-+]?\p{Sc}_?[-+]?\d|^\([\d.,]+\)$"])
    )


def looks_dated(cells: Any) -> bool:
    return not looks_numeric(cells) and _mostly(cells, r"\d\d")


def _sample(cells: Any) -> Any:
    filled = cells.drop_null()
    return filled.take(np.arange(0, len(filled), 1 + len(filled) // 500))


def _mostly(cells: Any, pattern: str) -> bool:
    sample = _tidy(_sample(cells)).drop_null()
    return bool(2 * pc.sum(pc.match_substring_regex(sample, pattern), min_count=0).as_py() >= len(sample))


def numbers(columns: Mapping[str, Any], decimal: str | None, separator: str, place: Place) -> dict[str, Any]:
    """One decimal mark holds for the whole file."""
    try:
        for cells in columns.values():
            cells[:100].cast(pa.float64())  # a cast that fails on every cell is slow
        plain = {name: cells.cast(pa.float64()) for name, cells in columns.items()}
        undotted = not any(pc.any(pc.match_substring(cells, ".")).as_py() for cells in columns.values())
        if (
            undotted
            or decimal == "."
            or (decimal is None and not all(_fits(cells[:1000], ",") for cells in columns.values()))
        ):
            return plain
    except pa.ArrowInvalid:
        pass
    tidy = {name: _tidy(cells) for name, cells in columns.items()}
    marks = [mark for mark in ([decimal] if decimal else _NUMBER) if all(_fits(cells, mark) for cells in tidy.values())]
    if not marks:
        misfits = {
            mark: {name: pc.invert(pc.match_substring_regex(cells, _NUMBER[mark])) for name, cells in tidy.items()}
            for mark in _NUMBER
        }
        mark = decimal or min(
            misfits, key=lambda mark: sum(pc.sum(bad, min_count=0).as_py() for bad in misfits[mark].values())
        )
        name, row = next(
            (name, row) for name, bad in misfits[mark].items() if (row := pc.index(bad, True).as_py()) >= 0
        )
        raise ValueError(f"{place(name, row)}: {columns[name][row].as_py()!r} is not a number")
    for name, cells in tidy.items() if len(marks) > 1 else ():
        # With commas between cells, 1.234 is never in thousands.
        if (row := pc.index(pc.match_substring_regex(cells, "[.,]"), True).as_py()) >= 0 and separator != ",":
            raise ValueError(
                f"{place(name, row)}: {columns[name][row].as_py()!r} may be in thousands or a decimal; "
                "say which with --decimal"
            )
    group = "," if marks[0] == "." else "."
    return {
        name: pc.replace_substring(
            pc.replace_substring(pc.replace_substring(cells, "_", ""), group, ""), ",", "."
        ).cast(pa.float64())
        for name, cells in tidy.items()
    }


def times(columns: Mapping[str, Any], date_format: str | None, place: Place) -> dict[str, Any]:
    """Whole numbers, ISO times, or one spelling of the day for all these columns."""
    for name, cells in columns.items():
        if cells.null_count:
            raise ValueError(f"{place(name, pc.index(cells.is_null(), True).as_py())} is empty")
    coded = encode(pa.concat_arrays([chunk for cells in columns.values() for chunk in cells.chunks]))
    text, rows = coded.distinct, len(coded.codes) // len(columns)

    def fault(code: int, problem: str) -> ValueError:
        column, row = divmod(int((coded.codes == code).argmax()), rows)
        return ValueError(f"{place(list(columns)[column], row)}: {text[code].as_py()!r} {problem}")

    values = dates.parse(text, date_format, fault)
    return {name: values.take(coded.codes[i * rows : (i + 1) * rows]) for i, name in enumerate(columns)}


def _tidy(cells: Any) -> Any:
    cells = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "\N{MINUS SIGN}", "-")
    cells = pc.replace_substring_regex(cells, r"[\s\x{a0}\x{202f}'\x{2019}]", "_")
    return pc.if_else(pc.is_in(cells, pa.array(GAPS)), None, cells)


def _fits(cells: Any, mark: str) -> bool:
    parts = (cells[:100], cells[100:])
    return all(pc.all(pc.match_substring_regex(part, _NUMBER[mark]), min_count=0).as_py() for part in parts)
