"""Reconciled forecasts and their predictive distributions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cohercast import _kernels
from cohercast._checks import Floats, as_floats, real_number, refuse_dense, whole_number
from cohercast._tables import frame_of
from cohercast.hierarchy import Hierarchy

HEAVIEST_TAIL = 0.4  # 1 / degrees of freedom, as the tick kernel bounds it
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
        Of each node's Student-t; infinite for a Gaussian.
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

    def __getitem__(self, rows: Any) -> "Forecast":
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
        return np.maximum(values, 0, out=values, where=self._nonnegative)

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
    return StudentForecast((mean, variance, np.zeros(mean.shape), None), (hierarchy, nonnegative, ()))


def concatenate(parts: Sequence[Forecast]) -> Forecast:
    """One reconciler's results of `run`, end to end."""
    first: Any = parts[0]
    arrays = [np.concatenate([getattr(part, name) for part in parts]) for name in ("mean", "_variance", "_tail")]
    return StudentForecast((*arrays, None), (first.hierarchy, first._nonnegative, first._lead_axes))


class StudentForecast(Forecast):
    """Forecasts with a Student-t of their own for each row and node, as an `OnlineReconciler` issues them."""

    __slots__ = ("_lead_axes", "_products", "_tail", "_variance")

    def __init__(self, arrays: Any, context: tuple[Hierarchy, bool | NDArray[np.bool_], tuple[str, ...]]) -> None:
        self.mean, self._variance, self._tail, self.skipped = arrays
        self.hierarchy, self._nonnegative, self._lead_axes = context
        self._products: Floats | None = None  # of the leaves' standardised residuals

    def __getitem__(self, rows: Any) -> Forecast:
        arrays = (self.mean[rows], self._variance[rows], self._tail[rows], None)
        return StudentForecast(arrays, (self.hierarchy, self._nonnegative, self._lead_axes))

    @property
    def variance(self) -> Floats:
        return self._variance  # type: ignore[no-any-return]

    @property
    def degrees_of_freedom(self) -> Floats:
        return np.asarray(np.divide(1, self._tail, out=np.full(self._tail.shape, np.inf), where=self._tail != 0))

    def covariance(self) -> Floats:
        nodes = self.mean.shape[-1]
        refuse_dense(f"the covariance of {nodes:,} nodes", self.mean.size * nodes, "use variance or sample")
        return self._node_covariance(self._leaf_covariance())

    def _quantile(self, q: float) -> Floats:
        out = np.empty(self.mean.shape)
        arrays = (np.ravel(array) for array in (self.mean, self._variance, self._tail))
        _kernels.variant("linear").student_quantiles(*arrays, _quantile_series(q), HEAVIEST_TAIL, out.reshape(-1))
        return out

    def _sample_leaves(self, count: int, rng: np.random.Generator) -> Floats:
        """A multivariate t with the nodes' mean tail weight, so that samples have `covariance()`."""
        covariance = self._leaf_covariance()
        deviation = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
        unit = np.where(deviation > 0, deviation, np.inf)
        values, vectors = np.linalg.eigh(np.nan_to_num(covariance / unit[..., None] / unit[..., None, :]))
        root = deviation[..., None] * vectors * np.sqrt(np.maximum(values, 0))[..., None, :]
        normal = np.moveaxis(root @ rng.standard_normal((*deviation.shape, count)), -1, 0)
        freedom = 1 / np.nan_to_num(self._tail, nan=HEAVIEST_TAIL).mean(axis=-1, keepdims=True)
        mixing = np.sqrt((freedom - 2) / rng.chisquare(freedom, (count, *freedom.shape)))
        return np.asarray(self._leaves_of(self.mean) + mixing * normal)

    def _leaf_covariance(self) -> Floats:
        if self._products is None:
            raise ValueError(
                "covariances and samples need OnlineReconciler(..., full_covariance=True), and belong to the result "
                "for one tick, not of run"
            )
        return covariance_from(self._products, self._leaves_of(self._variance))

    def _axes(self) -> list[str]:
        return ["tick", *self._lead_axes][-self.mean.ndim + 1 :] if self.mean.ndim > 1 else []


def covariance_from(products: Floats, variances: Floats) -> Floats:
    """The covariance with these variances, and the correlations of a matrix of summed products."""
    power = np.diagonal(products, axis1=-2, axis2=-1)
    scale = np.sqrt(variances / np.where(power > 0, power, np.inf))
    covariance: Floats = products * scale[..., None] * scale[..., None, :]
    np.einsum("...ii->...i", covariance)[...] = variances
    return covariance


@lru_cache(maxsize=256)
def _quantile_series(q: float) -> Floats:
    """Student's quantile as a Chebyshev series in 1 / degrees of freedom: a hundred times cheaper to evaluate."""
    from scipy.special import stdtrit

    series: Floats = np.polynomial.chebyshev.chebinterpolate(lambda x: stdtrit(2 / (HEAVIEST_TAIL * (x + 1)), q), 20)
    return series
