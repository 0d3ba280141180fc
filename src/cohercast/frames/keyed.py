"""Nodes that are named by several keys, with a mark where one is summed over, as sktime and fable write them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from cohercast.hierarchy import Hierarchy

MARKS = ("__total", "<aggregated>")
Keys = tuple[Any, ...]


def node_names(columns: Sequence[Any], nodes: Sequence[Keys]) -> list[str]:
    """As `Hierarchy.from_keys` names them: with their columns only if two would otherwise collide."""
    if len(columns) == 1:
        return ["total" if key in MARKS else str(key) for (key,) in nodes]
    for prefixes in ([""] * len(columns), [f"{column}=" for column in columns]):
        names = [
            "/".join(prefix + _escaped(key) for prefix, key in zip(prefixes, keys, strict=True) if key not in MARKS)
            or "total"
            for keys in nodes
        ]
        if len(set(names)) == len(names):
            break
    return names


def _escaped(key: Any) -> str:
    return str(key).replace("\\", "\\\\").replace("/", "\\/")


def hierarchy(columns: Sequence[Any], nodes: Sequence[Keys]) -> Hierarchy:
    """Each node with marks is the sum of the leaves that share its other keys. Without any, the keys nest."""
    kept = [tuple(i for i, key in enumerate(keys) if key not in MARKS) for keys in nodes]
    leaves = [row for row, own in enumerate(kept) if len(own) == len(columns)]
    sums = sorted((row for row, own in enumerate(kept) if len(own) < len(columns)), key=lambda row: len(kept[row]))
    labels = list(map(str, columns))
    if not sums:
        table = dict(zip(labels, zip(*nodes, strict=True), strict=True))
        return Hierarchy.from_keys(table, [labels[: i + 1] for i in range(len(labels))])
    place = {nodes[row]: i for i, row in enumerate(sums)}
    patterns = {tuple(key if key in MARKS else None for key in nodes[row]) for row in sums}
    pairs = [
        (place[above], j)
        for j, row in enumerate(leaves)
        for pattern in patterns
        if (above := tuple(mark or key for mark, key in zip(pattern, nodes[row], strict=True))) in place
    ]
    if not pairs:
        raise ValueError(f"every row has {MARKS[0]!r} or {MARKS[1]!r} among its keys, so there are no leaves")
    matrix = csr_array((np.ones(len(pairs)), tuple(zip(*pairs, strict=True))), (len(sums), len(leaves)))
    names, order = node_names(columns, nodes), [*sums, *leaves]
    levels = ["/".join(labels[i] for i in kept[row]) or "total" for row in order]
    return Hierarchy.from_matrix(matrix, [names[row] for row in order], levels)
