"""Projections of many rows, each with some nodes pinned to values of its own."""

from typing import Any

import numpy as np
import scipy.sparse

from cohercast import _kernels
from cohercast._checks import Floats, Integers
from cohercast.reconciliation.absent import Flags
from cohercast.reconciliation.covariance import positive
from cohercast.reconciliation.projection import Projection
from cohercast.reconciliation.systems import ordered_cholesky, pivoted_cholesky, weighted_gram

_GIVE = 1e-10  # of its variance: pinned aggregates may contradict each other, so they give a little
_PRECISE, _EPSILON = 1e-11, 1e-15  # the error that conjugate gradients leave: of t, or else of that at their start
_MOST_STEPS = 300
_STALE = 4  # the change in the number of pins at which the preconditioner is made again


def select(flags: Flags, yes: Floats, no: Floats) -> Floats:
    """`np.where` for (rows, nodes), without its mispredicted branches. `yes` and `no` may be one row for all."""
    chosen: Floats = _kernels.variant("linear").select(flags, yes, no)
    return chosen


class Pinning:
    """What all rows share, for W = D + w F'F."""

    def __init__(self, projection: Projection) -> None:
        self.projection = projection
        hierarchy, (diagonal, factor, weight) = projection.hierarchy, projection.covariance
        aggregates = hierarchy.positions[: hierarchy.aggregation_matrix.shape[0]]
        self.absent = np.zeros(0, np.intp) if projection.absent is None else np.flatnonzero(projection.absent)
        self.variances = positive(diagonal + weight * np.einsum("tj,tj->j", factor, factor))
        self.variances[self.absent] = 0
        # For an aggregate, the variance of its incoherence, which gives it a scale even without a forecast.
        self.variances[aggregates] = hierarchy._constraints**2 @ self.variances
        self.give, self.diagonal = np.zeros(len(diagonal)), positive(diagonal).copy()
        self.give[aggregates], self.diagonal[self.absent] = _GIVE * self.variances[aggregates], np.inf
        self.precisions = 1 / self.diagonal
        self.pattern: tuple[Any, ...] = ()  # the sparse factor's, and C and C' in its order
        if diagonal.all():
            constraints = hierarchy._constraints
            gram = scipy.sparse.csr_array(weighted_gram(abs(constraints), np.ones(len(diagonal))))
            (pattern, order), sparse_rows = ordered_cholesky(gram), _kernels.variant("linear").SparseRows
            ordered = scipy.sparse.csr_array(constraints[order])
            self.pattern = pattern, sparse_rows(ordered), sparse_rows(ordered.T.tocsr())


class PinnedRows:
    """Solves the same rows again and again. Only sparse factors are made anew, one in each vector lane.

    For W = D, a pin is a forecast at its target with no variance. Otherwise the forecasts are first moved by F't,
    where conjugate gradients find the t that minimises |t|^2 / w plus the distance that remains, measured by D.
    Without a D, or if those do not converge, each row has a projection of its own, with its pins as constraints.
    """

    def __init__(self, shared: Pinning, rows: int) -> None:
        self._shared, in_lanes = shared, bool(shared.pattern)
        self._factors: Any = _kernels.variant("linear").LaneFactors(*shared.pattern, rows) if in_lanes else None
        _, self._factor, self._weight = shared.projection.covariance
        self.iterates = in_lanes and len(self._factor) > 0
        self._moves = np.zeros((rows, len(self._factor)))
        self._moved = np.zeros((0, 0))  # the forecasts plus F't, from the first solve on
        self._pin_share = np.nan

    def solve(
        self,
        rows: Integers,
        base: Floats,
        pins: Flags,
        targets: Floats,
        give: Floats | None = None,
        roughness: float = 0.0,
    ) -> tuple[Floats, Floats]:
        """The solutions and the pins' multipliers. With `give`, pins are observations with those variances."""
        if self._factors is None:
            return self._one_by_one(base, pins, targets, give)
        shared, self._pins = self._shared, pins
        pinned = shared.give if give is None else np.maximum(give / (1 + give * shared.precisions), shared.give)
        self._variances = select(pins, pinned, shared.diagonal)
        self._factors.factorise(self._variances)
        self._variances[:, shared.absent] = 0  # their values follow from the leaves'
        self._kept = None if give is None else pinned * shared.precisions  # of a pinned node's own forecast
        self._refines = give is None and bool(pins[:, shared.give > 0].any())
        if self.iterates and not len(self._moved):
            self._moved = base.copy()
        moved = self._moved[rows] if self.iterates else base
        values, pull = self._project(moved, targets)
        if self.iterates and not self._descend(rows, moved, values, pull, roughness):
            self._factors = None
            return self._one_by_one(base, pins, targets, give)
        forces = values - moved
        forces *= shared.precisions
        forces += pull
        return shared.projection.completed(values), forces

    def _project(self, moved: Floats, targets: Floats) -> tuple[Floats, Floats]:
        """The projection by D alone, and C'z."""
        pinned = targets if self._kept is None else targets + self._kept * (moved - targets)
        values = select(self._pins, pinned, moved)
        pull = self._factors.pull(values)
        values -= self._variances * pull
        if self._refines:  # takes back what the aggregates gave
            np.copyto(values, targets, where=self._pins)
            more = self._factors.pull(values)
            values = select(self._pins, targets, values - self._variances * more)
            pull += more
        return values, pull

    def _descend(self, rows: Integers, moved: Floats, values: Floats, pull: Floats, roughness: float) -> bool:
        """Updates t and the three arrays that are linear in it, and says whether it converged."""
        factor, precisions = self._factor, self._shared.precisions
        if not self._pin_share / _STALE <= self._pins.mean() <= self._pin_share * _STALE:
            # The preconditioner is the Hessian without pins, plus what the average row's add to it.
            self._pin_share, share = self._pins.mean(), np.sqrt(self._pins.mean(axis=0) * precisions)
            scaled = factor.compress(share > 0, axis=1)
            scaled *= share[share > 0]
            hessian = self._shared.projection.capacitance() / self._weight + scaled @ scaled.T
            self._inverse = pivoted_cholesky(hessian).solve(np.eye(len(factor)))
        moves = self._moves[rows]
        residual = ((values - moved) * precisions) @ factor.T - moves / self._weight
        direction = residual @ self._inverse
        size = np.einsum("rt,rt->r", residual, direction)
        enough = max(roughness, _EPSILON) ** 2 * size
        for _ in range(_MOST_STEPS):
            if not (going := size > np.maximum(enough, _PRECISE**2 * (moves**2).sum(axis=1) / self._weight)).any():
                self._moves[rows], self._moved[rows] = moves, moved
                return True
            shift = direction @ factor
            change, more = self._project(shift, np.zeros(shift.shape[1]))
            curvature = direction / self._weight + ((shift - change) * precisions) @ factor.T
            step = np.divide(size, np.einsum("rt,rt->r", direction, curvature), out=0 * size, where=going)[:, None]
            for total, part in ((moved, shift), (values, change), (pull, more)):
                total += np.multiply(part, step, out=part)
            moves += step * direction
            residual -= step * curvature
            conditioned, before = residual @ self._inverse, size
            size = np.einsum("rt,rt->r", residual, conditioned)
            direction = conditioned + np.divide(size, before, out=0 * size, where=going)[:, None] * direction
        return False

    def _one_by_one(self, base: Floats, pins: Flags, targets: Floats, give: Floats | None) -> tuple[Floats, Floats]:
        shared, values, multipliers = self._shared, np.empty(base.shape), np.zeros(base.shape)
        for row, nodes in enumerate(map(np.flatnonzero, pins)):
            least = _GIVE * shared.variances[nodes] * shared.give[nodes].any()
            projection = shared.projection.pinning(
                nodes, least if give is None else np.maximum(give[row, nodes], least)
            )
            solved, forces = projection.apply(base[row, None], targets[row, nodes][None], refine=give is None)
            values[row], multipliers[row, nodes] = solved[0], forces[0]
        return values, multipliers
