"""A summary's tables. Models are compared on the instances that they share."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from cohercast._checks import Floats
from cohercast._tables import Table
from cohercast.evaluation import noise, strata
from cohercast.evaluation.metrics import METRICS
from cohercast.evaluation.quantities import ALSO_BY_SCP, OVERALL, key, log_ratio
from cohercast.evaluation.sums import SAMPLED, Sums, scp_edges
from cohercast.evaluation.tally import ALL, SERIES, STRATUM, Rows, Tally
from cohercast.predictability.results import ratio

LEVEL = "level"  # the row beside the bands: the error in the future's mean
_SIGNED = ("adjusted_share", "differenced_share")
_ERROR_SPLIT = ("removed_share", "bias_error", "gain_phase_error", "incoherent_error", "under_bound")


def counts(sums: Sums) -> dict[str, int]:
    kinds = ("with_gaps", "flat_futures", "flat_histories")
    return {"instances": sums.totals.count("with_gaps"), **{name: sums.totals.total(name) for name in kinds}}


def interval(
    sums: Sums, rows: Rows, confidence: float, name: str, less: str | None = None
) -> tuple[float, float, float]:
    """(estimate, lower, upper) of a column of the means, or of its excess over another."""
    tally = sums.means
    tops, bottoms = (values[rows] for values in tally.pair(name))
    estimate, parts = noise.influence((tops, bottoms))
    if less is not None:
        other, other_parts = noise.influence((tally.pair(less)[0][rows], tally.pair(less)[1][rows]))
        estimate, parts = estimate - other, parts - other_parts
    filled = (bottoms > 0) | (tops != 0)
    half = noise.margin(tally.keys[:, rows][:, filled], parts[filled], sums.overlap(tally), (1 - confidence) / 2)
    return estimate, estimate - half, estimate + half


def overall(sums: Sums, confidence: float) -> Table:
    rows = []
    for name in OVERALL:
        mean, lower, upper = interval(sums, ALL, confidence, name)
        rows.append(
            {"score": name, "mean": mean, "lower": lower if name in _SIGNED else max(lower, 0.0), "upper": upper}
        )
    return Table.from_rows(rows)


def models(sums: Sums, confidence: float) -> Table:
    timed, untimed, rows = sums.shared(sums.means), sums.shared(sums.totals), []
    for i, model in enumerate(sums.models):
        row: dict[str, Any] = {"model": model}
        for name in ("mse", "nmse", "lur", "pooled_lur"):
            mean, lower, upper = interval(sums, timed, confidence, key(i, name))
            row |= {name: mean, f"{name}_lower": max(lower, 0.0), f"{name}_upper": upper}
        row |= {name: sums.totals.mean(key(i, name), untimed) for name in _ERROR_SPLIT}
        rows.append(row | {"flat": sums.totals.total(key(i, "flat")), "missing": _missing(sums, i)})
    return Table.from_rows(rows)


def metric_names(sums: Sums) -> list[str]:
    """Those that some model has, with one coverage for each interval."""
    held = dict.fromkeys(name.partition(":")[2] for name in sums.means.columns)
    return [name for kind in (*METRICS, "relative") for name in held if name.partition("_")[0] == kind]


def metrics(sums: Sums) -> Table:
    shared, names, rows = sums.shared(sums.means), metric_names(sums), []
    for i, model in enumerate(sums.models):
        values = {name: mean(sums.means, i, name, sums.shared(sums.means, name)) for name in names}
        gaps = {"instances": sums.means.count(key(i, "mse"), shared), "missing": _missing(sums, i)}
        rows.append({"model": model, **values, **gaps})
    return Table.from_rows(rows)


def mean(tally: Tally, model: int, name: str, rows: Rows) -> float:
    value = tally.mean(key(model, name), rows)
    return math.exp(value) if name == "relative_mse" else value


def bands(sums: Sums) -> Table:
    timed, untimed, rows = sums.shared(sums.means), sums.shared(sums.totals), []
    for b, band in enumerate(sums.settings["bands"]):
        shares = {"band": band} | {name: sums.totals.mean(f"{name}:{b}") for name in ("energy", "predictable")}
        rows += [] if sums.models else [shares]
        for i, model in enumerate(sums.models):
            used = {name: sums.totals.mean(key(i, name, b), untimed) for name in ("lur", "pooled_lur")}
            rows.append({**shares, "model": model, **used, "error": sums.means.mean(key(i, "band", b), timed)})
    for i, model in enumerate(sums.models):
        if key(i, LEVEL) in sums.means.columns:
            row = {"band": LEVEL, "energy": 0.0, "predictable": 0.0, "model": model}
            rows.append(row | {"lur": math.nan, "pooled_lur": math.nan, "error": sums.means.mean(key(i, LEVEL), timed)})
    return Table.from_rows(rows)


def by_stratum(sums: Sums, by_scp: bool) -> Table:
    by_scp |= sums.settings["difficulty"] == strata.SCP
    tally = sums.totals if by_scp and sums.settings["difficulty"] != strata.SCP else sums.means
    names = strata.stratum_names(scp_edges(sums.settings), strata.SCP) if by_scp else [*sums.stratum_names, "unknown"]
    shared, rows = sums.shared(tally), []
    for s, stratum in enumerate(names):
        inside = shared & (tally.keys[STRATUM] == s)
        if count := tally.count("scored", inside):
            row = {"scp" if by_scp else "difficulty": stratum, "instances": count}
            row |= {
                name: tally.mean(name, inside) for name in ("mse_bound", "reference_error") if name in tally.columns
            }
            rows += [] if sums.models else [row]
            for i, model in enumerate(sums.models):
                held = (name for name in ALSO_BY_SCP if key(i, name) in tally.columns)
                rows.append({**row, "model": model, **{name: mean(tally, i, name, inside) for name in held}})
    return Table.from_rows(rows)


def by_series(sums: Sums) -> Table:
    tally, count = sums.series, len(sums.models)
    if not count or not tally.columns:
        return Table({})
    errors, instances = np.hstack([tally.pair(key(i, "mse")) for i in range(count)])
    compared, references = np.hstack([tally.pair(key(i, "relative_mse")) for i in range(count)])
    known = np.where((compared > 0) | (references > 0) | (errors == 0), 1.0, np.nan)
    relative, mse = known * np.exp(log_ratio(compared, references)), ratio(errors, instances)
    reference = known * ratio(references, instances)
    order = np.lexsort((-mse, -relative))
    order = order[instances[order] > 0]
    model, row = np.divmod(order, tally.keys.shape[1])
    return Table(
        {
            "series": [sums.names.get(number, number) for number in tally.keys[SERIES, row].tolist()],
            "model": [sums.models[i] for i in model],
            "instances": instances[order].astype(int),
            "mse": mse[order],
            "reference_error": reference[order],
            "relative_mse": relative[order],
        }
    )


def correlations(sums: Sums) -> Table:
    if sums.pearson:
        return Table({"model": sums.models, **sums.pearson})
    (*_, scp, bound, variance, difficulty), rows = sums.sample[: len(SAMPLED)], []
    for model, mse in zip(sums.models, sums.sample[len(SAMPLED) :], strict=True):
        with np.errstate(over="ignore"):
            nmse = ratio(mse, variance)
        pairs = {"scp_nmse": (scp, nmse), "bound_mse": (bound, mse), "variance_mse": (variance, mse)}
        pairs["difficulty_nmse"] = difficulty, nmse
        rows.append({"model": model} | {name: _rank_correlation(*pair) for name, pair in pairs.items()})
    return Table.from_rows(rows)


def sampled(sums: Sums) -> Table:
    """The sample of instances, with the columns that the pictures take."""
    columns = dict(zip((*SAMPLED, *(f"{model}-mse" for model in sums.models)), sums.sample, strict=True))
    origin = columns["time"].astype("datetime64[us]" if sums.settings["dated"] else np.int64)
    channel = [sums.names.get(number, number) for number in columns["series"].astype(np.int64).tolist()]
    return Table(columns | {"origin": origin, "channel": channel})


def notes(sums: Sums) -> Iterator[str]:
    """What the tables leave out."""
    yield from sums.remarks
    means, total = sums.means, counts(sums)["instances"]
    scored, shared = means.count("scored"), means.count("scored", sums.shared(means))
    if scored < total:
        yield f"Gaps in the data leave {total - scored:,} of the {_instances(total)} unscored."
    if without := scored - means.count("mse_bound"):
        yield (
            f"There are errors but no spectral scores for {_instances(without)}. Those need 6 or more values of "
            "future, and as many of history, without gaps."
        )
    if gaps := [f"{model} lacks {n:,}" for i, model in enumerate(sums.models) if (n := _missing(sums, i))]:
        apart = not sums.complete(means).any()
        basis = "The models share none, so each is judged on its own" if apart else f"Tables use the {shared:,} shared"
        yield f"Of {_instances(scored)}, {', '.join(gaps)}. {basis}."
    for metric, cause in (("mase", "a flat or missing history"), ("wape", "only zeros to forecast")):
        held = (i for i in range(len(sums.models)) if key(i, metric) in means.columns)
        if lost := max((means.count(key(i, "mae")) - means.count(key(i, metric)) for i in held), default=0):
            yield f"{metric.upper()} leaves out {_instances(lost)} with {cause}."
    bare = {model: means.count(key(i, "mse")) - means.count(key(i, "pinball")) for i, model in enumerate(sums.models)}
    if gaps := [
        f"{m} for {_instances(n)}"
        for i, (m, n) in enumerate(bare.items())
        if n > 0 and key(i, "pinball") in means.columns
    ]:
        yield f"Quantiles are missing of {', '.join(gaps)}. Their metrics use the instances that the models share."
    if levels := sums.settings["quantiles"]:
        yield f"Quantiles are scored at the levels that the models share: {', '.join(f'{q:g}' for q in levels)}."


def without_empty(table: Table) -> Table:
    """Less the columns that hold only NaN."""
    return Table({n: c for n, c in table.columns.items() if table[n].dtype.kind != "f" or not np.isnan(table[n]).all()})


def for_reading(table: Table) -> Table:
    """Less empty columns, and the mean LUR, which a few instances can rule where the pooled one is steady."""
    return without_empty(Table({name: column for name, column in table.columns.items() if name != "lur"}))


def _instances(count: int) -> str:
    return f"{count:,} instance{'s' * (count != 1)}"


def _missing(sums: Sums, model: int) -> int:
    return sums.means.count("scored") - sums.means.count(key(model, "mse"))


def _rank_correlation(x: Floats, y: Floats) -> float:
    known, centred = ~(np.isnan(x) | np.isnan(y)), []
    for values in (x[known], y[known]):  # scipy.stats would take longer to import than all of a summary to print
        _, place, ties = np.unique(values, return_inverse=True, return_counts=True)
        centred.append((np.cumsum(ties) - ties / 2)[place] - len(values) / 2)
    a, b = centred
    return float(ratio(a @ b, np.sqrt((a @ a) * (b @ b))))
