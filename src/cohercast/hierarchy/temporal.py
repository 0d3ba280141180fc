"""Blocks of time, alone or crossed with another hierarchy."""

from collections.abc import Iterable

import numpy as np
import scipy.sparse

from cohercast._checks import one_of, whole_number
from cohercast.hierarchy.structure import Name, Structure, refuse_entries


def temporal(orders: Iterable[int], how: str) -> Structure:
    one_of("how", how, ("sum", "mean"))
    blocks = sorted((whole_number("a block length", order, most=1_000_000) for order in orders), reverse=True)
    if len(set(blocks)) < len(blocks):
        raise ValueError(f"a block length is repeated in {blocks}")
    if len(blocks) < 2 or blocks[-1] != 1:
        raise ValueError(f"block lengths must include 1 and at least one longer, such as [24, 6, 1]; got {blocks}")
    period = blocks[0]
    for block in blocks:
        if period % block:
            raise ValueError(f"blocks of {block} do not divide the period {period}")
    refuse_entries(period * (len(blocks) - 1))
    lengths = np.repeat(blocks[:-1], [period // block for block in blocks[:-1]])
    weights = np.repeat(1 / lengths if how == "mean" else np.ones(len(lengths)), lengths)
    columns = np.tile(np.arange(period), len(blocks) - 1)
    return Structure(
        scipy.sparse.csr_array((weights, columns, np.cumsum([0, *lengths]))),
        [f"k{block}_{i + 1}" for block in blocks for i in range(period // block)],
        [f"k{block}" for block in blocks for _ in range(period // block)],
        period,
    )


def cross(space: Structure, time: Structure) -> Structure:
    """Every (node, block) pair, node by node; the pairs of two leaves come last."""
    assert space.level_labels is not None
    assert time.level_labels is not None
    summing = [
        scipy.sparse.vstack([s.aggregation, scipy.sparse.eye_array(s.aggregation.shape[1])]) for s in (space, time)
    ]
    leaves = space.aggregation.shape[1] * time.period
    refuse_entries(summing[0].nnz * summing[1].nnz - leaves)
    node, block = np.divmod(np.arange(len(space.nodes) * len(time.nodes)), len(time.nodes))
    is_leaf = (node >= space.aggregation.shape[0]) & (block >= time.aggregation.shape[0])
    order = np.argsort(is_leaf, kind="stable")
    pairs = list(zip((node if space.order is None else space.order[node])[order], block[order], strict=True))
    nodes: list[Name] = [f"{space.nodes[i]}@{time.nodes[j]}" for i, j in pairs]
    labels: list[Name] = [f"{space.level_labels[i]}@{time.level_labels[j]}" for i, j in pairs]
    return Structure(scipy.sparse.kron(*summing, format="csr")[order[:-leaves]], nodes, labels, time.period)
