"""A hierarchy from a directed graph, by reachability."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from numbers import Real
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from cohercast._checks import Floats, Integers
from cohercast.hierarchy.structure import Name, Structure, as_name, labels_from_heights, refuse_entries

type Edges = Mapping[Any, Iterable[Any]] | Iterable[Sequence[Any]]
type _Children = dict[Name, dict[Name, float]]


def from_edges(edges: Edges) -> Structure:
    children = _children(edges)
    leaves = list(dict.fromkeys(child for group in children.values() for child in group if child not in children))
    try:
        upward = [node for node in TopologicalSorter(children).static_order() if node in children]
    except CycleError as error:
        cycle = [repr(node) for node in reversed(error.args[1])]
        shown = cycle if len(cycle) <= 12 else [*cycle[:10], "...", cycle[-1]]
        raise ValueError(f"the edges form a cycle: {' -> '.join(shown)}") from None
    if len(leaves) == 1:
        _refuse_upside_down(children, leaves[0])

    one = np.ones(1)
    reached: dict[Name, tuple[Integers, Floats]] = {
        leaf: (np.array([j], np.int32), one) for j, leaf in enumerate(leaves)
    }
    height = dict.fromkeys(leaves, 0)
    entries = 0
    for node in upward:
        found, weights = zip(*(reached[child] for child in children[node]), strict=True)
        sizes = list(map(len, found))
        refuse_entries(entries := entries + sum(sizes))
        scaled = np.concatenate(weights) * np.repeat(list(children[node].values()), sizes)
        reached[node] = _merged(node, np.concatenate(found), scaled, leaves)
        height[node] = 1 + max(height[child] for child in children[node])
    found, weights = zip(*(reached[node] for node in children), strict=True)
    parts = (np.concatenate(weights), np.concatenate(found), np.cumsum([0, *map(len, found)]))
    return Structure(
        csr_array(parts, shape=(len(children), len(leaves))),
        [*children, *leaves],
        labels_from_heights((height[node] for node in children), len(leaves)),
    )


def _merged(node: Name, found: Integers, weights: Floats, leaves: list[Name]) -> tuple[Integers, Floats]:
    """Each of a node's leaves once, in order. A leaf may be added on one path and subtracted on another."""
    order = np.lexsort((weights, found))
    found, weights = found[order], weights[order]
    if (again := found[1:] == found[:-1]).any():
        if len(twice := found[1:][again & (weights[1:] * weights[:-1] > 0)]):
            raise ValueError(f"leaf {leaves[twice[0]]!r} is reached twice from {node!r}, so it would be counted twice")
        starts = np.flatnonzero(np.r_[True, ~again])
        found, weights = found[starts], np.add.reduceat(weights, starts)
    if not len(kept := weights.nonzero()[0]):
        raise ValueError(f"the weights under {node!r} come to 0 for every leaf; an aggregate needs at least one")
    return found[kept], weights[kept]


def _refuse_upside_down(children: _Children, leaf: Name) -> None:
    """Several tops that all lead to one leaf would only be copies of it."""
    listed = {child for group in children.values() for child in group}
    tops = [node for node in children if node not in listed]
    if len(tops) > 1 and all(weight == 1 for group in children.values() for weight in group.values()):
        raise ValueError(
            f"the edges are upside down: {leaf!r} would be the only leaf, under both {tops[0]!r} and {tops[1]!r}. "
            "They must lead from each parent to its children; turn a mapping of children to parents, as darts has, "
            "with [(parent, child) for child in mapping for parent in mapping[child]]"
        )


def _children(edges: Edges) -> _Children:
    children: _Children = {as_name(parent): {} for parent in edges} if isinstance(edges, Mapping) else {}
    for parent, child, weight in _triples(edges):
        if type(weight) is not float and (isinstance(weight, bool) or not isinstance(weight, Real)):
            raise TypeError(f"the weight of {child!r} under {parent!r} must be a number, not {weight!r}")
        if not math.isfinite(weight):
            raise ValueError(f"the weight of {child!r} under {parent!r} must be finite, not {weight}")
        group, name = children.setdefault(as_name(parent), {}), as_name(child)
        if name in group:
            raise ValueError(f"the name {name!r} is repeated under {as_name(parent)!r}")
        group[name] = float(weight)

    listed = {child for group in children.values() for child in group}
    if lone := [parent for parent, group in children.items() if not group and parent not in listed]:
        raise ValueError(f"{lone[0]!r} has neither children nor a parent")
    if not children:
        raise ValueError("there are no edges; a hierarchy needs at least one parent with children")
    return {parent: group for parent, group in children.items() if group}


def _triples(edges: Edges) -> Iterator[tuple[Any, Any, Any]]:
    """(parent, child, weight)"""
    if isinstance(edges, Mapping):
        for parent, group in edges.items():
            if isinstance(group, str) or not isinstance(group, Iterable):
                raise TypeError(
                    f"the children of {parent!r} must be a list of names, not {group!r}; "
                    "if that is its parent, the mapping is upside down"
                )
            yield from ((parent, child, group[child] if isinstance(group, Mapping) else 1.0) for child in group)
        return
    for edge in edges:
        if isinstance(edge, str) or not isinstance(edge, Iterable) or len(parts := tuple(edge)) not in (2, 3):
            raise TypeError(f"an edge must be (parent, child) or (parent, child, weight), not {edge!r}")
        if parts[0] is not None and parts[0] == parts[0]:  # a root may be listed without a parent
            yield parts[0], parts[1], parts[2] if len(parts) == 3 else 1.0
