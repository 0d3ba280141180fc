"""`Summary`: scores and errors accumulated batch by batch, in memory that does not grow with the windows."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cohercast._checks import Floats, Integers, one_of, one_thread, real_number, whole_number
from cohercast._files import replacing
from cohercast._tables import Table, cell
from cohercast.evaluation import blocks, result_json, tables
from cohercast.evaluation.instances import Instances, OwnDifficulty, measure
from cohercast.evaluation.metrics import of_quantiles, shared_levels
from cohercast.evaluation.quantities import key
from cohercast.evaluation.strata import OWN, REFERENCE, SCP, edges_of, stratum_names
from cohercast.evaluation.sums import Sums, require_same, summed
from cohercast.evaluation.tally import STRATUM
from cohercast.predictability import jobs
from cohercast.predictability.grid import Grid, grid_for
from cohercast.predictability.results import SOLE_MODEL, Scores
from cohercast.predictability.scoring import Forecasts

_LAST_WINDOW = 2**62


class Summary:
    """Metrics, predictability, bands, strata and confidence intervals over any number of instances.

    The first axis of every batch is taken as windows in order of time, continuing from the last batch. Any other
    axes but time hold the series.

    Parameters
    ----------
    stride : int, default 1
        Ticks between one window and the next. It says how far windows overlap; for unrelated windows give twice
        the horizon, or more.
    strata : int or list of edges, default 5
        Fixed bins of difficulty. Stratum 0 is the hardest.
    difficulty : "reference", "scp" or callable, default "reference"
        `reference_error` over the future's variance; SCP; or a function of (history, actual), each
        (instances, time), that gives one number an instance, higher where it is harder.
    season : int, default 1
        Ticks in a cycle, for the reference error, MASE and RMSSE.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> summary = Summary(stride=192)
    >>> for _ in range(3):
    ...     history, actual = rng.normal(size=(2, 500, 96))
    ...     summary.update(history, actual, {"zero": 0 * actual, "naive": history})
    >>> summary.counts()["instances"], round(summary.difference("naive", "zero")[0], 1)
    (1500, 1.0)
    """

    def __init__(
        self,
        stride: int = 1,
        strata: int | Iterable[float] = 5,
        difficulty: str | OwnDifficulty = REFERENCE,
        season: int = 1,
    ) -> None:
        self._own = difficulty if callable(difficulty) else None
        kind = OWN if self._own else one_of("difficulty, if not a function,", difficulty, (REFERENCE, SCP))
        edges = edges_of(strata, kind)
        self._asked = {"stride": whole_number("stride", stride), "difficulty": kind, "strata": len(edges) + 1}
        self._asked |= {"edges": edges, "season": whole_number("season", season), "dated": False}
        self._sums: Sums | None = None

    @property
    def settings(self) -> Mapping[str, Any]:
        return self._asked if self._sums is None else self._sums.settings

    @property
    def model_names(self) -> tuple[str, ...]:
        return () if self._sums is None else self._sums.models

    @property
    def stratum_names(self) -> list[str]:
        return stratum_names(self.settings["edges"], self.settings["difficulty"])

    @property
    def sums(self) -> Sums:
        if self._sums is None:
            raise ValueError("this summary is empty; update it first")
        return self._sums

    @classmethod
    def of(cls, sums: Sums) -> Summary:
        summary = cls()
        summary._sums = sums
        return summary

    def update(
        self,
        history: ArrayLike,
        actual: ArrayLike,
        forecast: Forecasts = None,
        axis: int | None = None,
        start: int | None = None,
        quantiles: Mapping[Any, Any] | None = None,
        workers: int = 1,
        **options: Any,
    ) -> None:
        """Measure a batch and add it. `options` are those of `score`. Batches may differ in their lengths of time.

        `start` is the first window's number. `quantiles` maps each model to ``{level: array}``, shaped like
        `actual`; for a sole model give that mapping itself. Memory-mapped and Dask arrays are read a part at a time.
        """
        if self.settings["difficulty"] == OWN and self._own is None:
            raise ValueError("a file does not keep the difficulty function; update a new Summary, and merge the two")
        arrays = {"history": jobs.as_series("history", history), "actual": jobs.as_series("actual", actual)}
        axis = jobs.time_axis(axis, arrays["history"].ndim)
        jobs.require_alike(("history", "actual"), arrays["history"], arrays["actual"], axis)
        forecasts, shape = jobs.named_forecasts(forecast), arrays["actual"].shape
        bounds = _named_quantiles(quantiles or {}, forecasts)
        jobs.require_shape(forecasts | bounds, shape, "that of actual")
        if not shape[axis]:
            raise ValueError(f"actual has shape {shape}, with no values along time, axis {axis}")
        grid = grid_for(min(arrays["history"].shape[axis], shape[axis]), **options)
        every = (*arrays.values(), *forecasts.values(), *bounds.values())
        views = [np.atleast_2d(jobs.time_last(values, axis)) for values in every]
        work = partial(_of_data, dict(self.settings), grid, list(forecasts), list(bounds), self._own, workers)
        try:
            with one_thread(self, "summary"):
                self._absorb(blocks.total(work, views, self._windows(start, len(views[0]))))
        except jobs.Overflow:
            if any(map(jobs.is_lazy, views)):
                raise
            raise jobs.overflow_error(arrays | jobs.labelled(forecasts | bounds)) from None

    def add(self, scores: Scores, differenced: Scores | None = None, start: int | Integers | None = None) -> None:
        """Add scores that exist already, such as a scan's.

        `differenced` is the same instances scored with ``difference=True``. `start` is the first window's number,
        or an array of every window's. Scores hold no data, so they give MSE as the only metric, and a summary that
        begins with them takes its strata from SCP.
        """
        if differenced is not None and differenced.scp.shape != scores.scp.shape:
            raise ValueError(f"differenced has shape {differenced.scp.shape}, but scores {scores.scp.shape}")
        settings = dict(self.settings)
        if self._sums is None and settings["difficulty"] != SCP:
            settings |= {"difficulty": SCP, "edges": edges_of(settings["strata"], SCP)}
        spacing = max(1, scores.stride // settings["stride"])
        scores, differenced = scores.origins_first(), differenced and differenced.origins_first()
        other = scores if scores.grid.difference else differenced
        shares = scores.scp * np.nan if other is None else other.adjusted_share
        every = (np.moveaxis(scores._rows, 0, -1), shares[..., None], scores.noise_floor[..., None])
        views = [np.atleast_2d(values) for values in every]
        work = partial(_of_scores, settings, scores.grid, tuple(scores.models))
        with one_thread(self, "summary"):
            self._absorb(blocks.total(work, views, self._windows(start, len(views[0]), spacing)))

    def merge(self, other: Summary) -> None:
        """Add a summary of the same settings and models, such as another partition's. ``a + b`` makes a new one."""
        if other._sums is not None and self._sums is None:  # it takes on what was left at its default
            asked = {name: value for name, value in self._asked.items() if value != Summary()._asked[name]}
            require_same({"segments": {}, **asked}, other.settings)
        with one_thread(self, "summary"):
            self._absorb(other._sums)

    def __add__(self, other: Summary) -> Summary:
        result = copy.copy(self)
        result.merge(other)
        return result

    def counts(self) -> dict[str, int]:
        """All instances; those with a gap in the history or the future; and those with a flat future or history."""
        return tables.counts(self.sums)

    def notes(self) -> list[str]:
        """Sentences on what the tables leave out, and why."""
        return list(tables.notes(self.sums))

    def overall(self, level: float = 0.95) -> Table:
        """Mean scores with confidence intervals. `differenced_share` is the adjusted share of the differences."""
        return tables.overall(self.sums, _confidence(level))

    def metrics(self) -> Table:
        """Each model's MSE, MAE, RMSE, MASE, RMSSE and WAPE, and from quantiles pinball loss, WIS and coverage.

        Each is a mean over the instances that all models forecast. `relative_mse` is the geometric mean of MSE over
        the reference error.
        """
        return tables.metrics(self.sums)

    def models(self, level: float = 0.95) -> Table:
        """Each model's MSE and spectral scores, on the instances that all models forecast.

        `lur` is a mean of ratios. `nmse`, `pooled_lur` and `removed_share` are ratios of sums.
        """
        return tables.models(self.sums, _confidence(level))

    def bands(self) -> Table:
        """Each band's share of energy, and each model's LUR and error there; then its error in the future's level."""
        return tables.bands(self.sums)

    def strata(self, difficulty: str | None = None) -> Table:
        """Each model's errors in each stratum that has instances, hardest first. "scp" gives those of SCP instead."""
        own = self.settings["difficulty"]
        return tables.by_stratum(self.sums, one_of("difficulty", difficulty or own, (own, SCP)) == SCP)

    def series(self) -> Table:
        """Each model's MSE on each series, worst first by its ratio to the reference error."""
        return tables.by_series(self.sums)

    def correlations(self) -> Table:
        """Spearman's correlations, on up to 4,096 instances: of SCP with NMSE, of the bound with MSE, of variance
        alone with MSE as a yardstick, and of the reference error over variance with NMSE."""
        return tables.correlations(self.sums)

    def difference(
        self, first: str, second: str, score: str = "mse", stratum: int | None = None, level: float = 0.95
    ) -> tuple[float, float, float]:
        """(estimate, lower, upper) of one model's metric, "nmse" or "lur" less another's, where both have forecasts.

        `stratum` keeps one bin of difficulty, 0 being the hardest.
        """
        for model in (first, second):
            if model not in self.model_names:
                raise ValueError(f"there is no model {model!r}; the models are {list(self.model_names)}")
        held = [name for name in tables.metric_names(self.sums) if name != "relative_mse"]
        one_of("score", score, (*held, "nmse", "lur"))
        means, (a, b) = self.sums.means, map(self.model_names.index, (first, second))
        counted = "mse" if score == "nmse" else score
        rows = means.pair(key(a, counted))[1] == means.pair(key(b, counted))[1]
        # Equal counts may be of different instances, unless they are all of them.
        rows &= self.sums.complete(means, score) | (
            means.pair(key(a, "pinball" if of_quantiles(score) else "mse"))[1] == means.pair("scored")[1]
        )
        if stratum is not None:
            rows &= means.keys[STRATUM] == whole_number("stratum", stratum, 0, self.settings["strata"] - 1)
        return tables.interval(self.sums, rows, _confidence(level), key(a, score), key(b, score))

    def to_frame(self, backend: str = "pandas") -> Any:
        """`models` as a frame, or `overall` if there are none."""
        return (self.models() if self.model_names else self.overall()).to_frame(backend)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON: the tables, and the sums that `load`, `merge` and `compare` need."""
        names = ("overall", "metrics", "models", "bands", "strata", "correlations")
        shown = {"counts": self.counts(), "notes": self.notes()} | {
            name: getattr(self, name)().rows() for name in names
        }
        text = result_json.encode(self.sums, shown)
        with replacing(path) as scratch:
            scratch.write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Summary:
        return cls.of(result_json.decode(Path(path)))

    def __repr__(self) -> str:
        if self._sums is None:
            return "Summary(empty)"
        counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in self.counts().items())
        shown = ("model", "mse", "mse_lower", "mse_upper", "nmse", "pooled_lur", "removed_share", "under_bound")
        overall = Table.from_rows([row for row in self.overall().rows() if not np.isnan(row["mean"])])
        bands = Table.from_rows([row for row in self.bands().rows() if self.sums.means.count("scp")])
        parts = {
            "How predictable the data is": overall,
            "Errors": self.metrics(),
            "Signal used": Table.from_rows(self.models().rows(), shown),
            "Rank correlations of each measure with the error": self.correlations(),
            "By band of frequencies": bands,
            "By difficulty": self.strata(),
        }
        printed = {title: tables.for_reading(table) for title, table in parts.items()}
        head = "\n".join([f"Windows of {self.settings['horizon']}: {counts}", *map(cell, self.notes())])
        body = (f"{title}:\n{table!r}" for title, table in printed.items() if len(table) and len(table.columns) > 1)
        return "\n\n".join([head, *body])

    def _absorb(self, sums: Sums | None) -> None:
        if sums is not None:
            self._sums = sums if self._sums is None else self._sums + sums

    def _windows(self, start: int | Integers | None, count: int, spacing: int = 1) -> Integers:
        first = np.asarray((0 if self._sums is None else self._sums.windows) if start is None else start)
        whole = first.dtype.kind in "iu" and first.shape in ((), (count,))
        if not whole or first.min(initial=0) < 0 or int(first.max(initial=0)) + spacing * count > _LAST_WINDOW:
            raise ValueError(
                f"start must be a window's number, from 0 to 2**62, or one for each of the {count} windows"
            )
        return first.astype(np.intp) + (0 if first.ndim else spacing * np.arange(count))


def _confidence(level: float) -> float:
    return real_number("level", level, 0.5, 1 - 1e-9)


def _named_quantiles(quantiles: Mapping[Any, Any], forecasts: dict[str, Any]) -> dict[Any, Any]:
    """Arrays by (model, level). A model that has only quantiles gets its median as its entry in `forecasts`."""
    if not isinstance(quantiles, Mapping):
        raise TypeError(f"quantiles must map levels to arrays, or models to such mappings; got {type(quantiles)}")
    if not all(isinstance(bounds, Mapping) for bounds in quantiles.values()):
        quantiles = {next(iter(forecasts)) if len(forecasts) == 1 else SOLE_MODEL: quantiles}
    given = {
        model: {
            round(real_number("a quantile's level", level, 1e-9, 1 - 1e-9), 12): jobs.as_series(f"quantile {level}", v)
            for level, v in bounds.items()
        }
        for model, bounds in quantiles.items()
        if bounds
    }
    for model, bounds in given.items():
        if model not in forecasts and 0.5 not in bounds:
            raise ValueError(f"there are quantiles of {model!r}, but neither its forecast nor its median")
        forecasts.setdefault(model, bounds.get(0.5))
    return {(model, level): given[model][level] for level in shared_levels(given) for model in given}


def _of_data(
    settings: Mapping[str, Any],
    grid: Grid,
    models: list[str],
    bounds: list[tuple[str, float]],
    own: OwnDifficulty | None,
    workers: int,
    arrays: list[NDArray[Any]],
    windows: Integers,
    series: Integers,
) -> Sums:
    history, actual, *rest = arrays
    quantiles: dict[str, dict[float, Floats]] = {}
    for (model, level), values in zip(bounds, rest[len(models) :], strict=True):
        quantiles.setdefault(model, {})[level] = values
    forecasts = dict(zip(models, rest, strict=False))
    instances = measure(history, actual, forecasts, quantiles, grid, settings["season"], own, workers)
    instances.blank_those_with_gaps()
    return summed(instances, settings, windows, series)


def _of_scores(
    settings: Mapping[str, Any],
    grid: Grid,
    models: tuple[str, ...],
    arrays: list[Floats],
    windows: Integers,
    series: Integers,
) -> Sums:
    rows, (shares,), (floors,) = (values.reshape(-1, values.shape[-1]).T for values in arrays)
    instances = Instances(Scores(rows, grid, models, floors), shares, grid.length + grid.difference)
    return summed(instances, settings, windows, series)
