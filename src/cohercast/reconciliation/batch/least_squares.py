"""The methods that project onto coherence. They differ in their covariance W of the base forecasts' errors."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from cohercast._checks import Floats, first_index, refuse_dense
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.absent import Flags, patterns, rebased, undetermined
from cohercast.reconciliation.batch.bounds import Bounds, binding
from cohercast.reconciliation.batch.pivoting import Pivoting
from cohercast.reconciliation.batch.rules import Method, MethodOptions, Rule, blocks
from cohercast.reconciliation.covariance import Covariance, sample_covariance, shrinkage_intensity, shrunk, unshrunk
from cohercast.reconciliation.projection import Projection, independent
from cohercast.reconciliation.residuals import Residuals

_MISSED = 1e-8  # of the largest value: by more than this, a fixed or bounded node has not been held


class LeastSquares(Method):
    projects = True

    def __init__(self, name: str, hierarchy: Hierarchy, options: MethodOptions) -> None:
        super().__init__(name, hierarchy, options)
        self.pinned = independent(hierarchy, options.fixed)
        is_bounded = options.nonnegative or options.bounds is not None
        self.limits = binding(options.bounds, options.nonnegative, hierarchy) if is_bounded else None

    def first_lacking(self, absent: Flags) -> tuple[int, int, str] | None:
        if (lacking := absent[:, self.options.fixed]).any():
            row, which = first_index(lacking)
            return row, int(self.options.fixed[which]), "which is to be held fixed"
        for rows in patterns(absent):
            if (node := undetermined(self.hierarchy, absent[rows[0]])) is not None:
                return int(rows[0]), node, "which the other nodes' forecasts do not determine"
        return None

    def fit(self, residuals: Residuals | None, history: Any) -> Rule:
        if residuals is None and self.inputs:
            raise ValueError(
                f"{self.name} needs residuals, (rows, nodes); without them use ols, wls_struct or bottom_up"
            )
        if residuals is None or residuals.counts is None or residuals.counts.all():
            return self.rule(residuals, None)
        if (node := undetermined(self.hierarchy, residuals.counts == 0)) is not None:
            raise self.too_few_residuals(node)
        return self.rule(residuals, residuals.counts == 0)

    @abstractmethod
    def rule(self, residuals: Any, absent: Flags | None) -> Projected: ...

    def too_few_residuals(self, node: int) -> ValueError:
        count = "0 or 1 residuals, but needs at least 2" if self.options.center else "0 residuals, but needs at least 1"
        return ValueError(f"node {self.hierarchy.nodes[node]!r} has {count}")


class Structural(LeastSquares):
    """W needs no data."""

    def __init__(
        self, covariance: Callable[[Hierarchy], Covariance], name: str, hierarchy: Hierarchy, options: MethodOptions
    ) -> None:
        super().__init__(name, hierarchy, options)
        self.covariance = covariance(hierarchy)

    def rule(self, residuals: Residuals | None, absent: Flags | None) -> Projected:
        return Projected(self, residuals, self.covariance, absent)


class GivenCovariance(Structural):
    """W is the user's. Without residuals, it is taken for the errors' covariance."""

    def rule(self, residuals: Residuals | None, absent: Flags | None) -> Projected:
        return (ProjectedGaussian if residuals is None else Projected)(self, residuals, self.covariance, absent)


class Estimated(LeastSquares):
    inputs = ("residuals",)

    def __init__(
        self,
        estimate: Callable[[Hierarchy, Residuals], Covariance],
        name: str,
        hierarchy: Hierarchy,
        options: MethodOptions,
    ) -> None:
        super().__init__(name, hierarchy, options)
        self._estimate = estimate

    def rule(self, residuals: Residuals, absent: Flags | None) -> Projected:
        return Projected(self, residuals, self._estimate(self.hierarchy, residuals), absent)


class Unshrunk(LeastSquares):
    inputs = ("residuals",)
    uses_correlations = True

    def rule(self, residuals: Residuals, absent: Flags | None) -> Projected:
        return Projected(self, residuals, unshrunk(self.hierarchy, residuals), absent)


class Shrunk(Unshrunk):
    def rule(self, residuals: Residuals, absent: Flags | None) -> Projected:
        intensity = shrinkage_intensity(residuals)
        rule = Projected(self, residuals, shrunk(residuals, intensity), absent)
        rule.intensity = intensity
        return rule


class Projected(Rule):
    method: LeastSquares

    def __init__(
        self, method: LeastSquares, residuals: Residuals | None, covariance: Covariance, absent: Flags | None
    ) -> None:
        super().__init__(method, residuals)
        basis = self.hierarchy if absent is None else rebased(self.hierarchy, absent)
        self._covariance, self._projection = covariance, Projection(basis, covariance, method.pinned, absent)
        self._latest: tuple[bytes, Rule] | None = None

    def without(self, absent: Flags | None) -> Rule:
        """A fit that never saw these nodes. Only the latest is kept, since each is as large as this one."""
        own = self._projection.absent
        if own is not None and (forecast := own if absent is None else own & ~absent).any():
            raise self.method.too_few_residuals(int(forecast.argmax()))
        if absent is None or (own is not None and (own == absent).all()):
            return self
        if (latest := self._latest) is None or latest[0] != absent.tobytes():
            residuals = None if self.residuals is None else self.residuals.without(absent)
            self._latest = latest = absent.tobytes(), self.method.rule(residuals, absent)
        return latest[1]

    def reconcile(self, base: Floats) -> Floats:
        hierarchy, fixed, limits = self.hierarchy, self.method.options.fixed, self.method.limits
        values = self._projection.apply(base)[0]
        if limits is None and not len(fixed):
            return hierarchy._from_leaves_of(values)
        if limits is not None and len(rows := np.flatnonzero(_beyond(values, limits, 0).any(axis=1))):
            values[rows] = self._pivoting.solve(base[rows], values[rows])
        values[:, fixed] = held = base[:, fixed]
        values = hierarchy._from_leaves_of(values if limits is None else limits.clip(values))
        if (bounds := self.method.options.bounds) is None and not len(fixed):
            return values
        tolerance = _MISSED * np.maximum(abs(base), abs(values)).max(axis=1, keepdims=True)
        if (moved := np.abs(values[:, fixed] - held) > tolerance).any():
            row, which = first_index(moved)
            cause = (
                ", or break the bounds" if bounds is not None else ", or need a negative leaf" * (limits is not None)
            )
            raise ValueError(
                f"{hierarchy.nodes[fixed[which]]!r} cannot stay at {held[row, which]:g}: the fixed nodes "
                f"do not add up{cause}; fix fewer"
            )
        if bounds is None:
            return values
        if (missed := _beyond(values, bounds, tolerance)).any():
            node = first_index(missed)[1]
            raise ValueError(
                f"{hierarchy.nodes[node]!r} cannot be kept from {bounds.lower[node]:g} to {bounds.upper[node]:g}: "
                "no coherent forecast meets all the bounds" + " and fixed nodes" * bool(len(fixed))
            )
        return bounds.clip(values)  # sums round

    @cached_property
    def _pivoting(self) -> Pivoting:
        assert self.method.limits is not None
        return Pivoting(self._projection, self.method.limits)

    def past_errors(self, residuals: Residuals) -> Floats:
        # Correlations that were learned from these very rows would explain part of each away.
        if self.method.uses_correlations and len(self._covariance.factor):
            errors, basis = self._projection.held_out(self.method.options.center), self._projection.hierarchy
            return errors if basis is self.hierarchy else basis.aggregate(errors)[:, self.hierarchy.leaf_positions]
        return self._projected_leaves(residuals.rows)

    def _projected_leaves(self, rows: Floats) -> Floats:
        leaves = np.empty((len(rows), len(self.hierarchy.leaf_positions)))
        for block in blocks(*rows.shape):
            leaves[block] = self._projection.apply(rows[block])[0].take(self.hierarchy.leaf_positions, axis=1)
        return leaves


class ProjectedGaussian(Projected):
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
        diagonal, factor, _ = self._covariance
        if len(factor):
            return super().shared_variances
        if self._projection.absent is None:
            return self._projection.variances()[None]
        refuse_dense(f"the variances of {len(diagonal):,} nodes with gaps", len(diagonal) ** 2, "pass residuals=")
        return self.mean_squares(sample_covariance(np.diag(np.sqrt(diagonal)), 1), np.zeros((1, len(diagonal))))


def _beyond(values: Floats, bounds: Bounds, tolerance: Floats | float) -> Flags:
    return (values < bounds.lower - tolerance) | (values > bounds.upper + tolerance)
