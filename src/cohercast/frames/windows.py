"""Histories, futures and forecasts cut from series, and measured a batch at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from operator import add
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cohercast._checks import Floats, Integers, whole_number
from cohercast.evaluation.instances import OwnDifficulty, measure
from cohercast.evaluation.summary import Summary
from cohercast.evaluation.sums import Sums, series_number, summed
from cohercast.evaluation.tally import numbered
from cohercast.frames import panel
from cohercast.frames.columns import CUTOFF, ID
from cohercast.frames.panel import Cut
from cohercast.frames.timeline import Timeline
from cohercast.predictability.grid import Grid, grid_for
from cohercast.predictability.reference import measure_errors
from cohercast.predictability.results import Scores
from cohercast.predictability.scoring import score_on

_CHUNK = 2**16  # instances whose rows of scores are made at a time
_BATCH_VALUES, _CACHED_VALUES = 2**21, 2**17  # a batch of a summary has a fixed cost to repay, unlike one of scores
_SUMMED_VALUES = 32  # of an instance, and of each model's forecast of it, roughly


class InstanceBatch(NamedTuple):
    """Instances of one shape. Their futures start at the cutoff, and the first `lead` steps were not forecast."""

    instances: Integers
    history: Floats
    actual: Floats
    forecasts: dict[str, NDArray[Any]]
    quantiles: dict[str, dict[float, NDArray[Any]]]
    lead: int


@dataclass
class Windows:
    """Instances in order of cutoff and then of series. Each array of integers has one entry an instance.

    Attributes
    ----------
    names : Arrow array of the series' names
    values, starts : the series end to end, and where each begins
    series, cutoffs, places : each instance's series, its cutoff's tick, and that tick's place in `values`
    leads, horizons : the steps before its first forecast, and up to its last
    longest_history : values that the reference error is fitted to
    training : what the scales of MASE and RMSSE come from, laid out like `values`
    notes : on what was left out
    """

    source: str
    names: Any
    timeline: Timeline | None
    season: int
    values: Floats
    starts: Integers
    series: Integers
    cutoffs: Integers
    places: Integers
    leads: Integers
    horizons: Integers
    actual: Cut
    forecasts: Mapping[str, Cut]
    quantiles: Mapping[str, Mapping[float, Cut]]
    longest_history: int
    training: Floats
    notes: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.series)

    def chunks(self) -> Iterator[Integers]:
        return (np.arange(first, min(first + _CHUNK, len(self))) for first in range(0, len(self), _CHUNK))

    def batches(self, chunk: Integers, for_scores: bool = False) -> Iterator[InstanceBatch]:
        """Histories are as long as what was forecast. In a batch, those with the least behind them come first."""
        leads, horizons = self.leads[chunk], self.horizons[chunk]
        shape, count = numbered(horizons, leads)
        order = np.argsort(shape if for_scores else numbered(shape, self._fitted_lengths(chunk))[0], kind="stable")
        for alike in np.split(order, np.cumsum(np.bincount(shape))[: count - 1]):
            lead, horizon = int(leads[alike[0]]), int(horizons[alike[0]])
            width, summed_width = 2 * horizon - lead, _SUMMED_VALUES * (1 + len(self.forecasts))
            size = max(8, _CACHED_VALUES // width if for_scores else _BATCH_VALUES // (width + summed_width))
            for at in np.array_split(chunk[alike], -(-len(alike) // size)):
                quantiles = {} if for_scores else self.quantiles
                yield InstanceBatch(
                    at,
                    self._histories(at, horizon - lead),
                    self.actual(at, horizon),
                    {name: cut(at, horizon) for name, cut in self.forecasts.items()},
                    {name: {q: cut(at, horizon) for q, cut in cuts.items()} for name, cuts in quantiles.items()},
                    lead,
                )

    def _available(self, at: Integers) -> Integers:
        return np.asarray(self.places[at] + 1 - self.starts[self.series[at]])

    def _histories(self, at: Integers, length: int) -> Floats:
        """With NaN before a series starts."""
        return panel.histories(self.values, self.places[at], self._available(at), length)

    def _fitted_lengths(self, at: Integers) -> Integers:
        """Of the histories that the reference error reads, rounded up to 3 bits so that there are few shapes."""
        available = np.maximum(self._available(at), 32)
        step = 1 << (np.frexp(available)[1].astype(np.intp) - 3)
        rounded = np.minimum(-(-available // step) * step, self.longest_history)
        return np.asarray(np.maximum(rounded, self.horizons[at] - self.leads[at]))

    def _fitted_histories(self, at: Integers, workers: int) -> Iterator[Floats]:
        """For one run of a batch's instances after another, each small enough to stay in cache."""
        lengths = self._fitted_lengths(at)
        for start, stop in pairwise([0, *(1 + np.flatnonzero(np.diff(lengths))), len(at)]):
            length = int(lengths[start])
            size = 8 * workers * max(1, _CACHED_VALUES // (4 * length))
            for first in range(start, stop, size):
                yield self._histories(at[first : min(first + size, stop)], length)

    @cached_property
    def scales(self) -> Floats:
        """(2, instances): of MASE, and of RMSSE before its root, over the whole history however long."""
        return panel.naive_errors(self.training, self.starts, self.season, self.places)

    def summary(
        self,
        chunks: Iterable[Integers],
        difficulty: str | OwnDifficulty,
        strata: int | Iterable[float],
        options: Mapping[str, Any],
    ) -> Summary:
        """Of `chunks()`, which the caller may watch go by. `options` are those of `score`."""
        settings = {**Summary(1, strata, difficulty, self.season).settings, "dated": self._dated}
        own, numbers = difficulty if callable(difficulty) else None, np.array(list(map(series_number, self.labels)))
        workers = whole_number("workers", options.get("workers", 1), most=256)

        def sums_of(batch: InstanceBatch) -> Sums:
            at, history, actual, forecasts, quantiles, lead = batch
            grid, fitted = self._grid(actual.shape[1] - lead, options), self._fitted_histories(at, workers)
            instances = measure(history, actual, forecasts, quantiles, grid, self.season, own, workers, lead, fitted)
            if instances.errors is not None and not grid.difference:
                instances.errors.absolute_scale, instances.errors.squared_scale = self.scales[:, at]
            windows = np.maximum(self.cutoffs[at], 0)
            return summed(instances, settings, windows, numbers[self.series[at]], self._stamps(windows))

        sums = reduce(add, (sums_of(batch) for chunk in chunks for batch in self.batches(chunk)))
        if not sums.means.count("scored"):
            raise ValueError(f"{self.source} has no window with a known actual value, so nothing can be scored")
        names = dict(zip(numbers.tolist(), self.labels, strict=True))
        return Summary.of(replace(sums, names=names, remarks=tuple(self.notes)))

    def table(self, chunk: Integers, options: Mapping[str, Any]) -> pa.Table:
        """One row an instance. Its MSE is over its known values, whether or not it has spectral scores."""
        columns: dict[str, Floats] = {}
        for at, history, actual, forecasts, _, lead in self.batches(chunk, for_scores=True):
            grid, ahead = self._grid(actual.shape[1] - lead, options), {m: f[:, lead:] for m, f in forecasts.items()}
            scores = score_on(grid, history, actual[:, lead:], ahead, -1, options.get("workers", 1))
            _fill_errors(scores, actual, forecasts)
            for name, values in scores.columns().items():
                if name not in columns:
                    columns[name] = np.empty(len(chunk))
                columns[name][at - chunk[0]] = values
        return pa.table({ID: self.names.take(self.series[chunk]), CUTOFF: self.times(self.cutoffs[chunk])} | columns)

    def times(self, ticks: Integers) -> Any:
        """As an Arrow array."""
        return pa.array(ticks) if self.timeline is None else self.timeline.labels(np.maximum(ticks, 0))

    @cached_property
    def labels(self) -> list[str]:
        return [str(name) for name in self.names.to_pylist()]

    @cached_property
    def _dated(self) -> bool:
        return bool(pa.types.is_temporal(self.times(self.cutoffs[:1]).type))

    @cached_property
    def _longest(self) -> int:
        return int((self.horizons - self.leads).max())

    def _stamps(self, ticks: Integers) -> Floats:
        """Whole numbers as they are, and times in microseconds since 1970."""
        times = self.times(ticks)
        return np.asarray((times.cast(pa.timestamp("us")) if self._dated else times).cast(pa.int64()), float)

    def _grid(self, length: int, options: Mapping[str, Any]) -> Grid:
        """The options must suit the longest horizon. Horizons too short for them get no spectra."""
        chosen = {name: value for name, value in options.items() if name != "workers"}
        longest = grid_for(self._longest, **chosen)
        try:
            return grid_for(length, **chosen)
        except ValueError:
            return Grid.without_segments(length, longest.window, longest.bands, longest.difference)


def _fill_errors(scores: Scores, actual: Floats, forecasts: Mapping[str, NDArray[Any]]) -> None:
    """A gap in the history, or in a part of the future, costs only the spectral scores."""
    gaps = np.flatnonzero(np.isnan(scores.variance))
    if len(gaps) and not scores.grid.difference:
        errors = measure_errors(actual[gaps, :0], actual[gaps], {m: f[gaps] for m, f in forecasts.items()}, 1)
        for model, mse in zip(scores.models.values(), errors.squared[:, 0], strict=True):
            model.mse[gaps] = mse
