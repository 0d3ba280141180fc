"""No argument may crash the interpreter: each call returns, or raises an ordinary error."""

import copy
import warnings

import numpy as np
import pytest
import scipy.sparse

import cohercast as cc
from benches.synthetic import TREE, stream
from cohercast.embed import reconciler, scorer

BASE, OBSERVED, OUTCOME = stream(TREE, 40)
X = np.random.default_rng(0).normal(size=(5, 48))
ODD = [
    *(
        None,
        True,
        0,
        1,
        2,
        -1,
        2**31 - 1,
        2**63,
        1e-320,
        0.999999999999,
        1e308,
        np.nan,
        -np.inf,
        1j,
        "",
        "auto",
        b"x",
        object(),
    ),
    *(
        [],
        [[]],
        [0],
        [1, 1],
        [2**40],
        [None],
        [[1], [1, 2]],
        {},
        {"a": []},
        range(3),
        ("hann", 1),
        scipy.sparse.eye_array(2),
    ),
    *(
        np.zeros(shape)
        for shape in [(), (0,), (8,), (0, 8), (8, 8), (5, 0), (1, 48), (5, 48), (40, 8), (40, 0), (1,) * 10]
    ),
    *(np.full(shape, value) for shape in [(5, 48), (40, 8), (40, 5), (40,)] for value in (np.nan, 1e59, 1e-300, -1.0)),
    np.broadcast_to(1.0, (40, 8)),
    np.ma.masked_greater(BASE, 50),
]


def online(**settings):
    r = cc.OnlineReconciler(**{"hierarchy": TREE, **settings})
    return copy.copy(r).run(BASE, OBSERVED).interval(0.9), r.weights().projection()


def ticks(window):
    def call(**arguments):
        r = cc.OnlineReconciler(TREE, window=window, full_covariance=True)
        f = r.run(**arguments)
        return f.interval(0.9), r.predict(f.mean[-1]).sample(2), r.sparse_weights(0.1)

    return call


def fleet(**arguments):
    return cc.OnlineReconciler(TREE, batch=40, workers=2).step(**arguments).quantile(0.1)


def batch(**arguments):
    f = cc.reconcile(**{"hierarchy": TREE, **arguments})
    return f.variance, f.sample(2), f.bootstrap(2), f.covariance()


def summarised(**arguments):
    summary = cc.Summary()
    summary.update(**arguments)
    return repr(summary)


WELCH = {"segment": None, "overlap": 0.5, "window": "hann", "workers": 1}
SCORING = {"history": X, "actual": X[::-1], "axis": 1, "difference": False, **WELCH}
TICK = {"base": BASE, "observed": OBSERVED, "regressors": None, "row_variance": None, "out": None}
CALLS = {
    "settings": (
        online,
        {
            "hierarchy": TREE,
            "horizon": 1,
            "forgetting": 0.9,
            "strength": 1,
            "prior": "variance",
            "batch": None,
            "update_every": 1,
            "window": None,
            "workers": 1,
        },
    ),
    "prior": (lambda **prior: online(prior=cc.Prior(**prior)), {"precision": 1, "mean": 0}),
    "run": (ticks(None), TICK),
    "windowed": (ticks(4), TICK),
    "fleet": (fleet, TICK),
    "observe": (lambda observed: cc.OnlineReconciler(TREE).observe(observed), {"observed": OBSERVED}),
    "batch": (
        batch,
        {"base": BASE[:3], "method": "mint_shrink", "residuals": OUTCOME - BASE, "fixed": None, "nonnegative": True},
    ),
    "top down": (
        lambda **more: batch(method="top_down", residuals=BASE, **more),
        {"base": BASE, "history": BASE, "proportions": "average_proportions"},
    ),
    "score": (cc.score, {**SCORING, "forecast": X, "bands": 3}),
    "summary": (summarised, {**SCORING, "forecast": X, "bands": 3, "start": None, "quantiles": {0.5: X}}),
    "summary settings": (
        lambda **settings: cc.Summary(**settings).update(X, X, X),
        {"stride": 1, "strata": 5, "difficulty": "scp", "season": 1},
    ),
    "reference": (cc.reference_error, {"history": X, "actual": X, "season": 1, "axis": 1, "workers": 1}),
    "scan": (
        cc.scan,
        {"series": X.T, "horizon": 12, "forecast": None, "axis": 0, "stride": 1, "difference": False, **WELCH},
    ),
    "welch": (cc.welch, {"x": X, "y": X, "axis": 1, **WELCH}),
    "multivariate": (cc.score_multivariate, {**SCORING, "channel_axis": 0}),
    "nonlinear": (cc.score_nonlinear, {**SCORING, "features": "fourier"}),
    "plan": (scorer.Plan, {"length": 48, "segment": None, "overlap": 0.5, "window": "hann"}),
    "attach": (
        lambda model, plan: (reconciler.address(model), scorer.address(plan)),
        {"model": cc.OnlineReconciler(TREE), "plan": scorer.Plan(48)},
    ),
    "matrix": (
        lambda **given: online(hierarchy=cc.Hierarchy.from_matrix(**given)),
        {"agg": np.ones((3, 5)), "names": None, "levels": None},
    ),
    "hierarchies": (
        lambda edges, orders, matrix: (
            cc.Hierarchy.from_edges(edges),
            cc.Hierarchy.temporal(orders),
            cc.Hierarchy.from_constraints(matrix),
        ),
        {"edges": {"a": ["b"]}, "orders": [2, 1], "matrix": [[1, -1]]},
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_odd_arguments_return_or_raise(name):
    call, valid = CALLS[name]
    call(**valid)
    refused = 0
    for argument in valid:
        for value in ODD:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    call(**{**valid, argument: value})
                except ValueError, TypeError:
                    refused += 1
    assert refused
