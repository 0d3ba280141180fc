"""Time-Series-Library result folders: pred.npy and true.npy, each (windows, horizon, channels)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cohercast._checks import as_real
from cohercast.frames.origins import every_origin
from cohercast.frames.panel import Cut
from cohercast.frames.windows import Windows
from cohercast.predictability.results import SOLE_MODEL

PREDICTED, _TRUE = "pred.npy", "true.npy"
_CHUNK_VALUES = 2**22


def of_folders(folders: Sequence[Path], stride: int, season: int | None) -> Windows:
    """One model a folder, on the windows that all have.

    Histories are not saved, so the first `horizon` windows serve only as history.
    """
    names = [SOLE_MODEL] if len(folders) == 1 else [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    predictions = [_load(folder / PREDICTED) for folder in folders]
    truths = {path: _load(path) for path in (folder / _TRUE for folder in folders) if path.exists()}
    if not truths:
        raise ValueError(f"{folders[0]} has no {_TRUE}; score it beside a folder that has one")
    every = {folder / PREDICTED: values for folder, values in zip(folders, predictions, strict=True)} | truths
    count, (horizon, channels), first = min(map(len, every.values())), predictions[0].shape[1:], next(iter(truths))
    for path, values in every.items():
        if values.shape[1:] != (horizon, channels):
            raise ValueError(f"{path} has shape {values.shape}, but {folders[0] / PREDICTED} {predictions[0].shape}")
    series = _series(truths[first][:count], first)
    for path, true in truths.items():
        if path != first and not np.array_equal(_series(true[:count], path), series, equal_nan=True):
            raise ValueError(f"{path} differs from {first}; score them separately")
    starts, values = len(series) * np.arange(channels + 1), np.asarray(series.T, float).ravel()
    windows = every_origin(
        str(first), pa.array(np.arange(channels)), None, values, starts, 0 * starts[1:], horizon, stride, season
    )

    def cut(predicted: NDArray[Any]) -> Cut:
        return lambda instances, _: predicted[windows.cutoffs[instances] + 1, :, windows.series[instances]]

    windows.forecasts = dict(zip(names, map(cut, predictions), strict=True))
    if (most := max(map(len, every.values()))) > count:
        windows.notes = [f"The folders hold up to {most:,} windows; the first {count:,}, which all have, are used."]
    return windows


def _load(path: Path) -> NDArray[Any]:
    if not path.is_file():
        raise ValueError(f"{path.parent} has no {path.name}, so it is not a Time-Series-Library result folder")
    try:
        values = as_real(str(path), np.lib.format.open_memmap(path, mode="r"))
    except (ValueError, EOFError, SyntaxError) as error:
        raise ValueError(f"{path} is not a whole NumPy array: {error}") from None
    if values.ndim != 3 or 0 in values.shape:
        raise ValueError(f"{path} has shape {values.shape}, not (windows, horizon, channels)")
    return values


def _series(true: NDArray[Any], path: Path) -> NDArray[Any]:
    windows, horizon = true.shape[:2]
    if windows <= horizon:
        raise ValueError(
            f"{path} has {windows} windows of {horizon}; histories can be rebuilt only with more windows than that"
        )
    step = max(1, _CHUNK_VALUES // true[0].size)
    for first in range(0, windows - 1, step):
        block = true[first : first + step + 1]
        earlier, later = block[:-1, 1:], block[1:, :-1]
        if np.array_equal(earlier, later):
            continue
        follows = np.isclose(earlier, later, rtol=1e-5, atol=0, equal_nan=True).all(axis=(1, 2))
        if not follows.all():
            window = first + follows.argmin()
            raise ValueError(
                f"{path}: window {window + 1} does not follow window {window} by one step, so histories cannot be "
                "rebuilt; test with a stride of 1 and without shuffling"
            )
    return np.concatenate([true[:, 0], true[-1, 1:]])
