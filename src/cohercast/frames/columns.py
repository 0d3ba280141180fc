"""A frame's columns as NumPy arrays, with errors that name the source, column and row."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple
from unicodedata import normalize

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cohercast._checks import LARGEST_VALUE, Floats, Integers, as_floats
from cohercast.frames import dates, roles
from cohercast.frames.roles import CUTOFF as CUTOFF
from cohercast.frames.roles import ID as ID
from cohercast.frames.roles import TARGET as TARGET
from cohercast.frames.roles import TIME as TIME
from cohercast.frames.roles import Roles

if TYPE_CHECKING:
    from cohercast.hierarchy import Hierarchy

BLOCK = "temporal_id"  # hierarchicalforecast's name for a node of time
_SAMPLE = 500  # cells of text that show what a column holds
PANEL_LIMIT = 2**33  # bytes in one aligned array

WHOLE, LOCAL, ZONED = "whole numbers", "times without a zone", "times with a zone"
_COUNTS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_duration)
Row = int | np.integer[Any]


class Coded(NamedTuple):
    """A column as its distinct values, in order of first appearance, and each row's position among them."""

    codes: NDArray[np.int32]
    distinct: Any

    def label(self, row: Row) -> Any:
        return self.distinct[int(self.codes[row])].as_py()


class Times(NamedTuple):
    """`stamps` has one integer for each distinct value: itself, or its microseconds since 1970."""

    coded: Coded
    stamps: NDArray[np.int64]
    kind: str  # WHOLE, LOCAL or ZONED
    place: Callable[[Row], str]  # of a row, for errors

    def where(self, stamp: Row) -> str:
        """The first row with this stamp, and its time as it was given."""
        row = (self.stamps == stamp)[self.coded.codes].argmax()
        return f"{self.place(row)}: {self.coded.label(row)}"


def encode(array: Any) -> Coded:
    """Null is a value like any other."""
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_dictionary(array.type):  # only the categories that occur
        used = array.indices.dictionary_encode("encode")
        return Coded(used.indices.to_numpy(), _without_views(array.dictionary).take(used.dictionary))
    encoded = _without_views(array).dictionary_encode("encode")
    return Coded(encoded.indices.to_numpy(), encoded.dictionary)


def _without_views(array: Any) -> Any:
    """Arrow cannot take from or filter them."""
    return array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array


def is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


class Frame:
    """Any eager data frame. `lines` gives each row's number in the file that it came from."""

    def __init__(self, native: Any, source: str, lines: Integers | range | None = None) -> None:
        self.pandas = None
        if nw.dependencies.is_pandas_dataframe(native) or nw.dependencies.is_pandas_series(native):
            from cohercast.frames.indexed import PlainFrame

            self.pandas = PlainFrame(native)
            native = self.pandas.table
        elif isinstance(native, pa.Table) and any(map(pa.types.is_string_view, native.schema.types)):
            native = pa.table(list(map(_without_views, native.columns)), native.column_names)
        try:
            table = nw.from_native(native, eager_only=True)
        except TypeError:
            raise TypeError(
                f"{source} must be a pandas, Polars or Arrow table, not {type(native).__name__}; collect a lazy "
                "one first"
            ) from None
        self._aliased = {BLOCK, ID} <= set(table.columns) and roles.NODE not in table.columns
        self._hold(table.with_columns(nw.col(BLOCK).alias(roles.NODE)) if self._aliased else table, source, lines)

    def _hold(self, table: Any, source: str, lines: Integers | range | None) -> None:
        self.table: nw.DataFrame[Any] = table
        self.source, self.lines, self.names = source, lines, list(table.columns)
        self._coded: dict[str, Coded] = {}
        if not len(table):
            raise ValueError(f"{source} has no rows")

    @classmethod
    def of(cls, frame: Any, source: str) -> Frame:
        return frame if isinstance(frame, Frame) else cls(frame, source)

    def derived(self, table: Any, rows: Any = None, source: str | None = None) -> Frame:
        """Of a narwhals table that was made from this one, perhaps from only some `rows`."""
        lines = self.lines
        if rows is not None:
            lines = (np.arange(len(self.table)) if lines is None else np.asarray(lines))[rows]
        frame = Frame.__new__(Frame)
        frame.pandas, frame._aliased = self.pandas, self._aliased
        frame._hold(table, source or self.source, lines)
        return frame

    def as_given(self, result: Any) -> Any:
        """A result with the index and the periods that the caller's frame had."""
        if self._aliased:
            result = nw.from_native(result, eager_only=True).drop(roles.NODE, strict=False).to_native()
        return result if self.pandas is None else self.pandas.restored(result)

    def place(self, column: str, row: Row) -> str:
        return f"{self.source}, column {column!r}, row {row if self.lines is None else self.lines[row]}"

    def column(self, name: str) -> Any:
        if name not in self.names:
            raise ValueError(f"{self.source} has no column {name!r}; it has {shorten(self.names)}")
        return self.table.get_column(name)

    def coded(self, name: str) -> Coded:
        if name not in self._coded:
            self._coded[name] = self._encoded(name)
        return self._coded[name]

    def array(self, name: str) -> Any:
        """In Arrow. Objects that it has no plain type for, or that mix types, become text."""
        try:
            array = self.column(name).to_arrow()
            if not isinstance(array.type, pa.BaseExtensionType) and not pa.types.is_nested(array.type):
                return _without_views(array)
            if getattr(array.type, "extension_name", None) == "pandas.period":  # in an Arrow table
                return pa.array(array.to_pandas().dt.to_timestamp())
        except pa.ArrowException, OverflowError:
            pass
        column = self.column(name)
        cells = zip(column.to_list(), column.is_null().to_list(), strict=True)
        return pa.array([None if absent else str(cell) for cell, absent in cells], pa.string())

    def _encoded(self, name: str) -> Coded:
        array = self.array(name)
        if array.null_count:
            raise ValueError(f"{self.place(name, pc.index(array.is_null(), True).as_py())} is empty")
        codes, distinct = encode(array)
        if name == ID and pa.types.is_floating(distinct.type) and not (distinct.to_numpy() % 1).any():
            distinct = distinct.cast(pa.int64())
        elif name in (TIME, CUTOFF) and is_text(distinct.type):

            def fault(code: int, problem: str) -> ValueError:
                place = self.place(name, int((codes == code).argmax()))
                return ValueError(f"{place} must hold dates, times or whole numbers: '{distinct[code]}' {problem}")

            merged = encode(dates.parse(distinct, None, fault))
            return Coded(merged.codes[codes], merged.distinct)
        return Coded(codes, distinct)

    def numbers(self, name: str, gap: float = np.nan) -> Floats:
        """With NaN for gaps. The value `gap` counts as one too."""
        column = self.column(name)
        plain = column.dtype.is_numeric() and not column.dtype.is_decimal()
        values = np.asarray(column.cast(nw.Float64).to_numpy(), float) if plain else self._spelled_numbers(name)
        if not np.isnan(gap):
            values = np.where(values == gap, np.nan, values)
        if not (np.fmax.reduce(values) <= LARGEST_VALUE and np.fmin.reduce(values) >= -LARGEST_VALUE):
            for row in np.flatnonzero(np.abs(values) > LARGEST_VALUE):
                raise ValueError(f"{self.place(name, row)} holds {values[row]}; leave a missing value empty")
        return values

    def _spelled_numbers(self, name: str) -> Floats:
        """Of decimals, categories, objects or text."""
        codes, distinct = encode(self.array(name))
        values = np.full(len(distinct), np.nan)
        for code, cell in enumerate(distinct.to_pylist()):
            if cell is not None and (text := str(cell).strip()).lower() not in roles.GAPS:
                try:
                    values[code] = float(text)
                except ValueError:
                    place = self.place(name, int((codes == code).argmax()))
                    raise ValueError(f"{place}: {text!r} is not a number") from None
        return np.asarray(values[codes])

    def times(self, name: str) -> Times:
        coded = self.coded(name)
        distinct, kind, place = coded.distinct, coded.distinct.type, partial(self.place, name)
        try:
            if any(test(kind) for test in _COUNTS):
                return Times(coded, distinct.cast(pa.int64()).to_numpy(), WHOLE, place)
            stamps = distinct.cast(pa.timestamp("us", getattr(kind, "tz", None))).cast(pa.int64())
        except pa.ArrowException as error:
            raise ValueError(
                f"{self.source}, column {name!r} must hold dates, times or whole numbers: {error}"
            ) from None
        return Times(coded, stamps.to_numpy(), ZONED if getattr(kind, "tz", None) else LOCAL, place)

    def nodes(self, hierarchy: Hierarchy, require: Iterable[Any]) -> Integers:
        """Each row's position among the hierarchy's nodes."""
        ids, position = self.coded(ID), {str(node): i for i, node in enumerate(hierarchy.nodes)}
        names = [str(name) for name in ids.distinct.to_pylist()]
        for code, name in enumerate(names):
            if name not in position:
                raise ValueError(
                    f"{self.place(ID, int((ids.codes == code).argmax()))}: {name!r} is not in the hierarchy"
                )
        if absent := sorted(set(map(str, require)) - set(names)):
            raise ValueError(f"{self.source} has no rows for {shorten(absent)}, which the hierarchy has")
        return np.array([position[name] for name in names])[ids.codes]

    @cached_property
    def value_columns(self) -> list[str]:
        """Those that hold forecasts or series: the columns of numbers that have no other role."""
        keys = (ID, TIME, CUTOFF, TARGET, *(self.pandas.keys if self.pandas else ()))
        named = (name for name in self.names if name not in keys and not roles.SAVED_INDEX.fullmatch(str(name)))
        return [name for name in named if self._holds_values(name)]

    def _holds_values(self, name: str) -> bool:
        column, counter = self.column(name), roles.COUNTER.fullmatch(str(name))
        if column.dtype.is_numeric():
            return not counter or bool((self.numbers(name) % 1 > 0).any())
        if counter or column.dtype.is_temporal() or column.dtype == nw.Boolean:
            return False
        filled = np.flatnonzero(~column.is_null().to_numpy())
        rows = np.union1d(filled[:_SAMPLE], filled[:: 1 + len(filled) // _SAMPLE])
        cells = column[rows].to_list() if len(rows) else []
        if any(isinstance(cell, Decimal) for cell in cells):
            return True
        texts, series = list(map(str, cells)), self.column(ID)[rows].to_list() if ID in self.names and cells else []
        return roles.are_forecasts(
            texts, lambda: len(set(zip(series or [0] * len(texts), texts, strict=True))) > (len(set(series)) or 1)
        )

    @cached_property
    def roles(self) -> Roles:
        return Roles(self.value_columns)

    def models(self, chosen: Sequence[str] | None, required: bool = True) -> list[str]:
        """The column of each model's point forecasts."""
        if chosen is not None:
            names = [chosen] if isinstance(chosen, str) else chosen
            models = list(dict.fromkeys(name if name in self.names else self.roles.model(name).point for name in names))
        else:
            models = list(self.roles.models)
            if orphans := self.roles.orphan_quantiles:
                problem = (
                    f"{self.source} has the quantiles {shorten(orphans)}, but no mean or median that they belong to"
                )
                if not models:
                    raise ValueError(f"{problem}; add one, or name the columns to use as models")
                warnings.warn(f"{problem}, so they are not used", stacklevel=3)
        if required and not models:
            raise ValueError(f"{self.source} has no column of forecasts; its columns are {shorten(self.names)}")
        return models

    def quantile_columns(self, model: str) -> dict[str, float]:
        """The columns that show the spread of a model's forecasts, each with its quantile."""
        return {name: level for level, name in self.roles.model(model).quantiles.items() if level != 0.5}

    def widest_interval(self, model: str) -> tuple[float, str, str] | None:
        """The level and the two columns of a model's own widest interval, if it has any."""
        own = self.roles.model(model).quantiles
        low = min((level for level in own if level < 0.5 and round(1 - level, 12) in own), default=None)
        return None if low is None else (100 - 200 * low, own[low], own[round(1 - low, 12)])

    def refuse_repeats(self, cells: Integers, size: int, keys: Sequence[str]) -> None:
        """No two rows may fill one cell of an aligned array."""
        filled = np.zeros(size, bool)
        filled[cells] = True
        if np.count_nonzero(filled) < len(cells):
            order = np.argsort(cells, kind="stable")
            repeats = np.sort(order[1:][np.diff(cells[order]) == 0])
            columns = {key: self.coded(key) for key in keys if key in self.names}
            shown = (
                "(" + ", ".join(f"{key} {coded.label(row)}" for key, coded in columns.items()) + ")"
                for row in repeats[:5]
            )
            remedy = "convert local times with daylight saving to UTC, or else " * (TIME in keys or ID not in keys)
            raise ValueError(
                f"{self.place(keys[-1], repeats[0])} repeats an earlier row, as do {len(repeats):,} in all: "
                f"{', '.join(shown)}{', ...' * (len(repeats) > 5)}; {remedy}remove the repeats"
            )

    def scatter(self, name: str, target: Floats, cells: Integers) -> None:
        """Put a column's known values in `target`. Rows that share a cell must agree."""
        values = self.numbers(name)
        rows = (
            np.flatnonzero(~np.isnan(values) & (cells >= 0))
            if np.isnan(values.sum()) or cells.min() < 0
            else slice(None)
        )
        flat, cells, values = target.reshape(-1), cells[rows], values[rows]
        flat[cells] = values
        differs = np.flatnonzero(flat[cells] != values)
        for i in differs[~np.isclose(flat[cells[differs]], values[differs], rtol=1e-6, atol=0)]:
            raise ValueError(
                f"{self.place(name, np.arange(len(self.table))[rows][i])} holds {values[i]:g}, but another row gives "
                f"{flat[cells[i]]:g} for the same series and time"
            )

    def groups(self, by: str) -> Iterator[tuple[Any, Frame, Integers]]:
        """Each value of a column, its rows without that column, and their positions."""
        coded = self.coded(by)
        lines = np.arange(len(self.table)) if self.lines is None else np.asarray(self.lines)
        order = np.argsort(coded.codes, kind="stable")
        table, ends = self.table.drop(by)[order], np.cumsum(np.bincount(coded.codes)).tolist()
        for label, (start, stop) in zip(coded.distinct.to_pylist(), pairwise([0, *ends]), strict=True):
            rows = order[start:stop]
            part = self.derived(table[start:stop], source=f"{self.source} ({by} {label!r})")
            part.lines = lines[rows]
            yield label, part, rows

    def subset(self, keep: NDArray[np.bool_]) -> Frame:
        return self.derived(self._filtered(keep), keep)

    def _filtered(self, keep: NDArray[np.bool_]) -> Any:
        return self.table.filter(nw.new_series("keep", keep, backend=self.table.implementation))

    def with_columns(self, columns: Mapping[str, Floats], keep: NDArray[np.bool_] | None = None) -> Any:
        """The caller's kind of frame, with its rows in their order."""
        table, backend = self.table if keep is None else self._filtered(keep), self.table.implementation
        return table.with_columns(
            *(nw.new_series(name, values, backend=backend) for name, values in columns.items())
        ).to_native()

    def alike(self, table: pa.Table) -> Any:
        """An Arrow table as the caller's kind of frame."""
        return nw.from_arrow(table, backend=self.table.implementation).to_native()


def plain_times(stamps: NDArray[np.int64], kind: str | None) -> NDArray[Any]:
    """As NumPy's times, in UTC if they had a zone, or as the whole numbers that they are."""
    return stamps if kind == WHOLE else stamps.astype("datetime64[us]")


def shorten(names: Sequence[Any]) -> str:
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")


def loosely_spelled(name: str) -> str:
    """The same for names that a slip may have made of one."""
    return normalize("NFKC", name).casefold().strip(" .")


def require_one_kind(*columns: Times) -> None:
    if len(kinds := sorted({times.kind for times in columns})) > 1:
        raise ValueError(f"there are both {' and '.join(kinds)}; give all times one way")


def interval_levels(level: Iterable[float] | float | None) -> list[float]:
    """Percentages, as Nixtla gives them."""
    levels = [] if level is None else sorted(set(np.atleast_1d(np.asarray(level, float)).tolist()))
    if not all(1 <= percent < 100 for percent in levels):
        raise ValueError(f"levels are percentages from 1 to below 100, such as [80, 95]; got {levels}")
    return levels


def interval_quantiles(levels: Sequence[float]) -> dict[str, float]:
    """Each column's suffix and quantile, in Nixtla's order."""
    lower = {f"-lo-{level:g}": (100 - level) / 200 for level in reversed(levels)}
    return lower | {f"-hi-{level:g}": (100 + level) / 200 for level in levels}


def quantile_suffixes(
    level: Iterable[float] | float | None, quantiles: Iterable[float] | float | None
) -> dict[str, float]:
    """Each column's suffix and quantile: the intervals' bounds, then ``-q-2.5`` for the quantile 0.025 and so on."""
    shares = [] if quantiles is None else sorted(set(as_floats("quantiles", quantiles).ravel().tolist()))
    if not all(0 < share < 1 for share in shares):
        raise ValueError(f"quantiles lie strictly between 0 and 1, such as [0.1, 0.9]; got {shares}")
    named = {f"-q-{Decimal(f'{share:.15g}').scaleb(2):f}": share for share in shares}
    return interval_quantiles(interval_levels(level)) | named
