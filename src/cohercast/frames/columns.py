"""A frame's columns as NumPy arrays, with errors that name the source, column and row."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cohercast._checks import Floats, Integers, as_floats
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.residuals import LARGEST_VALUE

ID, TIME, CUTOFF, TARGET = "unique_id", "ds", "cutoff", "y"
_NOT_A_MODEL = re.compile(r"-(lo|hi|q)-\d+(\.\d+)?$|^__index_level_")
PANEL_LIMIT = 2**33  # bytes in one aligned array

WHOLE, LOCAL, ZONED = "whole numbers", "times without a zone", "times with a zone"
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
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_dictionary(array.type):  # only the categories that occur
        used = array.indices.dictionary_encode()
        return Coded(used.indices.to_numpy(), array.dictionary.take(used.dictionary))
    encoded = array.dictionary_encode()
    return Coded(encoded.indices.to_numpy(), encoded.dictionary)


class Frame:
    """Any eager data frame. `lines` gives each row's number in the file that it came from."""

    def __init__(self, native: Any, source: str, lines: Integers | range | None = None) -> None:
        try:
            self.table = nw.from_native(
                native.infer_objects() if hasattr(native, "infer_objects") else native, eager_only=True
            )
        except TypeError:
            raise TypeError(
                f"{source} must be a pandas, Polars or Arrow table, not {type(native).__name__}; collect a lazy "
                "one first"
            ) from None
        self.source, self.lines, self.names = source, lines, list(self.table.columns)
        self._coded: dict[str, Coded] = {}
        if not len(self.table):
            raise ValueError(f"{source} has no rows")

    @classmethod
    def of(cls, frame: Any, source: str) -> "Frame":
        return frame if isinstance(frame, Frame) else cls(frame, source)

    def place(self, column: str, row: Row) -> str:
        return f"{self.source}, column {column!r}, row {row if self.lines is None else self.lines[row]}"

    def column(self, name: str) -> Any:
        if name not in self.names:
            raise ValueError(
                f"{self.source} has no column {name!r}; apart from any index, it has {shorten(self.names)}"
            )
        return self.table.get_column(name)

    def coded(self, name: str) -> Coded:
        if name not in self._coded:
            self._coded[name] = self._encoded(name)
        return self._coded[name]

    def _encoded(self, name: str) -> Coded:
        try:
            array = self.column(name).to_arrow()
        except pa.ArrowException:
            raise ValueError(f"{self.source}, column {name!r} mixes values of different types") from None
        if isinstance(array.type, pa.BaseExtensionType):
            raise ValueError(
                f"{self.source}, column {name!r} holds {array.type}; convert periods with .dt.to_timestamp()"
            )
        if array.null_count:
            raise ValueError(f"{self.place(name, pc.index(array.is_null(), True).as_py())} is empty")
        return encode(array)

    def numbers(self, name: str) -> Floats:
        """With NaN for gaps."""
        column = self.column(name)
        if not column.dtype.is_numeric() and column.null_count() < len(column):
            raise ValueError(f"{self.source}, column {name!r} holds {column.dtype}, not numbers")
        values = np.asarray(column.cast(nw.Float64).to_numpy(), float)
        if not (np.fmax.reduce(values) <= LARGEST_VALUE and np.fmin.reduce(values) >= -LARGEST_VALUE):
            for row in np.flatnonzero(np.abs(values) > LARGEST_VALUE):
                raise ValueError(f"{self.place(name, row)} holds {values[row]}; leave a missing value empty")
        return values

    def times(self, name: str) -> Times:
        coded = self.coded(name)
        distinct, kind, place = coded.distinct, coded.distinct.type, partial(self.place, name)
        try:
            if pa.types.is_integer(kind) or pa.types.is_floating(kind):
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

    def models(self, chosen: Sequence[str] | None, required: bool = True) -> list[str]:
        """The columns of point forecasts: every numeric one that has no other meaning."""
        if chosen is not None:
            models = list(dict.fromkeys([chosen] if isinstance(chosen, str) else chosen))
        else:
            numeric = (name for name, dtype in self.table.schema.items() if dtype.is_numeric())
            models = [
                name
                for name in numeric
                if name not in (ID, TIME, CUTOFF, TARGET) and not _NOT_A_MODEL.search(str(name))
            ]
        if required and not models:
            raise ValueError(f"{self.source} has no column of forecasts; its columns are {shorten(self.names)}")
        return models

    def widest_interval(self, model: str) -> tuple[float, str, str] | None:
        """The level and the two columns of a model's own widest interval, if it has any."""
        lower = re.compile(rf"{re.escape(str(model))}-lo-([1-9]\d?(\.\d+)?)")
        found = filter(None, (lower.fullmatch(str(name)) for name in self.names))
        intervals = ((float(match[1]), match[0], f"{model}-hi-{match[1]}") for match in found)
        return max((interval for interval in intervals if interval[2] in self.names), default=None)

    def quantile_columns(self, model: str) -> dict[str, float]:
        """The columns that bound a model's own intervals, each with its quantile."""
        bound = re.compile(rf"{re.escape(str(model))}-(lo|hi)-([1-9]\d?(\.\d+)?)")
        found = filter(None, (bound.fullmatch(str(name)) for name in self.names))
        return {match[0]: (100 + float(match[2]) * (1 if match[1] == "hi" else -1)) / 200 for match in found}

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

    def groups(self, by: str) -> Iterator[tuple[Any, "Frame", Integers]]:
        """Each value of a column, its rows without that column, and their positions."""
        coded, lines = self.coded(by), np.arange(len(self.table)) if self.lines is None else np.asarray(self.lines)
        order = np.argsort(coded.codes, kind="stable")
        table, ends = self.table.drop(by)[order], np.cumsum(np.bincount(coded.codes)).tolist()
        for label, (start, stop) in zip(coded.distinct.to_pylist(), pairwise([0, *ends]), strict=True):
            rows = order[start:stop]
            yield label, Frame(table[start:stop].to_native(), f"{self.source} ({by} {label!r})", lines[rows]), rows

    def subset(self, keep: NDArray[np.bool_]) -> "Frame":
        lines = np.arange(len(keep)) if self.lines is None else np.asarray(self.lines)
        return Frame(self._filtered(keep).to_native(), self.source, lines[keep])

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
