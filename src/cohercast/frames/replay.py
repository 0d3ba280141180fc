"""Takes each learner from the checkpoint through the inputs since."""

import copy
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from cohercast._checks import Floats, Integers
from cohercast.frames.columns import TARGET
from cohercast.frames.layout import Layout
from cohercast.frames.memory import BEFORE_ALL, COMBINED, Learner, LearnerKey, Memory
from cohercast.reconciliation.forecast import Forecast, concatenate
from cohercast.reconciliation.online.reconciler import OnlineReconciler

_CHUNK_VALUES, _CHUNK_CUTOFFS = 2**18, 1024
_CALL_VALUES = 2000  # empty forecasts that cost as much as one more call


class Piece(NamedTuple):
    """Some cutoffs of one learner. Its arrays are (cutoffs, [horizons,] nodes)."""

    key: LearnerKey
    reconciler: OnlineReconciler
    layout: Layout
    issues: Integers  # each cutoff's tick
    rows: Integers  # of the memory's forecasts
    slots: Integers  # each row's place among the cutoffs and horizons
    columns: Any  # the nodes' places among the forecasts' names
    forecast: Forecast

    def gather(self, values: Floats, first_row: int = 0) -> Floats:
        """From (rows, names), where `values` may start at a later row than the forecasts do."""
        return _gather(values, self.rows - first_row, self.slots, self.columns, self.forecast.mean.shape)

    def scatter(self, values: Floats, target: Floats, first_row: int) -> None:
        flat = values.reshape(-1, values.shape[-1])
        target[_index(self.rows - first_row, self.columns)] = flat if len(flat) == len(self.rows) else flat[self.slots]


class Replay:
    def __init__(self, memory: Memory, settings: Mapping[str, Any]) -> None:
        self.memory, self._settings, calendar = memory, dict(settings), memory.calendar
        self.combined = memory.models if self._settings.pop("combine", False) else []
        self.regressors = [memory.forecasts.columns.get(str(name)) for name in self._settings.pop("regressors", ())]
        self.issues = self.tick_of(memory.forecasts.cutoffs)
        self.ahead = calendar.ticks_of(memory.forecasts.times) - self.issues
        changes = [change for change in memory.changes if change.cutoff is not None]
        self.layouts = memory.layouts[: 1 + len(changes)]
        self.switches = self.tick_of(np.array([change.cutoff for change in changes], np.int64))
        self._places = [{name: i for i, name in enumerate(p.names)} for p in (memory.forecasts, memory.actuals)]

        ticks, values = calendar.ticks_of(memory.actuals.times), memory.actuals.columns[TARGET]
        kept = ticks >= 0
        if memory.unpaired is not None:
            after = ticks - calendar.ticks_of(memory.unpaired[0])
            kept &= (after <= 0) | (after > memory.unpaired[1])
        self.actual_ticks, starts = np.unique(ticks[kept], return_index=True)
        self.actuals = values[kept] if len(starts) == kept.sum() else np.fmax.reduceat(values[kept], starts)

    def tick_of(self, cutoffs: Any) -> Any:
        return self.memory.calendar.ticks_of(cutoffs) - self.memory.offset

    def rows_by_learner(self) -> dict[LearnerKey, Integers]:
        """Every learner, with the rows at which it has forecasts."""
        memory, layout = self.memory, self.layouts[-1]
        found = {key: np.zeros(0, np.intp) for key in memory.learners}
        models = [COMBINED] if self.combined else memory.models
        for model in (model for model in models if model in memory.forecasts.columns):
            for series in memory.groups:
                columns = slice(None) if series is None else self.columns(layout, series)
                rows = np.flatnonzero(~np.isnan(memory.forecasts.columns[model][:, columns]).all(axis=1))
                if layout.temporal:
                    ahead = self.ahead[rows]
                    found |= {LearnerKey(model, series, int(h) - 1): rows[ahead == h] for h in np.unique(ahead)}
                elif len(rows):
                    found[LearnerKey(model)] = rows
        return found

    def run(
        self,
        key: LearnerKey,
        rows: Integers,
        checkpoint: int,
        in_place: bool,
        first_wanted: int,
        take: Callable[[Piece], None],
        pieces: int = 1,
    ) -> tuple[Learner | None, _Walk]:
        """Hands `take` the forecasts of the rows from `first_wanted` on, in at least so many `pieces`.

        Returns the learner at the new `checkpoint`, if it has started by then, and its walk at the last cutoff.
        """
        memory = self.memory
        keep: Callable[[OnlineReconciler], OnlineReconciler] = (lambda r: r) if in_place else copy.copy
        walk = _Walk(self, key, rows, first_wanted, take, pieces)
        if (learner := memory.learners.get(key)) is None:
            walk.start()
        else:
            walk.resume(keep(learner.whole()), int(self.tick_of(memory.checkpoint)))
        last = int(self.tick_of(memory.last_cutoff))
        saved = None if checkpoint in (BEFORE_ALL, memory.checkpoint) else int(self.tick_of(checkpoint))
        for stop in sorted({last, *self.switches.tolist(), last if saved is None else saved}):
            if stop >= walk.now:
                walk.go_to(stop)
                # One that starts at a change of hierarchy has the new one, which the checkpoint has not reached.
                if stop == saved and (
                    learner is not None or walk.first < stop or (walk.first == stop and stop not in self.switches)
                ):
                    learner = Learner.of(keep(walk.reconciler))
                walk.follow_hierarchy()
        walk.predict()
        return learner, walk

    def latest(self, key: LearnerKey, rows: Integers) -> OnlineReconciler:
        """A reconciler of its own, that has issued every forecast."""
        _, walk = self.run(key, rows, self.memory.checkpoint, False, len(self.issues), lambda _: None)
        walk.issue()
        return walk.reconciler

    def new_reconciler(self, key: LearnerKey, layout: Layout, horizons: list[int]) -> OnlineReconciler:
        settings = {**self._settings, "models": self.combined}
        if layout.temporal:
            settings["lead"] = key.lead
        else:
            settings = {"season": self.memory.calendar.season, **settings, "horizon": horizons}
        if settings.get("fixed"):
            settings["fixed"] = [node for node in settings["fixed"] if str(node) not in self.memory.retired]
        reconciler = OnlineReconciler(layout.hierarchy, **settings)
        if (residuals := self.memory.residuals.get(key)) is not None:
            reconciler.warm_start(residuals.with_names(layout.nodes).columns[key.model])
        return reconciler

    def observed(self, columns: Any, first: int, stop: int) -> Floats:
        """(ticks, series), with NaN where nothing is known."""
        known = slice(*np.searchsorted(self.actual_ticks, [first, stop]))
        block = self.actuals[known, columns]
        if len(block) == stop - first:
            return block
        values = np.full((stop - first, block.shape[1]), np.nan)
        values[self.actual_ticks[known] - first] = block
        return values

    def outcomes(self, piece: Piece) -> Floats:
        """What the forecasts of a piece were forecasts of."""
        hierarchy, layout = piece.layout.hierarchy, piece.layout
        ahead = (
            piece.reconciler.settings.horizons
            if piece.key.lead is None
            else 1 + piece.key.lead + np.arange(hierarchy.period)
        )
        due = np.add.outer(piece.issues, ahead)
        first, stop = int(due.min()), int(due.max()) + 1
        leaves = self.observed(self.observed_columns(layout, piece.key.series), first, stop)[due - first]
        if layout.temporal:
            return hierarchy.aggregate(leaves.swapaxes(1, 2).reshape(len(due), -1))
        own = self.observed(_places(self._places[1], layout.nodes), first, stop)[due - first]
        return np.where(np.isnan(own), hierarchy.aggregate(leaves), own)

    def observed_columns(self, layout: Layout, series: str | None) -> Any:
        return _places(self._places[1], layout.observed(series))

    def columns(self, layout: Layout, series: str | None) -> Any:
        return _places(self._places[0], layout.names(series))


class _Walk:
    """One learner on its way. It has observed the tick `now`, and has not issued that tick's forecasts."""

    reconciler: OnlineReconciler
    now: int

    def __init__(
        self,
        replay: Replay,
        key: LearnerKey,
        rows: Integers,
        first_wanted: int,
        take: Callable[[Piece], None],
        pieces: int,
    ) -> None:
        self._replay, self._key, self._rows, self._first_wanted, self._take = replay, key, rows, first_wanted, take
        self._issues, self._ahead = replay.issues[rows], replay.ahead[rows]
        self._starts = np.flatnonzero(np.diff(self._issues, prepend=self._issues[:1] - 1, append=self._issues[-1:] + 1))
        self._cutoffs = self._issues[self._starts[:-1]]
        self._longest = max(1, min(_CHUNK_CUTOFFS, len(self._cutoffs) // pieces))
        self.first = int(self._issues[0]) if len(rows) else 0
        memory = replay.memory
        self._bases = [memory.forecasts.columns.get(model) for model in replay.combined or [key.model]]
        self._quantiles = {
            quantile: memory.forecasts.columns[name]
            for name, (model, quantile) in memory.roles.items()
            if model == key.model and quantile is not None and name in memory.forecasts.columns
        }

    def start(self) -> None:
        self._use(int(np.searchsorted(self._replay.switches, self.first, side="right")))
        self.now = self.first - 1
        self.reconciler = self._replay.new_reconciler(self._key, self._layout, np.unique(self._ahead).tolist())

    def resume(self, reconciler: OnlineReconciler, now: int) -> None:
        self._use(0)
        self.reconciler, self.now = reconciler, now
        if not self._layout.temporal and not np.isin(self._ahead, reconciler.settings.horizons).all():
            self.reconciler = reconciler.with_horizons(np.unique(self._ahead).tolist())
        if len(self._replay.combined) > len(reconciler.settings.models):
            self.reconciler = self.reconciler.with_models(self._replay.combined)

    def follow_hierarchy(self) -> None:
        if (epoch := int(np.searchsorted(self._replay.switches, self.now, side="right"))) > self._epoch:
            self._use(epoch)
            self.reconciler = self.reconciler.with_hierarchy(self._layout.hierarchy)

    def go_to(self, stop: int) -> None:
        if stop == self.now:
            return
        self.issue()
        for chunk in self._chunks(*np.searchsorted(self._cutoffs, [self.now + 1, stop]).tolist()):
            self._run_cutoffs(*chunk)
        self._observe(stop)

    def issue(self) -> None:
        for cutoff in np.flatnonzero(self._cutoffs == self.now).tolist():
            self._run_cutoff(cutoff, self.reconciler.issue)

    def predict(self) -> None:
        """The last cutoff is not issued, so that it can be corrected even where nothing is replayed."""
        if len(self._rows) and self._cutoffs[-1] == self.now and self._rows[-1] >= self._first_wanted:
            self._run_cutoff(len(self._cutoffs) - 1, self.reconciler.predict)

    def _use(self, epoch: int) -> None:
        self._epoch, self._layout = epoch, self._replay.layouts[epoch]
        self._columns = self._replay.columns(self._layout, self._key.series)
        self._observed = self._replay.observed_columns(self._layout, self._key.series)

    @property
    def _tick_shape(self) -> tuple[int, ...]:
        nodes = len(self._layout.nodes)
        return (nodes,) if self._layout.temporal else (len(self.reconciler.settings.horizons), nodes)

    def _chunks(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """Runs of cutoffs that are wanted, or not wanted, as a whole."""
        wanted = int(np.clip(np.searchsorted(self._rows[self._starts[:-1]], self._first_wanted), first, last))
        length = max(1, min(self._longest, _CHUNK_VALUES // int(np.prod(self._tick_shape))))
        return pairwise([*range(first, wanted, length), *range(wanted, last, length), last])

    def _inputs(self, first: int, last: int, places: Integers, count: int) -> Callable[[Any], dict[str, Any]]:
        """Puts some cutoffs at these places among `count` ticks. The result gives the arguments for any of those."""
        rows, slots, shape = *self._slots(first, last, places), (count, *self._tick_shape)

        def gather(values: Floats | None) -> Floats:
            return np.full(shape, np.nan) if values is None else _gather(values, rows, slots, self._columns, shape)

        bases = [gather(values) for values in self._bases]
        base = np.stack(bases, axis=-2) if self._replay.combined else bases[0]
        quantiles = {quantile: gather(values) for quantile, values in self._quantiles.items()}
        regressors = [np.fmax.reduce(gather(values), axis=-1) for values in self._replay.regressors]
        return lambda ticks: {
            "base": base[ticks],
            "base_quantiles": {quantile: values[ticks] for quantile, values in quantiles.items()} or None,
            "regressors": np.stack([values[ticks] for values in regressors], axis=-1) if regressors else None,
        }

    def _slots(self, first: int, last: int, places: Integers) -> tuple[Integers, Integers]:
        part = slice(self._starts[first], self._starts[last])
        slots = np.repeat(places, np.diff(self._starts[first : last + 1]))
        if not self._layout.temporal:
            horizons = self.reconciler.settings.horizons
            slots = slots * len(horizons) + np.searchsorted(horizons, self._ahead[part])
        return self._rows[part], slots

    def _run_cutoff(self, cutoff: int, method: Callable[..., Forecast]) -> None:
        forecast = method(**self._inputs(cutoff, cutoff + 1, np.zeros(1, np.intp), 1)(0))
        self._emit(cutoff, cutoff + 1, [forecast[None]])

    def _run_cutoffs(self, first: int, last: int) -> None:
        """Short waits between cutoffs are run as empty ticks; long ones are only observed."""
        ticks, count = self._cutoffs[first:last], last - first
        breaks = (np.flatnonzero(np.diff(ticks) > 1) + 1).tolist()
        padded = (ticks[-1] - ticks[0] + 1 - count) * np.prod(self._tick_shape) <= _CALL_VALUES * len(breaks)
        places = ticks - ticks[0] if padded else np.arange(count)
        arguments = self._inputs(first, last, places, int(places[-1]) + 1)
        parts = []
        for a, b in pairwise([0, *([] if padded else breaks), count]):
            self._observe(int(ticks[a]) - 1)
            self.now, span = int(ticks[b - 1]), slice(places[a], places[b - 1] + 1)
            observed = self._replay.observed(self._observed, int(ticks[a]), self.now + 1)
            parts.append(self.reconciler.run(observed=observed, **arguments(span)))
        self._emit(first, last, [parts[0][places]] if padded and breaks else parts)

    def _observe(self, stop: int) -> None:
        while self.now < stop:
            first, self.now = self.now + 1, min(stop, self.now + max(1, _CHUNK_VALUES // len(self._layout.nodes)))
            self.reconciler.observe(self._replay.observed(self._observed, first, self.now + 1))

    def _emit(self, first: int, last: int, parts: list[Forecast]) -> None:
        rows, slots = self._slots(first, last, np.arange(last - first))
        if rows[0] >= self._first_wanted:
            forecast, issues = parts[0] if len(parts) == 1 else concatenate(parts), self._cutoffs[first:last]
            self._take(Piece(self._key, self.reconciler, self._layout, issues, rows, slots, self._columns, forecast))


def _places(position: Mapping[str, int], names: list[str]) -> Any:
    """A slice where it can be, so that arrays are viewed and not copied."""
    places = np.array([position[name] for name in names])
    return slice(places[0], places[-1] + 1) if (np.diff(places) == 1).all() else places


def _index(rows: Integers, columns: Any) -> Any:
    if rows[-1] - rows[0] + 1 == len(rows):
        return slice(rows[0], rows[-1] + 1), columns
    return (rows, columns) if isinstance(columns, slice) else np.ix_(rows, columns)


def _gather(values: Floats, rows: Integers, slots: Integers, columns: Any, shape: tuple[int, ...]) -> Floats:
    block = values[_index(rows, columns)]
    if block.size < np.prod(shape):
        block, given = np.full(shape, np.nan), block
        block.reshape(-1, shape[-1])[slots] = given
    return np.asarray(block.reshape(shape))
