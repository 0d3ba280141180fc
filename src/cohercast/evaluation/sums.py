"""All that a summary holds: its settings, four tallies and a sample. Adding two makes a third."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Floats, Integers
from cohercast.evaluation import quantities, strata
from cohercast.evaluation.instances import Instances
from cohercast.evaluation.metrics import of_quantiles
from cohercast.evaluation.quantities import LOSSES, Columns, key, keyed
from cohercast.evaluation.tally import PRESENT, Tally, combined
from cohercast.predictability.bands import Bands

MOST_CELLS = {"means": 512, "losses": 2048, "totals": 0, "series": 0}  # stretches times groups of series; 0 for any
SAMPLE_SIZE = 4096
SAMPLED = (
    "priority",
    "time",
    "series",
    "scp",
    "mse_bound",
    "variance",
    "difficulty",
)  # rows of the sample, before each model's MSE
_MOST_SUMS = 2**26
_LARGEST_LOSS = 1e200  # so that sums stay finite
_GROWING = ("horizon", "segments", "dated")  # settings that may differ between the parts of one summary


@dataclass(frozen=True)
class Sums:
    """Never changed once made.

    Attributes
    ----------
    windows : one past the last window's number
    means : scores and metrics by stretch of time, group of series, stratum, and number of models present
    losses : scale-free losses in each part of the data, by finer stretches and groups, for the gate
    totals : what needs no interval, by stratum of SCP and number of models present
    series : each series' losses
    sample : (rows, instances) of the instances with the lowest priorities, a hash of window and series
    names : of the series that have one, by their number
    remarks : on what was left out before anything was summed
    pearson : the correlations of a version 1 result, which has no sample to rank
    """

    settings: Mapping[str, Any]
    models: tuple[str, ...]
    windows: int
    means: Tally
    losses: Tally
    totals: Tally
    series: Tally
    sample: Floats
    names: Mapping[int, str] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()
    pearson: Mapping[str, list[float]] = field(default_factory=dict)

    def __add__(self, other: Sums) -> Sums:
        require_same(self.settings, other.settings)
        if self.models != other.models:
            raise ValueError(
                f"this summary has the models {list(self.models)}, but what is added has {list(other.models)}"
            )
        settings = {**self.settings, "segments": self.settings["segments"] | other.settings["segments"]}
        settings |= {name: max(self.settings[name], other.settings[name]) for name in ("horizon", "dated")}
        means, losses, totals, series = (
            combined([getattr(self, name), getattr(other, name)], most) for name, most in MOST_CELLS.items()
        )
        sample, names = _lowest_priorities(np.hstack([self.sample, other.sample])), {**self.names, **other.names}
        windows, remarks = max(self.windows, other.windows), tuple(dict.fromkeys(self.remarks + other.remarks))
        return Sums(settings, self.models, windows, means, losses, totals, series, sample, names, remarks)

    def shared(self, tally: Tally, metric: str = "mse") -> NDArray[np.bool_]:
        """The rows whose instances every model has this metric for; all rows, if there are no such."""
        rows = self.complete(tally, metric)
        return rows if rows.any() else ~rows

    def complete(self, tally: Tally, metric: str = "mse") -> NDArray[np.bool_]:
        """The same, or none. A model that never has point forecasts, or never quantiles, is not waited for."""
        with_quantiles, with_points = np.divmod(tally.keys[PRESENT], len(self.models) + 1)
        points, quantiles = (
            sum(self.means.count(key(i, name)) > 0 for i in range(len(self.models))) for name in ("mse", "pinball")
        )
        return np.asarray((with_points == points) & ((with_quantiles == quantiles) | (not of_quantiles(metric))))

    def overlap(self, tally: Tally) -> float:
        """The number of stretches over which windows share data."""
        return float(2 * self.settings["horizon"] / self.settings["stride"] / tally.width)

    @property
    def stratum_names(self) -> list[str]:
        return strata.stratum_names(self.settings["edges"], self.settings["difficulty"])


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each setting that is not the same in both, with its two values."""
    for name, value in first.items():
        if name not in _GROWING and second[name] != value:
            yield name, value, second[name]
    for length in first["segments"].keys() & second["segments"].keys():
        pairs = zip(("segment", "hop"), first["segments"][length], second["segments"][length], strict=True)
        yield from (pair for pair in pairs if pair[1] != pair[2])


def require_same(own: Mapping[str, Any], added: Mapping[str, Any]) -> None:
    if difference := next(differences(own, added), None):
        raise ValueError("this summary has {}={!r}, but what is added has {!r}".format(*difference))


def series_number(name: str) -> int:
    """The same in every run, whichever other series it has. A float holds it exactly."""
    return int.from_bytes(hashlib.blake2b(name.encode(errors="replace"), digest_size=8).digest()) >> 11


def summed(
    instances: Instances, settings: Mapping[str, Any], windows: Integers, series: Integers, times: Floats | None = None
) -> Sums:
    """`windows` and `series` number each instance. `times` are what the gate calls windows, if not their numbers."""
    scores, errors, count, kind = instances.scores, instances.errors, settings["strata"], settings["difficulty"]
    if (1 + len(scores.models)) * (scores.grid.band_count + count + 20) * MOST_CELLS["losses"] * 4 > _MOST_SUMS:
        raise ValueError(
            f"{len(scores.models)} models by {scores.grid.band_count} bands by {count} strata are too many for one "
            "summary"
        )
    difficulty = np.full(len(windows), np.nan) if errors is None else strata.relative_difficulty(errors)
    chosen = {strata.REFERENCE: difficulty, strata.SCP: scores.scp, strata.OWN: instances.own_difficulty}[kind]
    stratum = strata.stratum_of(difficulty + np.nan if chosen is None else chosen, settings["edges"], kind)
    times = windows.astype(np.float64) if times is None else times
    scale, means = quantities.squared_scale(instances), quantities.data_means(instances)
    totals = quantities.data_totals(scores) | {name: means[name] for name in ("scored", "mse_bound")}
    losses: Columns = {"scale": scale * means["scored"], "time": times}
    of_series: Columns = {}
    per_unit, mse = {1: 1 / np.sqrt(scale), 2: 1 / scale}, []
    for i, name in enumerate(scores.models):
        own = quantities.model_means(instances, i, name)
        means |= keyed(i, own)
        totals |= keyed(i, {name: own[name] for name in quantities.ALSO_BY_SCP if name in own})
        totals |= keyed(i, quantities.model_totals(scores, scores.models[name]))
        for loss, parts in quantities.loss_parts(instances, i, name, stratum, count).items():
            totals |= {key(i, loss, part): values for part, values in parts.items()}
            with np.errstate(over="ignore"):
                scaled = {part: np.minimum(v * per_unit[LOSSES[loss]], _LARGEST_LOSS) for part, v in parts.items()}
            losses |= {key(i, loss, part): values for part, values in scaled.items()}
            of_series |= {key(i, loss): parts["all"], key(i, loss, "all"): scaled["all"]}
            of_series[key(i, loss, "log")] = np.log(scaled["all"] + 1 / quantities.LARGEST_RATIO)
        losses |= {key(i, name): values for name, values in own.items() if name.startswith("coverage")}
        mse.append(own["mse"])
        if errors is not None:
            of_series[key(i, "relative_mse")] = errors.squared[i, 0], errors.reference

    none = np.zeros(len(windows), np.intp)
    present = sum((~np.isnan(values) for values in mse), none)
    present += (len(mse) + 1) * sum((~np.isnan(own.pinball[0]) for own in instances.quantiles.values()), none)
    by_scp = strata.stratum_of(scores.scp, scp_edges(settings), strata.SCP)
    variance = scores.variance if errors is None else errors.variance
    sampled = _priorities(windows, series), times, series, scores.scp, scores.mse_bound, variance, difficulty
    return Sums(
        {**settings, **_describe(instances)},
        tuple(map(str, scores.models)),
        int(windows.max(initial=-1)) + 1,
        _tally("means", [windows, series, stratum, present], means),
        _tally("losses", [windows, series, none, none], losses),
        _tally("totals", [none, none, by_scp, present], totals),
        _tally("series", [none, series, none, none], of_series),
        _lowest_priorities(np.array([*sampled, *mse])),
    )


def scp_edges(settings: Mapping[str, Any]) -> list[float]:
    return strata.edges_of(settings["edges" if settings["difficulty"] == strata.SCP else "strata"], strata.SCP)


def _describe(instances: Instances) -> dict[str, Any]:
    grid = instances.scores.grid
    bands = Bands((), ()) if grid.bands is None else grid.bands
    return {
        "horizon": instances.horizon,
        "segments": {grid.length: (grid.segment, grid.hop)} if grid.segments else {},
        "window": hashlib.sha256(grid.window).hexdigest()[:16] if isinstance(grid.window, bytes) else str(grid.window),
        "difference": grid.difference,
        "bands": list(bands.names),
        "band_edges": list(bands.edges),
        "quantiles": list(instances.levels),
    }


def _tally(name: str, keys: list[Integers], columns: Columns) -> Tally:
    ones = np.ones(len(keys[0]))
    pairs = {name: values if isinstance(values, tuple) else (values, ones) for name, values in columns.items()}
    return combined([Tally(np.array(keys, np.intp), pairs)], MOST_CELLS[name])


def _priorities(windows: Integers, series: Integers) -> Floats:
    """Scrambled, but the same however the instances are split into batches."""
    bits = windows.astype(np.uint64)
    for addend in (series.astype(np.uint64), 1, 1):
        bits = bits * np.uint64(0x9E3779B97F4A7C15) + addend
        bits ^= bits >> np.uint64(31)
    return bits.astype(float)


def _lowest_priorities(sample: Floats) -> Floats:
    return sample[:, np.argpartition(sample[0], SAMPLE_SIZE)[:SAMPLE_SIZE]] if sample.shape[1] > SAMPLE_SIZE else sample
