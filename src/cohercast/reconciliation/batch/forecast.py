"""The Gaussian forecasts that batch methods give."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cohercast._checks import Floats, Integers, refuse_dense, whole_number
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.absent import Flags
from cohercast.reconciliation.batch.bounds import Bounds
from cohercast.reconciliation.batch.rules import Rule, blocks
from cohercast.reconciliation.forecast import Forecast, Seed, refuse_samples

if TYPE_CHECKING:
    from cohercast.reconciliation.batch.reconciler import BatchReconciler

_CLEARLY_NEGATIVE = 3  # standard deviations


def floored(mean: Floats, variance: Floats, never_negative: Flags | bool) -> Flags:
    """Series that have never been negative are taken to stay so, unless the forecast clearly says otherwise."""
    return never_negative & (mean >= -_CLEARLY_NEGATIVE * np.sqrt(variance))


def gaussian_quantile(
    mean: Floats, variance: Floats, q: float, at_least_zero: Flags | bool, bounds: Bounds | None
) -> Floats:
    values: Floats = mean + NormalDist().inv_cdf(q) * np.sqrt(variance)
    np.maximum(values, 0, out=values, where=at_least_zero)
    return values if bounds is None else bounds.clip(values)


class MissingPattern(NamedTuple):
    """Rows of one horizon that lack forecasts of the same nodes."""

    rows: slice | Integers
    horizon: int
    absent: Flags | None


class Marginals(Forecast):
    """A Gaussian for each forecast and node, without their dependence."""

    __slots__ = ("_bounds", "_floor", "_variance")

    def __init__(
        self, hierarchy: Hierarchy, mean: Floats, variance: Floats, floor: Flags | bool, bounds: Bounds | None
    ) -> None:
        self.hierarchy, self.mean, self.skipped, self._nonnegative = hierarchy, mean, None, False
        self._variance, self._floor, self._bounds = variance, np.broadcast_to(floor, mean.shape), bounds

    def __getitem__(self, rows: Any) -> Forecast:
        return Marginals(self.hierarchy, self.mean[rows], self._variance[rows], self._floor[rows], self._bounds)

    @property
    def variance(self) -> Floats:
        return self._variance

    @property
    def degrees_of_freedom(self) -> Floats:
        return np.broadcast_to(np.inf, self.mean.shape)

    def covariance(self) -> Floats:
        raise ValueError("covariances and samples belong to a whole result of reconcile; take them first, then index")

    def _quantile(self, q: float) -> Floats:
        return gaussian_quantile(self.mean, self._variance, q, self._floor, self._bounds)

    def _sample_leaves(self, count: int, rng: np.random.Generator) -> Floats:
        return self.covariance()


class BatchForecast(Forecast):
    """Gaussian forecasts whose spread is that of the reconciled residuals, worked out on first use."""

    __slots__ = ("_base", "_parts", "_variance", "reconciler")

    def __init__(self, reconciler: BatchReconciler, mean: Floats, base: Floats, parts: list[MissingPattern]) -> None:
        self.reconciler, self.mean, self.skipped, self._parts = reconciler, mean, None, parts
        self.hierarchy, self._nonnegative = reconciler.hierarchy, reconciler.nonnegative
        # Kept only where the errors depend on it; otherwise any array of its shape will do.
        self._base = base.copy() if reconciler.rules[0].follows_base else mean
        self._variance: Floats | None = None

    def __getitem__(self, rows: Any) -> Forecast:
        mean, variance = self.mean[rows], self.variance[rows]
        floor = floored(mean, variance, self.reconciler.never_negative) | self.reconciler.nonnegative
        return Marginals(self.hierarchy, mean, variance, floor, self.reconciler.bounds)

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

        def of_rule(rule: Rule, base: Floats, _: MissingPattern) -> Floats:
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
        picks = drawn.reshape(n, len(self._rows()), len(residuals))

        def of_rule(rule: Rule, base: Floats, part: MissingPattern) -> Floats:
            _, rows, weight = rule.errors
            return rule.leaf_errors(rows[picks[:, part.rows, part.horizon]] * (weight * len(rows)) ** 0.5, base)

        return self._coherent(self._leaves_plus(self._by_horizon(of_rule, axis=2)))

    def grown(self, factors: Floats) -> Floats:
        """The variances further ahead: errors grow by these factors, but for the part that is known to last."""
        lasting = self.reconciler.rules[0].lasting_error() ** 2
        return np.asarray(self.variance + np.maximum(self.variance - lasting, 0) * (factors - 1))

    def _quantile(self, q: float) -> Floats:
        variance = self._variances()
        floor = floored(self.mean, variance, self.reconciler.never_negative)
        return gaussian_quantile(self.mean, variance, q, floor, self.reconciler.bounds)

    def _coherent(self, leaves: Floats) -> Floats:
        bounds = self.reconciler.bounds
        return super()._coherent(leaves if bounds is None else bounds.of(self.hierarchy.leaf_positions).clip(leaves))

    def _sample_leaves(self, count: int, rng: np.random.Generator) -> Floats:
        def of_rule(rule: Rule, base: Floats, _: MissingPattern) -> Floats:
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
            self._variance = self._by_horizon(lambda rule, base, _: rule.variances(base), axis=1).reshape(
                self._spread_shape()
            )
        return self._variance

    def _spread_shape(self) -> tuple[int, ...]:
        """The last axes of the mean, along which the variance differs."""
        shared = (*self.reconciler.horizons, self.mean.shape[-1])
        rules = self.reconciler.rules
        return self.mean.shape if rules[0].follows_base or len(self._parts) > len(rules) else shared

    def _rows(self) -> Floats:
        return self._base.reshape(-1, len(self.reconciler.rules), self.mean.shape[-1])

    def _by_horizon(self, of_rule: Callable[[Rule, Floats, MissingPattern], Floats], axis: int) -> Floats:
        """What each part's rule makes of its base forecasts, with horizons on a new axis after that of the rows."""
        rules, base = self.reconciler.rules, self._rows()
        made = (of_rule(rules[p.horizon].without(p.absent), base[p.rows, p.horizon], p) for p in self._parts)
        if len(self._parts) == len(rules):
            return np.expand_dims(next(made), axis) if len(rules) == 1 else np.stack(list(made), axis)
        first = next(made)
        result = np.empty((*first.shape[: axis - 1], *base.shape[:2], *first.shape[axis:]))
        for part, values in zip(self._parts, chain([first], made), strict=True):
            result[(*[slice(None)] * (axis - 1), part.rows, part.horizon)] = values
        return result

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
