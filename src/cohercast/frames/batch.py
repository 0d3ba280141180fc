"""Batch reconciliation of a long frame."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cohercast._checks import Floats
from cohercast.frames import aligned, hierarchies
from cohercast.frames.aligned import Aligned, Stretch
from cohercast.frames.columns import TARGET, TIME, Frame, plain_times, quantile_suffixes
from cohercast.frames.completion import with_all_nodes
from cohercast.frames.fitted import in_sample
from cohercast.frames.layout import Layout
from cohercast.frames.timeline import Timeline
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.batch import growth
from cohercast.reconciliation.batch.forecast import Marginals, floored, gaussian_quantile
from cohercast.reconciliation.batch.methods import choose
from cohercast.reconciliation.batch.reconciler import BatchReconciler
from cohercast.reconciliation.batch.running import Refits
from cohercast.reconciliation.forecast import Forecast

_STALE = 1 / 16  # the share of new residuals at which variances are worked out again


def reconcile(
    frame: Any,
    S_df: Any,
    tags: hierarchies.Tags | str | Sequence[str] = None,
    method: str | Sequence[str] = "mint_shrink",
    fitted: Any = None,
    level: Iterable[float] | None = None,
    models: Sequence[str] | None = None,
    middle_level: str | None = None,
    *,
    quantiles: Iterable[float] | None = None,
    freq: Any = None,
    **options: Any,
) -> Any:
    """Add a column ``model/method`` for each model, and ``model/method-lo-80`` and so on for each level.

    Parameters
    ----------
    frame : data frame of ``unique_id``, ``ds``, perhaps ``cutoff``, and one column a model
        Rows are added at its end for nodes that it leaves out, unless the hierarchy is temporal.
    S_df, tags : Nixtla's summing matrix and levels; or a `Hierarchy` in place of both
        With a temporal one, frames are in the form that `aggregate_time` gives.
    method : str, or a list of them
        It may stand in the place of `tags`: ``reconcile(frame, hierarchy, "ols")``.
    fitted : data frame of ``unique_id``, ``ds``, ``y`` and each model's fitted values, optional
        Gives the residuals and the history. Only rows from before the forecasts, or up to their cutoff, are used.
    level : list of percentages, optional
        Intervals need `fitted`, or the model's own in `frame`, such as ``model-lo-80`` and ``model-hi-80``. They widen
        with the horizon as those do, or else as the errors of earlier cutoffs and the series' own changes do.
    quantiles : list of numbers between 0 and 1, optional
        Adds ``model/method-q-10`` for 0.1, and so on.
    freq : str or int, optional
        The step of time, in which intervals count the horizon. By default as the times show.
    middle_level : str, optional
        The level that middle_out keeps. `options` go to `cohercast.fit`.
    """
    if isinstance(tags, Sequence):  # a method, where a Hierarchy has left no need for tags
        if not isinstance(method, str) or method != "mint_shrink":
            raise TypeError(f"tags is {tags!r}, but must map levels to their ids; name the arguments after the method")
        method, tags = tags, None
    past, hierarchy = None if fitted is None else Frame.of(fitted, "fitted"), hierarchies.hierarchy(S_df, tags)
    several = isinstance(method, list | tuple) and bool(method) and all(isinstance(name, str) for name in method)
    methods: list[Any] = list(method) if several else [method]
    given = Frame.of(frame, "frame")
    if models is None and given.pandas and given.pandas.keys and TARGET in given.names and not given.roles.models:
        models = [TARGET]  # sktime names forecasts after their variable
    frame, chosen = with_all_nodes(given, hierarchy), given.models(models)  # before any method's columns are among them
    for name in methods:
        kept = None if several and "middle_out" in methods and name != "middle_out" else middle_level
        own = options | {"middle_level": kept, "freq": freq}
        rows = Frame.of(frame, "frame")
        frame = with_results(rows, parts(rows, hierarchy, name, past, chosen, own), quantile_suffixes(level, quantiles))
    return given.as_given(frame)


class SeriesRows(NamedTuple):
    """Rows that are reconciled together: all, or under a purely temporal hierarchy those of one series."""

    series: str | None
    rows: Any
    reconciled: Reconciled


def parts(
    frame: Frame,
    hierarchy: Hierarchy,
    method: str,
    fitted: Frame | None,
    models: Sequence[str] | None,
    options: dict[str, Any],
) -> Iterator[SeriesRows]:
    fitted = fitted and in_sample(fitted)
    if hierarchy.period == 1:
        yield SeriesRows(None, slice(None), Reconciled(frame, hierarchy, method, fitted, models, options))
        return
    layout, chosen = Layout(hierarchy), list(map(str, frame.models(models)))
    times = [each.times(TIME) for each in (frame, fitted) if each is not None]
    timeline = Timeline(*times, freq=options.get("freq"), holidays=False)
    past = {} if fitted is None else {series: part for series, part, _ in layout.by_period(fitted, timeline)}
    for series, part, rows in layout.by_period(frame, timeline):
        if fitted is not None and series not in past:
            raise ValueError(f"{fitted.source} has no rows for {series!r}")
        yield SeriesRows(
            series, rows, Reconciled(part, hierarchy, method, past.get(series), chosen, options | {"freq": None})
        )


def with_results(frame: Frame, parts: Iterable[SeriesRows], quantiles: Mapping[str, float]) -> Any:
    """The forecasts' frame, with each model's mean and a column for each suffix and quantile."""
    columns: dict[str, Floats] = defaultdict(lambda: np.empty(len(frame.table)))
    for part in parts:
        for name, values in part.reconciled.columns(quantiles).items():
            columns[name][part.rows] = values
    return frame.with_columns(columns)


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
        options = {"level" if name == "middle_level" else name: value for name, value in options.items()}
        self._given_history, self._freq = options.pop("history", None), options.pop("freq", None)
        self._method, self.models = choose(hierarchy, method, **options), frame.models(models)
        self._ahead = Aligned(frame, hierarchy, ())
        self._past = None if fitted is None else Aligned(fitted, hierarchy, ())
        if fitted is not None:
            fitted.column(TARGET)  # refuses a frame without it

    def columns(self, quantiles: Mapping[str, float]) -> dict[str, Floats]:
        columns, cells, bounds = {}, self._ahead.cells, self._method.options.bounds
        never_negative = bool(quantiles) and aligned.never_negative(self._ahead, self._past)
        for model in self.models:
            name, (mean, variance) = f"{model}/{self._method.name}", self._forecast(model, bool(quantiles))
            columns[name] = mean.reshape(-1)[cells]
            floor = self._method.options.nonnegative or (bool(quantiles) and floored(mean, variance, never_negative))
            for suffix, q in quantiles.items():
                columns[name + suffix] = gaussian_quantile(mean, variance, q, floor, bounds).reshape(-1)[cells]
        return columns

    def times(self) -> Any:
        """What each row of `of_model` is a forecast for."""
        return plain_times(self._ahead.time, self._ahead.times.kind)

    def of_model(self, model: str) -> tuple[Forecast, Floats, Floats]:
        """(forecast, base, outcome)"""
        with_variance = self._past is not None or self._ahead.frame.widest_interval(model) is not None
        method, moments = self._method, self._forecast(model, with_variance)
        forecast = Marginals(method.hierarchy, *moments, method.options.nonnegative, method.options.bounds)
        return forecast, self._ahead.values(model), self._ahead.actual

    def _forecast(self, model: str, with_variance: bool) -> tuple[Floats, Floats]:
        """(mean, variance) for all cutoffs, each fitted on what was known by then."""
        method, past, base = self._method, self._past, self._base(model)
        stated = self._ahead.stated_variance(model) if with_variance else None
        if past is not None and model in past.frame.names and model != TARGET:
            residuals = past.actual - past.values(model)
            if with_variance:
                return self._with_residuals(base, residuals, stated, past)
        elif "residuals" in method.inputs:
            raise ValueError(f"the model {model!r} has no fitted values, which {method.name} needs")
        elif with_variance and stated is None:
            raise ValueError(
                f"the model {model!r} has no fitted values, which intervals need unless it has its own, such as "
                f"{model}-lo-80 and {model}-hi-80"
            )
        else:
            residuals = None
        mean = np.empty(base.shape)
        stretches = [Stretch(slice(None), slice(None))] if past is None else aligned.without_leakage(self._ahead, past)
        self._fill(mean, base, residuals, stretches)
        unknown = np.broadcast_to(np.nan, base.shape)
        return mean, unknown if stated is None else growth.from_base_variance(method, mean, base, stated)

    def _with_residuals(
        self, base: Floats, residuals: Floats, stated: Floats | None, past: Aligned
    ) -> tuple[Floats, Floats]:
        ahead, stretches = self._ahead, aligned.without_leakage(self._ahead, past)
        mean, variance, horizons = np.empty(base.shape), np.empty(base.shape), aligned.horizons(ahead, past, self._freq)
        by_model = np.zeros(base.shape, bool)  # where the model's own intervals give the growth
        groups = list(_while_fresh(stretches, past))
        for group in groups:
            rows, known = slice(group[0].rows.start, group[-1].rows.stop), group[0].known
            forecast = self._fit(residuals, known).apply(base[rows])
            mean[rows] = forecast.mean
            own = None if stated is None else stated[rows]
            factor, by_model[rows] = growth.factors(
                past.actual[known], residuals[known], horizons[rows], own, self._method.options.center
            )
            variance[rows] = forecast.grown(factor)
        if self._method.inputs:
            self._fill(mean, base, residuals, [stretch for group in groups for stretch in group[1:]])
        errors = aligned.outcomes(ahead, past) - mean
        learned = growth.with_earlier_errors(variance, errors, horizons, ahead.issued, ahead.time)
        return mean, np.where(by_model, variance, learned)

    def _fill(self, mean: Floats, base: Floats, residuals: Floats | None, stretches: list[Stretch]) -> None:
        inputs = self._method.inputs
        if self._past is None or not inputs or ("history" in inputs and self._given_history is not None):
            mean[:] = self._fit(None, slice(None)).apply(base).mean  # one fit serves all
            return
        refits = Refits(self._method, self._past.actual if residuals is None or "history" in inputs else residuals)
        for rows, known in stretches:
            mean[rows] = refits.on(known).apply(base[rows]).mean

    def _fit(self, residuals: Floats | None, known: slice) -> BatchReconciler:
        history = self._given_history
        if history is None and self._past is not None and "history" in self._method.inputs:
            history = self._past.actual[known]
        return BatchReconciler(self._method, None if residuals is None else residuals[known], history)

    def _base(self, model: str) -> Floats:
        ahead, method, base = self._ahead, self._method, self._ahead.values(model)
        if (absent := np.isnan(base)).any() and (lacking := method.first_lacking(absent)):
            row, node, why = lacking
            raise ValueError(
                f"{ahead.frame.source}, column {model!r} has no forecast of {method.hierarchy.nodes[node]!r} for "
                f"{ahead.label(row, TIME)}, {why}"
            )
        return base


def _while_fresh(stretches: list[Stretch], past: Aligned) -> Iterator[list[Stretch]]:
    """Runs of stretches that add few residuals to their first one's, so that all runs together take linear time."""
    group: list[Stretch] = []
    for stretch in stretches:
        if group:
            first, times = group[0].known, past.time[stretch.known]
            new = len(times) - np.searchsorted(times, past.time[first.stop - 1], side="right")
            if new >= _STALE * (first.stop - first.start):
                yield group
                group = []
        group.append(stretch)
    yield group
