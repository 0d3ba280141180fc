"""Reconciled forecasts and their predictive distributions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cohercast._checks import Floats, as_floats, real_number, refuse_dense, whole_number
from cohercast._kernels.online.calibrators.readers import Reader
from cohercast._tables import frame_of
from cohercast.hierarchy.core import Hierarchy, by_label
from cohercast.reconciliation import overrides, sampling
from cohercast.reconciliation.residuals import refuse_values

_SAMPLE_LIMIT = 2**33  # bytes

Seed = int | np.random.Generator | None


class Forecast(ABC):
    """Coherent forecasts, with nodes on the last axis.

    Attributes
    ----------
    mean : ndarray of shape (..., nodes)
    variance : ndarray of shape (..., nodes)
        NaN where no residual exists to estimate it from.
    degrees_of_freedom : ndarray of shape (..., nodes)
        Of the Student-t whose tails are as heavy as each node's; infinite for a Gaussian.
    skipped : ndarray of bool, or None
        In a fleet, which members skipped the tick because of a bad value.
    hierarchy : Hierarchy
    """

    __slots__ = ("_nonnegative", "hierarchy", "mean", "skipped")
    hierarchy: Hierarchy
    mean: Floats
    skipped: NDArray[np.bool_] | None
    _nonnegative: bool | NDArray[np.bool_]

    @property
    @abstractmethod
    def variance(self) -> Floats: ...

    @property
    @abstractmethod
    def degrees_of_freedom(self) -> Floats: ...

    @abstractmethod
    def covariance(self) -> Floats:
        """The predictive covariance, (..., nodes, nodes)."""

    @abstractmethod
    def _quantile(self, q: float) -> Floats: ...

    @abstractmethod
    def _sample_leaves(self, count: int, rng: np.random.Generator) -> Floats: ...

    def __getitem__(self, rows: Any) -> Forecast:
        """Some of the forecasts, by any NumPy index of the axes before the nodes."""
        return gaussian(self.hierarchy, self.mean[rows], self.variance[rows], self._nonnegative)

    def quantile(self, q: ArrayLike) -> Floats:
        """Each node's quantile, shaped like `mean`; a list of q adds a first axis. Quantiles do not add up."""
        levels = as_floats("q", q)
        if not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"q must lie strictly between 0 and 1, not {levels}")
        if levels.ndim:
            return np.array([self.quantile(level) for level in levels])
        values = self._quantile(float(levels))
        return values if self._nonnegative is False else np.maximum(values, 0, out=values, where=self._nonnegative)

    def overridden(self, values: ArrayLike) -> Forecast:
        """These forecasts with some nodes set by hand. The leaves under those move to suit, and intervals move along.

        `values` is shaped like `mean`, with NaN for what is left alone. Uncertain leaves take more of a change.
        """
        wanted = by_label("values", values, self.hierarchy.nodes)
        if wanted.shape != self.mean.shape:
            raise ValueError(f"values has shape {wanted.shape}, but must be like the mean, {self.mean.shape}")
        refuse_values("values", wanted, self.hierarchy, allow_gaps=True)
        result = self[...]
        result.mean = overrides.held(self.hierarchy, self.mean, self.variance, wanted, bool(np.all(self._nonnegative)))
        return result

    def interval(self, level: float = 0.9) -> tuple[Floats, Floats]:
        """The central interval (lower, upper) that should hold this share of outcomes."""
        if not 0 < real_number("level", level) < 1:
            raise ValueError(f"level must lie strictly between 0 and 1, such as 0.9 for 90%; got {level}")
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def sample(self, n: int, rng: Seed = None) -> Floats:
        """`n` coherent draws, (n, ..., nodes). With non-negative output, negative leaves become 0."""
        refuse_samples(n, self.mean)
        return self._coherent(self._sample_leaves(n, np.random.default_rng(rng)))

    def to_frame(self, levels: tuple[float, ...] = (), backend: str = "pandas") -> Any:
        """One row a forecast and node: its position, node, level, mean, variance, and an interval at each level."""
        index = np.indices(self.mean.shape).reshape(self.mean.ndim, -1)
        columns: dict[str, Any] = dict(zip(self._axes(), index[:-1], strict=True))
        columns["node"] = np.array([str(node) for node in self.hierarchy.nodes], object)[index[-1]]
        columns["level"] = np.array([str(label) for label in self.hierarchy.level_labels], object)[index[-1]]
        columns |= {"mean": self.mean, "variance": self.variance}
        for level in levels:
            columns[f"lo-{100 * level:g}"], columns[f"hi-{100 * level:g}"] = self.interval(level)
        return frame_of(columns, backend)

    def __repr__(self) -> str:
        return f"Forecast(shape={self.mean.shape}, mean={np.array2string(self.mean, precision=4, threshold=12)})"

    def _axes(self) -> list[str]:
        return ["row"] if self.mean.ndim == 2 else [f"axis_{i}" for i in range(self.mean.ndim - 1)]

    def _coherent(self, leaves: Floats) -> Floats:
        return self.hierarchy.aggregate(np.maximum(leaves, 0) if self._nonnegative else leaves)

    def _leaves_of(self, values: Floats) -> Floats:
        return values[..., self.hierarchy.leaf_positions]

    def _node_covariance(self, leaf_covariance: Floats) -> Floats:
        """S V S'"""
        return self.hierarchy.aggregate(self.hierarchy.aggregate(leaf_covariance).swapaxes(-1, -2))


def refuse_samples(n: int, mean: Floats) -> None:
    refuse_dense(f"{whole_number('n', n, least=0):,} samples", n * mean.size, "draw fewer at a time", _SAMPLE_LIMIT)


def gaussian(
    hierarchy: Hierarchy, mean: Floats, variance: Floats, nonnegative: bool | NDArray[np.bool_] = False
) -> Forecast:
    """Forecasts with these means and variances, each (..., nodes). `nonnegative` may be one flag a node."""
    forecast = SpreadForecast((mean, variance, None), (hierarchy, Reader(mean.shape[-1], False), ()))
    forecast._nonnegative = nonnegative
    return forecast


def concatenate(parts: Sequence[Forecast]) -> Forecast:
    """One reconciler's results of `run`, end to end."""
    first: Any = parts[0]
    mean, spread = (np.concatenate([getattr(part, name) for part in parts]) for name in ("mean", "_spread"))
    return first._with(mean, spread)  # type: ignore[no-any-return]


class SpreadForecast(Forecast):
    """Forecasts with a row of numbers for each row of means, which a `Reader` turns into a distribution."""

    __slots__ = ("_lead_axes", "_products", "_reader", "_spread", "_variance")

    def __init__(self, arrays: Any, context: tuple[Hierarchy, Any, tuple[str, ...]]) -> None:
        self.mean, self._spread, self.skipped = arrays
        self.hierarchy, self._reader, self._lead_axes = context
        self._nonnegative = self._reader.nonnegative
        self._variance: Floats | None = None
        self._products: Floats | None = None  # of the leaves' standardised residuals

    def __getitem__(self, rows: Any) -> Forecast:
        lead = np.arange(self.mean[..., 0].size).reshape(self.mean.shape[:-1])[rows]
        mean, spread = (values.reshape(-1, values.shape[-1])[lead] for values in (self.mean, self._spread))
        result = self._with(mean, spread)
        if self._products is not None:
            result._products = self._products.reshape(-1, *self._products.shape[-2:])[lead]
        return result

    @property
    def variance(self) -> Floats:
        if self._variance is None:
            self._variance = self._reader.variance(self._spread)
        return self._variance

    @property
    def degrees_of_freedom(self) -> Floats:
        tail = self._reader.tail(self._spread)
        return np.asarray(np.divide(1, tail, out=np.full(tail.shape, np.inf), where=tail != 0))

    def covariance(self) -> Floats:
        nodes = self.mean.shape[-1]
        refuse_dense(f"the covariance of {nodes:,} nodes", self.mean.size * nodes, "use variance or sample")
        root = self._leaf_root()
        return self._node_covariance(root @ root.swapaxes(-1, -2))

    def _with(self, mean: Floats, spread: Floats) -> SpreadForecast:
        result = SpreadForecast((mean, spread, None), (self.hierarchy, self._reader, self._lead_axes))
        result._nonnegative = self._nonnegative
        return result

    def _quantile(self, q: float) -> Floats:
        return self._reader.quantile(q, self.mean, self._spread)  # type: ignore[no-any-return]

    def _sample_leaves(self, count: int, rng: np.random.Generator) -> Floats:
        """A multivariate t with the nodes' mean tail weight, so that samples have `covariance()`."""
        root, tail = self._leaf_root(), self._reader.tail(self._spread).mean(axis=-1, keepdims=True)
        draws = np.moveaxis(root @ rng.standard_normal((*root.shape[:-1], count)), -1, 0)
        if tail.all():
            draws *= np.sqrt((1 / tail - 2) / rng.chisquare(1 / tail, (count, *tail.shape)))
        return np.asarray(self._leaves_of(self.mean) + draws)

    def _leaf_root(self) -> Floats:
        if self._products is None:
            raise ValueError(
                "covariances and samples need OnlineReconciler(..., full_covariance=True), and belong to the result "
                "for one tick, not of run"
            )
        root = np.empty(self._products.shape)
        for row in np.ndindex(root.shape[:-2]):
            root[row] = sampling.leaf_root(self.hierarchy, self._products[row], self.variance[row])
        return root

    def _axes(self) -> list[str]:
        named = ["tick", *self._lead_axes]
        return named[len(named) - self.mean.ndim + 1 :] if self.mean.ndim - 1 <= len(named) else super()._axes()
