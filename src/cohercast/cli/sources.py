"""The tasks that `cohercast score` finds in its files and folders."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa

from cohercast.cli import shared
from cohercast.evaluation.summary import Summary
from cohercast.frames import hubverse, origins, tslib
from cohercast.frames.columns import CUTOFF, ID, TARGET, TIME, Frame
from cohercast.frames.scoring import windows_of
from cohercast.frames.windows import Windows
from cohercast.io import reading

_PREFIXES = ("actual_prefix", "forecast_prefix")


@dataclass(frozen=True)
class Sources:
    """The options that say how files become windows."""

    dialect: reading.Dialect
    horizon: int | None
    stride: int
    season: int | None
    freq: str | None
    series: Sequence[Path]
    models: Sequence[str]
    actual_prefix: str
    forecast_prefix: Sequence[str]
    remarks: list[str] = field(default_factory=list, init=False)

    def tasks(self, paths: Sequence[Path]) -> Iterator[tuple[str, Windows | Summary]]:
        """A table or a saved result is one task. Result folders together are one, as is each target of hub files."""
        if any((path / tslib.PREDICTED).exists() for path in paths):
            self._refuse("is for tables, not result folders", "horizon", "series", "freq", "models", *_PREFIXES)
            yield paths[0].name, tslib.of_folders(paths, self.stride, self.season)
            return
        paths = [file for path in paths for file in hubverse.files_in(path)]
        if all(path.suffix.lower() == ".json" for path in paths):
            self._refuse(
                "is for tables, not saved results", "horizon", "series", "freq", "season", "models", *_PREFIXES
            )
        if len(self.series) not in (0, 1, len(paths)):
            raise ValueError(f"give --series once, or once for each of the {len(paths)} files in their order")
        names = [path.name.removesuffix(".gz").rpartition(".")[0] or path.name for path in paths]
        names, hub = names if len(set(names)) == len(names) else list(map(str, paths)), {}
        for i, (name, path) in enumerate(zip(names, paths, strict=True)):
            if path.suffix.lower() == ".json":
                yield name, Summary.load(path)
            elif hubverse.MARK in (frame := self._read(path)).names:
                hub[path] = frame
            else:
                yield name, self._of_table(frame, self._series(i))
        if hub:
            yield from self._of_hub(hub)

    def _of_hub(self, files: Mapping[Path, Frame]) -> Iterator[tuple[str, Windows]]:
        self._refuse("is not for hubverse files", *_PREFIXES)
        if len(self.series) != 1 or (truth := self._series(0)) is None:
            raise ValueError("hubverse files hold no outcomes; give the hub's target data with one --series")
        for target, frame, known, notes in hubverse.tasks(files, truth, self.dialect.date_format):
            windows = self._of_table(frame, known)
            windows.notes = notes
            yield target, windows

    def _of_table(self, frame: Frame, series: Frame | None) -> Windows:
        if ID not in frame.names and CUTOFF in frame.names:  # one series
            frame, series = _named(frame), series and _named(series)
        if ID in frame.names:
            self._refuse(f"is for wide tables, and {frame.source} has a {ID} column", *_PREFIXES)
            series = series if series is None or ID in series.names else _melted(series)
            if not self.models:
                self.remarks.append(shared.columns_used(frame, "models", frame.roles.models) or "no models")
            return windows_of(frame, series, self.models or None, self.horizon, self.stride, self.season, self.freq)
        self._refuse(f"is for long tables, and {frame.source} has no {ID} column", "series")
        time, target = _time_column(frame), next((c for c, name in self.dialect.names.items() if name == TARGET), None)
        if target or ({TIME, TARGET} <= set(frame.names) and not self.actual_prefix and not self.forecast_prefix):
            self._refuse("cannot go with --target-column", *_PREFIXES)
            long = frame.derived(frame.table.rename({time: TIME}).with_columns(nw.lit(target or TARGET).alias(ID)))
            return self._of_table(long, None)
        self._refuse(f"needs a {ID} column or --target-column, and {frame.source} has neither", "models")
        actual, forecasts = origins.by_prefix(frame, time, self.actual_prefix, self.forecast_prefix)
        used = [*actual.values(), *(name for names in forecasts.values() for name in names)]
        self.remarks.append(shared.columns_used(frame, "series", sorted(used)))
        return origins.of_wide(frame, time, actual, forecasts, self.horizon, self.stride, self.season, self.freq)

    def _series(self, index: int) -> Frame | None:
        return self._read(self.series[index % len(self.series)]) if self.series else None

    def _read(self, path: Path) -> Frame:
        return reading.read(path, replace(self.dialect, aliases=hubverse.aliases, texts=hubverse.TEXTS))

    def _refuse(self, reason: str, *names: str) -> None:
        shared.refuse_options(reason, **{"model" if name == "models" else name: getattr(self, name) for name in names})


def _time_column(frame: Frame) -> str:
    dated = [name for name, dtype in frame.table.schema.items() if dtype.is_temporal()]
    return str(TIME if TIME in frame.names else (dated or frame.names)[0])


def _named(frame: Frame) -> Frame:
    return Frame(frame.table.with_columns(nw.lit(TARGET).alias(ID)).to_native(), frame.source, frame.lines)


def _melted(frame: Frame) -> Frame:
    """A wide table of series as a long one."""
    time = _time_column(frame)
    columns, times = origins.by_prefix(frame, time, "", ())[0], frame.coded(time)
    series, row = np.divmod(np.arange(len(columns) * len(times.codes)), len(times.codes))
    table = {ID: pa.array(list(columns)).take(series), TIME: times.distinct.take(times.codes[row])}
    table[TARGET] = np.concatenate([frame.numbers(name) for name in columns])
    return Frame(pa.table(table), frame.source, row if frame.lines is None else np.asarray(frame.lines)[row])
