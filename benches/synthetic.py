"""Hierarchies and streams made up for tests and benchmarks."""

from itertools import pairwise

import numpy as np

import cohercast as cc

TREE = cc.Hierarchy.from_edges({"total": ["east", "west"], "east": ["a", "b", "c"], "west": ["d", "e"]})
DAY = cc.Hierarchy.temporal([24, 12, 6, 1])


def stream(hierarchy, ticks, delay=1, seed=0):
    """(base, observed, outcome): noisy, incoherent forecasts of leaves that share a common factor."""
    rng, period = np.random.default_rng(seed), hierarchy.period
    delay, series = delay * period, len(hierarchy.leaves) // period
    values = 50 + 3 * rng.normal(size=(ticks + delay, series)) + 2 * rng.normal(size=(ticks + delay, 1))
    if period == 1:
        outcome, observed = hierarchy.aggregate(values[delay:]), values[:ticks]
    else:
        ahead = np.lib.stride_tricks.sliding_window_view(values[1:], period, axis=0)
        outcome, observed = hierarchy.aggregate(ahead.reshape(ticks, -1)), values[:ticks].squeeze()
    shared = hierarchy.aggregate(rng.normal(size=(ticks, len(hierarchy.leaves))) + rng.normal(size=(ticks, 1)))
    base = outcome + shared + rng.uniform(0.5, 2, outcome.shape[1]) * rng.normal(size=outcome.shape)
    return base, observed, outcome


def random_hierarchy(aggregates, leaves, seed=0, density=0.3):
    rng = np.random.default_rng(seed)
    agg = rng.random((aggregates, leaves)) < density
    agg[0], agg[np.arange(aggregates), rng.integers(0, leaves, aggregates)] = True, True
    return cc.Hierarchy.from_matrix(agg)


def tree(*counts):
    """A total over levels with these numbers of nodes, the last being the leaves."""
    below, rows = np.arange(counts[-1]), []
    for finer, coarser in pairwise([*counts[::-1], 1]):
        below = below * coarser // finer
        rows.insert(0, below == np.arange(coarser)[:, None])
    return cc.Hierarchy.from_matrix(np.vstack(rows))


def grouped(regions=76, purposes=4):
    """Nested places crossed with purposes, shaped like the Australian tourism data."""
    region = np.repeat(np.arange(regions), purposes)
    keys = {"state": region * 7 // regions, "zone": region * 21 // regions, "region": region}
    keys["purpose"] = np.tile(np.arange(purposes), regions)
    places = [["state"], ["state", "zone"], ["state", "zone", "region"]]
    return cc.Hierarchy.from_keys(keys, [*places, ["purpose"], *([*place, "purpose"] for place in places)])


def retail(items):
    """The twelve levels of the M5 competition: items in departments in categories, sold in 10 stores in 3 states."""
    store, item = np.divmod(np.arange(10 * items), items)
    department = 7 * item // items
    keys = {"store": store, "item": item, "department": department}
    keys |= {"state": np.digitize(store, [4, 7]), "category": np.digitize(department, [2, 4])}
    places, products = ([], ["state"], ["store"]), ([], ["category"], ["department"], ["item"])
    return cc.Hierarchy.from_keys(keys, [place + product for product in products for place in places])


def cross_validation(hierarchy, cutoffs, horizon, step=1, models=("m",), seed=0):
    """(frame, series): hourly pandas frames in Nixtla's forms, with one horizon of history before the first cutoff."""
    import pandas as pd

    rng, count = np.random.default_rng(seed), len(hierarchy.nodes)
    hours = np.arange((cutoffs - 1) * step + 2 * horizon)
    daily = 5 * np.sin(2 * np.pi * hours / 12)[:, None]
    values = hierarchy.aggregate(50 + daily + rng.normal(size=(len(hours), len(hierarchy.leaves))))
    times, names = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h"), pd.Index(hierarchy.nodes)
    node, cutoff, ahead = np.indices((count, cutoffs, horizon)).reshape(3, -1)
    issued = horizon - 1 + step * cutoff
    frame = pd.DataFrame({"unique_id": names[node], "ds": times[issued + ahead + 1], "cutoff": times[issued]})
    frame["y"] = values[issued + ahead + 1, node]
    for model in models:
        frame[model] = frame["y"] + rng.normal(size=len(frame))
    node, hour = np.indices((count, len(hours))).reshape(2, -1)
    return frame, pd.DataFrame({"unique_id": names[node], "ds": times[hour], "y": values[hour, node]})


def nixtla_hierarchy(hierarchy):
    """(S_df, tags)"""
    import pandas as pd

    matrix = pd.DataFrame(
        hierarchy.summing_matrix.toarray(), pd.Index(hierarchy.nodes, name="unique_id"), hierarchy.leaves
    )
    return matrix.reset_index(), {level: np.array(nodes) for level, nodes in hierarchy.levels.items()}
