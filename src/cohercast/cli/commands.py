"""Options and help. Each command imports its work when run, so that `--help` is quick and needs no other extra."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import click

import cohercast as cc
from cohercast._files import replacing
from cohercast.cli import PIPE_CLOSED
from cohercast.evaluation.metrics import METRICS
from cohercast.predictability.bands import BandsLike

_INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
_TABLE = click.Path(exists=True, allow_dash=True, path_type=Path)  # or a folder of Parquet files
_OUTPUT = click.Path(dir_okay=False, path_type=Path)


def _file_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option("--model", "models", multiple=True, help="A column of forecasts; repeatable. [default: all]"),
        click.option("--id-column", multiple=True, help="The column of series' names, if not unique_id; or each key."),
        click.option("--time-column", help="The column of times, if not ds."),
        click.option("--target-column", help="The column of actual values, if not y."),
        click.option(
            "--date-format", help="How CSV dates are spelled, such as '%d/%m/%Y %H:%M', where that is ambiguous."
        ),
        click.option(
            "--decimal", type=click.Choice([".", ","]), help="The decimal mark in CSV, where that is ambiguous."
        ),
        click.option("--separator", type=_separator, metavar="CHARACTER", help="Between CSV cells, or 'tab'."),
        click.option("--encoding", type=_encoding, metavar="NAME", help="Of CSV files that are not UTF-8."),
        click.option("--sheet", help="Of a workbook that has several."),
        click.option("--report", type=_OUTPUT, help="Write a self-contained HTML report."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _separator(text: str) -> str:
    mark = "\t" if text in ("tab", "\\t") else text
    if len(mark) != 1 or not mark.isascii() or mark in '"\r\n':
        raise ValueError(f"{text!r} is not one character that can separate cells")
    return mark


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding") from None
    return name


def _number_or_name(_context: object, _option: object, value: str | None) -> str | float | None:
    return value if value is None or value.isalpha() else click.FLOAT(value)


def _bands(_context: object, _option: object, value: str) -> BandsLike:
    if value.isdigit():
        return int(value) or None
    kind, _, edges = value.rpartition(":")
    if kind not in ("", "periods"):
        raise click.BadParameter("give a count, frequencies such as 0.05,0.2, or periods such as periods:24,6")
    numbers = [click.FLOAT(edge) for edge in edges.split(",")]
    return cc.Bands.from_periods(numbers) if kind else numbers


def _blocks(_context: object, _option: object, value: str | None) -> cc.Hierarchy | None:
    if value is None:
        return None
    how, _, lengths = value.rpartition(":")
    return cc.Hierarchy.temporal([click.INT(length) for length in lengths.split(",")], how or "sum")


class _BatchChoice(click.Choice[str]):
    """Names from the table of batch methods, which is slow to import and so is read only when they are wanted."""

    def __init__(self, names: Callable[[Any], tuple[str, ...]]) -> None:
        self._names, self.case_sensitive = names, True

    @property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        return self._names(import_module("cohercast.reconciliation.batch.methods"))


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would exit with 1, which means a failed comparison
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
            return PIPE_CLOSED


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="cohercast", message="cohercast %(version)s")
@click.pass_context
def cli(context: click.Context) -> None:
    """Make forecasts add up, and say how predictable the data was."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@cli.command()
@click.argument("forecasts", type=_TABLE)
@click.option(
    "--hierarchy", type=_INPUT, help="A table of parent and child, a summing matrix, JSON edges, or a saved one."
)
@click.option("--blocks", callback=_blocks, help="Of time, for a table with a node column: 24,6,1 or mean:24,6,1.")
@click.option("--output", "-o", type=_OUTPUT, help="CSV or Parquet, by its ending. [default: CSV on standard output]")
@click.option("--method", type=_BatchChoice(lambda methods: ("online", *methods.METHODS)), default="online")
@click.option(
    "--level", "levels", type=float, multiple=True, help="Of an interval, in percent; repeatable. [default: 80 and 95]"
)
@click.option("--quantile", "quantiles", type=float, multiple=True, help="Between 0 and 1, such as 0.1; repeatable.")
@click.option("--nonnegative", is_flag=True, help="No negative forecasts.")
@click.option("--fixed", multiple=True, help="A node that keeps its base forecasts; repeatable.")
@click.option("--bounds", type=_INPUT, help="Batch: a table of unique_id, lower and upper.")
@click.option("--overrides", type=_INPUT, help="Online: a table of unique_id, ds and values to hold, never learned.")
@click.option("--state", type=_OUTPUT, help="Online: resume from this file if it exists, and save to it.")
@click.option(
    "--actuals", type=_TABLE, help="Online: a table of unique_id, ds and y, if FORECASTS lacks the newest values."
)
@click.option("--horizon", type=int, help="Online, without a cutoff column: ticks from making a forecast to its time.")
@click.option("--lead", type=int, help="Online, for --blocks without a cutoff column: ticks left before a period.")
@click.option("--reach", type=int, help="Online: cutoffs for which late values are still learned. [default: by size]")
@click.option("--forgetting", callback=_number_or_name, help="Online: a number up to 1. [default: auto]")
@click.option("--strength", callback=_number_or_name, help="Online: pseudo-observations, or mint. [default: auto]")
@click.option("--window", type=int, help="Online: learn from this many rows alone, for very large hierarchies.")
@click.option("--feedback", is_flag=True, help="Online: also remove the errors that past ones predict.")
@click.option("--combine", is_flag=True, help="Online: give one forecast from all models.")
@click.option("--regressor", "regressors", multiple=True, help="Online: a column that all series share; repeatable.")
@click.option("--fitted", type=_TABLE, help="A table of unique_id, ds, y and each model's fitted values.")
@click.option("--freq", help="The step of time, such as 15min, D, B or MS. [default: as the times show]")
@click.option("--proportions", type=_BatchChoice(lambda methods: methods.RULES), help="For top_down and middle_out.")
@click.option("--middle-level", help="The level that middle_out keeps.")
@_file_options
def reconcile(**options: Any) -> None:
    """Reconcile a long table of unique_id, ds, cutoff, y and one column a model."""
    from cohercast.cli.reconciling import run

    run(**options)


@cli.command()
@click.argument("sources", nargs=-1, required=True, type=_TABLE)
@click.option("--horizon", type=int, help="Without a cutoff column: ticks in each history and future.")
@click.option("--freq", help="The step of time, such as 15min, D, B or MS. [default: as the times show]")
@click.option("--stride", type=int, default=1, help="Without a cutoff column: ticks between origins.")
@click.option(
    "--series", type=_TABLE, multiple=True, help="A table of the series, for histories; once, or once for each file."
)
@click.option("--season", type=int, help="Ticks in a cycle. [default: as the calendar shows]")
@click.option("--difficulty", type=click.Choice(["reference", "scp"]), default="reference", help="What gives strata.")
@click.option("--baseline", help="Of a leaderboard. [default: a model with naive in its name, or else the first]")
@click.option("--metric", type=click.Choice(METRICS[:-1]), help="Of a leaderboard. [default: mase]")
@click.option("--actual-prefix", default="", help="In a wide table: how the columns of actual values start.")
@click.option("--forecast-prefix", multiple=True, help="In a wide table: how one model's columns start; repeatable.")
@click.option(
    "--bands", default="3", callback=_bands, help="A count, frequencies (0.05,0.2) or periods (periods:24,6)."
)
@click.option("--segment", type=int, help="Values in a Welch segment. [default: about a quarter of the horizon]")
@click.option("--overlap", type=float, default=0.5)
@click.option("--window", default="hann")
@click.option("--difference", is_flag=True, help="Score first differences.")
@click.option("--workers", type=int, default=1)
@click.option(
    "--json", "json_path", type=_OUTPUT, help="Write the result, for compare; of several tasks, the leaderboard."
)
@click.option("--instances", type=_OUTPUT, help="Write each instance's scores as Parquet.")
@_file_options
def score(**options: Any) -> None:
    """Score tables, hubverse files or Time-Series-Library folders. Several tables or results make a leaderboard."""
    from cohercast.cli.scoring import run

    run(**options)


@cli.command()
@click.argument("before", nargs=-1, required=True, type=_INPUT)
@click.argument("after", type=_INPUT)
@click.option("--tolerance", type=float, default=0.01, help="The rise in error that passes, as a share.")
@click.option("--confidence", type=float, default=0.95, help="That a rise is more than noise.")
@click.option("--metric", type=click.Choice(METRICS), default="mse")
@click.option("--markdown", type=_OUTPUT, help="Write the table for a CI summary.")
def compare(
    before: tuple[Path, ...], after: Path, tolerance: float, confidence: float, metric: str, markdown: Path | None
) -> int:
    """Exit with 1 if a model got worse between results of `score --json`. BEFORE may be several, one a seed."""
    if markdown is not None and markdown.resolve() in map(Path.resolve, (*before, after)):
        raise ValueError(f"{markdown} is an input; write the Markdown elsewhere")
    comparison = cc.compare(map(cc.Summary.load, before), cc.Summary.load(after), tolerance, confidence, metric)
    click.echo(comparison)
    if markdown is not None:
        with replacing(markdown) as scratch:
            scratch.write_text(comparison.to_markdown(), encoding="utf-8")
    return int(not comparison.passed)


@cli.command()
def demo() -> None:
    """Reconcile and score real electricity demand."""
    from cohercast.demo import run

    click.echo(run())
