"""Generalised least squares under linear constraints: y - W C' (C W C')^-1 C y.

Holding a node at a value is one more row of C, and an aggregate without a forecast is one row less.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse

from cohercast import _kernels
from cohercast._checks import DENSE_LIMIT, Floats, Integers, refuse_dense
from cohercast.hierarchy import Hierarchy
from cohercast.hierarchy.structure import Name, as_name
from cohercast.reconciliation.absent import Flags
from cohercast.reconciliation.covariance import Covariance
from cohercast.reconciliation.systems import DenseSystem, factorise, pivoted_cholesky, weighted_gram

_ROUNDING = 1e-10
_COHERENT = 1e-6  # float32 residuals round at 1e-7
_FOLDS = 5
_LONGEST_FOLD = 128  # rows; more folds instead keep the cost linear


class Projection:
    """Projects onto coherence, with the nodes in `pinned` held at values given later.

    `absent` flags aggregates whose values are ignored.
    """

    def __init__(self, hierarchy: Hierarchy, covariance: Covariance, pinned: Integers, absent: Flags | None = None):
        self.hierarchy, self.covariance, self.absent = hierarchy, covariance, absent
        diagonal, factor, weight = covariance
        self._coherence = hierarchy._constraints
        if absent is not None:
            self._coherence = self._coherence[~absent[hierarchy.positions[: self._coherence.shape[0]]]]
        self._loadings = _times_rows(self._coherence, factor) * weight**0.5
        if not np.count_nonzero(diagonal):
            # Where the residuals add up, C F' is rounding error, and its inverse would blow the result up.
            size = abs(self._coherence) @ np.linalg.norm(factor, axis=0) * weight**0.5
            self._loadings[np.linalg.norm(self._loadings, axis=1) <= _COHERENT * size] = 0
        self._pin(pinned, 0.0)

    def __reduce__(self) -> tuple[Any, ...]:
        """Factors belong to one build of the kernels, so they are made again."""
        return Projection, (self.hierarchy, self.covariance, self.pinned, self.absent)

    def pinning(self, nodes: Integers, give: Floats) -> Projection:
        """The same with other pinned nodes, which are held as if by observations with these variances."""
        other = object.__new__(Projection)
        other.__dict__.update(self.__dict__)
        other._pin(nodes, give)
        return other

    def _pin(self, pinned: Integers, give: Floats | float) -> None:
        diagonal, factor, weight = self.covariance
        self.pinned, self._constraints, self._low_rank = pinned, self._coherence, self._loadings
        if count := len(pinned):
            rows = self._readings(pinned)
            if isinstance(self._coherence, np.ndarray) and count <= 256:
                rows = rows.toarray()
                self._constraints = np.vstack([self._coherence, rows])
            else:
                self._constraints = scipy.sparse.vstack([scipy.sparse.csr_array(self._coherence), rows], format="csr")
            self._low_rank = np.vstack([self._loadings, _times_rows(rows, factor) * weight**0.5])
        base = weighted_gram(self._constraints, diagonal)
        if count and np.any(give):
            base = base + scipy.sparse.diags_array(np.r_[np.zeros(len(self._loadings)), give])
        self._system = (
            factorise(base, self._low_rank) if np.count_nonzero(diagonal) else DenseSystem(base, self._low_rank)
        )

    def _readings(self, nodes: Integers) -> Any:
        """The sparse rows that give these nodes' values. An absent one is read from its leaves."""
        shape = len(nodes), len(self.hierarchy.nodes)
        if self.absent is None or not self.absent[nodes].any():
            return scipy.sparse.csr_array((np.ones(len(nodes)), nodes, np.arange(len(nodes) + 1)), shape)
        sums = self.hierarchy.summing_matrix[nodes]
        return scipy.sparse.csr_array((sums.data, self.hierarchy.leaf_positions[sums.indices], sums.indptr), shape)

    def apply(self, rows: Floats, targets: Floats | None = None, refine: bool = True) -> tuple[Floats, Floats]:
        """The projected (rows, nodes), and the pinned nodes' multipliers. By default those keep their values."""
        k = self._coherence.shape[0]
        if not len(self.pinned):
            z = self._system.solve(_times_rows(self._constraints, rows))
            return self.completed(rows - self._spread(z)), z[k:].T
        targets = rows[:, self.pinned] if targets is None else targets
        multipliers = np.zeros(targets.shape)
        for _ in range(1 + refine):  # pinned nodes make the system ill-conditioned
            gaps = _times_rows(self._constraints, rows)
            gaps[k:] -= targets.T
            z = self._system.solve(gaps)
            rows, multipliers = rows - self._spread(z), multipliers - z[k:].T
        return self.completed(rows), multipliers

    def completed(self, values: Floats) -> Floats:
        """With the absent nodes added up from the leaves."""
        return values if self.absent is None else self.hierarchy._from_leaves_of(values)

    def capacitance(self) -> Floats:
        """I + U' (C D C')^-1 U, with U = C F'."""
        return self._system.capacitance()

    def held_out(self, centred: bool) -> Floats:
        """The leaves of W's factor, each row projected with a W that lacks its fold of consecutive rows.

        Dropping a fold's rows F takes U U' from G = C W C', with U = C F'. By the Woodbury identity their projections
        then gain A' R, where A = (I - U' G^-1 U)^-1 U' G^-1 U and R is their projection with every pinned node
        at 0. So no fold needs a fit of its own. Centred rows also lose the fold's part in the mean: I - 1 / rows.
        """
        (diagonal, factor, weight), k = self.covariance, self._coherence.shape[0]
        solved = self._system.solve(self._low_rank)
        leaves = self.hierarchy.leaf_positions
        free = self._spread(solved * -(weight**-0.5), leaves)
        free += factor.take(leaves, axis=1)
        result = self.apply(factor)[0].take(leaves, axis=1) if len(self.pinned) else free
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
        diagonal = self.covariance.diagonal
        result = diagonal * (1 - diagonal * self._system.inverse_forms(self._constraints))
        if count := len(self.pinned):  # their own errors pass through, uncorrelated with the rest
            refuse_dense(f"the variances with {count:,} fixed nodes", count * len(result), "fix fewer nodes")
            result += diagonal[self.pinned] @ self.apply(np.zeros((count, len(result))), np.eye(count))[0] ** 2
        return np.maximum(result, 0)

    def _spread(self, z: Floats, nodes: Integers | None = None) -> Floats:
        """(W C' z)', or its columns for some nodes."""
        (diagonal, factor, weight), constraints = self.covariance, self._constraints
        if nodes is not None:
            diagonal, factor, constraints = diagonal[nodes], factor.take(nodes, axis=1), constraints[:, nodes]
        is_many = z.shape[1] > len(z)  # then the weights are the smaller product
        if is_many and isinstance(constraints, np.ndarray):
            weights = constraints * diagonal
            if len(factor):
                weights += np.dot(self._low_rank, factor) * weight**0.5
            return np.asarray(np.dot(z.T, weights))
        correction: Floats = (constraints.T @ z).T * diagonal
        if len(factor):
            low_rank = np.linalg.multi_dot([z.T * weight**0.5, self._low_rank, factor])
            return np.asarray(np.add(low_rank, correction, out=low_rank))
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
    """matrix @ rows.T"""
    if isinstance(matrix, np.ndarray):
        return np.asarray(np.dot(matrix, rows.T))
    result = np.empty((len(rows), matrix.shape[0]))
    _kernels.variant("linear").SparseRows(matrix).multiply(np.ascontiguousarray(rows), result)
    return result.T
