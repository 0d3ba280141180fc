"""The methods that project onto coherence. They differ in their covariance W of the base forecasts' errors."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from cohercast._checks import Floats, first_index
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.batch.rules import Method, Options, Rule, blocks
from cohercast.reconciliation.covariance import Covariance, shrinkage_intensity, shrunk
from cohercast.reconciliation.projection import Projection, independent
from cohercast.reconciliation.residuals import Residuals


class LeastSquares(Method):
    holds_nodes_fixed = True

    def __init__(self, name: str, hierarchy: Hierarchy, options: Options) -> None:
        super().__init__(name, hierarchy, options)
        self.pinned = independent(hierarchy, options.fixed)

    def required(self, residuals: Residuals | None) -> Residuals:
        if residuals is None:
            raise ValueError(
                f"{self.name} needs residuals, (rows, nodes); without them use ols, wls_struct or bottom_up"
            )
        return residuals


class Structural(LeastSquares):
    """W needs no data."""

    def __init__(
        self, covariance: Callable[[Hierarchy], Covariance], name: str, hierarchy: Hierarchy, options: Options
    ) -> None:
        super().__init__(name, hierarchy, options)
        self.covariance = covariance(hierarchy)

    def fit(self, residuals: Residuals | None, history: ArrayLike | None) -> Rule:
        return Projected(self, residuals, self.covariance)


class Given(Structural):
    """W is the user's. Without residuals, it is taken for the errors' covariance."""

    def fit(self, residuals: Residuals | None, history: ArrayLike | None) -> Rule:
        return (Trusted if residuals is None else Projected)(self, residuals, self.covariance)


class Estimated(LeastSquares):
    inputs = ("residuals",)

    def __init__(
        self, estimate: Callable[[Hierarchy, Residuals], Covariance], name: str, hierarchy: Hierarchy, options: Options
    ) -> None:
        super().__init__(name, hierarchy, options)
        self._estimate = estimate

    def fit(self, residuals: Residuals | None, history: ArrayLike | None) -> Rule:
        return Projected(self, residuals, self._estimate(self.hierarchy, self.required(residuals)))


class Shrunk(LeastSquares):
    inputs = ("residuals",)

    def fit(self, residuals: Residuals | None, history: ArrayLike | None) -> Rule:
        residuals = self.required(residuals)
        intensity = shrinkage_intensity(residuals)
        rule = Projected(self, residuals, shrunk(residuals, intensity))
        rule.intensity = intensity
        return rule


class Projected(Rule):
    def __init__(self, method: LeastSquares, residuals: Residuals | None, covariance: Covariance) -> None:
        super().__init__(method, residuals)
        self._covariance, self._projection = covariance, Projection(self.hierarchy, covariance, method.pinned)

    def reconcile(self, base: Floats) -> Floats:
        hierarchy, fixed, nonnegative = self.hierarchy, self.method.options.fixed, self.method.options.nonnegative
        values = self._projection.apply(base)[0]
        if nonnegative:
            for row in np.flatnonzero((values[:, hierarchy.leaf_positions] < 0).any(axis=1)).tolist():
                values[row] = self._projection.nonnegative(base[row], values[row])
        if not len(fixed):
            return hierarchy.aggregate(values.take(hierarchy.leaf_positions, axis=1))
        values[:, fixed] = held = base[:, fixed]
        leaves = values[:, hierarchy.leaf_positions]
        values = hierarchy.aggregate(np.maximum(leaves, 0) if nonnegative else leaves)
        moved = np.abs(values[:, fixed] - held) > 1e-8 * np.abs(base).max(axis=1, keepdims=True)
        if moved.any():
            row, which = first_index(moved)
            raise ValueError(
                f"{hierarchy.nodes[fixed[which]]!r} cannot stay at {held[row, which]:g}: the fixed nodes "
                f"do not add up{', or need a negative leaf' if nonnegative else ''}; fix fewer"
            )
        return values

    def past_errors(self, residuals: Residuals) -> Floats:
        # Correlations that were learned from these very rows would explain part of each away.
        if "residuals" in self.method.inputs and len(self._covariance.factor):
            return self._projection.held_out(self.method.options.center).take(self.hierarchy.leaf_positions, axis=1)
        return self._projected_leaves(residuals.rows)

    def _projected_leaves(self, rows: Floats) -> Floats:
        leaves = np.empty((len(rows), len(self.hierarchy.leaf_positions)))
        for block in blocks(*rows.shape):
            leaves[block] = self._projection.apply(rows[block])[0].take(self.hierarchy.leaf_positions, axis=1)
        return leaves


class Trusted(Projected):
    """The base forecasts' errors are Gaussian with covariance W."""

    has_errors = True

    @cached_property
    def errors(self) -> Covariance:
        return self._covariance

    def leaf_errors(self, errors: Floats, base: Floats) -> Floats:
        leaves = self._projected_leaves(errors.reshape(-1, errors.shape[-1]))
        return leaves.reshape(*errors.shape[:-1], leaves.shape[1])

    @cached_property
    def shared_variances(self) -> Floats:
        return super().shared_variances if len(self._covariance.factor) else self._projection.variances()[None]
