"""Checks arrays, and hands them to the scoring kernel as they lie in memory."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cohercast import _kernels
from cohercast._checks import Floats, as_real, first_index, whole_number
from cohercast._forks import imported
from cohercast._kernels.welch import AXES, KINDS, Driver
from cohercast.predictability.grid import Grid
from cohercast.predictability.results import SOLE_MODEL
from cohercast.predictability.transform import transform_for

LARGEST_VALUE = 1e140  # as in the kernel
_LARGEST_GROUP = 2**18  # values of all segments in all lanes; beyond it, the scratch is far out of cache
_SHORTEST_LENGTHWISE = 256  # segment from which one instance at a time is faster than one a lane


class Overflow(ValueError):
    """An input holds an infinite or enormous value."""


class ReferenceSettings(NamedTuple):
    """What a job of errors takes in place of a `Grid`. Its one segment is the history, padded for the transform."""

    length: int
    segment: int
    order: int
    season: int
    octaves: int
    segments: int = 1
    difference: bool = False


def is_lazy(values: object) -> bool:
    """Whether this is a Dask array."""
    return type(values) is not np.ndarray and hasattr(values, "map_blocks") and hasattr(values, "numblocks")


def as_series(name: str, values: Any) -> Any:
    """An array with a time axis, left lazy if it is."""
    if type(values) is np.ndarray and values.dtype.kind == "f" and 1 <= values.ndim <= AXES:
        return values
    if hasattr(values, "dims") and is_lazy(getattr(values, "data", None)):  # xarray over Dask
        values = values.data
    if is_lazy(values):  # each block is read as a whole array would be
        array = values.map_blocks(
            partial(as_real, name), meta=as_real(name, np.zeros((0,) * values.ndim, values.dtype))
        )
    else:
        array = as_real(name, values)
    if not 1 <= array.ndim <= AXES:
        raise ValueError(f"{name} must have from 1 to {AXES} axes, one of them time, but has shape {array.shape}")
    return array


def named_forecasts(forecast: Any) -> dict[str, Any]:
    if forecast is None:
        return {}
    if not isinstance(forecast, Mapping):
        return {SOLE_MODEL: as_series("forecast", forecast)}
    return {name: as_series(f"forecast {name!r}", values) for name, values in forecast.items()}


def labelled(forecasts: Mapping[Any, Any]) -> dict[str, Any]:
    """By the names that messages give them."""
    return {f"the forecast {name!r}": values for name, values in forecasts.items()}


def time_axis(axis: int | None, dimensions: int) -> int:
    if axis is not None:
        return whole_number("axis", axis, -dimensions, dimensions - 1) % dimensions
    if dimensions > 2:
        raise ValueError(
            "with more than two axes, say which is time: axis=1 for (windows, time, channels), "
            "or axis=-1 for (windows, channels, time)"
        )
    return dimensions - 1


def time_last(values: Any, axis: int) -> Any:
    return values if axis == values.ndim - 1 else np.moveaxis(values, axis, -1)


def require_alike(names: tuple[str, str], first: Any, second: Any, axis: int) -> None:
    """The same shape, but for the length of time."""
    if first.shape == second.shape:
        return
    shapes = [(*values.shape[:axis], *values.shape[axis + 1 :]) for values in (first, second)]
    if first.ndim != second.ndim or shapes[0] != shapes[1]:
        raise ValueError(
            f"{names[0]} has shape {first.shape} and {names[1]} {second.shape}; they may differ only along "
            f"time, axis {axis}"
        )


def require_shape(forecasts: Mapping[str, Any], shape: tuple[int, ...], meaning: str) -> None:
    for name, values in forecasts.items():
        if values.shape != shape:
            raise ValueError(f"the forecast {name!r} has shape {values.shape}, but must have {meaning}, {shape}")


def driver_for(kind: str, grid: Grid | ReferenceSettings, instances: int, horizon: int, models: int) -> Driver:
    kernel, size = _kernels.variant("spectra"), grid.segment * grid.segments
    few = instances <= max(1, kernel.lanes // 3)
    unsuited = few or kernel.lanes * size > _LARGEST_GROUP  # to one instance a lane
    lengthwise = kind == "score" and (unsuited or grid.segment >= _SHORTEST_LENGTHWISE)
    if unsuited and not lengthwise:
        fitting = (k for k in _kernels.narrowing("spectra") if not few and k.lanes * size <= _LARGEST_GROUP)
        kernel = next(fitting, None) or imported("cohercast._kernels.spectra_single")
    transform = transform_for(grid.segment, kernel.lanes, lengthwise)
    return Driver(KINDS[kind], grid, transform, kernel.address, horizon, models)


def run(
    kind: str,
    grid: Grid | ReferenceSettings,
    history: NDArray[Any],
    actual: NDArray[Any],
    forecasts: list[NDArray[Any]],
    out: Floats,
    workers: int,
    *scan: int,
) -> bool:
    """Fill `out` from arrays with time last; return whether a value overflowed."""
    inner = 2 if kind == "multiple" else 1
    arrays = [readable(values) for values in (history, actual, *forecasts)]
    if history.ndim == inner:
        arrays = [values[None] for values in arrays]
    horizon = actual.shape[-1] - grid.difference if forecasts or kind == "errors" else grid.length
    driver = driver_for(kind, grid, prod(history.shape[:-inner]), horizon, len(forecasts))
    return driver.run(arrays[0], arrays[1], arrays[2:], out, whole_number("workers", workers, most=256), *scan)


def readable(values: NDArray[Any]) -> NDArray[Any]:
    """The kernel reads every aligned, native type of up to 8 bytes in place."""
    return values if values.dtype.isnative and values.flags.aligned and values.itemsize <= 8 else values.astype(float)


def refuse_overflow(arrays: Mapping[str, NDArray[Any]]) -> None:
    """The kernel's check, for values that it does not see."""
    if any((np.abs(values, dtype=float) > LARGEST_VALUE).any() for values in arrays.values()):
        raise overflow_error(arrays)


def overflow_error(arrays: Mapping[str, NDArray[Any]]) -> Overflow:
    """Find a value that the kernel could not use."""
    for name, values in arrays.items():
        step = max(1, 2**20 * len(values) // max(values.size, 1))
        for first in range(0, len(values), step):
            block = values[first : first + step].astype(float)
            if (bad := np.abs(block) > LARGEST_VALUE / 2).any():
                at = first_index(bad)
                return Overflow(
                    f"{name} holds {block[at]} at index {(first + at[0], *at[1:])}; values must be finite and within "
                    f"{LARGEST_VALUE:g} of zero, with NaN for a missing one"
                )
    return Overflow(f"values must be finite and within {LARGEST_VALUE:g} of zero")
