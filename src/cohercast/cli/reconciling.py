"""`cohercast reconcile`."""

from pathlib import Path
from typing import Any

import click

import cohercast as cc
from cohercast.cli import online, shared
from cohercast.frames import batch
from cohercast.frames.columns import ID, quantile_suffixes, shorten
from cohercast.frames.completion import with_all_nodes
from cohercast.io import hierarchies, reading

_ONLINE = (
    "state",
    "actuals",
    "overrides",
    "horizon",
    "lead",
    "reach",
    "forgetting",
    "strength",
    "window",
    "feedback",
    "combine",
    "regressors",
)
_BATCH = ("proportions", "middle_level", "bounds")


def run(forecasts: Path, hierarchy: Path | None, blocks: cc.Hierarchy | None, method: str, **options: Any) -> None:
    output, report = options.pop("output"), options.pop("report")
    paths = {name: options[name] for name in ("actuals", "fitted", "overrides")}
    inputs = [forecasts, hierarchy, options["bounds"], *paths.values()]
    dialect = shared.take_dialect(options, inputs)
    shared.check_outputs(inputs, [output, options["state"], report])
    shared.require_ending(output, ".csv", ".parquet")
    if report:
        _ = cc.report  # fails now if its extra is not installed
    if method == "online":
        others = {name: options.pop(name) for name in _BATCH}
        shared.refuse_options("is for the batch methods; choose one with --method", **others)
    else:
        own = _given({name: options.pop(name) for name in _ONLINE})
        shared.refuse_options("is for --method online", **own)
    structure = hierarchy and hierarchies.read(hierarchy, dialect)
    if (structure := structure.cross(blocks) if structure and blocks else structure or blocks) is None:
        raise ValueError("give --hierarchy, or --blocks for a temporal one, or both")
    given = _given(options)
    with shared.progress(1 + sum(name in given for name in paths), "Reading") as bar:
        for name, path in {"forecasts": forecasts, **paths}.items():
            if path is not None:
                given[name] = reading.read(path, dialect)
                bar.update(1)
    if "bounds" in given:
        given["bounds"] = hierarchies.read_bounds(given["bounds"], dialect, structure)
    frame = given["forecasts"]
    if method == "online":
        online.run(structure, output, report, **given)
    else:
        _in_batch(structure, method, output, report, given)
    if "models" not in given:
        models = [name for name in frame.roles.models if name not in given.get("regressors", ())]
        click.get_current_context().obj.append(shared.columns_used(frame, "models", models))


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, ()) and value is not False}


def _in_batch(
    structure: cc.Hierarchy, method: str, output: Path | None, report: Path | None, given: dict[str, Any]
) -> None:
    frame, past, models = given.pop("forecasts"), given.pop("fitted", None), given.pop("models", None)
    levels, quantiles = given.pop("levels", None), given.pop("quantiles", None)
    suffixes = quantile_suffixes(levels or (shared.LEVELS if past and not quantiles else None), quantiles)
    named, frame = set(map(str, frame.coded(ID).distinct.to_pylist())), with_all_nodes(frame, structure)
    if added := [name for name in map(str, frame.coded(ID).distinct.to_pylist()) if name not in named]:
        click.get_current_context().obj.append(f"there are no forecasts of {shorten(added)}, whose rows are added")
    parts = list(batch.parts(frame, structure, method, past, models, given))
    with shared.progress(len(parts), "Reconciling", parts) as counted:
        table = batch.with_results(frame, counted, suffixes)
    shared.write_table(table, output)
    if report:
        shown = {
            ", ".join(filter(None, (model, part.series))): (part.reconciled, model)
            for part in parts[: shared.MOST_SERIES]
            for model in part.reconciled.models
        }
        results = {name: each.of_model(model) for name, (each, model) in shown.items()}
        times = {name: each.times() for name, (each, _) in shown.items()}
        shared.write_page(report, cc.report.reconciliation_page(results, times=times))
