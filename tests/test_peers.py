"""Batch methods give hierarchicalforecast's numbers: on made-up series, and on public data if it is at hand."""

import numpy as np
import pandas as pd
import pytest
from hierarchicalforecast.methods import BottomUp, MiddleOut, MinTrace, TopDown
from numpy.testing import assert_allclose

import cohercast as cc
from benches import synthetic
from benches.real_cases import CASES, numbers
from tests.twins import assert_close

SOURCES = ["made up", "public"]


def forecasts(request, source, public, made_up):
    """(hierarchy, base, outcome) of the public case that is named, or of a stream on the made-up hierarchy."""
    if source == "public":
        h, base, _, outcome = CASES[public](request.getfixturevalue("data"))[:4]
        return h, base, outcome
    base, _, outcome = synthetic.stream(made_up, 150)
    return made_up, base, outcome


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("method", ["bottom_up", "ols", "wls_struct", "wls_var", "mint_shrink"])
def test_least_squares(request, source, method):
    h, base, outcome = forecasts(request, source, "tourism", synthetic.grouped(42, 2))
    peer = BottomUp() if method == "bottom_up" else MinTrace(method)
    expected = peer.fit_predict(
        h.summing_matrix.toarray(), base[-12:].T, y_insample=outcome[:-12].T, y_hat_insample=base[:-12].T
    )
    f = cc.reconcile(base[-12:], h, method, (outcome - base)[:-12], center=method == "mint_shrink")
    assert_allclose(f.mean, expected["mean"].T, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("source", SOURCES)
def test_mint_cov(request, source):
    h, base, outcome = forecasts(request, source, "zones, 1 h", synthetic.TREE)
    expected = MinTrace("mint_cov").fit_predict(h.summing_matrix.toarray(), base[-9:].T, outcome[:-9].T, base[:-9].T)
    assert_allclose(
        cc.reconcile(base[-9:], h, "mint_cov", (outcome - base)[:-9], center=True).mean, expected["mean"].T, rtol=1e-6
    )


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("level", [None, "state"])
@pytest.mark.parametrize("rule", ["forecast_proportions", "average_proportions", "proportions_of_averages"])
def test_proportions(request, source, rule, level, rng):
    if source == "public":
        data = request.getfixturevalue("data")
        keys, leaves = pd.read_csv(data / "tourism_keys.csv"), numbers(data / "tourism_monthly.csv")[:, -304:]
    else:
        leaf = np.arange(54)
        keys = {"state": leaf // 18, "zone": leaf // 6, "region": leaf // 3, "purpose": leaf % 3}
        leaves = rng.gamma(5, 1 + leaf, (60, 54))
    columns = ["state", "zone", "region", "purpose"]
    h = cc.Hierarchy.from_keys(keys, [columns[: i + 1] for i in range(4)])
    history = h.aggregate(leaves)
    base = history[-24:].mean(axis=0) * rng.uniform(0.8, 1.2, (3, len(h.nodes)))
    tags = {name: np.flatnonzero(np.isin(h.nodes, nodes)) for name, nodes in h.levels.items()}
    name = rule.replace("proportions_of", "proportion")
    peer = TopDown(name) if level is None else MiddleOut(level, name)
    expected = peer.fit_predict(h.summing_matrix.toarray(), base.T, tags, y_insample=history.T)["mean"].T
    f = cc.reconcile(
        base,
        h,
        "middle_out" if level else "top_down",
        proportions=rule,
        history=None if "forecast" in rule else history,
        level=level,
    )
    assert_close(f.mean, expected)
