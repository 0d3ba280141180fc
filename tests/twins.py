"""Slow, dense statements of the mathematics, written without the library's solvers."""

import numpy as np
import scipy.optimize


def parts(hierarchy):
    agg = hierarchy.aggregation_matrix.toarray()
    return agg, *agg.shape


def one_shot(hierarchy, base, outcome, forgetting, strength=1.0, prior="variance", regressors=None, u=None):
    """(theta, psi) of the weighted ridge regression on these complete rows."""
    agg, k, m = parts(hierarchy)
    x, errors = base[:, :k] - base[:, k:] @ agg.T, outcome - base
    x = x if regressors is None else np.hstack([x, regressors])
    weights = forgetting ** np.arange(len(base))[::-1]
    if isinstance(prior, str):
        d = np.average(errors**2, axis=0, weights=weights)
        precision = np.diag(np.r_[d[:k], np.average(x[:, k:] ** 2, axis=0, weights=weights)])
        precision[:k, :k] += agg * d[k:] @ agg.T
        pull = np.vstack([agg * d[k:], np.zeros((x.shape[1] - k, m))]) * (prior == "variance")
        precision, pull = strength * precision, strength * pull
    else:
        precision = np.dot(prior.precision, np.eye(x.shape[1]))
        pull = precision @ np.broadcast_to(prior.mean, (x.shape[1], m))
    inverse = np.linalg.inv(x.T * weights @ x + precision)
    noise = x.T * (weights**2 * (1 if u is None else u)) @ x
    return inverse @ (x.T * weights @ errors[:, k:] + pull), inverse @ noise @ inverse


def corrected(hierarchy, base, theta, regressors=()):
    agg, k, _ = parts(hierarchy)
    leaves = base[k:] + np.r_[base[:k] - agg @ base[k:], regressors] @ theta
    return np.r_[agg @ leaves, leaves]


def shrunk_covariance(residuals):
    rows = len(residuals)
    sample = residuals.T @ residuals / rows
    z = residuals / np.sqrt(sample.diagonal())
    products = z[:, :, None] * z[:, None, :]
    off = ~np.eye(len(sample), dtype=bool)
    intensity = min(1, (products.var(axis=0, ddof=1) / rows)[off].sum() / (products.mean(axis=0) ** 2)[off].sum())
    return intensity * np.diag(sample.diagonal()) + (1 - intensity) * sample, intensity


def gls_projection(hierarchy, covariance):
    """S (S' W^-1 S)^-1 S' W^-1, the form that the library does not use."""
    summing = hierarchy.summing_matrix.toarray()
    weighted = np.linalg.solve(covariance, summing).T
    return summing @ np.linalg.solve(weighted @ summing, weighted)


def held_out_errors(residuals, projection, shrink=True, center=False, size=None):
    """Each fold of the residuals, through `projection` of a covariance that is built anew without it."""
    rows = residuals - center * residuals.mean(axis=0)
    intensity, size = shrunk_covariance(rows)[1] if shrink else 0, size or min(len(rows) // 5, 128)
    parts = []
    for first in range(0, len(rows), size):
        rest = np.delete(rows, slice(first, first + size), axis=0)
        rest = rest - center * rest.mean(axis=0)
        covariance = intensity * np.diag((rows**2).sum(axis=0)) + (1 - intensity) * rest.T @ rest
        parts.append(rows[first : first + size] @ projection(covariance).T)
    return np.vstack(parts)


def nonnegative_gls(hierarchy, covariance, base):
    """SciPy's solvers may stop short where the variances are far apart, so Murty's rule finishes their work."""
    summing, whiten = hierarchy.summing_matrix.toarray(), np.linalg.inv(np.linalg.cholesky(covariance))
    design, wanted = whiten @ summing, whiten @ base
    free = scipy.optimize.lsq_linear(design, wanted, (0, np.inf), "bvls").active_mask == 0
    for _ in range(1000):
        leaves, (q, r) = np.zeros(len(free)), np.linalg.qr(design[:, free])
        leaves[free] = np.linalg.solve(r, q.T @ wanted)
        rest = wanted - q @ (q.T @ wanted)
        pull = (rest - q @ (q.T @ rest)) @ design
        if not (wrong := np.where(free, leaves < 0, pull > 0)).any():
            return summing @ leaves
        free[wrong.argmax()] ^= True
    raise AssertionError("the reference solver did not converge")


def segment_spectra(values, grid):
    centred = values - values.mean()
    starts = range(0, grid.length - grid.segment + 1, grid.hop)
    return np.array([np.fft.rfft(centred[start : start + grid.segment] * grid.taper) for start in starts])


def multiple_share(inputs, target, grid):
    """(share, floor) for one instance, with R built from the segments' own linear maps."""
    x, y = np.array([segment_spectra(values, grid) for values in inputs]), segment_spectra(target, grid)
    p, n, bins = x.shape
    explained = floor = 0
    for f in range(bins):
        unit = x[:, :, f] / np.linalg.norm(x[:, :, f], axis=1, keepdims=True)
        gram = unit.T @ unit.conj()
        smoother = gram @ np.linalg.inv(gram + p / n * np.eye(n))
        maps = np.zeros((n, grid.length), complex)
        for s in range(n):
            maps[s, s * grid.hop :][: grid.segment] = grid.taper * np.exp(
                -2j * np.pi * f * np.arange(grid.segment) / grid.segment
            )
        correlation = maps @ maps.conj().T / (grid.taper @ grid.taper)
        explained += (y[:, f].conj() @ smoother @ y[:, f]).real
        floor += np.trace(smoother @ correlation).real / n * np.sum(abs(y[:, f]) ** 2)
    return explained / np.sum(abs(y) ** 2), floor / np.sum(abs(y) ** 2)


def assert_coherent(hierarchy, values):
    leaves = values[..., [hierarchy.nodes.index(leaf) for leaf in hierarchy.leaves]]
    assert np.isfinite(values).all()
    np.testing.assert_allclose(
        values, leaves @ hierarchy.summing_matrix.toarray().T, rtol=0, atol=1e-12 * abs(values).max()
    )


def assert_identical(first, second):
    for name in ("mean", "variance", "degrees_of_freedom"):
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name))


def assert_close(actual, expected, tolerance=1e-9):
    """Within a tolerance relative to the largest expected value."""
    scale = np.nanmax(np.abs(expected), initial=0) if not np.isnan(expected).all() else 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
