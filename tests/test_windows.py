"""`window=`, both where the sums are kept beside the rows and where the rows are solved by themselves."""

import numpy as np
import pytest

import cohercast as cc
from benches.synthetic import TREE, random_hierarchy, stream
from cohercast.reconciliation.online import schema
from tests import twins
from tests.test_twin import assert_equals_twin, with_gaps
from tests.twins import assert_close

FIXED = {"forgetting": 0.99, "strength": 2}


@pytest.fixture(params=["sums", "rows"])
def either_form(request, monkeypatch):
    monkeypatch.setattr(schema, "_SMALL_SUMS", 2**30 if request.param == "sums" else 0)
    monkeypatch.setattr(schema, "_FEW_INPUTS", 1000)


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize("settings", [{}, FIXED, {"forgetting": 0.9, "prior": cc.Prior(3.0)}], ids=str)
@pytest.mark.parametrize("h", [TREE, random_hierarchy(130, 140, density=0.02)], ids=["small", "large"])
def test_a_window_that_holds_every_row_changes_nothing(h, settings):
    base, observed, _ = stream(h, 30)
    base[7, 1] = base[12, -1] = observed[20, 0] = np.nan
    dense, windowed = (cc.OnlineReconciler(h, window=w, **settings).run(base, observed) for w in (None, 30))
    assert_close(windowed.mean, dense.mean)
    assert_close(windowed.variance, dense.variance, 1e-7)


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize("forgetting", [0.95, 1])
@pytest.mark.parametrize("spoilt", ["nothing", "forecast", "outcome"])
def test_a_row_leaves_no_trace_however_large(spoilt, forgetting):
    base, observed, outcome = stream(TREE, 60)
    base[45, 1] *= 1e9 if spoilt == "forecast" else 1
    observed[46, 2] *= 1e15 if spoilt == "outcome" else 1
    f = cc.OnlineReconciler(TREE, forgetting=forgetting, prior=cc.Prior(1.0), window=12).run(base, observed)
    theta, _ = twins.one_shot(TREE, base[-13:-1], outcome[-13:-1], forgetting, prior=cc.Prior(1.0))
    assert_close(f.mean[-1], twins.corrected(TREE, base[-1], theta))


def test_rounding_does_not_build_up_without_forgetting():
    base, observed, outcome = stream(TREE, 200_000)
    r = cc.OnlineReconciler(TREE, forgetting=1, prior=cc.Prior(1e-3), window=6, intervals="plain")
    theta, _ = twins.one_shot(TREE, base[-7:-1], outcome[-7:-1], 1, prior=cc.Prior(1e-3))
    assert_close(r.run(base, observed).mean[-1], twins.corrected(TREE, base[-1], theta), 1e-12)


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize("settings", [{}, {"nonnegative": True}, FIXED | {"intervals": "plain"}], ids=str)
def test_against_the_twin_with_a_rare_regressor_and_a_lasting_change(settings, rng):
    h = random_hierarchy(11, 9)
    base, observed, _ = stream(h, 150)
    base, observed, holidays = base - h.aggregate(np.full(9, 47)), observed - 47, np.zeros((150, 1))
    base[100:, 0] += 300
    holidays[[30, 90]] = 1
    with_gaps(rng, base, observed)
    r = cc.OnlineReconciler(h, window=40, **settings)
    assert_equals_twin(r, r.run(base, observed, regressors=holidays), base, observed, regressors=holidays)


@pytest.mark.parametrize("counts", [(64, 65), (65, 64)], ids=["grown", "shrunk"])
def test_a_changed_hierarchy_may_change_the_form(counts, monkeypatch):
    whole = random_hierarchy(65, 20).aggregation_matrix.toarray()
    old, new = (
        cc.Hierarchy.from_matrix(whole[:k], [f"a{i}" for i in range(k)] + [f"b{j}" for j in range(20)]) for k in counts
    )

    def after_the_change():
        r = cc.OnlineReconciler(old, window=25)
        r.run(*stream(old, 40)[:2])
        return r.with_hierarchy(new).run(*stream(new, 30, seed=1)[:2]).mean

    changing = after_the_change()
    monkeypatch.setattr(schema, "_SMALL_SUMS", 0)
    assert_close(changing, after_the_change())
