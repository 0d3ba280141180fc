"""A stream that keeps changing: scales over twenty orders of magnitude, idle spells, gaps and spikes."""

import numpy as np

from benches.synthetic import TREE, stream

CHUNK = 100_000


def chunks(count):
    """(base, observed, where the result must be NaN), each of CHUNK ticks."""
    rng, regimes = np.random.default_rng(0), [stream(TREE, CHUNK, seed=seed) for seed in range(3)]
    for _ in range(count):
        unit = 10 ** rng.uniform(-10, 10)
        base, observed, outcome = (unit * values for values in regimes[rng.integers(3)])
        idle, nodes = slice(*np.sort(rng.integers(0, CHUNK, 2))), slice(None) if rng.random() < 0.5 else [2, 6, 7]
        base[idle, nodes] = outcome[idle, nodes]
        for values in (base, observed):
            values.flat[rng.integers(0, values.size, 20)] *= 1000
            values[9:].flat[rng.integers(0, values[9:].size, 300)] = np.nan
        yield base, observed, np.isnan(TREE.aggregate(base[:, 3:]))
