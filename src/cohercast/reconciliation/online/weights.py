"""What a reconciler has learned, formed on request: a tick needs none of it."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cohercast import _kernels
from cohercast._checks import Floats, as_floats, refuse_dense
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.forecast import covariance_from
from cohercast.reconciliation.online.layout import MINT_DATA_WEIGHT
from cohercast.reconciliation.online.model import Model
from cohercast.reconciliation.online.settings import Prior
from cohercast.reconciliation.online.windowed import WindowSolver, unit_precision
from cohercast.reconciliation.systems import pivoted_cholesky

_TOLERANCE, _SWEEPS = 1e-10, 100_000


@dataclass(frozen=True, repr=False)
class Weights:
    """The leaves' correction is ``inputs @ theta``; the inputs are the incoherences, then any regressors.

    Attributes
    ----------
    theta : ndarray of shape (inputs, leaves)
    psi : ndarray of shape (inputs, inputs), or None for sparse weights
        Column j of theta has covariance ``leaf_variance[j] * psi``.
    leaf_variance : ndarray of shape (leaves,)
    leaf_covariance : ndarray of shape (leaves, leaves), or None without ``full_covariance=True``
    """

    hierarchy: Hierarchy
    theta: Floats
    psi: Floats | None
    leaf_variance: Floats
    leaf_covariance: Floats | None

    def covariance(self) -> Floats:
        """The covariance of theta's stacked columns, ``kron(leaf_covariance, psi)``."""
        if self.psi is None or self.leaf_covariance is None:
            raise ValueError("the covariance of theta needs ridge weights and full_covariance=True; see also psi")
        refuse_dense("the covariance of theta", self.theta.size**2, "use its factors, leaf_covariance and psi")
        return np.asarray(np.kron(self.leaf_covariance, self.psi), float)

    def projection(self) -> Floats:
        """P of shape (nodes, nodes): without regressors, the reconciled forecasts are ``P @ base``."""
        nodes = len(self.hierarchy.nodes)
        refuse_dense(f"the projection of {nodes:,} nodes", nodes * nodes, "use apply")
        return self.apply(np.eye(nodes), np.zeros((nodes, self._regressors))).T

    def apply(self, base: ArrayLike, regressors: ArrayLike | None = None) -> Floats:
        """Coherent forecasts, (..., nodes), from complete base forecasts and (..., regressors)."""
        values, hierarchy = as_floats("base", base), self.hierarchy
        k, nodes = hierarchy.aggregation_matrix.shape[0], len(hierarchy.nodes)
        if values.shape[-1:] != (nodes,) or not np.isfinite(values).all():
            raise ValueError(
                f"base must be finite, with the {nodes} nodes on its last axis; its shape is {values.shape}"
            )
        rows = values.reshape(-1, nodes)
        leaves = rows[:, hierarchy.leaf_positions] + (hierarchy._constraints @ rows.T).T @ self.theta[:k]
        leaves = leaves.reshape(*values.shape[:-1], nodes - k)
        extra = np.zeros(0) if regressors is None else as_floats("regressors", regressors)
        if extra.shape[-1:] != (self._regressors,):
            raise ValueError(
                f"these weights take {self._regressors} regressors, but those given have shape {extra.shape}"
            )
        return hierarchy.aggregate(leaves + extra @ self.theta[k:])

    @property
    def _regressors(self) -> int:
        return int(len(self.theta) - self.hierarchy.aggregation_matrix.shape[0])

    def __repr__(self) -> str:
        return (
            f"Weights({len(self.theta)} inputs x {self.theta.shape[1]} leaves, {np.count_nonzero(self.theta)} non-zero)"
        )


@dataclass(frozen=True)
class Tuning:
    """What the reconciler is using now: averages over its candidates, weighted as its forecasts are.

    Attributes
    ----------
    forgetting, strength : float
        Over all leaves; the strength is a geometric mean.
    leaf_strength : ndarray of shape (leaves,)
    candidates : dict
        The share of each (forgetting, strength) pair.
    """

    forgetting: float
    strength: float
    leaf_strength: Floats
    candidates: dict[tuple[float, float], float]

    def __repr__(self) -> str:
        return f"Tuning(forgetting={self.forgetting:.5g}, strength={self.strength:.3g})"


class Sums(NamedTuple):
    """K, L, H and the sum of the row weights, each with one entry a forgetting factor."""

    gram: Floats
    cross: Floats
    noise: Floats
    rows: Floats


class Snapshot:
    """Reads one model's state."""

    def __init__(self, model: Model, state: Floats, window: WindowSolver | None) -> None:
        self._model, self._state, self._window = model, state, window
        count = len(model.strengths)
        self._mixture = self._read("mixture") if count > 1 else np.ones((1, model.m))
        self._factor_of = np.arange(count) * len(model.forgetting) // count

    def tuning(self) -> Tuning:
        data_weight, strengths = self._scales()
        with np.errstate(divide="ignore", invalid="ignore"):
            strengths = strengths / data_weight if data_weight else np.full(len(strengths), np.inf)
            by_leaf = np.prod(strengths[:, None] ** self._mixture, axis=0)
            overall = float(np.exp(np.log(by_leaf).mean()))
        shares, forgetting = self._mixture.mean(axis=1), self._model.forgetting[self._factor_of]
        pairs = zip(forgetting.tolist(), strengths.tolist(), strict=True)
        return Tuning(float(shares @ forgetting), overall, by_leaf, dict(zip(pairs, shares.tolist(), strict=True)))

    def ridge(self) -> Weights:
        model, sums, prior = self._model, self._sums(), self._model.settings.prior
        power = sums.gram[0].diagonal()[model.k :] / (sums.rows[0] or 1)
        precision = unit_precision(model, self._state, power) @ np.eye(model.p)
        pull = prior.pull(model.p, model.m) if isinstance(prior, Prior) else None
        if pull is None:
            pull = np.zeros((model.p, model.m))
        if prior == "variance":
            pull[: model.k] = model.hierarchy.aggregation_matrix.toarray() * self._read("base_mse")[model.k :]

        theta, psi = np.zeros((model.p, model.m)), np.zeros((model.p, model.p))
        data_weight, strengths = self._scales()
        for f, strength, mixture in zip(self._factor_of, strengths, self._mixture, strict=True):
            system = pivoted_cholesky(data_weight * sums.gram[f] + strength * precision)
            theta += mixture * system.solve(data_weight * sums.cross[f] + strength * pull)
            psi += mixture.mean() * data_weight**2 * system.solve(system.solve(sums.noise[f]).T)
        return self._weights(theta, psi)

    def elastic_net(self, l1: float, l2: float) -> Weights:
        """On standardised inputs and errors, so that the penalties do not depend on the data's units."""
        sums = self._sums()
        f = int(np.bincount(self._factor_of, self._mixture.mean(axis=1)).argmax())
        gram, cross = (matrix[f] / (sums.rows[f] or 1) for matrix in (sums.gram, sums.cross))
        inputs, errors = (
            np.sqrt(np.where(power > 0, power, 1))
            for power in (gram.diagonal(), self._read("base_mse")[self._model.k :])
        )
        unit = gram / np.outer(inputs, inputs)
        np.fill_diagonal(unit, 1 + l2)
        gradient = np.ascontiguousarray(cross.T / np.outer(errors, inputs))
        theta, converged = _kernels.variant("linear").coordinate_descent(unit, gradient, l1, _TOLERANCE, _SWEEPS)
        if not converged:
            warnings.warn("coordinate descent did not converge, as inputs are nearly collinear; raise l2", stacklevel=3)
        return self._weights(theta.T * errors / inputs[:, None], None)

    def _weights(self, theta: Floats, psi: Floats | None) -> Weights:
        model = self._model
        variance = np.where(self._read("variance_weight") > 0, self._read("variance"), np.nan)[model.k :]
        covariance = covariance_from(self._read("correlation"), variance) if model.settings.full_covariance else None
        return Weights(model.hierarchy, theta, psi, variance, covariance)

    def _scales(self) -> tuple[float, Floats]:
        """Each candidate's system is data_weight K + strength Q."""
        if not self._model.mint:
            return 1.0, self._model.strengths
        if self._window is None:
            data_weight, rows = float(self._read("counters")[MINT_DATA_WEIGHT]), self._read("rows")
        else:
            data_weight, rows = self._window.data_weight(), self._window.held()[2].sum(axis=1)
        return data_weight, (1 - data_weight) * rows

    def _sums(self) -> Sums:
        p, m = self._model.p, self._model.m
        if self._window is not None:
            refuse_dense(f"the weights of {p:,} inputs by {m:,} leaves", p * (p + m), "use predict")
            inputs, errors, weights, noise = self._window.held()
            weighted = weights[:, None, :] * inputs.T
            squared = weighted * (weights * noise)[:, None, :]
            return Sums(weighted @ inputs, weighted @ errors, squared @ inputs, weights.sum(axis=1))
        gram, (row, column) = np.empty((len(self._model.forgetting), p, p)), np.tril_indices(p)
        gram[:, row, column] = gram[:, column, row] = self._read("gram")
        cross = self._read("cross")
        return Sums(gram, cross[..., :m], cross[..., m:], self._read("rows"))

    def _read(self, name: str) -> Floats:
        return self._model.state.read(self._state, name)
