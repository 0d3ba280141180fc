"""Each instance's metrics of accuracy, for point and for quantile forecasts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Floats
from cohercast.predictability.reference import Errors, octave_starts
from cohercast.predictability.results import ratio

POINT_METRICS = ("mse", "mae", "rmse", "mase", "rmsse", "wape")
METRICS = (*POINT_METRICS, "pinball", "wis", "coverage")


class QuantileLosses(NamedTuple):
    """`pinball` is (1 + octaves, instances), like `Errors.squared`. `others` has wis, and coverage_80 and so on."""

    pinball: Floats
    others: dict[str, Floats]

    def metrics(self) -> dict[str, Floats]:
        return {"pinball": self.pinball[0], **self.others}


def of_quantiles(metric: str) -> bool:
    return metric.partition("_")[0] in METRICS[len(POINT_METRICS) :]


def point_metrics(errors: Errors, model: int) -> dict[str, Floats]:
    """A ratio is NaN where its scale is 0 or unknown."""
    mse, mae = errors.squared[model, 0], errors.absolute[model, 0]
    return {
        "mse": mse,
        "mae": mae,
        "rmse": np.sqrt(mse),
        "mase": ratio(mae, errors.absolute_scale),
        "rmsse": ratio(np.sqrt(mse), np.sqrt(errors.squared_scale)),
        "wape": ratio(mae, errors.size),
    }


def quantile_losses(actual: NDArray[Any], point: NDArray[Any], bounds: Mapping[float, NDArray[Any]]) -> QuantileLosses:
    """For arrays with time last, over the known actual values. `point` stands in for a median that is not given."""
    actual = np.asarray(actual, float)
    unknown, starts = np.isnan(actual), octave_starts(actual.shape[-1])

    def by_octave(values: NDArray[Any]) -> Floats:
        sums = np.add.reduceat(np.where(unknown, 0.0, values), starts, axis=-1).reshape(-1, len(starts)).T
        return np.vstack([sums.sum(axis=0), sums])

    def loss(probability: float, bound: NDArray[Any]) -> Floats:
        error = actual - bound
        return by_octave(np.maximum(probability * error, (probability - 1) * error))

    counts = by_octave(~unknown)
    losses = {probability: loss(probability, bound) for probability, bound in bounds.items()}
    intervals = [
        (low, round(1 - low, 12)) for low in sorted(bounds)[::-1] if low < 0.5 and round(1 - low, 12) in bounds
    ]
    others = {}
    if intervals:  # the interval score of the central 1 - a, times a / 2, is its two bounds' pinball losses
        median = losses[0.5] if 0.5 in losses else loss(0.5, point)
        total = median[0] + sum(losses[low][0] + losses[high][0] for low, high in intervals)
        others["wis"] = ratio(total, counts[0] * (len(intervals) + 0.5))
    for low, high in intervals:
        inside = by_octave((bounds[low] <= actual) & (actual <= bounds[high]))[0]
        others[f"coverage_{100 * (high - low):g}"] = ratio(inside, counts[0]) + 0 * (losses[low] + losses[high])[0]
    return QuantileLosses(ratio(sum(losses.values()), counts * len(losses)), others)


def shared_levels(quantiles: Mapping[str, Mapping[float, Any]]) -> list[float]:
    """Losses compare only at the same levels, so these are the ones that every model with quantiles has."""
    given = {model: set(levels) for model, levels in quantiles.items() if levels}
    levels = sorted(set.intersection(*given.values())) if given else []
    if given and not levels:
        raise ValueError(f"the quantiles of {list(given)} have no level in common; score those models separately")
    return levels
