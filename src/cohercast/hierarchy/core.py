"""The `Hierarchy` class."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from cohercast import _kernels
from cohercast._checks import Floats, Integers, as_floats, as_real
from cohercast._files import replacing
from cohercast.hierarchy import constraints, files, graph, keys, structure, temporal
from cohercast.hierarchy.structure import Name, Structure

_DENSE_ENTRIES = 8192  # below this, NumPy's product beats the overhead of a sparse one
_SEQUENCES = (list, tuple)


class Hierarchy:
    """Which series add up to which. Build one with a ``from_*`` method or `temporal`.

    Attributes
    ----------
    nodes : tuple
        Names in the order of every array's last axis: aggregates first, then leaves.
    leaves : tuple
        Names of the leaves.
    levels : dict
        Each level's name, and the names of its nodes.
    level_labels, level_index : sequence of length nodes
        Each node's level, by name and by its position in `levels`.
    positions, leaf_positions : array of int
        Where the aggregates and then the leaves, or the leaves alone, stand among the nodes.
    summing_matrix : scipy.sparse.csr_array of shape (nodes, leaves)
    aggregation_matrix : scipy.sparse.csr_array of shape (aggregates, leaves)
    period : int
        Ticks that a temporal hierarchy spans; otherwise 1.

    Examples
    --------
    >>> h = Hierarchy.from_edges({"total": ["north", "south"]})
    >>> h.nodes
    ('total', 'north', 'south')
    >>> h.aggregate([1, 2])
    array([3., 1., 2.])
    """

    def __init__(self, parts: Structure) -> None:
        if not isinstance(parts, Structure):
            raise TypeError("build a Hierarchy with from_edges, from_matrix, from_keys, from_constraints or temporal")
        matrix = parts.aggregation
        self.aggregation_matrix = csr_array(
            (matrix.data, matrix.indices.astype(np.intc, copy=False), matrix.indptr.astype(np.intc)), matrix.shape
        )
        self.nodes = structure.unique_names(parts.nodes, sum(matrix.shape))
        self.period = parts.period
        self._order = parts.order
        self._given_labels = parts.level_labels

    @classmethod
    def from_edges(cls, edges: graph.Edges) -> Hierarchy:
        """From a mapping of parents to children, or from (parent, child) pairs.

        A node may have several parents, so long as no node counts a leaf twice. For other weights than 1, map
        each child to its weight, or give (parent, child, weight).

        Examples
        --------
        >>> Hierarchy.from_edges({"net": {"load": 1, "solar": -1}}).aggregate([5, 2])
        array([3., 5., 2.])
        """
        return cls(graph.from_edges(edges))

    @classmethod
    def from_matrix(
        cls,
        agg: Any,
        names: Iterable[Any] | None = None,
        levels: Mapping[Any, Iterable[Any]] | Iterable[Any] | None = None,
    ) -> Hierarchy:
        """From an aggregation matrix.

        Parameters
        ----------
        agg : array or sparse matrix of shape (aggregates, leaves)
            Any finite weights.
        names : sequence of length aggregates + leaves, optional
        levels : sequence of one level name a node, or mapping of levels to node names, optional
            By default the leaves, then one level for each step of containment above them.
        """
        matrix = _as_sparse("agg", agg)
        k, m = matrix.shape
        if names is None:
            names = [*(f"aggregate {i}" for i in range(k)), *(f"leaf {j}" for j in range(m))]
        nodes = structure.unique_names(names, k + m)
        for i in np.flatnonzero(np.diff(matrix.indptr) == 0):
            raise ValueError(f"row {i} of agg ({nodes[i]!r}) is all zero; an aggregate needs at least one leaf")
        return cls(Structure(matrix, nodes, None if levels is None else structure.labels_from(levels, nodes)))

    @classmethod
    def from_keys(cls, frame: Any, levels: Iterable[str | Sequence[str]]) -> Hierarchy:
        """From columns of keys, nested or crossed.

        Parameters
        ----------
        frame : data frame, or mapping of column names to sequences
        levels : list of lists of column names
            Each list groups the rows into one level. The leaves are the combinations of all these
            columns that occur. A total is added unless a level already has a single group. A branch may
            end early: a state whose only row has no city is a leaf.

        Examples
        --------
        >>> shops = {"state": ["A", "A", "B"], "city": ["x", "y", "z"]}
        >>> Hierarchy.from_keys(shops, [["state"], ["state", "city"]]).nodes
        ('total', 'A', 'B', 'A/x', 'A/y', 'B/z')
        """
        return cls(keys.from_keys(frame, levels))

    @classmethod
    def from_constraints(cls, matrix: Any, names: Iterable[Any] | None = None) -> Hierarchy:
        """From constraints ``matrix @ values = 0``, which may be redundant.

        The nodes keep the order of the columns. The earliest columns that the constraints
        determine act as aggregates, and the rest are the `leaves`.
        """
        sparse = _as_sparse("matrix", matrix)
        count = sparse.shape[1]
        nodes = structure.unique_names((f"node {j}" for j in range(count)) if names is None else names, count)
        return cls(constraints.from_constraints(sparse, nodes))

    @classmethod
    def temporal(cls, orders: Iterable[int], how: str = "sum") -> Hierarchy:
        """Blocks of time, each the ``"sum"`` or the ``"mean"`` of its ticks. The longest block is the period.

        Examples
        --------
        >>> Hierarchy.temporal([4, 2, 1]).nodes
        ('k4_1', 'k2_1', 'k2_2', 'k1_1', 'k1_2', 'k1_3', 'k1_4')
        """
        return cls(temporal.temporal(orders, how))

    def cross(self, blocks: Hierarchy) -> Hierarchy:
        """The cross-temporal hierarchy of these nodes over temporal `blocks`, with nodes named ``node@block``."""
        if not isinstance(blocks, Hierarchy) or self.period > 1 or not 1 < blocks.period == len(blocks.leaves):
            raise ValueError("cross takes a hierarchy of series and then a temporal one: regions.cross(day)")
        return Hierarchy(temporal.cross(self._structure, blocks._structure))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON, with the levels and weights, that `load` and the command line's ``--hierarchy`` read."""
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(files.as_document(self._structure), ensure_ascii=False), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Hierarchy:
        """From a file that `save` wrote."""
        try:
            return cls(files.from_document(json.loads(Path(path).read_bytes())))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a saved hierarchy: {error}") from None

    @cached_property
    def leaves(self) -> tuple[Name, ...]:
        return tuple(self.nodes[j] for j in self.leaf_positions.tolist())

    @cached_property
    def levels(self) -> dict[Name, tuple[Name, ...]]:
        members: dict[Name, list[Name]] = {}
        for node, label in zip(self.nodes, self.level_labels, strict=True):
            members.setdefault(label, []).append(node)
        return {label: tuple(nodes) for label, nodes in members.items()}

    @cached_property
    def summing_matrix(self) -> csr_array:
        identity = scipy.sparse.eye_array(self.aggregation_matrix.shape[1])
        stacked = scipy.sparse.vstack([self.aggregation_matrix, identity], format="csr")
        return stacked if self._order is None else stacked[np.argsort(self._order)]

    def aggregate(self, leaf_values: ArrayLike) -> Floats:
        """Every node's value, (..., nodes), from the leaves', (..., leaves)."""
        values = by_label("leaf_values", leaf_values, self.leaves)
        k, m = self.aggregation_matrix.shape
        if values.shape[-1:] != (m,):
            raise ValueError(f"leaf_values has shape {values.shape}, but its last axis must hold the {m} leaves")
        return self._added_up(values.reshape(-1, m)).reshape(*values.shape[:-1], k + m)

    def _from_leaves_of(self, rows: Floats) -> Floats:
        """Every node's value from those of the leaves among (rows, nodes)."""
        k = self.aggregation_matrix.shape[0]
        in_place = self._order is None and rows.flags.c_contiguous
        return self._added_up(rows[:, k:] if in_place else rows.take(self.leaf_positions, axis=1))

    def _added_up(self, leaves: Floats) -> Floats:
        k, nodes = self.aggregation_matrix.shape[0], np.empty((len(leaves), len(self.nodes)))
        _kernels.variant("linear").SparseRows(self.aggregation_matrix).multiply(leaves, nodes[:, :k])
        nodes[:, k:] = leaves
        return nodes if self._order is None else nodes.take(np.argsort(self._order), axis=1)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Hierarchy)
            and (self.nodes, self.leaves, self.period) == (other.nodes, other.leaves, other.period)
            and (self.aggregation_matrix != other.aggregation_matrix).nnz == 0
            and self.levels == other.levels
        )

    def __hash__(self) -> int:
        return hash(self.nodes)

    def __repr__(self) -> str:
        k, m = self.aggregation_matrix.shape
        return f"Hierarchy({k} aggregates, {m} leaves{f', period {self.period}' if self.period > 1 else ''})"

    @cached_property
    def level_labels(self) -> Sequence[Name]:
        if self._given_labels is not None:
            return self._given_labels
        heights = structure.containment_heights(self.aggregation_matrix)
        return structure.labels_from_heights(heights, self.aggregation_matrix.shape[1])

    @cached_property
    def level_index(self) -> Integers:
        """Each node's level, as its position in `levels`."""
        position = {label: i for i, label in enumerate(self.levels)}
        return np.array([position[label] for label in self.level_labels])

    @cached_property
    def positions(self) -> Integers:
        """Where the aggregates, then the leaves, stand among the nodes."""
        return np.arange(len(self.nodes)) if self._order is None else self._order

    @cached_property
    def leaf_positions(self) -> Integers:
        return self.positions[self.aggregation_matrix.shape[0] :]

    @cached_property
    def _fastest_matrix(self) -> Any:
        matrix = self.aggregation_matrix
        return matrix.toarray() if matrix.shape[0] * matrix.shape[1] <= _DENSE_ENTRIES else matrix

    @cached_property
    def _constraints(self) -> Any:
        """C = [I, -A] in the nodes' order, so that C @ values is the incoherence; dense if small."""
        k = self.aggregation_matrix.shape[0]
        if isinstance(self._fastest_matrix, np.ndarray):
            stacked = np.hstack([np.eye(k), -self._fastest_matrix])
        else:
            stacked = scipy.sparse.hstack([scipy.sparse.eye_array(k), -self.aggregation_matrix], format="csr")
        return stacked if self._order is None else stacked[:, np.argsort(self._order)]

    @property
    def _structure(self) -> Structure:
        return Structure(self.aggregation_matrix, self.nodes, self.level_labels, self.period, self._order)


def by_label(name: str, values: Any, names: Sequence[Name]) -> Floats:
    """Floats whose last axis follows `names`: by label for frames, series and lists of them, otherwise by position."""
    if isinstance(values, _SEQUENCES) and values and _labels(values[0]) is not None:
        values = [by_label(name, part, names) for part in values]
    array = as_floats(name, values)
    order = None if array is values else label_order(name, values, names)
    return array if order is None else array.take(order, axis=-1)


def label_order(name: str, values: Any, names: Sequence[Name]) -> list[int] | None:
    """Where each of `names` stands among a frame's columns or a series' index; None if these do not name any."""
    if (given := _labels(values)) is None:
        return None
    labels, wanted = [str(label) for label in given], dict.fromkeys(map(str, names))
    position = {label: i for i, label in enumerate(labels)}
    if len(labels) == len(wanted) and position.keys() == wanted.keys():
        return [position[label] for label in wanted]
    # An unlabelled frame is numbered from 0, which may meet some whole-number names by chance.
    if position.keys().isdisjoint(wanted) or list(given) == list(range(len(labels))):
        return None
    faults = {
        "lacks": [label for label in wanted if label not in position],
        "should not have": [label for label in position if label not in wanted],
        "repeats": [label for i, label in enumerate(labels) if position[label] != i],
    }
    found = (f"{fault} {', '.join(map(repr, of[:5]))}{', ...' * (len(of) > 5)}" for fault, of in faults.items() if of)
    raise ValueError(
        f"{name} is read by label, but {' and '.join(found)}; correct the labels, or pass an array to go by position"
    )


def _labels(values: Any) -> Iterable[Any] | None:
    """Of an Arrow table, a pandas or Polars frame, or a pandas series."""
    labels = getattr(values, "column_names", getattr(values, "columns", getattr(values, "index", None)))
    return labels if isinstance(labels, Iterable) else None


def require_nonnegative_weights(hierarchy: Hierarchy) -> None:
    matrix = hierarchy.aggregation_matrix
    if matrix.data.min() < 0:
        node = hierarchy.nodes[hierarchy.positions[matrix.tocoo().row[matrix.data < 0][0]]]
        raise ValueError(
            f"nonnegative bounds the leaves, but {node!r} subtracts some of them; with from_constraints, put the "
            "columns of totals before those of their parts, or in batch use bounds="
        )


def require_hierarchy(value: object) -> Hierarchy:
    if not isinstance(value, Hierarchy):
        raise TypeError(f"expected a Hierarchy, such as Hierarchy.from_matrix(agg), not {type(value).__name__}")
    return value


def _as_sparse(name: str, matrix: Any) -> csr_array:
    values = matrix if scipy.sparse.issparse(matrix) else as_real(name, matrix)
    if values.ndim != 2 or 0 in values.shape:
        raise ValueError(f"{name} must be a matrix with at least one row and column, but has shape {values.shape}")
    if values.dtype.kind == "c":
        raise TypeError(f"{name} must hold real numbers, not {values.dtype}")
    structure.refuse_entries(max(values.shape))
    sparse = csr_array(values.astype(float))
    sparse.check_format(full_check=True)
    structure.refuse_entries(sparse.nnz)
    sparse.sum_duplicates()
    sparse.eliminate_zeros()
    for entry in np.flatnonzero(~np.isfinite(sparse.data)):
        row = np.searchsorted(sparse.indptr, entry, side="right") - 1
        raise ValueError(f"{name} holds {sparse.data[entry]} at row {row}, column {sparse.indices[entry]}")
    return sparse
