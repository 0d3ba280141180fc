"""The least-squares optimum within bounds, by block principal pivoting.

Each round pins the nodes that are out of bounds, frees the pinned ones that pull inward, and solves again. That takes
a few rounds, but may cycle, chiefly where aggregates have bounds. An interior-point method then finds the pins.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Floats
from cohercast.reconciliation.absent import Flags
from cohercast.reconciliation.batch.bounds import Bounds
from cohercast.reconciliation.batch.pins import PinnedRows, Pinning, select
from cohercast.reconciliation.projection import Projection

type Sides = NDArray[np.int8]  # -1 at the lower bound, 1 at the upper, and 0 if free

_ROUNDING = 1e-10
_PATIENCE = 3  # rounds without fewer violations
_ROUGH_ROUNDS, _ROUGH = 10, 0.1  # the first rounds may leave this share of their error
_INTERIOR_STEPS, _INTERIOR_GAP = 100, 1e-15
_LEAST_GIVE = 1e-9  # of a node's variance; stiffer bounds would only amplify rounding
_BLOCK_VALUES = 2**24
_LANES = 8


class Pivoting:
    def __init__(self, projection: Projection, bounds: Bounds) -> None:
        self._pinning, self._fixed = Pinning(projection), projection.pinned
        self._bounds = Bounds(bounds.lower.copy(), bounds.upper.copy())
        self._bounds.lower[self._fixed], self._bounds.upper[self._fixed] = -np.inf, np.inf
        matrix, self._sizes = projection.hierarchy._fastest_matrix, np.ones(len(bounds.lower))
        self._sizes[projection.hierarchy.positions[: matrix.shape[0]]] = abs(matrix).sum(axis=1)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pivoting, (self._pinning.projection, self._bounds)

    def solve(self, base: Floats, start: Floats) -> Floats:
        """The optimum for each row of base, from the one without bounds. Both are (rows, nodes).

        Where the bounds allow no coherent forecast, the result breaks some.
        """
        width = base.shape[1] + (self._pinning.pattern[0].entries if self._pinning.pattern else 0)
        result, step = np.empty(base.shape), max(1, _BLOCK_VALUES // width // _LANES) * _LANES
        for first in range(0, len(base), step):
            rows = slice(first, first + step)
            result[rows] = self._solve(base[rows], start[rows])
        return result

    def _solve(self, base: Floats, start: Floats) -> Floats:
        inside = self._bounds.clip(start.copy())
        typical = (abs(start).sum(axis=1) + abs(inside).sum(axis=1))[:, None] / self._sizes.sum()
        tolerance, result = _ROUNDING * typical * self._sizes, np.empty(base.shape)
        if (stuck := self._pivot(base, self._outside(start, tolerance), tolerance, result, _ROUGH_ROUNDS)).any():
            values, sides = self._interior(base[stuck], start[stuck])
            self._pivot(base[stuck], sides, tolerance[stuck], values, 0)  # makes it exact
            result[stuck] = values
        return result

    def _outside(self, values: Floats, tolerance: Floats) -> Sides:
        lower, upper = self._bounds
        sides = -(values + tolerance < lower).view(np.int8)
        return sides + (values - tolerance > upper) if upper.min() < np.inf else sides

    def _pivot(self, base: Floats, sides: Sides, tolerance: Floats, result: Floats, rough: int) -> Flags:
        """Fills the rows of `result` that reach their optimum, and returns the others."""
        rows, stuck, batch = np.arange(len(base)), np.ones(len(base), bool), PinnedRows(self._pinning, len(base))
        fewest, patience = np.full(len(base), base.shape[1] + 1), np.full(len(base), _PATIENCE)
        rough *= batch.iterates
        while len(rows):
            pins, targets = sides != 0, select(sides < 0, *self._bounds)
            pins[:, self._fixed], targets[:, self._fixed] = True, base[:, self._fixed]
            values, multipliers = batch.solve(rows, base, pins, targets, roughness=_ROUGH * (rough > 0))
            multipliers *= self._pinning.variances  # in the data's units
            multipliers *= sides
            wanted = sides * (multipliers <= tolerance) + self._outside(values, tolerance) * ~pins
            count, sides = np.count_nonzero(wanted != sides, axis=1), wanted
            if rough:
                rough = (rough - 1) * bool(np.median(count))  # once most rows have settled, the rest go on alone
                continue
            patience, fewest = np.where(count < fewest, _PATIENCE, patience - 1), np.minimum(fewest, count)
            if not (going := (count > 0) & (patience > 0)).all():
                result[rows[count == 0]], stuck[rows[count == 0]] = values[count == 0], False
                rows, base, sides, tolerance, fewest, patience = (
                    each[going] for each in (rows, base, sides, tolerance, fewest, patience)
                )
        return stuck

    def _interior(self, base: Floats, start: Floats) -> tuple[Floats, Sides]:
        """A primal-dual path: each bound has a slack and a force, whose products shrink to 0 together.

        To first order a bound then acts as an observation with variance slack / force, so each step is one solve.
        """
        limits, sign = np.array(self._bounds)[:, None], np.array([1.0, -1.0])[:, None, None]
        exists = np.isfinite(limits)
        limits, scale = np.where(exists, limits, 0), np.sqrt(self._pinning.variances)
        least = _LEAST_GIVE * self._pinning.variances
        room = sign * (start - limits) * exists
        size = np.max(-room / scale, axis=(0, 2), keepdims=True)
        slack = np.maximum(room, 0) + size * scale
        force, rows, batch = size**2 / slack, np.arange(len(base)), PinnedRows(self._pinning, len(base))
        pins, step = np.tile(exists.any(axis=0), (len(base), 1)), np.zeros(size.shape)
        pins[:, self._fixed] = True
        for _ in range(_INTERIOR_STEPS):
            gap = np.mean(slack * force, axis=(0, 2), where=exists, keepdims=True)
            going = (gap > _INTERIOR_GAP * size**2) & (gap < size**2 / _INTERIOR_GAP)  # it grows if nothing is feasible
            if not going.any():
                break
            aim, stiffness = gap * np.clip(1 - step, 0.02, 0.5), exists / (slack / force + least)
            give = np.divide(1, stiffness.sum(axis=0), out=np.zeros(base.shape), where=exists.any(axis=0))
            targets = (stiffness * (limits + sign * aim / force) + sign * force * exists).sum(axis=0) * give
            targets[:, self._fixed] = base[:, self._fixed]
            values = batch.solve(rows, base, pins, targets, give)[0]
            room = sign * (values - limits)
            more_force = stiffness * (aim / force - room)
            more_slack = (room - slack + least * more_force) * exists
            steepest = np.maximum(-more_slack / slack, -more_force / force).max(axis=(0, 2), keepdims=True)
            step = going / np.maximum(steepest / 0.99, 1)
            slack, force = slack + step * more_slack, force + step * more_force
        stiffness = force / slack * exists * self._pinning.variances
        return values, (np.sign(stiffness[1] - stiffness[0]) * (stiffness.max(axis=0) > 1)).astype(np.int8)
