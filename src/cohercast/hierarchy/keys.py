"""A hierarchy from columns of keys, nested or crossed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from cohercast.hierarchy.structure import Name, Structure, refuse_entries

Key = tuple[Any, ...]


def level_columns(levels: Iterable[str | Sequence[str]]) -> tuple[list[tuple[str, ...]], tuple[str, ...]]:
    """Each level's columns, and the columns that identify a leaf."""
    if isinstance(levels, str):
        raise TypeError(f"levels must be a list of lists of columns, such as [[{levels!r}]]")
    groups = [(level,) if isinstance(level, str) else tuple(level) for level in levels]
    columns = tuple(dict.fromkeys(column for group in groups for column in group))
    if not columns:
        raise ValueError("levels name no column; give for example [['state'], ['state', 'city']]")
    return groups, next((group for group in groups if sorted(group) == sorted(columns)), columns)


def leaf_keys(frame: Any, columns: Sequence[str]) -> list[Key]:
    """The distinct combinations of these columns that occur, in order of first appearance."""
    import narwhals as nw

    table = frame if isinstance(frame, Mapping) else nw.from_native(frame, eager_only=True)
    present = list(table if isinstance(table, Mapping) else table.columns)
    for column in columns:
        if column not in present:
            raise ValueError(f"there is no column {column!r}; the columns are {present}")
    if isinstance(table, Mapping):
        keys = list(dict.fromkeys(zip(*(table[column] for column in columns), strict=True)))
        empty = [c for i, c in enumerate(columns) if any(key[i] is None or key[i] != key[i] for key in keys)]
    else:
        distinct = table.select(*columns).unique(keep="first", maintain_order=True)
        keys = list(zip(*(distinct[column].to_list() for column in columns), strict=True))
        empty = [column for column in columns if distinct[column].null_count()]
    if empty:
        raise ValueError(f"column {empty[0]!r} has a missing key; if 'NA' or 'N/A' is a real key, read it as text")
    if not keys:
        raise ValueError("the frame has no rows")
    return keys


def from_keys(frame: Any, levels: Iterable[str | Sequence[str]]) -> Structure:
    groups, columns = level_columns(levels)
    leaves = leaf_keys(frame, columns)
    names_leaves = columns in groups
    distinct = {frozenset(group): group for group in reversed(groups)}
    groups = [group for group in dict.fromkeys(groups) if group in distinct.values() and set(group) != set(columns)]
    refuse_entries((len(groups) + 1) * len(leaves))

    values = dict(zip(columns, zip(*leaves, strict=True), strict=True))
    grouped = [_group([values[column] for column in group], len(leaves)) for group in groups]
    # A level that tells all leaves apart is the leaves, although it may not name every column.
    for group, (keys, _) in zip(groups, grouped, strict=True):
        if len(keys) == len(leaves) and not names_leaves:
            columns, leaves = group, keys
    grouped = [part for group, part in zip(groups, grouped, strict=True) if group != columns]
    groups = [group for group in groups if group != columns]
    if all(len(keys) > 1 for keys, _ in grouped):
        groups, grouped = [(), *groups], [_group([], len(leaves)), *grouped]
    firsts = np.cumsum([0, *(len(keys) for keys, _ in grouped)])
    rows = np.concatenate([first + np.array(codes) for first, (_, codes) in zip(firsts[:-1], grouped, strict=True)])
    aggregation = csr_array((np.ones(len(rows)), (rows, np.tile(np.arange(len(leaves)), len(groups)))))

    by_level = [*zip(groups, (keys for keys, _ in grouped), strict=True), (columns, leaves)]
    nodes = [_name(group, key, False) for group, keys in by_level for key in keys]
    if len(set(nodes)) < len(nodes):  # such as store 1 and item 1
        nodes = [_name(group, key, True) for group, keys in by_level for key in keys]
    labels: list[Name] = [label for group, keys in by_level for label in ["/".join(group) or "total"] * len(keys)]
    return Structure(aggregation, nodes, labels)


def _group(columns: list[Key], count: int) -> tuple[list[Key], list[int]]:
    index: dict[Key, int] = {}
    codes = [index.setdefault(key, len(index)) for key in (zip(*columns, strict=True) if columns else [()] * count)]
    return list(index), codes


def _name(columns: Sequence[str], key: Key, qualified: bool) -> str:
    parts = [str(value).replace("\\", "\\\\").replace("/", "\\/") for value in key]
    if qualified:
        parts = [f"{column}={part}" for column, part in zip(columns, parts, strict=True)]
    return "/".join(parts) if columns else "total"
