"""Top-down and middle-out: each leaf gets a share of the forecast of its anchor, one node above it."""

from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from cohercast import _kernels
from cohercast._checks import Floats, Integers, as_floats
from cohercast.hierarchy.core import Hierarchy, by_label
from cohercast.hierarchy.structure import Name
from cohercast.reconciliation.absent import Flags
from cohercast.reconciliation.batch.rules import Method, MethodOptions, Rule, SingleLevel
from cohercast.reconciliation.residuals import Residuals, refuse_values

RULES = ("forecast_proportions", "average_proportions", "proportions_of_averages")


class Generation(NamedTuple):
    """The nodes at one depth of a tree, grouped by parent."""

    children: Integers
    parents: Integers  # of each child
    starts: Integers  # of each group

    def among_siblings(self, values: Floats) -> Floats:
        """For each child on the last axis, the sum over its group."""
        counts = np.diff(self.starts, append=len(self.children))
        return np.repeat(np.add.reduceat(values, self.starts, axis=-1), counts, axis=-1)

    def shares(self, sums: Floats) -> Floats:
        """Each child's part of its group's forecasts; even parts where those cancel."""
        forecasts = sums[:, self.children]
        totals, sizes = self.among_siblings(forecasts), self.among_siblings(abs(forecasts))
        even = np.tile(1 / self.among_siblings(np.ones(len(self.children))), (len(sums), 1))
        return np.divide(forecasts, totals, out=even, where=abs(totals) > 1e-12 * sizes)


class ShareSums(NamedTuple):
    """All that historical proportions take from the history."""

    sums: Floats  # of each leaf's values or shares
    counts: Floats  # of each anchor's complete rows


class Split(Method):
    """Works on sums: a node that is a mean of its leaves is scaled to their sum first."""

    def __init__(self, name: str, hierarchy: Hierarchy, options: MethodOptions) -> None:
        super().__init__(name, hierarchy, options)
        summing = hierarchy.summing_matrix
        self._sizes: Integers = np.diff(summing.indptr)
        firsts = summing.indptr[:-1]
        changes = np.flatnonzero(summing.data[1:] != summing.data[:-1]) + 1  # each must start a row
        if not self._sizes.all() or (summing.indptr[np.searchsorted(summing.indptr, changes)] != changes).any():
            raise ValueError("top_down and middle_out need every aggregate to be a plain sum or mean of its leaves")
        self.to_sum: Floats = 1 / summing.data[firsts]
        self._leaves = hierarchy.leaf_positions
        self.anchors = self._find_anchors(options.level)
        self.group_of = np.empty(len(self._leaves), np.intp)  # each leaf's anchor, by its place among the anchors
        self.group_of[summing[self.anchors].indices] = np.repeat(
            np.arange(len(self.anchors)), self._sizes[self.anchors]
        )
        self.anchor_of = self.anchors[self.group_of]
        self.inputs = () if options.proportions == RULES[0] else ("history",)
        self.generations = [] if self.inputs else self._find_tree()
        self.reads = np.concatenate([self.anchors, *(generation.children for generation in self.generations)])

    def first_lacking(self, absent: Flags) -> tuple[int, int, str] | None:
        if (lacking := super().first_lacking(absent)) is None or lacking[1] in self.anchors:
            return lacking
        return *lacking[:2], f"{lacking[2]} unless it splits by the history, with proportions={RULES[1]!r}"

    def fit(self, residuals: Residuals | None, history: Any) -> Rule:
        if not self.inputs:
            if history is not None:
                raise ValueError(f"history is for proportions={RULES[1]!r} or {RULES[2]!r}; say which")
            return ForecastShares(self, residuals)
        sums, counts = history if isinstance(history, ShareSums) else self.share_sums(history)
        if not counts.all():
            raise ValueError(
                f"history has 0 complete rows under {self.hierarchy.nodes[self.anchors[counts.argmin()]]!r}"
            )
        totals = np.bincount(self.group_of, sums)[self.group_of]
        shares = np.divide(sums, totals, out=1 / self._sizes[self.anchor_of], where=totals != 0)
        if residuals is None:
            return FixedShares(self, residuals, shares, None)
        leaves = self._past_leaves(history)
        return FixedShares(self, residuals, shares, leaves - shares * (leaves @ self._siblings @ self._siblings.T))

    def share_sums(self, history: ArrayLike | None, earlier: ShareSums | None = None) -> ShareSums:
        leaves, starts = self._past_leaves(history), np.flatnonzero(np.diff(self.group_of, prepend=-1, append=-1))
        relative = self.options.proportions == "average_proportions"
        with np.errstate(invalid="ignore", over="ignore"):
            sums = None if relative else np.ones(len(leaves)) @ leaves  # enough, unless there are gaps
        counts = np.full(len(self.anchors), float(len(leaves)))
        if sums is None or not np.isfinite(sums).all():
            sums, counts = _kernels.variant("linear").sum_shares(leaves, starts, self.group_of[starts[:-1]], relative)
        if counts.min() < len(leaves) and np.isinf(leaves).any():
            refuse_values("history", self.hierarchy.aggregate(leaves), self.hierarchy, allow_gaps=True)
        return ShareSums(sums, counts) if earlier is None else ShareSums(earlier.sums + sums, earlier.counts + counts)

    @cached_property
    def _siblings(self) -> csr_array:
        """(leaves, anchors)"""
        return csr_array((np.ones(len(self.group_of)), self.group_of, np.arange(len(self.group_of) + 1)))

    def straddles_anchors(self) -> bool:
        """Whether a node outside the anchors' trees holds only some of an anchor's leaves."""
        held = ((self.hierarchy.summing_matrix[np.flatnonzero(self.unread)] != 0) @ self._siblings).tocoo()
        return bool((held.data < self._sizes[self.anchors][held.col]).any())

    def _find_anchors(self, level: Name | None) -> Integers:
        hierarchy, leaves = self.hierarchy, len(self._leaves)
        if level is None:
            if self._sizes.max() < leaves:
                raise ValueError("top_down needs a node that holds every leaf; without one, use middle_out")
            return np.array([self._sizes.argmax()])
        if level not in hierarchy.levels:
            raise ValueError(f"middle_out needs level=, one of {list(hierarchy.levels)}; got {level!r}")
        anchors = np.flatnonzero(hierarchy.level_index == list(hierarchy.levels).index(level))
        covered = np.bincount(hierarchy.summing_matrix[anchors].indices, minlength=leaves)
        if (covered != 1).any():
            leaf = int((covered != 1).argmax())
            raise ValueError(
                f"level {level!r} must hold each leaf once, but holds {hierarchy.leaves[leaf]!r} {covered[leaf]} times"
            )
        return anchors

    def _find_tree(self) -> list[Generation]:
        """Each depth of the tree, from the anchors down."""
        hierarchy, summing = self.hierarchy, self.hierarchy.summing_matrix
        owner, firsts = self.anchor_of[summing.indices], summing.indptr[:-1]
        inside = np.minimum.reduceat(owner, firsts) == np.maximum.reduceat(owner, firsts)
        inside &= self._sizes < self._sizes[owner[firsts]]
        inside[self.anchors] = inside[self._leaves] = True
        # Of two nodes with the same leaves, the one in the smaller level is the parent.
        level_sizes = np.bincount(hierarchy.level_index)[hierarchy.level_index]
        is_leaf = np.isin(np.arange(len(inside)), self._leaves)
        ranked = np.lexsort((level_sizes, is_leaf, -self._sizes))
        ranked = ranked[inside[ranked]]
        paths = summing[ranked].tocsc()
        paths.sort_indices()
        nodes = ranked[paths.indices]
        depth = np.arange(paths.nnz) - np.repeat(paths.indptr[:-1], np.diff(paths.indptr))
        below = np.flatnonzero(depth > 0)
        parent, depth_of = np.full(len(inside), -1), np.zeros(len(inside), int)
        parent[nodes[below]], depth_of[nodes[below]] = nodes[below - 1], depth[below]
        if len(torn := below[parent[nodes[below]] != nodes[below - 1]]):
            entry = torn[0]
            child, one, other = (hierarchy.nodes[i] for i in (nodes[entry], nodes[entry - 1], parent[nodes[entry]]))
            raise ValueError(
                f"forecast_proportions needs a tree, but {child!r} is split between {one!r} and {other!r}; "
                "use proportions='average_proportions' with history"
            )
        order = np.lexsort((parent, depth_of))
        bounds = np.searchsorted(depth_of[order], np.arange(1, depth_of.max() + 2))
        generations = [order[first:last] for first, last in pairwise(bounds)]
        return [
            Generation(nodes, parent[nodes], np.flatnonzero(np.diff(parent[nodes], prepend=-1)))
            for nodes in generations
        ]

    def _past_leaves(self, history: ArrayLike | None) -> Floats:
        hierarchy, nodes, leaves = self.hierarchy, len(self.hierarchy.nodes), len(self._leaves)
        values = np.zeros(0) if history is None else as_floats("history", history)
        if values.ndim != 2 or values.shape[1] not in (nodes, leaves):
            raise ValueError(
                f"{self.options.proportions} needs history: past values, (rows, {leaves}) of the leaves or "
                f"(rows, {nodes})"
            )
        if values.shape[1] == leaves:
            return by_label("history", history, hierarchy.leaves)
        values = by_label("history", history, hierarchy.nodes)
        return values[:, -leaves:] if hierarchy._order is None else values.take(self._leaves, axis=1)


class ForecastShares(SingleLevel):
    """Splits each parent as its children's forecasts stand to each other."""

    method: Split
    follows_base = True

    def leaves(self, base: Floats) -> Floats:
        sums = base * self.method.to_sum
        split = sums.copy()
        for generation in self.method.generations:
            split[:, generation.children] = split[:, generation.parents] * generation.shares(sums)
        return split[:, self.hierarchy.leaf_positions]

    def past_errors(self, residuals: Residuals) -> Floats:
        return residuals.rows

    def leaf_errors(self, errors: Floats, base: Floats) -> Floats:
        """A child's own error, plus its share of what makes its group's errors add up to the parent's."""
        sums, own = self.bounded(base) * self.method.to_sum, errors * self.method.to_sum
        split = np.broadcast_to(own, (len(errors), *base.shape)).copy()
        for generation in self.method.generations:
            children = own[..., generation.children]
            rest = split[..., generation.parents] - generation.among_siblings(children)
            split[..., generation.children] = children + generation.shares(sums) * rest
        return split[..., self.hierarchy.leaf_positions]

    def variances(self, base: Floats) -> Floats:
        """The mean squares of `leaf_errors`, without forming those for each row of base.

        With e a node's own error, d that less its children's, and p its share, its error is e + p r[parent], where
        r = d + p r[parent]. So only products of e and d with the ancestors' d are needed, and all rows share them.
        """
        if len(base) < 2 or self.method.straddles_anchors():
            return super().variances(base)
        to_sum, sums = self.method.to_sum, self.bounded(base) * self.method.to_sum
        own = np.multiply(self.errors.factor.T, to_sum[:, None] * self.errors.weight**0.5, order="C")
        gaps, parent, shares = np.zeros(own.shape), np.zeros(len(own), np.intp), np.zeros(base.shape)
        for generation in self.method.generations:
            children, parents, starts = generation
            gaps[parents[starts]] = own[parents[starts]] - np.add.reduceat(own[children], starts)
            parent[children], shares[:, children] = parents, generation.shares(sums)
        result = np.tile(self.mean_squares(self.errors, base[:1]) * to_sum**2, (len(base), 1))
        rest = np.tile(np.einsum("jt,jt->j", gaps, gaps), (len(base), 1))
        for depth, (children, parents, _starts) in enumerate(self.method.generations):
            for terms, target in ((own[children], result), (gaps[children], rest)):
                total = np.einsum("jt,jt->j", terms, terms) + shares[:, children] ** 2 * rest[:, parents]
                weight, above = shares[:, children], parents
                for _ in range(depth + 1):
                    total += 2 * weight * np.einsum("jt,jt->j", terms, gaps[above])
                    weight, above = weight * shares[:, above], parent[above]
                target[:, children] = np.maximum(total, 0)
        return result / to_sum**2


class FixedShares(SingleLevel):
    """Splits each anchor by shares from the history, from which the leaves differed by `deviations`."""

    method: Split

    def __init__(self, method: Split, residuals: Residuals | None, shares: Floats, deviations: Floats | None) -> None:
        super().__init__(method, residuals)
        self._weights, self._deviations = shares * method.to_sum[method.anchor_of], deviations

    def leaves(self, base: Floats) -> Floats:
        return np.asarray(base.take(self.method.anchor_of, axis=1) * self._weights)

    def reconcile(self, base: Floats) -> Floats:
        if len(self.method.anchors) > 1:
            return super().reconcile(base)
        # Every node has a share of its own, so each row is a multiple of one.
        top = self.bounded(base[:, self.method.anchors])
        return np.asarray(top * self.hierarchy.aggregate(self.bounded(self._weights)))

    def past_errors(self, residuals: Residuals) -> Floats:
        """A leaf's share of its anchor's error, plus its deviation. The newest rows of both go together."""
        lasting, fresh, counts = self._split_deviations
        ages = np.arange(len(residuals.rows))[::-1, None] % counts
        return self.leaves(residuals.rows) + lasting + np.take_along_axis(fresh, ages, axis=0)

    def lasting_error(self) -> Floats:
        return self.hierarchy.aggregate(self._split_deviations[0])

    @cached_property
    def _split_deviations(self) -> tuple[Floats, Floats, Integers]:
        """What lasts of the newest deviation; what was new in each, newest first; and each leaf's number of those.

        Shares drift, so a leaf that is far from its share now will be so again. One persistence serves all leaves,
        which keeps their deviations adding up to 0.
        """
        assert self._deviations is not None
        assert self.residuals is not None
        known, steps = ~np.isnan(self._deviations), self.residuals.steps
        ranked, counts = np.argsort(known, axis=0, kind="stable")[::-1], known.sum(axis=0)
        deviations = np.nan_to_num(np.take_along_axis(self._deviations, ranked, axis=0), copy=False)
        power = np.einsum("tj,tj->j", deviations, deviations)
        products = np.einsum("tj,tj->j", deviations[:-steps], deviations[steps:])
        persistence = max((products[power > 0] / power[power > 0]).mean(), 0) if power.any() else 0
        lasting = persistence * deviations[0]
        deviations[:-steps] -= persistence * deviations[steps:]
        return lasting, deviations, np.where(counts > 2 * steps, counts - steps, counts)
