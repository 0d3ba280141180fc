"""Takes a long frame through an online reconciler, one model a fleet member."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cohercast._checks import Floats, Integers, refuse_dense
from cohercast.frames.columns import (
    CUTOFF,
    ID,
    PANEL_LIMIT,
    TARGET,
    TIME,
    Frame,
    Times,
    interval_quantiles,
    require_one_kind,
    shorten,
)
from cohercast.frames.hierarchies import same_sums
from cohercast.frames.schedule import Progress, Schedule
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.forecast import StudentForecast
from cohercast.reconciliation.online.reconciler import OnlineReconciler

_NOTE = "frames"
_CHUNK_VALUES = 2**18
_CALL_VALUES = 2000  # empty forecasts that cost as much as one more call


def progress_of(reconciler: OnlineReconciler) -> Progress:
    try:
        return Progress(**reconciler.notes[_NOTE])
    except (KeyError, TypeError):
        raise ValueError(
            "this saved state was not made from frames or files, so it has no times to resume from"
        ) from None


class Replay:
    """Aligns on construction and reconciles in `run`. Arrays are (cutoffs, models, horizons, nodes)."""

    def __init__(
        self,
        frame: Frame,
        hierarchy: Hierarchy,
        models: Sequence[str] | None,
        horizon: int | None,
        actuals: Frame | None,
        resumed: OnlineReconciler | None,
        settings: dict[str, Any],
    ) -> None:
        if hierarchy.period > 1:
            raise ValueError(
                "frames hold series, not blocks of time; reconcile a temporal hierarchy with OnlineReconciler"
            )
        self.frame, self.models = frame, frame.models(models)
        self._progress = None if resumed is None else progress_of(resumed)
        if resumed is not None and self._progress is not None:
            self._require_same(resumed, self._progress, hierarchy, settings)
            hierarchy, self.models = resumed.hierarchy, self._progress.models
        self.hierarchy, self._leaves = hierarchy, hierarchy.leaf_positions
        self.schedule = schedule = Schedule(frame, horizon, self._progress, 0 if resumed is None else resumed.ticks)

        ahead = schedule.ahead
        present = np.flatnonzero(np.bincount(ahead)).tolist()
        self.reconciler = r = resumed or OnlineReconciler(hierarchy, present, batch=len(self.models), **settings)
        if not set(present) <= set(r.settings.horizons):
            self.reconciler = r = r.with_horizons(present)
        self.horizons = np.array(r.settings.horizons)
        place_of = np.zeros(self.horizons.max() + 1, np.intp)
        place_of[self.horizons] = np.arange(len(self.horizons))

        nodes, count = frame.nodes(hierarchy, hierarchy.nodes), len(hierarchy.nodes)
        self.shape = (len(schedule.issue_ticks), len(self.models), len(self.horizons), count)
        self._per_model, size = len(self.horizons) * count, int(np.prod(self.shape, dtype=float))
        refuse_dense(f"{frame.source}, aligned,", max(size, schedule.length * count), "split it by cutoff", PANEL_LIMIT)
        self._cells = schedule.issue_of_row * (len(self.models) * self._per_model)
        self._cells += place_of[ahead] * count
        self._cells += schedule.rows(nodes)
        fresh = frame if schedule.fresh is None or not len(ahead) else frame.subset(schedule.fresh)
        fresh.refuse_repeats(self._cells, size, [ID, CUTOFF, TIME])
        self.base = np.full(self.shape, np.nan)
        for m, model in enumerate(self.models):
            self.base.reshape(-1)[m * self._per_model :][self._cells] = schedule.rows(frame.numbers(model))
        if size and not any((~np.isnan(part[..., self._leaves])).all(axis=-1).any() for part in self.base):
            raise ValueError(
                f"{frame.source} has no cutoff and time with a forecast for every leaf; give all series the "
                "same cutoffs"
            )
        self._actuals = self._gather_actuals(nodes, actuals)

    @property
    def learned_nothing(self) -> bool:
        """Whether an earlier run's forecasts fell due here, and no value was there for any of them."""
        due = self._actuals[: self.schedule.issue_ticks[-1] + 1, self._leaves]
        return self._progress is not None and len(due) >= self.horizons.min() and bool(np.isnan(due).all())

    def run(self, watch: Callable[[int], None] | None = None, least_pieces: int = 1) -> None:
        """`watch` hears how many cutoffs are done after each piece."""
        issues, r = self.schedule.issue_ticks, self.reconciler
        leaves = self._actuals[:, self._leaves]
        observed = np.repeat(leaves[:, None], len(self.models), axis=1)
        self._results, start, done = np.empty((3, *self.shape)), r.ticks, 0
        for first, last in self._pieces(least_pieces):
            ticks, done = issues[first:last], r.ticks - start
            if ticks[0] > done:
                r.observe(observed[done : ticks[0]])
            span, out = slice(ticks[0], ticks[-1] + 1), self._results[:, first:last]
            if len(ticks) == span.stop - span.start:
                r.run(self.base[first:last], observed[span], out=StudentForecast((*out, None), r._context))
            else:
                base = np.full((span.stop - span.start, *self.shape[1:]), np.nan)
                base[ticks - span.start] = self.base[first:last]
                f: Any = r.run(base, observed[span])
                out[:] = [values[ticks - span.start] for values in (f.mean, f._variance, f._tail)]
            if watch is not None:
                watch(last)
        if len(issues):
            pending = leaves[r.ticks - start :]
            known = np.where(np.isnan(pending), None, pending).tolist()  # type: ignore[call-overload]
            r.notes[_NOTE] = vars(self.schedule.progress(self.models, known))

    def result(self, levels: Sequence[float]) -> Any:
        """The frame's fresh rows, with the reconciled columns added."""
        forecast = StudentForecast((*self._results, None), self.reconciler._context)
        quantiles = interval_quantiles(levels)
        columns: dict[tuple[int, str], Floats] = {}
        for suffix in ("", *quantiles):
            values = (forecast.quantile(quantiles[suffix]) if suffix else forecast.mean).reshape(-1)
            columns |= {(m, suffix): values[m * self._per_model :].take(self._cells) for m in range(len(self.models))}
        named = {
            f"{self.models[m]}/online{suffix}": columns[m, suffix]
            for m, suffix in sorted(columns, key=lambda key: key[0])
        }
        return self.frame.with_columns(named, self.schedule.fresh)

    @property
    def delay(self) -> int:
        """Cutoffs until every forecast of one is known."""
        issues = self.schedule.issue_ticks
        return int((np.searchsorted(issues, issues + self.horizons.max()) - np.arange(len(issues))).max())

    def of_model(self, m: int) -> tuple[StudentForecast, Floats, Floats]:
        """(forecast, base, outcome), each (cutoffs, horizons, nodes)."""
        context = (self.hierarchy, self.reconciler.settings.nonnegative, ("horizon",))
        due = self.schedule.issue_ticks[:, None] + self.horizons
        leaves = self._actuals[:, self._leaves]
        outcome = np.vstack(
            [
                np.where(np.isnan(self._actuals), self.hierarchy.aggregate(leaves), self._actuals),
                np.full(self.shape[-1], np.nan),
            ]
        )
        return (
            StudentForecast((*self._results[:, :, m], None), context),
            self.base[:, m],
            outcome[np.minimum(due, len(leaves))],
        )

    def _gather_actuals(self, nodes: Integers, actuals: Frame | None) -> Floats:
        """(ticks, nodes), from earlier frames, this one, and any separate frame of actual values."""
        schedule, count = self.schedule, len(self.hierarchy.nodes)
        values = np.full((schedule.length, count), np.nan)

        def first_cells(times: Times) -> Integers:
            """Negative for rows that are past, or beyond the last forecast."""
            ticks = schedule.ticks_of(times.stamps)
            return (np.where(ticks < schedule.length, ticks, -1) * count)[times.coded.codes]

        if self._progress is not None and self._progress.actuals:
            values[: len(self._progress.actuals), self._leaves] = np.array(self._progress.actuals, float)
        if TARGET in self.frame.names:
            self.frame.scatter(TARGET, values, first_cells(schedule.times) + nodes)
        elif actuals is None:
            raise ValueError(f"{self.frame.source} has no column {TARGET!r} to learn from, and no actuals are given")
        if actuals is not None:
            times = actuals.times(TIME)
            require_one_kind(times, schedule.times)
            actuals.scatter(TARGET, values, first_cells(times) + actuals.nodes(self.hierarchy, ()))
        return values

    def _pieces(self, least: int) -> Iterator[tuple[int, int]]:
        """Runs of cutoffs. Short waits between them are run as empty ticks; long ones are only observed."""
        issues, per_tick = self.schedule.issue_ticks, self._per_model * len(self.models)
        if not len(issues):
            return
        longest = max(1, min(_CHUNK_VALUES // per_tick, int(issues[-1]) // least))
        splits = ((np.diff(issues) - 1) * per_tick > _CALL_VALUES) | (np.diff(issues // longest) > 0)
        starts = [0, *(np.flatnonzero(splits) + 1).tolist()]
        yield from zip(starts, [*starts[1:], len(issues)], strict=True)

    def _require_same(
        self, resumed: OnlineReconciler, progress: Progress, hierarchy: Hierarchy, settings: dict[str, Any]
    ) -> None:
        if not same_sums(hierarchy, resumed.hierarchy):
            raise ValueError("the hierarchy differs from the saved state's; start a new state for it")
        if set(self.models) != set(progress.models):
            raise ValueError(
                f"{self.frame.source} has the models {shorten(self.models)}, but the saved state "
                f"{shorten(progress.models)}"
            )
        for name, value in settings.items():
            if getattr(resumed.settings, name) != value:
                raise ValueError(f"the saved state has {name}={getattr(resumed.settings, name)!r}, not {value!r}")
