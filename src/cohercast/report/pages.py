"""The report on reconciliation: what was found, in words, and then the tables and pictures behind it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from cohercast._tables import Table
from cohercast.evaluation import accuracy
from cohercast.evaluation.tables import without_empty
from cohercast.reconciliation.forecast import Forecast
from cohercast.report import plots
from cohercast.report.html import Part, page

_FEW_FORECASTS = 200
_WORTHWHILE_FEEDBACK = 2  # percent


def reconciliation_page(
    models: Mapping[str, tuple[Forecast, ArrayLike, ArrayLike]],
    horizons: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    weights: Mapping[str, tuple[ArrayLike, ArrayLike]] | None = None,
    delay: int | None = None,
    times: Mapping[str, ArrayLike] | None = None,
    without_feedback: Mapping[str, Forecast] | None = None,
) -> str:
    """HTML for each model's (forecast, base, outcome), shaped as for `cohercast.evaluate`.

    `horizons` may differ by model. `weights` gives a model's (ticks, thetas), and `times` the time of each tick.
    `without_feedback` is as for `evaluate`. The first tenth of the ticks counts as warm-up.
    """
    findings: list[str] = []
    sections = []
    for name, (forecast, base, outcome) in models.items():
        skip = len(forecast.mean) // 10
        plain = (without_feedback or {}).get(name)
        levels = accuracy.evaluate(forecast, base, outcome, skip, delay=delay, without_feedback=plain)
        findings += _gains(name, levels)
        if plain is not None and not np.isnan(levels["rrmse"]).all():
            findings.append(f"{name}: feedback gave {np.nanmean(levels['from_feedback']):.1f} points of that fall.")
        prospect = np.nan_to_num(accuracy.feedback_prospect(forecast, outcome, skip, delay)).mean()
        if prospect >= _WORTHWHILE_FEEDBACK and plain is None:
            findings.append(
                f"{name}: its errors repeat, so online feedback could lower RMSE by about {prospect:.0f}% more."
            )
        if len(forecast.mean) < _FEW_FORECASTS:
            findings.append(
                f"{name}: these figures rest on only {len(forecast.mean)} sets of forecasts, and may be chance."
            )
        line = (slice(-120, None), 0) if forecast.mean.ndim > 2 else slice(-120, None)
        ahead = horizons[name] if isinstance(horizons, Mapping) else horizons
        parts: list[Part] = [plots.fan(forecast, None, outcome, base, line, (times or {}).get(name))]
        if not np.isnan(levels["rrmse"]).all():
            meaning = (
                f"After a warm-up of {skip:,} of the {len(forecast.mean):,} sets of forecasts. RRMSE is the percent "
                "fall in RMSE, so higher is better; coverage is of 90% intervals; a lower CRPS is better."
            )
            gains = plots.rrmse(accuracy.rrmse_by_horizon(forecast, base, outcome, skip, ahead))
            parts = [meaning, without_empty(levels), *parts, gains]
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
        f"The fall was largest on {names[best]} ({gain[best]:.1f}%) and least on {names[worst]} ({gain[worst]:.1f}%)."
    )
    covered = levels["coverage_after"][~np.isnan(levels["coverage_after"])]
    if len(covered):
        verdict = "too narrow" if covered.min() < 0.87 else "too wide" if covered.max() > 0.93 else "about right"
        shares = f"{covered.min():.1%} to {covered.max():.1%}"
        yield f"{name}: the 90% intervals held {shares} of outcomes by level, which is {verdict}."
