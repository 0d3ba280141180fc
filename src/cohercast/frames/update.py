"""One update of a `frames.Reconciler`: from a memory and some frames to a new memory, a result and remarks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cohercast._checks import Floats, Integers
from cohercast.frames import history, output, overrides
from cohercast.frames.columns import CUTOFF, TARGET, TIME, WHOLE, Frame, shorten
from cohercast.frames.fitted import in_sample
from cohercast.frames.intake import Intake, Timing
from cohercast.frames.memory import BEFORE_ALL, COMBINED, LearnerKey, Memory, Panel
from cohercast.frames.replay import Piece, Replay
from cohercast.frames.steps import DAY

_REACH, _REACH_TIME = 60, 3 * DAY  # by default, the more cutoffs of these two
_REPLAYED_VALUES, _LEAST_REACH = 250_000, 3  # but no more than hold so many forecasts of a model
_MOST_VALUES = 500_000  # at one cutoff; with more, a state is too large to copy, and the reach is 0
_TIMES_KEPT, _ACTUALS_KEPT = 2000, 2**18  # from before the checkpoint

Watch = Callable[[Replay, Piece, float], None]  # hears of each piece, and the share of the work that it is


@dataclass(frozen=True)
class Options:
    """The arguments of `frames.Reconciler`, in plain types."""

    suffixes: Mapping[str, float]  # of the columns to add, with their quantiles
    models: Sequence[Any] | None
    timing: Timing
    reach: int | None
    settings: Mapping[str, Any]  # of `OnlineReconciler`, and any `combine` and `regressors`

    @property
    def regressors(self) -> Sequence[str]:
        return list(self.settings.get("regressors", ()))

    def results(self, models: Sequence[Any]) -> list[Any]:
        """The names under which these models' forecasts are returned."""
        return [COMBINED] if self.settings.get("combine") else [name for name in models if name not in self.regressors]


class Update:
    """Changes nothing that it is given, except the learners where the reach is 0.

    Attributes
    ----------
    memory : Memory
    result : data frame, or None without forecasts
    losses, remarks : list of str
        What could not be learned or is empty; and what else a log should say.
    """

    def __init__(
        self,
        memory: Memory,
        options: Options,
        forecasts: Frame | None,
        actuals: Frame | None = None,
        fitted: Frame | None = None,
        fixed: Any = None,
        watch: Watch | None = None,
        pieces: int = 1,
    ) -> None:
        self.memory, self._before, self._options = memory, memory, options
        self.losses: list[str] = []
        self.remarks: list[str] = []
        self.result: Any = None
        if fitted is not None and options.settings.get("combine"):
            raise ValueError("combined models learn their weights from real forecasts alone; leave fitted out")
        models = [] if forecasts is None else self._models(forecasts)
        intake = None if forecasts is None else self._take(forecasts, models)
        for frame in (forecasts if forecasts is not None and TARGET in forecasts.names else None, actuals):
            if frame is not None:
                self.memory = history.with_actuals(self.memory, frame, frame.times(TIME), self.losses)
        if forecasts is None:
            return
        if intake is None or intake.first_wanted > intake.cells.max() // len(intake.memory.forecasts.names):
            self.result = output.empty(forecasts, options.results(models), options.suffixes)
            self.remarks.append(f"every forecast in {forecasts.source} was reconciled in an earlier run")
            return

        if intake.repeated:
            self.remarks.append("these cutoffs were learned already, and are reconciled again")
        self.memory = history.with_room_for_actuals(self.memory)
        replay = Replay(self.memory, options.settings)
        rows_by_learner = replay.rows_by_learner()
        if fitted is not None:
            self._warm_start(in_sample(fitted), intake, rows_by_learner)
            replay = Replay(self.memory, options.settings)
        results = self._replay(replay, rows_by_learner, intake, fixed, watch, pieces)
        self.result, written = output.filled(intake, self.memory, results, self.losses, self.remarks)
        if skipped := len(forecasts.table) - written:
            self.remarks.append(f"left out {skipped:,} rows that an earlier run reconciled")
        self._name_missing_actuals(replay, intake)
        self._forget()

    def _models(self, frame: Frame) -> list[Any]:
        """A model that was chosen, and has been seen, may be absent."""
        chosen = [model for model in frame.models(self._options.models) if model not in self._options.regressors]
        if not chosen:
            raise ValueError(f"{frame.source} has no column of forecasts beside the regressors")
        if self._options.settings.get("combine") and COMBINED in chosen:
            raise ValueError(f"{frame.source} has a model named {COMBINED!r}, which is the result's name; rename it")
        return [model for model in chosen if model in frame.names or str(model) not in self.memory.roles] or chosen

    def _take(self, frame: Frame, models: list[Any]) -> Intake | None:
        """None if every cutoff lies before the checkpoint."""
        memory, timing, with_cutoffs = self.memory, self._options.timing, CUTOFF in frame.names
        temporal = memory.hierarchy.period > 1
        if with_cutoffs and timing.horizon is not None:
            raise ValueError(f"{frame.source} has a cutoff column, which gives the horizons; leave horizon out")
        if memory.last_cutoff != BEFORE_ALL and with_cutoffs == bool(memory.offset):
            raise ValueError(
                f"{frame.source} needs {'no' if with_cutoffs else 'a'} cutoff column, like the earlier forecasts"
            )
        if not with_cutoffs and timing.horizon is None and not temporal:
            raise ValueError(f"{frame.source} has no cutoff column, so give horizon: how many ticks ahead it forecasts")
        if memory.last_cutoff != BEFORE_ALL:
            cutoffs = frame.times(CUTOFF if with_cutoffs else TIME)
            history.require_same_times(memory, frame, cutoffs)
            if not (is_open := memory.is_open(cutoffs.stamps)).all():
                if with_cutoffs or not temporal:
                    memory = self.memory = history.with_closed_cutoffs(memory, frame, cutoffs, models, self.losses)
                if not is_open.any():
                    return None
                frame = frame.subset(is_open[cutoffs.coded.codes])
        intake = Intake(memory, frame, models, timing, self._options.regressors)
        if self._options.settings.get("combine"):
            intake.add_plain_mean()
        self.memory = intake.memory
        return intake

    def _warm_start(self, fitted: Frame, intake: Intake, rows_by_learner: Mapping[LearnerKey, Integers]) -> None:
        """Only for learners whose first forecasts are among those wanted."""
        memory, cutoffs = self.memory, self.memory.forecasts.cutoffs
        starts = {
            key: int(cutoffs[rows[0]])
            for key, rows in rows_by_learner.items()
            if key not in memory.learners and len(rows) and rows[0] >= intake.first_wanted
        }
        found = dict(history.residuals(fitted, intake, starts, self._options.timing.freq)) if starts else {}
        if lacking := sorted({key.model for key in starts if key not in found}):
            if self._before.last_cutoff == BEFORE_ALL:
                raise ValueError(f"the model {lacking[0]!r} has no fitted values in {fitted.source}")
            self.remarks.append(f"{fitted.source} has no fitted values of {shorten(lacking)}, which start from nothing")
        self.memory = replace(memory, residuals={**memory.residuals, **found})

    def _replay(
        self,
        replay: Replay,
        rows_by_learner: Mapping[LearnerKey, Integers],
        intake: Intake,
        fixed: Any,
        watch: Watch | None,
        pieces: int,
    ) -> dict[str, dict[str, Floats]]:
        """Each model's results by suffix, for the rows from `intake.first_wanted` on. Moves the checkpoint."""
        memory, first, suffixes = self.memory, intake.first_wanted, self._options.suffixes
        shape = (len(memory.forecasts.times) - first, len(memory.forecasts.names))
        active = {key.model for key, rows in rows_by_learner.items() if len(rows) and rows[-1] >= first}
        results = {
            model: {suffix: np.full(shape, np.nan) for suffix in ("", *suffixes)}
            for model in self._options.results(list(dict.fromkeys([*intake.models, *memory.models])))
            if model in intake.models or model in active or model not in memory.roles
        }
        held = {} if fixed is None else {model: overrides.held_values(fixed, intake, model) for model in active}
        work = sum(int((rows >= first).sum()) for rows in rows_by_learner.values())

        def take(piece: Piece) -> None:
            model, forecast = piece.key.model, piece.forecast
            if held and not np.isnan(values := piece.gather(held[model], first)).all():
                forecast = forecast.overridden(values)
            for suffix, target in results[model].items():
                piece.scatter(forecast.quantile(suffixes[suffix]) if suffix else forecast.mean, target, first)
            if watch is not None:
                watch(replay, piece._replace(forecast=forecast), len(piece.rows) / work)

        reach, checkpoint = self._checkpoint()
        learners = {
            key: replay.run(key, rows, checkpoint, not reach, first, take, pieces)[0]
            for key, rows in rows_by_learner.items()
        }
        started = {key: learner for key, learner in learners.items() if learner is not None}
        self.memory = replace(memory, learners=started, checkpoint=checkpoint, reach=reach)
        return results

    def _checkpoint(self) -> tuple[int, int]:
        """The reach, and the cutoff that lies so far before the latest batch; with a reach of 0, the last."""
        memory, reach = self.memory, self._options.reach
        cutoffs, rows = np.unique(memory.forecasts.cutoffs, return_counts=True)
        if reach is None:
            recent = 0 if memory.kind == WHOLE else int((cutoffs > cutoffs[-1] - _REACH_TIME).sum())
            values = int(rows.max()) * len(memory.forecasts.names)
            affordable = max(_LEAST_REACH, _REPLAYED_VALUES // values) if values <= _MOST_VALUES else 0
            reach = min(max(_REACH, recent), affordable)
        place = int(np.searchsorted(cutoffs, memory.batch)) - reach if reach else len(cutoffs) - 1
        return reach, memory.checkpoint if place < 0 else max(memory.checkpoint, int(cutoffs[place]))

    def _name_missing_actuals(self, replay: Replay, intake: Intake) -> None:
        """Of the times that have fallen due since the last update."""
        before, memory, timeline = self._before, self.memory, intake.timeline
        since = replay.issues[0] if before.last_cutoff == BEFORE_ALL else replay.tick_of(before.last_cutoff)
        due = (replay.actual_ticks > since) & (replay.actual_ticks <= replay.issues[-1])
        if not due.any():
            return
        names, ticks = memory.actuals.names, replay.actual_ticks[due]
        leaves = [{leaf for series in memory.groups for leaf in each.observed(series)} for each in replay.layouts]
        expected = np.array([[name in each for name in names] for each in leaves])
        expected = expected[np.searchsorted(replay.switches, ticks)] & expected[-1]
        missing = np.isnan(replay.actuals[due]) & expected
        if not missing.any():
            return
        when = timeline.labels(ticks[missing.any(axis=1)][:1])[0]
        if (missing == expected).all():
            self.remarks.append(f"nothing was learned, as there are no actual values from {when} up to the cutoff")
        else:
            who = shorten([names[i] for i in np.flatnonzero(missing.any(axis=0))])
            self.remarks.append(f"{missing.sum():,} actual values of {who} are missing, from {when} on")

    def _forget(self) -> None:
        """Drops the inputs that the checkpoint has passed."""
        memory, calendar = self.memory, self.memory.calendar
        checkpoint, forecasts, actuals = memory.checkpoint, memory.forecasts, memory.actuals
        oldest = int(np.searchsorted(calendar.stamps, checkpoint)) - memory.offset
        kept = slice(max(0, min(oldest, len(calendar.stamps) - _TIMES_KEPT)), None)
        memory = replace(memory, calendar=calendar._replace(stamps=calendar.stamps[kept], ticks=calendar.ticks[kept]))
        if not len(memory.sums.times):
            memory = replace(memory, first=int(forecasts.cutoffs[0]))
        if passed := int(np.searchsorted(forecasts.cutoffs, checkpoint)):
            cutoffs, starts = np.unique(forecasts.cutoffs[:passed], return_index=True)
            sums = np.full((len(cutoffs), len(memory.models)), np.nan)
            for m, model in enumerate(memory.models):
                if model in forecasts.columns:
                    sums[:, m] = np.add.reduceat(np.nansum(forecasts.columns[model][:passed], axis=1), starts)
            closed = Panel(memory.models, cutoffs, cutoffs, {history.SUM: sums})
            done = [change for change in memory.changes if change.cutoff is not None and change.cutoff < checkpoint]
            remembered = memory.offset + max(8, min(_TIMES_KEPT, _ACTUALS_KEPT // len(actuals.names)))
            memory = replace(
                memory,
                hierarchy=done[-1].hierarchy if done else memory.hierarchy,
                changes=memory.changes[len(done) :],
                forecasts=forecasts[np.arange(passed, len(forecasts.times))],
                actuals=actuals[max(0, int(np.searchsorted(actuals.times, checkpoint)) - remembered) :],
                sums=memory.sums.with_names(memory.models).overlaid(closed)[0][-_TIMES_KEPT:],
                residuals={key: panel for key, panel in memory.residuals.items() if key not in memory.learners},
            )
        self.memory = memory
