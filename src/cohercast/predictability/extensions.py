"""Predictability from several inputs: other channels' histories, or feature maps of one history.

The paper's formulas for these were not at hand. Both use a regularised multiple coherence, with its
own noise floor, that docs/mathematics.md defines.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cohercast._checks import Floats, as_real, one_of, real_number, refuse_dense, whole_number
from cohercast.predictability import jobs
from cohercast.predictability.grid import Grid, Window, make_grid
from cohercast.predictability.results import INSTANCE_FIELDS, Scores

_MOST_SEGMENTS = 64
_CHUNK_VALUES = 2**18

FeatureMap = Callable[[Floats], ArrayLike]


@dataclass(frozen=True)
class RandomFourierFeatures:
    """cos(w z + b) for `count` draws of w ~ N(0, 1 / bandwidth^2) and b ~ U(0, 2 pi): a Gaussian kernel's features."""

    count: int = 8
    bandwidth: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        whole_number("count", self.count, most=4096)
        real_number("bandwidth", self.bandwidth, least=1e-6)

    def __call__(self, z: Floats) -> NDArray[np.float32]:
        rng = np.random.default_rng(self.seed)
        rate, phase = rng.normal(0, 1 / self.bandwidth, self.count), rng.uniform(0, 2 * np.pi, self.count)
        # Single precision is ample for a random feature, and NumPy's cosine is vectorised only there.
        angle = rate.astype(np.float32)[:, None, None] * z.astype(np.float32) + phase.astype(np.float32)[:, None, None]
        return np.asarray(np.cos(angle, out=angle))


def _powers(z: Floats) -> Floats:
    square = z * z
    return np.stack([square, (square - 3) * z])


_FEATURES: dict[str, FeatureMap] = {"polynomial": _powers, "fourier": RandomFourierFeatures()}


def score_multivariate(
    history: ArrayLike,
    actual: ArrayLike,
    axis: int,
    channel_axis: int,
    segment: int | None = None,
    overlap: float = 0.5,
    window: Window = "hann",
    difference: bool = False,
    workers: int = 1,
) -> Scores:
    """How predictable each channel's future was from the histories of all channels.

    `actual` may have fewer channels than `history`; they are then its first ones. Compare results by
    `adjusted_share`: the floor depends on the inputs. The other arguments are those of `score`.

    Examples
    --------
    >>> history = np.random.default_rng(0).normal(size=(200, 96, 3))
    >>> s = score_multivariate(history, history[..., ::-1], axis=1, channel_axis=2)
    >>> s.adjusted_share.shape, bool(s.adjusted_share.mean() > 0.3)
    ((200, 3), True)
    """
    named = {
        "history": np.asarray(jobs.as_series("history", history)),
        "actual": np.asarray(jobs.as_series("actual", actual)),
    }
    dimensions = named["history"].ndim
    axis = jobs.time_axis(axis, dimensions)
    channel_axis = whole_number("channel_axis", channel_axis, -dimensions, dimensions - 1) % dimensions
    if axis == channel_axis or named["actual"].ndim != dimensions:
        raise ValueError("history and actual must both have a time axis and a different channel axis")
    past, future = (np.moveaxis(values, (channel_axis, axis), (-2, -1)) for values in named.values())
    if past.shape[:-2] != future.shape[:-2] or future.shape[-2] > past.shape[-2]:
        raise ValueError(
            f"history has shape {named['history'].shape} and actual {named['actual'].shape}; "
            "actual may differ only in its length of time, and by having fewer channels"
        )
    grid = _checked(make_grid(min(past.shape[-1], future.shape[-1]), segment, overlap, window, None, difference))
    rows = np.empty((future.shape[-2], INSTANCE_FIELDS + 1, *past.shape[:-2]))
    if jobs.run("multiple", grid, past[..., -grid.length - grid.difference :], future, [], rows, workers):
        raise jobs.overflow_error(named)
    rows = np.moveaxis(rows, 0, 1 + channel_axis - (channel_axis > axis))
    return Scores(rows[:-1], grid, floor=rows[-1])


def score_nonlinear(
    history: ArrayLike,
    actual: ArrayLike,
    features: str | FeatureMap = "polynomial",
    axis: int | None = None,
    segment: int | None = None,
    overlap: float = 0.5,
    window: Window = "hann",
    difference: bool = False,
    workers: int = 1,
) -> Scores:
    """How predictable each future was from its history together with pointwise functions of that history.

    Parameters
    ----------
    features : "polynomial", "fourier", RandomFourierFeatures or callable
        Maps standardised histories, (instances, time), to (features, instances, time).
        "polynomial" adds the square and the cube. The other arguments are those of `score`.

    Examples
    --------
    >>> history = np.random.default_rng(0).normal(size=(200, 96))
    >>> bool(score_nonlinear(history, history**2).adjusted_share.mean() > 0.3)
    True
    """
    feature_map = features if callable(features) else _FEATURES[one_of("features", features, _FEATURES)]
    named = {
        "history": np.asarray(jobs.as_series("history", history)),
        "actual": np.asarray(jobs.as_series("actual", actual)),
    }
    axis = jobs.time_axis(axis, named["history"].ndim)
    jobs.require_alike(("history", "actual"), named["history"], named["actual"], axis)
    past, future = (jobs.time_last(values, axis)[None] for values in named.values())
    values = min(past.shape[-1], future.shape[-1])
    grid = _checked(make_grid(values, segment, overlap, window, None, difference))

    shape, step = past.shape[:-1], max(1, _CHUNK_VALUES // values)
    rows = np.empty((INSTANCE_FIELDS + 1, prod(shape)))
    for first in range(0, rows.shape[1], step):
        index = np.unravel_index(np.arange(first, min(first + step, rows.shape[1])), shape)
        inputs = _with_features(past[..., -values:][index].astype(float, copy=False), feature_map)
        block = np.empty((len(rows), len(inputs)))
        if jobs.run("multiple", grid, inputs, future[..., :values][index][:, None], [], block, workers):
            raise jobs.overflow_error(named | {"a feature": inputs})
        rows[:, first : first + step] = block
    rows = rows.reshape(len(rows), *shape[1:])
    return Scores(rows[:-1], grid, floor=rows[-1])


def _with_features(history: Floats, feature_map: FeatureMap) -> NDArray[Any]:
    """(instances, 1 + features, time), with the history itself first."""
    with np.errstate(invalid="ignore", over="ignore"):  # gaps stay NaN; the kernel reports infinities
        z = history - history[:, :1]
        z -= z.mean(axis=1, keepdims=True)
        deviation = np.sqrt(np.einsum("it,it->i", z, z) / z.shape[1])[:, None]
        z *= 1 / np.where(deviation > 2 * np.finfo(float).eps * np.abs(history[:, :1]), deviation, np.inf)
        mapped = as_real("the features", feature_map(z))
    if mapped.shape[-2:] != history.shape or mapped.ndim > 3:
        raise ValueError(f"features must map shape {history.shape} to (features, *that), but gave {mapped.shape}")
    return np.concatenate([history[None], mapped.reshape(-1, *history.shape)]).swapaxes(0, 1)


def _checked(grid: Grid) -> Grid:
    if grid.segments > _MOST_SEGMENTS:
        raise ValueError(f"{grid.segments} segments are above the limit of {_MOST_SEGMENTS} here; use a longer segment")
    refuse_dense("the Gram matrices of a window", grid.segment * grid.segments**2, "use a longer segment")
    return grid
