"""A hierarchy as JSON, with its levels and weights."""

from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from cohercast._checks import whole_number
from cohercast.hierarchy import structure
from cohercast.hierarchy.structure import Structure

FORMAT, _VERSION = "cohercast hierarchy", 1


def as_document(parts: Structure) -> dict[str, Any]:
    matrix, nodes = parts.aggregation, list(parts.nodes)
    ordered = nodes if parts.order is None else [nodes[i] for i in parts.order.tolist()]
    leaves, columns, weights = ordered[matrix.shape[0] :], matrix.indices.tolist(), matrix.data.tolist()
    sums = {
        str(node): {str(leaves[j]): weight for j, weight in zip(columns[a:b], weights[a:b], strict=True)}
        for node, (a, b) in zip(ordered, pairwise(matrix.indptr.tolist()), strict=False)
    }
    levels = list(parts.level_labels or ())
    return {
        "format": FORMAT,
        "version": _VERSION,
        "nodes": nodes,
        "levels": levels,
        "period": parts.period,
        "sums": sums,
    }


def from_document(document: Any) -> Structure:
    try:
        if (document["format"], document["version"]) != (FORMAT, _VERSION):
            raise ValueError(f"it is not version {_VERSION} of a {FORMAT}; a newer release may read it")
        nodes, sums = structure.unique_names(document["nodes"], len(document["nodes"])), document["sums"]
        position = {str(node): i for i, node in enumerate(nodes)}
        leaves = {name: j for j, name in enumerate(name for name in position if name not in sums)}
        weights = np.array([weight for row in sums.values() for weight in row.values()], float)
        columns = [leaves[leaf] for row in sums.values() for leaf in row]
        order = np.array([position[name] for name in (*sums, *leaves)])
        period = whole_number("period", document["period"])
        if not sums or not all(sums.values()) or not (np.isfinite(weights) & (weights != 0)).all():
            raise ValueError("each of its sums needs leaves, with finite weights other than 0")
        if len(leaves) % period:
            raise ValueError(f"its period of {period} does not divide its {len(leaves)} leaves")
        matrix = csr_array((weights, columns, np.cumsum([0, *map(len, sums.values())])), (len(sums), len(leaves)))
        labels = structure.labels_from(document["levels"], nodes)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"a part of it is missing or of the wrong kind: {error}") from None
    matrix.sort_indices()
    return Structure(matrix, nodes, labels, period, None if (np.diff(order) == 1).all() else order)
