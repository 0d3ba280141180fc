"""The queue, the gaps, and the order of the stages, for one horizon of one model."""

from collections import deque
from types import SimpleNamespace

import numpy as np

from tests.reference import calibrators, learners
from tests.reference.combiner import Combiner
from tests.reference.feedback import Feedback


class Gaps:
    def __init__(self, agg, rule):
        self.shares, self.rule = (agg != 0) / (agg != 0).sum(axis=1, keepdims=True), rule
        self.missed, self.was_complete, self.issues, self.gappy_issues = np.zeros(len(agg)), False, 0, 0

    def known(self, missing, row_is_gappy):
        """For each node 0, or the factor by which its known leaves' squared sum falls short of its own square."""
        if not missing.any() and not row_is_gappy:
            self.was_complete = True
            return np.ones(sum(self.shares.shape))
        share = 1 - self.shares @ missing
        whole = share == 1
        self.missed = np.where(whole | self.was_complete, -self.rule.more_patience, self.missed + 1)
        self.was_complete = False
        stands_in = (self.missed > self.rule.patience) & (share > self.rule.least_share - 1e-9)
        return np.r_[np.where(stands_in, np.maximum(share, 0.1) ** -1.5, whole), ~missing]

    def is_unusual(self, gappy):
        unusual = gappy and self.issues > 2 * self.gappy_issues
        self.issues, self.gappy_issues = (
            self.rule.memory * self.issues + 1,
            self.rule.memory * self.gappy_issues + gappy,
        )
        return unusual


class Twin:
    """For a hierarchy whose aggregates come first."""

    def __init__(self, reconciler, horizon=0):
        h, self.settings = reconciler.hierarchy, reconciler.settings
        rules = {name: SimpleNamespace(**values) for name, values in reconciler._model.constants.items()}
        self.agg, self.period, self.clock = h.aggregation_matrix.toarray(), h.period, 0
        self.k, self.m = self.agg.shape
        delay = self.settings.horizons[horizon] * h.period + self.settings.lead
        self.queue, self.recent = deque([None] * delay), np.zeros((self.m // h.period, h.period))
        self.gaps = Gaps(self.agg, rules["queue"])
        errors = learners.Guard if self.settings.tuned else learners.EqualRows
        self.errors = errors(self.agg, h.level_index, rules["errors"])
        self.ridges = learners.Ridges(self.agg, self.settings, rules["learner"], rules.get("prior"))
        self.stack = learners.Stack(self.agg, rules["stack"]) if self.settings.tuned else None
        self.feedback = self.combiner = None
        if self.settings.models:
            self.combiner = Combiner(h.level_index, len(self.settings.models), rules["combiner"])
        if self.settings.feedback:
            self.feedback = Feedback(self.agg, h.level_index, self.settings.season or 1, rules["feedback"])
        calibrator = calibrators.CALIBRATORS[self.settings.intervals]
        self.calibrator = calibrator(self.agg, h.level_index, self.settings, rules["calibrator"])

    def step(self, base, observed, regressors=(), row_variance=1.0, quantiles=None):
        """The issued row, with its `mean` and `spread`; or None if there are no forecasts."""
        self.recent = np.column_stack([self.recent[:, 1:], np.atleast_1d(observed)])
        self.calibrator.watch(np.repeat(self.recent[:, -1], self.period))
        pending = sum(row is not None for row in self.queue)
        self.overlap = max(pending / self.settings.update_every, 1)
        if (due := self.queue.popleft()) is not None:
            self.learn(due, self.recent.ravel() - due.base[self.k :], pending)
        if self.combiner is not None:
            base = (combined := self.combiner.mix(base)).mixed
        row = None if np.isnan(base[self.k :]).all() else self.issue(base, regressors, row_variance, quantiles)
        if self.combiner is not None and row is not None:
            row.combined = combined
        self.queue.append(row)
        self.clock += 1
        return row

    def learn(self, row, leaf_errors, pending):
        if (missing := np.isnan(leaf_errors)).all():
            return
        known, leaf_errors = self.gaps.known(missing, row.absent.any()), np.nan_to_num(leaf_errors)
        has_base = (known > 0) & ~np.isnan(row.base)
        error = np.r_[self.agg @ leaf_errors - row.inputs[: self.k], leaf_errors] * has_base
        lesson = None
        if row.clock % self.settings.update_every == 0:
            lesson = self.errors.learn(row, error, has_base, pending)
            if self.combiner is not None:
                outcome = self.add_up(np.where(missing, np.nan, self.recent.ravel()))
                self.combiner.learn(row.combined, outcome, self.overlap)
        if lesson is not None:
            self.ridges.learn(row, lesson, missing, self.errors.mse[self.k :])
            self.ridges.hold_prior(self.errors.past_errors(), self.overlap, lesson.decay)
            if self.stack is not None:
                self.stack.learn(row, leaf_errors, missing, self.errors.node_weights(), self.overlap)
        if self.feedback is not None:
            with_gaps = np.where(missing, np.nan, leaf_errors)
            self.feedback.take_outcome(row, self.clock, with_gaps, known, lesson, self.overlap)
        residuals = np.where(missing, 0, leaf_errors - row.correction)
        residuals = np.r_[self.agg @ residuals, residuals] * np.sqrt(known)
        self.calibrator.learn(row, residuals, known, pending, 1 if lesson is None else lesson.weight)

    def issue(self, base, regressors, row_variance, quantiles):
        leaves = base[self.k :]
        sums = self.add_up(leaves)[: self.k]
        inputs = np.r_[base[: self.k] - sums, regressors]
        row = SimpleNamespace(clock=self.clock, base=np.r_[base[: self.k] + 0 * sums, leaves], absent=np.isnan(inputs))
        row.inputs, row.row_variance = np.nan_to_num(inputs), row_variance
        row.unusual = self.gaps.is_unusual(row.absent.any() or np.isnan(leaves).any())
        variances = self.errors.variances(row)
        self.ridges.propose(row, variances, self.overlap)
        row.correction, leverage = self.stack.mix(row) if self.stack else (row.candidates[0], row.leverages[0])
        if self.feedback is not None:
            row.correction = self.feedback.corrected(row)
        if self.settings.nonnegative:
            row.correction = learners.nonnegative(self.agg, leaves, row.correction, variances[0])
        row.mean, row.inflation = self.add_up(leaves + row.correction), row_variance + leverage
        row.spread = self.calibrator.issue(row, base, quantiles or {})
        return row

    def add_up(self, leaves):
        lacks = (self.agg != 0) @ np.isnan(leaves)
        return np.r_[np.where(lacks, np.nan, self.agg @ np.nan_to_num(leaves)), leaves]


def run(reconciler, base, observed, probabilities, horizon=0, regressors=None, row_variance=None, quantiles=None):
    """(ticks, 2 + probabilities, nodes): the means, the variances and each quantile."""
    twin, results = Twin(reconciler, horizon), np.full((len(base), 2 + len(probabilities), base.shape[-1]), np.nan)
    for t in range(len(base)):
        row = twin.step(
            base[t],
            observed[t],
            () if regressors is None else regressors[t],
            1.0 if row_variance is None else row_variance[t],
            {p: values[t] for p, values in (quantiles or {}).items()},
        )
        if row is not None:
            results[t] = [row.mean, row.spread.variance, *(row.spread.quantile(p) for p in probabilities)]
    return results
