"""The Gaussian forecasts that batch methods give."""

from collections.abc import Callable
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from cohercast._checks import Floats, Integers, refuse_dense, whole_number
from cohercast.reconciliation.batch.rules import Flags, Rule, blocks
from cohercast.reconciliation.forecast import Forecast, Seed, gaussian, refuse_samples

if TYPE_CHECKING:
    from cohercast.reconciliation.batch.reconciler import BatchReconciler

_CLEARLY_NEGATIVE = 3  # standard deviations


def floored(mean: Floats, variance: Floats, never_negative: Flags | bool) -> Flags:
    """Series that have never been negative are taken to stay so, unless the forecast clearly says otherwise."""
    return never_negative & (mean >= -_CLEARLY_NEGATIVE * np.sqrt(variance))


def gaussian_quantile(mean: Floats, variance: Floats, q: float, at_least_zero: Flags | bool) -> Floats:
    values: Floats = mean + NormalDist().inv_cdf(q) * np.sqrt(variance)
    return np.maximum(values, 0, out=values, where=at_least_zero)


class BatchForecast(Forecast):
    """Gaussian forecasts whose spread is that of the reconciled residuals, worked out on first use."""

    __slots__ = ("_base", "_variance", "reconciler")

    def __init__(self, reconciler: "BatchReconciler", mean: Floats, base: Floats) -> None:
        self.reconciler, self.mean, self.skipped = reconciler, mean, None
        self.hierarchy, self._nonnegative = reconciler.hierarchy, reconciler.nonnegative
        # Kept only where the errors depend on it; otherwise any array of its shape will do.
        self._base = base.copy() if reconciler.rules[0].follows_base else mean
        self._variance: Floats | None = None

    def __getitem__(self, rows: Any) -> Forecast:
        mean, variance = self.mean[rows], self.variance[rows]
        floor = floored(mean, variance, self.reconciler.never_negative).reshape(-1, mean.shape[-1]).all(axis=0)
        return gaussian(self.hierarchy, mean, variance, np.asarray(floor | self.reconciler.nonnegative))

    @property
    def variance(self) -> Floats:
        known = self.reconciler.rules[0].has_errors
        return np.broadcast_to(self._variances() if known else np.nan, self.mean.shape)

    @property
    def degrees_of_freedom(self) -> Floats:
        return np.broadcast_to(np.inf, self.mean.shape)

    def covariance(self) -> Floats:
        """(nodes, nodes) where all rows share it; otherwise with the axes, such as horizons, that it varies along."""
        nodes, shape = self.mean.shape[-1], self._spread_shape()
        refuse_dense(f"the covariance of {nodes:,} nodes", int(np.prod(shape)) * nodes, "use variance or sample")

        def of_rule(rule: Rule, base: Floats) -> Floats:
            diagonal, factor, weight = rule.errors.compact()
            root = np.vstack([factor * weight**0.5, *([np.diag(np.sqrt(diagonal))] if diagonal.any() else [])])
            errors = self.hierarchy.aggregate(rule.leaf_errors(root[:, None], base))
            return np.asarray(errors.transpose(1, 2, 0) @ errors.transpose(1, 0, 2))

        return self._by_horizon(of_rule, axis=1).reshape(*shape, nodes)

    def bootstrap(self, n: int, block: int | None = None, rng: Seed = None) -> Floats:
        """`n` coherent sample paths, (n, ..., nodes), from whole rows of the reconciled residuals.

        Whole rows keep the dependence between nodes, and between horizons if the residuals have them. If not, runs
        of `block` consecutive rows do: by default as many as there are horizons (the axis before the nodes).
        """
        refuse_samples(n, self.mean)
        residuals = [rule.residuals for rule in self.reconciler.rules if rule.residuals is not None]
        if not residuals:
            raise ValueError("a bootstrap needs residuals; pass residuals= when reconciling")
        generator = np.random.default_rng(rng)
        if not self.reconciler.horizons:
            drawn = _runs(generator, len(residuals[0].rows), (n, *self.mean.shape[:-1]), block)
        elif block is None:
            places = [np.arange(len(part.rows)) if part.places is None else part.places for part in residuals]
            drawn = _same_rows(generator, places, (n, *self.mean.shape[:-2]))
        else:
            raise ValueError("block is for residuals without horizons; with them, each row is a whole path already")
        picks = iter(np.moveaxis(drawn.reshape(n, len(self._rows()), len(residuals)), -1, 0))

        def of_rule(rule: Rule, base: Floats) -> Floats:
            _, rows, weight = rule.errors
            return rule.leaf_errors(rows[next(picks)] * (weight * len(rows)) ** 0.5, base)

        return self._coherent(self._leaves_plus(self._by_horizon(of_rule, axis=2)))

    def _quantile(self, q: float) -> Floats:
        variance = self._variances()
        return gaussian_quantile(self.mean, variance, q, floored(self.mean, variance, self.reconciler.never_negative))

    def _sample_leaves(self, count: int, rng: np.random.Generator) -> Floats:
        def of_rule(rule: Rule, base: Floats) -> Floats:
            diagonal, factor, weight = rule.errors.compact()
            draws = np.empty((count, len(base), len(self.hierarchy.leaf_positions)))
            for block in blocks(count, base.size, fewest=1):
                shape = draws[block].shape[:2]
                errors = rng.standard_normal((shape[0] * shape[1], len(factor))) * weight**0.5 @ factor
                if diagonal.any():
                    errors += rng.standard_normal(errors.shape) * np.sqrt(diagonal)
                draws[block] = rule.leaf_errors(errors.reshape(*shape, len(diagonal)), base)
            return draws

        return self._leaves_plus(self._by_horizon(of_rule, axis=2))

    def _variances(self) -> Floats:
        if self._variance is None:
            self._variance = self._by_horizon(lambda rule, base: rule.variances(base), axis=1).reshape(
                self._spread_shape()
            )
        return self._variance

    def _spread_shape(self) -> tuple[int, ...]:
        """The last axes of the mean, along which the variance differs."""
        shared = (*self.reconciler.horizons, self.mean.shape[-1])
        return self.mean.shape if self.reconciler.rules[0].follows_base else shared

    def _rows(self) -> Floats:
        return self._base.reshape(-1, len(self.reconciler.rules), self.mean.shape[-1])

    def _by_horizon(self, of_rule: Callable[[Rule, Floats], Floats], axis: int) -> Floats:
        """What each horizon's rule makes of its base forecasts, stacked along a new axis."""
        parts = [of_rule(rule, self._rows()[:, j]) for j, rule in enumerate(self.reconciler.rules)]
        return np.expand_dims(parts[0], axis) if len(parts) == 1 else np.stack(parts, axis)

    def _leaves_plus(self, errors: Floats) -> Floats:
        leaves = self._leaves_of(self.mean)
        return leaves + errors.reshape(len(errors), *leaves.shape)


def _runs(rng: np.random.Generator, rows: int, shape: tuple[int, ...], block: int | None) -> Integers:
    """Rows in runs along the last axis. Runs wrap around, so that every row is as likely."""
    horizons = shape[-1] if len(shape) > 1 else 1
    block = max(1, min(horizons, rows)) if block is None else whole_number("block", block, most=rows)
    run, offset = np.divmod(np.arange(horizons), block)
    starts = rng.integers(0, rows, (shape[0], *shape[1:-1], -(-horizons // block)))
    return np.asarray((starts[..., run] + offset) % rows)


def _same_rows(rng: np.random.Generator, places: list[Integers], shape: tuple[int, ...]) -> Integers:
    """(*shape, horizons): each horizon's index of one row for all, or of another row if it lacks that one."""
    wanted, picks = rng.choice(np.unique(np.concatenate(places)), shape), []
    for own in places:
        index = np.minimum(np.searchsorted(own, wanted), len(own) - 1)
        picks.append(np.where(own[index] == wanted, index, rng.integers(0, len(own), shape)))
    return np.stack(picks, axis=-1)
