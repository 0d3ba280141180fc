"""`reference_error`, and the errors that need no spectrum and so exist for any lengths."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cohercast._checks import Floats, whole_number
from cohercast.predictability import jobs, lazy
from cohercast.predictability.results import Values

_HIGHEST_ORDER = 192  # of the autoregressions
_FIELDS = 10  # rows of the kernel's output, before the models'


class Errors:
    """One value an instance, from the future's known values. NaN where there is nothing to measure.

    Attributes
    ----------
    reference : the reference error
    absolute_scale, squared_scale : the seasonal naive forecast's MAE and MSE within the history
    since_gap : values since the history's latest gap; infinite if it has none
    known, size, variance : the count of the future's known values, their mean absolute value and their variance
    squared, absolute : (models, 1 + octaves, instances)
        MSE and MAE over the whole horizon, and then over steps 1, 2, 3-4, 5-8 and so on.
    """

    def __init__(self, rows: Floats, horizon: int) -> None:
        octaves = len(octave_starts(max(horizon, 1)))
        self.reference: Floats = np.cbrt(rows[:3]).prod(axis=0)
        self.absolute_scale, self.squared_scale, self.history_variance, self.since_gap = rows[3:7]
        self.known, self.size, self.variance = rows[7:_FIELDS]
        models = rows[_FIELDS:].reshape((len(rows) - _FIELDS) // (2 + 2 * octaves), 1 + octaves, 2, rows.shape[1])
        self.squared, self.absolute = models[:, :, 0], models[:, :, 1]


def octave_starts(horizon: int) -> list[int]:
    """The index of the first step in each of 1, 2, 3-4, 5-8 and so on."""
    return [2**octave // 2 for octave in range((horizon - 1).bit_length() + 1)]


def measure_errors(
    history: NDArray[Any], actual: NDArray[Any], forecasts: Mapping[str, NDArray[Any]], season: int, workers: int = 1
) -> Errors:
    """For arrays with time last. The instances are flattened."""
    return Errors(error_rows(history, actual, forecasts, season, workers), actual.shape[-1])


def error_rows(
    history: NDArray[Any], actual: NDArray[Any], forecasts: Mapping[str, NDArray[Any]], season: int, workers: int
) -> Floats:
    """What `Errors` is made of, with one column an instance."""
    past, future, *models = (
        values if values.shape[-1] else np.full((*values.shape[:-1], 1), np.nan)
        for values in (history, actual, *forecasts.values())
    )
    length, octaves = past.shape[-1], len(octave_starts(future.shape[-1]))
    order = max(1, min(length // 4, _HIGHEST_ORDER))
    # Powers of two times a small odd number are the lengths that FFTW transforms fastest.
    segment = min(odd << ((length + order - 1) // odd).bit_length() for odd in (1, 3, 5, 9, 15))
    rows = np.empty((_FIELDS + 2 * len(models) * (1 + octaves), *past.shape[:-1]))
    settings = jobs.ReferenceSettings(length, segment, order, season, octaves)
    if jobs.run("errors", settings, past, future, models, rows, workers):
        raise jobs.overflow_error({"history": history, "actual": actual} | jobs.labelled(forecasts))
    return rows.reshape(len(rows), -1)


def reference_error(
    history: ArrayLike, actual: ArrayLike, season: int = 1, axis: int | None = None, workers: int = 1
) -> Values:
    """How hard each future was to forecast: the MSE that plain methods, fitted to its history alone, had on it.

    It is the geometric mean of three MSEs: of an autoregression on the history, of one on its steps, and of
    repeating its last season.

    Parameters
    ----------
    history, actual : array
        Alike but for the length of time, which may be anything from 1. NaNs at the start mark a shorter history.
        An instance is NaN if its future has a gap, or the last horizon of its history has; earlier gaps are bridged.
    season : int, default 1
        Ticks in a cycle.
    axis : int
        The time axis: by default the last, and required above two dimensions.
    workers : int, default 1

    Returns
    -------
    An array shaped like the input without its time axis, in the data's unit squared.

    Examples
    --------
    >>> walks = np.random.default_rng(0).normal(size=(2000, 101)).cumsum(axis=1)
    >>> round(float(reference_error(walks[:, :100], walks[:, 100:]).mean()), 1)
    1.0
    """
    past, future = jobs.as_series("history", history), jobs.as_series("actual", actual)
    axis = jobs.time_axis(axis, past.ndim)
    jobs.require_alike(("history", "actual"), past, future, axis)
    for name, values in (("history", past), ("actual", future)):
        if not values.shape[axis]:
            raise ValueError(f"{name} has shape {values.shape}, with no values along time, axis {axis}")
    arguments = (axis, whole_number("season", season), workers)
    if jobs.is_lazy(past) or jobs.is_lazy(future):
        return lazy.map_instances(_reference_row, [past, future], axis, 1, arguments)[0]
    return _reference_row([past, future], *arguments)[0]


def _reference_row(arrays: list[NDArray[Any]], axis: int, season: int, workers: int) -> Floats:
    history, actual = (jobs.time_last(values, axis) for values in arrays)
    try:
        errors, horizon = measure_errors(history, actual, {}, season, workers), actual.shape[-1]
    except jobs.Overflow:  # with the index as the caller's axes give it
        raise jobs.overflow_error(dict(zip(("history", "actual"), arrays, strict=True))) from None
    whole = (errors.known == horizon) & (errors.since_gap >= horizon)
    return np.where(whole, errors.reference, np.nan).reshape(1, *history.shape[:-1])
