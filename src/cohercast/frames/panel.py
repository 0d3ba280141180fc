"""Many series end to end in one array, so that memory follows their rows and not the calendar's span."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cohercast._checks import Floats, Integers, refuse_dense
from cohercast.evaluation.tally import numbered
from cohercast.frames.columns import PANEL_LIMIT
from cohercast.predictability.results import ratio

Cut = Callable[[Integers, int], NDArray[Any]]  # (instances, steps) to their windows


def cutter(values: Floats, starts: Integers) -> Cut:
    """Each instance's window begins at its start in `values`."""
    return lambda instances, steps: sliding_window_view(values, steps)[starts[instances]]


def lay_out(series: Integers, ticks: Integers, longest_gap: int, season: int = 1) -> tuple[Integers, Integers]:
    """A place for each (series, tick), and where each series starts, with the end of the last after them.

    A gap longer than `longest_gap` is shortened by whole seasons.
    """
    point, count = numbered(series, ticks)
    owner, tick = np.empty((2, count), np.intp)
    owner[point], tick[point] = series, ticks
    steps, first = np.diff(tick, prepend=0), np.diff(owner, prepend=-1) > 0
    long = np.flatnonzero(steps > longest_gap)
    steps[long] = longest_gap + (steps[long] - longest_gap) % season
    steps[first] = 1
    places = np.cumsum(steps) - 1
    refuse_dense(f"{owner[-1] + 1:,} series with their gaps", int(places[-1]), "split the frame", PANEL_LIMIT)
    return places[point], np.append(places[first], places[-1] + 1)


def histories(values: Floats, ends: Integers, available: Integers, length: int) -> Floats:
    """The `length` values up to and with each end, NaN before the `available` that belong to its series."""
    if ends.min() >= length - 1:
        windows = sliding_window_view(values, length)[ends - (length - 1)]
    else:
        windows = values.take(ends[:, None] + np.arange(1 - length, 1), mode="clip")
    if available.min() < length:
        windows[np.arange(length) < length - available[:, None]] = np.nan
    return windows


def naive_errors(values: Floats, starts: Integers, season: int, at: Integers) -> Floats:
    """(2, len(at)): the seasonal naive forecast's MAE and MSE from the start of a series up to these places."""
    sums = np.zeros((3, len(values)))
    sums[0, season:] = np.abs(values[season:] - values[:-season])
    sums[2] = ~np.isnan(sums[0])
    sums[0] = np.nan_to_num(sums[0])
    sums[1] = sums[0] ** 2
    for start, stop in pairwise(starts.tolist()):  # one running sum over all would drown the small series
        own = sums[:, start:stop]
        own[:, :season] = 0
        own.cumsum(axis=1, out=own)
    return np.asarray(ratio(sums[:2, at], sums[2, at]))
