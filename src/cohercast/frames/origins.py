"""Windows at every origin of series that have no cutoffs: long frames, wide frames and arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cohercast._checks import Floats, Integers, refuse_dense, whole_number
from cohercast.frames import panel, scored
from cohercast.frames.columns import ID, PANEL_LIMIT, TARGET, TIME, Frame
from cohercast.frames.roles import is_bound
from cohercast.frames.timeline import Timeline
from cohercast.frames.windows import Windows

_SHORTEST_HISTORY, _FEWEST_SEASONS = 96, 4  # for the reference error, where the horizon is less


def every_origin(
    source: str,
    names: Any,
    timeline: Timeline | None,
    values: Floats,
    starts: Integers,
    first_ticks: Integers,
    horizon: int | None,
    stride: int,
    season: int | None,
) -> Windows:
    """Without forecasts. Each series has a window wherever a history and a future fit between its first and last."""
    if horizon is None:
        raise ValueError(f"{source} has no cutoff column, so give horizon: the ticks in each history and future")
    horizon, stride, spans = whole_number("horizon", horizon), whole_number("stride", stride), np.diff(starts)
    skipped = -first_ticks % stride  # so that all series share their cutoffs
    counts = np.maximum((spans - skipped - 2 * horizon) // stride + 1, 0)
    if not counts.any():
        raise ValueError(
            f"{source} spans {spans.max()} times, but a history and a future of {horizon} need {2 * horizon}"
        )
    series = np.repeat(np.arange(len(spans)), counts)
    inside = skipped[series] + horizon - 1 + stride * (np.arange(len(series)) - (np.cumsum(counts) - counts)[series])
    order = np.argsort(first_ticks[series] + inside, kind="stable")
    series, inside = series[order], inside[order]
    places, season = starts[series] + inside, season_of(timeline, season)
    return Windows(
        source,
        names,
        timeline,
        season,
        values,
        starts,
        series,
        first_ticks[series] + inside,
        places,
        leads=np.broadcast_to(0, len(series)),
        horizons=np.broadcast_to(horizon, len(series)),
        actual=panel.cutter(values[1:], places),
        forecasts={},
        quantiles={},
        longest_history=max(horizon, _SHORTEST_HISTORY, _FEWEST_SEASONS * season),
        training=values,
        notes=[f"{short:,} series span fewer than {2 * horizon} times, and have no window."]
        if (short := int((counts == 0).sum()))
        else [],
    )


def season_of(timeline: Timeline | None, season: int | None) -> int:
    return whole_number("season", ((timeline and timeline.numbering.season) or 1) if season is None else season)


def of_long(
    frame: Frame, models: Sequence[str] | None, horizon: int | None, stride: int, season: int | None, freq: Any
) -> Windows:
    (names, number), times = scored.sorted_series(frame), frame.times(TIME)
    timeline = Timeline(times, freq=freq)
    ticks, first_ticks = timeline.positions(times), np.full(len(names), timeline.length)
    np.minimum.at(first_ticks, number, ticks)
    places, starts = panel.lay_out(number, ticks, timeline.length)
    frame.refuse_repeats(places, starts[-1], [ID, TIME])

    def column(name: str) -> Floats:
        values = np.full(starts[-1], np.nan)
        values[places] = frame.numbers(name)
        return values

    windows = every_origin(frame.source, names, timeline, column(TARGET), starts, first_ticks, horizon, stride, season)
    windows.forecasts, windows.quantiles = scored.cuts(
        frame, models, lambda name: panel.cutter(column(name)[1:], windows.places)
    )
    return windows


def of_wide(
    frame: Frame,
    time: str,
    actual: Mapping[str, str],
    forecasts: Mapping[str, Sequence[str]],
    horizon: int | None,
    stride: int,
    season: int | None,
    freq: Any,
) -> Windows:
    """`actual` maps each series to its column, and `forecasts` each model to its columns in that order."""
    times = frame.times(time)
    timeline = Timeline(times, freq=freq)
    ticks = timeline.positions(times)
    frame.refuse_repeats(ticks, timeline.length, [time])

    def joined(columns: Sequence[str]) -> Floats:
        refuse_dense(
            f"{len(columns):,} series over {timeline.length:,} times",
            len(columns) * timeline.length,
            "split the frame",
            PANEL_LIMIT,
        )
        values = np.full((len(columns), timeline.length), np.nan)
        for own, name in zip(values, columns, strict=True):
            own[ticks] = frame.numbers(name)
        return values.ravel()

    starts, names = timeline.length * np.arange(len(actual) + 1), pa.array(list(actual))
    windows = every_origin(
        frame.source, names, timeline, joined(list(actual.values())), starts, 0 * starts[1:], horizon, stride, season
    )
    windows.forecasts = {
        model: panel.cutter(joined(columns)[1:], windows.places) for model, columns in forecasts.items()
    }
    return windows


def by_prefix(
    frame: Frame, time: str, actual: str, forecasts: Sequence[str]
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """The columns for `of_wide`, from how the names of the actual values and of each model's forecasts start."""
    others = tuple(prefix for prefix in forecasts if not actual.startswith(prefix))
    columns = [name for name in frame.value_columns if name != time and not is_bound(name)]
    columns += [TARGET] * (TARGET in frame.names)
    names = sorted(name[len(actual) :] for name in columns if name.startswith(actual) and not name.startswith(others))
    if not names:
        raise ValueError(f"{frame.source} has no column of numbers" + f" that starts with {actual!r}" * bool(actual))
    models = {prefix.strip("_-. ") or prefix: [prefix + name for name in names] for prefix in forecasts}
    return {name: actual + name for name in names}, models
