"""The two reports: what was found, in words, and then the tables and pictures behind it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cohercast._tables import Table
from cohercast.evaluation import accuracy
from cohercast.evaluation.summary import Summary
from cohercast.reconciliation.forecast import Forecast
from cohercast.report import plots
from cohercast.report.html import Part, page

_FEW_FORECASTS = 200


def reconciliation_page(
    models: Mapping[str, tuple[Forecast, ArrayLike, ArrayLike]],
    horizons: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    weights: Mapping[str, tuple[ArrayLike, ArrayLike]] | None = None,
    delay: int | None = None,
) -> str:
    """HTML for each model's (forecast, base, outcome), shaped as for `cohercast.evaluate`.

    `horizons` may differ by model. `weights` gives a model's (ticks, thetas).
    The first tenth of the ticks counts as warm-up.
    """
    findings: list[str] = []
    sections = []
    for name, (forecast, base, outcome) in models.items():
        skip = len(forecast.mean) // 10
        levels = accuracy.evaluate(forecast, base, outcome, skip, delay=delay)
        findings += _gains(name, levels)
        if len(forecast.mean) < _FEW_FORECASTS:
            findings.append(
                f"{name}: these figures rest on only {len(forecast.mean)} sets of forecasts, and may be chance."
            )
        line = (slice(-120, None), 0) if forecast.mean.ndim > 2 else slice(-120, None)
        ahead = horizons[name] if isinstance(horizons, Mapping) else horizons
        parts: list[Part] = [
            f"After a warm-up of {skip:,} of the {len(forecast.mean):,} sets of forecasts. RRMSE is the percent "
            "fall in RMSE; "
            "coverage is of 90% intervals; a lower CRPS is better.",
            levels,
            plots.fan(forecast, None, outcome, base, line),
            plots.rrmse(accuracy.rrmse_by_horizon(forecast, base, outcome, skip, ahead)),
        ]
        if not np.isnan(forecast.variance).all():
            parts.append(plots.coverage(accuracy.coverage(forecast, outcome, skip)))
        if weights and name in weights:
            parts.append(plots.weights(*weights[name], forecast.hierarchy.nodes))
        sections.append((name, parts))
    return page("Reconciliation report", findings, sections)


def _gains(name: str, levels: Table) -> Iterator[str]:
    gain, names = levels["rrmse"], levels["level"]
    if np.isnan(gain).all():
        yield f"{name}: no outcomes are known yet, so accuracy cannot be judged."
        return
    mean, best, worst = np.nanmean(gain), np.nanargmax(gain), np.nanargmin(gain)
    yield (
        f"{name}: reconciling {'lowered' if mean >= 0 else 'raised'} RMSE by {abs(mean):.1f}% on average over "
        "the levels. "
        f"It did best on {names[best]} ({-gain[best]:+.1f}%) and worst on {names[worst]} ({-gain[worst]:+.1f}%)."
    )
    covered = levels["coverage_after"][~np.isnan(levels["coverage_after"])]
    if len(covered):
        verdict = "too narrow" if covered.min() < 0.87 else "too wide" if covered.max() > 0.93 else "about right"
        shares = f"{covered.min():.1%} to {covered.max():.1%}"
        yield f"{name}: the 90% intervals held {shares} of outcomes by level, which is {verdict}."


def scoring_page(summary: Summary, instances: Table | None = None) -> str:
    """HTML for a summary. `instances` adds pictures: a table of origin, channel, scp, mse_bound and ``model-mse``."""
    hardness: list[Part] = [
        "SCP is the share of the future's variance that a linear predictor could explain. The adjusted share "
        "is zero for "
        "white noise; the differenced share also for series that only wander. Limits are 95% intervals.",
        summary.overall(),
    ]
    sections: list[tuple[str, list[Part]]] = [("How predictable the data is", hardness)]
    if instances is not None:
        hardness.append(plots.drift(instances))
    if summary.model_names:
        rows = summary.models().rows()
        columns = ("model", "mse", "mse_lower", "mse_upper", "nmse", "lur", "pooled_lur", "under_bound", "missing")
        split = ("model", "bias_error", "gain_phase_error", "incoherent_error", "removed_share")
        models: list[Part] = [
            Table.from_rows(rows, columns),
            "Where the error comes from:",
            Table.from_rows(rows, split),
        ]
        models += ["How well difficulty foretells error (Pearson's R), beside variance alone:", summary.correlations()]
        if instances is not None:
            models.append(
                plots.bound(instances["mse_bound"], {name: instances[f"{name}-mse"] for name in summary.model_names})
            )
        sections.append(("Models", models))
    for heading, table, draw in (
        ("Frequency bands", summary.bands(), plots.bands),
        ("Difficulty", summary.strata(), plots.difficulty),
    ):
        if len(table):
            sections.append((heading, [draw(summary), table] if summary.model_names else [table]))
    return page("Predictability report", _predictability(summary), sections)


def _predictability(summary: Summary) -> Iterator[str]:
    counts, overall = summary.counts(), {row["score"]: row for row in summary.overall().rows()}
    yield (
        f"There are {counts['instances']:,} windows of {summary.settings['length']}; {counts['with_gaps']:,} have gaps "
        f"and {counts['flat_futures']:,} have a flat future."
    )
    if np.isnan(overall["scp"]["mean"]):
        return
    plain, differenced = overall["adjusted_share"]["mean"], overall["differenced_share"]["mean"]
    text = f"Mean SCP is {overall['scp']['mean']:.2f}. "
    text += f"Above the noise floor, the history explains {plain:.0%} of the future's power"
    if not np.isnan(differenced):
        text += f", and {differenced:.0%} after differencing"
        text += ": much of the apparent signal is wandering" if plain > 0.05 and differenced < plain / 2 else ""
    yield text + "."
    ranked: list[dict[str, Any]] = sorted(
        (row for row in summary.models().rows() if not np.isnan(row["mse"])), key=lambda row: row["mse"]
    )
    if len(ranked) > 1:
        _, _, upper = summary.difference(ranked[0]["model"], ranked[1]["model"])
        verdict = "beyond noise" if upper < 0 else "within noise" if upper >= 0 else "on too few windows to judge"
        yield f"{ranked[0]['model']} has the lowest MSE; its lead over {ranked[1]['model']} is {verdict}."
    for row in ranked[:5]:
        causes = {
            "a biased mean": row["bias_error"],
            "wrong gain or phase": row["gain_phase_error"],
            "signal it lacks": row["incoherent_error"],
        }
        cause = max(causes, key=lambda name: causes[name])
        text = f"{row['model']} has an MSE of {row['mse']:.4g} against a bound of {overall['mse_bound']['mean']:.4g}, "
        text += f"and a pooled LUR of {row['pooled_lur']:.2f}."
        yield text + (
            f" The largest part of its error ({causes[cause] / row['mse']:.0%}) is {cause}." if row["mse"] else ""
        )
