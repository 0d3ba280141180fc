"""`cohercast score`."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any

import click
import pyarrow.parquet as pq

import cohercast as cc
from cohercast._checks import Integers
from cohercast._files import replacing
from cohercast.cli import shared
from cohercast.cli.sources import Sources
from cohercast.evaluation.result_json import as_json
from cohercast.frames.columns import ID
from cohercast.frames.windows import Windows


def run(
    sources: tuple[Path, ...],
    json_path: Path | None,
    instances: Path | None,
    report: Path | None,
    baseline: str | None,
    metric: str | None,
    difficulty: str,
    **options: Any,
) -> None:
    """What is left in `options`, once the sources have taken theirs, goes to `cohercast.score`."""
    shared.check_outputs([*sources, *options["series"]], [json_path, instances, report])
    shared.require_ending(instances, ".parquet")
    pages, dialect = cc.report if report else None, shared.take_dialect(options, [*sources, *options["series"]])
    reader = Sources(dialect, **{field.name: options.pop(field.name) for field in fields(Sources)[1:] if field.init})
    tasks = reader.tasks(sources)
    if instances is not None:
        first = next(tasks)
        if isinstance(first[1], cc.Summary) or next(tasks, None):
            raise ValueError("--instances needs the forecasts of one task; score each file by itself for it")
        tasks = chain([first])
    summaries = {}
    for name, task in tasks:
        if isinstance(task, Windows):
            with ExitStack() as stack:
                task = task.summary(_chunks(task, name, instances, options, stack), difficulty, 5, options)
        summaries[name] = task

    click.get_current_context().obj.extend(dict.fromkeys(reader.remarks))
    if len(summaries) == 1 and baseline is None and metric is None:
        click.echo(summary := summaries[name])
        if json_path is not None:
            summary.save(json_path)
        if pages and report:
            shared.write_page(report, pages.scoring_page(summary))
        return
    board = cc.leaderboard(summaries, baseline, metric or "mase")
    click.echo(board)
    if json_path is not None and len(summaries) == 1:
        summaries[name].save(json_path)
    elif json_path is not None:
        document = {"format": "cohercast leaderboard", "version": 1, "metric": board.metric, "baseline": board.baseline}
        tables = {name: getattr(board, name).rows() for name in ("table", "by_difficulty", "by_band", "tasks")}
        shared.write_page(json_path, as_json(document | {"notes": board.notes} | tables))
    if pages and report:
        shared.write_page(report, pages.leaderboard_page(board))


def _chunks(
    windows: Windows, name: str, instances: Path | None, options: dict[str, Any], stack: ExitStack
) -> Iterator[Integers]:
    """The windows' chunks, showing progress and writing each one's rows of scores on the way."""
    bar, writer = stack.enter_context(shared.progress(len(windows), f"Scoring {name}")), None
    for chunk in windows.chunks():
        yield chunk
        if instances is not None:
            table = windows.table(chunk, options)
            if writer is None:
                scratch = stack.enter_context(replacing(instances))
                writer = stack.enter_context(pq.ParquetWriter(scratch, table.schema, use_dictionary=[ID]))
            writer.write_table(table)
        bar.update(len(chunk))
