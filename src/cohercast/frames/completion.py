"""Rows for the nodes that a frame of forecasts leaves out."""

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cohercast.frames.aligned import Aligned
from cohercast.frames.columns import CUTOFF, ID, TIME, Frame, encode, loosely_spelled
from cohercast.hierarchy import Hierarchy


def with_all_nodes(frame: Frame, hierarchy: Hierarchy) -> Frame:
    """The frame, and then a row of keys for each node that one of its times lacks. Blocks of time get none."""
    keys, nodes = [name for name in (CUTOFF, TIME) if name in frame.names], len(hierarchy.nodes)
    times = frame.coded(TIME)
    if CUTOFF in keys:
        times = encode(pa.array(frame.coded(CUTOFF).codes * np.int64(len(times.distinct)) + times.codes))
    if hierarchy.period > 1 or len(frame.table) >= len(times.distinct) * nodes:
        return frame
    aligned = Aligned(frame, hierarchy, ())
    lacking, example = np.ones(aligned.shape, bool), np.empty(aligned.shape[0], np.intp)
    lacking.reshape(-1)[aligned.cells] = False
    example[aligned.cells // nodes] = np.arange(len(frame.table))
    _refuse_misspelt(frame, [str(name) for name in hierarchy.nodes], np.asarray(lacking.all(axis=0)))
    node, row = np.nonzero(lacking.T)

    table, backend = frame.table, frame.table.implementation
    ids = nw.new_series(ID, [str(name) for name in hierarchy.nodes], nw.String, backend=backend)[node]
    if table.schema[ID].is_integer() and all(isinstance(name, int) for name in hierarchy.nodes):
        ids = ids.cast(table.schema[ID])
    else:
        table = table.with_columns(nw.col(ID).cast(nw.String))
    added = nw.maybe_reset_index(table.select(keys)[example[row]]).with_columns(nw.maybe_reset_index(ids))
    whole = nw.maybe_reset_index(nw.concat([table, added], how="diagonal"))
    return frame.derived(whole, np.r_[: len(table), example[row]])


def _refuse_misspelt(frame: Frame, nodes: list[str], absent: NDArray[np.bool_]) -> None:
    """A slip in a hierarchy's file makes one node two, of which the second would pass for having no forecasts."""
    folded = list(map(loosely_spelled, nodes))
    present = {folded[i]: nodes[i] for i in np.flatnonzero(~absent)}
    if twins := [i for i in np.flatnonzero(absent) if folded[i] in present]:
        raise ValueError(
            f"the hierarchy has both {present[folded[twins[0]]]!r} and {nodes[twins[0]]!r}, for which {frame.source} "
            "has no rows; if they are one node, spell them alike"
        )
