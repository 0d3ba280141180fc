"""`compare`: did a model get worse between two runs on the same data?"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cohercast._checks import Floats, real_number
from cohercast._tables import Table, cell
from cohercast.evaluation.quantities import key
from cohercast.evaluation.summary import Summary
from cohercast.evaluation.tally import Bootstrap, mean_of, paired

_SMALLEST_PART = 0.01  # of the overall error; a band or stratum below it is judged against this much


@dataclass(frozen=True, repr=False)
class Comparison:
    """`table` has one row for each model and part of the data, with a verdict: worse, better, same or new."""

    table: Table
    tolerance: float

    @property
    def passed(self) -> bool:
        return "worse" not in self.table.columns["verdict"]

    @property
    def headline(self) -> str:
        worse = [row for row in self.table.rows() if row["verdict"] == "worse"]
        if not worse:
            return f"Passed: no model's error rose by more than {self.tolerance:.1%} and beyond noise."
        return "Failed: " + "; ".join(f"{cell(row['model'])} is worse ({row['where']})" for row in worse) + "."

    def to_frame(self, backend: str = "pandas") -> Any:
        return self.table.to_frame(backend)

    def to_markdown(self) -> str:
        names = list(self.table.columns)
        rows = ([_as_text(value) for value in row.values()] for row in self.table.rows())
        lines = ["| " + " | ".join(cells) + " |" for cells in (names, ["---"] * len(names), *rows)]
        return "\n".join(["### Forecast quality", "", _as_text(self.headline), "", *lines, ""])

    def __repr__(self) -> str:
        return f"{self.table}\n\n{self.headline}"


def compare(before: Summary, after: Summary, tolerance: float = 0.01, level: float = 0.95) -> Comparison:
    """Compare each model's MSE overall, in each stratum of difficulty, and in each band.

    A model is worse where its error rose by more than the share `tolerance` and by more than noise, judged
    by a paired block bootstrap at `level` over all checks together. Where there are too few windows to
    estimate noise, the tolerance alone decides. Losing a model, or some of its forecasts, is worse too.
    """
    tolerance, level = real_number("tolerance", tolerance), real_number("level", level, 0.5, 1 - 1e-6)
    _require_comparable(before, after)
    old, new, bootstrap = before._filled()[0], after._filled()[0], before._bootstrap()
    checks = len(before.model_names) * (1 + before.settings["strata"] + len(before.settings["bands"]))
    rows = []
    for i, model in enumerate(before.model_names):
        if model not in after.model_names:
            rows.append(_row(model, "absent from the new run", old.mean(key(i, "mse")), math.nan, "worse"))
            continue
        j = after.model_names.index(model)
        counts = [tally.cells[:, :, tally.index[key(at, "mse")], 1] for tally, at in ((old, i), (new, j))]
        if (counts[1] < counts[0]).any():
            rows.append(_row(model, "instances forecast", counts[0].sum(), np.minimum(*counts).sum(), "worse"))
        for (where, *first), (_, *second) in zip(_parts(before, i), _parts(after, j), strict=True):
            was, now = paired(old, first[0], new, second[0], first[1])
            if was[:, 1].any():
                means = float(mean_of(was.sum(axis=0))), float(mean_of(now.sum(axis=0)))
                change, noise = means[1] - means[0], _noise(bootstrap, was, now, 1 - 2 * (1 - level) / max(checks, 2))
                allowed = (tolerance + 1e-9) * max(means[0], _SMALLEST_PART * old.mean(key(i, "mse")))
                matters = abs(change) > allowed and not abs(change) <= noise
                rows.append(
                    _row(model, where, *means, "same" if not matters else "worse" if change > 0 else "better", noise)
                )
    if not rows:
        raise ValueError("there is nothing to compare: no model of the first run was scored on any window")
    for j, model in enumerate(after.model_names):
        if model not in before.model_names:
            rows.append(_row(model, "overall", math.nan, new.mean(key(j, "mse")), "new"))
    return Comparison(Table.from_rows(rows), tolerance)


def _require_comparable(before: Summary, after: Summary) -> None:
    old, new = before._filled()[0], after._filled()[0]
    for name, value in before.settings.items():
        if after.settings[name] != value:
            raise ValueError(f"the runs' settings differ: {name} was {value!r} and is now {after.settings[name]!r}")
    if not before.model_names:
        raise ValueError("the first run has no models to compare; score it with forecasts")
    for name in ("variance", "mse_bound", "coherent_share"):  # these depend on the data alone
        was, now = (tally.cells[:, :, tally.index[name]].sum(axis=1) for tally in (old, new))
        if old.width != new.width or not np.allclose(was, now, rtol=1e-9, atol=0):
            counts = (f"{summary.counts()['instances']:,}" for summary in (before, after))
            raise ValueError(
                "the runs' data differ: their histories or actual values are not the same "
                f"({' and '.join(counts)} instances)"
            )


def _parts(summary: Summary, model: int) -> Iterator[tuple[str, Any, Any]]:
    """Each part's name, quantity and stratum."""
    yield "overall", key(model, "mse"), None
    for s, name in enumerate(summary.stratum_names):
        yield f"SCP {name}", key(model, "mse"), s
    for b, name in enumerate(summary.settings["bands"]):
        yield f"band {name}", key(model, "error", b), None


def _noise(bootstrap: Bootstrap, was: Floats, now: Floats, level: float) -> float:
    """How far the mean change could stray by chance; NaN if that cannot be told.

    A change that is concentrated in time would pass for its own noise, so each stretch's is first
    capped at what the typical stretch, and the largest change in the other direction, make plausible.
    """
    changes = now[:, 0] - was[:, 0]
    against = np.max(-np.sign(changes.sum()) * changes)
    cap = max(2 * against, 3 * np.median(np.abs(changes[was[:, 1] > 0])))
    capped = np.column_stack([np.clip(changes, -cap, cap), was[:, 1]])
    estimate, _, upper = bootstrap.interval(operator.pos, capped, level=level)
    return upper - estimate


def _row(model: str, where: str, was: float, now: float, verdict: str, noise: float = math.nan) -> dict[str, Any]:
    scale = 100 / was if was else math.nan
    return {
        "model": model,
        "where": where,
        "before": float(was),
        "after": float(now),
        "change_%": (now - was) * scale,
        "noise_%": noise * scale,
        "verdict": verdict,
    }


def _as_text(value: object) -> str:
    """Entities for every character that Markdown, HTML or a forge's links and mentions could act on."""
    return "".join(c if c.isalnum() or c in " ,.;%-+'()" else f"&#{ord(c)};" for c in cell(value))
