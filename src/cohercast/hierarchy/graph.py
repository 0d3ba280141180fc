"""A hierarchy from a directed graph, by reachability."""

from collections import Counter
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from cohercast._checks import Integers
from cohercast.hierarchy.structure import Name, Structure, as_name, labels_from_heights, refuse_entries, summing_rows


def from_edges(edges: Mapping[Any, Iterable[Any]] | Iterable[tuple[Any, Any]]) -> Structure:
    children = _children(edges)
    leaves = list(dict.fromkeys(child for group in children.values() for child in group if child not in children))
    try:
        upward = [node for node in TopologicalSorter(children).static_order() if node in children]
    except CycleError as error:
        cycle = [repr(node) for node in reversed(error.args[1])]
        shown = cycle if len(cycle) <= 12 else [*cycle[:10], "...", cycle[-1]]
        raise ValueError(f"the edges form a cycle: {' -> '.join(shown)}") from None

    reached: dict[Name, Integers] = {leaf: np.array([j], np.int32) for j, leaf in enumerate(leaves)}
    height = dict.fromkeys(leaves, 0)
    entries = 0
    for node in upward:
        entries += sum(len(reached[child]) for child in children[node])
        refuse_entries(entries)
        found = np.sort(np.concatenate([reached[child] for child in children[node]]), kind="stable")
        twice = found[1:][found[1:] == found[:-1]]
        if len(twice):
            raise ValueError(f"leaf {leaves[twice[0]]!r} is reached twice from {node!r}, so it would be counted twice")
        reached[node] = found
        height[node] = 1 + max(height[child] for child in children[node])
    return Structure(
        summing_rows([reached[node] for node in children], len(leaves)),
        [*children, *leaves],
        labels_from_heights((height[node] for node in children), len(leaves)),
    )


def _children(edges: Mapping[Any, Iterable[Any]] | Iterable[tuple[Any, Any]]) -> dict[Name, list[Name]]:
    children: dict[Name, list[Name]] = {}
    if isinstance(edges, Mapping):
        for parent, group in edges.items():
            if isinstance(group, str | Mapping) or not isinstance(group, Iterable):
                raise TypeError(f"the children of {parent!r} must be a list of names, not {group!r}")
            children.setdefault(as_name(parent), []).extend(map(as_name, group))
    else:
        for edge in edges:
            if isinstance(edge, str) or not isinstance(edge, Iterable) or len(pair := tuple(edge)) != 2:
                raise TypeError(f"an edge must be a (parent, child) pair, not {edge!r}")
            if pair[0] is not None and pair[0] == pair[0]:  # a root may be listed without a parent
                children.setdefault(as_name(pair[0]), []).append(as_name(pair[1]))

    listed = {child for group in children.values() for child in group}
    for parent, group in children.items():
        if len(set(group)) < len(group):
            raise ValueError(f"the name {Counter(group).most_common(1)[0][0]!r} is repeated under {parent!r}")
        if not group and parent not in listed:
            raise ValueError(f"{parent!r} has neither children nor a parent")
    if not children:
        raise ValueError("there are no edges; a hierarchy needs at least one parent with children")
    return {parent: group for parent, group in children.items() if group}
