"""`welch`, `score` and `scan`."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from cohercast._checks import Floats, whole_number
from cohercast.predictability import jobs, lazy
from cohercast.predictability.bands import BandsLike
from cohercast.predictability.grid import Grid, Window, grid_for, make_grid
from cohercast.predictability.results import CrossSpectra, Scores, row_count

Forecasts = ArrayLike | Mapping[str, ArrayLike] | None


def welch(
    x: ArrayLike,
    y: ArrayLike,
    axis: int | None = None,
    segment: int | None = None,
    overlap: float = 0.5,
    window: Window = "hann",
    workers: int = 1,
) -> CrossSpectra:
    """Welch's auto- and cross-spectra, after subtracting each whole window's mean.

    The arguments are those of `score`. The results equal `scipy.signal.csd` and
    `scipy.signal.coherence` on centred data with ``detrend=False`` and ``noverlap=grid.segment - grid.hop``.
    The hop is rounded down, so half of an odd segment overlaps by one value more than SciPy's default.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(5, 96))
    >>> w = welch(x, 2 * x)
    >>> w.sxy.shape, bool(np.allclose(w.coherence, 1))
    ((5, 17), True)
    """
    named = {"x": np.asarray(jobs.as_series("x", x)), "y": np.asarray(jobs.as_series("y", y))}
    axis = jobs.time_axis(axis, named["x"].ndim)
    jobs.require_alike(("x", "y"), named["x"], named["y"], axis)
    first, second = (jobs.time_last(values, axis) for values in named.values())
    grid = make_grid(min(first.shape[-1], second.shape[-1]), segment, overlap, window)
    shape = (*first.shape[:-1], grid.segment // 2 + 1)
    out = np.empty((5, *shape))
    if jobs.run("welch", grid, first[..., -grid.length :], second, [], out, workers):
        raise jobs.overflow_error(named)
    parts = [out[0], out[1], out[3:].reshape(-1).view(complex).reshape(shape), out[2]]
    if axis != first.ndim - 1:
        parts = [np.moveaxis(part, -1, axis) for part in parts]
    return CrossSpectra(grid.frequencies, parts[0], parts[1], parts[2], parts[3], grid, axis)


def score(
    history: ArrayLike,
    actual: ArrayLike,
    forecast: Forecasts = None,
    axis: int | None = None,
    segment: int | None = None,
    overlap: float = 0.5,
    window: Window = "hann",
    bands: BandsLike = None,
    difference: bool = False,
    workers: int = 1,
) -> Scores:
    """How predictable each future was from its history (SCP), and how much of that each model used (LUR).

    SCP is spectral coherence predictability, and LUR the linear utilisation ratio. See `Scores` and `ModelScores`.

    Parameters
    ----------
    history, actual : array
        Alike but for the length of time. If the lengths differ, the end of the history is
        scored against the start of the future. An instance with a NaN scores NaN. Windows of fewer than
        6 values have no spectrum, so they give only the variance and the forecasts' MSE and bias.
    forecast : array shaped like `actual`, or a mapping of model names to such arrays, optional
    axis : int
        The time axis: by default the last, and required above two dimensions.
    segment : int, optional
        Values in a Welch segment; by default ``max(N // 4, min(32, N // 3))`` for N values.
    overlap : float, default 0.5
    window : str, tuple or array, default "hann"
        A taper that `scipy.signal.get_window` knows, or its values.
    bands : int, "low/mid/high", list of edges in cycles per tick, or Bands, optional
    difference : bool, default False
        Score first differences, so that wandering is not read as signal.
    workers : int, default 1
        Threads. Results do not depend on it.

    Examples
    --------
    >>> wave = np.sin(2 * np.pi * np.arange(192) / 8)
    >>> s = score(wave[:96], wave[96:], forecast=0.5 * wave[96:])
    >>> print(f"{s.scp:.2f} {s.lur:.2f} {s.models['forecast'].removed_share:.2f}")
    1.00 1.00 0.75
    """
    past, future = jobs.as_series("history", history), jobs.as_series("actual", actual)
    forecasts = jobs.named_forecasts(forecast)
    axis = jobs.time_axis(axis, past.ndim)
    jobs.require_alike(("history", "actual"), past, future, axis)
    jobs.require_shape(forecasts, future.shape, "that of actual")
    length = min(past.shape[axis], future.shape[axis])
    grid = (grid_for if forecasts else make_grid)(length, segment, overlap, window, bands, difference)
    return score_on(grid, past, future, forecasts, axis, workers)


def score_on(grid: Grid, history: Any, actual: Any, forecasts: Mapping[str, Any], axis: int, workers: int) -> Scores:
    """`score` for arrays that have been checked."""
    arrays, axis = [history, actual, *forecasts.values()], axis % actual.ndim
    arguments = (grid, axis, tuple(forecasts), workers)
    if any(map(jobs.is_lazy, arrays)):
        rows = lazy.map_instances(_score_rows, arrays, axis, row_count(grid, len(forecasts)), arguments)
    else:
        rows = _score_rows(arrays, *arguments)
    return Scores(rows, grid, tuple(forecasts))


def scan(
    series: ArrayLike,
    horizon: int,
    forecast: Forecasts = None,
    axis: int = 0,
    stride: int = 1,
    segment: int | None = None,
    overlap: float = 0.5,
    window: Window = "hann",
    bands: BandsLike = None,
    difference: bool = False,
    workers: int = 1,
) -> Scores:
    """`score` at every origin of a series, transforming each position once.

    Origin i lies at ``horizon + i * stride``, with `horizon` values before it as its history and
    `horizon` from it on as its future. In the result, origins stand where time was.
    `forecast` is (origins, horizon, other axes); the other arguments are those of `score`.

    Examples
    --------
    >>> series = np.random.default_rng(0).normal(size=(1000, 3))
    >>> scan(series, 96).scp.shape
    (809, 3)
    """
    values, forecasts = jobs.as_series("series", series), jobs.named_forecasts(forecast)
    axis = jobs.time_axis(axis, values.ndim)
    horizon, stride = whole_number("horizon", horizon), whole_number("stride", stride)
    values = np.moveaxis(values, axis, 0)
    if len(values) < 2 * horizon:
        raise ValueError(
            f"series has {len(values)} values along axis {axis}, but a history and a future of {horizon} need "
            f"{2 * horizon}"
        )
    origins = (len(values) - 2 * horizon) // stride + 1
    jobs.require_shape(forecasts, (origins, horizon, *values.shape[1:]), "(origins, horizon, other axes)")
    grid = (grid_for if forecasts else make_grid)(horizon, segment, overlap, window, bands, difference)
    arrays, arguments = [values, *forecasts.values()], (grid, stride, tuple(forecasts), workers)
    if any(map(jobs.is_lazy, arrays)):
        rows = lazy.map_origins(_scan_rows, arrays, horizon, stride, row_count(grid, len(forecasts)), arguments)
    else:
        rows = _scan_rows(arrays, *arguments)
    scores = Scores(np.moveaxis(rows, 1, axis + 1), grid, tuple(forecasts))
    scores.origin_axis, scores.stride = axis, stride
    return scores


def _score_rows(arrays: list[NDArray[Any]], grid: Grid, axis: int, names: tuple[str, ...], workers: int) -> Floats:
    def named() -> dict[str, Any]:
        return {"history": arrays[0], "actual": arrays[1]} | jobs.labelled(dict(zip(names, arrays[2:], strict=True)))

    history, actual, *forecasts = [jobs.time_last(values, axis) for values in arrays]
    history = history[..., -grid.length - grid.difference :]
    if not grid.segment:
        jobs.refuse_overflow(named() | {"history": history})
        return _rows_without_spectra(grid, history, actual, forecasts)
    rows = np.empty((row_count(grid, len(names)), *history.shape[:-1]))
    if jobs.run("score", grid, history, actual, forecasts, rows, workers):
        raise jobs.overflow_error(named())
    return rows


def _scan_rows(arrays: list[NDArray[Any]], grid: Grid, stride: int, names: tuple[str, ...], workers: int) -> Floats:
    series, horizon = jobs.readable(arrays[0]), grid.length + grid.difference
    windows = sliding_window_view(series, 2 * horizon, axis=0)[::stride]
    forecasts = [jobs.time_last(values, 1) for values in arrays[1:]]
    named = {"series": series} | jobs.labelled(dict(zip(names, arrays[1:], strict=True)))
    if not grid.segments:
        jobs.refuse_overflow(named)
        return _rows_without_spectra(grid, windows[..., :horizon], windows[..., horizon:], forecasts)
    rows = np.empty((row_count(grid, len(names)), *windows.shape[:-1]))
    # Origins share segments only if some lie a hop apart.
    kind = "scan" if grid.hop % stride == 0 and prod(windows.shape) else "score"
    if jobs.run(
        kind, grid, windows[..., :horizon], windows[..., horizon:], forecasts, rows, workers, len(series), stride
    ):
        raise jobs.overflow_error(named)
    return rows


def _rows_without_spectra(
    grid: Grid, history: NDArray[Any], actual: NDArray[Any], forecasts: list[NDArray[Any]]
) -> Floats:
    future, *models = (np.diff(np.asarray(values, float), int(grid.difference)) for values in (actual, *forecasts))
    rows = np.full((row_count(grid, len(models)), *future.shape[:-1]), np.nan)
    if future.size:
        scores = Scores(rows.reshape(len(rows), -1), grid, tuple(map(str, range(len(models)))))
        gaps = 0 * np.sum(history, axis=-1, dtype=float)
        scores.variance[:] = np.ravel((future - future[..., :1]).var(axis=-1) + gaps)
        for own, forecast in zip(scores.models.values(), models, strict=True):
            own.mse[:] = np.ravel(((forecast - future) ** 2).mean(axis=-1) + gaps)
            own.bias[:] = np.ravel((forecast - future).mean(axis=-1) + gaps)
    return rows
