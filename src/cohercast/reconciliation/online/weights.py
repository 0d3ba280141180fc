"""What a reconciler has learned, formed on request: a tick needs none of it."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cohercast import _kernels
from cohercast._checks import Floats, as_floats, refuse_dense
from cohercast.hierarchy.core import Hierarchy, by_label
from cohercast.reconciliation.online.candidates import NAMES
from cohercast.reconciliation.online.model import Model
from cohercast.reconciliation.online.schema import SUMMARIES
from cohercast.reconciliation.online.windowed import unit_precision, window_sums
from cohercast.reconciliation.sampling import covariance_from
from cohercast.reconciliation.systems import pivoted_cholesky

_TOLERANCE, _SWEEPS = 1e-10, 100_000
_MEANINGS = dict(
    zip(
        NAMES,
        (
            "weights learned from the long past",
            "weights learned from recent ticks",
            "trusting the aggregates' forecasts",
            "trusting forecasts by their past errors and present size",
        ),
        strict=True,
    )
)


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
        values, hierarchy = by_label("base", base, self.hierarchy.nodes), self.hierarchy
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


@dataclass(frozen=True, repr=False)
class Tuning:
    """What the latest forecasts leaned on. Printing it says so in words.

    Attributes
    ----------
    shares : dict
        Each candidate's share, by name. Explicit settings have one, "ridge".
    candidates : dict
        Each ridge's share among the ridges, by its (forgetting, strength).
    forgetting, strength : float
        The ridges' averages; the strength is a geometric mean.
    leaf_strength : ndarray of shape (leaves,)
    feedback : dict
        The coefficient that was applied to each summary of the past; empty without feedback.
    models : dict
        For each level, each model's weight where all are present; empty without models.
    """

    forgetting: float
    strength: float
    leaf_strength: Floats
    candidates: dict[tuple[float, float], float]
    shares: dict[str, float]
    feedback: dict[str, float]
    models: dict[str, dict[str, float]]

    def __repr__(self) -> str:
        if len(self.shares) == 1:
            parts = [f"one ridge, forgetting={self.forgetting:.5g}, strength={self.strength:.3g}"]
        else:
            parts = [f"{share:.0%} {_MEANINGS[name]}" for name, share in _notable(self.shares)]
        for level, weights in self.models.items():
            parts.append(f"in {level}, " + " + ".join(f"{weight:.0%} {name}" for name, weight in _notable(weights)))
        if self.feedback:
            terms = ", ".join(f"{value:.2f} x {name}" for name, value in _notable(self.feedback))
            parts.append(f"feedback of {terms}" if terms else "no feedback, as it has not paid")
        return f"Tuning({'; '.join(parts)})"


def _notable(values: dict[str, float]) -> list[tuple[str, float]]:
    return sorted((item for item in values.items() if abs(item[1]) >= 0.005), key=lambda item: -abs(item[1]))


class Sums(NamedTuple):
    """K, L, H and the sum of the row weights, each with one entry a forgetting factor."""

    gram: Floats
    cross: Floats
    noise: Floats
    rows: Floats


class Snapshot:
    """Reads one model's state."""

    def __init__(self, model: Model, state: Floats, horizon: int) -> None:
        self._model, self._state, table = model, state, model.candidates
        self._systems, self._is_ridge = table.systems, table.systems["factor"] >= 0
        self._shares = self._read("stack/latest_shares") if table.count > 1 else np.ones(1)
        self._choice = np.ones((len(self._systems), model.m)) if table.leaf_choice is None else table.leaf_choice
        self._data_weight, self._strengths = 1.0, table.strengths_at(horizon, float(self._read("queue/were_pending")))
        if table.mint:  # each system is data_weight K + strength Q
            if not model.sparse_window:
                self._data_weight, rows = float(self._read("mint/data_weight")), self._read("learner/rows")
            else:
                self._data_weight, rows = (
                    model.window_solver.data_weight(state),
                    model.window_solver.kept_rows(state)[2].sum(1),
                )
            self._strengths = np.where(self._is_ridge, (1 - self._data_weight) * rows[self._systems["factor"]], 1)

    def tuning(self) -> Tuning:
        ridges = self._systems[self._is_ridge]
        among_ridges = np.maximum(self._shares[:2], np.finfo(float).tiny)
        mixture = (among_ridges / among_ridges.sum())[ridges["candidate"], None] * self._choice[self._is_ridge]
        strengths = self._strengths[self._is_ridge]
        with np.errstate(divide="ignore", invalid="ignore"):
            strengths = strengths / self._data_weight if self._data_weight else np.full(len(strengths), np.inf)
            by_leaf = np.prod(strengths[:, None] ** mixture, axis=0)
            overall = float(np.exp(np.log(by_leaf).mean()))
        shares, forgetting = mixture.mean(axis=1), self._model.candidates.forgetting[ridges["factor"]]
        pairs = dict(zip(zip(forgetting.tolist(), strengths.tolist(), strict=True), shares.tolist(), strict=True))
        named = dict(zip(NAMES if len(self._shares) > 1 else ["ridge"], self._shares.tolist(), strict=False))
        return Tuning(float(shares @ forgetting), overall, by_leaf, pairs, named, self._feedback(), self._models())

    def _models(self) -> dict[str, dict[str, float]]:
        if not (names := self._model.settings.models):
            return {}
        weights = self._read("combiner/weights") * self._read("combiner/latest_trust")
        rows = zip(self._model.hierarchy.levels, (weights / weights.sum(axis=1, keepdims=True)).tolist(), strict=True)
        return {str(level): dict(zip(names, row, strict=True)) for level, row in rows}

    def _feedback(self) -> dict[str, float]:
        if not self._model.settings.feedback:
            return {}
        applied = self._read("feedback/latest_share") * self._read("feedback/coefficients")
        if (self._model.settings.season or 1) == 1:  # there is one phase, so its summaries repeat the first two
            applied = np.r_[applied[:2] + applied[3:5], applied[2], 0, 0, applied[5:]]
        return dict(zip(SUMMARIES, applied.tolist(), strict=True))

    def applied(self) -> Weights:
        model, sums, prior = self._model, self._sums(), self._model.settings.prior
        power = sums.gram[0].diagonal()[model.k :] / (sums.rows[0] or 1)
        variances = self._read("errors/latest_variances") if model.settings.tuned else self._read("errors/mse")[None]
        strengths = self._strengths.copy()
        if "prior" in model.parts and self._read("prior/age"):
            variances[0], power = self._read("prior/variances"), self._read("prior/powers")[model.k :]
            strengths[self._is_ridge] = self._read("prior/strengths")
        theta, psi = np.zeros((model.p, model.m)), np.zeros((model.p, model.p))
        for (f, kind, candidate, _, leaves), strength, choice in zip(
            self._systems.tolist(), strengths, self._choice, strict=True
        ):
            share, data_weight = self._shares[candidate], self._data_weight * (f >= 0)
            precision = unit_precision(model.hierarchy, prior, variances[kind], power * (f >= 0)) @ np.eye(model.p)
            pull = np.zeros(theta.shape) if model.pull is None else model.pull
            if prior == "variance" or f < 0:
                pull[: model.k] = model.hierarchy.aggregation_matrix.toarray() * variances[kind, model.k :]
            system = pivoted_cholesky(data_weight * sums.gram[f] + strength * precision)
            theta += share * choice * system.solve(data_weight * sums.cross[f] + strength * pull)
            psi += leaves * (share * data_weight) ** 2 * system.solve(system.solve(sums.noise[f]).T)
        return self._weights(theta, psi)

    def elastic_net(self, l1: float, l2: float) -> Weights:
        """On standardised inputs and errors, so that the penalties do not depend on the data's units."""
        sums = self._sums()
        gram, cross = (matrix[0] / (sums.rows[0] or 1) for matrix in (sums.gram, sums.cross))
        inputs, errors = (
            np.sqrt(np.where(power > 0, power, 1))
            for power in (gram.diagonal(), self._read("errors/mse")[self._model.k :])
        )
        unit = gram / np.outer(inputs, inputs)
        np.fill_diagonal(unit, 1 + l2)
        gradient = np.ascontiguousarray(cross.T / np.outer(errors, inputs))
        theta, converged = _kernels.variant("linear").coordinate_descent(unit, gradient, l1, _TOLERANCE, _SWEEPS)
        if not converged:
            warnings.warn("coordinate descent did not converge, as inputs are nearly collinear; raise l2", stacklevel=3)
        return self._weights(theta.T * errors / inputs[:, None], None)

    def _weights(self, theta: Floats, psi: Floats | None) -> Weights:
        model, covariance = self._model, None
        variance = np.where(self._read("calibrator/rows") > 0, self._read("calibrator/variance"), np.nan)[model.k :]
        if model.settings.full_covariance:
            covariance = covariance_from(self._read("correlation/products"), variance)
        return Weights(model.hierarchy, theta, psi, variance, covariance)

    def _sums(self) -> Sums:
        p, m = self._model.p, self._model.m
        if not self._model.sparse_window:
            return Sums(*(self._read(f"learner/{name}") for name in Sums._fields))
        refuse_dense(f"the weights of {p:,} inputs by {m:,} leaves", p * (p + m), "use predict")
        return Sums(**window_sums(*self._model.window_solver.kept_rows(self._state)))

    def _read(self, name: str) -> Floats:
        return self._model.state.read(self._state, name)
