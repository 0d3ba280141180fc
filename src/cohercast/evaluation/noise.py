"""How far a mean could stray by chance, with stretches of time or series as the independent units."""

import math
from typing import NamedTuple

import numpy as np

from cohercast._checks import Floats, Integers
from cohercast.evaluation.tally import SERIES, STRETCH, Pair, numbered

MANY_SERIES = 16  # from here on, series are a sample and not each a case of its own
_FEWEST_UNITS, _MANY_RUNS = 4, 8


class StandardError(NamedTuple):
    """A standard error, and the number of independent units that it rests on."""

    error: float
    units: float

    def margin(self, chance: float) -> float:
        """What the estimate exceeds its true value by with this probability; NaN from too few units."""
        from scipy.special import stdtrit

        return float(self.error * -stdtrit(self.units - 1, chance)) if self.units > 1 else math.nan


def influence(pair: Pair) -> tuple[float, Floats]:
    """A ratio of sums, and each row's part in its error."""
    tops, bottoms = pair
    total = bottoms.sum()
    if not total > 0:
        return math.nan, np.zeros(len(tops))
    estimate = tops.sum() / total
    return float(estimate), (tops - estimate * bottoms) / total


def margin(keys: Integers, parts: Floats, overlap: float, chance: float, both: bool = False) -> float:
    """`StandardError.margin` of an estimate whose error is the sum of `parts`, one for each row of a tally.

    `overlap` is the number of stretches over which windows share data. Time gives the units where there is enough
    of it, and series otherwise. With `both`, many series count as a sample too, and the larger reach is taken.
    """
    size = np.abs(parts).max(initial=0) or 1.0  # keeps squares finite
    time, series = _over_time(keys[STRETCH], parts / size, overlap), _over_series(keys[SERIES], parts / size)
    if not both:
        spreads = [time if time.units >= _FEWEST_UNITS else series]
    elif series.units < MANY_SERIES:
        spreads = [time] if time.units >= _MANY_RUNS else [time, series]
    else:  # series that are each seen once, at times of their own, say nothing about time
        spreads = [time, series] if len(parts) >= 2 * series.units else [series]
    return float(size * max((s.margin(chance) for s in spreads if s.units >= _FEWEST_UNITS), default=math.nan))


def _over_series(series: Integers, parts: Floats) -> StandardError:
    numbers, count = numbered(series)
    sums = np.bincount(numbers, parts)
    return StandardError(math.sqrt(sums @ sums * count / max(count - 1, 1)), count)


def _over_time(stretches: Integers, parts: Floats, overlap: float) -> StandardError:
    """The variance of a circular block bootstrap, in closed form."""
    occupied, numbers = np.unique(stretches, return_inverse=True)
    count = len(occupied)
    if count < _FEWEST_UNITS:
        return StandardError(math.nan, 0)
    overlap /= float(np.median(np.diff(occupied)))
    # Runs of twice the overlap lose little of the dependence at their ends.
    length = max(1, math.ceil(overlap), min(max(math.ceil(2 * overlap), round(count ** (1 / 3))), count // 6))
    runs = count / length
    if runs < _FEWEST_UNITS:
        return StandardError(math.nan, 0)
    totals = np.cumsum(np.r_[0, np.resize(np.bincount(numbers, parts), count + length - 1)])
    sums = totals[length:] - totals[:-length]
    return StandardError(math.sqrt(sums @ sums / length * runs / (runs - 1)), runs)
