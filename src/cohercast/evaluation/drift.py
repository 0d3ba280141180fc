"""How predictability moves over time and across channels."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from cohercast._checks import whole_number
from cohercast._tables import Table
from cohercast.predictability.results import Scores, ratio


def drift(scores: Scores, every: int | None = None, channels: Sequence[Any] | None = None) -> Table:
    """Mean scores for each channel and stretch of origins, from a scan, or from scores with windows on axis 0.

    Parameters
    ----------
    every : int, optional
        Origins in a stretch; by default a hundredth of them.
    channels : list of names, optional

    Examples
    --------
    >>> from cohercast import scan
    >>> table = drift(scan(np.random.default_rng(0).normal(size=(1191, 2)), 96), every=500)
    >>> table["origin"], table["channel"]
    (array([  0,   0, 500, 500]), array([0, 1, 0, 1]))
    """
    scores = scores.origins_first().compute()
    if scores.scp.ndim == 0 or scores.scp.size == 0:
        raise ValueError("drift needs scores with an axis of origins, such as a scan's")
    origins, count = len(scores.scp), prod(scores.scp.shape[1:])
    names = list(range(count) if channels is None else channels)
    if len(names) != count:
        raise ValueError(f"there are {count} channels, but {len(names)} names")
    starts = np.arange(0, origins, -(-origins // 100) if every is None else whole_number("every", every))
    values = {name: getattr(scores, name) for name in ("scp", "adjusted_share", "mse_bound")}
    values |= {f"{model}-{name}": getattr(own, name) for model, own in scores.models.items() for name in ("mse", "lur")}
    columns = {"origin": np.repeat(starts, count), "channel": names * len(starts)}
    for name, column in values.items():
        known = ~np.isnan(column)
        sums, counts = (np.add.reduceat(part, starts, dtype=float) for part in (np.where(known, column, 0), known))
        columns[name] = ratio(sums, counts).ravel()
    return Table(columns)
