"""Top-down and middle-out: each leaf gets a share of the forecast of its anchor, one node above it."""

from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from cohercast._checks import Floats, Integers, as_floats
from cohercast.hierarchy.core import Hierarchy, by_label
from cohercast.hierarchy.structure import Name
from cohercast.reconciliation.residuals import refuse_values

RULES = ("forecast_proportions", "average_proportions", "proportions_of_averages")


class Split:
    """Works on sums: a node that is a mean of its leaves is scaled to their sum first."""

    def __init__(self, hierarchy: Hierarchy, level: Name | None, rule: str, history: ArrayLike | None) -> None:
        self._hierarchy = hierarchy
        summing = hierarchy.summing_matrix
        self._sizes: Integers = np.diff(summing.indptr)
        firsts = summing.indptr[:-1]
        if not self._sizes.all() or (summing.data != np.repeat(summing.data[firsts], self._sizes)).any():
            raise ValueError("top_down and middle_out need every aggregate to be a plain sum or mean of its leaves")
        self._to_sum: Floats = 1 / summing.data[firsts]
        self._leaves = hierarchy.leaf_positions
        self._anchors = self._find_anchors(level)
        owners = summing[self._anchors].tocsc()
        self._anchor_of = self._anchors[owners.indices]  # of each leaf
        self._siblings = csr_array((np.ones(owners.nnz), owners.indices, owners.indptr))  # (leaves, anchors)
        self._shares: Floats | None = None
        if rule == "forecast_proportions":
            if history is not None:
                raise ValueError(f"history is for proportions={RULES[1]!r} or {RULES[2]!r}; say which")
            self._generations = self._find_tree()
        else:
            self._shares = self._historical_shares(rule, history)

    def leaves(self, base: Floats) -> Floats:
        sums = base * self._to_sum
        if self._shares is not None:
            return sums[:, self._anchor_of] * self._shares
        split = sums.copy()
        for children, parents, starts in self._generations:
            counts = np.diff(np.r_[starts, len(children)])
            forecasts = sums[:, children]
            totals, sizes = (
                np.repeat(np.add.reduceat(v, starts, axis=1), counts, axis=1) for v in (forecasts, abs(forecasts))
            )
            even = np.broadcast_to(np.repeat(1 / counts, counts), totals.shape).copy()
            split[:, children] = split[:, parents] * np.divide(
                forecasts, totals, out=even, where=abs(totals) > 1e-12 * sizes
            )
        return split[:, self._leaves]

    def leaf_errors(self, errors: Floats) -> Floats:
        """Each leaf's own error, plus a share of what makes them add up to the anchor's."""
        own = errors[:, self._leaves]
        rest: Floats = (errors * self._to_sum)[:, self._anchor_of] - self._among_siblings(own)
        return own + rest * (1 / self._sizes[self._anchor_of] if self._shares is None else self._shares)

    def _among_siblings(self, leaves: Floats) -> Floats:
        """For each leaf, the sum over its anchor's leaves."""
        return np.asarray(leaves @ self._siblings @ self._siblings.T)

    def _find_anchors(self, level: Name | None) -> Integers:
        hierarchy, leaves = self._hierarchy, len(self._leaves)
        if level is None:
            if self._sizes.max() < leaves:
                raise ValueError("top_down needs a node that holds every leaf; without one, use middle_out")
            return np.array([self._sizes.argmax()])
        if level not in hierarchy.levels:
            raise ValueError(f"middle_out needs level=, one of {list(hierarchy.levels)}; got {level!r}")
        anchors = np.flatnonzero(hierarchy.level_index == list(hierarchy.levels).index(level))
        covered = np.bincount(hierarchy.summing_matrix[anchors].indices, minlength=leaves)
        for leaf in np.flatnonzero(covered != 1):
            raise ValueError(
                f"level {level!r} must hold each leaf once, but holds {hierarchy.leaves[leaf]!r} {covered[leaf]} times"
            )
        return anchors

    def _find_tree(self) -> list[tuple[Integers, Integers, Integers]]:
        """From the anchors down: each depth's nodes grouped by parent, their parents, and where each group starts."""
        hierarchy, summing = self._hierarchy, self._hierarchy.summing_matrix
        owner, firsts = self._anchor_of[summing.indices], summing.indptr[:-1]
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
        for entry in below[parent[nodes[below]] != nodes[below - 1]]:
            child, one, other = (hierarchy.nodes[i] for i in (nodes[entry], nodes[entry - 1], parent[nodes[entry]]))
            raise ValueError(
                f"forecast_proportions needs a tree, but {child!r} is split between {one!r} and {other!r}; "
                "use proportions='average_proportions' with history"
            )
        order = np.lexsort((parent, depth_of))
        bounds = np.searchsorted(depth_of[order], np.arange(1, depth_of.max() + 2))
        generations = [order[first:last] for first, last in pairwise(bounds)]
        return [(nodes, parent[nodes], np.flatnonzero(np.diff(parent[nodes], prepend=-1))) for nodes in generations]

    def _historical_shares(self, rule: str, history: ArrayLike | None) -> Floats:
        nodes, leaves = len(self._hierarchy.nodes), len(self._leaves)
        values = np.zeros(0) if history is None else as_floats("history", history)
        if values.ndim == 2:
            values = by_label(
                "history", history, self._hierarchy.nodes if values.shape[1] == nodes else self._hierarchy.leaves
            )
        if values.ndim != 2 or values.shape[1] not in (nodes, leaves):
            raise ValueError(f"{rule} needs history: past values, (rows, {leaves}) of the leaves or (rows, {nodes})")
        values = values[:, self._leaves] if values.shape[1] == nodes else values
        if np.isinf(values).any():
            refuse_values("history", self._hierarchy.aggregate(values), self._hierarchy, allow_gaps=True)
        totals = self._among_siblings(values)
        complete = ~np.isnan(totals)
        for leaf in np.flatnonzero(~complete.any(axis=0)):
            raise ValueError(f"history has 0 complete rows under {self._hierarchy.nodes[self._anchor_of[leaf]]!r}")
        if rule == "average_proportions":
            values = np.divide(values, totals, out=np.zeros(values.shape), where=complete & (totals != 0))
        sums = np.where(complete, values, 0).sum(axis=0, keepdims=True)
        totals = self._among_siblings(sums)
        return np.asarray(np.divide(sums[0], totals[0], out=1 / self._sizes[self._anchor_of], where=totals[0] != 0))
