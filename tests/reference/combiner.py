"""From several models' base forecasts to one."""

from types import SimpleNamespace

import numpy as np

from tests.reference.learners import level_weights, over, stacking_step


def middles(values):
    """The lower and the upper median of each column, without its NaN."""
    ranked, count = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0)
    return (np.take_along_axis(ranked, rank[None], axis=0)[0] for rank in ((count - 1) // 2, count // 2))


class Combiner:
    def __init__(self, level, models, rule):
        self.level, self.rule, self.counts = level, rule, np.bincount(level)
        self.mse, self.rows, self.outcome = *np.zeros((2, len(level))), np.full(len(level), np.nan)
        self.gram, self.scores = np.zeros((len(self.counts), models, models)), np.zeros((len(self.counts), models))
        self.weights, self.standing = np.full(self.scores.shape, 1 / models), np.ones(models)
        self.noise = np.zeros(self.scores.shape)

    def within(self, squares, usual):
        """For each model, the limit over its squares' multiple of the usual ones; at most 1."""
        weights = level_weights(self.level, usual)
        allowed = self.rule.farthest * (~np.isnan(squares) @ (weights * usual))
        return over(allowed, np.nan_to_num(squares) @ weights, 1.0).clip(1e-10, 1)

    def mix(self, forecasts):
        (low, high), count = middles(forecasts), (~np.isnan(forecasts)).sum(axis=0)
        squares = (forecasts - np.where(np.isnan(self.outcome), (low + high) / 2, self.outcome.clip(low, high))) ** 2
        low, high = middles(squares)
        usual = np.fmax(np.where(count > 2, high, low), self.mse / np.maximum(count - 1, 1) ** 2)
        trust = (self.within(squares, usual) * self.standing) ** 4
        shares = np.where(np.isnan(forecasts), 0, self.weights[self.level].T * trust[:, None])
        mixed = over((shares * np.nan_to_num(forecasts)).sum(axis=0), shares.sum(axis=0), np.nan)
        return SimpleNamespace(forecasts=forecasts, mixed=mixed)

    def learn(self, row, outcome, overlap):
        """`outcome` has NaN for a gap."""
        rule, error, self.outcome = self.rule, outcome - row.mixed, outcome
        squares = (outcome - row.forecasts) ** 2
        self.standing = self.within(squares, np.fmax(np.fmin.reduce(squares), self.mse))
        squares = np.nan_to_num(error) ** 2
        squares = np.where(self.mse > 0, np.minimum(squares, rule.largest_square * self.mse), squares)
        self.rows = np.where(squares > 0, rule.scale_forgetting * self.rows + 1, self.rows)
        self.mse = self.mse + over(squares > 0, self.rows) * (squares - self.mse)
        errors = np.nan_to_num(outcome - np.where(np.isnan(row.forecasts), row.mixed, row.forecasts))
        losses = np.array([errors * (self.level == i) @ errors.T for i in range(len(self.counts))])
        scales = np.maximum(np.bincount(self.level, self.mse), np.einsum("icc->ic", losses).max(1) / rule.largest_loss)
        losses *= over(1, scales)[:, None, None]
        pooled = np.average(losses, axis=0, weights=np.sqrt(self.counts))
        losses = rule.rate / overlap * (rule.pooling * pooled + (1 - rule.pooling) * losses)
        self.gram = rule.forgetting * self.gram + losses
        self.noise = rule.forgetting**2 * self.noise + overlap * leads(losses) ** 2
        own = np.einsum("icc->ic", self.gram)
        evidence = max(
            (leads(self.gram) ** 2 / (rule.doubt * self.noise + 1e-9)).max(),
            (own.max(axis=1) / (rule.clear_ratio * own.min(axis=1) + 1e-9)).max(),
        )
        for i, gram in enumerate(np.clip(evidence - 1, 0, 1) * self.gram):
            self.scores[i] = stacking_step(gram, self.weights[i], self.scores[i], rule.lowest_score, rule.largest_rise)
        self.weights = np.exp(self.scores) / np.exp(self.scores).sum(axis=1, keepdims=True)


def leads(grams):
    """How fast each level's loss rises as equal weights move toward each model."""
    return grams.sum(axis=2) - grams.sum(axis=2).mean(axis=1, keepdims=True)
