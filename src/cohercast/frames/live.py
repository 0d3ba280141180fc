"""The `frames.Reconciler` class."""

import inspect
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from cohercast._checks import one_thread, whole_number
from cohercast.frames import hierarchies, overrides, saved
from cohercast.frames.columns import Frame, quantile_suffixes, shorten
from cohercast.frames.intake import Timing
from cohercast.frames.layout import Layout
from cohercast.frames.memory import BEFORE_ALL, HierarchyChange, Memory
from cohercast.frames.replay import Replay
from cohercast.frames.steps import plain_freq
from cohercast.frames.update import Options, Update
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.online.reconciler import OnlineReconciler


class Reconciler:
    """Reconciles long frames online, from a backtest to daily forecasts.

    Each forecast is reconciled with what had been observed by its cutoff, with weights for each model and horizon.
    However the forecasts are split into updates, the numbers are those of one pass.

    Parameters
    ----------
    hierarchy : Hierarchy
        With a temporal one, frames are in the form that `aggregate_time` gives.
    level : list of percentages, optional
        Adds ``model/online-lo-80`` and ``model/online-hi-80`` for 80, and so on.
    quantiles : list of numbers between 0 and 1, optional
        Adds ``model/online-q-10`` for 0.1, and so on.
    freq : str or int, optional
        The step of time, if the times do not show it.
    models : list of columns, optional
        By default every numeric column that has no other meaning.
    horizon : int, optional
        For frames without cutoffs: how many ticks before its time each forecast was made.
    lead : int, optional
        For temporal frames without cutoffs: how many ticks pass between a forecast and its period. By default 0.
    reach : int, optional
        For how many cutoffs before the latest batch late and corrected values are still learned. By default 60, or
        three days' worth, and fewer in large hierarchies.
    combine : bool, default False
        Give one forecast from all models, as ``combined/online``, in place of one for each.
    regressors : list of columns, optional
        Further inputs that are known at the cutoff, and are the same for all series.
    settings
        For `OnlineReconciler`, such as ``feedback=True``.

    Attributes
    ----------
    remarks : list of str
        What the latest update could not learn, left empty or left out. The graver ones are warnings too.

    Examples
    --------
    >>> import pandas as pd
    >>> live = Reconciler(Hierarchy.from_edges({"total": ["a", "b"]}))
    >>> today = pd.DataFrame({"unique_id": ["total", "a", "b"], "ds": 2, "cutoff": 1, "ets": [9.0, 4.0, 5.0]})
    >>> live.update(today)["ets/online"].round(6).tolist()
    [9.0, 4.0, 5.0]
    """

    def __init__(
        self,
        hierarchy: Any,
        level: Iterable[float] | None = None,
        quantiles: Iterable[float] | None = None,
        *,
        freq: Any = None,
        models: Sequence[str] | None = None,
        horizon: int | None = None,
        lead: int | None = None,
        reach: int | None = None,
        combine: bool = False,
        regressors: Sequence[str] | None = None,
        **settings: Any,
    ) -> None:
        structure = hierarchies.hierarchy(hierarchy)
        if structure.period > 1 and horizon is not None:
            raise ValueError("a temporal hierarchy's forecasts cover a whole period; give lead in place of horizon")
        if structure.period == 1 and lead:
            raise ValueError("lead is for temporal hierarchies; give a cutoff column or horizon")
        if "batch" in settings:
            raise TypeError("frames take no batch; reconcile_online takes a column of groups as by=")
        if (fixed := settings.pop("fixed", None)) is not None:
            if overrides.is_table(fixed):
                raise TypeError("fixed takes node names here; give a table of overrides to update")
            named = {str(node): node for node in structure.nodes}
            settings["fixed"] = [named.get(str(node), node) for node in overrides.node_names(fixed)]
        inspect.signature(OnlineReconciler).bind(structure, **settings)  # a misspelt name fails now
        if combine and "fixed" in settings:
            raise ValueError("fixed nodes keep their base forecasts, but with combine they have no single one")
        if combine:
            settings["combine"] = True
        if regressors:
            settings["regressors"] = [regressors] if isinstance(regressors, str) else list(regressors)
        timing = Timing(
            None if horizon is None else whole_number("horizon", horizon, most=10**6),
            None if lead is None or structure.period == 1 else whole_number("lead", lead, least=0, most=10**6),
            plain_freq(freq),
        )
        chosen = None if models is None else [models] if isinstance(models, str) else list(models)
        reach = None if reach is None else whole_number("reach", reach, least=0)
        self.options = Options(quantile_suffixes(level, quantiles), chosen, timing, reach, settings)
        self.memory = Memory(structure)
        self.remarks: list[str] = []

    @property
    def hierarchy(self) -> Hierarchy:
        return self.memory.newest_hierarchy

    @property
    def reach(self) -> int | None:
        """As given, or as the latest update chose it."""
        return self.memory.reach if self.options.reach is None else self.options.reach

    def update(self, forecasts: Any, actuals: Any = None, *, fitted: Any = None, fixed: Any = None) -> Any:
        """Learn from what is new, and return the rows of the new cutoffs with a column ``model/online`` for each model.

        Corrected cutoffs are returned too, as is the latest batch if it only comes again. Input that is
        refused changes nothing.

        Parameters
        ----------
        forecasts : data frame of ``unique_id``, ``ds``, ``cutoff``, perhaps ``y``, and one column a model; or None
            A model's own intervals, such as ``model-lo-80`` and ``model-hi-80``, inform the reconciled ones.
        actuals : data frame of ``unique_id``, ``ds`` and ``y``, optional
            Any values: new, late, revised or given before. Only the leaves' are needed.
        fitted : data frame of ``unique_id``, ``ds``, ``y`` and each model's fitted values, optional
            Gives weights and intervals to the models that start with this update.
        fixed : data frame of ``unique_id``, ``ds``, perhaps ``cutoff``, and a column of values; or node names
            Overrides for this update, which the other nodes adjust to. Nothing is learned from them.
            Without values, the nodes keep their base forecasts.
        """
        given = {"forecasts": forecasts, "actuals": _unless_empty(actuals), "fitted": fitted}
        new, known, past = (None if frame is None else Frame.of(frame, name) for name, frame in given.items())
        with one_thread(self, "reconciler"):
            update = Update(self.memory, self.options, new, known, past, _unless_empty(fixed))
            self.memory, self.remarks = update.memory, update.losses + update.remarks
        for loss in update.losses:
            warnings.warn(loss, stacklevel=2)
        return None if new is None else new.as_given(update.result)

    def reconciler(self, model: str, series: str | None = None, lead: int | None = None) -> OnlineReconciler:
        """A copy of a model's `OnlineReconciler` at the latest cutoff, for its `weights` and `tuning`.

        A temporal hierarchy has one for each `lead`, and a purely temporal one for each `series` too.
        With `combine`, the only model is "combined".
        """
        memory = self.memory
        replay = Replay(memory, self.options.settings) if memory.last_cutoff != BEFORE_ALL else None
        plan = {} if replay is None else replay.rows_by_learner()
        keys = [k for k in plan if k.model == str(model) and series in (None, k.series) and lead in (None, k.lead)]
        if replay is None or len(keys) != 1:
            raise ValueError(
                f"say which (model, series, lead), of {shorten([tuple(key) for key in plan]) or 'none yet'}"
            )
        return replay.latest(keys[0], plan[keys[0]])

    def with_hierarchy(self, hierarchy: Any) -> Self:
        """A copy whose next forecasts are for another hierarchy. It keeps what was learned of the nodes that remain."""
        new, memory = hierarchies.hierarchy(hierarchy), self.memory
        was, becomes = Layout(self.hierarchy), Layout(new)
        if (new.period, becomes.by_series) != (self.hierarchy.period, was.by_series):
            raise ValueError(f"{new} does not span the same time as {self.hierarchy}; start a new state for it")
        if memory.last_cutoff == BEFORE_ALL:
            memory = replace(memory, hierarchy=new)
        elif not hierarchies.same_sums(new, self.hierarchy):
            changes = (*(change for change in memory.changes if change.cutoff is not None), HierarchyChange(None, new))
            gone = set() if was.by_series else {*memory.retired, *was.ids(None)} - set(becomes.ids(None))
            memory = replace(memory, changes=changes, retired=tuple(sorted(gone)))
        return self._of(memory, self.options)

    def with_options(
        self,
        level: Iterable[float] | None = None,
        quantiles: Iterable[float] | None = None,
        *,
        freq: Any = None,
        models: Sequence[str] | None = None,
        reach: int | None = None,
    ) -> Self:
        """A copy with other values for those arguments that do not shape the learning. The rest stay."""
        old, new = (
            self.options,
            Reconciler(self.hierarchy, level, quantiles, freq=freq, models=models, reach=reach).options,
        )
        options = replace(
            old,
            suffixes=old.suffixes if level is None and quantiles is None else new.suffixes,
            models=new.models or old.models,
            timing=old.timing._replace(freq=new.timing.freq or old.timing.freq),
            reach=old.reach if reach is None else new.reach,
        )
        return self._of(self.memory, options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything, as the command line's ``--state`` does. A crash leaves the old file or the new."""
        saved.write(Path(path), self.memory, self.options)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Continue from a file that `save` or the command line wrote. Loading runs no code from the file."""
        return cls._of(*saved.read(Path(path)))

    @classmethod
    def _of(cls, memory: Memory, options: Options) -> Self:
        live = cls.__new__(cls)
        live.memory, live.options, live.remarks = memory, options, []
        return live

    def __repr__(self) -> str:
        return f"frames.Reconciler({self.hierarchy}, models {self.memory.models})"


def _unless_empty(frame: Any) -> Any:
    """On some days no value arrives, or nothing is overridden."""
    return None if getattr(frame, "shape", (1,))[0] == 0 else frame
