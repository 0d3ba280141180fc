"""Turns a call's arguments into what the engine takes, or says what is wrong with them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cohercast._checks import LARGEST_VALUE, Floats, as_floats, first_index, real_number
from cohercast._kernels.online.calibrators.readers import t4_quantile
from cohercast.hierarchy.core import by_label
from cohercast.reconciliation.online.model import Model


def regressor_count(regressors: Any, many: bool) -> int:
    if regressors is None:
        return 0
    shape = as_floats("regressors", regressors).shape
    return shape[-1] if len(shape) > many else 1


def prepare(
    model: Model,
    clock: int,
    many: bool,
    issues: bool,
    base: Any,
    observed: Any,
    regressors: Any,
    row_variance: Any,
    quantiles: Any,
) -> tuple[Any, Any, Any, Any, Any]:
    """(base, observed, regressors, row_variance, stated) as contiguous float64 arrays of the engine's shapes."""
    hierarchy, settings, stated = model.hierarchy, model.settings, None
    base_shape, observed_shape, regressor_shape = model.call_shapes
    axes = ["member"] * (settings.batch is not None) + ["horizon"] * isinstance(settings.horizon, tuple)
    ticks: tuple[int, ...] = ()
    if issues:
        base = by_label("base", base, hierarchy.nodes)
        ticks = (base.shape[:1] or (1,)) if many else ()
        if base.shape != (*ticks, *base_shape):
            layout = ", ".join(
                f"{axis}s" for axis in ["tick"] * many + axes + ["model"] * bool(settings.models) + ["node"]
            )
            raise ValueError(
                f"base has shape {base.shape}, but must be ({layout}) = {_shape(many, base_shape)}"
                + _wrong_method(base.shape, base_shape, many)
            )
        if regressors is not None:
            regressors = as_floats("regressors", regressors)
            regressors = regressors if regressors.ndim > many else regressors[..., None]
            regressors = _spread("regressors", regressors, (*ticks, *regressor_shape), keeps_last=True)
        if row_variance is not None:
            rows = (*ticks, *settings.lead_shape)
            row_variance = _spread("row_variance", as_floats("row_variance", row_variance), rows, False)
    if observed is not None:
        observed = by_label("observed", observed, hierarchy.leaves)
        ticks = ticks if issues else observed.shape[:many]
        expected = (*ticks, *observed_shape)
        if observed.shape == (*expected, 1) and len(hierarchy.leaves) == hierarchy.period:
            observed = observed.reshape(expected)
        if observed.shape != expected:
            what = "the newest value of each series" if hierarchy.period > 1 else "the leaves alone"
            raise ValueError(
                f"observed has shape {observed.shape}, but must be {expected}: {what}, for each tick of base"
            )

    if settings.batch is None:
        series = hierarchy.leaves
        if hierarchy.period > 1:
            series = tuple(str(leaf).rpartition("@")[0] or "the series" for leaf in series[:: hierarchy.period])
        _refuse_overflow("base", base, many, clock, "node", hierarchy.nodes)
        _refuse_overflow("observed", observed, many, clock, "node", series)
        _refuse_overflow("regressors", regressors, many, clock, "column", range(model.regressors))
        if row_variance is not None and (bad := ~((row_variance > 0) & (row_variance <= LARGEST_VALUE))).any():
            where = first_index(bad)
            raise ValueError(
                f"row_variance must be positive and finite, but is {row_variance[where]} at tick "
                f"{where[0] if many else clock}"
            )
    if quantiles is not None:
        stated = _stated_scales(model, base, quantiles, many, clock)
    return base, observed, regressors, row_variance, stated


def _stated_scales(model: Model, base: Floats, quantiles: Any, many: bool, clock: int) -> Floats:
    """(..., 2, nodes): the scales at which a t with four degrees of freedom reaches as far below and above `base`."""
    if not isinstance(quantiles, Mapping):
        raise TypeError(f"base_quantiles must map probabilities to arrays, as in {{0.1: low}}, not {type(quantiles)}")
    nodes = model.hierarchy.nodes
    distances, expected = np.zeros((2, 2, *base.shape))
    for key, given in quantiles.items():
        if not 0 < (p := real_number("a probability in base_quantiles", key)) < 1:
            raise ValueError(f"base_quantiles has the probability {key}; each must lie strictly between 0 and 1")
        values = by_label(name := f"base_quantiles[{key}]", given, nodes)
        if values.shape != base.shape:
            raise ValueError(f"{name} has shape {values.shape}, but must be like base, {base.shape}")
        if model.settings.batch is None:
            _refuse_overflow(name, values, many, clock, "node", nodes)
        if p != 0.5:
            with np.errstate(invalid="ignore"):
                distance = values - base if p > 0.5 else base - values
            known = ~np.isnan(distance)
            np.add(distances[int(p > 0.5)], distance, out=distances[int(p > 0.5)], where=known)
            expected[int(p > 0.5)] += abs(t4_quantile(p)) * known
    scales = np.divide(distances, expected, out=np.full(distances.shape, np.nan), where=expected > 0)
    scales = np.where(np.isnan(scales), scales[::-1], scales)
    return np.stack(list(np.where(np.isinf(scales), np.inf, np.clip(scales, 0, LARGEST_VALUE))), axis=-2)


def _shape(many: bool, shape: tuple[int, ...]) -> str:
    return f"(ticks, {', '.join(map(str, shape))})" if many else str(shape)


def _wrong_method(shape: tuple[int, ...], one_tick: tuple[int, ...], many: bool) -> str:
    if many:
        return "; use step() for one tick" if shape == one_tick else ""
    return "; use run() for many ticks" if shape[1:] == one_tick else ""


def _spread(name: str, values: Floats, shape: tuple[int, ...], keeps_last: bool) -> Floats:
    """Repeat values over the members and horizons whose axes they lack."""
    given = values.shape
    if given == shape:
        return values
    lead = values.ndim - keeps_last
    try:
        widened = values.reshape(*given[:lead], *[1] * (len(shape) - values.ndim), *given[lead:])
        return np.broadcast_to(widened, shape).copy()
    except ValueError:
        raise ValueError(f"{name} has shape {given}, which does not fit {shape}") from None


def _refuse_overflow(name: str, values: Floats | None, many: bool, clock: int, kind: str, labels: Any) -> None:
    if values is None or not (bad := np.abs(values) > LARGEST_VALUE).any():
        return
    where = first_index(np.asarray(bad))
    label = labels[where[-1] if len(where) > many else 0]
    tick = f"tick {where[0]} of this run" if many else f"tick {clock}"
    raise ValueError(
        f"{name} holds {values[where]} at {tick}, {kind} {label!r}; values must be finite and within "
        f"{LARGEST_VALUE:g} of zero, with NaN for a missing one"
    )
