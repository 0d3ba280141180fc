"""Prints the tables of docs/feedback.md: python -m benches.combining"""

from functools import partial

import numpy as np
import pandas as pd

import cohercast as cc
from benches import streams
from benches.synthetic import DAY, random_hierarchy, stream
from benches.timing import fastest

TEAMS = ("UMass-trends_ensemble", "PSI-PROF", "CU-ensemble", "MIGHTE-Nsemble")


def gains(one, models):
    """Against the stream's base forecasts: those reconciled, and the models combined."""
    one, names = one._replace(quantiles=None), [str(i) for i in range(len(models))]
    together = one._replace(base=np.stack(models, axis=2)).run(one.reconciler(models=names))
    return {"Reconciled": one.gain(one.run().mean), "Combined": one.gain(together.mean)}


def flu(tripled):
    teams = [streams.published("flu", team, 4, 52) for team in TEAMS]
    models = [team.base for team in teams]
    mean = np.ma.masked_invalid(models).mean(axis=0).filled(np.nan)
    return gains(teams[0]._replace(base=mean), models + [3 * mean] * tripled)


def noisy_copy(name):
    """The noise is as large as each node's errors."""
    one = streams.MAIN[name]()
    size = np.sqrt(np.nanmean((one.outcome - one.base) ** 2, axis=0))
    return gains(one, [one.base, one.base + size * np.random.default_rng(0).normal(size=one.base.shape)])


def prices(market):
    """Each day's 24 prices in blocks, from the eight single models, against their plain mean."""
    table, h = (
        pd.read_csv(streams.data(f"prices_{market}.csv.gz"), index_col=0),
        cc.Hierarchy.from_matrix(DAY.aggregation_matrix),
    )
    days = {name: h.aggregate(table[name].to_numpy().reshape(-1, 24))[:, None] for name in table}
    actual, models = days.pop("Real price"), [values[1:] for name, values in days.items() if "Ensemble" not in name]
    one = streams.Stream(h, np.mean(models, axis=0), actual[:-1, 0, -24:], actual[1:], [1], 7)
    return gains(one, models) | {name: one.gain(values[1:]) for name, values in days.items() if "Ensemble" in name}


CASES = {
    "Four flu teams": partial(flu, False),
    "The same, and a fifth that triples their mean": partial(flu, True),
    **{f"{name} and a noisy copy": partial(noisy_copy, name) for name in ("france", "labour", "zones-1h", "flu")},
    **{f"Eight models of prices, {market}": partial(prices, market) for market in ("de", "np")},
}


def tick_ratios(h):
    """The time of a tick over the default's."""
    base, observed, _ = stream(h, 1000)
    runs = {"default": (base, {}), "feedback": (base, {"feedback": True})}
    for count in (2, 4, 10):
        noise = np.random.default_rng(0).normal(size=(len(base), count, base.shape[1]))
        runs[f"{count} models"] = base[:, None] + noise, {"models": [str(i) for i in range(count)]}
    times = {name: fastest(partial(cc.OnlineReconciler(h, **s).run, x, observed)) for name, (x, s) in runs.items()}
    return {name: time / times["default"] for name, time in times.items()}


def show(name, cells):
    print(name, *(f"{column} {value:.2f}" for column, value in cells.items()), sep=" | ")


if __name__ == "__main__":
    for name, make in (streams.MAIN | streams.HELD_OUT).items():
        one = make()
        show(name, {f"feedback={on}": one.gain(one.run(one.reconciler(feedback=on)).mean) for on in (False, True)})
    for name, make in CASES.items():
        show(name, make())
    for h in (random_hierarchy(1, 12), DAY, random_hierarchy(13, 41)):
        show(h, tick_ratios(h))
