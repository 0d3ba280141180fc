"""What reconciliation gained, level by level."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray
from scipy.linalg.blas import daxpy

from cohercast._checks import Floats, whole_number
from cohercast._tables import Table
from cohercast.hierarchy.core import Hierarchy, by_label
from cohercast.predictability.results import ratio
from cohercast.predictability.scoring import scan
from cohercast.reconciliation.forecast import Forecast

_BASE_FORGETTING = 0.995
_SHORTEST_WINDOW = 12
_CRPS_QUANTILES = 8


def evaluate(
    forecast: Forecast,
    base: ArrayLike,
    outcome: ArrayLike,
    skip: int = 0,
    level: float = 0.9,
    length: int = 96,
    base_variance: ArrayLike | None = None,
    delay: int | None = None,
    without_feedback: Forecast | None = None,
) -> Table:
    """One row a level: RRMSE, then coverage, CRPS, SCP and LUR before and after reconciliation.

    Parameters
    ----------
    forecast : Forecast of shape (ticks, ..., nodes)
    base, outcome : arrays of that shape
        The base forecasts, and what each row was a forecast *of*. NaN marks an unknown outcome.
    skip : int, default 0
        Early ticks to leave out.
    level : float, default 0.9
        Of the intervals.
    length : int, default 96
        Ticks in the windows, cut end to end from each node's outcomes, that give SCP and pooled LUR.
        Shortened to fit.
    base_variance : array, optional
        Of the base forecasts, taken as Gaussian. By default a weighted mean of their squared errors
        that were known `delay` ticks earlier (by default the hierarchy's period).
    without_feedback : Forecast, optional
        From the same inputs and settings, but no feedback. Splits `rrmse` into `from_reconciling` and `from_feedback`.

    Notes
    -----
    `rrmse` is the percent fall in RMSE. SCP belongs to the outcomes, so reconciliation does not change it.
    CRPS is taken from the same eight quantiles before and after.
    """
    hierarchy, (before, actual) = forecast.hierarchy, _aligned(forecast, base, outcome, skip)
    if base_variance is None:
        spread = _trailing_variance((actual - before) ** 2, whole_number("delay", delay or hierarchy.period))
    else:
        spread = np.broadcast_to(by_label("base_variance", base_variance, hierarchy.nodes), before.shape)
    before, actual, spread = before[skip:], actual[skip:], spread[skip:]
    after = forecast.mean[skip:]
    errors = actual - before, actual - after
    paired = ~np.isnan(errors[0] + errors[1])
    columns = {"rrmse": _rrmse(*(_by_level(hierarchy, error * error, paired) for error in errors))}
    if without_feedback is not None:
        plain = actual - _aligned(forecast, without_feedback.mean, outcome, skip)[0][skip:]
        own = _rrmse(*(_by_level(hierarchy, error * error, paired) for error in (errors[0], plain)))
        columns |= {"from_reconciling": own, "from_feedback": columns["rrmse"] - own}

    covered, deviation, normal = _covered(forecast, actual, skip, level), np.sqrt(spread), NormalDist().inv_cdf
    paired &= ~np.isnan(deviation)
    if not (unknown := np.isnan(covered)).all():
        paired &= ~unknown
    values = {
        "coverage_before": np.abs(errors[0]) <= normal((1 + level) / 2) * deviation,
        "coverage_after": covered,
        "crps_before": crps(errors[0], lambda q: normal(q) * deviation),
        "crps_after": np.nan * actual if unknown.all() else crps(actual, lambda q: forecast.quantile(q)[skip:]),
    }
    columns |= {name: _by_level(hierarchy, value, paired) for name, value in values.items()}

    length = min(whole_number("length", length, least=6), len(actual) // 2)
    columns |= {name: np.full(len(hierarchy.levels), np.nan) for name in ("scp", "lur_before", "lur_after")}
    if length >= _SHORTEST_WINDOW:
        windows = {
            name: np.moveaxis(sliding_window_view(values[length:], length, axis=0)[::length], -1, 1)
            for name, values in (("before", before), ("after", after))
        }
        scores = scan(actual, length, windows, stride=length)
        columns["scp"] = _by_level(hierarchy, scores.scp)
        power = scores.variance + 0 * sum(model.mse for model in scores.models.values())
        for name, model in scores.models.items():
            used, predictable = (
                _by_level(hierarchy, share * power) for share in (model.used_share, scores.coherent_share)
            )
            columns[f"lur_{name}"] = ratio(used, predictable)
    return Table({"level": [str(name) for name in hierarchy.levels], **columns})


def rrmse_by_horizon(
    forecast: Forecast, base: ArrayLike, outcome: ArrayLike, skip: int = 0, horizons: Sequence[int] | None = None
) -> Table:
    """The percent fall in RMSE for each level and horizon. The arguments are those of `evaluate`.

    In a temporal hierarchy the horizon is where each block ends. Otherwise it is the axis
    before the nodes, if there is one, numbered by `horizons` or from 1.
    """
    hierarchy, (before, actual) = forecast.hierarchy, _aligned(forecast, base, outcome, skip)
    paired = 0 * (before + forecast.mean + actual)
    squares = [((actual - f) ** 2 + paired)[skip:] for f in (before, forecast.mean)]
    if hierarchy.period > 1:
        summing = hierarchy.summing_matrix
        ahead = np.maximum.reduceat(summing.indices % hierarchy.period, summing.indptr[:-1]) + 1
    else:
        count = before.shape[-2] if before.ndim > 2 else 1
        ahead = np.array(range(1, count + 1) if horizons is None else horizons)[:, None]
    level, ahead = np.broadcast_arrays(hierarchy.level_index, ahead)
    pairs, group = np.unique(np.stack([level.ravel(), ahead.ravel()]), axis=1, return_inverse=True)
    sums: list[Any] = [
        np.bincount(group.ravel(), np.nansum(values.reshape(-1, group.size), axis=0)) for values in squares
    ]
    names = [str(name) for name in hierarchy.levels]
    return Table({"level": [names[i] for i in pairs[0]], "horizon": pairs[1], "rrmse": _rrmse(*sums)})


def feedback_prospect(forecast: Forecast, outcome: ArrayLike, skip: int = 0, delay: int | None = None) -> Floats:
    """For each level, the percent fall in RMSE from a multiple of the errors of `delay` ticks earlier.

    The multiple is fitted on one half of the ticks and judged on the other, so chance gives about 0 or less.
    """
    hierarchy, actual = forecast.hierarchy, _aligned(forecast, forecast.mean, outcome, skip)[1]
    errors, lag = (actual - forecast.mean)[skip:], whole_number("delay", delay or hierarchy.period)
    now, earlier = errors[lag:], errors[:-lag]
    paired, middle = ~np.isnan(now + earlier), len(now) // 2
    cross, power, total = (
        np.array([_by_level(hierarchy, values[half], paired[half]) for half in (slice(middle), slice(middle, None))])
        for values in (now * earlier, earlier**2, now**2)
    )
    multiple = ratio(cross, power)[::-1]
    return _rrmse(total.sum(axis=0), np.maximum(total - 2 * multiple * cross + multiple**2 * power, 0).sum(axis=0))


def coverage(
    forecast: Forecast, outcome: ArrayLike, skip: int = 0, levels: Sequence[float] = (0.5, 0.8, 0.9, 0.95)
) -> Table:
    """The share of outcomes inside each interval, for each level of the hierarchy."""
    hierarchy, actual = forecast.hierarchy, _aligned(forecast, forecast.mean, outcome, skip)[1][skip:]
    shares = [_by_level(hierarchy, _covered(forecast, actual, skip, level)) for level in levels]
    names = [str(name) for name in hierarchy.levels]
    return Table({"level": names * len(levels), "nominal": np.repeat(levels, len(names)), "coverage": np.ravel(shares)})


def crps(outcome: Floats, quantile: Callable[[float], Floats]) -> Floats:
    """The continuous ranked probability score: twice the pinball loss, integrated over q by Gauss and Legendre's rule.

    The rule's error changes sign with the outcome, so a mean of these is far more exact than any one of them.
    `quantile` must return a new array.
    """
    nodes, weights = np.polynomial.legendre.leggauss(_CRPS_QUANTILES)
    total = np.zeros(outcome.size)
    for q, weight in zip((nodes + 1) / 2, weights, strict=True):
        excess = quantile(q).reshape(-1)
        excess -= outcome.reshape(-1)
        total = daxpy(excess, total, a=-weight * q)
        total = daxpy(np.maximum(excess, 0, out=excess), total, a=weight)
    return total.reshape(outcome.shape)


def _aligned(forecast: Forecast, base: ArrayLike, outcome: ArrayLike, skip: int) -> tuple[Floats, Floats]:
    nodes = forecast.hierarchy.nodes
    arrays = {"base": by_label("base", base, nodes), "outcome": by_label("outcome", outcome, nodes)}
    for name, values in arrays.items():
        if values.shape != forecast.mean.shape or values.ndim < 2 or np.isinf(values).any():
            raise ValueError(
                f"{name} has shape {values.shape}; it must be finite or NaN, and (ticks, ..., nodes) like the "
                f"forecast's {forecast.mean.shape}"
            )
    whole_number("skip", skip, 0, len(forecast.mean) - 1)
    return arrays["base"], arrays["outcome"]


def _covered(forecast: Forecast, actual: Floats, skip: int, level: float) -> Floats:
    if np.isnan(forecast.variance).all():
        return np.full(actual.shape, np.nan)
    lower, upper = (limit[skip:] for limit in forecast.interval(level))
    return np.asarray(((lower <= actual) & (actual <= upper)) + 0 * (lower + actual))


def _by_level(hierarchy: Hierarchy, values: NDArray[Any], known: NDArray[np.bool_] | None = None) -> Floats:
    """The mean of what is known; by default, of what is not NaN."""
    known = ~np.isnan(values) if known is None else known
    sums, counts = (
        np.bincount(hierarchy.level_index, np.einsum("ij->j", v.reshape(-1, v.shape[-1]), dtype=float))
        for v in (np.where(known, values, 0), known)
    )
    return np.asarray(ratio(sums, counts))


def _rrmse(before: Floats, after: Floats) -> Floats:
    return np.asarray(100 * (1 - np.sqrt(ratio(after, before))))


def _trailing_variance(squares: Floats, delay: int) -> Floats:
    from scipy.signal import lfilter

    known = ~np.isnan(squares)
    counted = known.reshape(len(known), -1)[:, :1].reshape(-1, *[1] * (known.ndim - 1))
    if (known != counted).any():  # usually, all nodes have their gaps together
        counted = known
    sums, weights = (
        lfilter([1.0], [1.0, -_BASE_FORGETTING], v, axis=0) for v in (np.where(known, squares, 0), 1.0 * counted)
    )
    variance = np.full(squares.shape, np.nan)
    variance[delay:] = ratio(sums, weights)[: max(len(squares) - delay, 0)]
    return variance
