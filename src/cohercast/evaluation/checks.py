"""The gate's checks of one model: overall, in each part of the data, and on single series and stretches of time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Floats
from cohercast.evaluation import changes, noise, strata
from cohercast.evaluation.changes import MeanChange
from cohercast.evaluation.quantities import key
from cohercast.evaluation.runs import Runs
from cohercast.evaluation.tables import LEVEL, metric_names
from cohercast.evaluation.tally import SERIES, STRETCH, Tally, numbered
from cohercast.predictability.reference import octave_starts
from cohercast.predictability.results import ratio

# The loss that each metric is made from, and the power of it.
LOSS_OF = dict.fromkeys(("rmse", "rmsse"), ("mse", 0.5)) | dict.fromkeys(("mae", "mase", "wape"), ("mae", 1.0))
LOSS_OF |= {"mse": ("mse", 1.0), "pinball": ("pinball", 1.0), "wis": ("pinball", 1.0), "coverage": ("pinball", 1.0)}

_OVERALL, _MAJORITY, _PARTS, _SERIES, _TIMES = 0.45, 0.15, 0.2, 0.1, 0.1  # shares of the chance of a false alarm
_FEWEST_INSTANCES = 20  # in a part that is tested
_SMALLEST_PART = 0.01  # of the overall error; a part below it is judged against this much
_LARGE_RISE = math.log(1.5)  # the least that makes one series or stretch an outlier
_FEWEST_SERIES, _FEWEST_TIMES = 2, 3  # outliers that fail a model, unless they double its loss
_FAR = 3  # times the rise that makes an outlier, in logarithms
_LASTING = 8  # instances, over which one series' rise is no accident
_MOST_LISTED = 10

Row = dict[str, Any]


class Cells(NamedTuple):
    """The rows of a tally in which the runs can be paired. `losses` is (runs, rows), a mean over `counts`."""

    rows: NDArray[np.bool_]
    losses: Floats
    counts: Floats


def row(
    model: str, where: str, was: float, now: float, verdict: str, change: float = math.nan, margin: float = math.nan
) -> Row:
    numbers = {
        "before": float(was),
        "after": float(now),
        "change_%": round(100 * change, 9),
        "noise_%": round(100 * margin, 9),
    }
    return {"model": model, "where": where, **numbers, "verdict": verdict}


class Checks:
    """`chance` is that of a false alarm from all of this model's checks together."""

    def __init__(self, runs: Runs, model: str, metric: str, tolerance: float, chance: float) -> None:
        self._runs, self._model, self._metric, self._tolerance, self._chance = runs, model, metric, tolerance, chance
        self._loss, self._power = LOSS_OF[metric]
        # Two runs share their histories, so only the futures' overlap ties one change to the next.
        self._horizon, self._overlap = runs.new.settings["horizon"], runs.new.overlap(runs.cells) / 2
        self._worse_overall = False
        self.notes: list[str] = []

    def rows(self) -> Iterator[Row]:
        runs, model = self._runs, self._model
        counts = runs.of_model(runs.cells, model, self._loss, "all")[1]
        had, has = counts[:-1].min(axis=0), counts[-1]
        if (has < had).any():
            kept = np.minimum(had, has).sum()
            yield row(model, "instances forecast", had.sum(), kept, "worse", kept / had.sum() - 1)
        whole = self._paired(runs.cells, self._loss, "all")
        if not whole.counts.size:
            return
        if (counts != counts[0]).any():
            self.notes.append(
                f"The runs of {model} do not forecast all the same instances, so they are paired less closely."
            )
        if self._metric == "coverage":
            yield from self._coverage()
            return
        logs, slopes = changes.logarithms(whole.losses, whole.counts * self._horizon, changes.FOR_MEANS)
        keys = runs.cells.keys[:, whole.rows]
        change = changes.change(logs, slopes, whole.counts, keys, self._overlap, _OVERALL * self._chance)
        if math.isnan(change.margin):
            self.notes.append(
                f"There are too few series and times to tell noise, so the tolerance alone judges {model}."
            )
        overall = self._judged("overall", self._overall(), change)
        beyond_tolerance = overall["change_%"] > 100 * (self._tolerance + 1e-9)
        if overall["verdict"] == "same" and beyond_tolerance:
            # A few wild cells widen the noise of a mean, but hardly that of a count.
            arrays = changes.ranks(logs), np.ones(len(slopes)), whole.counts, keys
            majority = changes.change(*arrays, self._overlap, _MAJORITY * self._chance)
            if majority.estimate > majority.margin:
                overall["verdict"] = "worse"
                self.notes.append(f"{model} got worse on more of the series and times than chance explains.")
        self._worse_overall = overall["verdict"] == "worse"
        local = self._series(whole, logs, slopes) if runs.scale_free else []
        local += self._times(whole)
        if local and beyond_tolerance:  # a failure in one place does not pass for its own noise
            overall["verdict"] = "worse"
        yield from (overall, *self._parts(whole), *local)

    def _paired(self, tally: Tally, *name: str) -> Cells:
        """Where every run has as many instances; or, if that leaves less than half, wherever each has some."""
        sums, counts = self._runs.of_model(tally, self._model, *name)
        least = counts.min(axis=0)
        rows = (least > 0) & (least == counts.max(axis=0))
        rows = rows if 2 * least[rows].sum() >= least.sum() else least > 0
        return Cells(rows, sums[:, rows] / counts[:, rows], least[rows])

    def _each_run(self, tally: str, *name: str) -> Floats:
        return np.array([getattr(r, tally).mean(key(r.models.index(self._model), *name)) for r in self._runs.all])

    def _overall(self) -> Floats:
        return self._each_run("means", self._metric if self._runs.scale_free else "windowed_mse")

    def _judged(self, where: str, shown: Floats, change: MeanChange, leeway: float = 1.0, verdict: str = "") -> Row:
        share, margin = (math.expm1(min(self._power * value, 700)) if value == value else value for value in change)
        matters = abs(share) > leeway * self._tolerance + 1e-9 and not abs(change.estimate) <= change.margin
        verdict = verdict or ("same" if not matters else "worse" if share > 0 else "better")
        return row(self._model, where, shown[:-1].mean(), shown[-1], verdict, share, margin)

    def _part_names(self) -> Iterator[tuple[str, str, float]]:
        """Each part's column and name, and how many of an instance's values it rests on."""
        new, horizon = self._runs.new, self._horizon
        kind = "SCP" if new.settings["difficulty"] == strata.SCP else "difficulty"
        for s, name in enumerate(new.stratum_names):
            yield f"stratum:{s}", f"{kind} {name}", horizon
        starts = octave_starts(horizon) if horizon > 1 else []
        for octave, start in enumerate(starts):
            last = min(2**octave, horizon)
            yield f"octave:{octave}", f"horizon {start + 1}" + f"-{last}" * (last > start + 1), last - start
        for b, name in enumerate(new.settings["bands"]):
            yield f"band:{b}", f"band {name}", horizon / len(new.settings["bands"])
        yield LEVEL, LEVEL, 1

    def _parts(self, whole: Cells) -> Iterator[Row]:
        runs, overall = self._runs, np.zeros(len(whole.rows))
        overall[whole.rows] = whole.losses.mean(axis=0)
        parts = [(*part, self._paired(runs.cells, self._loss, part[0])) for part in self._part_names()]
        parts = [part for part in parts if part[-1].counts.size]
        for column, where, steps, (rows, losses, counts) in parts:
            logs, slopes = changes.logarithms(losses, counts * steps, changes.FOR_MEANS, _SMALLEST_PART * overall[rows])
            chance = _PARTS * self._chance / len(parts)
            change = changes.change(logs, slopes, counts, runs.cells.keys[:, rows], self._overlap, chance)
            shown = self._each_run("totals", self._loss, column) if runs.scale_free else losses @ counts / counts.sum()
            share = np.median(ratio(losses.mean(axis=0), overall[rows] + 1e-300))
            leeway = max(1.0, _SMALLEST_PART / max(share, _SMALLEST_PART**2))
            small = counts.sum() < _FEWEST_INSTANCES or math.isnan(change.margin)
            yield self._judged(
                where,
                shown,
                MeanChange(change.estimate, math.nan) if small else change,
                leeway,
                "skipped" if small else "",
            )

    def _series(self, whole: Cells, logs: Floats, slopes: Floats) -> list[Row]:
        """Many series are judged against each other's changes, and each of a few also against its own over time."""
        runs, each = self._runs, self._paired(self._runs.series, self._loss, "all")
        numbers = runs.series.keys[SERIES, each.rows]
        if len(numbers) < 2:
            return []
        few, keys = len(numbers) < noise.MANY_SERIES, runs.cells.keys[:, whole.rows]
        chance = _SERIES * self._chance / (1 + few)
        found = dict(self._outliers(self._for_outliers(each), chance))
        usual = self._paired(runs.series, self._loss, "log").losses
        lasting = (each.counts >= _LASTING) & (usual[-1] > usual[:-1].mean(axis=0) + _LARGE_RISE)
        decisive = len(found) >= _FEWEST_SERIES or lasting[list(found)].any() or _doubles(each, list(found))
        decisive = decisive or _far_out(found)
        for i, number in enumerate(numbers if few and not runs.cells.groups else ()):
            if (own := keys[SERIES] == number).any():
                arrays = logs[:, own], slopes[own], whole.counts[own], keys[:, own]
                if (change := changes.change(*arrays, self._overlap, chance / len(numbers))).estimate > change.margin:
                    found[i], decisive = change, True
        shown = ratio(*runs.of_model(runs.series, self._model, self._loss))[:, each.rows]
        names = {i: runs.new.names.get(int(numbers[i]), numbers[i]) for i in found}
        return self._worst(
            [self._judged(f"series {names[i]}", shown[:, i], found[i]) for i in found], decisive, "series"
        )

    def _for_outliers(self, cells: Cells) -> Floats:
        return changes.logarithms(cells.losses, cells.counts * self._horizon, changes.FOR_OUTLIERS)[0]

    def _outliers(self, logs: Floats, chance: float) -> Iterator[tuple[int, MeanChange]]:
        """The units that rose far more than any others fell, and above every baseline."""
        rises = logs[-1] - logs[:-1].mean(axis=0)
        # A rise that all share is the overall check's to judge; once that has failed, every large one is named.
        centre = min(np.median(rises), 0) if self._worse_overall else np.median(rises)
        limit = np.maximum(changes.outlying(rises, chance, float(centre)), _LARGE_RISE)
        for i in np.flatnonzero((rises > limit) & (logs[-1] > logs[:-1].max(axis=0) + _LARGE_RISE)):
            yield int(i), MeanChange(float(rises[i]), float(limit))

    def _times(self, whole: Cells) -> list[Row]:
        cells, logs = self._runs.cells, self._for_outliers(whole)
        stretch, _ = numbered(cells.keys[STRETCH, whole.rows])

        def pooled(values: Floats) -> Floats:
            return np.bincount(stretch, values * whole.counts) / np.bincount(stretch, whole.counts)

        found = dict(self._outliers(np.array(list(map(pooled, logs))), _TIMES * self._chance))
        decisive = len(found) >= _FEWEST_TIMES or _doubles(whole, np.isin(stretch, list(found))) or _far_out(found)
        names = {i: self._when(np.flatnonzero(whole.rows)[stretch == i]) for i in found}
        return self._worst([self._judged(names[i], np.full(2, np.nan), found[i]) for i in found], decisive, "times")

    def _when(self, rows: Any) -> str:
        cells, word = self._runs.cells, "at" if self._runs.cells.width == 1 else "around"
        if not self._runs.scale_free:
            return f"window {cells.keys[STRETCH, rows[0]] * cells.width}"
        time = cells.mean(key(0, "time"), rows)
        if not self._runs.all[0].settings["dated"]:
            return f"time {word} {time:.0f}"
        return f"time {word} {np.datetime64(round(time / 6e7), 'm')}".replace("T", " ").removesuffix(" 00:00")

    def _worst(self, rows: list[Row], decisive: bool, kind: str) -> list[Row]:
        """Good models too blow up now and then, so a lone outlier is only noted."""
        worse = sorted((found for found in rows if found["verdict"] == "worse"), key=lambda found: -found["change_%"])
        if worse and not (decisive or self._worse_overall):
            places = ", ".join(f"{found['where']} ({found['change_%']:+,.0f}%)" for found in worse)
            self.notes.append(f"{self._model} is far worse on too few {kind} to fail by them: {places}.")
            return []
        if len(worse) > _MOST_LISTED:
            self.notes.append(f"{self._model} is far worse on {len(worse):,} {kind}; the worst are listed.")
        return worse[:_MOST_LISTED]

    def _coverage(self) -> Iterator[Row]:
        """Coverage is worse where it lies further from its interval's level, in points."""
        names = [name for name in metric_names(self._runs.new) if name.startswith("coverage_")]
        for name in names:
            rows, covered, counts = self._paired(self._runs.cells, name)
            percent, keys = name.partition("_")[2], self._runs.cells.keys[:, rows]
            margin = changes.change(
                covered, 1 + 0 * counts, counts, keys, self._overlap, self._chance / len(names) / 2
            ).margin
            shown = covered @ counts / counts.sum()
            was, now = shown[:-1].mean(), shown[-1]
            change = abs(now - float(percent) / 100) - abs(was - float(percent) / 100)
            matters = abs(change) > self._tolerance + 1e-9 and not abs(change) <= margin
            verdict = "same" if not matters else "worse" if change > 0 else "better"
            yield row(self._model, f"{percent}% interval", was, now, verdict, change, margin)


def _far_out(found: dict[int, MeanChange]) -> bool:
    """Whether a rise dwarfs what makes an outlier, as it does where the other units hardly changed."""
    return any(change.estimate > _FAR * change.margin for change in found.values())


def _doubles(cells: Cells, chosen: Any) -> bool:
    """Whether the rise in these cells alone is as large as the baselines' whole loss."""
    was, now = cells.losses[:-1].mean(axis=0) * cells.counts, cells.losses[-1] * cells.counts
    return bool((now - was)[chosen].sum() >= was.sum())
