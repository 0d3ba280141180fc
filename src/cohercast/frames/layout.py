"""How a hierarchy's nodes appear in a frame: as series, or as blocks of time as `aggregate_time` gives them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cohercast._checks import Integers
from cohercast.frames.columns import CUTOFF, ID, TARGET, TIME, Frame, Times, encode
from cohercast.frames.roles import NODE as NODE
from cohercast.frames.timeline import Timeline
from cohercast.hierarchy import Hierarchy


class RowNames(NamedTuple):
    """Each row's position among `names`, which are ``unique_id``, or ``unique_id@node`` for blocks of time."""

    frame: Frame
    codes: Any
    names: list[str]

    def among(self, names: list[str], ignored: Any = ()) -> Integers:
        """Each row's position among other names; -1 for the `ignored`."""
        position = dict.fromkeys(ignored, -1) | {name: i for i, name in enumerate(names)}
        found = [position.get(name) for name in self.names]
        if None in found:
            raise self.unknown_name(found.index(None))
        return np.asarray(np.array(found).take(self.codes))

    def unknown_name(self, code: int, rows: Any = True) -> ValueError:
        row = int(((self.codes == code) & rows).argmax())
        return ValueError(f"{self.frame.place(ID, row)}: {self.names[code]!r} is not in the hierarchy")


def ids_of(frame: Frame, column: str = ID) -> RowNames:
    coded = frame.coded(column)
    return RowNames(frame, coded.codes, [str(name) for name in coded.distinct.to_pylist()])


class Layout:
    """A purely temporal hierarchy applies to each series of a frame apart. For any other, `series` is None."""

    def __init__(self, hierarchy: Hierarchy) -> None:
        self.hierarchy, self.temporal = hierarchy, hierarchy.period > 1
        self.nodes = [str(node) for node in hierarchy.nodes]
        self.by_series = self.temporal and "@" not in self.nodes[0]

    def names(self, series: str | None) -> list[str]:
        return self.nodes if series is None else [f"{series}@{node}" for node in self.nodes]

    def ids(self, series: str | None) -> list[str]:
        """Every ``unique_id`` that the nodes have."""
        if not self.temporal:
            return self.nodes
        return list(dict.fromkeys(name.rpartition("@")[0] for name in self.names(series)))

    def observed(self, series: str | None) -> list[str]:
        """The ids whose values an `OnlineReconciler` observes, in its order."""
        names = self.names(series)
        leaves = [names[i] for i in self.hierarchy.leaf_positions[:: self.hierarchy.period].tolist()]
        return [leaf.rpartition("@")[0] for leaf in leaves] if self.temporal else leaves

    def named(self, frame: Frame) -> RowNames:
        ids = ids_of(frame)
        if not self.temporal:
            return ids
        if NODE not in frame.names:
            raise ValueError(
                f"{frame.source} has no column {NODE!r}, which says what block of time a row is for; see aggregate_time"
            )
        blocks = ids_of(frame, NODE)
        both = encode(pa.array(ids.codes.astype(np.int64) * len(blocks.names) + blocks.codes))
        pairs = (divmod(code, len(blocks.names)) for code in both.distinct.to_pylist())
        return RowNames(frame, both.codes, [f"{ids.names[i]}@{blocks.names[j]}" for i, j in pairs])

    @cached_property
    def blocks(self) -> dict[str, tuple[int, int]]:
        """The first and last tick of each block of time, within its period."""
        summing, period = self.hierarchy.summing_matrix, self.hierarchy.period
        first, last = (
            end.reduceat(summing.indices % period, summing.indptr[:-1]).tolist() for end in (np.minimum, np.maximum)
        )
        return {node.rpartition("@")[2]: (first[i], last[i]) for i, node in enumerate(self.nodes)}

    def spans(self, frame: Frame) -> Integers:
        """(rows, 2): the first and last tick of each row's block."""
        blocks = ids_of(frame, NODE)
        return np.array(list(self.blocks.values()))[blocks.among(list(self.blocks))]

    def period_starts(self, frame: Frame, times: Times, timeline: Timeline) -> Integers:
        """The first tick of each row's period; without blocks, the row's own."""
        ticks = timeline.positions(times)
        return ticks - self.spans(frame)[:, 1] if self.temporal else ticks

    def by_period(self, frame: Frame, timeline: Timeline) -> Iterator[tuple[str | None, Frame, Integers]]:
        """Each series' rows and their numbers, as a frame whose ids are nodes and whose times end their periods."""
        named, ids = self.named(frame), ids_of(frame)
        ends = encode(pa.array(self.period_starts(frame, frame.times(TIME), timeline) + self.hierarchy.period - 1))
        nodes = ids_of(frame, NODE) if self.by_series else named
        table = pa.table(
            {
                ID: pa.array(nodes.names).take(nodes.codes),
                TIME: timeline.labels(ends.distinct.to_numpy()).take(ends.codes),
            }
        )
        if CUTOFF in frame.names:
            cutoffs = frame.coded(CUTOFF)
            table = table.append_column(CUTOFF, cutoffs.distinct.take(cutoffs.codes))
        for name, dtype in frame.table.schema.items():
            if name in (TARGET, *frame.value_columns) or (dtype.is_numeric() and name not in (ID, TIME, CUTOFF, NODE)):
                table = table.append_column(str(name), pa.array(frame.numbers(name)))
        if not self.by_series:
            yield None, Frame(table, frame.source, frame.lines), np.arange(len(table))
            return
        table = table.append_column("series", pa.array(ids.names).take(ids.codes))
        yield from Frame(table, frame.source, frame.lines).groups("series")
