"""Lower and upper bounds on nodes, as users give them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cohercast._checks import LARGEST_VALUE, Floats, as_floats
from cohercast.hierarchy.core import Hierarchy, by_label

_ROUNDING = 1e-12


class Bounds(NamedTuple):
    """One value a node; infinite where there is no bound."""

    lower: Floats
    upper: Floats

    def clip(self, values: Floats) -> Floats:
        """In place."""
        return np.minimum(np.maximum(values, self.lower, out=values), self.upper, out=values)

    def of(self, nodes: Any) -> Bounds:
        return Bounds(self.lower[nodes], self.upper[nodes])


def checked_bounds(bounds: Any, hierarchy: Hierarchy) -> Bounds:
    if isinstance(bounds, Mapping):
        pairs = {node: _pair(f"the bounds of {node!r}", pair) for node, pair in bounds.items()}
        bounds = [{node: pair[side] for node, pair in pairs.items()} for side in range(2)]
    lower, upper = _pair("bounds", bounds)
    checked = Bounds(_side("lower", lower, -np.inf, hierarchy), _side("upper", upper, np.inf, hierarchy))
    if len(crossed := np.flatnonzero(checked.lower > checked.upper)):
        lower, upper = checked.of(crossed[0])
        raise ValueError(
            f"the lower bound of {hierarchy.nodes[crossed[0]]!r}, {lower:g}, is above its upper, {upper:g}"
        )
    return checked


def binding(bounds: Bounds | None, nonnegative: bool, hierarchy: Hierarchy) -> Bounds:
    """All bounds, but for those on aggregates that the leaves' own imply. Ones that they rule out are an error."""
    unbounded = np.full(len(hierarchy.nodes), np.inf)
    lower, upper = (-unbounded, unbounded) if bounds is None else (bounds.lower.copy(), bounds.upper.copy())
    leaves = hierarchy.leaf_positions
    if nonnegative:
        lower[leaves] = np.maximum(lower[leaves], 0)
    if bounds is None:
        return Bounds(lower, upper)
    added, subtracted = hierarchy.summing_matrix.maximum(0), hierarchy.summing_matrix.minimum(0)
    least = added @ lower[leaves] + subtracted @ upper[leaves]
    most = added @ upper[leaves] + subtracted @ lower[leaves]
    if len(out := np.flatnonzero((least - _ROUNDING * abs(least) > upper) | (most + _ROUNDING * abs(most) < lower))):
        node = out[0]
        raise ValueError(
            f"{hierarchy.nodes[node]!r} cannot lie from {lower[node]:g} to {upper[node]:g}: "
            f"the leaves' bounds keep it from {least[node]:g} to {most[node]:g}"
        )
    least[leaves], most[leaves] = -np.inf, np.inf
    return Bounds(np.where(lower > least, lower, -np.inf), np.where(upper < most, upper, np.inf))


def _pair(name: str, pair: Any) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair (lower, upper), with None for no bound, not {pair!r}")
    return pair[0], pair[1]


def _side(side: str, given: Any, unbounded: float, hierarchy: Hierarchy) -> Floats:
    name, nodes = f"the {side} bound", hierarchy.nodes
    if isinstance(given, Mapping):
        position, values = {str(node): i for i, node in enumerate(nodes)}, np.full(len(nodes), np.nan)
        if strangers := [node for node in given if str(node) not in position]:
            raise ValueError(f"bounds lists {strangers[0]!r}, which is not the name of a node, such as {nodes[0]!r}")
        values[[position[str(node)] for node in given]] = as_floats(name, list(given.values()))
    else:
        values = by_label(name, given, nodes)
    if values.shape not in ((), (len(nodes),)):
        raise ValueError(
            f"{name} has shape {values.shape}, but must be one number, or one for each of {len(nodes)} nodes"
        )
    values = np.where(np.isnan(values), unbounded, np.broadcast_to(values, len(nodes)))
    if len(wrong := np.flatnonzero(values * np.sign(unbounded) < -LARGEST_VALUE)):
        raise ValueError(f"{name} of {nodes[wrong[0]]!r} is {values[wrong[0]]}, which no forecast can meet")
    return values
