"""Reads a `Hierarchy`, or bounds on its nodes, from a file."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cohercast.frames.columns import ID, Frame
from cohercast.frames.hierarchies import LEVEL, hierarchy, of_keys
from cohercast.hierarchy import Hierarchy, files
from cohercast.hierarchy.structure import unique_names
from cohercast.io import keys, reading

_LARGEST_JSON = 2**28
_WEIGHTS = ("weight", "weights", "sign", "coefficient")


def read(path: Path, dialect: reading.Dialect) -> Hierarchy:
    """From JSON, a table of parent and child, a table of keys, or a summing matrix."""
    frame, naming = None, list[str]()
    if path.suffix.lower() != ".json":
        frame, naming = reading.read_keyed(path, replace(dialect, texts=(LEVEL,)), timed=False)
        if not naming and ID in frame.names and not set(reading.EDGE_COLUMNS) <= set(frame.names):
            return hierarchy(frame)
    try:
        if frame is None:
            return _of_json(path)
        return of_keys(naming, keys.nodes(frame, naming)[0]) if naming else _of_edges(frame)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a hierarchy: {error}") from None


def _of_json(path: Path) -> Hierarchy:
    if path.stat().st_size > _LARGEST_JSON:
        raise ValueError(f"it is larger than the limit of {_LARGEST_JSON // 2**20} MiB")
    content = path.read_bytes()
    edges = json.loads(content, parse_int=str, parse_float=str, object_pairs_hook=_once_each)
    if isinstance(edges, dict) and edges.get("format") == files.FORMAT:
        return Hierarchy(files.from_document(json.loads(content)))
    if not isinstance(edges, dict) or not all(
        isinstance(group, list | dict)
        and all(isinstance(item, str) for item in (group.values() if isinstance(group, dict) else group))
        for group in edges.values()
    ):
        raise ValueError('it must map each parent to a list of children, as in {"total": ["north", "south"]}')
    return Hierarchy.from_edges(
        {
            parent: {child: float(weight) for child, weight in group.items()} if isinstance(group, dict) else group
            for parent, group in edges.items()
        }
    )


def _of_edges(frame: Frame) -> Hierarchy:
    """A root may have a row without a parent. A row's level is its child's."""
    spelled = {name.casefold(): name for name in frame.names}
    parents, children = (frame.array(name).cast(pa.string()).to_pylist() for name in reading.EDGE_COLUMNS)
    if not all(children):
        raise ValueError(f"{frame.place('child', [bool(child) for child in children].index(False))} is empty")
    column = next((spelled[name] for name in _WEIGHTS if name in spelled), None)
    weights = np.ones(len(children)) if column is None else np.nan_to_num(frame.numbers(column), nan=1)
    h = Hierarchy.from_edges([edge for edge in zip(parents, children, weights.tolist(), strict=True) if edge[0]])
    if LEVEL not in spelled:
        return h
    labels = frame.coded(spelled[LEVEL])
    given = dict(zip(children, labels.distinct.take(labels.codes).to_pylist(), strict=True))
    return Hierarchy.from_matrix(h.aggregation_matrix, h.nodes, [given.get(node, "total") for node in h.nodes])


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique_names((name for name, _ in pairs), len(pairs))
    return dict(pairs)


def read_bounds(path: Path, dialect: reading.Dialect, nodes: Hierarchy) -> dict[Any, tuple[float, float]]:
    """From a table of unique_id, and lower, upper or both. An empty or infinite cell is no bound."""
    frame = reading.read(path, dialect, timed=False)
    spelled, places = {name.casefold(): name for name in frame.names}, frame.nodes(nodes, ())
    if not {"lower", "upper"} & set(spelled):
        raise ValueError(f"{frame.source} needs a column 'lower' or 'upper'")
    frame.refuse_repeats(places, len(nodes.nodes), [ID])
    lower, upper = (
        np.nan_to_num(frame.numbers(spelled[side], free), nan=free) if side in spelled else np.full(len(places), free)
        for side, free in (("lower", -np.inf), ("upper", np.inf))
    )
    return {nodes.nodes[i]: pair for i, pair in zip(places, zip(lower, upper, strict=True), strict=True)}
