"""A covariance of the leaves that agrees with every node's own variance, as nearly as adding up allows."""

import numpy as np

from cohercast._checks import Floats, refuse_dense
from cohercast.hierarchy import Hierarchy

_MOST_ROUNDS, _TOLERANCE = 30, 1e-12
_INDEPENDENT_ROWS = 0.01  # of the weight, so that every direction has some variance to be scaled


def covariance_from(products: Floats, variances: Floats) -> Floats:
    """The covariance with these variances, and the correlations of a matrix of summed products."""
    power = products.diagonal()
    scale = np.sqrt(variances / np.where(power > 0, power, np.inf))
    covariance: Floats = products * np.outer(scale, scale)
    np.fill_diagonal(covariance, variances)
    return covariance


def leaf_root(hierarchy: Hierarchy, products: Floats, variances: Floats) -> Floats:
    """R, such that R R' is the leaves' covariance; its rows are NaN where their variances are.

    It starts from the leaves' correlations, and takes damped Gauss-Newton steps on the nodes' log variances. Scaling R
    by exp(sum of mu[j] b[j] b[j]' / 2), b[j] being node j's unit row of S R, adds sum of mu[j] (b[i]' b[j])^2 to
    node i's.
    """
    refuse_dense(f"matching the variances of {len(variances):,} nodes", len(variances) ** 2, "use variance or quantile")
    deviations = np.sqrt(variances[hierarchy.leaf_positions])
    values, vectors = np.linalg.eigh(covariance_from(products, np.ones(len(products))))
    root = (
        np.nan_to_num(deviations)[:, None] * vectors * np.sqrt(np.maximum(values, 0) + _INDEPENDENT_ROWS / len(values))
    )
    summing = hierarchy.summing_matrix
    matched = np.flatnonzero((variances > 0) & (np.linalg.norm(summing @ root, axis=1) > 0))
    summing, wanted = summing[matched], np.log(variances[matched])

    def misses(root: Floats) -> tuple[Floats, Floats]:
        rows = summing @ root
        squares = np.einsum("ij,ij->i", rows, rows)
        return wanted - np.log(squares), rows / np.sqrt(squares)[:, None]

    (miss, units), damping = misses(root), 0.1
    for _ in range(_MOST_ROUNDS):
        if np.abs(miss).max(initial=0) <= _TOLERANCE:
            break
        steps = np.linalg.solve((units @ units.T) ** 2 + damping * np.eye(len(units)), miss)
        values, vectors = np.linalg.eigh(units.T * steps @ units)
        tried = root @ (vectors * np.exp(np.clip(values, -2, 2) / 2) @ vectors.T)
        new_miss, new_units = misses(tried)
        if new_miss @ new_miss < miss @ miss:
            root, miss, units, damping = tried, new_miss, new_units, max(damping / 10, _TOLERANCE)
        else:
            damping *= 10
    return np.asarray(root + 0 * deviations[:, None])
