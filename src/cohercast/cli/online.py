"""`cohercast reconcile --method online`: one update of a `frames.Reconciler`, saved or new."""

import inspect
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

import cohercast as cc
from cohercast.cli import shared
from cohercast.frames.columns import TARGET, Frame, plain_times, shorten
from cohercast.frames.live import Reconciler
from cohercast.frames.memory import BEFORE_ALL, LearnerKey
from cohercast.frames.replay import Piece, Replay
from cohercast.frames.update import Options, Update
from cohercast.io.state import resumed
from cohercast.reconciliation.forecast import concatenate

_BAR = 1000
_SNAPSHOTS, _MOST_WEIGHTS = 60, 10**5


def run(
    hierarchy: cc.Hierarchy,
    output: Path | None,
    report: Path | None,
    forecasts: Frame,
    state: Path | None = None,
    actuals: Frame | None = None,
    fitted: Frame | None = None,
    overrides: Frame | None = None,
    levels: tuple[float, ...] = (),
    quantiles: tuple[float, ...] = (),
    **settings: Any,
) -> None:
    if TARGET not in forecasts.names and actuals is None and fitted is None:
        raise ValueError(f"{forecasts.source} has no column {TARGET!r} to learn from, and no --actuals are given")
    options = {name: settings.pop(name, None) for name in ("freq", "models", "reach")}
    live, trace, remarks = Reconciler(hierarchy, **settings), _Trace(), []
    with resumed(state) as saved:
        if saved is not None:
            _require_same_settings(saved.options, live.options)
            live = saved.with_hierarchy(hierarchy)
            remarks = _differences(saved.hierarchy, live.hierarchy)
        if not (levels or quantiles or live.options.suffixes):
            levels = shared.LEVELS
        live = live.with_options(levels or None, quantiles or None, **options)
        with shared.progress(_BAR, "Reconciling") as bar:
            done = 0.0

            def watch(replay: Replay, piece: Piece, share: float) -> None:
                nonlocal done
                bar.update(round(_BAR * (done + share)) - round(_BAR * done))
                done += share
                if report:
                    trace.add(replay, piece)

            pieces = _SNAPSHOTS if report else 1
            update = Update(live.memory, live.options, forecasts, actuals, fitted, overrides, watch, pieces)
        if len(update.result):
            shared.write_table(update.result, output, keep_others=state is not None)
            if report:
                shared.write_page(report, trace.page(_without_feedback(live, forecasts, actuals, fitted, overrides)))
        else:
            update.remarks.append("nothing was written")
        if state is not None:  # last, so that a run killed before this can simply be repeated
            live.memory = update.memory
            live.save(state)
    for remark in (*remarks, *update.losses, *update.remarks):
        click.echo(f"cohercast: {remark}", err=True)


def _without_feedback(live: Reconciler, forecasts: Frame, *others: Frame | None) -> dict[str, cc.Forecast]:
    """A second pass, to tell feedback's gain from reconciling's. A resumed state has nothing to compare with."""
    if not live.options.settings.get("feedback") or live.memory.last_cutoff != BEFORE_ALL:
        return {}
    trace, options = _Trace(), replace(live.options, settings={**live.options.settings, "feedback": False})
    actuals, fitted, overrides = others
    Update(live.memory, options, forecasts, actuals, fitted, overrides, lambda *piece: trace.add(*piece[:2]))
    return trace.forecasts()


def _name(key: LearnerKey) -> str:
    return ", ".join(filter(None, (key.model, key.series, f"lead {key.lead}" if key.lead else None)))


def _require_same_settings(old: Options, new: Options) -> None:
    defaults = {name: each.default for name, each in inspect.signature(cc.OnlineReconciler).parameters.items()}
    had = defaults | {"combine": False, "regressors": []} | dict(old.settings) | old.timing._asdict()
    for name, value in {**new.settings, "horizon": new.timing.horizon, "lead": new.timing.lead}.items():
        if value is not None and had[name] != value and (name != "lead" or value or had[name]):
            raise ValueError(f"the saved state has {name}={had[name]!r}, not {value!r}")


def _differences(old: cc.Hierarchy, new: cc.Hierarchy) -> list[str]:
    if new is old:
        return []
    was, now = (dict.fromkeys(map(str, hierarchy.nodes)) for hierarchy in (old, new))
    added, gone = [node for node in now if node not in was], [node for node in was if node not in now]
    parts = [f"{verb} {shorten(nodes)}" for verb, nodes in (("adds", added), ("drops", gone)) if nodes]
    return [f"the hierarchy has changed: it {' and '.join(parts) or 'sums the same nodes in another way'}"]


class _Trace:
    """What the report shows of each model: its forecasts under the newest hierarchy, and its weights over time."""

    def __init__(self) -> None:
        self._pieces: dict[LearnerKey, list[tuple[Piece, Any, Any, Any]]] = defaultdict(list)
        self._weights: dict[LearnerKey, list[tuple[Any, Any]]] = defaultdict(list)

    def add(self, replay: Replay, piece: Piece) -> None:
        key, r = piece.key, piece.reconciler
        if key.series not in replay.memory.groups[: shared.MOST_SERIES]:
            return
        if self._pieces[key] and self._pieces[key][-1][0].layout is not piece.layout:
            self._pieces[key], self._weights[key] = [], []
        forecasts, first = replay.memory.forecasts, np.unique(replay.issues[piece.rows], return_index=True)[1]
        cutoffs = plain_times(forecasts.cutoffs[piece.rows][first], replay.memory.kind)
        self._pieces[key].append((piece, piece.gather(forecasts.columns[key.model]), replay.outcomes(piece), cutoffs))
        if r.settings.window is None and len(r.hierarchy.nodes) * len(r.hierarchy.leaves) <= _MOST_WEIGHTS:
            self._weights[key].append((cutoffs[-1], r.weights(horizon=r.settings.horizons[0]).theta))

    def forecasts(self) -> dict[str, cc.Forecast]:
        return {_name(key): concatenate([part[0].forecast for part in parts]) for key, parts in self._pieces.items()}

    def page(self, without_feedback: dict[str, cc.Forecast]) -> str:
        forecasts, models, weights, horizons, times, delay = self.forecasts(), {}, {}, {}, {}, 1
        for key, parts in self._pieces.items():
            name = _name(key)
            pieces, bases, outcomes, cutoffs = zip(*parts, strict=True)
            times[name] = np.concatenate(cutoffs)
            models[name] = forecasts[name], np.concatenate(bases), np.concatenate(outcomes)
            if self._weights[key]:
                when, thetas = zip(*self._weights[key], strict=True)
                weights[name] = when, thetas
            r, issues = pieces[-1].reconciler, np.concatenate([piece.issues for piece in pieces])
            horizons[name] = r.settings.horizons
            known = issues + max(r.settings.horizons) * r.hierarchy.period + (key.lead or 0)
            delay = max(delay, int((np.searchsorted(issues, known) - np.arange(len(issues))).max()))
        return cc.report.reconciliation_page(models, horizons, weights, delay, times, without_feedback)
