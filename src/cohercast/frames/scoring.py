"""Scoring a long frame."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from cohercast.evaluation.instances import OwnDifficulty
from cohercast.evaluation.summary import Summary
from cohercast.frames import origins, scored
from cohercast.frames.columns import CUTOFF, Frame
from cohercast.frames.cutoffs import at_cutoffs
from cohercast.frames.windows import Windows


def score(
    frame: Any,
    series: Any = None,
    models: Sequence[str] | None = None,
    horizon: int | None = None,
    stride: int = 1,
    freq: Any = None,
    **options: Any,
) -> Any:
    """One row for each ``unique_id`` and ``cutoff``, with its predictability and each model's scores.

    Parameters
    ----------
    frame : data frame of ``unique_id``, ``ds``, ``y``, perhaps ``cutoff``, and one column a model
        Horizons may differ from one series or cutoff to the next.
    series : data frame of ``unique_id``, ``ds`` and ``y``, optional
        Where histories are cut from; without it they come from `frame`. If `frame` has no cutoffs, each series'
        cutoff is its last time here before its first forecast.
    models : list of columns, optional
    horizon, stride : int
        Without cutoffs or `series`: the length of each history and future, and the ticks between origins.
    freq : str or int, optional
        The step of time, if the times do not show it. `options` go to `cohercast.score`.
    """
    rows = Frame.of(frame, "frame")
    windows = windows_of(rows, series, models, horizon, stride, None, freq)
    return rows.as_given(rows.alike(pa.concat_tables(windows.table(chunk, options) for chunk in windows.chunks())))


def summarize(
    frame: Any,
    series: Any = None,
    models: Sequence[str] | None = None,
    horizon: int | None = None,
    stride: int = 1,
    freq: Any = None,
    season: int | None = None,
    difficulty: str | OwnDifficulty = "reference",
    strata: int | Iterable[float] = 5,
    **options: Any,
) -> Summary:
    """The `Summary` of the windows that `score` takes, with the models' quantile and interval columns.

    `season` comes from the calendar unless given. It, `difficulty` and `strata` are those of `Summary`.
    """
    windows = windows_of(Frame.of(frame, "frame"), series, models, horizon, stride, season, freq)
    return windows.summary(windows.chunks(), difficulty, strata, options)


def windows_of(
    frame: Frame,
    series: Any,
    models: Sequence[str] | None,
    horizon: int | None,
    stride: int,
    season: int | None,
    freq: Any,
) -> Windows:
    frame = scored.by_column(frame)
    if CUTOFF not in frame.names and series is None:
        return origins.of_long(frame, models, horizon, stride, season, freq)
    if horizon is not None or stride != 1:
        cause = "has a cutoff column" if CUTOFF in frame.names else "comes with its series"
        raise ValueError(f"{frame.source} {cause}, which gives the windows; leave horizon and stride out")
    return at_cutoffs(frame, None if series is None else Frame.of(series, "series"), models, season, freq)
