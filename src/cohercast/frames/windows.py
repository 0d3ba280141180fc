"""Histories, futures and forecasts cut from frames, and scored a batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cohercast._checks import Floats, Integers, refuse_dense, whole_number
from cohercast.evaluation.summary import beside_differenced
from cohercast.frames.aggregation import panels
from cohercast.frames.columns import CUTOFF, ID, PANEL_LIMIT, TARGET, TIME, Frame
from cohercast.frames.timeline import Timeline
from cohercast.predictability.results import Scores
from cohercast.predictability.scoring import scan, score

_BATCH = 2**17  # instances


class Batch(NamedTuple):
    """`cutoffs` has a tick for each entry of the scores' first axis, and `series` a number for each instance."""

    scores: Scores
    differenced: Scores | None
    cutoffs: Integers
    series: Integers


class Windows(ABC):
    names: Any  # Arrow array of the series' names
    timeline: Timeline | None
    count: int  # along the first axis
    width: int  # instances in each of those

    def batches(self, options: Mapping[str, Any], differenced: bool) -> Iterator[Batch]:
        step, any_scored = max(1, _BATCH // self.width), False
        for first in range(0, self.count, step):
            part = slice(first, min(first + step, self.count))
            scores = self._score(part, True, options)
            other = None
            if differenced:
                other = beside_differenced(
                    scores, lambda part=part, **changed: self._score(part, False, changed), options
                )
            any_scored |= not np.isnan(scores.variance).all()
            yield Batch(scores, other, *self._keys(part))
        if not any_scored:
            raise ValueError(
                "every window has a gap, so nothing can be scored; all series must share evenly spaced times, and "
                "with cutoffs each needs a horizon of history, which a separate table of series can give"
            )

    def table(self, batch: Batch) -> pa.Table:
        """One row an instance."""
        ticks = np.repeat(batch.cutoffs, self.width)
        keys = {
            ID: self.names.take(batch.series.ravel()),
            CUTOFF: ticks if self.timeline is None else self.timeline.labels(ticks),
        }
        return pa.table(keys | {name: np.ravel(values) for name, values in batch.scores.columns().items()})

    @abstractmethod
    def _score(self, part: slice, with_models: bool, options: Mapping[str, Any]) -> Scores: ...

    @abstractmethod
    def _keys(self, part: slice) -> tuple[Integers, Integers]: ...


class EveryOrigin(Windows):
    """Series of (ticks, series), with forecasts of (origins, horizon, series)."""

    def __init__(
        self,
        values: NDArray[Any],
        horizon: int,
        forecasts: Mapping[str, NDArray[Any]],
        stride: int,
        names: Any,
        timeline: Timeline | None,
    ) -> None:
        self._values, self._horizon, self._stride = values, horizon, whole_number("stride", stride)
        self._forecasts = {name: windows[::stride] for name, windows in forecasts.items()}
        self.names, self.timeline = names, timeline
        self.count, self.width = (len(values) - 2 * horizon) // stride + 1, values.shape[1]

    @classmethod
    def of_series(
        cls,
        values: Floats,
        horizon: int | None,
        forecasts: Mapping[str, Floats],
        stride: int,
        names: Any,
        timeline: Timeline,
        source: str,
    ) -> "EveryOrigin":
        """From forecasts that are series themselves, one value a time."""
        if horizon is None:
            raise ValueError(f"{source} has no cutoff column, so give horizon: the ticks in each history and future")
        if len(values) < 2 * whole_number("horizon", horizon):
            raise ValueError(
                f"{source} spans {len(values)} times, but a history and a future of {horizon} need {2 * horizon}"
            )
        windows = {
            name: sliding_window_view(series[horizon:], horizon, axis=0).swapaxes(1, 2)
            for name, series in forecasts.items()
        }
        return cls(values, horizon, windows, stride, names, timeline)

    def _score(self, part: slice, with_models: bool, options: Mapping[str, Any]) -> Scores:
        values = self._values[part.start * self._stride : (part.stop - 1) * self._stride + 2 * self._horizon]
        forecasts = {name: windows[part] for name, windows in self._forecasts.items() if with_models}
        return scan(values, self._horizon, forecasts, stride=self._stride, **options)

    def _keys(self, part: slice) -> tuple[Integers, Integers]:
        origins = np.arange(part.start, part.stop)
        return self._horizon - 1 + self._stride * origins, np.tile(np.arange(self.width), (len(origins), 1))


class AtCutoffs(Windows):
    """One instance for each series and cutoff of a cross-validation frame, in order of cutoff."""

    width = 1

    def __init__(self, frame: Frame, series: Frame | None, models: Sequence[str], freq: Any) -> None:
        ids, times, cutoffs = frame.coded(ID), frame.times(TIME), frame.times(CUTOFF)
        past_times = None if series is None else series.times(TIME)
        self.timeline = timeline = Timeline(
            times, cutoffs, *([] if past_times is None else [past_times]), freq=freq, forecasts=series is None
        )
        order = np.argsort([str(name) for name in ids.distinct.to_pylist()])
        self.names, number, count = ids.distinct.take(order), np.argsort(order)[ids.codes], len(order)
        due, issued = timeline.positions(times), timeline.positions(cutoffs)
        for row in np.flatnonzero(due <= issued):
            raise ValueError(f"{frame.place(TIME, row)}: {times.coded.label(row)} is not after its cutoff")
        ahead, pair = due - issued, issued * count + number
        refuse_dense(
            f"{count:,} series over {timeline.length:,} times",
            3 * count * timeline.length,
            "split the frame",
            PANEL_LIMIT,
        )
        occurs = np.zeros(timeline.length * count, bool)
        occurs[pair] = True
        self._cutoffs, self._series = np.divmod(np.flatnonzero(occurs), count)
        self.count, instance, longest = len(self._cutoffs), (np.cumsum(occurs) - 1)[pair], int(ahead.max())
        refuse_dense(f"{self.count:,} windows of {longest:,}", self.count * longest, "split the frame", PANEL_LIMIT)
        cells = instance * longest + (ahead - 1)
        frame.refuse_repeats(cells, self.count * longest, [ID, CUTOFF, TIME])
        # The future is the span of horizons that most windows have, which need not start at 1.
        common = np.flatnonzero(2 * np.bincount(ahead - 1) >= np.bincount(ahead).max())
        self._ahead = slice(common[0], common[-1] + 1)
        self._forecasts = {}
        for model in models:
            windows = np.full((self.count, longest), np.nan)
            windows.reshape(-1)[cells] = frame.numbers(model)
            self._forecasts[str(model)] = windows[:, self._ahead]

        horizon = self._ahead.stop - self._ahead.start
        span = timeline.length + horizon + longest
        values = np.full((count, span), np.nan)  # with room for windows that run off either end
        if series is not None and past_times is not None:
            past_ids, position = series.coded(ID), {str(name): i for i, name in enumerate(self.names.to_pylist())}
            numbers = np.array([position.get(str(name), -1) for name in past_ids.distinct.to_pylist()])
            for absent in np.setdiff1d(np.arange(count), numbers):
                raise ValueError(f"{series.source} has no rows for {self.names[absent].as_py()!r}")
            series.scatter(TARGET, values, numbers[past_ids.codes] * span + timeline.positions(past_times) + horizon)
        if series is None or TARGET in frame.names:
            frame.scatter(TARGET, values, number * span + due + horizon)
        self._windows = sliding_window_view(values, horizon, axis=1)

    def _score(self, part: slice, with_models: bool, options: Mapping[str, Any]) -> Scores:
        series, starts = self._series[part], self._cutoffs[part] + 1
        history, actual = self._windows[series, starts], self._windows[series, starts + self._ahead.stop]
        return score(history, actual, {name: f[part] for name, f in self._forecasts.items() if with_models}, **options)

    def _keys(self, part: slice) -> tuple[Integers, Integers]:
        return self._cutoffs[part], self._series[part]


def of_long(
    frame: Frame, series: Frame | None, models: Sequence[str] | None, horizon: int | None, stride: int, freq: Any
) -> Windows:
    chosen = frame.models(models, required=False)
    if CUTOFF in frame.names:
        if horizon is not None or stride != 1:
            raise ValueError(
                f"{frame.source} has a cutoff column, which gives the windows; leave horizon and stride out"
            )
        return AtCutoffs(frame, series, chosen, freq)
    if series is not None:
        raise ValueError(
            f"{frame.source} has no cutoff column, so its histories come from its own {TARGET!r}; leave series out"
        )
    ids, times = frame.coded(ID), frame.times(TIME)
    timeline, order = Timeline(times, freq=freq), np.argsort([str(name) for name in ids.distinct.to_pylist()])
    values, *forecasts = panels(
        frame, [TARGET, *chosen], timeline.positions(times), np.argsort(order)[ids.codes], [ID, TIME]
    )
    named = dict(zip(map(str, chosen), forecasts, strict=True))
    return EveryOrigin.of_series(values, horizon, named, stride, ids.distinct.take(order), timeline, frame.source)


def of_wide(
    frame: Frame, time: str, actual: str, forecasts: Sequence[str], horizon: int | None, stride: int, freq: Any
) -> Windows:
    """`actual` and `forecasts` are the prefixes of the columns that hold each."""
    others = tuple(prefix for prefix in forecasts if not actual.startswith(prefix))
    columns = [name for name in frame.models(None, required=False) + [TARGET] * (TARGET in frame.names) if name != time]
    names = sorted(name[len(actual) :] for name in columns if name.startswith(actual) and not name.startswith(others))
    if not names:
        raise ValueError(f"{frame.source} has no column of numbers" + f" that starts with {actual!r}" * bool(actual))
    times = frame.times(time)
    timeline = Timeline(times, freq=freq)
    ticks, wanted = timeline.positions(times), [prefix + name for prefix in (actual, *forecasts) for name in names]
    values, *predicted = np.hsplit(np.hstack(panels(frame, wanted, ticks, 0 * ticks, [time])), 1 + len(forecasts))
    named = {prefix.strip("_-. ") or prefix: series for prefix, series in zip(forecasts, predicted, strict=True)}
    return EveryOrigin.of_series(values, horizon, named, stride, pa.array(names), timeline, frame.source)
