"""`compare`: did a model get worse between runs on the same data?"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cohercast._checks import one_of, real_number
from cohercast._tables import Table, cell
from cohercast.evaluation.checks import LOSS_OF, Checks, row
from cohercast.evaluation.metrics import METRICS, of_quantiles
from cohercast.evaluation.quantities import key
from cohercast.evaluation.runs import Runs
from cohercast.evaluation.summary import Summary
from cohercast.evaluation.sums import Sums
from cohercast.evaluation.tables import metric_names

_MOST_NAMED = 6  # parts of one model, in the headline


@dataclass(frozen=True, repr=False)
class Comparison:
    """`table` has a row for each model and part of the data, with a verdict: worse, better, same, skipped or new.

    `before` and `after` are plain means. `change_%` counts every series alike, whatever its unit, so it need not be
    their ratio. `noise_%` is how far chance could take it. `notes` says what limited the comparison.
    """

    table: Table
    tolerance: float
    metric: str = "mse"
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return "worse" not in self.table.columns["verdict"]

    @property
    def headline(self) -> str:
        if self.passed:
            return f"Passed: no model's {self.metric} got worse by more than {self.tolerance:.1%} and beyond noise."
        worse = "; ".join(f"{name} is worse ({parts})" for name, parts in _named(self.table, "worse"))
        return f"Failed: {worse}. The metric is {self.metric}."

    def to_frame(self, backend: str = "pandas") -> Any:
        return self.table.to_frame(backend)

    def to_markdown(self) -> str:
        names = list(self.table.columns)
        rows = ([_as_text(value) for value in found.values()] for found in self.table.rows())
        lines = ["| " + " | ".join(cells) + " |" for cells in (names, ["---"] * len(names), *rows)]
        notes = [f"- {_as_text(note)}" for note in self.notes]
        return "\n".join(["### Forecast quality", "", _as_text(self.headline), "", *lines, "", *notes, ""])

    def __repr__(self) -> str:
        return "\n".join([repr(self.table), "", *map(cell, self.notes), self.headline])


def compare(
    before: Summary | Iterable[Summary],
    after: Summary,
    tolerance: float = 0.01,
    level: float = 0.95,
    metric: str = "mse",
) -> Comparison:
    """Test whether any model got worse: overall, or in a stratum, range of horizons, band, series or stretch of time.

    Parameters
    ----------
    before : Summary, or several
        Several runs of the same models, such as from different seeds, show how much a run varies by itself.
    after : Summary of the same data
    tolerance : float, default 0.01
        The rise that passes, as a share.
    level : float, default 0.95
        The probability that equally good models pass all checks together.
    metric : "mse", "mae", "rmse", "mase", "rmsse", "wape", "pinball", "wis" or "coverage"

    Notes
    -----
    A model is worse where its scale-free error rose by more than the tolerance and by more than noise. Losing a
    model, or some of its forecasts, is worse too.

    Examples
    --------
    >>> import numpy as np
    >>> history, actual, noise = np.random.default_rng(0).normal(size=(3, 1, 500, 12))
    >>> before, after = Summary(), Summary()
    >>> before.update(history, actual, actual + noise, axis=-1)
    >>> after.update(history, actual, actual + 1.05 * noise, axis=-1)
    >>> result = compare(before, after)
    >>> result.passed, round(float(result.table["change_%"][0]))
    (False, 10)
    """
    tolerance, level = real_number("tolerance", tolerance), real_number("level", level, 0.5, 1 - 1e-6)
    summaries = [*(before if isinstance(before, Iterable) else [before]), after]
    if len(summaries) < 2 or not all(isinstance(summary, Summary) for summary in summaries):
        raise TypeError("before must be a Summary or several, and after a Summary; Summary.load reads a saved one")
    runs = Runs([summary.sums for summary in summaries], of_quantiles(one_of("metric", metric, METRICS)))
    first, models = runs.all[0], _models_to_judge(runs, metric)
    rows, notes = [], []
    if not runs.scale_free:
        notes.append(
            "A run holds no scale-free errors, as a result of version 1 does not. MSE is compared in the data's own "
            "unit, so small series count for little; score the baseline again to mend that."
        )
        if runs.unpaired:
            notes.append(f"The runs' windows differ for {runs.unpaired:.1%} of the instances, which are left out.")
    elif metric not in ("mse", "mae", "pinball", "coverage"):
        notes.append(f"Rows other than overall show {LOSS_OF[metric][0]} before and after.")
    for model in first.models:
        if model not in runs.new.models:
            rows.append(row(model, "absent from the new run", _mean(first, model, metric), math.nan, "worse"))
        elif model not in models:
            notes.append(f"{model} is not compared: the baseline has no {metric} of it.")
        else:
            checks = Checks(runs, model, metric, tolerance, (1 - level) / len(models))
            rows += list(checks.rows())
            notes += checks.notes
    new = (model for model in runs.new.models if model not in first.models)
    table = Table.from_rows(
        rows + [row(model, "overall", math.nan, _mean(runs.new, model, metric), "new") for model in new]
    )
    notes += [f"Too small to test for {model}: {parts}." for model, parts in _named(table, "skipped", len(table))]
    return Comparison(table, tolerance, metric, tuple(notes))


def _models_to_judge(runs: Runs, metric: str) -> list[str]:
    first = runs.all[0]
    if not first.models:
        raise ValueError("the first run has no models to compare; score it with forecasts")
    if any(set(run.models) != set(first.models) for run in runs.all[:-1]):
        raise ValueError(f"the baselines must have the same models, but have {[run.models for run in runs.all[:-1]]}")
    held = {name.partition("_")[0] for name in metric_names(first)} if runs.scale_free else {"mse"}
    if metric not in held:
        raise ValueError(
            f"the runs do not all hold {metric}; they can be compared on {', '.join(sorted(held & {*METRICS}))}"
        )
    models = [name for i, name in enumerate(first.models) if first.means.count(key(i, LOSS_OF[metric][0]))]
    if not models:
        raise ValueError("there is nothing to compare: no model of the first run was scored on any window")
    return models


def _mean(run: Sums, model: str, metric: str) -> float:
    return run.means.mean(key(run.models.index(model), metric))


def _named(table: Table, verdict: str, most: int = _MOST_NAMED) -> list[tuple[str, str]]:
    """Each model that has this verdict somewhere, and where."""
    parts: dict[str, list[str]] = {}
    for found in table.rows():
        if found["verdict"] == verdict:
            parts.setdefault(cell(found["model"]), []).append(cell(found["where"]))
    return [
        (model, ", ".join(where[:most]) + f" and {len(where) - most} more" * (len(where) > most))
        for model, where in parts.items()
    ]


def _as_text(value: object) -> str:
    """Entities for every character that Markdown, HTML or a forge's links and mentions could act on."""
    return "".join(c if c.isalnum() or c in " ,.;%-+'()" else f"&#{ord(c)};" for c in cell(value))
