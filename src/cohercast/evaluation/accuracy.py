"""What reconciliation gained, level by level."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from cohercast._checks import Floats, whole_number
from cohercast._tables import Table
from cohercast.hierarchy.core import Hierarchy, by_label
from cohercast.predictability.results import ratio
from cohercast.predictability.scoring import scan
from cohercast.reconciliation.forecast import Forecast

_BASE_FORGETTING = 0.995
_SHORTEST_WINDOW = 12


def evaluate(
    forecast: Forecast,
    base: ArrayLike,
    outcome: ArrayLike,
    skip: int = 0,
    level: float = 0.9,
    length: int = 96,
    base_variance: ArrayLike | None = None,
    delay: int | None = None,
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

    Notes
    -----
    `rrmse` is the percent fall in RMSE. SCP belongs to the outcomes, so reconciliation does not change it.
    """
    hierarchy, (before, actual) = forecast.hierarchy, _aligned(forecast, base, outcome, skip)
    if base_variance is None:
        spread = _trailing_variance((actual - before) ** 2, whole_number("delay", delay or hierarchy.period))
    else:
        spread = np.broadcast_to(by_label("base_variance", base_variance, hierarchy.nodes), before.shape)
    before, actual, spread = before[skip:], actual[skip:], spread[skip:]
    after, variance, freedom = forecast.mean[skip:], forecast.variance[skip:], forecast.degrees_of_freedom[skip:]
    paired = 0 * (before + after + actual)
    columns = {"rrmse": _rrmse(*(_by_level(hierarchy, (actual - f) ** 2 + paired) for f in (before, after)))}

    has_intervals = not np.isnan(variance).all()
    paired = paired + 0 * spread + (0 * variance if has_intervals else 0)
    half = NormalDist().inv_cdf((1 + level) / 2) * np.sqrt(spread)
    columns["coverage_before"] = _by_level(hierarchy, (np.abs(actual - before) <= half) + paired)
    columns["coverage_after"] = _by_level(hierarchy, _covered(forecast, actual, skip, level) + paired)
    columns["crps_before"] = _by_level(hierarchy, crps(actual - before, spread, np.inf) + paired)
    columns["crps_after"] = _by_level(hierarchy, crps(actual - after, variance, freedom) + paired)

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


def coverage(
    forecast: Forecast, outcome: ArrayLike, skip: int = 0, levels: Sequence[float] = (0.5, 0.8, 0.9, 0.95)
) -> Table:
    """The share of outcomes inside each interval, for each level of the hierarchy."""
    hierarchy, actual = forecast.hierarchy, _aligned(forecast, forecast.mean, outcome, skip)[1][skip:]
    shares = [_by_level(hierarchy, _covered(forecast, actual, skip, level)) for level in levels]
    names = [str(name) for name in hierarchy.levels]
    return Table({"level": names * len(levels), "nominal": np.repeat(levels, len(names)), "coverage": np.ravel(shares)})


def crps(error: Floats, variance: Floats, freedom: Floats | float) -> Floats:
    """The continuous ranked probability score of a Student-t, or of a Gaussian where `freedom` is infinite."""
    from scipy import special

    gaussian = bool(np.all(np.isinf(freedom)))
    scale = np.sqrt(variance * (1 - 2 / freedom))
    z = np.clip(error / np.where(scale > 0, scale, 1), -1e100, 1e100)
    if gaussian:
        below, rest = special.ndtr(z), np.sqrt(2 / np.pi) * np.exp(-z * z / 2) - 1 / np.sqrt(np.pi)
    else:
        beta = special.beta(0.5, freedom / 2)
        decay = (1 + z * z / freedom) ** ((1 - freedom) / 2) - special.beta(0.5, freedom - 0.5) / beta
        below, rest = special.stdtr(freedom, z), 2 * np.sqrt(freedom) / (freedom - 1) / beta * decay
    return np.asarray(np.where(scale == 0, np.abs(error), error * (2 * below - 1) + scale * rest))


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


def _by_level(hierarchy: Hierarchy, values: Floats) -> Floats:
    """The mean of what is not NaN."""
    rows = values.reshape(-1, values.shape[-1])
    sums, counts = (
        np.bincount(hierarchy.level_index, v) for v in (np.nansum(rows, axis=0), (~np.isnan(rows)).sum(axis=0))
    )
    return np.asarray(ratio(sums, counts))


def _rrmse(before: Floats, after: Floats) -> Floats:
    return np.asarray(100 * (1 - np.sqrt(ratio(after, before))))


def _trailing_variance(squares: Floats, delay: int) -> Floats:
    from scipy.signal import lfilter

    known = ~np.isnan(squares)
    sums, weights = (
        lfilter([1.0], [1.0, -_BASE_FORGETTING], v, axis=0) for v in (np.where(known, squares, 0), 1.0 * known)
    )
    variance = np.full(squares.shape, np.nan)
    variance[delay:] = ratio(sums, weights)[: max(len(squares) - delay, 0)]
    return variance
