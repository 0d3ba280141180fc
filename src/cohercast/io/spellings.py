"""Text cells as numbers and times. A spelling is used only if it fits every cell and no other gives another answer."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cohercast.frames.columns import encode

Place = Callable[[str, int], str]  # of a column and row, for errors

_MISSING = pa.array(["", "-", ".", "na", "n/a", "#n/a", "nan", "null", "none"])
_NOT_FINITE = "|[-+]?inf(inity)?"
_NUMBER = {  # by decimal mark; groups of thousands are optional
    ".": rf"^([-+]?((\d+|[1-9]\d{{0,2}}(,\d{{3}})+)(\.\d*)?|\.\d+)(e[-+]?\d+)?{_NOT_FINITE})$",
    ",": rf"^([-+]?((\d+|[1-9]\d{{0,2}}(\.\d{{3}})+)(,\d*)?|,\d+)(e[-+]?\d+)?{_NOT_FINITE})$",
}
_DAYS = (
    "%Y-%m-%d",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d-%m-%y",
    "%m-%d-%y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%b-%d-%Y",
    "%d-%B-%Y",
    "%B-%d-%Y",
)
_CLOCKS = ("", "-%H:%M", "-%H:%M:%S", "-%I:%M-%p", "-%I:%M:%S-%p")
_MONTHS = ("%Y-%m", "%m-%Y", "%b-%Y", "%B-%Y")


def looks_numeric(cells: Any) -> bool:
    """A wholly empty column counts. So do amounts such as 3%, $5 or (2), to be refused rather than pass for labels."""
    return _mostly(cells, "|".join([*_NUMBER.values(), r"^[-+]?[\d.,]+(%|\p{Sc})$|^[-+]?\p{Sc}[-+]?\d|^\([\d.,]+\)$"]))


def looks_dated(cells: Any) -> bool:
    return not looks_numeric(cells) and _mostly(cells, r"\d\d")


def _mostly(cells: Any, pattern: str) -> bool:
    filled = cells.drop_null()
    sample = _tidy(filled.take(np.arange(0, len(filled), 1 + len(filled) // 500))).drop_null()
    return bool(2 * pc.sum(pc.match_substring_regex(sample, pattern), min_count=0).as_py() >= len(sample))


def numbers(
    columns: Mapping[str, Any], decimal: str | None, separator: Callable[[], str], place: Place
) -> dict[str, Any]:
    """One decimal mark holds for the whole file."""
    try:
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
        if (row := pc.index(pc.match_substring_regex(cells, "[.,]"), True).as_py()) >= 0 and separator() != ",":
            raise ValueError(
                f"{place(name, row)}: {columns[name][row].as_py()!r} may be in thousands or a decimal; "
                "say which with --decimal"
            )
    group = "," if marks[0] == "." else "."
    return {
        name: pc.replace_substring(pc.replace_substring(cells, group, ""), ",", ".").cast(pa.float64())
        for name, cells in tidy.items()
    }


def times(connection: Any, columns: Mapping[str, Any], date_format: str | None, place: Place) -> dict[str, Any]:
    """Whole numbers, ISO times, or one spelling of the day for all these columns."""
    for name, cells in columns.items():
        if cells.null_count:
            raise ValueError(f"{place(name, pc.index(cells.is_null(), True).as_py())} is empty")
    coded = encode(pa.concat_arrays([chunk for cells in columns.values() for chunk in cells.chunks]))
    text, rows = pc.utf8_trim_whitespace(coded.distinct), len(coded.codes) // len(columns)

    def fault(code: int, problem: str) -> ValueError:
        column, row = divmod(int((coded.codes == code).argmax()), rows)
        return ValueError(f"{place(list(columns)[column], row)}: {text[code].as_py()!r} {problem}")

    if date_format is None:
        text = _spelled_out(text)
    if date_format is None and pc.all(pc.match_substring_regex(text, r"^-?\d{1,18}(\.0*)?$")).as_py():
        values = pc.replace_substring_regex(text, r"\.0*$", "").cast(pa.int64())
    else:
        readings = _readings(connection, text, date_format)
        whole = [reading for reading in readings if not reading.null_count]
        if not whole:
            closest = min(readings, key=lambda reading: reading.null_count)
            raise fault(
                pc.index(closest.is_null(), True).as_py(), "is not a time spelled like the others; see --date-format"
            )
        values = whole[0]
        for other in whole[1:]:
            if (code := pc.index(pc.not_equal(values, other), True).as_py()) >= 0:
                raise fault(
                    code, "may have its day or its month first; say which with --date-format, such as '%d/%m/%Y'"
                )
    return {name: values.take(coded.codes[i * rows : (i + 1) * rows]) for i, name in enumerate(columns)}


def _spelled_out(text: Any) -> Any:
    """20240131, 202401 and 2024Q1 as ISO dates, where every cell is of that form."""
    year, month = r"^((?:19|20)\d\d)", "(0[1-9]|1[0-2])"
    for pattern, iso in ((rf"{year}{month}(0[1-9]|[12]\d|3[01])$", r"\1-\2-\3"), (rf"{year}{month}$", r"\1-\2-01")):
        if pc.all(pc.match_substring_regex(text, pattern)).as_py():
            return pc.replace_substring_regex(text, pattern, iso)
    for quarter in range(4):
        text = pc.replace_substring_regex(text, rf"^(\d{{4}})[- ]?[Qq]{quarter + 1}$", rf"\1-{3 * quarter + 1:02}-01")
    return text


def _readings(connection: Any, text: Any, date_format: str | None) -> list[Any]:
    def read(expression: str, cells: Any, *parameters: Any) -> Any:
        connection.register("cells", pa.table({"cell": cells}))
        return (
            connection.sql(f"select {expression} from cells", params=parameters)
            .to_arrow_table()
            .column(0)
            .combine_chunks()
        )

    if date_format is not None:
        return [read("try_strptime(cell, ?)::timestamp", text, date_format)]
    iso = read(r"case when regexp_matches(cell, '^\d{4}\D') then try_cast(cell as timestamptz)::timestamp end", text)
    if not iso.null_count:
        zoned = pc.any(pc.match_substring_regex(text, r":\d\d(\.\d+)? ?(Z|UTC|[-+]\d\d(:?\d\d)?)$")).as_py()
        return [iso.cast(pa.timestamp("us", "UTC")) if zoned else iso]
    dashed = pc.replace_substring_regex(text, "[-/., ]+", "-")
    # A spreadsheet leaves the clock off midnight, so one spelling of the day goes with any of the clock.
    by_day = [[day + clock for clock in _CLOCKS] for day in _DAYS] + [[month] for month in _MONTHS]
    expression = "case when year(try_strptime(cell, $1)) >= 1000 then try_strptime(cell, $1) end"
    return [
        iso,
        *(
            read(expression, dashed, formats)
            for formats in by_day
            if not read(expression, dashed[:1], formats).null_count
        ),
    ]


def _tidy(cells: Any) -> Any:
    cells = pc.replace_substring(
        pc.replace_substring_regex(pc.utf8_lower(cells), r"[\s\x{a0}\x{202f}'\x{2019}]", ""), "\N{MINUS SIGN}", "-"
    )
    return pc.if_else(pc.is_in(cells, _MISSING), None, cells)


def _fits(cells: Any, mark: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, _NUMBER[mark]), min_count=0).as_py())
