"""From residuals to distributions."""

from types import SimpleNamespace

import numpy as np
import scipy.special

from tests.reference.learners import over

PROBABILITIES = np.array([0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975, 0.995])


class Plain:
    def __init__(self, agg, level, settings, rule):
        self.rule, self.lowest = rule, 0 if settings.nonnegative else -np.inf
        self.variance, self.rows = np.zeros((2, len(level)))

    def watch(self, leaves):
        pass

    def learn(self, row, residuals, known, pending, weight):
        self.rows = np.where(known > 0, self.rule.forgetting * self.rows + 1, self.rows)
        self.variance += over(known > 0, self.rows) * (residuals**2 / row.inflation - self.variance)

    def issue(self, row, base, quantiles):
        variance = np.where(self.rows > 0, row.inflation * self.variance, np.nan) + 0 * row.mean
        return SimpleNamespace(
            variance=variance,
            quantile=lambda p: np.maximum(row.mean + scipy.special.ndtri(p) * np.sqrt(variance), self.lowest),
        )


def rough_log2(values):
    mantissa, exponent = np.frexp(values)
    return exponent + 2 * mantissa - 2


def rough_exp2(values):
    return 2 ** np.floor(values) * (1 + values - np.floor(values))


def t4_quantile(p):
    """SciPy's own is not exact at every version."""
    root = np.sqrt(4 * p * (1 - p))
    return 2 * np.sign(p - 0.5) * np.sqrt(np.maximum(np.cos(np.arccos(root) / 3) / root - 1, 0))


class Conformal:
    def __init__(self, agg, level, settings, rule):
        self.agg, self.level, self.rule, self.settings = agg, level, rule, settings
        self.season, nodes, levels = settings.season or 1, len(level), level.max() + 1
        self.usual, self.recent, self.size, self.rows, self.drift = np.zeros((5, nodes))
        self.phases, self.phase_rows = np.ones((self.season, nodes)), np.zeros(self.season)
        self.gap_ratio, self.gap_rows, self.lowest_seen = np.ones(nodes), 0, np.full(agg.shape[1], np.nan)
        self.terms, self.information = np.array(rule.first_terms, float), np.zeros(4)
        self.knots = np.tile(t4_quantile(PROBABILITIES), (levels, 1))
        self.shortfall = np.zeros(levels)
        self.widening, self.moment_weight = np.ones((2, levels))
        self.second_moment, self.knot_rows = np.full(levels, 2.0), np.zeros(levels)

    def watch(self, leaves):
        self.lowest_seen = np.fmin(self.lowest_seen, leaves)

    def log_ratio(self, values, usual):
        ratio = (over(np.nan_to_num(values), usual, 1.0) + self.rule.ratio_floor) / (1 + self.rule.ratio_floor)
        return rough_log2(np.minimum(ratio, self.rule.largest_ratio))

    def features(self, row):
        phase = self.phases[row.clock % self.season]
        return np.array([row.recent, self.log_ratio(abs(row.mean), self.size), self.log_ratio(phase, 1)])

    def blend(self, own, stated):
        return np.where(np.isnan(stated), own, np.where(np.isnan(own), stated, own + self.terms[3] * (stated - own)))

    def issue(self, row, base, quantiles):
        rule, level = self.rule, self.level
        count, total, sizes = (np.bincount(level, values)[level] for values in (self.rows > 0, self.usual, self.size))
        size, lean = np.where(self.size > 0, self.size, abs(row.mean)), np.maximum(1 - self.rows / rule.pooled_rows, 0)
        share = np.where(sizes > 0, over(size, sizes) + over(rule.ratio_floor**2, count), over(1, count, np.nan))
        usual = (self.rows * self.usual + lean * total * share) / (self.rows + lean)
        row.recent = self.log_ratio(self.recent, self.usual)
        row.scale = usual * rough_exp2(self.terms[:3] @ self.features(row)) * np.sqrt(row.row_variance)
        row.scale *= (1 + rule.few_rows / np.maximum(self.rows, 1)) * (self.gap_ratio if row.unusual else 1)

        sides = []
        for sign in (-1, 1):
            own = [
                (sign * (values - base), sign * t4_quantile(p))
                for p, values in quantiles.items()
                if sign * (p - 0.5) > 0
            ]
            reach, expected = sum(np.nan_to_num(d) for d, _ in own), sum(z * ~np.isnan(d) for d, z in own)
            sides.append(np.maximum(over(reach + np.zeros(len(base)), expected, np.nan), 0))
        row.stated = np.where(np.isnan(sides), sides[::-1], sides)
        below, above = self.blend(row.scale, row.stated) + 0 * row.mean
        doubtful = ~(self.lowest_seen >= 0)
        signed = np.r_[(self.agg != 0) @ doubtful | (self.agg < 0).any(axis=1), doubtful]
        lowest, knots = (
            np.where(signed & (not self.settings.nonnegative), -np.inf, 0),
            self.knots * self.widening[:, None],
        )

        def quantile(p):
            z = np.array([np.interp(t4_quantile(p), t4_quantile(PROBABILITIES), own) for own in knots])[level]
            return np.maximum(row.mean + z * np.where(z < 0, below, above), lowest)

        return SimpleNamespace(variance=(below**2 + above**2) / 2 * self.second_moment[level], quantile=quantile)

    def learn(self, row, residuals, known, pending, weight):
        rule, overlap, trust = self.rule, max(pending, 1), min(weight / self.rule.outlier_weight, 1)
        residuals = np.where(abs(residuals) < 1e-14 * abs(row.mean), 0, residuals)
        stated = np.where(residuals > 0, row.stated[1], row.stated[0])
        scale = self.blend(row.scale, stated)
        z = np.where(residuals != 0, over(residuals, scale, np.nan), np.nan)
        counts = ~np.isnan(z + row.scale)
        miss = np.where(counts, np.minimum(abs(z), rule.largest_miss) - 1, 0)
        own_share = np.where(np.isnan(stated), 1, over((1 - self.terms[3]) * row.scale, scale))
        features = np.vstack(
            [own_share * self.features(row), np.nan_to_num(over(stated - row.scale, scale)).clip(-3, 3)]
        )
        features, shares = np.where(counts, features, 0), trust / np.bincount(self.level)[self.level] / overlap
        self.information = rule.term_forgetting * self.information + features**2 @ shares
        self.terms += rule.term_gain * features @ (shares * miss) / (self.information + rule.term_information)
        self.terms = np.clip(self.terms, 0, [rule.largest_power] * 3 + [rule.largest_share])
        self.drift += counts * rule.drift_gain / np.sqrt(overlap) * (miss - self.drift)

        sizes = abs(residuals) / np.sqrt(row.row_variance)
        if row.unusual:
            self.gap_rows += 1
            sizes = sizes / self.gap_ratio
            self.gap_ratio = np.maximum(self.gap_ratio * (1 + self.gain(self.gap_rows) * miss), 1)
        weights = np.minimum(over(scale, self.usual, np.inf) ** 2, rule.largest_moment_weight)
        self.learn_nodes(row, sizes, known, trust)
        for level in np.unique(self.level[~np.isnan(z)]):
            own = (self.level == level) & ~np.isnan(z)
            self.learn_level(level, z[own], weights[own], overlap, trust)

    def gain(self, rows):
        return max(1 / (rows + 3), self.rule.phase_gain)

    def learn_nodes(self, row, sizes, known, trust):
        rule, past, learns = self.rule, self.rows * (self.usual > 0), sizes > 0
        limit = rule.largest_residual * np.maximum(self.usual, self.recent)
        sizes = np.where(past > 0, np.minimum(sizes, limit), sizes)
        if self.season > 1:
            self.phase_rows[phase := row.clock % self.season] += 1
            ratio = np.minimum(over(sizes, self.usual), rule.largest_phase * np.maximum(self.phases[phase], 1))
            steady = learns & (past > 0) & (abs(self.drift) < rule.largest_drift)
            self.phases[phase] += steady * trust * self.gain(self.phase_rows[phase]) * (ratio - self.phases[phase])
        rows = np.where(abs(self.drift) > rule.largest_drift, rule.catch_up, rule.forgetting) * past + trust
        self.rows = np.where(learns, rows, self.rows + (self.usual == 0) * np.minimum(known, 1))
        self.usual = self.usual + learns * trust / rows * (sizes - self.usual)
        self.recent = self.recent + learns * np.maximum(trust / rows, rule.recent_gain) * (sizes - self.recent)
        gain = np.where(self.size > 0, trust / rows, 1)
        self.size = np.where(learns, self.size + gain * (abs(row.mean) - self.size), self.size)

    def learn_level(self, level, z, weights, overlap, trust):
        rule, knots, moment, p = self.rule, self.knots[level], self.second_moment[level], PROBABILITIES
        self.knot_rows[level] += 1
        gain = 1 / (self.knot_rows[level] + rule.step_rows)
        squares, share = np.minimum(z**2, rule.largest_square * moment), trust * max(gain, 1 - rule.forgetting)
        total = (1 - share) * self.moment_weight[level] * moment + share * (weights * squares).mean()
        self.moment_weight[level] += share * (weights.mean() - self.moment_weight[level])
        self.second_moment[level] = total / self.moment_weight[level]
        excess = (np.mean((z <= knots[2]) | (z > knots[-3])) - 0.1) * max(1 - rule.few_nodes / len(z), 0)
        self.shortfall[level] += max(gain, 1 - rule.forgetting) * (excess - self.shortfall[level])
        self.widening[level] = 1 + rule.margin * np.sqrt(gain * overlap)
        self.widening[level] += rule.shortfall_margin * max(self.shortfall[level], 0)
        step = max(rule.first_step * np.sqrt(gain), rule.least_step) / np.sqrt(overlap * p * (1 - p))
        self.knots[level] = np.sort(knots + step * np.maximum(abs(knots), 1) * (p - (z[:, None] <= knots).mean(axis=0)))


CALIBRATORS = {"calibrated": Conformal, "plain": Plain}
