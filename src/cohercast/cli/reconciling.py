"""`cohercast reconcile`."""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import click

import cohercast as cc
from cohercast.cli import shared
from cohercast.frames import batch
from cohercast.frames.columns import interval_levels, quantile_suffixes
from cohercast.frames.replay import Replay
from cohercast.io import hierarchies, reading, writing
from cohercast.io.state import StateFile

_LEVELS = (80, 95)
_SNAPSHOTS, _MOST_WEIGHTS = 60, 10**5


def run(
    forecasts: Path,
    hierarchy: Path,
    output: Path | None,
    method: str,
    levels: tuple[float, ...],
    quantiles: tuple[float, ...],
    models: tuple[str, ...],
    **options: Any,
) -> None:
    dialect, report = shared.take_dialect(options), options.pop("report")
    state, actuals, fitted = (options.pop(name) for name in ("state", "actuals", "fitted"))
    split = {name: options.pop(name) for name in ("proportions", "middle_level", "freq")}
    nonnegative = options.pop("nonnegative") or None
    shared.check_outputs([forecasts, hierarchy, actuals, fitted], [output, state, report])
    shared.require_ending(output, ".csv", ".parquet")
    pages = cc.report if report else None
    if method == "online":
        shared.refuse_options(
            "is for the batch methods; choose one with --method", fitted=fitted, quantile=quantiles, **split
        )
    else:
        shared.refuse_options("is for --method online", state=state, actuals=actuals, **options)
    structure, frame = hierarchies.read(hierarchy, dialect), reading.read(forecasts, dialect)
    given = {
        name: value for name, value in {**options, **split, "nonnegative": nonnegative}.items() if value is not None
    }

    if method != "online":
        past = fitted and reading.read(fitted, dialect)
        suffixes = quantile_suffixes(levels or (_LEVELS if past and not quantiles else None), quantiles)
        result = batch.Reconciled(frame, structure, method, past, models or None, given)
        _write(result.frame(suffixes), output)
        if pages:
            shared.write_page(
                report, pages.reconciliation_page({model: result.of_model(model) for model in result.models})
            )
        return

    horizon, known = given.pop("horizon", None), actuals and reading.read(actuals, dialect)
    level = interval_levels(levels or _LEVELS)
    with StateFile(state) as saved:
        replay = saved.resume(partial(Replay, frame, structure, models or None, horizon, known), given)
        if not replay.shape[0]:
            click.echo(
                f"cohercast: every forecast in {forecasts} was reconciled in an earlier run; nothing was written",
                err=True,
            )
            return
        weights = _replay(replay, trace=pages is not None)
        table = replay.result(level)
        _write(table, output)
        if pages:
            results = {model: replay.of_model(m) for m, model in enumerate(replay.models)}
            shared.write_page(
                report, pages.reconciliation_page(results, replay.horizons.tolist(), weights, replay.delay)
            )
        saved.commit(replay.reconciler)  # last, so that a run killed before this can simply be repeated
    _say_what_happened(replay, len(table), saved.repeated)


def _replay(replay: Replay, trace: bool) -> dict[str, tuple[list[int], list[Any]]]:
    r = replay.reconciler
    trace = trace and r.settings.window is None and len(r.hierarchy.nodes) * len(r.hierarchy.leaves) <= _MOST_WEIGHTS
    weights: dict[str, tuple[list[int], list[Any]]] = {model: ([], []) for model in replay.models if trace}
    with shared.progress(replay.shape[0], "Reconciling") as bar:
        done = 0

        def watch(cutoffs: int) -> None:
            nonlocal done
            if _SNAPSHOTS * cutoffs // replay.shape[0] > _SNAPSHOTS * done // replay.shape[0]:
                bar.update(cutoffs - done)
                done = cutoffs
                for member, (ticks, thetas) in enumerate(weights.values()):
                    ticks.append(r.ticks)
                    thetas.append(r.weights(horizon=r.settings.horizons[0], member=member).theta)

        replay.run(watch, _SNAPSHOTS if trace else 1)
    return weights


def _write(table: Any, output: Path | None) -> None:
    if output is not None:
        writing.write(table, output)
        return
    with tempfile.TemporaryDirectory() as folder:
        writing.write(table, path := Path(folder, "output.csv"))
        with path.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.flush()


def _say_what_happened(replay: Replay, written: int, repeated: bool) -> None:
    skipped = len(replay.frame.table) - written
    notes = {
        "these cutoffs were learned already; their output was written again, and the state left as it was": repeated,
        f"left out {skipped:,} rows that an earlier run reconciled": skipped,
        "nothing was learned, as there are no actual values up to the cutoff; see --actuals": replay.learned_nothing,
    }
    for note, applies in notes.items():
        if applies:
            click.echo(f"cohercast: {note}", err=True)
