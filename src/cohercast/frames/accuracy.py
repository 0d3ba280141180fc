"""Every model's metrics at each level of a hierarchy."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cohercast._checks import Floats, one_of
from cohercast.evaluation.metrics import METRICS, point_metrics, quantile_losses
from cohercast.frames import hierarchies, scored
from cohercast.frames.columns import Frame, shorten
from cohercast.frames.cutoffs import at_cutoffs
from cohercast.frames.windows import Windows
from cohercast.predictability.reference import measure_errors
from cohercast.predictability.results import ratio

_SCALED = ("mase", "rmsse")


def evaluate(
    cv: Any,
    h: Any,
    train: Any = None,
    metrics: Sequence[str] | None = None,
    models: Sequence[str] | None = None,
    season: int | None = None,
    tags: hierarchies.Tags = None,
    freq: Any = None,
) -> Any:
    """A frame of ``level``, ``metric`` and one column for each model and method. The last level is "overall".

    Each value is the mean of a metric over the level's series and cutoffs, as utilsforecast computes it. Only those
    that every model forecast count, and a warning says if that leaves any out.

    Parameters
    ----------
    cv : data frame of ``unique_id``, ``ds``, ``y``, perhaps ``cutoff``, and the models' columns
    h, tags : a `Hierarchy`, or Nixtla's summing matrix and levels
    train : data frame of ``unique_id``, ``ds`` and ``y``, optional
        MASE and RMSSE take their scale from its values up to each cutoff.
    metrics : list of "mse", "mae", "rmse", "mase", "rmsse", "wape", "pinball", "wis" and "coverage", optional
        By default all that the frames allow. "coverage" gives a row for each interval, such as ``coverage_80``.
    season : int, optional
        The lag of the naive forecast that scales MASE and RMSSE; by default the calendar's.
    """
    given, hierarchy = Frame.of(cv, "cv"), hierarchies.hierarchy(h, tags)
    frame, asked = scored.by_column(given), [metrics] if isinstance(metrics, str) else metrics
    chosen = [one_of("each metric", name, METRICS) for name in asked or METRICS]
    windows = at_cutoffs(frame, None if train is None else Frame.of(train, "train"), models, season, freq)
    if not windows.forecasts:
        raise ValueError(f"{frame.source} has no column of forecasts; its columns are {shorten(frame.names)}")
    node = np.empty(len(windows.names), np.intp)
    node[scored.sorted_series(frame)[1]] = frame.nodes(hierarchy, ())
    level, values = hierarchy.level_index[node[windows.series]], _per_instance(windows, train is not None)
    held = {kind: [name for name in values if name.partition("_")[0] == kind] for kind in chosen}
    if asked and (absent := [kind for kind in chosen if not held[kind]]):
        needs = "train" if absent[0] in _SCALED else "columns of intervals, such as model-lo-80 and model-hi-80"
        raise ValueError(f"{absent[0]} needs {needs}")

    missing, shared = np.isnan(values["mse"]), _shared(values["mse"])
    if (gaps := (missing & ~missing.all(axis=0)).sum(axis=1)).any():
        lacking = ", ".join(
            f"{model} lacks {count:,}" for model, count in zip(windows.forecasts, gaps, strict=True) if count
        )
        warnings.warn(
            f"of {len(windows):,} series and cutoffs, {lacking}; the {shared.sum():,} shared are used", stacklevel=2
        )
    levels = {str(name): level == i for i, name in enumerate(hierarchy.levels) if (level == i).any()} | {
        "overall": True
    }
    rows = [(name, metric) for name in levels for names in held.values() for metric in names]
    used = {metric: shared & _shared(own) for metric, own in values.items()}
    means = np.array([_mean(values[metric][:, used[metric] & levels[name]]) for name, metric in rows])
    table = dict(zip(("level", "metric"), map(list, zip(*rows, strict=True)), strict=True))
    return given.alike(pa.table(table | dict(zip(windows.forecasts, means.T, strict=True))))


def _per_instance(windows: Windows, scaled: bool) -> dict[str, Floats]:
    """Each metric as (models, instances)."""
    values: dict[str, Floats] = {}
    for chunk in windows.chunks():
        for at, _, actual, forecasts, quantiles, _ in windows.batches(chunk):
            errors = measure_errors(actual[:, :0], actual, forecasts, 1)
            if scaled:
                errors.absolute_scale, errors.squared_scale = windows.scales[:, at]
            for i, model in enumerate(forecasts):
                own = {name: v for name, v in point_metrics(errors, i).items() if scaled or name not in _SCALED}
                if model in quantiles:
                    own |= quantile_losses(actual, forecasts[model], quantiles[model]).metrics()
                for name, column in own.items():
                    if name not in values:
                        values[name] = np.full((len(forecasts), len(windows)), np.nan)
                    values[name][i, at] = column
    return values


def _shared(values: Floats) -> NDArray[np.bool_]:
    """The instances that have a value of every model that has any."""
    missing = np.isnan(values)
    return np.asarray(~missing[~missing.all(axis=1)].any(axis=0))


def _mean(values: Floats) -> Floats:
    return np.asarray(ratio(np.nansum(values, axis=1), (~np.isnan(values)).sum(axis=1)))
