"""A `Hierarchy` from Nixtla's `S_df` and `tags`."""

from collections.abc import Iterable, Mapping
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse

from cohercast.frames.columns import ID, Frame
from cohercast.hierarchy import Hierarchy

Tags = Mapping[str, Iterable[Any]] | None
_BLOCK_VALUES = 2**22


def hierarchy(S_df: Any, tags: Tags = None) -> Hierarchy:
    """The hierarchy of a summing matrix with a ``unique_id`` column and one column a leaf, in any order.

    `tags` maps each level to its ids; without it, levels follow from the structure. A `Hierarchy` is returned as it is.
    """
    if isinstance(S_df, Hierarchy):
        return S_df
    frame = Frame.of(S_df, "S_df")
    coded = frame.coded(ID)
    frame.refuse_repeats(coded.codes.astype(np.intp), len(coded.distinct), [ID])
    ids = [str(name) for name in coded.distinct.to_pylist()]
    columns = [name for name, dtype in frame.table.schema.items() if name != ID and dtype != nw.String]
    leaves, step = [str(name) for name in columns], max(1, _BLOCK_VALUES // len(ids))
    if not columns:
        raise ValueError(f"{frame.source} needs one column for each leaf")
    blocks = []
    for names in (columns[first : first + step] for first in range(0, len(columns), step)):
        block = (
            frame.table.drop(ID) if len(names) == len(frame.names) - 1 else frame.table.select(nw.col(*names))
        ).to_numpy()
        if block.dtype.kind not in "fiub" or not np.isfinite(block).all():
            block = np.column_stack([frame.numbers(name) for name in names])
            for row, column in np.argwhere(np.isnan(block)):
                raise ValueError(f"{frame.place(names[column], row)} is empty; write 0 where a node lacks a leaf")
        blocks.append(scipy.sparse.csr_array(block))
    matrix = scipy.sparse.hstack(blocks, format="csr")

    leaf_of = {leaf: j for j, leaf in enumerate(leaves)}
    own = np.array([leaf_of.get(str(name), -1) for name in ids])
    rows = np.flatnonzero(own >= 0)
    wrong = matrix[rows] - scipy.sparse.eye_array(len(leaves), format="csr")[own[rows]]
    for row in rows[wrong.nonzero()[0]]:
        raise ValueError(f"{frame.place(ID, row)}: the leaf {ids[row]!r} must have 1 in its own column and 0 elsewhere")
    aggregates = np.flatnonzero(own < 0)
    if not len(aggregates):
        raise ValueError(f"{frame.source} has no aggregates: every row is a leaf")
    levels = None if tags is None else {level: list(map(str, members)) for level, members in tags.items()}
    return Hierarchy.from_matrix(matrix[aggregates], [*(ids[i] for i in aggregates), *leaves], levels)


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
