"""Converts a result of format version 1, which pooled all series and took its strata from SCP."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cohercast._checks import whole_number
from cohercast.evaluation import strata
from cohercast.evaluation.quantities import OVERALL, key
from cohercast.evaluation.sums import SAMPLED, Sums
from cohercast.evaluation.tally import Pair, Tally

_STRETCHES = 128
_TOTALS = ("flat", "under_bound", "removed_share", "bias_error", "gain_phase_error", "incoherent_error")


def settings(old: Mapping[str, Any]) -> dict[str, Any]:
    length = whole_number("length", old["length"])
    return {
        **old,
        "horizon": length + bool(old["difference"]),
        "segments": {length: (old["segment"], old["hop"])},
        "difficulty": strata.SCP,
        "edges": strata.edges_of(whole_number("strata", old["strata"]), strata.SCP),
        "season": 1,
        "dated": False,
        "quantiles": [],
    }


def sums(settings: Mapping[str, Any], models: tuple[str, ...], windows: int, stored: Mapping[str, Any]) -> Sums:
    count, bands = settings["strata"] + 1, range(len(settings["bands"]))

    def timed(name: str) -> Pair:
        return _pair(stored["timed"][name], _STRETCHES * count)

    def untimed(name: str) -> Pair:
        return _pair(stored["untimed"][name], count)

    means = {name: timed(name) for name in OVERALL} | {"scored": (timed("variance")[1],) * 2}
    whole, varied = (means[name][1].reshape(-1, count).sum(axis=0) for name in ("variance", "scp"))
    every = untimed("instances")[1]
    totals = {"with_gaps": (every - whole, every), "flat_futures": (whole - varied, every)}
    totals["flat_histories"] = untimed("flat_history")
    totals |= {f"{name}:{b}": untimed(f"{name}:{b}") for name in ("energy", "predictable") for b in bands}
    for i in range(len(models)):
        means |= {key(i, name): timed(key(i, name)) for name in ("mse", "nmse", "lur")}
        means[key(i, "windowed_mse")] = means[key(i, "mse")]
        means[key(i, "pooled_lur")] = timed(key(i, "used"))[0], timed(key(i, "predictable"))[0]
        totals |= {key(i, name): untimed(key(i, name)) for name in _TOTALS}
        for b in bands:
            means[key(i, "band", b)] = timed(key(i, "error", b))
            totals[key(i, "lur", b)] = untimed(key(i, "lur", b))
            totals[key(i, "pooled_lur", b)] = untimed(key(i, "used", b))[0], untimed(key(i, "predictable", b))[0]

    def pearson(model: int, name: str) -> float:
        parts = (untimed(key(model, f"{name}_{part}")) for part in ("x", "y", "xx", "yy", "xy"))
        x, y, xx, yy, xy = (float(tops.sum()) / (float(bottoms.sum()) or math.nan) for tops, bottoms in parts)
        varies = xx - x * x > 1e-12 * abs(xx) and yy - y * y > 1e-12 * abs(yy)
        return (xy - x * y) / math.sqrt(xx - x * x) / math.sqrt(yy - y * y) if varies else math.nan

    stretch, stratum = np.divmod(np.arange(_STRETCHES * count), count)
    active = sum(bool(means[key(i, "mse")][1].any()) for i in range(len(models)))  # all rows count as shared
    keys = np.array([stretch, 0 * stretch, stratum, 0 * stretch + active])
    return Sums(
        settings,
        models,
        windows,
        Tally(keys, means, stored["width"], groups=1),
        Tally(),
        Tally(keys[:, :count], totals),
        Tally(),
        np.zeros((len(SAMPLED) + len(models), 0)),
        pearson={
            name: [pearson(i, name) for i in range(len(models))] for name in ("scp_nmse", "bound_mse", "variance_mse")
        },
    )


def _pair(stored: list[float], rows: int) -> Pair:
    values = np.array(stored, float).reshape(rows, 2)
    return values[:, 0], values[:, 1]
