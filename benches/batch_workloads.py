"""More timed rows: hierarchies and batch methods at retail size."""

from functools import partial

import numpy as np

import cohercast as cc
from benches import synthetic
from benches.workloads import BATCHES, Contender, row
from cohercast.reconciliation.systems import factorise, weighted_gram


@row("nonnegative {}, 42,840 nodes", "fit and 28 horizons", [("ols",), ("mint_shrink",)])
def _(method):
    h = BATCHES[42_840]()
    base, _, outcome = synthetic.stream(h, 393)
    # Slow movers: about 3 in 10 leaves are negative before the bounds.
    slow, residuals = base[365:] - h.aggregate(np.full(len(h.leaves), 48.0)), (outcome - base)[:365]
    slow -= h.aggregate(np.tile(slow[:, :1] / len(h.leaves) - 2, len(h.leaves)))
    free = partial(cc.reconcile, slow, h, method, residuals if method == "mint_shrink" else None)
    yield Contender("cohercast", partial(free, nonnegative=True), 1)
    yield Contender("without bounds", free, 1, 1 / 10)


@row(
    "{}, 42,840 nodes", "fit and 28 horizons", [("bottom_up",), ("average_proportions",), ("proportions_of_averages",)]
)
def _(rule):
    from hierarchicalforecast.methods import BottomUpSparse, TopDownSparse
    from scipy.sparse import csr_matrix

    h = BATCHES[42_840]()
    base, _, outcome = synthetic.stream(h, 393)
    arrays, options = {"S": csr_matrix(h.summing_matrix), "y_hat": base[365:].T.copy()}, {"method": rule}
    if rule == "bottom_up":
        peer = BottomUpSparse()
    else:
        peer = TopDownSparse(rule.replace("proportions_of", "proportion"))
        arrays |= {"y_insample": outcome[:365].T.copy(), "tags": None}
        options = {"method": "top_down", "proportions": rule, "history": outcome[:365]}
    yield Contender("cohercast", partial(cc.reconcile, base[365:], h, **options), 1)
    yield Contender("hierarchicalforecast's sparse method", partial(peer.fit_predict, **arrays), 1, 2)


@row("overriding every item's total, 42,840 nodes", "28 horizons")
def _():
    h = BATCHES[42_840]()
    base, _, outcome = synthetic.stream(h, 28)
    forecast = cc.reconcile(base, h, "wls_var", outcome - base)
    values = np.where(np.equal(h.level_labels, "item"), 1.1 * forecast.mean, np.nan)
    yield Contender("cohercast", partial(forecast.overridden, values), 1)


@row("frames, online, 50 unlike groups of 8 series, 60 cutoffs of 4", "group")
def _():
    import pandas as pd

    cv, _ = synthetic.cross_validation(synthetic.TREE, 60, 4)
    shifts = pd.to_timedelta(range(50), "h")
    frame = pd.concat(cv.assign(shop=i, ds=cv["ds"] + s, cutoff=cv["cutoff"] + s) for i, s in enumerate(shifts))
    yield Contender("cohercast", partial(cc.frames.reconcile_online, frame, synthetic.TREE, by="shop", level=[80]), 50)


@row("from_keys, 42,840 nodes", "call")
def _():
    yield Contender("cohercast", BATCHES[42_840], 1)


@row("sparse Cholesky, 11,052 cross-temporal equations", "ordering and factorisation")
def _():
    from scipy.sparse.linalg import splu

    h = synthetic.grouped().cross(cc.Hierarchy.temporal([12, 6, 4, 3, 2, 1]))
    matrix = weighted_gram(h._constraints, np.ones(len(h.nodes)))
    yield Contender("cohercast", partial(factorise, matrix, np.zeros((matrix.shape[0], 0))), 1)
    symmetric = partial(splu, matrix.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    yield Contender("SuperLU", symmetric, 1, 1)
