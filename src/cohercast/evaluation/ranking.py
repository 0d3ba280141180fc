"""`leaderboard`: models ranked over tasks of any horizon and scale."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cohercast._checks import Floats, one_of, real_number
from cohercast._tables import Table, cell
from cohercast.evaluation.metrics import METRICS
from cohercast.evaluation.quantities import key, log_ratio
from cohercast.evaluation.summary import Summary
from cohercast.evaluation.sums import Sums
from cohercast.evaluation.tables import LEVEL, without_empty
from cohercast.evaluation.tally import STRATUM

_RESAMPLES = 1000
_FEWEST_INSTANCES = 5  # of a task, in a stratum that it is ranked in
_COLUMNS = (
    "model",
    "win_rate",
    "win_rate_lower",
    "win_rate_upper",
    "skill_score",
    "skill_score_lower",
    "skill_score_upper",
    "tasks",
)


@dataclass(frozen=True, repr=False)
class Leaderboard:
    """Models by win rate, best first. Higher is better in every ranking.

    Attributes
    ----------
    table : Table of each model's `win_rate` and `skill_score`, with their intervals
    by_difficulty, by_band : Table
        The same in each stratum, hardest first, and in each frequency band. Bands are ranked by MSE.
    tasks : Table of each model's `error` on each task, and its `relative_error` to the baseline
    notes : what was left out, and why
    """

    table: Table
    by_difficulty: Table
    by_band: Table
    tasks: Table
    metric: str
    baseline: str
    notes: tuple[str, ...]

    def to_frame(self, backend: str = "pandas") -> Any:
        return self.table.to_frame(backend)

    def __repr__(self) -> str:
        head = "\n".join(map(cell, [f"Ranked by {self.metric}, with skill against {self.baseline}.", *self.notes]))
        shown = (without_empty(table) for table in (self.table, self.by_difficulty, self.by_band) if len(table))
        return "\n\n".join([head, *map(repr, shown)])


def leaderboard(
    tasks: Mapping[str, Summary], baseline: str | None = None, metric: str = "mase", level: float = 0.95
) -> Leaderboard:
    """Rank models over several data sets, each of which counts once.

    A model's relative error on a task is its metric over the baseline's, kept between 0.01 and 100. Its skill score
    is 1 less their geometric mean. Its win rate is the share of tasks and rivals where its relative error is lower,
    with a tie as half. These are the definitions of the fev benchmark library.

    Parameters
    ----------
    tasks : mapping of names to summaries
        Models are ranked on the tasks that all of them have, and there on the instances that all of them forecast.
    baseline : str, optional
        A model; by default the first with "naive" in its name, or else the first of all.
    metric : "mase", "rmsse", "mse", "mae", "rmse", "wape", "pinball" or "wis"
    level : float, default 0.95
        Of the intervals, which come from resampling the tasks.

    Examples
    --------
    >>> rng, tasks = np.random.default_rng(0), {"short": Summary(), "long": Summary()}
    >>> for summary, horizon in zip(tasks.values(), (2, 24)):
    ...     history, actual = rng.normal(size=(2, 2000, horizon))
    ...     summary.update(history, actual, {"naive": history, "zero": 0 * actual})
    >>> best = leaderboard(tasks, metric="mse").table.rows()[0]
    >>> best["model"], best["win_rate"], round(best["skill_score"], 1)
    ('zero', 1.0, 0.5)
    """
    one_of("metric", metric, [name for name in METRICS if name != "coverage"])
    level = real_number("level", level, 0.5, 1 - 1e-9)
    if not isinstance(tasks, Mapping) or not tasks or not all(isinstance(task, Summary) for task in tasks.values()):
        raise TypeError("tasks must map at least one name to a Summary")
    held = {str(name): summary.sums for name, summary in tasks.items()}
    every = list(dict.fromkeys(model for sums in held.values() for model in sums.models))
    errors = np.array([_errors(sums, every, metric) for sums in held.values()])
    models = [model for model, own in zip(every, errors.T, strict=True) if not np.isnan(own).all()]
    if not models:
        raise ValueError(f"no task holds the {metric} of any model; Summary.metrics() shows which metrics one holds")
    baseline = next((m for m in models if "naive" in m.lower()), models[0]) if baseline is None else baseline
    base = models.index(one_of("baseline", baseline, models))
    errors = errors[:, [every.index(model) for model in models]]
    notes = [f"{model} is not ranked: it has no {metric}." for model in every if model not in models]
    notes += _gaps(held, models, errors, metric)
    if np.isnan(errors).any(axis=1).all():
        raise ValueError(f"no task has the {metric} of every model. {' '.join(notes[:3])}")
    kept = [sums for sums, own in zip(held.values(), errors, strict=True) if not np.isnan(own).any()]

    def ranked(heading: str, names: Sequence[str], errors_of: Callable[[Sums, int], Floats]) -> Table:
        parts = ((name, np.array([errors_of(sums, i) for sums in kept])) for i, name in enumerate(names))
        return Table.from_rows(
            [{heading: name, **r} for name, own in parts for r in _ranking(own, models, base, level)]
        )

    strata, bands = kept[0].stratum_names, kept[0].settings["bands"]
    if any(sums.settings[name] != kept[0].settings[name] for sums in kept for name in ("difficulty", "edges")):
        strata = []
        notes.append("The tasks have different strata, so there is no ranking by difficulty.")
    if any(sums.settings["band_edges"] != kept[0].settings["band_edges"] for sums in kept):
        bands = []
        notes.append("The tasks have different bands, so there is no ranking by band.")
    by_task = {"task": [name for name in held for _ in models], "model": models * len(held), "error": errors.ravel()}
    return Leaderboard(
        Table.from_rows(_ranking(errors, models, base, level), _COLUMNS),
        ranked("difficulty", strata, lambda sums, s: _errors(sums, models, metric, s)),
        ranked(
            "band",
            [*bands, LEVEL] if bands else [],
            lambda sums, b: _errors(sums, models, f"band:{b}" if b < len(bands) else LEVEL),
        ),
        Table(by_task | {"relative_error": np.exp(log_ratio(errors, errors[:, [base]])).ravel()}),
        metric,
        baseline,
        tuple(notes),
    )


def _errors(sums: Sums, models: Sequence[str], column: str, stratum: int | None = None) -> Floats:
    means, rows = sums.means, sums.shared(sums.means, column)
    if stratum is not None:
        rows &= means.keys[STRATUM] == stratum
        rows &= means.count("scored", rows) >= _FEWEST_INSTANCES
    return np.array(
        [means.mean(key(sums.models.index(m), column), rows) if m in sums.models else np.nan for m in models]
    )


def _gaps(tasks: Mapping[str, Sums], models: Sequence[str], errors: Floats, metric: str) -> Iterator[str]:
    for (task, sums), own in zip(tasks.items(), errors, strict=True):
        scored, shared = sums.means.count("scored"), sums.shared(sums.means, metric)
        if np.isnan(own).any():
            yield f"{task} is left out: it has no {metric} of {', '.join(np.array(models)[np.isnan(own)])}."
        elif (used := sums.means.count(key(sums.models.index(models[0]), metric), shared)) < scored:
            yield f"{task} is ranked on {used:,} of its {scored:,} instances; the others lack some model's {metric}."


def _ranking(errors: Floats, models: Sequence[str], baseline: int, level: float) -> list[dict[str, Any]]:
    """From (tasks, models), leaving out the tasks with a NaN."""
    errors = errors[~np.isnan(errors).any(axis=1)]
    if not len(errors):
        return []
    logs = log_ratio(errors, errors[:, [baseline]])
    own, rival = logs[:, :, None], logs[:, None, :]
    wins = (((own < rival) + 0.5 * (own == rival)).sum(axis=2) - 0.5) / (len(models) - 1 or np.nan)
    count = len(errors)
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES) / count
    columns = [models]
    for estimate, resampled in (
        (wins.mean(axis=0), weights @ wins),
        (1 - np.exp(logs.mean(axis=0)), 1 - np.exp(weights @ logs)),
    ):
        limits = np.quantile(resampled if count > 1 else resampled * np.nan, [(1 - level) / 2, (1 + level) / 2], axis=0)
        columns += [estimate.tolist(), *limits.tolist()]
    rows = [dict(zip(_COLUMNS, (*values, count), strict=True)) for values in zip(*columns, strict=True)]
    return sorted(rows, key=lambda row: (-row["win_rate"], -row["skill_score"]))
