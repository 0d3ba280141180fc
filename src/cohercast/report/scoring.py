"""The reports on a summary and on a leaderboard: what was found, in words, and then the tables and pictures."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cohercast._tables import Table
from cohercast.evaluation import tables
from cohercast.evaluation.metrics import of_quantiles
from cohercast.evaluation.ranking import Leaderboard
from cohercast.evaluation.strata import OWN, SCP
from cohercast.evaluation.summary import Summary
from cohercast.report import plots
from cohercast.report.html import Part, page

_WORST_SERIES = 15
_SIGNS = (
    "Errors are shown, so lower is better. relative mse is MSE over the reference error: under 1 beats plain methods."
)
_QUANTILES = "wis is the weighted interval score. Each coverage should be near its interval's level."
_FEWEST_WINDOWS = 8  # of each series, for a picture of it over time


def scoring_page(summary: Summary, instances: Table | None = None) -> str:
    """HTML for a summary.

    The pictures show its sample of instances, or `instances`: a table of origin, channel, scp, mse_bound and
    ``model-mse``.
    """
    sample, spectral = tables.sampled(summary.sums) if instances is None else instances, summary.sums.means.count("scp")
    models, series = summary.models().rows(), summary.series()
    sections: dict[str, list[Part]] = {}
    if models:
        metrics = summary.metrics().columns
        apart = [name for name in metrics if of_quantiles(name)]
        sections["Models"] = [_SIGNS, Table({name: c for name, c in metrics.items() if name not in apart})]
        if apart:
            sections["Models"] += [_QUANTILES, Table({name: metrics[name] for name in ("model", *apart)})]
    if len(series) > len(models):
        worst = Table({name: values[:_WORST_SERIES] for name, values in series.columns.items()})
        sections["Worst series"] = ["Where a model did worst against the reference error.", worst]
    sections["Difficulty"] = list(_difficulty(summary))
    overall = Table.from_rows([row for row in summary.overall().rows() if not np.isnan(row["mean"])])
    hardness = sections.setdefault("How predictable the data is", [overall])
    if spectral:
        hardness.insert(
            0,
            "Spectral coherence predictability (SCP) says how alike the spectra of history and future are, from 0 to "
            "1. The adjusted share is zero for white noise; the differenced share also for series that only wander. "
            "Limits are 95% intervals.",
        )
        hardness += _over_time(summary, sample)
        sections["Frequency bands"] = list(_bands(summary))
    if models and spectral:
        split = ("model", "mse", "mse_lower", "mse_upper", "bias_error", "gain_phase_error", "incoherent_error")
        causes = sections.setdefault("Where the error comes from", [Table.from_rows(models, split)])
        causes.append(Table.from_rows(models, ("model", "nmse", "pooled_lur", "removed_share", "under_bound")))
        causes += ["How well each measure of difficulty foretells error, as a correlation:", summary.correlations()]
        if len(sample) > 1:
            causes.append(
                plots.bound(sample["mse_bound"], {name: sample[f"{name}-mse"] for name in summary.model_names})
            )
    shown = ((heading, list(map(_readable, parts))) for heading, parts in sections.items() if parts)
    return page("Predictability report", _findings(summary), shown)


def leaderboard_page(board: Leaderboard) -> str:
    """HTML for a leaderboard."""
    best = board.table.rows()[0]
    findings = [
        f"Over {best['tasks']:,} tasks, {best['model']} ranks first. Its {board.metric.upper()} is "
        f"{1 - best['skill_score']:.3g} times that of {board.baseline}, as a geometric mean.",
        *board.notes,
    ]
    meaning = (
        "Higher is better. The win rate is the share of tasks and rivals where a model has the lower error. The skill "
        f"score is the share of {board.baseline}'s error that it removes. Limits come from resampling the tasks."
    )
    sections: list[tuple[str, list[Part]]] = [("Ranking", [meaning, board.table])]
    for heading, table in (("By difficulty, hardest first", board.by_difficulty), ("By band, on MSE", board.by_band)):
        if len(table):
            sections.append((heading, [plots.skill(table, board.table["model"]), table]))
    sections.append(("Tasks", [board.tasks]))
    return page("Leaderboard", findings, ((heading, map(_readable, parts)) for heading, parts in sections))


def _readable(part: Part) -> Part:
    return tables.for_reading(part) if isinstance(part, Table) else part


def _over_time(summary: Summary, sample: Table) -> Iterator[Part]:
    known = ~np.isnan(sample["scp"])
    series = len(np.unique(sample["channel"][known]))
    if len(np.unique(sample["origin"][known])) < _FEWEST_WINDOWS:
        return
    if known.sum() >= _FEWEST_WINDOWS * series:
        yield plots.drift(sample)
    elif summary.sums.means.count("scp") >= 2 * summary.sums.series.keys.shape[1]:
        yield plots.drift(Table({**sample.columns, "channel": ["all series"] * len(sample)}))


def _difficulty(summary: Summary) -> Iterator[Part]:
    kind = summary.settings["difficulty"]
    if kind != SCP and len(summary.strata()):
        measure = "the given difficulty" if kind == OWN else "the reference error over the variance"
        yield f"By {measure}, hardest first."
        if summary.model_names and not np.isnan(summary.strata().columns.get("relative_mse", np.nan)).all():
            yield plots.difficulty(summary)
        yield summary.strata()
    if len(by_scp := summary.strata(SCP)):
        yield "By SCP, hardest first. A low SCP often means that the level moved, which favours some models."
        if kind == SCP and summary.model_names:
            yield plots.difficulty(summary)
        yield by_scp


def _bands(summary: Summary) -> Iterator[Part]:
    if len(table := summary.bands()):
        if summary.model_names and not np.isnan(table["pooled_lur"]).all():
            yield (
                "The linear utilisation ratio (LUR) is the power that is coherent with the forecast, over that which "
                "is coherent with the history. The errors of the bands and of the level add up to the MSE."
            )
            yield plots.bands(summary)
        yield table


def _findings(summary: Summary) -> Iterator[str]:
    counts, overall = summary.counts(), {row["score"]: row["mean"] for row in summary.overall().rows()}
    series = summary.sums.series.keys.shape[1]
    yield (
        f"There are {counts['instances']:,} windows of up to {summary.settings['horizon']} values"
        + f", in {series:,} series" * (series > 1)
        + "."
    )
    yield from summary.notes()
    yield from _ranking(summary)
    if np.isnan(overall["scp"]):
        return
    plain, differenced = overall["adjusted_share"], overall["differenced_share"]
    text = f"Mean SCP is {overall['scp']:.2f}. "
    text += f"Above the noise floor, the history explains {plain:.0%} of the future's power"
    if not np.isnan(differenced):
        text += f", and {differenced:.0%} after differencing"
        text += ": much of the apparent signal is wandering" if plain > 0.05 and differenced < plain / 2 else ""
    yield text + "."
    for row in _by(summary.models(), "mse")[:5]:
        causes = {
            "a wrong level": row["bias_error"],
            "wrong gain or phase": row["gain_phase_error"],
            "signal it lacks": row["incoherent_error"],
        }
        cause, total = max(causes, key=lambda name: causes[name]), sum(causes.values())
        if total > 0:
            yield f"The largest part of {row['model']}'s error ({causes[cause] / total:.0%}) is {cause}."


def _ranking(summary: Summary) -> Iterator[str]:
    metrics = summary.metrics()
    for metric in ("mse", "mase", "wis"):
        if metric in metrics.columns and len(ranked := _by(metrics, metric)) > 1:
            best, second = ranked[0]["model"], ranked[1]["model"]
            estimate, _, upper = summary.difference(best, second, metric)
            verdict = "beyond noise" if upper < 0 else "within noise" if upper >= 0 else "on too few windows to judge"
            if estimate == 0:
                yield f"{best} and {second} have the same {metric.upper()}."
            elif not np.isnan(estimate):
                yield f"{best} has the lowest {metric.upper()}; its lead over {second} is {verdict}."


def _by(table: Table, column: str) -> list[dict[str, Any]]:
    return sorted((row for row in table.rows() if not np.isnan(row[column])), key=lambda row: row[column])
