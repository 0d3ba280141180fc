"""Generalised least squares under linear constraints: y - W C' (C W C')^-1 C y.

Holding a node fixed, or a leaf at zero, is one more row of C, so all of them share this solver.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse

from cohercast._checks import DENSE_LIMIT, Floats, Integers, refuse_dense
from cohercast.hierarchy import Hierarchy
from cohercast.hierarchy.structure import Name, as_name
from cohercast.reconciliation.covariance import Covariance
from cohercast.reconciliation.systems import DenseSystem, factorise, pivoted_cholesky, weighted_gram

_MOST_PIVOTS = 500
_PATIENCE = 10  # rounds without fewer violations before exchanging one leaf at a time
_ROUNDING = 1e-10
_COHERENT = 1e-6  # float32 residuals round at 1e-7
_BLOCK_VALUES = 2**18
_FOLDS = 5
_LONGEST_FOLD = 128  # rows; more folds instead keep the cost linear


class Projection:
    """Projects onto coherence, with the nodes in `pinned` held at values given later."""

    def __init__(self, hierarchy: Hierarchy, covariance: Covariance, pinned: Integers, loadings: Floats | None = None):
        self._hierarchy, self._covariance, self._pinned = hierarchy, covariance, pinned
        diagonal, factor, weight = covariance
        self._coherence = hierarchy._constraints
        self._loadings = _times_rows(self._coherence, factor) * weight**0.5 if loadings is None else loadings
        if loadings is None and not np.count_nonzero(diagonal):
            # Where the residuals add up, C F' is rounding error, and its inverse would blow the result up.
            size = abs(self._coherence) @ np.linalg.norm(factor, axis=0) * weight**0.5
            self._loadings[np.linalg.norm(self._loadings, axis=1) <= _COHERENT * size] = 0
        self._constraints, self._low_rank = self._coherence, self._loadings
        if len(pinned):
            count, nodes = len(pinned), len(diagonal)
            rows = scipy.sparse.csr_array((np.ones(count), pinned, np.arange(count + 1)), shape=(count, nodes))
            if isinstance(self._coherence, np.ndarray) and count <= 256:
                self._constraints = np.vstack([self._coherence, rows.toarray()])
            else:
                self._constraints = scipy.sparse.vstack([scipy.sparse.csr_array(self._coherence), rows], format="csr")
            self._low_rank = np.vstack([self._loadings, factor[:, pinned].T * weight**0.5])
        base = weighted_gram(self._constraints, diagonal)
        self._system = (
            factorise(base, self._low_rank) if np.count_nonzero(diagonal) else DenseSystem(base, self._low_rank)
        )

    def apply(self, rows: Floats, targets: Floats | None = None) -> tuple[Floats, Floats]:
        """The projected (rows, nodes), and the pinned nodes' multipliers. By default those keep their values."""
        k = self._coherence.shape[0]
        gaps = _times_rows(self._constraints, rows)
        if not len(self._pinned):
            return rows - self._spread(self._system.solve(gaps)), gaps[k:].T
        targets = rows[:, self._pinned] if targets is None else targets
        gaps[k:] -= targets.T
        z = self._system.solve(gaps)
        result = rows - self._spread(z)
        gaps = _times_rows(self._constraints, result)  # once more: pinned nodes make the system ill-conditioned
        gaps[k:] -= targets.T
        refinement = self._system.solve(gaps)
        result -= self._spread(refinement)
        return result, -(z + refinement)[k:].T

    def nonnegative(self, base: Floats, start: Floats) -> Floats:
        """The optimum with no negative leaf, by block principal pivoting from the unconstrained one."""
        is_leaf = np.zeros(len(base), bool)
        is_leaf[self._hierarchy.leaf_positions] = True
        is_leaf[self._pinned] = False
        variances = self._covariance.diagonal + self._covariance.weight * np.einsum(
            "tj,tj->j", self._covariance.factor, self._covariance.factor
        )
        tolerance = _ROUNDING * np.abs(start[is_leaf]).mean() if is_leaf.any() else 0
        at_zero, slack, values = np.zeros(len(base), bool), start, start
        fewest, patience = len(base) + 1, _PATIENCE
        for _ in range(_MOST_PIVOTS):
            violated = np.flatnonzero(is_leaf & (slack < -tolerance))
            if not len(violated):
                return np.where(is_leaf & (at_zero | (values < 0)), 0, values)
            fewest, patience = (len(violated), _PATIENCE) if len(violated) < fewest else (fewest, patience - 1)
            at_zero[violated if patience > 0 else violated[-1:]] ^= True
            zeros = np.flatnonzero(at_zero)
            pinned = Projection(self._hierarchy, self._covariance, np.r_[self._pinned, zeros], self._loadings)
            solved, multipliers = pinned.apply(base[None], np.r_[base[self._pinned], np.zeros(len(zeros))][None])
            values, slack = solved[0], solved[0].copy()
            slack[zeros] = multipliers[0, len(self._pinned) :] * variances[zeros]  # in the data's units
        raise ValueError(
            f"no non-negative optimum was found in {_MOST_PIVOTS} rounds; the fixed nodes may allow none, "
            "or the covariance may be singular"
        )

    def held_out(self, centred: bool) -> Floats:
        """The rows of W's factor, each projected with a W that lacks the fold of consecutive rows that it is in.

        Dropping a fold's rows F takes U U' from G = C W C', with U = C F'. By the Woodbury identity their projections
        then gain A' R, where A = (I - U' G^-1 U)^-1 U' G^-1 U and R is their projection with every pinned node
        at 0. So no fold needs a fit of its own. Centred rows also lose the fold's part in the mean: I - 1 / rows.
        """
        (diagonal, factor, weight), k = self._covariance, self._coherence.shape[0]
        solved = self._system.solve(self._low_rank)
        free = self._spread(solved * -(weight**-0.5))
        free += factor
        result = self.apply(factor)[0] if len(self._pinned) else free
        spare = len(factor) - (0 if diagonal.any() else len(solved) + centred)  # the rest must still give a W
        size = min(max(spare // _FOLDS, 1), _LONGEST_FOLD)
        for first in range(0, len(factor), size):
            fold = slice(first, first + size)
            left, right = solved[:, fold].T, self._low_rank[:, fold]
            leverage = left[:, :k] @ right[:k]  # a pinned node keeps its own error, so it has no gap to close
            rest = (1 + _ROUNDING) * np.eye(len(left)) - centred / len(factor) - leverage - left[:, k:] @ right[k:]
            result[fold] += np.linalg.solve(rest, leverage).T @ free[fold]
        return result

    def variances(self) -> Floats:
        """The diagonal of P W P' for a diagonal W, without any nodes x nodes matrix."""
        diagonal = self._covariance.diagonal
        result = diagonal * (1 - diagonal * self._system.inverse_forms(self._constraints))
        if count := len(self._pinned):  # their own errors pass through, uncorrelated with the rest
            refuse_dense(f"the variances with {count:,} fixed nodes", count * len(result), "fix fewer nodes")
            result += diagonal[self._pinned] @ self.apply(np.zeros((count, len(result))), np.eye(count))[0] ** 2
        return np.maximum(result, 0)

    def _spread(self, z: Floats) -> Floats:
        """(W C' z)'"""
        diagonal, factor, weight = self._covariance
        correction: Floats = (self._constraints.T @ z).T * diagonal
        if len(factor):
            left = z.T * weight**0.5  # for many forecasts, the weights are the smaller product
            correction += left @ (self._low_rank @ factor) if len(left) > len(z) else left @ self._low_rank @ factor
        return correction


def fixed_positions(fixed: Iterable[Name] | None, hierarchy: Hierarchy) -> Integers:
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


def independent(hierarchy: Hierarchy, nodes: Integers) -> Integers:
    """Those of the nodes that the others do not determine."""
    if len(nodes) < 2 or 8 * len(nodes) ** 2 > DENSE_LIMIT:
        return nodes
    rows = hierarchy.summing_matrix[nodes]
    gram = (rows @ rows.T).toarray()
    # The solver leaves the redundant unknowns at exactly 0.
    return np.extract(pivoted_cholesky(gram).solve(np.random.default_rng(0).random((len(nodes), 1))) != 0, nodes)


def _times_rows(matrix: Any, rows: Floats) -> Floats:
    """matrix @ rows.T; a sparse product copies its operand, so that goes a few rows at a time."""
    if isinstance(matrix, np.ndarray):
        return np.asarray(matrix @ rows.T)
    result, step = np.empty((matrix.shape[0], len(rows))), max(16, _BLOCK_VALUES // (4 * rows.shape[1]))
    for first in range(0, len(rows), step):
        result[:, first : first + step] = matrix @ rows[first : first + step].T
    return result
