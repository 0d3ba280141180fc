"""What reconciliation gained, level by level."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from cohercast._checks import Floats, whole_number
from cohercast._kernels import tally
from cohercast._tables import Table
from cohercast.hierarchy.core import Hierarchy, by_label
from cohercast.predictability.results import ratio
from cohercast.predictability.scoring import scan
from cohercast.reconciliation.forecast import Forecast

_BASE_FORGETTING = 0.995
_SHORTEST_WINDOW = 12
_CRPS_NODES, _CRPS_WEIGHTS = np.polynomial.legendre.leggauss(8)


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
    error = actual - before
    if base_variance is None:
        lag = min(whole_number("delay", delay or hierarchy.period), len(error))
        spread = tally.trailing_squares(_rows(error, error[0].size), _BASE_FORGETTING, lag).reshape(error.shape)
    else:
        spread = np.broadcast_to(by_label("base_variance", base_variance, hierarchy.nodes), before.shape)
    before, actual, after, error = before[skip:], actual[skip:], forecast.mean[skip:], error[skip:]
    squares = np.square(error), np.square(actual - after)
    gaps = squares[0] + squares[1]
    columns = {"rrmse": _rrmse(*(_by_level(hierarchy, values, gaps) for values in squares))}
    if without_feedback is not None:
        plain = actual - _aligned(forecast, without_feedback.mean, outcome, skip)[0][skip:]
        own = _rrmse(*(_by_level(hierarchy, values, gaps) for values in (squares[0], plain**2)))
        columns |= {"from_reconciling": own, "from_feedback": columns["rrmse"] - own}
    del squares

    covered, deviation, normal = _covered(forecast, actual, skip, level), np.sqrt(spread[skip:]), NormalDist().inv_cdf
    gaps += deviation
    if has_intervals := not np.isnan(covered).all():
        gaps += covered
    mean = partial(_by_level, hierarchy, gaps=gaps)
    columns["coverage_before"] = mean(np.abs(error) <= normal((1 + level) / 2) * deviation)
    columns["coverage_after"] = mean(covered)
    columns["crps_before"] = mean(crps(error, lambda _: deviation, normal))
    columns["crps_after"] = mean(crps(actual, lambda q: forecast.quantile(q)[skip:]) if has_intervals else covered)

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
    gaps, middle = now + earlier, len(now) // 2
    cross, power, total = (
        np.array([_by_level(hierarchy, values[half], gaps[half]) for half in (slice(middle), slice(middle, None))])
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


def crps(outcome: Floats, quantile: Callable[[float], Floats], scale: Callable[[float], float] = lambda _: 1) -> Floats:
    """The continuous ranked probability score: twice the pinball loss, integrated over q by Gauss and Legendre's rule.

    The rule's error changes sign with the outcome, so a mean of these is far more exact than any one of them.
    Each quantile is multiplied by its `scale`.
    """
    total, outcomes = np.zeros(outcome.size), np.ravel(outcome)
    for q, weight in zip((_CRPS_NODES + 1) / 2, _CRPS_WEIGHTS, strict=True):
        tally.add_pinball(total, outcomes, np.ravel(quantile(q)), scale(q), q, weight)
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
    lower, upper = (limit[skip:] for limit in forecast.interval(level))
    return np.asarray(((lower <= actual) & (actual <= upper)) + 0 * (lower + actual))


def _rows(values: NDArray[Any], width: int) -> Floats:
    return np.ascontiguousarray(values, float).reshape(-1, width)


def _by_level(hierarchy: Hierarchy, values: NDArray[Any], gaps: Floats | None = None) -> Floats:
    """The mean over the places where `gaps` is not NaN; by default, where the values are not."""
    rows = _rows(values, len(hierarchy.nodes))
    sums = tally.known_sums(rows, rows if gaps is None else _rows(gaps, len(hierarchy.nodes)))
    return np.asarray(ratio(*(np.bincount(hierarchy.level_index, each) for each in sums)))


def _rrmse(before: Floats, after: Floats) -> Floats:
    return np.asarray(100 * (1 - np.sqrt(ratio(after, before))))
