"""From the reconciled forecasts' past residuals to a further correction."""

import numpy as np

from tests.reference.learners import level_weights, over


class Feedback:
    def __init__(self, agg, level, season, rule):
        self.agg, self.level, self.rule = agg, level, rule
        self.mse, self.rows, self.latest, self.recent, self.before_latest = np.zeros((5, len(level)))
        self.same_phase, self.usual_at_phase = np.zeros((2, season, len(level)))
        self.outcome, self.answered_at, self.usual_age = np.full(agg.shape[1], np.nan), 0, 0
        self.gram, self.cross, self.coefficients = np.zeros((6, 6)), np.zeros(6), np.zeros(6)
        self.gram_rows = self.paid = self.spent = self.noise = self.overlap = 0

    def summed(self, leaves):
        return np.r_[self.agg @ leaves, leaves]

    def size(self, values):
        return level_weights(self.level, self.mse) @ values**2

    def take_outcome(self, row, clock, leaf_errors, known, lesson, overlap):
        """`leaf_errors` has NaN for a gap."""
        rule, phase = self.rule, row.clock % len(self.same_phase)
        residual = self.summed(np.nan_to_num(leaf_errors - row.reconciled)) * np.sqrt(known)
        shrunk = residual * np.sqrt(rule.largest_size / max(self.size(residual), rule.largest_size))
        if lesson is not None:
            self.rows = np.where(known > 0, rule.scale_forgetting * lesson.decay * self.rows + 1, self.rows)
            self.mse = self.mse + over(known > 0, self.rows) * (shrunk**2 - self.mse)
            self.learn(row, residual, level_weights(self.level, self.mse) * (known > 0), lesson.decay, overlap)
        self.latest, self.before_latest = shrunk, self.same_phase[phase].copy()
        self.recent = self.recent + rule.recent_gain * (shrunk - self.recent)
        self.same_phase[phase] = shrunk
        self.usual_at_phase[phase] += rule.phase_gain * (shrunk - self.usual_at_phase[phase])
        self.outcome, self.answered_at = row.base[len(self.agg) :] + leaf_errors, clock

    def learn(self, row, residual, weights, decay, overlap):
        rule, decay = self.rule, self.rule.forgetting * decay
        largest = max(rule.largest_size, weights @ residual**2, (row.summaries**2 @ weights).max())
        weights = weights * rule.largest_size / largest
        self.gram = decay * self.gram + row.summaries * weights @ row.summaries.T
        self.cross, self.gram_rows = decay * self.cross + row.summaries * weights @ residual, decay * self.gram_rows + 1
        self.paid = decay * self.paid + weights @ (row.proposal * residual)
        self.spent = decay * self.spent + weights @ row.proposal**2
        self.noise = decay**2 * self.noise + (weights @ (residual**2 - (residual - row.proposal) ** 2) / 2) ** 2
        self.usual_age += rule.phase_gain * (row.age - self.usual_age)
        self.overlap = max(overlap, rule.scale_forgetting * self.overlap)
        system = self.gram + np.diag(self.gram.diagonal() * rule.strength * self.overlap / self.gram_rows + 1e-9)
        self.coefficients = np.linalg.solve(np.tril(system), self.cross - np.triu(system, 1) @ self.coefficients)

    def corrected(self, row):
        rule, k, phase = self.rule, len(self.agg), row.clock % len(self.same_phase)
        limit, age = rule.largest_change * np.sqrt(self.mse[k:]), row.clock - self.answered_at
        change = self.summed(np.nan_to_num(self.outcome - row.base[k:] - row.correction).clip(-limit, limit))
        summaries = self.latest, self.recent, self.before_latest, self.same_phase[phase], self.usual_at_phase[phase]
        row.summaries = np.array([*summaries, change]) * min((1 + self.usual_age) / (1 + age), 1) ** 2
        row.reconciled, row.proposal = row.correction, self.coefficients @ row.summaries
        row.age = min(age, 2 * self.usual_age + 1)
        earnings = self.paid - rule.doubt * (1 + rule.few_rows / max(self.gram_rows, 1)) * np.sqrt(
            self.noise * self.overlap
        )
        if earnings <= 0:
            return row.correction
        at_risk = self.overlap * self.size(row.proposal)
        return row.correction + min(1, earnings / max(self.spent, at_risk / rule.stake)) * row.proposal[k:]
