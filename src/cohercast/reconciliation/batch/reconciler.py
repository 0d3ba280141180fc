"""Batch reconciliation: `fit` and `reconcile`."""

from collections.abc import Iterable
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cohercast._checks import Floats, Integers, one_of, refuse_dense, whole_number
from cohercast.hierarchy.core import Hierarchy, by_label, require_hierarchy, require_nonnegative_weights
from cohercast.hierarchy.structure import Name, as_name
from cohercast.reconciliation import covariance
from cohercast.reconciliation.batch.proportions import RULES, Split
from cohercast.reconciliation.forecast import Forecast, Seed, refuse_samples
from cohercast.reconciliation.projection import Projection, independent
from cohercast.reconciliation.residuals import checked_residuals, refuse_values

SINGLE_LEVEL = ("bottom_up", "top_down", "middle_out")
METHODS = (*SINGLE_LEVEL, "ols", "wls_struct", "wls_var", "wls_level", "mint_cov", "mint_shrink")
NEED_RESIDUALS = METHODS[5:]
_BLOCK_VALUES = 2**20


class BatchReconciler:
    """Weights fitted once, to `apply` many times. `fit` describes the arguments.

    Attributes
    ----------
    intensity : float or None
        The shrinkage that ``mint_shrink`` estimated.
    """

    def __init__(
        self,
        hierarchy: Hierarchy,
        method: str | ArrayLike,
        residuals: ArrayLike | None,
        center: bool,
        nonnegative: bool,
        fixed: Iterable[Name] | None,
        proportions: str,
        history: ArrayLike | None,
        level: Name | None,
    ) -> None:
        self.hierarchy, self.nonnegative = require_hierarchy(hierarchy), bool(nonnegative)
        self.method = one_of("method", method, METHODS) if isinstance(method, str) else "covariance"
        self.intensity: float | None = None
        self._leaves = hierarchy.leaf_positions
        self._fixed = _positions(fixed, hierarchy)
        self._residuals = None if residuals is None else checked_residuals(residuals, hierarchy, bool(center))
        # The errors' covariance, for intervals: the method's own W only where that claims to be it.
        self._errors = None if self._residuals is None else covariance.sample_covariance(self._residuals)
        self._projection: Projection | None = None
        self._split: Split | None = None
        if (level is None) == (self.method == "middle_out"):
            raise ValueError(f"level= goes with middle_out and no other method; it is one of {list(hierarchy.levels)}")
        one_of("proportions", proportions, RULES)
        if nonnegative:
            require_nonnegative_weights(hierarchy)
        if self.method in SINGLE_LEVEL:
            if len(self._fixed):
                raise ValueError(
                    f"{self.method} cannot hold nodes fixed; use a least-squares method such as wls_struct"
                )
            if self.method != "bottom_up":
                self._split = Split(hierarchy, level, proportions, history)
            return
        if isinstance(method, str):
            weights, self.intensity = covariance.estimate(method, hierarchy, self._residuals)
        else:
            weights = covariance.from_matrix(method, hierarchy)
        if self._residuals is None:
            self._errors = weights if self.method == "covariance" else None
        elif self.method == "mint_shrink" and np.count_nonzero(self._residuals.variances):
            self._errors = weights
        self._projection = Projection(hierarchy, weights, independent(hierarchy, self._fixed))

    def apply(self, base: ArrayLike) -> "BatchForecast":
        """Reconcile base forecasts of shape (..., nodes): horizons, sample paths, or both."""
        values, nodes = by_label("base", base, self.hierarchy.nodes), len(self.hierarchy.nodes)
        if values.shape[-1:] != (nodes,):
            raise ValueError(f"base has shape {values.shape}, but its last axis must hold the {nodes} nodes")
        if self.method == "bottom_up":  # which has no use for the aggregates' forecasts
            values = np.where(np.isnan(values) & ~np.isin(np.arange(nodes), self._leaves), 0, values)
        refuse_values("base", values, self.hierarchy, allow_gaps=False)
        rows = values.reshape(-1, nodes)
        step = max(64, _BLOCK_VALUES // nodes)
        if len(rows) <= step:
            return BatchForecast(self, self._reconcile(rows).reshape(values.shape))
        mean = np.empty(rows.shape)
        for first in range(0, len(rows), step):
            mean[first : first + step] = self._reconcile(rows[first : first + step])
        return BatchForecast(self, mean.reshape(values.shape))

    def __repr__(self) -> str:
        shrinkage = "" if self.intensity is None else f", intensity={self.intensity:.4g}"
        return f"BatchReconciler({self.hierarchy}, {self.method!r}{shrinkage})"

    def _reconcile(self, base: Floats) -> Floats:
        if self._projection is None:
            base = np.maximum(base, 0) if self.nonnegative else base  # before splitting, so that the total stays
            leaves = base[:, self._leaves] if self._split is None else self._split.leaves(base)
            return self.hierarchy.aggregate(np.maximum(leaves, 0) if self.nonnegative else leaves)
        values = self._projection.apply(base)[0]
        if self.nonnegative:
            for row in np.flatnonzero((values[:, self._leaves] < 0).any(axis=1)):
                values[row] = self._projection.nonnegative(base[row], values[row])
        if not len(self._fixed):
            return self.hierarchy.aggregate(values.take(self._leaves, axis=1))
        held = base[:, self._fixed]
        values[:, self._fixed] = held
        leaves = values[:, self._leaves]
        values = self.hierarchy.aggregate(np.maximum(leaves, 0) if self.nonnegative else leaves)
        moved = np.abs(values[:, self._fixed] - held) > 1e-8 * np.abs(base).max(axis=1, keepdims=True)
        for row, which in np.argwhere(moved):
            raise ValueError(
                f"{self.hierarchy.nodes[self._fixed[which]]!r} cannot stay at {held[row, which]:g}: the fixed nodes "
                f"do not add up{', or need a negative leaf' if self.nonnegative else ''}; fix fewer"
            )
        return values

    def _leaf_errors(self, errors: Floats) -> Floats:
        """What base errors, (rows, nodes), become in the reconciled leaves."""
        if self._projection is not None:
            return self._projection.apply(errors)[0][:, self._leaves]
        return errors[:, self._leaves] if self._split is None else self._split.leaf_errors(errors)

    def _error_model(self) -> covariance.Covariance:
        if self._errors is None:
            raise ValueError("intervals and samples need residuals; pass residuals= when reconciling")
        return self._errors

    @cached_property
    def _variances(self) -> Floats:
        nodes = len(self.hierarchy.nodes)
        if self._errors is None:
            return np.full(nodes, np.nan)
        if self._projection is not None and self._errors.diagonal.any():
            return self._projection.variances()
        total, rows, step = np.zeros(nodes), self._errors.factor, max(64, _BLOCK_VALUES // nodes)
        for first in range(0, len(rows), step):
            errors = self.hierarchy.aggregate(self._leaf_errors(rows[first : first + step]))
            total += np.einsum("tj,tj->j", errors, errors)
        return total * self._errors.weight


class BatchForecast(Forecast):
    """Gaussian forecasts from a batch method. Every row has the residuals' covariance, formed on first use."""

    __slots__ = ("reconciler",)

    def __init__(self, reconciler: BatchReconciler, mean: Floats) -> None:
        self.reconciler, self.mean, self.skipped = reconciler, mean, None
        self.hierarchy, self._nonnegative = reconciler.hierarchy, reconciler.nonnegative

    @property
    def variance(self) -> Floats:
        return np.broadcast_to(self.reconciler._variances, self.mean.shape)

    @property
    def degrees_of_freedom(self) -> Floats:
        return np.broadcast_to(np.inf, self.mean.shape)

    def covariance(self) -> Floats:
        """The covariance that every row shares, (nodes, nodes)."""
        nodes, (diagonal, factor, weight) = self.mean.shape[-1], self.reconciler._error_model()
        refuse_dense(f"the covariance of {nodes:,} nodes", nodes * nodes, "use variance or sample")
        root = np.vstack([factor * weight**0.5, *([np.diag(np.sqrt(diagonal))] if diagonal.any() else [])])
        errors = self.hierarchy.aggregate(self.reconciler._leaf_errors(root))
        return errors.T @ errors

    def bootstrap(self, n: int, block: int | None = None, rng: Seed = None) -> Floats:
        """`n` coherent sample paths, (n, ..., nodes), from runs of consecutive rows of the residuals.

        Whole rows keep the dependence between nodes. Runs of `block` rows, by default as many as
        there are horizons (the axis before the nodes), keep that between horizons.
        """
        refuse_samples(n, self.mean)
        if (residuals := self.reconciler._residuals) is None:
            raise ValueError("a bootstrap needs residuals; pass residuals= when reconciling")
        rows, horizons = len(residuals.rows), self.mean.shape[-2] if self.mean.ndim > 1 else 1
        block = max(1, min(horizons, rows)) if block is None else whole_number("block", block, most=rows)
        runs = -(-horizons // block)
        starts = np.random.default_rng(rng).integers(0, rows - block + 1, (n, *self.mean.shape[:-2], runs))
        drawn = (starts[..., None] + np.arange(block)).reshape(*starts.shape[:-1], runs * block)[..., :horizons]
        errors = self.reconciler._leaf_errors(residuals.rows)[drawn.reshape(n, *self.mean.shape[:-1])]
        return self._coherent(self._leaves_of(self.mean) + errors)

    def _variance_given(self, base_variance: Floats) -> Floats:
        """Each node's variance, grown as its base forecast's is over that of its residuals. NaN leaves it as it is."""
        residuals = self.reconciler._residuals
        assert residuals is not None
        known = ~np.isnan(base_variance) & (residuals.variances > 0)
        return self.variance * np.divide(base_variance, residuals.variances, out=np.ones(known.shape), where=known)

    def _quantile(self, q: float) -> Floats:
        self.reconciler._error_model()
        return np.asarray(self.mean + NormalDist().inv_cdf(q) * np.sqrt(self.reconciler._variances))

    def _sample_leaves(self, count: int, rng: np.random.Generator) -> Floats:
        diagonal, factor, weight = self.reconciler._error_model().compact()
        mean = self._leaves_of(self.mean)
        draws = np.empty((count * mean.size // mean.shape[-1], mean.shape[-1]))
        step = max(64, _BLOCK_VALUES // len(diagonal))
        for first in range(0, len(draws), step):
            size = min(step, len(draws) - first)
            errors = rng.standard_normal((size, len(factor))) @ factor * weight**0.5
            if diagonal.any():
                errors += rng.standard_normal(errors.shape) * np.sqrt(diagonal)
            draws[first : first + step] = self.reconciler._leaf_errors(errors)
        return mean + draws.reshape(count, *mean.shape)


def fit(
    hierarchy: Hierarchy,
    method: str | ArrayLike = "mint_shrink",
    residuals: ArrayLike | None = None,
    center: bool = False,
    nonnegative: bool = False,
    fixed: Iterable[Name] | None = None,
    *,
    proportions: str = "forecast_proportions",
    history: ArrayLike | None = None,
    level: Name | None = None,
) -> BatchReconciler:
    """Fit a batch method, to apply to any number of base forecasts.

    Parameters
    ----------
    method : str, or covariance of shape (nodes, nodes) or (nodes,)
        "bottom_up", "top_down", "middle_out", "ols", "wls_struct", "wls_var", "wls_level", "mint_cov"
        or "mint_shrink".
    residuals : array of shape (rows, nodes), optional
        Actual less base forecast, oldest first, with NaN for gaps. The last four methods need them,
        and so do all intervals.
    center : bool, default False
        Subtract the residuals' means, as hierarchicalforecast does.
    nonnegative : bool, default False
        The least-squares optimum among non-negative leaves; the first three methods raise negative leaves to 0.
    fixed : list of node names, optional
        Nodes that keep their base forecasts.
    proportions : "forecast_proportions", "average_proportions" or "proportions_of_averages"
        How top_down and middle_out split a forecast. The last two need `history`.
    history : array of shape (rows, leaves) or (rows, nodes), optional
    level : str, optional
        The level that middle_out keeps.

    Examples
    --------
    >>> h = Hierarchy.from_edges({"total": ["north", "south"]})
    >>> fit(h, "ols").apply([12, 4, 5]).mean
    array([11.,  5.,  6.])
    """
    return BatchReconciler(hierarchy, method, residuals, center, nonnegative, fixed, proportions, history, level)


def reconcile(
    base: ArrayLike,
    hierarchy: Hierarchy,
    method: str | ArrayLike = "mint_shrink",
    residuals: ArrayLike | None = None,
    center: bool = False,
    nonnegative: bool = False,
    fixed: Iterable[Name] | None = None,
    **split: Any,
) -> BatchForecast:
    """Reconcile base forecasts of shape (..., nodes) in one go: ``fit(...).apply(base)``.

    Examples
    --------
    >>> h = Hierarchy.from_edges({"total": ["north", "south"]})
    >>> reconcile([12, 4, 5], h, "ols", fixed=["total"]).mean
    array([12. ,  5.5,  6.5])
    """
    return fit(hierarchy, method, residuals, center, nonnegative, fixed, **split).apply(base)


def _positions(fixed: Iterable[Name] | None, hierarchy: Hierarchy) -> Integers:
    if fixed is None:
        return np.zeros(0, np.intp)
    position = {node: i for i, node in enumerate(hierarchy.nodes)}
    listed = [fixed] if isinstance(fixed, str | int) else list(fixed)
    if any(isinstance(name, bool | np.bool_) for name in listed):
        raise TypeError("fixed takes the names of nodes, not a mask")
    names = dict.fromkeys(map(as_name, listed))
    for name in names:
        if name not in position:
            raise ValueError(f"fixed lists {name!r}, which is not the name of a node, such as {hierarchy.nodes[0]!r}")
    return np.array([position[name] for name in names], np.intp)
