"""From base errors to the leaves' correction."""

from types import SimpleNamespace

import numpy as np
import scipy.optimize

import cohercast as cc


def over(top, bottom, otherwise=0.0):
    top, bottom = np.broadcast_arrays(top, bottom)
    return np.divide(top, bottom, out=np.full(top.shape, otherwise), where=bottom > 0)


def level_weights(level, mse):
    totals = np.bincount(level, mse)
    return over(1 / len(totals), totals)[level]


def top_down(agg, variances):
    ones = np.ones(agg.shape[1])
    return np.sqrt(variances * np.r_[(agg**2).sum(axis=1), ones]) / np.r_[(agg != 0).sum(axis=1), ones]


class EqualRows:
    def __init__(self, agg, level, rule):
        self.agg, self.level, self.rule = agg, level, rule
        self.mse, self.rows = np.zeros((2, len(level)))

    def learn(self, row, error, known, pending):
        self.average(error, 1.0 * known, 1)
        return SimpleNamespace(target=error, weight=1, decay=1)

    def average(self, error, weights, decay):
        self.rows = np.where(weights > 0, self.rule.forgetting * decay * self.rows + weights, self.rows)
        gain = over(weights, self.rows)
        self.mse = self.mse + gain * (error**2 - self.mse)
        return gain

    def past_errors(self):
        return self.mse

    def variances(self, row):
        return [self.mse]


class Guard(EqualRows):
    def __init__(self, agg, level, rule):
        super().__init__(agg, level, rule)
        self.calm = 0
        self.size, self.seen, self.streak, self.peak, self.tolerance = np.zeros(len(level)), 0, 0, 0, 1

    def node_weights(self):
        return level_weights(self.level, self.mse)

    def learn(self, row, error, known, pending):
        if not error.any():
            return None
        rule, node_weights = self.rule, self.node_weights()
        surprise = float(over(node_weights @ error**2, node_weights @ (known * self.mse), 1.0))
        limit = rule.largest_surprise * self.tolerance
        weight, decay = rule.largest_surprise / surprise if surprise > limit else 1, 1
        comes_back = not self.streak and surprise * rule.recurrence > self.peak
        if comes_back and min(surprise, self.peak) > max(rule.outlier, limit):
            self.tolerance *= rule.recurrence
        self.streak = self.streak + 1 if surprise > limit else 0
        self.peak, self.tolerance = max(rule.forgetting * self.peak, surprise), max(rule.forgetting * self.tolerance, 1)
        self.calm = self.calm + 1 if 0 < surprise < rule.smallest_surprise else 0
        if self.calm:
            decay = (surprise / rule.smallest_surprise) ** (1 / max(self.seen - self.calm, 1))
        else:
            decay = rule.changed_decay if self.streak > rule.patience + pending else 1
            self.seen = decay * self.seen + 1

        reach = rule.largest_node_error * np.sqrt(self.mse * max(surprise / rule.largest_surprise, 1))
        target = np.where(reach > 0, np.clip(error, -reach, reach), error)
        gain, squares = self.average(target, weight * known, decay), np.where(known, row.base**2, self.size)
        self.size = np.where(self.size > 0, self.size + gain * (squares - self.size), squares)
        return SimpleNamespace(target=target, weight=weight, decay=decay)

    def past_errors(self, guess=None):
        k, m = self.agg.shape
        leaves = self.mse[k:] if guess is None else np.full(m, guess)
        return np.r_[np.where(self.rows[:k] > 0, self.mse[:k], self.agg**2 @ leaves), leaves]

    def variances(self, row):
        """By past errors, top-down, and by size."""
        k, floor = len(self.agg), self.rule.size_floor
        mse = self.past_errors(None if self.seen else 1e6 * row.inputs[:k] @ row.inputs[:k])
        ratio = np.nan_to_num(np.sqrt(over(row.base**2, self.size, 1.0)), nan=1)
        sized = mse * np.minimum((ratio + floor) / (1 + floor), self.rule.largest_size) ** 2
        return [mse, top_down(self.agg, sized), sized]


class Ridges:
    """Keeps every row, and forms K, L and H from them; so it is the twin of the window too."""

    def __init__(self, agg, settings, rule, holding):
        self.agg, self.settings, self.rule, self.holding = agg, settings, rule, holding
        self.held, self.age = None, 0
        self.forgetting = np.resize(rule.forgetting, len(rule.strength))
        self.rows, self.weights = np.zeros(0), np.zeros((len(rule.strength), 0))

    def learn(self, row, lesson, missing, leaf_mse):
        reach = np.where(leaf_mse > 0, self.rule.largest_imputed * np.sqrt(leaf_mse), np.inf)
        errors = np.where(missing, np.clip(row.candidates[0], -reach, reach), lesson.target[len(self.agg) :])
        new = np.r_[row.row_variance, row.inputs, errors]
        self.rows = np.vstack([self.rows.reshape(-1, len(new)), new])
        past = self.weights * self.forgetting[:, None] * lesson.decay
        self.weights = np.column_stack([past, np.full(len(past), lesson.weight)])
        if self.settings.window:
            self.rows, self.weights = self.rows[-self.settings.window :], self.weights[:, -self.settings.window :]

    def present_prior(self, variances, overlap):
        """D, the regressors' mean squares, and each ridge's strength."""
        k, m = self.agg.shape
        squares = self.rows[..., 1 + k : -m] ** 2
        power = over(self.weights[0] @ squares, self.weights[0].sum())
        return variances, power, np.where(self.rule.grows, np.sqrt(overlap), 1) * self.rule.strength

    def hold_prior(self, variances, overlap, decay):
        if (rule := self.holding) is None:
            return
        present, self.age = self.present_prior(variances, overlap), self.age + 1
        if self.held and self.age <= min(rule.most_rows, rule.share_of_rows * self.weights[0].sum()):
            self.held = *self.held[:2], self.held[2] * self.forgetting * decay
            factors = rule.variance_factor, rule.variance_factor, rule.strength_factor
            pairs = zip(self.held, present, factors, strict=True)
            if all((np.maximum(a - f * b, b - f * a) <= 1e-18 * np.sum(b)).all() for a, b, f in pairs):
                return
        self.held, self.age = present, 1

    def propose(self, row, variances, overlap):
        (k, m), x, prior = self.agg.shape, row.inputs.copy(), self.settings.prior
        noise, inputs, errors = np.split(np.reshape(self.rows, (-1, 1 + len(x) + m)), [1, 1 + len(x)], axis=1)
        past_errors, power, strengths = self.held or self.present_prior(variances[0], overlap)
        power = np.broadcast_to(power, len(x) - k)

        def prior_of(variances, power):
            precision, pull = np.diag(np.r_[variances[:k], power]), np.zeros((len(x), m))
            pull[:k] = self.agg * variances[k:]
            precision[:k, :k] += pull[:k] @ self.agg.T
            return precision, pull

        precision, pull = prior_of(past_errors, power)
        if isinstance(prior, cc.Prior):
            precision = np.dot(prior.precision, np.eye(len(x)))
            pull = precision @ np.broadcast_to(prior.mean, pull.shape)
        elif prior == "bottom_up":
            pull = 0 * pull
        systems = [(w, s, precision, pull) for w, s in zip(self.weights, strengths, strict=True)]
        systems += [(0 * self.weights[0], 1, *prior_of(each, 0 * power)) for each in variances[1:]]
        results = []
        for weights, strength, precision, pull in systems[: 2 if isinstance(prior, cc.Prior) else 4]:
            matrix, z = inputs.T * weights @ inputs + strength * precision, np.zeros(len(x))
            used = ~row.absent & (matrix.diagonal() > self.rule.idle * x**2)
            z[used] = np.linalg.solve(matrix[used][:, used], x[used])
            if not results:
                row.inputs = np.where(row.absent, matrix @ z, x)
            loadings = weights * (inputs @ z)
            distance = z @ x * (weights.sum() + strength) / len(x)
            results.append((loadings @ errors + strength * z @ pull, loadings**2 @ noise[:, 0], distance))
        row.candidates, row.leverages, row.distances = map(np.array, zip(*results, strict=True))


def stacking_step(gram, weights, scores, lowest, largest_rise=np.inf):
    curvature = max(weights @ gram.diagonal() - weights @ gram @ weights, 0)
    moves = -(2 * gram @ weights + scores) / (1 + 2 * curvature)
    scores = scores + np.minimum(moves - weights @ moves, largest_rise)
    return np.maximum(scores - scores.max(), lowest)


class Stack:
    def __init__(self, agg, rule):
        self.agg, self.rule, self.prior = agg, rule, np.array(rule.prior, float)
        self.gram, self.scores = np.zeros((len(self.prior),) * 2), np.zeros(len(self.prior))

    @property
    def weights(self):
        return self.prior * np.exp(self.scores) / (self.prior @ np.exp(self.scores))

    def trust(self, row):
        trust = np.full(len(self.prior), self.rule.farthest / max(row.distances[0], self.rule.farthest))
        trust[1] *= np.sqrt(self.rule.farthest_quick / max(row.distances[1], self.rule.farthest_quick))
        return trust

    def faded(self, row):
        return row.candidates[-1] + self.trust(row)[:, None] * (row.candidates - row.candidates[-1])

    def learn(self, row, leaf_errors, missing, node_weights, overlap):
        rule, w, leaves = self.rule, self.weights, np.where(missing, 0, leaf_errors - self.faded(row))
        errors = np.hstack([leaves @ self.agg.T, leaves])
        losses = errors * node_weights @ errors.T
        weight = rule.largest_loss / max(losses.diagonal().max(), rule.largest_loss)
        self.gram = rule.forgetting * self.gram + rule.rate * weight / overlap * losses
        self.scores = stacking_step(self.gram, w, self.scores, rule.lowest_score)

    def mix(self, row):
        shares = self.weights * self.trust(row)
        shares[-1] = 1 - shares[:-1].sum()
        return self.weights @ self.faded(row), shares**2 @ row.leverages


def nonnegative(agg, base, correction, mse):
    """By SciPy's non-negative least squares, which needs positive variances."""
    k, present = len(agg), ~np.isnan(base)
    if not (base + correction < 0).any():
        return correction
    variances = top_down(agg, mse if mse.any() else np.r_[(agg**2).sum(axis=1), np.ones(len(base))])
    design = np.vstack([agg[:, present], np.eye(present.sum())]) / np.sqrt(variances[np.r_[[True] * k, present], None])
    result = correction.copy()
    result[present] = scipy.optimize.nnls(design, design @ (base + correction)[present])[0] - base[present]
    return result
