"""How often batch intervals hold on public data. Each figure is the share of outcomes inside a 90% interval."""

from functools import partial

import numpy as np
import pandas as pd

import cohercast as cc
from benches.real_cases import numbers

SERIES = {"labour": (12, 12), "tourism": (12, 12), "traffic": (7, 14), "wiki2": (7, 14), "france": (7, 14)}


def by_level(case, rows, method="mint_shrink", fits=60):
    """From arrays: each fit has the latest `rows` known residuals, and serves the forecasts until the next."""
    h, errors = case.hierarchy, case.outcome - case.base
    delay, held = case.horizon * h.period, []
    ticks = np.arange(rows + delay - 1, len(errors))
    for served in np.array_split(ticks, min(fits, len(ticks))):
        known = errors[: served[0] - delay + 1][-rows:]
        lower, upper = cc.reconcile(case.base[served], h, method, known).interval(0.9)
        held.append((lower <= case.outcome[served]) & (case.outcome[served] <= upper))
    return np.bincount(h.level_index, np.vstack(held).mean(axis=0)) / np.bincount(h.level_index)


def series(data, name):
    """(hierarchy, every node's values)"""
    if name == "tourism":
        agg = numbers(data / "tourism_aggregation.csv")
        leaves = numbers(data / "tourism_monthly.csv")[:, len(agg) :]
    else:
        leaves, path = numbers(data / f"{name}_leaves.csv"), data / f"{name}_aggregation.csv"
        agg = pd.read_csv(path).iloc[:, 2:] if path.exists() else np.ones((1, leaves.shape[1]))
    h = cc.Hierarchy.from_matrix(np.asarray(agg, float))
    return h, h.aggregate(leaves)


def smoothed(values, season, horizons):
    """(times, horizons, nodes): forecasts made at each time by additive smoothing. Larger series adapt faster."""
    pace = np.interp(values.mean(axis=0), np.percentile(values.mean(axis=0), [0, 90]), [0.2, 0.6])
    level, forecasts = values[:season].mean(axis=0), []
    cycle = values[:season] - level
    for t, value in enumerate(values):
        error = value - level - cycle[t % season]
        level = level + pace * error
        cycle[t % season] += 0.1 * error
        forecasts.append(level + cycle[(t + 1 + np.arange(horizons)) % season])
    return np.array(forecasts)


def by_horizon(data, name, together, method="mint_shrink", **options):
    """From frames, with one-step fitted values: all cutoffs `together`, or each alone, without earlier errors."""
    (h, values), (season, horizons) = series(data, name), SERIES[name]
    forecasts, nodes = smoothed(values, season, horizons), np.array(h.nodes)

    def frame(cutoffs, steps):
        cutoff, step, node = (axis.ravel() for axis in np.meshgrid(cutoffs, np.arange(steps), np.arange(len(nodes))))
        ds = cutoff + step + 1
        columns = {"cutoff": cutoff, "ds": ds, "y": values[ds, node], "m": forecasts[cutoff, step, node]}
        return pd.DataFrame({"unique_id": pd.Categorical.from_codes(node, nodes), **columns})

    fitted = frame(np.arange(season, len(values) - 1), 1).drop(columns="cutoff")
    cutoffs = np.linspace(season + 60, len(values) - horizons - 1, 30).astype(int)
    parts = [cutoffs] if together else cutoffs[:, None]
    run = partial(cc.frames.reconcile, S_df=h, method=method, fitted=fitted, level=[90], **options)
    out = pd.concat(run(frame(part, horizons)) for part in parts)
    held = out["y"].between(out[f"m/{method}-lo-90"], out[f"m/{method}-hi-90"]).to_numpy()
    return pd.Series(held).groupby((out["ds"] - out["cutoff"]).to_numpy()).mean().to_numpy()


def flu(data, method, model, least=20):
    """By horizon, from arrays: a team's weekly medians, each week reconciled on all errors that were known by then."""
    leaves = pd.read_csv(data / "flu_leaves.csv", index_col="ds")
    table = pd.read_csv(data / "flu_forecasts.csv.gz", dtype={"unique_id": str}).query(f"model == {model!r}")
    h = cc.Hierarchy.from_edges({(set(table["unique_id"]) - set(leaves)).pop(): list(leaves)})
    medians = table.pivot(index=["cutoff", "ds"], columns="unique_id", values="q0.5")[list(h.nodes)].dropna()
    issued, due = (leaves.index.get_indexer(medians.index.get_level_values(key)) for key in ("cutoff", "ds"))
    base, outcome, held = medians.to_numpy(), h.aggregate(leaves)[due], {}
    for row, steps in enumerate(due - issued):
        if (known := (due - issued == steps) & (due <= issued[row])).sum() >= least:
            lower, upper = cc.reconcile(base[row], h, method, (outcome - base)[known]).interval(0.9)
            held.setdefault(steps, []).append((lower <= outcome[row]) & (outcome[row] <= upper))
    return np.array([np.mean(held[steps]) for steps in sorted(held)])
