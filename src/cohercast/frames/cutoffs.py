"""Windows of a cross-validation frame: one for each series and cutoff, over the horizons that it has rows for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Floats, Integers, refuse_dense
from cohercast.evaluation.tally import numbered
from cohercast.frames import panel, scored
from cohercast.frames.columns import CUTOFF, ID, PANEL_LIMIT, TARGET, TIME, Frame, loosely_spelled, shorten
from cohercast.frames.origins import season_of
from cohercast.frames.timeline import Timeline
from cohercast.frames.windows import Windows

_LONGEST_HISTORY = 768  # in a backtest, or the reference error's time would grow with the square of its length


def at_cutoffs(
    frame: Frame, past: Frame | None, models: Sequence[str] | None, season: int | None, freq: Any
) -> Windows:
    """Without a cutoff column, a series' cutoff is its last time in `past` before its first forecast."""
    (names, number), has_cutoffs = scored.sorted_series(frame), CUTOFF in frame.names
    columns = [frame.times(name) for name in (TIME, CUTOFF)[: 1 + has_cutoffs]] + ([past.times(TIME)] if past else [])
    timeline = Timeline(*columns, freq=freq, forecasts=has_cutoffs and past is None)
    due, season = timeline.positions(columns[0]), season_of(timeline, season)
    past_number = np.zeros(0, np.intp) if past is None else _numbers_in(past, names)
    wanted = past_number >= 0
    past_ticks = past_number if past is None else timeline.positions(columns[-1])[wanted]
    past_number = past_number[wanted]
    issued = timeline.positions(columns[1]) if has_cutoffs else _inferred(number, due, past_number, past_ticks)
    ahead = due - issued
    if ahead.min() < 1:
        row = ahead.argmin()
        raise ValueError(f"{frame.place(TIME, row)}: {columns[0].coded.label(row)} is not after its cutoff")

    instance, count = numbered(issued, number)
    series, cutoffs, horizons = np.zeros((3, count), np.intp)
    series[instance], cutoffs[instance], leads = number, issued, np.full(count, ahead.max())
    np.maximum.at(horizons, instance, ahead)
    np.minimum.at(leads, instance, ahead - 1)
    offsets, size = np.cumsum(horizons) - horizons, int(horizons.sum())
    refuse_dense(f"{count:,} windows of up to {ahead.max():,}", size, "split the frame", PANEL_LIMIT)
    cells = offsets[instance] + (ahead - 1)
    frame.refuse_repeats(cells, size, [ID, CUTOFF, TIME])

    points = np.concatenate([series, number, past_number]), np.concatenate([cutoffs, due, past_ticks])
    every_place, starts = panel.lay_out(*points, int(ahead.max()) + season, season)
    places, due_places, past_places = np.split(every_place, [count, count + len(due)])
    values = training = np.full(starts[-1], np.nan)
    if past is not None:
        where = np.full(len(wanted), -1)
        where[wanted] = past_places
        past.scatter(TARGET, values, where)
        training = values.copy()
    if past is None or TARGET in frame.names:
        frame.scatter(TARGET, values, due_places)

    def cut(of_rows: Floats) -> panel.Cut:
        windows = np.full(size, np.nan)
        windows[cells] = of_rows
        return panel.cutter(windows, offsets)

    return Windows(
        frame.source,
        names,
        timeline,
        season,
        values,
        starts,
        series,
        cutoffs,
        places,
        leads,
        horizons,
        cut(values[due_places]),
        *scored.cuts(frame, models, lambda name: cut(frame.numbers(name))),
        longest_history=max(_LONGEST_HISTORY, 4 * season) if count > len(names) else len(values),
        training=training,
    )


def _numbers_in(past: Frame, names: Any) -> Integers:
    """Each row's place among the names, or -1."""
    ids, position = past.coded(ID), {str(name): i for i, name in enumerate(names.to_pylist())}
    numbers = np.array([position.get(str(name), -1) for name in ids.distinct.to_pylist()])
    if len(absent := np.setdiff1d(np.arange(len(names)), numbers)):
        raise ValueError(f"{past.source} has no rows for {shorten(names.take(absent).to_pylist())}")
    if numbers.min() < 0:
        _refuse_misspelt(past, numbers >= 0)
    return np.asarray(numbers[ids.codes])


def _refuse_misspelt(past: Frame, wanted: NDArray[np.bool_]) -> None:
    """A slip in some rows' name would pass for a series without forecasts, and leave gaps in the real one."""
    ids, times = past.coded(ID), past.coded(TIME).codes
    names = [str(name) for name in ids.distinct.to_pylist()]
    scored_as = {loosely_spelled(names[code]): code for code in np.flatnonzero(wanted)}
    twins = ((code, scored_as.get(loosely_spelled(names[code]))) for code in np.flatnonzero(~wanted))
    stray, own = next((pair for pair in twins if pair[1] is not None), (0, None))
    if own is not None and not np.isin(times[ids.codes == stray], times[ids.codes == own]).any():
        raise ValueError(
            f"{past.place(ID, (ids.codes == stray).argmax())}: {names[stray]!r} has only times that {names[own]!r} "
            "lacks; if they are one series, spell them alike, and if not, leave it out"
        )


def _inferred(number: Integers, due: Integers, past_number: Integers, past_ticks: Integers) -> Integers:
    first, last = np.full(number.max() + 1, due.max()), np.full(number.max() + 1, -1)
    np.minimum.at(first, number, due)
    earlier = past_ticks < first[past_number]
    np.maximum.at(last, past_number[earlier], past_ticks[earlier])
    return np.asarray(np.where(last < 0, first - 1, last)[number])
