"""An online reconciler's settings, checked once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cohercast._checks import Floats, as_floats, one_of, real_number, whole_number
from cohercast.hierarchy.core import Hierarchy, require_nonnegative_weights
from cohercast.hierarchy.structure import Name
from cohercast.reconciliation.projection import fixed_positions, independent

INTERVALS = ("calibrated", "plain")
_MOST_HORIZONS, _MOST_MODELS = 4096, 256
_LARGEST_STRENGTH = 1e30


@dataclass(frozen=True, eq=False)
class Prior:
    """A fixed Gaussian prior on the weights theta, in the data's own units.

    Parameters
    ----------
    precision : float, or symmetric positive semi-definite array of shape (inputs, inputs)
        Q; a number means that multiple of the identity. Inputs are the aggregates, then any regressors.
    mean : float or array of shape (inputs, leaves), default 0
        theta0.
    """

    precision: ArrayLike
    mean: ArrayLike = 0.0

    def __post_init__(self) -> None:
        precision, mean = as_floats("precision", self.precision).copy(), as_floats("mean", self.mean).copy()
        if precision.ndim not in (0, 2) or precision.shape[:1] != precision.shape[1:] or precision.size == 0:
            raise ValueError(f"precision must be a number or a square matrix, but has shape {precision.shape}")
        if mean.ndim not in (0, 2):
            raise ValueError(f"mean must be a number or an (inputs, leaves) matrix, but has shape {mean.shape}")
        if not (np.isfinite(precision).all() and np.isfinite(mean).all()):
            raise ValueError("a prior's precision and mean must be finite")
        rounding = 1e-10 * np.abs(precision).max()
        if np.abs(precision - precision.T).max() > rounding:
            raise ValueError("precision must be symmetric")
        if np.linalg.eigvalsh(np.atleast_2d(precision))[0] < -rounding:
            raise ValueError("precision must be positive semi-definite: it has a negative eigenvalue")
        object.__setattr__(self, "precision", precision)
        object.__setattr__(self, "mean", mean)

    def inputs(self) -> int | None:
        """The number of inputs that this prior's matrices imply, if it has any."""
        return next((np.shape(part)[0] for part in (self.precision, self.mean) if np.ndim(part)), None)

    def require_size(self, inputs: int, leaves: int) -> None:
        for name, part, shape in (
            ("precision", self.precision, (inputs, inputs)),
            ("mean", self.mean, (inputs, leaves)),
        ):
            if np.shape(part) not in ((), shape):
                raise ValueError(
                    f"the prior's {name} has shape {np.shape(part)}, but {inputs} inputs (aggregates, then "
                    f"regressors) and {leaves} leaves need {shape}"
                )

    def pull(self, inputs: int, leaves: int) -> Floats | None:
        """Q theta0, or None where it is zero."""
        if not np.any(self.mean):
            return None
        return np.asarray(np.dot(self.precision, np.broadcast_to(self.mean, (inputs, leaves))))


@dataclass(frozen=True)
class Settings:
    """The arguments of `OnlineReconciler`, in plain types."""

    horizon: int | tuple[int, ...]
    forgetting: str | float
    strength: str | float | tuple[float, ...]
    prior: str | Prior
    batch: int | None
    update_every: int
    nonnegative: bool
    full_covariance: bool
    window: int | None
    workers: int
    season: int | None
    intervals: str
    lead: int
    fixed: tuple[Name, ...]
    feedback: bool
    models: tuple[str, ...]

    @property
    def horizons(self) -> tuple[int, ...]:
        return self.horizon if isinstance(self.horizon, tuple) else (self.horizon,)

    @property
    def tuned(self) -> bool:
        return self.forgetting == "auto" or (self.strength == "auto" and not isinstance(self.prior, Prior))

    @property
    def lead_shape(self) -> tuple[int, ...]:
        """The axes of one tick's forecasts before the nodes."""
        members = () if self.batch is None else (self.batch,)
        return (*members, len(self.horizon)) if isinstance(self.horizon, tuple) else members


def checked_settings(
    hierarchy: Hierarchy,
    *,
    horizon: Any,
    forgetting: Any,
    strength: Any,
    prior: Any,
    batch: Any,
    update_every: Any,
    nonnegative: Any,
    full_covariance: Any,
    window: Any,
    workers: Any,
    season: Any = None,
    intervals: Any = "calibrated",
    lead: Any = 0,
    fixed: Any = None,
    feedback: Any = False,
    models: Any = None,
) -> Settings:
    if isinstance(forgetting, str):
        one_of("forgetting, if not a number,", forgetting, ("auto",))
    elif (forgetting := real_number("forgetting", forgetting, most=1)) == 0:
        raise ValueError("forgetting must be above 0 and at most 1, such as 0.995")
    if not isinstance(prior, Prior):
        one_of("prior, if not a Prior,", prior, ("variance", "bottom_up"))
    if nonnegative:
        require_nonnegative_weights(hierarchy)
    horizon = _checked_horizon(hierarchy, horizon)
    strength = _checked_strength(hierarchy, horizon, strength)
    if isinstance(prior, Prior) and strength != "auto":
        raise ValueError("a Prior carries its own strength in its precision; leave strength alone")
    if window is not None:
        window = whole_number("window", window)
        if not isinstance(strength, str) and np.min(strength) == 0:
            raise ValueError("a window needs a strength above 0, since it may hold fewer rows than there are weights")
    if (lead := whole_number("lead", lead, least=0)) and hierarchy.period == 1:
        raise ValueError("lead is for a temporal hierarchy; for any other, give a longer horizon")
    models, fixed = _checked_models(models), _checked_fixed(hierarchy, fixed)
    if models and fixed:
        raise ValueError("fixed nodes keep their base forecasts, but with several models they have no single one")
    return Settings(
        horizon,
        forgetting,
        strength,
        prior,
        None if batch is None else whole_number("batch", batch),
        whole_number("update_every", update_every),
        bool(nonnegative),
        bool(full_covariance),
        window,
        whole_number("workers", workers, most=256),
        None if season is None else whole_number("season", season),
        one_of("intervals", intervals, INTERVALS),
        lead,
        fixed,
        bool(feedback),
        models,
    )


def _checked_fixed(hierarchy: Hierarchy, fixed: Any) -> tuple[Name, ...]:
    nodes = fixed_positions(fixed, hierarchy)
    if len(free := independent(hierarchy, nodes)) < len(nodes):
        raise ValueError(
            f"{hierarchy.nodes[np.setdiff1d(nodes, free)[0]]!r} follows from the other fixed nodes, so they cannot all "
            "keep their forecasts; fix fewer"
        )
    return tuple(hierarchy.nodes[j] for j in nodes)


def _checked_models(models: Any) -> tuple[str, ...]:
    if models is None:
        return ()
    if not _is_list(models) or not all(isinstance(name, str) for name in models):
        raise TypeError(f'models must be a list of names, such as ["ets", "lgbm"], not {models!r}')
    if len(models) > _MOST_MODELS:
        raise ValueError(f"at most {_MOST_MODELS} models can be combined, not {len(models)}")
    if len(set(models)) < len(models):
        raise ValueError(f"a name is repeated in models={list(models)}")
    return tuple(map(str, models))


def _is_list(value: object) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, str)) or getattr(value, "ndim", 0) > 0


def _checked_horizon(hierarchy: Hierarchy, horizon: Any) -> int | tuple[int, ...]:
    if _is_list(horizon):
        if not 0 < len(horizon) <= _MOST_HORIZONS:
            raise ValueError(f"horizon must list from 1 to {_MOST_HORIZONS} horizons, not {len(horizon)}")
        horizon = tuple(whole_number("a horizon", ahead) for ahead in horizon)
        if len(set(horizon)) < len(horizon):
            raise ValueError(f"a horizon is repeated in {list(horizon)}")
    else:
        horizon = whole_number("horizon", horizon)
    if hierarchy.period > 1 and horizon != 1:
        raise ValueError(
            "leave horizon alone for a temporal hierarchy: its forecasts already cover the next "
            f"{hierarchy.period} ticks"
        )
    return horizon  # type: ignore[no-any-return]


def _checked_strength(
    hierarchy: Hierarchy, horizon: int | tuple[int, ...], strength: Any
) -> str | float | tuple[float, ...]:
    if isinstance(strength, str):
        return one_of("strength, if not a number,", strength, ("auto", "mint"))
    if not _is_list(strength):
        return real_number("strength", strength, most=_LARGEST_STRENGTH)
    expected = len(horizon) if isinstance(horizon, tuple) else hierarchy.period
    if len(strength) != expected:
        raise ValueError(f"strength lists {len(strength)} values, but needs {expected}: one for each horizon")
    return tuple(real_number("a strength", value, most=_LARGEST_STRENGTH) for value in strength)
