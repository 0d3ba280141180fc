"""Batch reconciliation of a long frame."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from cohercast._checks import Floats, Integers, refuse_dense
from cohercast.frames import hierarchies
from cohercast.frames.columns import (
    CUTOFF,
    ID,
    PANEL_LIMIT,
    TARGET,
    TIME,
    Frame,
    Row,
    quantile_suffixes,
    require_one_kind,
)
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.batch.proportions import RULES
from cohercast.reconciliation.batch.reconciler import NEED_RESIDUALS, fit
from cohercast.reconciliation.forecast import Forecast, gaussian


class Aligned:
    """A long frame as (rows, nodes), with one row for each cutoff and time, in that order."""

    def __init__(self, frame: Frame, hierarchy: Hierarchy) -> None:
        self.frame, self.times = frame, frame.times(TIME)
        self.cutoffs = frame.times(CUTOFF) if CUTOFF in frame.names else None
        stamps, key = np.sort(self.times.stamps), np.argsort(np.argsort(self.times.stamps))[self.times.coded.codes]
        self.time, self.cutoff, row = stamps, None, key
        if self.cutoffs is not None:
            require_one_kind(self.times, self.cutoffs)
            cutoffs = np.sort(self.cutoffs.stamps)
            key += np.searchsorted(cutoffs, self.cutoffs.stamps)[self.cutoffs.coded.codes] * len(stamps)
            pairs, row = np.unique(key, return_inverse=True)
            self.time, self.cutoff = stamps[pairs % len(stamps)], cutoffs[pairs // len(stamps)]
        self.shape = (len(self.time), len(hierarchy.nodes))
        refuse_dense(f"{frame.source}, aligned,", self.shape[0] * self.shape[1], "split it", PANEL_LIMIT)
        self.cells = row * self.shape[1] + frame.nodes(hierarchy, hierarchy.nodes)
        frame.refuse_repeats(self.cells, self.shape[0] * self.shape[1], [ID, CUTOFF, TIME])

    def values(self, column: str) -> Floats:
        array = np.full(self.shape, np.nan)
        array.reshape(-1)[self.cells] = self.frame.numbers(column)
        return array

    def stated_variance(self, model: str) -> Floats:
        """What a model's own intervals imply if they are Gaussian; NaN where it has none, or none of any width."""
        if (interval := self.frame.widest_interval(model)) is None:
            return np.broadcast_to(np.nan, self.shape)
        level, lower, upper = interval
        deviation = (self.values(upper) - self.values(lower)) / (2 * NormalDist().inv_cdf(0.5 + level / 200))
        return np.where(deviation > 0, deviation**2, np.nan)

    def label(self, row: Row, column: str) -> Any:
        return self.frame.coded(column).label(int((self.cells // self.shape[1] == row).argmax()))


def reconcile(
    frame: Any,
    S_df: Any,
    tags: hierarchies.Tags = None,
    method: str = "mint_shrink",
    fitted: Any = None,
    level: Iterable[float] | None = None,
    models: Sequence[str] | None = None,
    middle_level: str | None = None,
    *,
    quantiles: Iterable[float] | None = None,
    **options: Any,
) -> Any:
    """Add a column ``model/method`` for each model, and ``model/method-lo-80`` and so on for each level.

    Parameters
    ----------
    frame : data frame of ``unique_id``, ``ds``, perhaps ``cutoff``, and one column a model
    S_df, tags : Nixtla's summing matrix and levels; or a `Hierarchy` in place of both
    fitted : data frame of ``unique_id``, ``ds``, ``y`` and each model's fitted values, optional
        Gives the residuals and the history. Only rows from before the forecasts, or up to their cutoff, are used.
    level : list of percentages, optional
        Intervals widen with the horizon as the model's own do, if `frame` has any, such as ``model-lo-80`` and
        ``model-hi-80``. Otherwise every horizon gets the residuals' width.
    quantiles : list of numbers between 0 and 1, optional
        Adds ``model/method-q-10`` for 0.1, and so on.
    middle_level : str, optional
        The level that middle_out keeps. `options` go to `cohercast.fit`.
    """
    options |= {"middle_level": middle_level}
    past = None if fitted is None else Frame.of(fitted, "fitted")
    reconciled = Reconciled(Frame.of(frame, "frame"), hierarchies.hierarchy(S_df, tags), method, past, models, options)
    return reconciled.frame(quantile_suffixes(level, quantiles))


class Reconciled:
    def __init__(
        self,
        frame: Frame,
        hierarchy: Hierarchy,
        method: str,
        fitted: Frame | None,
        models: Sequence[str] | None,
        options: dict[str, Any],
    ) -> None:
        self._hierarchy, self._method, self.models = hierarchy, method, frame.models(models)
        self._options = {"level" if name == "middle_level" else name: value for name, value in options.items()}
        self._ahead, self._past = Aligned(frame, hierarchy), None if fitted is None else Aligned(fitted, hierarchy)
        self._history = None if self._past is None else self._past.values(TARGET)

    def frame(self, quantiles: Mapping[str, float]) -> Any:
        """The forecasts' frame, with each model's mean and a column for each suffix and quantile."""
        columns = {}
        for model in self.models:
            forecast = self._forecast(model, bool(quantiles))
            for suffix in ("", *quantiles):
                values = forecast.quantile(quantiles[suffix]) if suffix else forecast.mean
                columns[f"{model}/{self._method}{suffix}"] = values.reshape(-1)[self._ahead.cells]
        return self._ahead.frame.with_columns(columns)

    def of_model(self, model: str) -> tuple[Forecast, Floats, Floats]:
        """(forecast, base, outcome)"""
        outcome = (
            self._ahead.values(TARGET) if TARGET in self._ahead.frame.names else np.full(self._ahead.shape, np.nan)
        )
        return self._forecast(model, self._past is not None), self._ahead.values(model), outcome

    def _forecast(self, model: str, with_variance: bool) -> Forecast:
        """One result for all cutoffs, each fitted on what was known by then."""
        ahead, past, hierarchy = self._ahead, self._past, self._hierarchy
        base, inputs = ahead.values(model), {}
        if self._history is not None and self._options.get("proportions", RULES[0]) != RULES[0]:
            inputs["history"] = self._history
        for row, node in np.argwhere(np.isnan(base)):
            raise ValueError(
                f"{ahead.frame.source}, column {model!r} has no forecast of {hierarchy.nodes[node]!r} for "
                f"{ahead.label(row, TIME)}; batch methods need every node's"
            )
        if with_variance or self._method in NEED_RESIDUALS:
            if past is None or self._history is None or model not in past.frame.names:
                needs = "intervals need" if with_variance else f"{self._method} needs"
                raise ValueError(f"the model {model!r} has no fitted values, which {needs}")
            inputs["residuals"] = self._history - past.values(model)
        mean, variance = np.empty(base.shape), np.full(base.shape, np.nan)
        stated = ahead.stated_variance(model) if with_variance else None
        for part, known in _without_leakage(ahead, past):
            seen: Any = {name: values[known] for name, values in inputs.items()}
            forecast = fit(hierarchy, self._method, **seen, **self._options).apply(base[part])
            mean[part] = forecast.mean
            if stated is not None:
                variance[part] = forecast._variance_given(stated[part])
        return gaussian(hierarchy, mean, variance, bool(self._options.get("nonnegative")))


def _without_leakage(ahead: Aligned, past: Aligned | None) -> Iterator[tuple[slice, slice | Integers]]:
    """Stretches of forecasts, each with the rows of fitted values that it may use."""
    if past is None:
        yield slice(None), slice(None)
        return
    require_one_kind(ahead.times, past.times)
    if ahead.cutoff is None:
        latest = True if past.cutoff is None else past.cutoff == past.cutoff[-1]
        if not len(known := np.flatnonzero(latest & (past.time < ahead.time[0]))):
            raise ValueError(f"{past.frame.source} has 0 rows before the first forecast, for {ahead.label(0, TIME)}")
        yield slice(None), known
        return
    if past.cutoff is None:
        first, last = np.zeros(len(ahead.cutoff), int), np.searchsorted(past.time, ahead.cutoff, side="right")
    else:  # each cutoff has fitted values of its own
        first, last = (np.searchsorted(past.cutoff, ahead.cutoff, side=side) for side in ("left", "right"))
    starts = np.flatnonzero(np.diff(last, prepend=-1) | np.diff(first, prepend=-1))
    for start, stop in zip(starts, [*starts[1:], len(first)], strict=True):
        known = first[start] + np.flatnonzero(past.time[first[start] : last[start]] <= ahead.cutoff[start])
        if not len(known):
            raise ValueError(f"{past.frame.source} has 0 rows for the cutoff {ahead.label(start, CUTOFF)}")
        yield slice(start, stop), known
