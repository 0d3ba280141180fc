"""Top-down and middle-out: each leaf gets a share of the forecast of its anchor, one node above it."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from cohercast._checks import Floats, Integers, as_floats
from cohercast.hierarchy.core import Hierarchy, by_label
from cohercast.hierarchy.structure import Name
from cohercast.reconciliation.batch.rules import Method, Options, Rule, SingleLevel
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


class Split(Method):
    """Works on sums: a node that is a mean of its leaves is scaled to their sum first."""

    def __init__(self, name: str, hierarchy: Hierarchy, options: Options) -> None:
        super().__init__(name, hierarchy, options)
        summing = hierarchy.summing_matrix
        self._sizes: Integers = np.diff(summing.indptr)
        firsts = summing.indptr[:-1]
        if not self._sizes.all() or (summing.data != np.repeat(summing.data[firsts], self._sizes)).any():
            raise ValueError("top_down and middle_out need every aggregate to be a plain sum or mean of its leaves")
        self.to_sum: Floats = 1 / summing.data[firsts]
        self._leaves = hierarchy.leaf_positions
        self._anchors = self._find_anchors(options.level)
        owners = summing[self._anchors].tocsc()
        self.anchor_of = self._anchors[owners.indices]  # of each leaf
        self._siblings = csr_array((np.ones(owners.nnz), owners.indices, owners.indptr))  # (leaves, anchors)
        self.inputs = () if options.proportions == RULES[0] else ("history",)
        self.generations = [] if self.inputs else self._find_tree()
        self.reads = np.concatenate([self._anchors, *(generation.children for generation in self.generations)])

    def fit(self, residuals: Residuals | None, history: ArrayLike | None) -> Rule:
        if self.inputs:
            leaves = self._past_leaves(history)
            totals = self._among_siblings(leaves)
            shares = self._historical_shares(leaves, totals)
            return FixedShares(self, residuals, shares, leaves - shares * totals)
        if history is not None:
            raise ValueError(f"history is for proportions={RULES[1]!r} or {RULES[2]!r}; say which")
        return ForecastShares(self, residuals)

    def straddles_anchors(self) -> bool:
        """Whether a node outside the anchors' trees holds only some of an anchor's leaves."""
        held = ((self.hierarchy.summing_matrix[np.flatnonzero(self.unread)] != 0) @ self._siblings).tocoo()
        return bool((held.data < self._sizes[self._anchors][held.col]).any())

    def _among_siblings(self, leaves: Floats) -> Floats:
        """For each leaf, the sum over its anchor's leaves."""
        return np.asarray(leaves @ self._siblings @ self._siblings.T)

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
        inside[self._anchors] = inside[self._leaves] = True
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
        if values.shape[1] == nodes:
            values = by_label("history", history, hierarchy.nodes)[:, self._leaves]
        else:
            values = by_label("history", history, hierarchy.leaves)
        if np.isinf(values).any():
            refuse_values("history", hierarchy.aggregate(values), hierarchy, allow_gaps=True)
        return values

    def _historical_shares(self, values: Floats, totals: Floats) -> Floats:
        complete = ~np.isnan(totals)
        if len(lacking := self.anchor_of[~complete.any(axis=0)]):
            raise ValueError(f"history has 0 complete rows under {self.hierarchy.nodes[lacking[0]]!r}")
        if self.options.proportions == "average_proportions":
            values = np.divide(values, totals, out=np.zeros(values.shape), where=complete & (totals != 0))
        sums = np.where(complete, values, 0).sum(axis=0, keepdims=True)
        totals = self._among_siblings(sums)
        return np.asarray(np.divide(sums[0], totals[0], out=1 / self._sizes[self.anchor_of], where=totals[0] != 0))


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
    """Splits each anchor by shares from the history, from which the leaves strayed by `strays`."""

    method: Split

    def __init__(self, method: Split, residuals: Residuals | None, shares: Floats, strays: Floats) -> None:
        super().__init__(method, residuals)
        self._weights, self._strays = shares * method.to_sum[method.anchor_of], strays

    def leaves(self, base: Floats) -> Floats:
        return np.asarray(base[:, self.method.anchor_of] * self._weights)

    def past_errors(self, residuals: Residuals) -> Floats:
        """A leaf's share of its anchor's error, plus how far it strayed. The newest rows of both go together."""
        known = ~np.isnan(self._strays)
        ranked = np.argsort(known, axis=0, kind="stable")[::-1]  # each leaf's known rows, newest first
        ages = np.arange(len(residuals.rows))[::-1, None] % known.sum(axis=0)
        strays = np.take_along_axis(self._strays, np.take_along_axis(ranked, ages, axis=0), axis=0)
        return self.leaves(residuals.rows) + strays
