"""The `OnlineReconciler` class."""

import os
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cohercast._checks import real_number, whole_number
from cohercast._files import replacing
from cohercast._kernels.engine import MODES
from cohercast.hierarchy.core import Hierarchy, require_hierarchy
from cohercast.reconciliation.forecast import Forecast, StudentForecast
from cohercast.reconciliation.online import inputs, saved
from cohercast.reconciliation.online.settings import Prior, checked_settings
from cohercast.reconciliation.online.state import State
from cohercast.reconciliation.online.weights import Snapshot, Tuning, Weights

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
        Raise negative leaves to 0 before adding up.
    full_covariance : bool, default False
        Track the leaves' correlations, for `Forecast.covariance` and `Forecast.sample`.
    window : int, optional
        Learn from the last `window` rows alone, in memory linear in the number of nodes.
    workers : int, default 1
        Threads that share a batch. Results do not depend on it.

    Attributes
    ----------
    notes : dict
        Yours to fill with anything that JSON holds; it is saved with the state.

    Examples
    --------
    >>> r = OnlineReconciler(Hierarchy.from_edges({"total": ["north", "south"]}))
    >>> r.step(base=[10.0, 4.0, 5.0], observed=[4.2, 5.1]).mean  # nothing learned yet: bottom-up
    array([9., 4., 5.])
    >>> f = r.step(base=[11.0, 4.5, 5.5], observed=[4.4, 5.5])  # the first forecast's outcome
    >>> f.mean.round(2)
    array([10.94,  4.89,  6.05])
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
        )
        implied = prior.inputs() if isinstance(prior, Prior) else None
        regressors = max(0, (implied or 0) - hierarchy.aggregation_matrix.shape[0])
        self._adopt(State(hierarchy, settings, regressors).allocate(), {})

    def _adopt(self, state: State, notes: dict[str, Any]) -> None:
        self._state, self._engine, self.notes = state, state.engine, notes
        self.hierarchy, self.settings = state.hierarchy, state.settings
        axes = ("member",) * (self.settings.batch is not None) + ("horizon",) * isinstance(self.settings.horizon, tuple)
        self._context = (self.hierarchy, self.settings.nonnegative, axes)

    def step(
        self,
        base: ArrayLike,
        observed: ArrayLike | None,
        *,
        regressors: ArrayLike | None = None,
        row_variance: ArrayLike | None = None,
        out: Forecast | None = None,
    ) -> Forecast:
        """One tick: learn from `observed`, then reconcile `base`. NaN marks a missing value.

        Parameters
        ----------
        base : array of shape ([batch,] [horizons,] nodes)
        observed : array of shape ([batch,] leaves), or None if nothing arrived
            For a temporal hierarchy the one newest value; for a cross-temporal one, each series' newest.
        regressors : array of shape ([batch,] [horizons,] regressors), optional
            Further inputs known now, such as 1 for an intercept. Give them at every tick or at none.
        row_variance : float or array of shape ([batch,] [horizons]), optional
            The variance of these forecasts' errors, relative to other ticks'.
        out : Forecast, optional
            An earlier result of the same shape, to overwrite and return.
        """
        return self._advance(_STEP, False, base, observed, regressors, row_variance, out)

    def run(
        self,
        base: ArrayLike,
        observed: ArrayLike | None,
        *,
        regressors: ArrayLike | None = None,
        row_variance: ArrayLike | None = None,
        out: Forecast | None = None,
    ) -> Forecast:
        """Many ticks along axis 0, with the same numbers and state as repeated `step`.

        After Ctrl-C the state stands at a whole tick, which `ticks` gives.
        """
        return self._advance(_STEP, True, base, observed, regressors, row_variance, out)

    def observe(self, observed: ArrayLike | None) -> None:
        """The first half of `step`: start a new tick and learn from `observed`.

        With a first axis of many ticks, pass through them all without issuing forecasts.
        """
        if self._engine.advance(_OBSERVE, False, None, observed, None, None, None) is None:
            many = np.ndim(observed) > len(self._state.observed_shape)  # type: ignore[arg-type]
            ready = inputs.prepare(self._state, many, False, None, observed, None, None)
            self._engine.advance(_OBSERVE, many, *ready, None)

    def issue(
        self,
        base: ArrayLike,
        *,
        regressors: ArrayLike | None = None,
        row_variance: ArrayLike | None = None,
        out: Forecast | None = None,
    ) -> Forecast:
        """The second half of `step`: reconcile `base` and keep it to learn from. At most once a tick."""
        return self._advance(_ISSUE, False, base, None, regressors, row_variance, out)

    def predict(
        self, base: ArrayLike, *, regressors: ArrayLike | None = None, row_variance: ArrayLike | None = None
    ) -> Forecast:
        """Reconcile with the current weights, changing nothing. `base` may have a first axis of many rows."""
        many = np.ndim(base) > len(self._state.base_shape)
        return self._advance(_PREDICT, many, base, None, regressors, row_variance, None)

    @property
    def ticks(self) -> int:
        """Ticks observed so far."""
        return int(self._engine.position[0])

    def tuning(self, *, horizon: int | None = None, member: int | None = None) -> Tuning:
        """The forgetting and strength in use, for one of several horizons or members if there are several."""
        with self._engine:
            return self._snapshot(horizon, member).tuning()

    def weights(self, *, horizon: int | None = None, member: int | None = None) -> Weights:
        """The current theta, with its covariance and the projection matrix."""
        with self._engine:
            return self._snapshot(horizon, member).ridge()

    def sparse_weights(
        self, l1: float, l2: float = 0.0, *, horizon: int | None = None, member: int | None = None
    ) -> Weights:
        """Lasso or elastic-net weights from the same rows, shrunk toward bottom-up.

        For each leaf they minimise ``MSE / 2 + l1 |theta|_1 + l2 |theta|^2 / 2``, with inputs and
        errors scaled to unit mean square. So `l1` is the correlation below which an input is left out.
        """
        with self._engine:
            return self._snapshot(horizon, member).elastic_net(real_number("l1", l1), real_number("l2", l2))

    def with_horizons(self, horizons: Sequence[int]) -> "OnlineReconciler":
        """A copy that also has these horizons, which start from nothing. It lists them all in rising order."""
        merged = tuple(sorted({*self.settings.horizons, *(whole_number("a horizon", ahead) for ahead in horizons)}))
        grown = OnlineReconciler.__new__(OnlineReconciler)
        with self._engine:
            grown._adopt(self._state.with_horizons(merged), deepcopy(self.notes))
        return grown

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole state, pending forecasts included. A crash leaves the old file or the new."""
        parts = saved.encode(self._state, self.notes)
        with replacing(path) as scratch, scratch.open("wb") as file:
            file.writelines(parts)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "OnlineReconciler":
        """Continue from a file that `save` wrote. Loading runs no code from the file."""
        reconciler = cls.__new__(cls)
        reconciler._adopt(*saved.decode(Path(path).read_bytes(), str(path)))
        return reconciler

    def __getstate__(self) -> bytes:
        return b"".join(saved.encode(self._state, self.notes))

    def __setstate__(self, content: bytes) -> None:
        self._adopt(*saved.decode(content, "the pickle"))

    def __repr__(self) -> str:
        chosen = f", {self.tuning()}" if not self.settings.lead_shape else ""
        return f"OnlineReconciler({self.hierarchy}, {self.ticks} ticks{chosen})"

    def _advance(
        self, mode: int, many: bool, base: Any, observed: Any, regressors: Any, row_variance: Any, out: Any
    ) -> Forecast:
        if out is None:
            targets = None
        elif isinstance(out, StudentForecast):
            targets = (out.mean, out._variance, out._tail, out.skipped)
        else:
            raise TypeError(f"out must be an earlier result of this method, not {type(out).__name__}")
        arrays = self._engine.advance(mode, many, base, observed, regressors, row_variance, targets)
        if arrays is None:
            arrays = self._advance_converted(mode, many, base, observed, regressors, row_variance, targets)
        forecast: StudentForecast = StudentForecast.__new__(StudentForecast) if out is None else out
        StudentForecast.__init__(forecast, arrays, self._context)
        if self.settings.full_covariance and not many:
            each = zip(self._state.models, self._engine.states, strict=True)
            products = np.stack([self._state.read(m.state, states, "correlation") for m, states in each], axis=1)
            forecast._products = products.reshape(*self.settings.lead_shape, *products.shape[-2:])
        return forecast

    def _advance_converted(
        self, mode: int, many: bool, base: Any, observed: Any, regressors: Any, row_variance: Any, targets: Any
    ) -> Any:
        """The slow way in: convert and check the arguments. The first forecasts fix the number of regressors."""
        state, count = self._state, inputs.regressor_count(regressors, many)
        if count != state.regressors:
            with state.engine:
                if state.engine.position[2]:
                    raise ValueError(f"earlier ticks had {state.regressors} regressors, but this call has {count}")
                state = state.with_regressors(count)
        ready = inputs.prepare(state, many, True, base, observed, regressors if count else None, row_variance)
        arrays = state.engine.advance(mode, many, *ready, targets)
        if arrays is None:
            raise ValueError(f"out must be a writable result of shape {np.shape(base)}, not {targets[0].shape}")
        if mode != _PREDICT and state is not self._state:
            self._adopt(state, self.notes)
        return arrays

    def _snapshot(self, horizon: int | None, member: int | None) -> Snapshot:
        horizons, members = self.settings.horizons, self._state.members
        if horizon not in horizons and (horizon is not None or len(horizons) > 1):
            raise ValueError(f"say which horizon, one of {list(horizons)}; got horizon={horizon}")
        if member is None and members > 1:
            raise ValueError(f"say which member, from 0 to {members - 1}")
        h = 0 if horizon is None else horizons.index(horizon)
        member = whole_number("member", member or 0, 0, members - 1)
        solvers = self._engine.window_solvers[h]
        return Snapshot(self._state.models[h], self._state.of_member(h, member), solvers[member] if solvers else None)
