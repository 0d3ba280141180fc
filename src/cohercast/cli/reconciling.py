"""`cohercast reconcile`."""

from pathlib import Path
from typing import Any

import cohercast as cc
from cohercast.cli import online, shared
from cohercast.frames import batch
from cohercast.frames.columns import quantile_suffixes
from cohercast.frames.completion import with_all_nodes
from cohercast.io import hierarchies, reading

_ONLINE = ("state", "actuals", "overrides", "horizon", "lead", "reach", "forgetting", "strength", "window")
_BATCH = ("proportions", "middle_level")


def run(forecasts: Path, hierarchy: Path | None, blocks: cc.Hierarchy | None, method: str, **options: Any) -> None:
    dialect, output, report = shared.take_dialect(options), options.pop("output"), options.pop("report")
    paths = {name: options[name] for name in ("actuals", "fitted", "overrides")}
    shared.check_outputs([forecasts, hierarchy, *paths.values()], [output, options["state"], report])
    shared.require_ending(output, ".csv", ".parquet")
    pages = cc.report if report else None
    if method == "online":
        others = {name: options.pop(name) for name in _BATCH}
        shared.refuse_options("is for the batch methods; choose one with --method", **others)
    else:
        shared.refuse_options("is for --method online", **{name: options.pop(name) for name in _ONLINE})
    structure = hierarchy and hierarchies.read(hierarchy, dialect)
    if (structure := structure.cross(blocks) if structure and blocks else structure or blocks) is None:
        raise ValueError("give --hierarchy, or --blocks for a temporal one, or both")
    given = {name: value for name, value in options.items() if value not in (None, ()) and value is not False}
    with shared.progress(1 + sum(name in given for name in paths), "Reading") as bar:
        for name, path in {"forecasts": forecasts, **paths}.items():
            if path is not None:
                given[name] = reading.read(path, dialect)
                bar.update(1)
    if method == "online":
        online.run(structure, output, report, **given)
        return

    frame, past, models = given.pop("forecasts"), given.pop("fitted", None), given.pop("models", None)
    levels, quantiles = given.pop("levels", None), given.pop("quantiles", None)
    suffixes = quantile_suffixes(levels or (shared.LEVELS if past and not quantiles else None), quantiles)
    frame = with_all_nodes(frame, structure)
    parts = list(batch.parts(frame, structure, method, past, models, given))
    with shared.progress(len(parts), "Reconciling", parts) as counted:
        table = batch.with_results(frame, counted, suffixes)
    shared.write_table(table, output)
    if pages:
        shown = {
            ", ".join(filter(None, (model, part.series))): (part.reconciled, model)
            for part in parts[: shared.MOST_SERIES]
            for model in part.reconciled.models
        }
        results = {name: each.of_model(model) for name, (each, model) in shown.items()}
        times = {name: each.times() for name, (each, _) in shown.items()}
        shared.write_page(report, pages.reconciliation_page(results, times=times))
