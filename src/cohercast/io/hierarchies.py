"""Reads a `Hierarchy` from a file."""

import json
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw

from cohercast.frames.hierarchies import hierarchy
from cohercast.hierarchy import Hierarchy
from cohercast.hierarchy.structure import unique_names
from cohercast.io import reading

_LARGEST_JSON = 2**28


def read(path: Path, dialect: reading.Dialect) -> Hierarchy:
    """From JSON that maps parents to children, a table of parent and child, or a summing matrix."""
    if path.suffix.lower() != ".json":
        frame = reading.read(path, dialect, timed=False)
        if not set(reading.EDGE_COLUMNS) <= set(frame.names):
            return hierarchy(frame)
    try:
        if path.suffix.lower() != ".json":
            parents, children = (frame.column(name).cast(nw.String).to_list() for name in reading.EDGE_COLUMNS)
            for row in (row for row, child in enumerate(children) if not child):
                raise ValueError(f"{frame.place('child', row)} is empty")
            edges: Any = [pair for pair in zip(parents, children, strict=True) if pair[0]]  # a root has no parent
        elif path.stat().st_size > _LARGEST_JSON:
            raise ValueError(f"it is larger than the limit of {_LARGEST_JSON // 2**20} MiB")
        else:
            edges = json.loads(path.read_bytes(), parse_int=str, parse_float=str, object_pairs_hook=_once_each)
            if not isinstance(edges, dict) or not all(
                isinstance(group, list) and all(isinstance(child, str) for child in group) for group in edges.values()
            ):
                raise ValueError('it must map each parent to a list of children, as in {"total": ["north", "south"]}')
        return Hierarchy.from_edges(edges)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a hierarchy: {error}") from None


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique_names((name for name, _ in pairs), len(pairs))
    return dict(pairs)
