"""Batch reconciliation: `fit` and `reconcile`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cohercast._checks import LARGEST_VALUE, Floats, as_floats
from cohercast.hierarchy.core import Hierarchy, by_label
from cohercast.hierarchy.structure import Name
from cohercast.reconciliation.absent import Flags, patterns
from cohercast.reconciliation.batch.forecast import BatchForecast, MissingPattern
from cohercast.reconciliation.batch.methods import choose
from cohercast.reconciliation.batch.rules import Method, Rule, blocks
from cohercast.reconciliation.residuals import Residuals, checked_residuals, place, refuse_values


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

    def __init__(self, method: Method, residuals: ArrayLike | Residuals | None, history: Any) -> None:
        self.hierarchy, self.method, self.nonnegative = method.hierarchy, method.name, method.options.nonnegative
        self._method, self.bounds = method, method.options.bounds
        self.horizons: tuple[int, ...] = ()  # the axis that residuals and base forecasts have before the nodes
        if residuals is None or isinstance(residuals, Residuals):
            self.rules = [method.fit(residuals, history)]
        elif (values := by_label("residuals", residuals, self.hierarchy.nodes)).ndim == 3 and values.shape[1]:
            self.horizons = values.shape[1:2]
            self.rules = [self._at_horizon(values, j, history) for j in range(values.shape[1])]
        else:
            self.rules = [self._fitted(values, history)]
        needed = history is not None and (self.rules[0].has_errors or "history" not in method.inputs)
        self.never_negative = _never_negative(history, self.hierarchy) if needed else False

    @property
    def intensity(self) -> float | Floats | None:
        first = self.rules[0].intensity
        return np.array([rule.intensity for rule in self.rules]) if self.horizons and first is not None else first

    def apply(self, base: ArrayLike) -> BatchForecast:
        """Reconcile base forecasts of shape (..., nodes): horizons, sample paths, or both. NaN is no forecast."""
        values, nodes = by_label("base", base, self.hierarchy.nodes), len(self.hierarchy.nodes)
        if values.shape[-1 - len(self.horizons) :] != (*self.horizons, nodes):
            before = "".join(f", and the one before it the residuals' {count} horizons" for count in self.horizons)
            raise ValueError(f"base has shape {values.shape}, but its last axis must hold the {nodes} nodes{before}")
        rows = values.reshape(-1, len(self.rules), nodes)
        parts = [MissingPattern(slice(None), j, None) for j in range(len(self.rules))]
        if not np.vdot(values, values) <= LARGEST_VALUE**2:
            parts = self._by_gaps(values) or parts
            rows = np.where(np.isnan(rows), 0, rows)
        if len(parts) == 1 and len(blocks(len(rows), nodes)) == 1:  # spares a copy
            mean = self.rules[0].without(parts[0].absent).reconcile(rows[:, 0])
        else:
            mean = np.empty(rows.shape)
            for own, j, absent in parts:
                rule, index = self.rules[j].without(absent), np.arange(len(rows))[own]
                for block in blocks(len(index), nodes):
                    mean[index[block], j] = rule.reconcile(rows[index[block], j])
        return BatchForecast(self, mean.reshape(values.shape), rows, parts)

    def __repr__(self) -> str:
        shrinkage = f", intensity={self.intensity:.4g}" if isinstance(self.intensity, float) else ""
        horizons = "".join(f", {count} horizons" for count in self.horizons)
        return f"BatchReconciler({self.hierarchy}, {self.method!r}{shrinkage}{horizons})"

    def _by_gaps(self, values: Floats) -> list[MissingPattern]:
        """The rows of each horizon that lack the same forecasts; none if gaps do not change the method's rule."""
        refuse_values("base", values, self.hierarchy, allow_gaps=True)
        absent = np.isnan(values).reshape(-1, values.shape[-1])
        if (lacking := self._method.first_lacking(absent)) is not None:
            row, node, why = lacking
            where = place(np.unravel_index(row, values.shape[:-1]))
            raise ValueError(f"base holds nan at {where}node {self.hierarchy.nodes[node]!r}, {why}")
        if not self._method.projects:
            return []
        parts = []
        for j in range(len(self.rules)):
            own = absent[j :: len(self.rules)]
            groups = [(rows, own[rows[0]] if own[rows[0]].any() else None) for rows in patterns(own)]
            parts += [MissingPattern(rows if len(groups) > 1 else slice(None), j, gaps) for rows, gaps in groups]
        return parts

    def _fitted(self, rows: Floats, history: Any, steps: int = 1) -> Rule:
        method = self._method
        optional = method.projects or method.unread
        residuals = checked_residuals(rows, self.hierarchy, method.options.center, optional)
        return method.fit(residuals if steps == 1 else residuals._replace(steps=steps), history)

    def _at_horizon(self, residuals: Floats, index: int, history: Any) -> Rule:
        try:
            return self._fitted(residuals[:, index], history, index + 1)
        except ValueError as error:
            raise ValueError(f"with residuals[:, {index}], {error}") from None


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
    bounds: Any = None,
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
    bounds : (lower, upper), or mapping of node names to such pairs, optional
        For the least-squares methods: the optimum within them. Each side is None, one number for all nodes,
        an array of shape (nodes,), or a mapping of some nodes' names to numbers.

    Examples
    --------
    >>> h = Hierarchy.from_edges({"total": ["north", "south"]})
    >>> fit(h, "ols").apply([12, 4, 5]).mean
    array([11.,  5.,  6.])
    >>> fit(h, "ols", bounds={"total": (None, 10)}).apply([12, 4, 5]).mean
    array([10. ,  4.5,  5.5])
    """
    return BatchReconciler(
        choose(hierarchy, method, center, nonnegative, fixed, proportions, level, bounds), residuals, history
    )


def reconcile(
    base: ArrayLike,
    hierarchy: Hierarchy,
    method: str | ArrayLike = "mint_shrink",
    residuals: ArrayLike | None = None,
    center: bool = False,
    nonnegative: bool = False,
    fixed: Iterable[Name] | None = None,
    **options: Any,
) -> BatchForecast:
    """Reconcile base forecasts of shape (..., nodes) in one go: ``fit(...).apply(base)``.

    Examples
    --------
    >>> h = Hierarchy.from_edges({"total": ["north", "south"]})
    >>> reconcile([12, 4, 5], h, "ols", fixed=["total"]).mean
    array([12. ,  5.5,  6.5])
    """
    return fit(hierarchy, method, residuals, center, nonnegative, fixed, **options).apply(base)
