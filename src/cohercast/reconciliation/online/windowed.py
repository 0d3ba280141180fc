"""The online solve over the last `window` rows, for hierarchies whose K and L would not fit."""

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from cohercast._checks import Floats
from cohercast.reconciliation.covariance import shrinkage_intensity
from cohercast.reconciliation.online.model import Model
from cohercast.reconciliation.online.settings import Prior
from cohercast.reconciliation.residuals import checked_residuals
from cohercast.reconciliation.systems import factorise, weighted_gram


def window_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    rows = model.settings.window or 0
    return {"inputs": (rows, model.p), "errors": (rows, model.m), "weights": (rows,), "noise": (rows,), "learned": ()}


def unit_precision(model: Model, state: Floats, regressor_power: Floats) -> "Floats | scipy.sparse.csr_array":
    """Q for a strength of 1; sparse where the hierarchy is large."""
    prior = model.settings.prior
    if isinstance(prior, Prior):
        return prior.precision if np.ndim(prior.precision) else scipy.sparse.eye_array(model.p) * prior.precision
    mse = np.empty(model.k + model.m)
    mse[model.hierarchy.positions] = model.state.read(state, "base_mse")
    precision = weighted_gram(model.hierarchy._constraints, mse)
    if model.p == model.k:
        return precision
    return scipy.sparse.block_diag(
        [scipy.sparse.csr_array(precision), scipy.sparse.diags_array(regressor_power)], "csr"
    )


class WindowSolver:
    """One model's ring of rows, with K = X' W X and L = X' W Y never formed. The tick kernel calls it."""

    def __init__(self, model: Model, state: Floats) -> None:
        self._model, self._state = model, state
        self.rows = {name: np.zeros(shape) for name, shape in window_shapes(model).items()}

    def learn(self, inputs: Floats, errors: Floats, weight: float, noise: float) -> None:
        place = int(self.rows["learned"]) % len(self.rows["weights"])
        for name, value in (("inputs", inputs), ("errors", errors), ("weights", weight), ("noise", noise)):
            self.rows[name][place] = value
        self.rows["learned"] += 1

    def held(self) -> tuple[Floats, Floats, Floats, Floats]:
        """X, Y, each forgetting factor's row weights, and the row variances."""
        learned, window = int(self.rows["learned"]), len(self.rows["weights"])
        count = min(learned, window)
        age = (learned - 1 - np.arange(count)) % window
        weights = self._model.forgetting[:, None] ** age * self.rows["weights"][:count]
        return self.rows["inputs"][:count], self.rows["errors"][:count], weights, self.rows["noise"][:count]

    def data_weight(self) -> float:
        """1, or for MinT one less the shrinkage intensity."""
        if not self._model.mint:
            return 1.0
        inputs, errors, weights, _ = self.held()
        above = (self._model.hierarchy._fastest_matrix @ errors.T).T - inputs[:, : self._model.k]
        if not len(errors):
            return 0.0
        scaled = np.hstack([above, errors]) * np.sqrt(weights[-1])[:, None]
        return 1 - shrinkage_intensity(checked_residuals(scaled, self._model.hierarchy, center=False), weights[-1])

    def solve(
        self,
        inputs: Floats,
        absent: NDArray[np.bool_] | None,
        strengths: Floats,
        solutions: Floats,
        products: Floats,
        queued_inputs: Floats | None,
    ) -> float:
        """Fill each candidate's strength, z and [L'z | Hz]; return the weight of the data in its system."""
        model = self._model
        past, errors, factor_weights, noise = self.held()
        weights = np.repeat(factor_weights, len(strengths) // len(factor_weights), axis=0)
        data_weight = self.data_weight()
        if model.mint:
            strengths[:] = (1 - data_weight) * np.maximum(weights.sum(axis=1), 1)
        power = factor_weights[0] @ past[:, model.k :] ** 2 / (factor_weights[0].sum() or 1)
        precision = unit_precision(model, self._state, power)

        z = np.zeros((model.p, len(strengths)))
        scales = np.sqrt(data_weight * weights)
        if absent is None:
            z = factorise(precision, past.T).solve_each(inputs, strengths, scales)
        elif not absent.all():
            precision, kept = scipy.sparse.csr_array(precision), np.flatnonzero(~absent)
            z[kept] = factorise(precision[kept][:, kept], past.T[kept]).solve_each(inputs[kept], strengths, scales)
        loadings = weights * (past @ z).T
        solutions[:, : model.p] = z.T
        products[:, : model.m] = loadings @ errors
        products[:, model.padding.padded(model.m) :][:, : model.p] = (loadings * weights * noise) @ past
        if absent is not None and queued_inputs is not None:  # their expectation, given the inputs that exist
            expected = strengths * (precision @ z) + data_weight * (loadings @ past).T
            shares = model.state.read(self._state, "shares") if len(strengths) > 1 else np.ones(1)
            queued_inputs[absent] = (expected @ shares)[absent]
        return data_weight
