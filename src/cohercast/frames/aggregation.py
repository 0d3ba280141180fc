"""Leaves summed to every node, across series and across time."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cohercast._checks import Floats, Integers, one_of, refuse_dense
from cohercast.frames.clocks import local
from cohercast.frames.columns import ID, PANEL_LIMIT, TARGET, TIME, Frame, encode, shorten
from cohercast.frames.steps import DAY
from cohercast.frames.timeline import Timeline
from cohercast.hierarchy import Hierarchy
from cohercast.hierarchy.keys import level_columns


def panels(
    frame: Frame, columns: Sequence[str], ticks: Integers, series: Integers, keys: Sequence[str]
) -> list[Floats]:
    """Each column as (ticks, series), with NaN where there is no row."""
    length, count = int(ticks.max()) + 1, int(series.max()) + 1
    refuse_dense(f"{count:,} series over {length:,} times", length * count, "split the frame", PANEL_LIMIT)
    cells = ticks * count + series
    frame.refuse_repeats(cells, length * count, keys)
    arrays = [np.full((length, count), np.nan) for _ in columns]
    for name, array in zip(columns, arrays, strict=True):
        array.reshape(-1)[cells] = frame.numbers(name)
    return arrays


def aggregate(
    frame: Any, levels: Iterable[str | Sequence[str]], columns: Sequence[str] = (TARGET,), missing: str | None = None
) -> tuple[Any, Hierarchy]:
    """Every node's series, and their hierarchy, from the leaves' rows.

    Parameters
    ----------
    frame : data frame with key columns, ``ds`` and `columns`
    levels : list of lists of key columns, as for `Hierarchy.from_keys`
    missing : "zero" or "gap", optional
        What a leaf is at a time for which it has no row. By default it adds nothing before its first row, and is
        a gap after that, with a warning. With "gap", it is one before its first row too.

    Returns
    -------
    A long frame of ``unique_id``, ``ds`` and `columns`, and the hierarchy, which serves wherever an
    ``S_df`` does. Where a leaf has a gap, its ancestors are missing rather than partial sums.
    """
    rows, (groups, keys) = Frame.of(frame, "frame"), level_columns(levels)
    leaves = np.zeros(len(rows.table), np.int64)
    for coded in (encode(rows.array(key)) for key in keys):  # numbered by first appearance, as from_keys numbers them
        leaves = encode(pa.array(leaves * len(coded.distinct) + coded.codes)).codes.astype(np.int64)
    firsts, times = np.unique(leaves, return_index=True)[1], rows.times(TIME)
    hierarchy = Hierarchy.from_keys({key: rows.array(key).take(firsts).to_pylist() for key in keys}, groups)
    order = np.argsort(times.stamps)
    ticks, columns = np.argsort(order)[times.coded.codes], [columns] if isinstance(columns, str) else columns
    arrays = panels(rows, columns, ticks, leaves, [*keys, TIME])
    absent = np.ones((len(order), len(firsts)), bool)
    absent[ticks, leaves] = False
    nothing, unborn = absent, None
    if missing is None:
        nothing = np.logical_and.accumulate(absent)
        if nothing.any():
            unborn = hierarchy.aggregate(~nothing) == 0
        if (gaps := absent & ~nothing).any():
            who = shorten([hierarchy.leaves[j] for j in np.flatnonzero(gaps.any(axis=0))])
            first = times.coded.distinct[order[gaps.any(axis=1).argmax()]]
            warnings.warn(
                f"{gaps.sum():,} rows of {who} are absent, from {first} on, so the sums above them are missing; "
                'give missing="zero" if no row means 0, or "gap" if not',
                stacklevel=2,
            )
    elif one_of("missing", missing, ("zero", "gap")) == "gap":
        nothing = np.zeros_like(absent)
    node, tick = np.divmod(np.arange(len(hierarchy.nodes) * len(order)), len(order))
    table = {ID: pa.array(hierarchy.nodes).take(node), TIME: times.coded.distinct.take(order[tick])}
    for name, array in zip(columns, arrays, strict=True):
        array[nothing] = 0
        sums = hierarchy.aggregate(array)
        if unborn is not None:
            sums[unborn] = np.nan
        table[name] = _nullable(sums.T)
    return rows.as_given(rows.alike(pa.table(table))), hierarchy


def aggregate_time(frame: Any, blocks: Hierarchy, columns: Sequence[str] = (TARGET,), freq: Any = None) -> Any:
    """Every block of each series, for a temporal hierarchy whose periods start at the frame's first time.

    Returns a long frame of ``unique_id``, ``ds`` (the block's last time), ``level``, ``node`` and `columns`.
    A block with a gap is missing, and one that the data ends within is left out. `freq` overrules the
    step that the times show.
    """
    if not isinstance(blocks, Hierarchy) or not 1 < blocks.period == len(blocks.leaves):
        raise ValueError("blocks must be a temporal hierarchy, such as Hierarchy.temporal([24, 6, 1])")
    rows, period = Frame.of(frame, "frame"), blocks.period
    ids, times = rows.coded(ID), rows.times(TIME)
    timeline = Timeline(times, freq=freq, holidays=False)
    _require_one_offset(timeline, period)
    periods, summing = -(-timeline.length // period), blocks.summing_matrix
    ends = period * np.arange(periods)[:, None] + summing.indices[summing.indptr[1:] - 1]
    node, cycle = np.nonzero(timeline.length > ends.T)
    order = np.lexsort((cycle, blocks.level_index[node]))
    cycle, node = cycle[order], node[order]
    series, block = np.indices((len(ids.distinct), len(node)), np.int32).reshape(2, -1)
    of_blocks = {TIME: timeline.labels(ends[cycle, node])}
    of_blocks |= {"level": pa.array(blocks.level_labels).take(node), "node": pa.array(blocks.nodes).take(node)}
    table = {ID: ids.distinct.take(series)} | {name: labels.take(block) for name, labels in of_blocks.items()}
    for name, array in zip(
        columns, panels(rows, columns, timeline.positions(times), ids.codes.astype(np.intp), [ID, TIME]), strict=True
    ):
        whole = np.pad(array, ((0, -len(array) % period), (0, 0)), constant_values=np.nan)
        table[name] = _nullable(blocks.aggregate(whole.T.reshape(-1, periods, period))[:, cycle, node])
    return rows.as_given(rows.alike(pa.table(table)))


def _require_one_offset(timeline: Timeline, period: int) -> None:
    """Blocks have a fixed number of ticks, so they cannot follow a local day of 23 or 25 hours."""
    if timeline.zone is None:
        return
    clock = local(timeline.stamps, timeline.zone)
    shifts = np.diff(clock - timeline.stamps) % (timeline.step * period) != 0
    shifts &= (np.diff(clock) != np.diff(timeline.ticks) * timeline.step) & (np.diff(timeline.stamps) < DAY // 2)
    if shifts.any():
        raise ValueError(
            f"the clocks change before {timeline.as_given(timeline.stamps[1:][shifts])[0]}, after which blocks would "
            "start at another hour; convert the times to UTC, or to a zone without daylight saving such as 'Etc/GMT-1'"
        )


def _nullable(values: Floats) -> Any:
    return pa.array(values.ravel(), from_pandas=True)
