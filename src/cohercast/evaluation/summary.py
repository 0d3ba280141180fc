"""`Summary`: scores accumulated batch by batch, in constant memory."""

import copy
import math
import operator
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cohercast._checks import Floats, Integers, real_number, whole_number
from cohercast._files import replacing
from cohercast._tables import Table
from cohercast.evaluation import quantities, result_json
from cohercast.evaluation.quantities import CORRELATIONS, key
from cohercast.evaluation.tally import Bootstrap, Tally, paired
from cohercast.predictability import jobs
from cohercast.predictability.results import Scores, ratio
from cohercast.predictability.scoring import Forecasts, score

_CHUNK = 2**14  # instances at a time
_SIGNED = ("adjusted_share", "differenced_share")
_OVERALL = ("scp", "coherent_share", "adjusted_share", "differenced_share", "mse_bound", "variance")


class Summary:
    """Means, bands, strata, correlations and confidence intervals over any number of instances.

    The first axis of every batch is taken as windows in order of time, continuing from the last batch.

    Parameters
    ----------
    stride : int, default 1
        Ticks between one window and the next. It tells the bootstrap how far windows overlap; for
        unrelated windows give history plus horizon, or more.
    strata : int, default 5
        Equal bins of SCP.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> summary = Summary(stride=192)
    >>> for _ in range(3):
    ...     history, actual = rng.normal(size=(2, 500, 96))
    ...     summary.update(history, actual, {"zero": 0 * actual, "naive": history})
    >>> summary.counts()["instances"], round(summary.difference("naive", "zero")[0], 1)
    (1500, 1.0)
    """

    def __init__(self, stride: int = 1, strata: int = 5) -> None:
        self.settings: dict[str, Any] = {
            "stride": whole_number("stride", stride),
            "strata": whole_number("strata", strata, most=result_json.MOST_STRATA),
        }
        self.model_names: tuple[str, ...] = ()
        self._tallies: tuple[Tally, Tally] | None = None
        self._next = 0

    def update(
        self,
        history: ArrayLike,
        actual: ArrayLike,
        forecast: Forecasts = None,
        axis: int | None = None,
        start: int | None = None,
        **options: Any,
    ) -> None:
        """Score a batch, plainly and differenced, and add it. `options` are those of `score`.

        Memory-mapped and Dask arrays are read a part at a time. `start` is the first window's number.
        """
        arrays = {"history": jobs.as_series("history", history), "actual": jobs.as_series("actual", actual)}
        axis = jobs.time_axis(axis, arrays["history"].ndim)
        jobs.require_alike(("history", "actual"), arrays["history"], arrays["actual"], axis)
        forecasts = jobs.named_forecasts(forecast)
        jobs.require_shape(forecasts, arrays["actual"].shape, "that of actual")
        views = [np.atleast_2d(jobs.time_last(values, axis)) for values in (*arrays.values(), *forecasts.values())]
        windows, start = len(views[0]), self._next if start is None else whole_number("start", start, 0, 2**62)
        step = max(
            1, windows if any(map(jobs.is_lazy, views)) else 4 * _CHUNK // max(1, math.prod(views[0].shape[1:-1]))
        )
        batch = Summary(self.settings["stride"], self.settings["strata"])  # so that an error leaves this one as it was
        for first in range(0, windows, step):
            past, future, *models = (values[first : first + step] for values in views)
            try:
                scores = score(past, future, dict(zip(forecasts, models, strict=True)), axis=-1, **options)
            except jobs.Overflow:
                raise jobs.overflow_error(arrays | forecasts) from None
            differenced = beside_differenced(scores, lambda **changed: score(past, future, axis=-1, **changed), options)  # noqa: B023
            batch.add(scores, differenced, start + first)
        self.merge(batch)

    def add(self, scores: Scores, differenced: Scores | None = None, start: int | Integers | None = None) -> None:
        """Add scores that exist already, such as a scan's.

        `differenced` is the same instances scored with ``difference=True``. `start` is the first
        window's number, or an array of every window's.
        """
        if differenced is not None and differenced.scp.shape != scores.scp.shape:
            raise ValueError(f"differenced has shape {differenced.scp.shape}, but scores {scores.scp.shape}")
        spacing = max(1, scores.stride // self.settings["stride"])
        scores, differenced = scores.origins_first(), differenced and differenced.origins_first()
        shape = scores.scp.shape or (1,)
        first = np.asarray(self._next if start is None else start)
        positions = first + spacing * np.arange(shape[0]) if first.ndim == 0 else first
        if positions.dtype.kind not in "iu" or positions.shape != shape[:1] or positions.min(initial=0) < 0:
            raise ValueError(f"start must be a window's number, from 0 up, or one for each of the {shape[0]} windows")
        if jobs.is_lazy(scores.scp):
            self.merge(_add_blocks(self.settings, scores, differenced, positions))
            return
        other = scores if scores.grid.difference else differenced
        shares = np.full(shape, np.nan) if other is None else other.adjusted_share
        self._add(scores, np.ravel(shares), positions.astype(np.intp))

    def merge(self, other: "Summary") -> None:
        """Add a summary of the same settings and models, such as another partition's. ``a + b`` makes a new one."""
        if other._tallies is None:
            return
        self._require_same(other.settings, other.model_names)
        if self._tallies is None:
            self._tallies = copy.deepcopy(other._tallies)
        else:
            for own, theirs in zip(self._tallies, copy.deepcopy(other._tallies), strict=True):
                own.widen(theirs.width)
                theirs.widen(own.width)
                own.cells += theirs.cells
        self._next = max(self._next, other._next)

    def __add__(self, other: "Summary") -> "Summary":
        result = copy.deepcopy(self)
        result.merge(other)
        return result

    def counts(self) -> dict[str, int]:
        """All instances; those with a gap; and those with a flat future or history."""
        timed, untimed = self._filled()
        return {
            "instances": untimed.count("instances"),
            "with_gaps": untimed.count("instances") - timed.count("variance"),
            "flat_futures": timed.count("variance") - timed.count("scp"),
            "flat_histories": int(untimed.pairs("flat_history")[0, 0]),
        }

    def overall(self, level: float = 0.95) -> Table:
        """Mean scores with confidence intervals. `differenced_share` is the adjusted share of the differences."""
        timed, bootstrap = self._filled()[0], self._bootstrap()
        rows = []
        for name in _OVERALL:
            mean, lower, upper = bootstrap.interval(operator.pos, timed.pairs(name), level=_level(level))
            rows.append((name, mean, lower if name in _SIGNED else max(lower, 0.0), upper))
        return Table(dict(zip(("score", "mean", "lower", "upper"), zip(*rows, strict=True), strict=True)))

    def models(self, level: float = 0.95) -> Table:
        """Each model's means. `lur` is the mean of ratios, and `pooled_lur` the ratio of summed powers."""
        (timed, untimed), bootstrap, rows = self._filled(), self._bootstrap(), []
        for i, model in enumerate(self.model_names):
            row: dict[str, Any] = {"model": model}
            for name in ("mse", "nmse", "lur", "pooled_lur"):
                pooled = name == "pooled_lur"
                pairs = [timed.pairs(key(i, part)) for part in (("used", "predictable") if pooled else (name,))]
                mean, lower, upper = bootstrap.interval(
                    operator.truediv if pooled else operator.pos, *pairs, level=_level(level)
                )
                row |= {name: mean, f"{name}_lower": max(lower, 0.0), f"{name}_upper": upper}
            for name in ("removed_share", "bias_error", "gain_phase_error", "incoherent_error", "under_bound"):
                row[name] = untimed.mean(key(i, name))
            row["flat"] = int(untimed.pairs(key(i, "flat"))[0, 0])
            row["missing"] = timed.count("variance") - timed.count(key(i, "mse"))
            rows.append(row)
        return Table.from_rows(rows)

    def bands(self) -> Table:
        """Each band's mean share of energy and of predictable energy, and each model's LUR and error there."""
        (timed, untimed), rows = self._filled(), []
        for b, band in enumerate(self.settings["bands"]):
            shared = {
                "band": band,
                "energy": untimed.mean(f"energy:{b}"),
                "predictable": untimed.mean(f"predictable:{b}"),
            }
            rows += [] if self.model_names else [shared]
            for i, model in enumerate(self.model_names):
                pooled = float(ratio(untimed.mean(key(i, "used", b)), untimed.mean(key(i, "predictable", b))))
                own = {
                    "lur": untimed.mean(key(i, "lur", b)),
                    "pooled_lur": pooled,
                    "error": timed.mean(key(i, "error", b)),
                }
                rows.append({**shared, "model": model, **own})
        return Table.from_rows(rows)

    def strata(self) -> Table:
        """Each model's MSE, NMSE and LUR in each bin of SCP that has instances, hardest first."""
        timed, rows = self._filled()[0], []
        for s, stratum in enumerate(self.stratum_names):
            if count := timed.count("scp", s):
                shared = {"scp": stratum, "instances": count, "mse_bound": timed.mean("mse_bound", s)}
                rows += [] if self.model_names else [shared]
                for i, model in enumerate(self.model_names):
                    means = {
                        name: timed.mean(key(i, name), s) for name in ("mse", "nmse", "lur", "used", "predictable")
                    }
                    means["pooled_lur"] = float(ratio(means.pop("used"), means.pop("predictable")))
                    rows.append({**shared, "model": model, **means})
        return Table.from_rows(rows)

    def correlations(self) -> Table:
        """Pearson's R of SCP with NMSE, of the bound with MSE, and, as a yardstick, of variance alone with MSE."""
        untimed, rows = self._filled()[1], []
        for i, model in enumerate(self.model_names):
            row: dict[str, Any] = {"model": model}
            for name in CORRELATIONS:
                x, y, xx, yy, xy = (untimed.mean(key(i, f"{name}_{part}")) for part in ("x", "y", "xx", "yy", "xy"))
                varies = xx - x * x > 1e-12 * xx and yy - y * y > 1e-12 * yy
                row[name] = (xy - x * y) / math.sqrt(xx - x * x) / math.sqrt(yy - y * y) if varies else math.nan
            rows.append(row)
        return Table.from_rows(rows)

    def difference(
        self, first: str, second: str, score: str = "mse", stratum: int | None = None, level: float = 0.95
    ) -> tuple[float, float, float]:
        """(estimate, lower, upper) of one model's mean "mse", "nmse" or "lur" less another's, on paired windows.

        Stretches of time in which only one has some forecasts are left out.
        `stratum` keeps one bin of SCP, 0 being the hardest.
        """
        for model in (first, second):
            if model not in self.model_names:
                raise ValueError(f"there is no model {model!r}; the models are {list(self.model_names)}")
        if score not in ("mse", "nmse", "lur"):
            raise ValueError(f"score must be 'mse', 'nmse' or 'lur', not {score!r}")
        stratum = None if stratum is None else whole_number("stratum", stratum, 0, self.settings["strata"] - 1)
        timed, (a, b) = self._filled()[0], (key(self.model_names.index(model), score) for model in (first, second))
        pairs = paired(timed, a, timed, b, stratum)
        return self._bootstrap().interval(operator.sub, *pairs, level=_level(level))

    @property
    def stratum_names(self) -> list[str]:
        count = self.settings["strata"]
        return [f"{s / count:.2g}-{(s + 1) / count:.2g}" for s in range(count)]

    def to_frame(self, backend: str = "pandas") -> Any:
        """`models` as a frame, or `overall` if there are none."""
        return (self.models() if self.model_names else self.overall()).to_frame(backend)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON: the tables, and the sums that `load`, `merge` and `compare` need."""
        names = ("overall", "models", "bands", "strata", "correlations")
        tables = {"counts": self.counts()} | {name: getattr(self, name)().rows() for name in names}
        text = result_json.encode(self.settings, self.model_names, self._next, self._filled(), tables)
        with replacing(path) as scratch:
            scratch.write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Summary":
        summary = cls()
        summary.settings, summary.model_names, summary._next, summary._tallies = result_json.decode(Path(path))
        return summary

    def __repr__(self) -> str:
        if self._tallies is None:
            return "Summary(empty)"
        counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in self.counts().items())
        shown = (
            "model",
            "mse",
            "mse_lower",
            "mse_upper",
            "nmse",
            "lur",
            "pooled_lur",
            "removed_share",
            "under_bound",
            "missing",
        )
        models = Table.from_rows(self.models().rows(), shown) if self.model_names else Table({})
        tables = (self.overall(), models, self.correlations(), self.bands(), self.strata())
        return "\n\n".join([f"Windows of {self.settings['length']}: {counts}", *(repr(t) for t in tables if len(t))])

    def _add(self, scores: Scores, differenced: Floats, positions: Integers) -> None:
        self._require_same(self.settings | result_json.describe(scores.grid), tuple(map(str, scores.models)))
        strata, rows = self.settings["strata"], scores._rows.reshape(len(scores._rows), -1)
        if self._tallies is None:
            self._tallies = result_json.empty_tallies(self.settings, self.model_names)
        floors = np.ravel(scores.noise_floor)
        for first in range(0, rows.shape[1], _CHUNK):
            part = slice(first, first + _CHUNK)
            chunk = Scores(rows[:, part], scores.grid, tuple(scores.models), floors[part])
            when = positions[np.arange(first, first + len(chunk.scp)) // (rows.shape[1] // len(positions))]
            # The last stratum holds the instances without an SCP.
            stratum = np.nan_to_num(np.minimum(chunk.scp * strata, strata - 1), nan=strata).astype(np.intp)
            self._tallies[0].add(when, stratum, quantities.timed(chunk, differenced[part]))
            self._tallies[1].add(0 * when, stratum, quantities.untimed(chunk))
        self._next = max(self._next, int(positions.max(initial=-1)) + 1)

    def _require_same(self, settings: Mapping[str, Any], models: tuple[str, ...]) -> None:
        for name, value in self.settings.items():
            if settings[name] != value:
                raise ValueError(f"this summary has {name}={value!r}, but what is added has {settings[name]!r}")
        if self._tallies is not None and models != self.model_names:
            raise ValueError(
                f"this summary has the models {list(self.model_names)}, but what is added has {list(models)}"
            )
        self.settings, self.model_names = dict(settings), models

    def _filled(self) -> tuple[Tally, Tally]:
        if self._tallies is None:
            raise ValueError("this summary is empty; update it first")
        return self._tallies

    def _bootstrap(self) -> Bootstrap:
        timed = self._filled()[0]
        occupied = np.flatnonzero(timed.pairs("variance")[:, 1])
        spacing = timed.width * (np.median(np.diff(occupied)) if len(occupied) > 1 else 1)
        span = 2 * (self.settings["length"] + self.settings["difference"])
        return Bootstrap(occupied, span / self.settings["stride"] / float(spacing))


def beside_differenced(scores: Scores, rescore: Callable[..., Scores], options: Mapping[str, Any]) -> Scores | None:
    """The same instances differenced, on the same segments where three still fit; None if none do."""
    if scores.grid.difference:
        return scores
    shared = {**options, "difference": True, "bands": None}
    for segment in (scores.grid.segment, scores.grid.segment - 1):
        try:
            return rescore(**{**shared, "segment": segment})
        except ValueError:
            continue
    return None


def _level(level: float) -> float:
    return real_number("level", level, 0.5, 1 - 1e-9)


def _add_blocks(
    settings: Mapping[str, Any], scores: Scores, differenced: Scores | None, positions: Integers
) -> Summary:
    """One summary for each block of a Dask array, merged in a fixed order."""
    from dask.delayed import delayed

    other = scores if scores.grid.difference else differenced
    rows = scores._rows
    shares = (scores.scp * np.nan if other is None else other.adjusted_share).rechunk(rows.chunks[1:])
    starts = np.cumsum([0, *rows.chunks[1]])
    describe = (settings["stride"], settings["strata"], scores.grid, tuple(scores.models))

    def summarise(block: Floats, block_shares: Floats, when: Integers) -> Summary:
        summary = Summary(*describe[:2])
        summary._add(Scores(block, *describe[2:]), np.ravel(block_shares), when)
        return summary

    # Left unoptimised, both passes share one read of the input.
    blocks, share_blocks = rows.to_delayed(optimize_graph=False)[0], shares.to_delayed(optimize_graph=False)
    parts = [
        delayed(summarise)(blocks[at], share_blocks[at], positions[starts[at[0]] : starts[at[0] + 1]])
        for at in np.ndindex(blocks.shape)
    ]
    while len(parts) > 1:
        parts = [delayed(sum)(parts[i + 1 : i + 8], parts[i]) for i in range(0, len(parts), 8)]
    summary: Summary = parts[0].compute()
    return summary
