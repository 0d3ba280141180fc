"""What scoring returns. Every array is shaped like the input without its time axis."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Floats
from cohercast._tables import frame_of
from cohercast.predictability.grid import Grid

INSTANCE_FIELDS, MODEL_FIELDS = 4, 6  # rows of the kernel's output, before the bands'
SOLE_MODEL = "forecast"

type Values = Any  # NumPy arrays, or Dask arrays where the input was one


def row_count(grid: Grid, models: int) -> int:
    return INSTANCE_FIELDS + 2 * grid.band_count + models * (MODEL_FIELDS + 2 * grid.band_count)


def ratio(top: Values, bottom: Values) -> Values:
    """NaN where there is nothing to divide by."""
    return top / np.where(bottom > 0, bottom, np.nan)


def _by_band(rows: Values) -> Values:
    if rows.shape[0] == 0:
        raise ValueError("these scores have no bands; score with bands=3, for example")
    return np.moveaxis(rows, 0, -1)


class ModelScores:
    """How one model did on each instance.

    Attributes
    ----------
    mse, nmse : array
        Mean squared error over the whole horizon, and that over the future's variance.
    lur : array
        `used_share` over the instance's `coherent_share`. Above 1, the model found more than that.
    used_share : array
        The share of the future's power that is coherent with the forecast.
    removed_share : array
        The share of that power that subtracting the forecast removes; negative if it adds error.
    bias : array
        Mean of forecast less actual.
    gain_phase_error, incoherent_error : array
        With ``bias**2`` they add up to `mse`: what the right gain and phase would mend, and the rest.
    band_lur, band_used, band_error : array of shape (..., bands)
        The last two add up to `used_share`, and to `mse` less ``bias**2``.
    """

    def __init__(self, rows: Values, scores: Scores) -> None:
        self.mse, self.lur, self.used_share, self.bias, self.gain_phase_error, self.removed_share = (
            rows[i] for i in range(MODEL_FIELDS)
        )
        self._bands, self._variance = rows[MODEL_FIELDS:], scores.variance
        self._predictable = scores._bands[scores.grid.band_count :]

    @property
    def nmse(self) -> Values:
        return ratio(self.mse, self._variance)

    @property
    def incoherent_error(self) -> Values:
        return np.maximum(self.mse - self.bias**2 - self.gain_phase_error, 0)

    @property
    def band_used(self) -> Values:
        return _by_band(self._bands[: len(self._predictable)])

    @property
    def band_error(self) -> Values:
        return _by_band(self._bands[len(self._predictable) :])

    @property
    def band_lur(self) -> Values:
        return ratio(self.band_used, _by_band(self._predictable))

    def __repr__(self) -> str:
        return f"ModelScores(mean mse={_mean(self.mse)}, mean lur={_mean(self.lur)})"


class Scores:
    """How predictable each instance was, and how each model did.

    Attributes
    ----------
    coherent_share : array
        The share of the future's power that is coherent with the history.
    mse_bound : array
        An estimate, not a guarantee, of the best linear predictor's error.
    scp : array
        ``max(0, 1 - mse_bound / variance)``
    noise_floor : array
        The mean share that independent white noises would get.
    adjusted_share : array
        ``(coherent_share - noise_floor) / (1 - noise_floor)``, unclipped so that its mean is unbiased.
    variance : array
        Of the future: 0 where that is flat, and NaN where the instance has a gap.
    band_energy, band_predictable : array of shape (..., bands)
        Each band's part of the future's power, and of `coherent_share`.
    models : dict of ModelScores
        A forecast given without a name is ``"forecast"``.
    mse, lur : array
        Those of the only model.
    length : int
        Values of history, and of future, that were scored.
    grid : Grid
    origin_axis, stride : int
        In a scan, the axis of origins and the ticks between them.
    """

    origin_axis, stride = 0, 1

    def __init__(self, rows: Values, grid: Grid, models: tuple[str, ...] = (), floor: Values = None) -> None:
        self._rows, self.grid, self.length, self._floor = rows, grid, grid.length, floor
        self.coherent_share, self.mse_bound, self.scp, self.variance = rows[0], rows[1], rows[2], rows[3]
        first, each = row_count(grid, 0), MODEL_FIELDS + 2 * grid.band_count
        self._bands = rows[INSTANCE_FIELDS:first]
        self.models = {name: ModelScores(rows[first + i * each :][:each], self) for i, name in enumerate(models)}

    @property
    def noise_floor(self) -> Values:
        return np.broadcast_to(self.grid.noise_floor, self.scp.shape) if self._floor is None else self._floor

    @property
    def adjusted_share(self) -> Values:
        floor = self.grid.noise_floor if self._floor is None else self._floor
        return (self.coherent_share - floor) / (1 - floor)

    @property
    def band_energy(self) -> Values:
        return _by_band(self._bands[: self.grid.band_count])

    @property
    def band_predictable(self) -> Values:
        return _by_band(self._bands[self.grid.band_count :])

    @property
    def mse(self) -> Values:
        return self._only_model().mse

    @property
    def lur(self) -> Values:
        return self._only_model().lur

    def compute(self) -> Scores:
        """These scores as NumPy arrays, if they came from Dask arrays."""
        scores = Scores(np.asarray(self._rows), self.grid, tuple(self.models), self._floor)
        scores.origin_axis, scores.stride = self.origin_axis, self.stride
        return scores

    def origins_first(self) -> Scores:
        """A scan's scores with the origins moved to the first axis."""
        if not self.origin_axis:
            return self
        return Scores(np.moveaxis(self._rows, self.origin_axis + 1, 1), self.grid, tuple(self.models))

    def flattened(self) -> Scores:
        """With one axis of instances."""
        return Scores(self._rows.reshape(len(self._rows), -1), self.grid, tuple(self.models))

    def to_frame(self, backend: str = "pandas") -> Any:
        """One row an instance: its position, its scores, and each model's as ``model-score``."""
        index = np.indices(self.scp.shape)
        positions = {"instance": index[0]} if len(index) == 1 else {f"axis_{i}": at for i, at in enumerate(index)}
        return frame_of(positions | self.compute().columns(), backend)

    def columns(self) -> dict[str, Values]:
        """Every score by name."""
        names = ("scp", "coherent_share", "adjusted_share", "mse_bound", "variance")
        columns = {name: getattr(self, name) for name in names}
        bands = () if self.grid.bands is None else self.grid.bands.names
        columns |= self._band_columns("energy", "band_energy", self, bands)
        columns |= self._band_columns("predictable", "band_predictable", self, bands)
        for model, scores in self.models.items():
            for name in ("mse", "nmse", "lur", "removed_share", "bias", "gain_phase_error", "incoherent_error"):
                columns[f"{model}-{name}"] = getattr(scores, name)
            columns |= self._band_columns(f"{model}-lur", "band_lur", scores, bands)
        return columns

    def __repr__(self) -> str:
        models = f", models={list(self.models)}" if self.models else ""
        return f"Scores(shape={self.scp.shape}, length={self.length}, mean scp={_mean(self.scp)}{models})"

    @staticmethod
    def _band_columns(prefix: str, attribute: str, owner: object, bands: tuple[str, ...]) -> Mapping[str, Values]:
        values = getattr(owner, attribute) if bands else None
        return {f"{prefix}[{band}]": values[..., i] for i, band in enumerate(bands)}  # type: ignore[index]

    def _only_model(self) -> ModelScores:
        if not self.models:
            raise AttributeError("mse and lur need a forecast, and none was scored")
        if len(self.models) > 1:
            raise AttributeError(f"say which model, as in .models[name].lur; they are {list(self.models)}")
        return next(iter(self.models.values()))


def _mean(values: Values) -> str:
    if not isinstance(values, np.ndarray | np.floating):
        return "not computed"
    known = np.extract(~np.isnan(values), values)
    return f"{known.mean():.4g}" if known.size else "nan"


@dataclass(frozen=True, repr=False)
class CrossSpectra:
    """One-sided Welch densities for a sampling rate of 1, with frequency where time was.

    `sxy` is the mean of conj(X) Y, as in `scipy.signal.csd`. Coherence is NaN where either has no power.
    """

    frequencies: Floats
    sxx: Floats
    syy: Floats
    sxy: NDArray[np.complex128]
    coherence: Floats
    grid: Grid
    axis: int

    def to_frame(self, backend: str = "pandas") -> Any:
        """One row an instance and frequency."""
        index = np.indices(self.sxx.shape)
        columns: dict[str, Any] = {f"axis_{i}": at for i, at in enumerate(index) if i != self.axis}
        columns |= {"frequency": self.frequencies[index[self.axis]], "sxx": self.sxx, "syy": self.syy}
        columns |= {"sxy_real": self.sxy.real, "sxy_imag": self.sxy.imag, "coherence": self.coherence}
        return frame_of(columns, backend)

    def __repr__(self) -> str:
        return f"CrossSpectra(shape={self.sxx.shape}, {self.grid})"
