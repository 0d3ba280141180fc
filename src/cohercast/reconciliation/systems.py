"""The one linear solver behind batch and windowed reconciliation: (strength B + U S^2 U') z = x.

B is sparse, U has one column for each row of residuals, and S is a diagonal scaling of those columns.
Either matrix may be singular; redundant equations are dropped.
"""

from typing import Any, Protocol

import numpy as np
import scipy.sparse
from scipy.linalg.blas import dgemm

from cohercast import _kernels
from cohercast._checks import DENSE_LIMIT, Floats, Integers, refuse_dense

_ALWAYS_DENSE = 128  # equations
_FEW_EQUATIONS = 32


def weighted_gram(constraints: Any, diagonal: Floats) -> Any:
    """C diag(d) C', sparse if C is."""
    if isinstance(constraints, np.ndarray):
        return np.dot(constraints * diagonal, constraints.T)
    c = constraints
    pairs = (np.bincount(c.indices).astype(float) ** 2).sum()
    refuse_dense("the overlaps between aggregates", int(min(pairs, c.shape[0] ** 2)), "use fewer overlapping levels")
    return scipy.sparse.csr_array((c.data * diagonal[c.indices], c.indices, c.indptr), c.shape) @ c.T


class Solver(Protocol):
    def solve(self, right: Floats) -> Floats: ...


def pivoted_cholesky(matrix: Floats) -> Solver:
    """Solves with a dense positive semi-definite matrix, giving 0 for its redundant unknowns."""
    solver: Solver = _kernels.variant("linear").PivotedCholesky(matrix)
    return solver


def ordered_cholesky(matrix: Any) -> tuple[Any, Integers]:
    """The sparse factor of matrix[order][:, order], and that order."""
    kernels, size = _kernels.variant("linear"), matrix.shape[0]

    def analysed(order: Integers) -> tuple[Any, Integers, Floats]:
        rows, place = matrix[order], np.argsort(order).astype(np.intc)
        return kernels.SparseCholesky(rows.indptr.astype(np.intc), place.take(rows.indices)), order, rows.data

    # Aggregates that overlap few others go first, which in a tree causes no fill at all.
    factor, order, data = analysed(np.argsort(np.diff(matrix.indptr), kind="stable"))
    if size**2 < min(factor.operations, 8 * DENSE_LIMIT):  # the search takes size^2 bits, and about as many steps
        better = analysed(kernels.minimum_degree(matrix.indptr.astype(np.intc), matrix.indices.astype(np.intc)))
        if better[0].operations < factor.operations:
            factor, order, data = better
    refuse_dense("the sparse factor of this hierarchy", factor.entries, "use fewer crossed levels")
    factor.factorise(data)
    return factor, order


def _plus_products(base: Floats, rows: Floats) -> Floats:
    """base + rows rows'. For a few rows, BLAS's general product is faster than the symmetric one that NumPy picks."""
    if 0 < len(rows) <= _FEW_EQUATIONS and rows.size:
        return np.asarray(dgemm(1.0, rows.T, rows.T, 1.0, base.T, 1).T)
    return base + rows @ rows.T


class DenseSystem:
    """Forms the matrix, which is the cheaper way when it has no more rows than U has columns."""

    def __init__(self, base: Any, low_rank: Floats) -> None:
        size = base.shape[0]
        refuse_dense(f"a dense system of {size:,} equations", size * size, "use a shrunk or diagonal covariance")
        self._base = base if isinstance(base, np.ndarray) else base.toarray()
        self._low_rank = low_rank
        self._factor: Solver | None = None

    def solve(self, right: Floats) -> Floats:
        """z for a strength and scales of 1."""
        if self._factor is None:
            self._factor = pivoted_cholesky(_plus_products(self._base, self._low_rank))
        return self._factor.solve(right)

    def solve_each(self, right: Floats, strengths: Floats, scales: Floats) -> Floats:
        """One column of z for each strength and row of scales, from a single right-hand side."""
        solutions = []
        for strength, scale in zip(strengths, scales, strict=True):
            scaled = self._low_rank * scale
            solutions.append(pivoted_cholesky(_plus_products(strength * self._base, scaled)).solve(right[:, None]))
        return np.hstack(solutions)

    def capacitance(self) -> Floats:
        """I + U' B^-1 U"""
        return np.eye(self._low_rank.shape[1]) + self._low_rank.T @ pivoted_cholesky(self._base).solve(self._low_rank)

    def inverse_forms(self, columns: Any) -> Floats:
        """c' B^-1 c for each column c."""
        factor = pivoted_cholesky(self._base)
        step = max(1, 2**22 // len(self._base))
        blocks = (columns[:, j : j + step] for j in range(0, columns.shape[1], step))
        dense = (block if isinstance(block, np.ndarray) else block.toarray() for block in blocks)
        return np.concatenate([np.einsum("ij,ij->j", block, factor.solve(block)) for block in dense])


class LowRankSystem:
    """One sparse factorisation G G' = B and the Woodbury identity, with V = G^-1 U.

    z = G'^-1 (I - V S (strength I + S V'V S)^-1 S V') G^-1 x / strength
    """

    def __init__(self, base: Any, low_rank: Floats) -> None:
        rank = low_rank.shape[1]
        refuse_dense(f"the products of {rank:,} rows of residuals", rank * rank, "use fewer rows")
        self._factor, self._order = ordered_cholesky(scipy.sparse.csr_array(base))
        self._place = np.argsort(self._order).astype(np.intc)
        self._whitened = self._forward(low_rank)
        self._gram = self._whitened.T @ self._whitened
        self._capacitance: Solver | None = None

    def solve(self, right: Floats) -> Floats:
        half = self._forward(right)
        if len(self._gram):
            if self._capacitance is None:
                self._capacitance = pivoted_cholesky(self.capacitance())
            half -= self._whitened @ self._capacitance.solve(self._whitened.T @ half)
        return self._backward(half)

    def solve_each(self, right: Floats, strengths: Floats, scales: Floats) -> Floats:
        half = self._forward(right[:, None])
        projected = self._whitened.T @ half
        loadings = np.zeros((len(self._gram), len(strengths)))
        for c, (strength, scale) in enumerate(zip(strengths, scales, strict=True)):
            if len(scale):
                capacitance = self._gram * scale * scale[:, None]
                capacitance.flat[:: len(scale) + 1] += strength
                loadings[:, c] = scale * pivoted_cholesky(capacitance).solve(scale[:, None] * projected)[:, 0]
        return self._backward((half - self._whitened @ loadings) / strengths)

    def capacitance(self) -> Floats:
        return self._gram + np.eye(len(self._gram))

    def inverse_forms(self, columns: Any) -> Floats:
        rows = scipy.sparse.csr_array(columns.T)
        forms: Floats = self._factor.inverse_forms(rows.indptr.astype(np.intc), self._place[rows.indices], rows.data)
        return forms

    def _forward(self, right: Floats) -> Floats:
        block = np.ascontiguousarray(right[self._order])
        self._factor.forward(block)
        return block

    def _backward(self, block: Floats) -> Floats:
        self._factor.backward(block)
        return block[self._place]


def factorise(base: Any, low_rank: Floats) -> DenseSystem | LowRankSystem:
    """The cheaper form for these sizes. A dense B is taken as the wish for a dense solve."""
    if isinstance(base, np.ndarray) or base.shape[0] <= max(_ALWAYS_DENSE, low_rank.shape[1]):
        return DenseSystem(base, low_rank)
    return LowRankSystem(base, low_rank)
