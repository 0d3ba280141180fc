"""Estimates of the base forecasts' error covariance, as a diagonal plus a low-rank part."""

from typing import Any, NamedTuple

import numpy as np

from cohercast import _kernels
from cohercast._checks import Floats, as_floats
from cohercast.hierarchy.core import Hierarchy, label_order
from cohercast.reconciliation.residuals import Residuals

_LEAST_INTENSITY = 1e-8  # keeps the diagonal, which the sparse solver stands on
_EXACT_NODE = 1e-8  # a node that was never wrong gets this share of the smallest other variance


class Covariance(NamedTuple):
    """W = diag(diagonal) + weight factor' factor"""

    diagonal: Floats
    factor: Floats  # (rank, nodes)
    weight: float = 1.0

    def compact(self) -> Covariance:
        """The same W from a factor with no more rows than nodes."""
        rank, nodes = self.factor.shape
        return self._replace(factor=np.asarray(np.linalg.qr(self.factor, mode="r"))) if rank > nodes else self


def positive(variances: Floats) -> Floats:
    """Variances without zeros, so that every constraint can still be met."""
    if np.count_nonzero(variances) == len(variances):
        return variances
    above = variances > 0
    return np.where(above, variances, _EXACT_NODE * variances[above].min() if above.any() else 1.0)


def diagonal_only(variances: Floats) -> Covariance:
    return Covariance(positive(variances), np.zeros((0, len(variances))))


def sample_covariance(rows: Floats, divisor: int) -> Covariance:
    return Covariance(np.zeros(rows.shape[1]), rows, 1 / divisor)


def identity(hierarchy: Hierarchy) -> Covariance:
    return diagonal_only(np.ones(len(hierarchy.nodes)))


def structural(hierarchy: Hierarchy) -> Covariance:
    """The variances if the leaves' errors were alike and independent."""
    a, variances = hierarchy._fastest_matrix, np.ones(len(hierarchy.nodes))
    variances[hierarchy.positions[: a.shape[0]]] = (a * a).sum(axis=1)
    return diagonal_only(variances)


def by_node(_hierarchy: Hierarchy, residuals: Residuals) -> Covariance:
    return diagonal_only(residuals.variances)


def by_level(hierarchy: Hierarchy, residuals: Residuals) -> Covariance:
    level = hierarchy.level_index
    counts = np.ones(len(level)) if residuals.counts is None else residuals.counts
    pooled = np.bincount(level, counts * residuals.variances) / np.maximum(np.bincount(level, counts), 1)
    return diagonal_only(pooled[level])


def unshrunk(hierarchy: Hierarchy, residuals: Residuals) -> Covariance:
    absent = 0 if residuals.counts is None else np.count_nonzero(residuals.counts == 0)
    aggregates = hierarchy.aggregation_matrix.shape[0] - absent
    if residuals.divisor <= aggregates:
        raise ValueError(
            f"{len(residuals.rows)} rows of residuals cannot give mint_cov a covariance for {aggregates} "
            "aggregates; use mint_shrink"
        )
    return sample_covariance(residuals.rows, residuals.divisor)


def shrunk(residuals: Residuals, intensity: float) -> Covariance:
    rank = len(residuals.rows) if intensity < 1 else 0
    diagonal = intensity * positive(residuals.variances)
    return Covariance(diagonal, residuals.rows[:rank], (1 - intensity) / residuals.divisor)


def from_matrix(matrix: Any, hierarchy: Hierarchy) -> Covariance:
    """A user's own covariance, or its diagonal."""
    values, nodes = as_floats("method, if not a name,", matrix), len(hierarchy.nodes)
    columns = label_order("the covariance", matrix, hierarchy.nodes)
    if values.shape not in ((nodes,), (nodes, nodes)) or not np.isfinite(values).all():
        raise ValueError(f"a covariance must be finite and of shape {(nodes, nodes)} or {(nodes,)}, not {values.shape}")
    if values.ndim == 2:  # an axis without labels follows the other
        rows = label_order("the covariance's index", getattr(matrix, "T", None), hierarchy.nodes) or columns
        values = values if rows is None else values[np.ix_(rows, columns or rows)]
    elif columns is not None:
        values = values[columns]
    variances = values if values.ndim == 1 else values.diagonal()
    if variances.min() < 0:
        raise ValueError(f"the covariance has a negative variance, at node {hierarchy.nodes[variances.argmin()]!r}")
    if np.count_nonzero(values) == np.count_nonzero(variances):
        return diagonal_only(variances.copy())
    scale = np.sqrt(positive(variances))
    correlation = values / scale / scale[:, None]
    if np.abs(correlation - correlation.T).max() > 1e-6:
        raise ValueError("the covariance must be symmetric")
    try:
        root = np.linalg.cholesky(correlation).T
    except np.linalg.LinAlgError:
        eigenvalues, vectors = np.linalg.eigh(correlation)
        if eigenvalues[0] < -1e-8 * eigenvalues[-1]:
            raise ValueError("the covariance must be positive semi-definite: it has a negative eigenvalue") from None
        root = (vectors * np.sqrt(np.maximum(eigenvalues, 0))).T
    return Covariance(np.zeros(nodes), root * scale)


def shrinkage_intensity(residuals: Residuals, weights: Floats | None = None) -> float:
    """Schäfer and Strimmer's intensity toward the diagonal. Rows come scaled by the roots of any weights."""
    kernels = _kernels.variant("linear")
    if residuals.pairs is None:
        intensity: float = kernels.shrinkage_intensity(residuals.rows, residuals.variances * residuals.divisor, weights)
    else:
        rows, terms = residuals.pairs
        intensity = kernels.intensity_from(*terms.sum(axis=(1, 2)), rows, rows - 1, len(residuals.variances))
    return max(intensity, _LEAST_INTENSITY)
