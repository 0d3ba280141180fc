"""Time-Series-Library result folders: pred.npy and true.npy, each (windows, horizon, channels)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cohercast._checks import as_real
from cohercast.frames.windows import EveryOrigin
from cohercast.predictability.results import SOLE_MODEL

_CHUNK_VALUES = 2**22


def of_folders(folders: Sequence[Path], stride: int) -> EveryOrigin:
    """One model a folder. Histories are not saved, so the first `horizon` windows serve only as history."""
    names = [SOLE_MODEL] if len(folders) == 1 else [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    series, forecasts = None, {}
    shape: tuple[int, ...] = ()
    for name, folder in zip(names, folders, strict=True):
        true, predicted = _load(folder / "true.npy"), _load(folder / "pred.npy")
        if predicted.shape != true.shape:
            raise ValueError(f"{folder}: pred.npy has shape {predicted.shape}, but true.npy {true.shape}")
        own = _series(true, folder / "true.npy")
        if series is not None and (true.shape != shape or not np.array_equal(own, series, equal_nan=True)):
            raise ValueError(f"{folder / 'true.npy'} differs from {folders[0] / 'true.npy'}; score them separately")
        series, shape, forecasts[name] = own, true.shape, predicted[true.shape[1] :]
    assert series is not None
    return EveryOrigin(series, shape[1], forecasts, stride, pa.array(np.arange(shape[2])), None)


def _load(path: Path) -> NDArray[Any]:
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
        if not np.array_equal(earlier, later):
            for window in np.flatnonzero(
                ~np.isclose(earlier, later, rtol=1e-5, atol=0, equal_nan=True).all(axis=(1, 2))
            ):
                raise ValueError(
                    f"{path}: window {first + window + 1} does not follow window {first + window} by one step, so "
                    "histories cannot be rebuilt; test with a stride of 1 and without shuffling"
                )
    return np.concatenate([true[:, 0], true[-1, 1:]])
