"""A `Hierarchy` from Nixtla's `S_df` and `tags`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse

from cohercast.frames import roles
from cohercast.frames.columns import BLOCK, ID, TIME, Frame
from cohercast.frames.keyed import MARKS, Keys, node_names
from cohercast.hierarchy import Hierarchy
from cohercast.hierarchy.structure import Structure

Tags = Mapping[str, Iterable[Any]] | None
LEVEL = "level"
_BLOCK_VALUES = 2**22


def hierarchy(S_df: Any, tags: Tags = None) -> Hierarchy:
    """The hierarchy of a summing matrix with a ``unique_id`` column and one column a leaf, in any order.

    `tags` maps each level to its ids. Without it, levels come from a column ``level``, or else from the structure.
    `S_df` may also be hierarchicalforecast's sparse or temporal matrix, or a frame with an index like sktime's.
    A `Hierarchy` is returned as it is.
    """
    if isinstance(S_df, Hierarchy):
        return S_df
    levels: Any = None if tags is None else {level: list(map(str, members)) for level, members in tags.items()}
    if hasattr(S_df, "row_labels"):
        ids, leaves = ([str(name) for name in names] for names in (S_df.row_labels, S_df.col_labels))
        matrix = scipy.sparse.csr_array(S_df.to_csr())
        return _of_matrix(matrix, ids, leaves, levels, S_df.id_col == BLOCK, lambda row: f"S_df, row {row}")
    if (
        nw.dependencies.is_pandas_dataframe(S_df)
        and S_df.index.names == [None]
        and {ID, BLOCK}.isdisjoint(S_df.columns)
    ):
        S_df = S_df.rename_axis(ID) if S_df.columns.isin(S_df.index).any() else S_df
    frame = Frame.of(S_df, "S_df")
    if frame.pandas and frame.pandas.keys and TIME in frame.names:
        if tags is not None:
            raise ValueError("the index of S_df gives the levels; leave tags out")
        return of_keys(frame.pandas.keys, frame.pandas.nodes)
    key = BLOCK if BLOCK in frame.names else ID
    coded = frame.coded(key)
    frame.refuse_repeats(coded.codes.astype(np.intp), len(coded.distinct), [key])
    ids = [str(name) for name in coded.distinct.to_pylist()]
    others = {key, *(frame.pandas.keys if frame.pandas else ())}
    if LEVEL in frame.names and LEVEL not in ids:
        others.add(LEVEL)
        if levels is None:
            levels, labels = {}, frame.coded(LEVEL)
            for name, label in zip(ids, labels.distinct.take(labels.codes).to_pylist(), strict=True):
                levels.setdefault(int(label) if isinstance(label, float) else label, []).append(name)
    known, labels_only = set(ids), (nw.String, nw.Categorical, nw.Enum)
    columns = [
        name
        for name, dtype in frame.table.schema.items()
        if name not in others
        and (str(name) in known or (dtype not in labels_only and not roles.SAVED_INDEX.fullmatch(str(name))))
    ]
    spelled = {name.casefold(): name for name in ids} | {name: name for name in ids}
    leaves = [spelled.get(name) or spelled.get(name.casefold(), name) for name in map(str, columns)]
    step = max(1, _BLOCK_VALUES // len(ids))
    if tags is None and levels is not None and (unlisted := [leaf for leaf in leaves if leaf not in known]):
        levels.setdefault("leaves", []).extend(unlisted)  # the matrix has rows only for aggregates
    if not columns:
        raise ValueError(f"{frame.source} needs one column for each leaf")
    blocks = []
    for names in (columns[first : first + step] for first in range(0, len(columns), step)):
        block = (
            frame.table.drop(key) if len(names) == len(frame.names) - 1 else frame.table.select(nw.col(*names))
        ).to_numpy()
        if block.dtype.kind not in "fiub" or not np.isfinite(block).all():
            block = np.column_stack([frame.numbers(name) for name in names])
            for row, column in np.argwhere(np.isnan(block)):
                raise ValueError(f"{frame.place(names[column], row)} is empty; write 0 where a node lacks a leaf")
        blocks.append(scipy.sparse.csr_array(block))
    matrix = scipy.sparse.hstack(blocks, format="csr")
    return _of_matrix(matrix, ids, leaves, levels, key == BLOCK, partial(frame.place, key))


def _of_matrix(
    matrix: Any, ids: list[str], leaves: list[str], levels: Any, temporal: bool, place: Callable[[int], str]
) -> Hierarchy:
    if temporal:  # the leaves are named like month-1 to month-12, and must be in that order
        order = sorted(range(len(leaves)), key=lambda j: (len(leaves[j]), leaves[j]))
        matrix, leaves = matrix[:, order], [leaves[j] for j in order]
    leaf_of = {leaf: j for j, leaf in enumerate(leaves)}
    own = np.array([leaf_of.get(str(name), -1) for name in ids])
    rows = np.flatnonzero(own >= 0)
    wrong = matrix[rows] - scipy.sparse.eye_array(len(leaves), format="csr")[own[rows]]
    if len(faulty := rows[wrong.nonzero()[0]]):
        raise ValueError(
            f"{place(faulty[0])}: the leaf {ids[faulty[0]]!r} must have 1 in its own column and 0 elsewhere"
        )
    aggregates = np.flatnonzero(own < 0)
    if not len(aggregates):
        raise ValueError(f"{place(0)} and every other row is a leaf, so there are no aggregates")
    h = Hierarchy.from_matrix(matrix[aggregates], [*(ids[i] for i in aggregates), *leaves], levels)
    return Hierarchy(Structure(h.aggregation_matrix, h.nodes, h.level_labels, len(leaves))) if temporal else h


def same_sums(first: Hierarchy, second: Hierarchy) -> bool:
    """Whether two hierarchies differ at most in the order of their nodes."""
    if any(
        set(map(str, a)) != set(map(str, b)) for a, b in ((first.nodes, second.nodes), (first.leaves, second.leaves))
    ):
        return False
    one, other = (
        h.summing_matrix[np.argsort([str(n) for n in h.nodes])][:, np.argsort([str(n) for n in h.leaves])]
        for h in (first, second)
    )
    return bool((one != other).nnz == 0)


def of_keys(columns: Sequence[Any], nodes: Sequence[Keys]) -> Hierarchy:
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
    matrix = scipy.sparse.csr_array((np.ones(len(pairs)), tuple(zip(*pairs, strict=True))), (len(sums), len(leaves)))
    names, order = node_names(columns, nodes), [*sums, *leaves]
    levels = ["/".join(labels[i] for i in kept[row]) or "total" for row in order]
    return Hierarchy.from_matrix(matrix, [names[row] for row in order], levels)
