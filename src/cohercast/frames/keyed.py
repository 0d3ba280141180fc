"""Nodes that are named by several keys, with a mark where one is summed over, as sktime and fable write them."""

from collections.abc import Sequence
from typing import Any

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
