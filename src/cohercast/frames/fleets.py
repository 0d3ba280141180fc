"""Small groups that have the same rows, reconciled as one fleet with the numbers that each would get alone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cohercast._checks import Floats, Integers
from cohercast.frames.columns import CUTOFF, ID, TARGET, TIME, Frame
from cohercast.frames.intake import Intake
from cohercast.frames.live import Reconciler
from cohercast.frames.replay import Replay
from cohercast.frames.update import Update
from cohercast.reconciliation.online.reconciler import OnlineReconciler

_FEWEST = 4  # groups that repay the setting up
_MOST_VALUES = 2**21  # in a fleet's forecasts, and roughly in its weights


def reconcile_alike(rows: Frame, by: str, new: Reconciler, models: Sequence[Any], columns: Mapping[str, Floats]) -> Any:
    """Fills `columns` for those groups that it can. Returns which rows these are."""
    done = np.zeros(len(rows.table), bool)
    if new.hierarchy.period > 1 or new.options.settings.get("window") or len(new.hierarchy.nodes) ** 2 > _MOST_VALUES:
        return done
    names = [TARGET, *models, *(name for model in models for name in rows.quantile_columns(model))]
    values, groups = {name: rows.numbers(name) for name in names}, rows.coded(by)
    keys = np.column_stack([rows.coded(name).codes for name in (ID, TIME, CUTOFF) if name in rows.names])
    has_gap = np.logical_or.reduce([np.isnan(values[model]) for model in models])  # which may delay a start
    alike = defaultdict(list)
    for members in np.split(np.argsort(groups.codes, kind="stable"), np.cumsum(np.bincount(groups.codes))[:-1]):
        if not has_gap[members].any():
            alike[keys[members].tobytes()].append(members)
    for same in (np.array(same) for same in alike.values() if len(same) >= _FEWEST):
        source = f"{rows.source} ({by} {groups.label(same[0, 0])!r})"
        done[_reconcile(rows.derived(rows.table.drop(by)[same[0]], same[0], source), same, new, values, columns)] = True
    return done


def _reconcile(
    example: Frame, members: Integers, new: Reconciler, values: Mapping[str, Floats], columns: Mapping[str, Floats]
) -> Integers:
    """`members` is (groups, rows). One group's ordinary update checks the rows and settles the calendar."""
    hierarchy, options, models = new.hierarchy, new.options, example.models(new.options.models)
    replays: list[Replay] = []
    if Update(new.memory, options, example, watch=lambda replay, *_: replays.append(replay)).losses:
        return members[:0]
    replay, nodes = replays[0], len(hierarchy.nodes)
    row, node = np.divmod(Intake(new.memory, example, models, options.timing).cells, nodes)
    tick, ahead = replay.issues[row] - replay.issues[0], replay.ahead[row]
    (horizons, horizon), ticks, due = np.unique(ahead, return_inverse=True), int(tick.max()) + 1, tick + ahead
    size = _MOST_VALUES // (max(int(due.max()), nodes) * len(horizons) * nodes)
    if size < _FEWEST:
        return members[:0]
    settings = {"season": replay.memory.calendar.season, **options.settings, "horizon": horizons.tolist()}
    finished = [members[:0]]
    for part in np.array_split(members, -(-len(members) // size)):
        given, actual = values[TARGET][part].T, np.full((due.max() + 1, len(part), nodes), np.nan)
        actual[due, :, node] = given
        if not np.array_equal(actual[due, :, node], given, equal_nan=True):  # rows disagree, which an update judges
            continue
        for model in models:
            spread = {}
            for name, quantile in {model: None, **example.quantile_columns(model)}.items():
                spread[quantile] = np.full((ticks, len(part), len(horizons), nodes), np.nan)
                spread[quantile][tick, :, horizon, node] = values[name][part].T
            base, quantiles = spread.pop(None), {q: each for q, each in spread.items() if q is not None}
            fleet = OnlineReconciler(hierarchy, batch=len(part), **settings)
            forecast = fleet.run(base, actual[:ticks, :, hierarchy.leaf_positions], base_quantiles=quantiles or None)
            for suffix in ("", *options.suffixes):
                result = forecast.quantile(options.suffixes[suffix]) if suffix else forecast.mean
                columns[f"{model}/online{suffix}"][part] = result[tick, :, horizon, node].T
        finished.append(part)
    return np.concatenate(finished)
