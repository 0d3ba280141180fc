"""What every way of describing a hierarchy boils down to."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from cohercast._checks import Integers

type Name = str | int

MOST_ENTRIES = 100_000_000  # non-zeros of an aggregation matrix
_MOST_PAIRS = 2_000_000_000  # pairs of ancestors, summed over leaves, that are compared to infer levels


class Structure(NamedTuple):
    aggregation: csr_array  # (aggregates, leaves)
    nodes: Sequence[Name]
    level_labels: Sequence[Name] | None  # one a node; None to infer them
    period: int = 1
    order: Integers | None = None  # where the aggregates, then the leaves, stand among `nodes`


def as_name(value: object) -> Name:
    return int(value) if isinstance(value, Integral) else str(value)


def refuse_entries(count: int) -> None:
    if count > MOST_ENTRIES:
        raise ValueError(
            f"the hierarchy links at least {count:,} (aggregate, leaf) pairs, above the limit of {MOST_ENTRIES:,}"
        )


def unique_names(names: Iterable[object], count: int) -> tuple[Name, ...]:
    nodes = tuple([name if type(name) is str else as_name(name) for name in names])
    if len(nodes) != count:
        raise ValueError(f"expected {count} names, one for each node with the aggregates first, but got {len(nodes)}")
    if len(set(nodes)) < count:
        raise ValueError(f"the name {Counter(nodes).most_common(1)[0][0]!r} is repeated; each node needs its own")
    return nodes


def labels_from(levels: Mapping[Any, Iterable[Any]] | Iterable[Any], nodes: Sequence[Name]) -> list[Name]:
    """One level name a node, from just that or from a mapping of levels to their nodes."""
    if not isinstance(levels, Mapping):
        labels = [as_name(label) for label in levels]
        if len(labels) != len(nodes):
            raise ValueError(f"expected {len(nodes)} levels, one for each node, but got {len(labels)}")
        return labels
    found: dict[Name, Name | None] = dict.fromkeys(nodes)
    for level, members in levels.items():
        for node in map(as_name, members):
            if node not in found:
                raise ValueError(f"level {level!r} lists {node!r}, which is not a node")
            if found[node] is not None:
                raise ValueError(f"node {node!r} is listed twice, in levels {found[node]!r} and {level!r}")
            found[node] = as_name(level)
    for node, level in found.items():
        if level is None:
            raise ValueError(f"node {node!r} is in no level")
    return [level for level in found.values() if level is not None]


def labels_from_heights(heights: Iterable[int], leaves: int) -> list[Name]:
    return [*(f"level {height}" for height in heights), *["leaves"] * leaves]


def containment_heights(aggregation: csr_array) -> list[int]:
    """For each aggregate, the length of the longest chain of strictly smaller nodes inside it."""
    pattern = csr_array((np.ones(aggregation.nnz), aggregation.indices, aggregation.indptr), aggregation.shape)
    if (np.bincount(pattern.indices).astype(float) ** 2).sum() > _MOST_PAIRS:
        raise ValueError("this hierarchy is too deep to infer its levels from the matrix; pass levels=")
    sizes = np.diff(pattern.indptr)
    shared = (pattern @ pattern.T).tocoo()
    inside = (shared.data == sizes[shared.col]) & (sizes[shared.row] > sizes[shared.col])
    outer, inner = shared.row[inside], shared.col[inside]
    by_size = np.argsort(sizes[outer], kind="stable")
    heights = np.ones(len(sizes), int)
    for pairs in np.split(by_size, np.flatnonzero(np.diff(sizes[outer[by_size]])) + 1):
        np.maximum.at(heights, outer[pairs], heights[inner[pairs]] + 1)
    return [int(height) for height in heights]
