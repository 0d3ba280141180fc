"""The gate's statistics: how much a loss changed between runs, and whether chance could explain that.

Arrays of losses are (runs, cells), with the new run last.
"""

import math
from typing import NamedTuple

import numpy as np

from cohercast._checks import Floats, Integers
from cohercast.evaluation import noise

# Typical losses that are added to a single value's before its logarithm is taken. Outliers need light tails instead.
FOR_MEANS, FOR_OUTLIERS = 16.0, 1.0


class MeanChange(NamedTuple):
    """A mean change, and how far chance could take it; NaN where that cannot be told."""

    estimate: float
    margin: float


def logarithms(losses: Floats, values: Floats, offset: float, floor: Floats | float = 0.0) -> tuple[Floats, Floats]:
    """Each cell's log loss, and how much that moves when the loss changes by a small share of itself.

    A loss over a few `values` can be 0 by luck, and its logarithm would reward forecasts that hit the commonest
    outcome and miss all others. So it is first raised by a typical loss, the less the more values it rests on.
    """
    mean = losses.mean(axis=0)
    typical = np.minimum(mean, np.quantile(mean, 0.9, method="higher")).mean() or mean.mean() or 1.0
    raised = losses + (typical * offset / values + floor)
    return np.log(raised), (losses / raised).mean(axis=0)


def change(
    scores: Floats, slopes: Floats, weights: Floats, keys: Integers, overlap: float, chance: float
) -> MeanChange:
    """The new run's weighted mean score less the baselines', in units of the mean slope."""
    slope = np.average(slopes, weights=weights) or 1.0
    estimate, parts = noise.influence(((scores[-1] - scores[:-1].mean(axis=0)) * weights, weights))
    margin = noise.margin(keys, parts, overlap, chance, both=True)
    if (baselines := len(scores) - 1) > 1:  # a seed moves a whole run, which no number of cells averages out
        spread = np.average(scores[:-1], axis=1, weights=weights).std(ddof=1) * math.sqrt(1 + 1 / baselines)
        margin = float(np.fmax(margin, noise.StandardError(spread, baselines).margin(chance)))
    return MeanChange(estimate / slope, margin / slope)


def ranks(scores: Floats) -> Floats:
    """In each cell, the share of the other runs that a run is worse than, less the share that it is better than."""
    gaps = scores[:, None] - scores
    return np.asarray((np.sign(gaps) * (np.abs(gaps) > 1e-9)).sum(axis=1) / (len(scores) - 1))


def outlying(rises: Floats, chance: float, centre: float) -> float:
    """The rise that the largest of all units passes with this probability, if rises are no likelier than falls.

    The falls below `centre` show how long the tail is. It is taken as exponential beyond the largest tenth of them.
    """
    if len(rises) < 4:
        return math.nan
    falls = np.sort(np.maximum(centre - rises, 0))[::-1]
    count = min(len(rises) // 2, max(8, len(rises) // 10))
    limit = falls[count] + (falls[:count] - falls[count]).sum() * ((2 * count / chance) ** (1 / count) - 1)
    # Nor does chance often make this many rises each larger than every fall.
    many = np.count_nonzero(rises - max(centre, 0) > 1.5 * falls[0]) >= math.log2(2 / chance)
    return max(centre, 0) + float(min(limit, 1.5 * falls[0]) if many else limit)
