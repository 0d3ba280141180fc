"""Text as times. A spelling is used only if it fits every cell and no other gives another answer.

Days, clocks and zones repeat, so each distinct one is read once. Nothing depends on the machine's locale or zone.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Fault = Callable[[int, str], ValueError]  # of a cell's position, and what is wrong with it
_Reader = Callable[[str], int]  # to microseconds; raises ValueError

_MINUTE, _DAY = 60 * 10**6, 86_400 * 10**6
_EPOCH = datetime(1970, 1, 1)
_UNREAD = np.iinfo(np.int64).min
_PARTS = (
    r"(?s)^(?P<day>.*?)(?:(?:[ ,_-]+|T)(?P<clock>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm]\b)?) ?(?P<zone>.*))?$"
)
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:length]: i + 1 for i, name in enumerate(_MONTH_NAMES.split()) for length in (3, 4, 9)}
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+")
_MONTHS_IN = {"m": 1, "q": 3, "h": 6, "s": 6}
_HOURS_EAST = {"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
_UNLIKE = "is not a time spelled like the others; see --date-format"


def parse(text: Any, date_format: str | None, fault: Fault) -> Any:
    """An Arrow array of distinct cells as whole numbers or timestamps."""
    text = pc.utf8_trim_whitespace(text)
    if date_format is None:
        year, month = r"^((?:19|20)\d\d)", "(0[1-9]|1[0-2])"
        for form, iso in ((rf"{year}{month}([0-3]\d)$", r"\1-\2-\3"), (rf"{year}{month}$", r"\1-\2-01")):
            if _all_match(text, form):
                text = pc.replace_substring_regex(text, form, iso)
        if _all_match(text, r"^-?\d{1,18}(\.0*)?$"):
            return pc.replace_substring_regex(text, r"\.0*$", "").cast(pa.int64())
        for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
            with suppress(pa.ArrowInvalid):
                text[:1].cast(kind)  # a cast that fails on every cell is slow
                return text.cast(kind)
    elif not (split := re.match(r"(.+?)[ ,_T-]+%-?[HI]:%M(?!.*%[dmYybB])", date_format)):
        stamps = _each(text, partial(_formatted, date_format))
        _require_read(stamps, fault, f"does not have the form {date_format!r}")
        return pa.array(stamps).cast(pa.timestamp("us", "UTC" if "%z" in date_format else None))

    if date_format is None and _all_match(text, r"^\d{5}(\.\d+)?$"):
        raise fault(0, "looks like a spreadsheet's number for a date; format the column as dates")
    day, clock, zone = pc.extract_regex(text, _PARTS).flatten()
    if date_format is None:
        days = _days(day, fault)
    else:
        days = _each(day, partial(_formatted, split[1] if split else date_format))
        _require_read(days, fault, f"does not have the form {date_format!r}")
    _require_read(clocks := _each(clock, _clock), fault, "has no such time of day")
    return _zoned(days + clocks, zone, fault)


def _all_match(text: Any, pattern: str) -> bool:
    return all(pc.all(pc.match_substring_regex(part, pattern)).as_py() for part in (text[:1], text))


def _each(text: Any, read: _Reader) -> Any:
    coded = text.dictionary_encode()
    values = np.full(len(coded.dictionary), _UNREAD)
    for i, cell in enumerate(coded.dictionary.to_pylist()):
        with suppress(ValueError, OverflowError):
            values[i] = read(cell)
    return values[coded.indices.to_numpy()]


def _require_read(values: Any, fault: Fault, problem: str) -> None:
    if values.min() == _UNREAD:
        raise fault(int(values.argmin()), problem)


def _formatted(date_format: str, cell: str) -> int:
    spelling = date_format.replace("%-", "%").replace("%F", "%Y-%m-%d").replace("%T", "%H:%M:%S")
    try:
        time = datetime.strptime(cell, spelling)
    except re.error:
        raise ValueError(date_format) from None
    return ((time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time) - _EPOCH) // timedelta(microseconds=1)


def _days(text: Any, fault: Fault) -> Any:
    orders = ("ymd",) if _all_match(text, r"^\d{4}") else ("dmy", "mdy", "ymd")
    readings = {order: _each(text, partial(_day, order)) for order in orders}
    whole = {order: days for order, days in readings.items() if days.min() > _UNREAD}
    if not whole:
        _require_read(min(readings.values(), key=lambda days: (days == _UNREAD).sum()), fault, _UNLIKE)
    if "ymd" in whole and len(whole) > 1:  # with two digits for the year, a wrong order scatters the days over decades
        spread = {order: _unevenness(days) for order, days in whole.items()}
        rival = min(spread[order] for order in whole if order != "ymd")
        if spread["ymd"] > 2 * rival:
            del whole["ymd"]
        elif rival > 2 * spread["ymd"]:
            return whole["ymd"]
    (_, first), *others = whole.items()
    for order, days in others:
        if (differs := days != first).any():
            what, example = ("year", "%y-%m-%d") if order == "ymd" else ("month", "%d/%m/%Y")
            problem = f"may have its day or its {what} first; say which with --date-format, such as {example!r}"
            raise fault(int(differs.argmax()), problem)
    return first


def _unevenness(days: Any) -> float:
    """The steps that would fit in the span, for each one that occurs."""
    gaps = np.diff(np.unique(days))
    return float(gaps.mean() / gaps.min()) if len(gaps) else 1.0


def _day(order: str, cell: str) -> int:
    """The first day of a day, week, month, quarter or half year. `order` is of the fields, where they leave a doubt."""
    cell = re.sub(r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$", r"\1", _WEEKDAY.sub("", cell.lower()))  # pandas' weeks
    fields = re.findall(r"[a-z]+|[0-9]+|[^-/., ]", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", cell))
    if len(fields) == 3 and fields[0] in ("w", *_MONTHS_IN):
        fields = [fields[2], *fields[:2]]
    match fields:
        case [year, "w", week, *weekday] if len(year) == 4 and len(weekday) < 2:
            day = date.fromisocalendar(int(year), int(week), int(weekday[0]) if weekday else 1)
        case [year, unit, number] if unit in _MONTHS_IN and len(year) == 4:
            day = date(int(year), _MONTHS_IN[unit] * (int(number) - 1) + 1, 1)
        case [year, month] | [month, year] if not re.fullmatch(r"\d+\.\d", cell):
            year, month = (year, month) if year.isdigit() and len(year) == 4 else (month, year)
            day = date(int(year) if len(year) == 4 else 0, _MONTHS.get(month) or int(month), 1)
        case [first, second, _]:
            if len(first) == 4 and first.isdigit():
                order = "ymd"
            elif first in _MONTHS or second in _MONTHS:
                order = "mdy" if first in _MONTHS else "dmy"
            year, month, number = (fields[order.index(part)] for part in "ymd")
            century = {4: 0, 2: 2000 if year < "69" else 1900}.get(len(year), -(10**4))
            day = date(century + int(year), _MONTHS.get(month) or int(month), int(number))
        case _:
            raise ValueError(cell)
    return (day - _EPOCH.date()).days * _DAY


def _clock(cell: str) -> int:
    half = cell[-2:].lower()
    hour, minute, second = [*map(float, re.findall(r"[\d.]+", cell.replace(",", "."))), 0, 0, 0][:3]
    if half in ("am", "pm"):
        hour = hour % 12 + 12 * (half == "pm") if hour <= 12 else 99
    stamp = int(60 * hour + minute) * _MINUTE + round(second * 10**6)
    if minute >= 60 or second >= 60 or stamp > _DAY:
        raise ValueError(cell)
    return stamp


def _offset(cell: str) -> int:
    if cell in _HOURS_EAST:
        return _HOURS_EAST[cell] * 60 * _MINUTE
    if not (found := re.fullmatch(r"(?:UTC|GMT)?([-+])([01]?\d)(?::?([0-5]\d))?(?: ?[\[(]?[A-Z][\w/]+[\])]?)?", cell)):
        raise ValueError(cell)
    return int(found[1] + "1") * (60 * int(found[2]) + int(found[3] or 0)) * _MINUTE


def _zoned(stamps: Any, zones: Any, fault: Fault) -> Any:
    bare = pc.equal(zones, "").to_numpy(zero_copy_only=False)
    if bare.all():
        return pa.array(stamps).cast(pa.timestamp("us"))
    if bare.any():
        odd = bare if 2 * bare.sum() <= len(bare) else ~bare
        has = "no zone, but other times have one" if odd is bare else "a zone, but other times have none"
        raise fault(int(odd.argmax()), f"has {has}; give all times one way")
    problem = "names its zone, which leaves the time in doubt; write its offset, such as +01:00, or use UTC"
    _require_read(offsets := _each(zones, _offset), fault, problem)
    return pa.array(stamps - offsets).cast(pa.timestamp("us", "UTC"))
