"""The online solve over the last `window` rows, for hierarchies whose K and L would not fit."""

from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from cohercast._checks import Floats, Integers, refuse_dense
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.covariance import shrinkage_intensity
from cohercast.reconciliation.online.candidates import Candidates
from cohercast.reconciliation.online.layout import Record
from cohercast.reconciliation.online.settings import Prior, Settings
from cohercast.reconciliation.residuals import checked_residuals
from cohercast.reconciliation.systems import factorise, weighted_gram


def unit_precision(hierarchy: Hierarchy, prior: str | Prior, variances: Floats, regressor_power: Floats) -> Any:
    """Q for a strength of 1, from the aggregates' and then the leaves' variances; sparse for a large hierarchy."""
    if isinstance(prior, Prior):
        inputs = hierarchy.aggregation_matrix.shape[0] + len(regressor_power)
        return prior.precision if np.ndim(prior.precision) else scipy.sparse.eye_array(inputs) * prior.precision
    in_order = np.empty(len(variances))
    in_order[hierarchy.positions] = variances
    precision = weighted_gram(hierarchy._constraints, in_order)
    if not len(regressor_power):
        return precision
    blocks = [scipy.sparse.csr_array(precision), scipy.sparse.diags_array(regressor_power)]
    return scipy.sparse.block_diag(blocks, "csr")


def row_weights(weights: Floats, learned: Floats, forgetting: Floats) -> Floats:
    """(..., factors, rows): the weights of a ring's (..., rows) after forgetting."""
    age = (learned[..., None] - 1 - np.arange(weights.shape[-1])) % weights.shape[-1]
    return np.asarray(forgetting[:, None] ** age[..., None, :] * weights[..., None, :])


def window_sums(inputs: Floats, errors: Floats, weights: Floats, noise: Floats) -> dict[str, Floats]:
    """K, L, H and n, by their names in the state, for rows with those weights."""
    inputs, errors = inputs[..., None, :, :], errors[..., None, :, :]
    weighted = weights[..., None, :] * inputs.swapaxes(-1, -2)
    squared = weighted * (weights * noise[..., None, :])[..., None, :]
    return {"gram": weighted @ inputs, "cross": weighted @ errors, "noise": squared @ inputs, "rows": weights.sum(-1)}


class WindowSolver:
    """Works on one model's ring of rows, with K = X' W X and L = X' W Y never formed. sparse_window.pyx calls it."""

    def __init__(
        self, hierarchy: Hierarchy, settings: Settings, candidates: Candidates, record: Record, places: Integers
    ) -> None:
        self._hierarchy, self._prior, self._candidates = hierarchy, settings.prior, candidates
        self._record, self._places, self._holds_prior = record, places, "prior/age" in record.fields
        (self._window, self._p), (self._k, self._m) = (
            record.fields["window/inputs"].shape,
            hierarchy.aggregation_matrix.shape,
        )
        self._pull = self._prior.pull(self._p, self._m) if isinstance(self._prior, Prior) else None
        # Whatever would be too large is refused here, and not in the middle of a tick.
        refuse_dense(f"solving with {self._window:,} rows", min(self._window, self._p) ** 2, "use a shorter window")
        if not isinstance(self._prior, Prior) or settings.nonnegative:
            factorise(self._unit_precision(np.ones(record.size), np.zeros(0), "variance"), np.zeros((self._k, 0)))

    def learn(self, state: Floats, inputs: Floats, errors: Floats, weight: float, decay: float, noise: float) -> None:
        learned = self._field(state, "learned")
        place = int(learned) % self._window
        self._field(state, "weights")[:] *= decay
        self._field(state, "inputs")[place, : self._p], self._field(state, "errors")[place, : self._m] = inputs, errors
        self._field(state, "weights")[place], self._field(state, "noise")[place] = weight, noise
        learned += 1
        if self._holds_prior:
            factors = self._candidates.systems["factor"][: self._candidates.ridge_systems]
            self._record.view(state, "prior/strengths")[:] *= self._candidates.forgetting[factors] * decay

    def describe_prior(self, state: Floats, horizon: int, pending: float, powers: Floats, strengths: Floats) -> float:
        """Fill the last two with their present values, and return the rows' total weight."""
        past, _, weights, _ = self.kept_rows(state)
        powers[self._k :] = self._power(past, weights[0])
        strengths[:] = self._candidates.strengths_at(horizon, pending)[: len(strengths)]
        return float(weights[0].sum())

    def kept_rows(self, state: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """X, Y, each forgetting factor's row weights, and the row variances."""
        count = min(int(self._field(state, "learned")), self._window)
        inputs, errors, noise = (self._field(state, name)[:count] for name in ("inputs", "errors", "noise"))
        weights = row_weights(self._field(state, "weights"), self._field(state, "learned"), self._candidates.forgetting)
        return inputs[:, : self._p], errors[:, : self._m], weights[:, :count], noise

    def data_weight(self, state: Floats) -> float:
        """1, or for MinT one less the shrinkage intensity."""
        if not self._candidates.mint:
            return 1.0
        inputs, errors, weights, _ = self.kept_rows(state)
        if not len(errors):
            return 0.0
        above = (self._hierarchy._fastest_matrix @ errors.T).T - inputs[:, : self._k]
        scaled = np.hstack([above, errors]) * np.sqrt(weights[0])[:, None]
        return 1 - shrinkage_intensity(checked_residuals(scaled, self._hierarchy, center=False), weights[0])

    def solve(
        self,
        state: Floats,
        horizon: int,
        pending: float,
        inputs: Floats,
        absent: NDArray[np.bool_] | None,
        variances: Floats,
        corrections: Floats,
        leverages: Floats,
        distances: Floats,
    ) -> None:
        """Fill the last three for each candidate, and replace absent inputs by their expectation given the others."""
        table, (past, errors, factor_weights, noise) = self._candidates, self.kept_rows(state)
        systems, data_weight = table.systems, self.data_weight(state)
        is_ridge = systems["factor"] >= 0
        weights = data_weight * factor_weights[systems["factor"]] * is_ridge[:, None]
        strengths = table.strengths_at(horizon, pending)
        if table.mint:
            strengths[is_ridge] = (1 - data_weight) * np.maximum(factor_weights.sum(axis=1), 1)[
                systems["factor"][is_ridge]
            ]
        power = self._power(past, factor_weights[0])
        if self._holds_prior and self._record.view(state, "prior/age"):
            variances = np.vstack([self._record.view(state, "prior/variances"), variances[1:]])
            power = self._record.view(state, "prior/powers")[self._k : self._p]
            strengths[is_ridge] = self._record.view(state, "prior/strengths")
        z, pulled = np.zeros((len(systems), self._p)), np.zeros((len(systems), self._m))
        expected = np.zeros(self._p)
        for kind in np.unique(systems["variances"]):
            own = systems["variances"] == kind
            rows = len(past) * is_ridge[own].any()
            precision = self._unit_precision(variances[kind], power * bool(rows), self._prior)
            scales = np.sqrt(weights[own, :rows])
            z[own] = _solve_present(precision, past[:rows], inputs, absent, strengths[own], scales)
            if self._prior == "variance" or not is_ridge[own].any():
                spread = z[own, : self._k] @ self._hierarchy._fastest_matrix
                pulled[own] = strengths[own, None] * spread * variances[kind, self._places[self._k :]]
            if absent is not None and own[0]:
                share = systems["share"] * (systems["candidate"] == 0)
                expected = precision @ ((share * strengths) @ z) + share @ (weights * (z @ past.T)) @ past
        loadings = weights * (z @ past.T)
        each = loadings @ errors + (pulled if self._pull is None else z @ self._pull)
        gather = np.equal.outer(np.arange(table.count), systems["candidate"])
        corrections[:] = gather @ (each if table.leaf_choice is None else each * table.leaf_choice)
        leverages[:] = gather @ (systems["share"] * (loadings**2 @ noise))
        distances[:] = gather @ (systems["share"] * (z @ inputs) * (weights.sum(axis=1) + strengths) / self._p)
        if absent is not None:
            inputs[absent] = expected[absent]

    def project(self, variances: Floats, x: Floats) -> Floats:
        precision = self._unit_precision(variances, np.zeros(0), "variance")
        return factorise(precision, np.zeros((self._k, 0))).solve(x[:, None])[:, 0]

    def _power(self, past: Floats, weights: Floats) -> Floats:
        return np.asarray(weights @ past[:, self._k :] ** 2 / (weights.sum() or 1))

    def _unit_precision(self, padded_variances: Floats, power: Floats, prior: str | Prior) -> Any:
        return unit_precision(self._hierarchy, prior, padded_variances[self._places], power)

    def _field(self, state: Floats, name: str) -> Floats:
        return self._record.view(state, f"window/{name}")


def _solve_present(
    precision: Any, past: Floats, x: Floats, absent: NDArray[np.bool_] | None, strengths: Floats, scales: Floats
) -> Floats:
    """Each system's z, with 0 for the absent inputs."""
    if absent is None:
        return factorise(precision, past.T).solve_each(x, strengths, scales).T
    z, kept = np.zeros((len(strengths), len(x))), np.flatnonzero(~absent)
    if len(kept):
        precision = scipy.sparse.csr_array(precision)[kept][:, kept]
        z[:, kept] = factorise(precision, past.T[kept]).solve_each(x[kept], strengths, scales).T
    return z
