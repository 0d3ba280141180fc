"""The `OnlineReconciler` class."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike

from cohercast._checks import DENSE_LIMIT, real_number, whole_number
from cohercast._files import replacing
from cohercast._kernels.online.engine import MODES
from cohercast.hierarchy.core import Hierarchy, by_label, require_hierarchy
from cohercast.hierarchy.structure import Name
from cohercast.reconciliation.forecast import Forecast, SpreadForecast
from cohercast.reconciliation.online import carrying, inputs, saved
from cohercast.reconciliation.online.model import Model
from cohercast.reconciliation.online.settings import Prior, Settings, checked_settings
from cohercast.reconciliation.online.state import Key, State
from cohercast.reconciliation.online.weights import Snapshot, Tuning, Weights
from cohercast.reconciliation.residuals import refuse_values

Quantiles = Mapping[float, ArrayLike] | None
_WINDOW_BYTES, _SHORTEST_WINDOW, _LONGEST_WINDOW = 2**28, 28, 365
_STEP, _OBSERVE, _ISSUE, _PREDICT = (MODES[name] for name in ("step", "observe", "issue", "predict"))


class OnlineReconciler:
    """Makes forecasts add up, with weights learned by recursive ridge regression as data arrives.

    A tick holds the base forecasts *issued now* and the leaves *observed now*. **observed[t] is not
    the outcome of base[t]**: the reconciler keeps what it issued, and pairs it with what is observed
    `horizon` ticks later.

    Parameters
    ----------
    hierarchy : Hierarchy
    horizon : int or list of int, default 1
        Ticks until a forecast's outcome is observed. A list adds an axis before the nodes and
        learns separate weights for each. Leave it alone for a temporal hierarchy.
    forgetting : float in (0, 1], or "auto"
        Giving it with `strength` or a `Prior` gives the plain recursion. Otherwise two ridges and two
        projections run side by side, and are averaged as far as each has paid.
    strength : float, list of float, "auto" or "mint"
        The prior's weight in pseudo-observations. A list has one for each horizon, or for each tick
        of a temporal hierarchy's period. "mint" estimates MinT's shrinkage recursively.
    prior : "variance", "bottom_up" or Prior
        Shrink toward variance-weighted least squares, toward bottom-up, or as given.
    batch : int, optional
        Advance this many independent hierarchies at once, along a first axis.
    update_every : int, default 1
        Update the weights only from every n-th tick's forecasts.
    nonnegative : bool, default False
        Move the means to the nearest coherent ones that have no negative leaf.
    full_covariance : bool, default False
        Track the leaves' correlations, for `Forecast.covariance` and `Forecast.sample`.
    window : int, optional
        Learn from the last `window` rows alone, in memory linear in the number of nodes. Unless the
        settings are explicit, a hierarchy that is too large without one picks its own.
    workers : int, default 1
        Threads that share a batch. Results do not depend on it.
    season : int, optional
        Ticks in a cycle, such as 24 for hours, so that intervals can follow it. A temporal hierarchy's is its period.
    intervals : "calibrated" or "plain"
        Quantiles learned from the residuals, or the faster Gaussian ones of the plain recursion.
    lead : int, default 0
        Ticks between the next one and the start of a temporal hierarchy's period.
    fixed : list of node names, optional
        Nodes that keep their base forecasts.
    feedback : bool, default False
        Also predict each forecast's error from past ones, and remove it as far as that has paid.
    models : list of str, optional
        Names of several models. `base` then has an axis for them before the nodes, with NaN where one is
        absent, and their weighted average is reconciled.

    Attributes
    ----------
    notes : dict
        Yours to fill with anything that JSON holds; it is saved with the state.

    Examples
    --------
    >>> r = OnlineReconciler(Hierarchy.from_edges({"total": ["north", "south"]}))
    >>> r.step(base=[10.0, 4.0, 5.0], observed=[4.2, 5.1]).mean.round(2)  # nothing is learned yet
    array([9.57, 4.29, 5.29])
    >>> f = r.step(base=[11.0, 4.5, 5.5], observed=[4.4, 5.5])  # the first forecast's outcome
    >>> f.mean.round(2)
    array([10.93,  4.92,  6.01])
    """

    def __init__(
        self,
        hierarchy: Hierarchy,
        horizon: int | Sequence[int] = 1,
        forgetting: float | str = "auto",
        strength: float | Sequence[float] | str = "auto",
        prior: str | Prior = "variance",
        batch: int | None = None,
        update_every: int = 1,
        nonnegative: bool = False,
        full_covariance: bool = False,
        window: int | None = None,
        workers: int = 1,
        season: int | None = None,
        intervals: str = "calibrated",
        lead: int = 0,
        fixed: Iterable[Name] | None = None,
        feedback: bool = False,
        models: Sequence[str] | None = None,
    ) -> None:
        settings = checked_settings(
            require_hierarchy(hierarchy),
            horizon=horizon,
            forgetting=forgetting,
            strength=strength,
            prior=prior,
            batch=batch,
            update_every=update_every,
            nonnegative=nonnegative,
            full_covariance=full_covariance,
            window=window,
            workers=workers,
            season=hierarchy.period if season is None and hierarchy.period > 1 else season,
            intervals=intervals,
            lead=lead,
            fixed=fixed,
            feedback=feedback,
            models=models,
        )
        implied = prior.inputs() if isinstance(prior, Prior) else None
        regressors = max(0, (implied or 0) - hierarchy.aggregation_matrix.shape[0])
        self._adopt(State(Model(hierarchy, _with_needed_window(hierarchy, settings), regressors)), {})

    def _adopt(self, state: State, notes: dict[str, Any]) -> None:
        self._state, self._model, self._engine, self.notes = state, state.model, state.engine, notes
        self.hierarchy, self.settings = state.model.hierarchy, state.model.settings
        axes = ("member",) * (self.settings.batch is not None) + ("horizon",) * isinstance(self.settings.horizon, tuple)
        self._context = (self.hierarchy, state.model.reader, axes)
        self._needs_finishing = self.settings.full_covariance or bool(self.settings.fixed)

    def step(
        self,
        base: ArrayLike,
        observed: ArrayLike | None,
        *,
        regressors: ArrayLike | None = None,
        row_variance: ArrayLike | None = None,
        base_quantiles: Quantiles = None,
        out: Forecast | None = None,
    ) -> Forecast:
        """One tick: learn from `observed`, then reconcile `base`. NaN marks a missing value.

        Parameters
        ----------
        base : array of shape ([batch,] [horizons,] [models,] nodes)
        observed : array of shape ([batch,] leaves), or None if nothing arrived
            For a temporal hierarchy the one newest value; for a cross-temporal one, each series' newest.
        regressors : array of shape ([batch,] [horizons,] regressors), optional
            Further inputs known now, such as 1 for an intercept. Give them at every tick or at none.
        row_variance : float or array of shape ([batch,] [horizons]), optional
            The variance of these forecasts' errors, relative to other ticks'.
        base_quantiles : mapping of probabilities to arrays shaped like `base`, optional
            The base model's own quantiles, with NaN where it has none. They are blended in as far as they have earned.
        out : Forecast, optional
            An earlier result of the same shape, to overwrite and return.
        """
        return self._advance(_STEP, False, base, observed, regressors, row_variance, base_quantiles, out)

    def run(
        self,
        base: ArrayLike,
        observed: ArrayLike | None,
        *,
        regressors: ArrayLike | None = None,
        row_variance: ArrayLike | None = None,
        base_quantiles: Quantiles = None,
        out: Forecast | None = None,
    ) -> Forecast:
        """Many ticks along axis 0, with the same numbers and state as repeated `step`.

        After Ctrl-C the state stands at a whole tick, which `ticks` gives.
        """
        return self._advance(_STEP, True, base, observed, regressors, row_variance, base_quantiles, out)

    def observe(self, observed: ArrayLike | None) -> None:
        """The first half of `step`: start a new tick and learn from `observed`.

        With a first axis of many ticks, pass through them all without issuing forecasts.
        """
        if self._engine.advance(_OBSERVE, False, None, observed, None, None, None, None) is None:
            many = np.ndim(observed) > len(self._model.call_shapes[1])  # type: ignore[arg-type]
            ready = inputs.prepare(self._model, self.ticks, many, False, None, observed, None, None, None)
            self._engine.advance(_OBSERVE, many, *ready, None)

    def issue(
        self,
        base: ArrayLike,
        *,
        regressors: ArrayLike | None = None,
        row_variance: ArrayLike | None = None,
        base_quantiles: Quantiles = None,
        out: Forecast | None = None,
    ) -> Forecast:
        """The second half of `step`: reconcile `base` and keep it to learn from. At most once a tick."""
        return self._advance(_ISSUE, False, base, None, regressors, row_variance, base_quantiles, out)

    def predict(
        self,
        base: ArrayLike,
        *,
        regressors: ArrayLike | None = None,
        row_variance: ArrayLike | None = None,
        base_quantiles: Quantiles = None,
    ) -> Forecast:
        """Reconcile with the current weights, changing nothing. `base` may have a first axis of many rows."""
        many = np.ndim(base) > len(self._model.call_shapes[0])
        return self._advance(_PREDICT, many, base, None, regressors, row_variance, base_quantiles, None)

    @property
    def ticks(self) -> int:
        """Ticks observed so far."""
        return int(self._engine.position[0])

    def tuning(self, *, horizon: int | None = None, member: int | None = None) -> Tuning:
        """What the latest forecasts leaned on, for one of several horizons or members if there are several."""
        with self._engine:
            return self._snapshot(horizon, member).tuning()

    def weights(self, *, horizon: int | None = None, member: int | None = None) -> Weights:
        """The map that reconciled the latest forecasts, before any feedback, with its covariance and projection."""
        with self._engine:
            return self._snapshot(horizon, member).applied()

    def sparse_weights(
        self, l1: float, l2: float = 0.0, *, horizon: int | None = None, member: int | None = None
    ) -> Weights:
        """Lasso or elastic-net weights from the same rows, shrunk toward bottom-up.

        For each leaf they minimise ``MSE / 2 + l1 |theta|_1 + l2 |theta|^2 / 2``, with inputs and
        errors scaled to unit mean square. So `l1` is the correlation below which an input is left out.
        """
        with self._engine:
            return self._snapshot(horizon, member).elastic_net(real_number("l1", l1), real_number("l2", l2))

    def warm_start(self, residuals: ArrayLike) -> None:
        """Before the first tick, learn from the base model's past errors, so that there are weights and intervals.

        They count for less than the errors to come, since in-sample ones are optimistic.

        Parameters
        ----------
        residuals : array of shape (rows, nodes), (rows, horizons, nodes) or (rows, batch, horizons, nodes)
            Actual less base forecast, oldest first, with NaN for gaps. Without horizons they are taken
            as one step ahead, and are widened for the longer ones.
        """
        values, (members, horizons) = by_label("residuals", residuals, self.hierarchy.nodes), self._axes_sizes
        nodes = len(self.hierarchy.nodes)
        if not values.size or values.shape[1:] not in ((nodes,), (horizons, nodes), (members, horizons, nodes)):
            raise ValueError(
                f"residuals has shape {values.shape}, but must be (rows, {nodes}) or (rows, {horizons}, {nodes}), "
                "with at least one row"
            )
        refuse_values("residuals", values, self.hierarchy, allow_gaps=True)
        with self._engine:
            if self._engine.position[2]:
                raise RuntimeError("warm_start must come before the first forecasts")
            spread_out = values.reshape(len(values), *[1] * (4 - values.ndim), *values.shape[1:])
            carrying.warm_start(self._state, spread_out, one_step=values.ndim == 2)

    def with_hierarchy(self, hierarchy: Hierarchy) -> OnlineReconciler:
        """A copy for a changed hierarchy. It keeps what was learned about the nodes that remain, matched by name."""
        if require_hierarchy(hierarchy).period != self.hierarchy.period:
            raise ValueError(f"the new hierarchy spans {hierarchy.period} ticks, but this one {self.hierarchy.period}")
        if isinstance(self.settings.prior, Prior) and self.settings.prior.inputs():
            raise ValueError("a Prior with a matrix belongs to one hierarchy; start a new reconciler for another")
        return self._changed(hierarchy, fixed=set(hierarchy.nodes).intersection(self.settings.fixed))

    def with_horizons(self, horizons: Sequence[int]) -> OnlineReconciler:
        """A copy that also has these horizons, which start from nothing. It lists them all in rising order."""
        merged = {*self.settings.horizons, *(whole_number("a horizon", ahead) for ahead in horizons)}
        return self._changed(self.hierarchy, horizon=sorted(merged))

    def with_models(self, models: Sequence[str]) -> OnlineReconciler:
        """A copy that also combines these models, which it lists last. Each starts with an equal share."""
        if not (old := self.settings.models):
            raise ValueError("this reconciler takes a single model; start one with models=[...]")
        changed = self._changed(self.hierarchy, models=[*old, *(name for name in models if name not in old)])
        carrying.admit_models(changed._state, old)
        return changed

    def member(self, index: int) -> OnlineReconciler:
        """A copy of one member of a fleet, as a lone reconciler."""
        index = whole_number("member", index, 0, self._model.members - 1)
        return self._changed(self.hierarchy, slice(index, index + 1), batch=None)

    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write the whole state, pending forecasts included. A crash leaves the old file or the new.

        An open binary file will do in place of a path.
        """
        if not isinstance(path, str | os.PathLike):
            return saved.write(self._state, self.notes, path)
        with replacing(path) as scratch, scratch.open("wb") as file:
            return self.save(file)

    @classmethod
    def load(cls, path: str | os.PathLike[str] | IO[bytes]) -> OnlineReconciler:
        """Continue from what `save` wrote, at a path or in a seekable file. Loading runs no code from it."""
        if not isinstance(path, str | os.PathLike):
            return cls._of(*saved.read(path, str(getattr(path, "name", "the content"))))
        with Path(path).open("rb") as file:
            return cls.load(file)

    def to_bytes(self) -> bytes:
        """What `save` would write, for a database or a message."""
        self.save(file := io.BytesIO())
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> OnlineReconciler:
        return cls.load(io.BytesIO(content))

    def __copy__(self) -> OnlineReconciler:
        """Shares nothing that changes, so either can go on alone."""
        return self._of(self._state.copy(), deepcopy(self.notes))

    __getstate__ = to_bytes

    def __setstate__(self, content: bytes) -> None:
        self._adopt(*saved.read(io.BytesIO(content), "the pickle"))

    def __repr__(self) -> str:
        chosen = f", {self.tuning()}" if not self.settings.lead_shape else ""
        return f"OnlineReconciler({self.hierarchy}, {self.ticks} ticks{chosen})"

    @classmethod
    def _of(cls, state: State, notes: dict[str, Any]) -> OnlineReconciler:
        reconciler = cls.__new__(cls)
        reconciler._adopt(state, notes)
        return reconciler

    @property
    def _axes_sizes(self) -> tuple[int, int]:
        return self._model.members, len(self.settings.horizons)

    def _changed(self, hierarchy: Hierarchy, members: slice = slice(None), **changes: Any) -> OnlineReconciler:
        old, settings = self._model, checked_settings(hierarchy, **vars(self.settings) | changes)
        model = Model(hierarchy, settings, old.regressors, old.takes_stated, old.constants)
        with self._engine:
            return self._of(carrying.carried(self._state, model, members), deepcopy(self.notes))

    def _advance(
        self,
        mode: int,
        many: bool,
        base: Any,
        observed: Any,
        regressors: Any,
        row_variance: Any,
        quantiles: Any,
        out: Any,
    ) -> Forecast:
        if out is None:
            targets = None
        elif isinstance(out, SpreadForecast):
            targets = (out.mean, out._spread, out.skipped)
        else:
            raise TypeError(f"out must be an earlier result of this method, not {type(out).__name__}")
        arrays = None
        if quantiles is None:
            arrays = self._engine.advance(mode, many, base, observed, regressors, row_variance, None, targets)
        if arrays is None:
            arrays = self._advance_converted(mode, many, (base, observed, regressors, row_variance, quantiles), targets)
        forecast: SpreadForecast = SpreadForecast.__new__(SpreadForecast) if out is None else out
        SpreadForecast.__init__(forecast, arrays, self._context)
        if self._needs_finishing:
            self._finish(forecast, many, base)
        return forecast

    def _advance_converted(self, mode: int, many: bool, arguments: tuple[Any, ...], targets: Any) -> Any:
        """The slow way in: convert and check the arguments, and make room for regressors and quantiles."""
        base, observed, regressors, row_variance, quantiles = arguments
        state, model, count = self._state, self._model, inputs.regressor_count(regressors, many)
        if quantiles is not None and self.settings.intervals == "plain":
            raise ValueError('intervals="plain" has no use for base_quantiles; leave one of them out')
        if quantiles is not None and self.settings.models:
            raise ValueError("base_quantiles cannot be combined; with models, intervals are learned from the errors")
        with ExitStack() as held:
            if enlarged := count != model.regressors or (quantiles is not None and not model.takes_stated):
                held.enter_context(state.engine)
                if count != model.regressors and state.engine.position[2]:
                    raise ValueError(f"earlier ticks had {model.regressors} regressors, but this call has {count}")
                if state.engine.handle is not None:
                    raise ValueError("a reconciler cannot start taking regressors or quantiles once C code has it")
                stated = model.takes_stated or quantiles is not None
                state = carrying.carried(state, Model(self.hierarchy, self.settings, count, stated, model.constants))
            inputs_given = base, observed, regressors if count else None, row_variance, quantiles
            ready = inputs.prepare(state.model, self.ticks, many, True, *inputs_given)
            try:
                arrays = state.engine.advance(mode, many, *ready, targets)
            finally:  # after Ctrl-C too
                if enlarged and state.engine.position != self._engine.position:
                    self._adopt(state, self.notes)
                    held.pop_all()  # the old engine stays locked, so no thread can lose a tick in it
        if arrays is None:
            shape = (*np.shape(base)[:many], *self.settings.lead_shape, len(self.hierarchy.nodes))
            raise ValueError(f"out must be a writable result of shape {shape}, not {targets[0].shape}")
        return arrays

    def _finish(self, forecast: SpreadForecast, many: bool, base: Any) -> None:
        if self.settings.full_covariance and not many:
            each = [self._state[Key(h, "correlation/products")] for h in range(len(self.settings.horizons))]
            forecast._products = np.stack(each, axis=1).reshape(*self.settings.lead_shape, *each[0].shape[1:])
        if self.settings.fixed:
            fixed = set(self.settings.fixed)
            held = [node in fixed for node in self.hierarchy.nodes] & ~np.isnan(forecast.mean)
            values = np.where(held, by_label("base", base, self.hierarchy.nodes), np.nan)
            forecast.mean[...] = forecast.overridden(values).mean

    def _snapshot(self, horizon: int | None, member: int | None) -> Snapshot:
        horizons, members = self.settings.horizons, self._model.members
        if horizon not in horizons and (horizon is not None or len(horizons) > 1):
            raise ValueError(f"say which horizon, one of {list(horizons)}; got horizon={horizon}")
        if member is None and members > 1:
            raise ValueError(f"say which member, from 0 to {members - 1}")
        h = 0 if horizon is None else horizons.index(horizon)
        return Snapshot(self._model, self._state.of_member(h, whole_number("member", member or 0, 0, members - 1)), h)


def _with_needed_window(hierarchy: Hierarchy, settings: Settings) -> Settings:
    """Explicit settings promise the exact recursion, so they never get a window unasked."""
    (k, m), horizons = hierarchy.aggregation_matrix.shape, len(settings.horizons)
    dense = 2 * k * (m + 2 * k) + 2 * (k + m) ** 2 * (settings.strength == "mint")
    if not settings.tuned or settings.window is not None or 8 * horizons * dense <= 0.9 * DENSE_LIMIT:
        return settings
    rows = _WINDOW_BYTES // (8 * horizons * (k + m))
    return replace(settings, window=int(min(max(rows, _SHORTEST_WINDOW), _LONGEST_WINDOW)))
