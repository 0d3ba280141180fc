"""A hierarchy from columns of keys, nested or crossed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from cohercast._checks import Integers
from cohercast.hierarchy.structure import Name, Structure, refuse_entries


class Column(NamedTuple):
    codes: Integers  # each row's position in `texts`; 0 where its key is missing
    texts: list[str]


class Grouping(NamedTuple):
    """Rows that share their keys. Groups are numbered in order of first appearance."""

    codes: Integers  # each row's group
    firsts: Integers  # each group's first row


class Level(NamedTuple):
    columns: tuple[str, ...]
    rows: Integers  # a leaf of each of its nodes


def level_columns(levels: Iterable[str | Sequence[str]]) -> tuple[list[tuple[str, ...]], tuple[str, ...]]:
    """Each level's columns, and the columns that identify a leaf."""
    if isinstance(levels, str):
        raise TypeError(f"levels must be a list of lists of columns, such as [[{levels!r}]]")
    groups = [(level,) if isinstance(level, str) else tuple(level) for level in levels]
    columns = tuple(dict.fromkeys(column for group in groups for column in group))
    if not columns:
        raise ValueError("levels name no column; give for example [['state'], ['state', 'city']]")
    return groups, next((group for group in groups if sorted(group) == sorted(columns)), columns)


def from_keys(frame: Any, levels: Iterable[str | Sequence[str]]) -> Structure:
    groups, columns = level_columns(levels)
    keys, count = _leaf_keys(frame, columns)
    names_leaves = columns in groups
    distinct = {frozenset(group): group for group in reversed(groups)}
    groups = [group for group in dict.fromkeys(groups) if group in distinct.values() and set(group) != set(columns)]
    refuse_entries((len(groups) + 1) * count)

    short = _short_leaves(keys, groups, count)
    grouped = {group: _group([keys[column] for column in group], count) for group in groups}
    # A level that tells all leaves apart is the leaves, although it may not name every column.
    for group in groups:
        if len(grouped[group].firsts) == count and not names_leaves and not short:
            columns = group
    grouped.pop(columns, None)
    if all(len(grouping.firsts) > 1 for grouping in grouped.values()):
        grouped = {(): _group([], count)} | grouped

    above, members, sizes = [], [], []
    for group, (codes, firsts) in grouped.items():
        kept = np.ones(len(firsts), bool)
        for known, rows in short:  # such a leaf is no part of a level below it, and is itself its own level's node
            kept[codes[rows]] &= set(group) < set(known)
        order = np.argsort(codes.astype(np.min_scalar_type(len(firsts))), kind="stable")
        above.append(Level(group, firsts[kept]))
        members.append(order[kept[codes[order]]] if short else order)
        sizes.append(np.bincount(codes)[kept])
    starts = np.r_[0, np.concatenate(sizes).cumsum()]
    aggregation = csr_array((np.ones(starts[-1]), np.concatenate(members), starts), shape=(len(starts) - 1, count))

    parts = [*above, Level(columns, np.arange(count))]
    nodes = _names(parts, keys, qualified=False) or _names(parts, keys, qualified=True)
    labels: list[Name] = []
    for group, rows in parts:
        labels += ["/".join(group) or "total"] * len(rows)
    for known, rows in short:
        for row in rows.tolist():
            labels[row - count] = "/".join(distinct.get(frozenset(known), columns))
    return Structure(aggregation, nodes, labels)


def _leaf_keys(frame: Any, columns: Sequence[str]) -> tuple[dict[str, Column], int]:
    """The distinct combinations of these columns that occur, in order of first appearance, and their number."""
    import narwhals.stable.v2 as nw

    table = frame if isinstance(frame, Mapping) else nw.from_native(frame, eager_only=True)
    present = list(table if isinstance(table, Mapping) else table.columns)
    if absent := [column for column in columns if column not in present]:
        raise ValueError(f"there is no column {absent[0]!r}; the columns are {present}")
    if not isinstance(table, Mapping):
        table = table.select(*columns).unique(keep="first", maintain_order=True).to_dict(as_series=False)
    keys = [_coded(table[column]) for column in columns]
    if len(lengths := {len(key.codes) for key in keys}) > 1:
        raise ValueError(f"the columns of keys must be equally long, but have {sorted(lengths)} rows")
    if 0 in lengths:
        raise ValueError("the frame has no rows")
    rows = _group(keys, *lengths).firsts
    return {name: Column(codes[rows], texts) for name, (codes, texts) in zip(columns, keys, strict=True)}, len(rows)


def _coded(column: Iterable[Any]) -> Column:
    values = column.tolist() if isinstance(column, np.ndarray) and column.dtype.kind in "iuU" else list(column)
    code = dict.fromkeys(values, 0)
    known = [value for value in code if type(value) in (str, int) or not _is_missing(value)]
    code.update(zip(known, range(1, len(known) + 1), strict=True))
    if len(known) < len(code) and all(isinstance(value, float) and value.is_integer() for value in known):
        known = list(map(int, known))  # pandas turns whole numbers with gaps into floats
    texts = ["", *(str(value).replace("\\", "\\\\").replace("/", "\\/") for value in known)]
    return Column(np.fromiter(map(code.__getitem__, values), np.intp, len(values)), texts)


def _is_missing(value: Any) -> bool:
    same = value == value  # pandas' NA gives NA
    return value is None or not (isinstance(same, bool | np.bool_) and same)


def _group(columns: Sequence[Column], count: int) -> Grouping:
    joint, size = np.zeros(count, np.intp), 1
    for codes, texts in columns:
        joint, size = joint * len(texts) + codes, size * len(texts)
        if size > 4 * count:
            used, joint = np.unique(joint, return_inverse=True)
            size = len(used)
    first, rows = np.full(size, count), np.arange(count)
    np.minimum.at(first, joint, rows)
    firsts = np.sort(first[first < count])
    first[joint[firsts]] = rows[: len(firsts)]
    return Grouping(first[joint], firsts)


def _short_leaves(keys: dict[str, Column], groups: list[tuple[str, ...]], count: int) -> list[Level]:
    """The leaves that lack some keys, by the columns that they have. Each must end a branch of some level."""
    if all(key.codes.all() for key in keys.values()):
        return []
    patterns = _group([Column(np.minimum(key.codes, 1), ["", "known"]) for key in keys.values()], count)
    short = []
    for pattern, first in enumerate(patterns.firsts):
        known = tuple(name for name, key in keys.items() if key.codes[first])
        if len(known) == len(keys):
            continue
        rows, lacking = np.flatnonzero(patterns.codes == pattern), next(name for name in keys if name not in known)
        hint = "if 'NA' or 'N/A' is a real key, read it as text"
        if not any(group and set(group) <= set(known) for group in groups):
            raise ValueError(f"column {lacking!r} has a missing key; {hint}")
        codes = _group([keys[name] for name in known], count).codes
        if len(shared := rows[np.bincount(codes)[codes[rows]] > 1]):
            raise ValueError(
                f"column {lacking!r} has a missing key under {_joined(Level(known, shared[:1]), keys, False)[0]!r}, "
                f"which has others too; remove that row if it is their sum, or else give it a key; {hint}"
            )
        short.append(Level(known, rows))
    return short


def _names(levels: list[Level], keys: dict[str, Column], qualified: bool) -> list[str]:
    """Every node's name. Unless `qualified`, there are none if two would collide, such as store 1 and item 1."""
    names: list[str] = []
    seen: set[str] = set()
    for level in levels:
        own = _joined(level, keys, qualified)
        names += own
        seen.update(() if qualified else own)
        if not qualified and len(seen) < len(names):
            return []
    return names


def _joined(level: Level, keys: dict[str, Column], qualified: bool) -> list[str]:
    parts, whole = [], True
    for name in level.columns:
        codes, texts = keys[name].codes[level.rows], keys[name].texts[1:]
        written = np.array([None, *([f"{name}={text}" for text in texts] if qualified else texts)], object)
        parts.append(written[codes].tolist())
        whole &= bool(codes.all())
    rows = zip(*parts, strict=True)
    if not whole:
        return ["/".join(part for part in row if part is not None) for row in rows]
    return list(map("/".join, rows)) if parts else ["total"]
