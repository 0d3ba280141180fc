"""`cohercast score`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow.parquet as pq

import cohercast as cc
from cohercast._files import replacing
from cohercast.cli import shared
from cohercast.frames import tslib, windows
from cohercast.frames.columns import ID, TIME
from cohercast.io import reading

_PICTURED = 200_000  # instances kept for the report's pictures


def run(
    sources: tuple[Path, ...], json_path: Path | None, instances: Path | None, report: Path | None, **options: Any
) -> None:
    shared.check_outputs([*sources, options["series"]], [json_path, instances, report])
    shared.require_ending(instances, ".parquet")
    pages, source = cc.report if report else None, _open(sources, options)
    summary, samples, rng = cc.Summary(), [], np.random.default_rng(0)
    with ExitStack() as stack:
        bar, writer = stack.enter_context(shared.progress(source.count, "Scoring")), None
        for batch in source.batches(options, differenced=True):
            summary.add(batch.scores, batch.differenced, batch.cutoffs)
            if instances is not None:
                table = source.table(batch)
                if writer is None:
                    scratch = stack.enter_context(replacing(instances))
                    writer = stack.enter_context(pq.ParquetWriter(scratch, table.schema, use_dictionary=[ID]))
                writer.write_table(table)
            if pages:
                kept = rng.random(batch.series.size) < _PICTURED / (source.count * source.width)
                columns = {
                    "origin": np.repeat(batch.cutoffs, source.width),
                    "channel": batch.series,
                    "scp": batch.scores.scp,
                }
                columns |= {"mse_bound": batch.scores.mse_bound} | {
                    f"{name}-mse": m.mse for name, m in batch.scores.models.items()
                }
                samples.append({name: np.ravel(values)[kept] for name, values in columns.items()})
            bar.update(len(batch.cutoffs))
    click.echo(summary)
    if json_path is not None:
        summary.save(json_path)
    if pages and report:
        sample = {name: np.concatenate([part[name] for part in samples]) for name in samples[0]}
        sample["channel"] = np.array(source.names.to_pylist())[sample["channel"]]
        shared.write_page(report, pages.scoring_page(summary, cc.Table(sample)))


def _open(sources: tuple[Path, ...], options: dict[str, Any]) -> windows.Windows:
    """Takes from `options` all but those of `cohercast.score`."""
    dialect = shared.take_dialect(options)
    horizon, stride, series, models = (options.pop(name) for name in ("horizon", "stride", "series", "models"))
    freq = options.pop("freq")
    prefixes = {name: options.pop(name) for name in ("actual_prefix", "forecast_prefix")}
    if all(path.is_dir() for path in sources):
        shared.refuse_options(
            "is for tables, not result folders", horizon=horizon, series=series, freq=freq, model=models, **prefixes
        )
        return tslib.of_folders(sources, stride)
    if len(sources) > 1:
        raise ValueError("give one table, or one or more Time-Series-Library result folders")
    frame = reading.read(sources[0], dialect)
    if ID in frame.names:
        shared.refuse_options(f"is for wide tables, and {frame.source} has a {ID} column", **prefixes)
        return windows.of_long(frame, series and reading.read(series, dialect), models or None, horizon, stride, freq)
    shared.refuse_options(f"is for long tables, and {frame.source} has no {ID} column", series=series, model=models)
    dated = [name for name, dtype in frame.table.schema.items() if dtype.is_temporal()]
    time = TIME if TIME in frame.names else (dated or frame.names)[0]
    return windows.of_wide(frame, time, prefixes["actual_prefix"], prefixes["forecast_prefix"], horizon, stride, freq)
