"""Batch reconciliation: `fit` and `reconcile`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cohercast._checks import Floats, as_floats
from cohercast.hierarchy.core import Hierarchy, by_label
from cohercast.hierarchy.structure import Name
from cohercast.reconciliation.batch.forecast import BatchForecast
from cohercast.reconciliation.batch.methods import choose
from cohercast.reconciliation.batch.rules import Flags, Method, blocks
from cohercast.reconciliation.residuals import Residuals, checked_residuals, refuse_values


class BatchReconciler:
    """Weights fitted once, to `apply` many times. `fit` makes one.

    Attributes
    ----------
    intensity : float, array of shape (horizons,), or None
        The shrinkage that ``mint_shrink`` estimated.
    rules : list
        The fitted method for each horizon of the residuals, or one for all.
    never_negative : array of bool, or False
        The nodes whose history has stayed at or above 0.
    """

    def __init__(self, method: Method, residuals: ArrayLike | None, history: ArrayLike | None) -> None:
        self.hierarchy, self.method, self.nonnegative = method.hierarchy, method.name, method.options.nonnegative
        self._method = method
        self.horizons: tuple[int, ...] = ()  # the axis that residuals and base forecasts have before the nodes
        values = None if residuals is None else by_label("residuals", residuals, self.hierarchy.nodes)
        if values is not None and values.ndim == 3 and values.shape[1]:
            self.horizons = values.shape[1:2]
            self.rules = [method.fit(self._at_horizon(values, j), history) for j in range(values.shape[1])]
        else:
            self.rules = [method.fit(None if values is None else self._checked(values), history)]
        self.never_negative = False if history is None else _never_negative(history, self.hierarchy)

    @property
    def intensity(self) -> float | Floats | None:
        first = self.rules[0].intensity
        return np.array([rule.intensity for rule in self.rules]) if self.horizons and first is not None else first

    def apply(self, base: ArrayLike) -> BatchForecast:
        """Reconcile base forecasts of shape (..., nodes): horizons, sample paths, or both."""
        values, nodes = by_label("base", base, self.hierarchy.nodes), len(self.hierarchy.nodes)
        if values.shape[-1 - len(self.horizons) :] != (*self.horizons, nodes):
            before = "".join(f", and the one before it the residuals' {count} horizons" for count in self.horizons)
            raise ValueError(f"base has shape {values.shape}, but its last axis must hold the {nodes} nodes{before}")
        if self._method.reads is not None:
            values = np.where(np.isnan(values) & self._method.unread, 0, values)
        refuse_values("base", values, self.hierarchy, allow_gaps=False)
        rows = values.reshape(-1, len(self.rules), nodes)
        mean = np.empty(rows.shape)
        for j, rule in enumerate(self.rules):
            for block in blocks(len(rows), nodes):
                mean[block, j] = rule.reconcile(rows[block, j])
        return BatchForecast(self, mean.reshape(values.shape), values)

    def __repr__(self) -> str:
        shrinkage = f", intensity={self.intensity:.4g}" if isinstance(self.intensity, float) else ""
        horizons = "".join(f", {count} horizons" for count in self.horizons)
        return f"BatchReconciler({self.hierarchy}, {self.method!r}{shrinkage}{horizons})"

    def _checked(self, rows: Floats) -> Residuals:
        if self._method.reads is not None and rows.shape[1:] == self._method.unread.shape:
            known = ~np.isnan(rows)
            absent = self._method.unread & (known.sum(axis=0) < 2)
            rows = np.where(absent & known.any(axis=1, keepdims=True), 0, rows)
        return checked_residuals(rows, self.hierarchy, self._method.options.center)

    def _at_horizon(self, residuals: Floats, index: int) -> Residuals:
        try:
            return self._checked(residuals[:, index])
        except ValueError as error:
            raise ValueError(f"in residuals[:, {index}], {error}") from None


def _never_negative(history: ArrayLike, hierarchy: Hierarchy) -> Flags:
    """Which nodes have a history, and none of it below 0."""
    shape, nodes, leaves = as_floats("history", history).shape, len(hierarchy.nodes), len(hierarchy.leaves)
    if shape[1:] not in ((nodes,), (leaves,)):
        raise ValueError(f"history has shape {shape}, but must be (rows, {leaves}) of the leaves or (rows, {nodes})")
    values = by_label("history", history, hierarchy.nodes) if shape[1] == nodes else hierarchy.aggregate(history)
    return np.asarray(np.fmin.reduce(values, initial=np.nan) >= 0)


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
    residuals : array of shape (rows, nodes) or (rows, horizons, nodes), optional
        Actual less base forecast, oldest first, with NaN for gaps. The last four methods need them,
        and so do all intervals. With horizons, each gets its own weights and widths.
    center : bool, default False
        Subtract the residuals' means, as hierarchicalforecast does.
    nonnegative : bool, default False
        The least-squares optimum among non-negative leaves; the first three methods raise negative leaves to 0.
    fixed : list of node names, optional
        Nodes that keep their base forecasts.
    proportions : "forecast_proportions", "average_proportions" or "proportions_of_averages"
        How top_down and middle_out split a forecast. The last two need `history`.
    history : array of shape (rows, leaves) or (rows, nodes), optional
        Past values, oldest first. A node that has stayed at or above 0 gets no quantile below 0.
    level : str, optional
        The level that middle_out keeps.

    Examples
    --------
    >>> h = Hierarchy.from_edges({"total": ["north", "south"]})
    >>> fit(h, "ols").apply([12, 4, 5]).mean
    array([11.,  5.,  6.])
    """
    return BatchReconciler(
        choose(hierarchy, method, center, nonnegative, fixed, proportions, level), residuals, history
    )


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
