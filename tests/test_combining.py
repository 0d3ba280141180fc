"""Several models become one forecast, in arrays, frames and files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc
from benches import combining
from benches.synthetic import TREE, cross_validation, stream
from cohercast import frames
from tests.twins import assert_coherent


def noisy(ticks, *sizes):
    """(base, observed, outcome) for models with independent errors of these sizes, a number or one for each node."""
    _, observed, outcome = stream(TREE, ticks)
    noise = np.random.default_rng(1).normal(size=(ticks, len(sizes), 8))
    return outcome[:, None] + noise * [np.broadcast_to(size, 8) for size in sizes], observed, outcome


def combined(base, observed, **settings):
    r = cc.OnlineReconciler(TREE, models=list("abcde"[: base.shape[-2]]), **settings)
    return r, r.run(base, observed).mean


def test_each_level_weighs_by_precision():
    r, mean = combined(*noisy(2000, [1] * 3 + [3] * 5, [3] * 3 + [1] * 5)[:2])
    assert_coherent(TREE, mean)
    assert [weights["a"] for weights in r.tuning().models.values()] == pytest.approx([0.9, 0.9, 0.1], abs=0.17)
    assert "% a + " in str(r.tuning())


def test_one_model_or_copies_of_it_change_nothing():
    base, observed, _ = stream(TREE, 100)
    alone = cc.OnlineReconciler(TREE).run(base, observed).mean
    for models in ([base], [base, base, np.nan * base]):
        assert_allclose(combined(np.stack(models, axis=1), observed)[1], alone, rtol=1e-10)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_model_that_breaks_is_shut_out_at_once(count):
    base, observed, outcome = noisy(300, 0.5, *[1] * (count - 1))
    base[100:150, 0] *= 3
    base[200, 1, 4] = 1e30
    assert np.abs(combined(base, observed)[1] - outcome).max() < 6


def test_a_model_may_join_later():
    base, observed, outcome = noisy(600, 2, 2, 0.3)
    r = combined(base[:300, :2], observed[:300])[0].with_models(["c"])
    assert [weights["c"] for weights in r.tuning().models.values()] == pytest.approx([1 / 3] * 3)
    assert (r.run(base[300:], observed[300:]).mean - outcome[300:])[50:].std() < 0.35


def test_saving_fleets_the_halves_of_a_tick_and_later_inputs_change_nothing():
    base, observed, _ = noisy(120, 1, 2, 3)
    expected = combined(base, observed, horizon=2, feedback=True)[1]
    members = np.stack([base[:80], 2 * base[:80]], 1), np.stack([observed[:80]] * 2, 1)
    members[0][5, 1, 0, 0] = np.inf
    fleet, mean = combined(*members, horizon=2, feedback=True, batch=2)
    assert_array_equal(mean[:, 0], expected[:80])
    assert np.isnan(mean[:, 1, 0]).nonzero()[0].tolist() == [5]
    r = cc.OnlineReconciler.from_bytes(fleet.member(0).to_bytes())
    for t in range(80, 120):
        r.observe(observed[t])
        assert_array_equal([r.predict(base[t]).mean, r.issue(base[t]).mean], [expected[t]] * 2)


def test_what_has_no_meaning_with_models_is_refused():
    base, observed, _ = noisy(5, 1, 1)
    r = cc.OnlineReconciler(TREE, models=["a", "b"])
    with pytest.raises(ValueError, match=r"\(ticks, models, nodes\)"):
        r.run(base[:, 0], observed)
    with pytest.raises(ValueError, match="base_quantiles cannot be combined"):
        r.run(base, observed, base_quantiles={0.1: base - 1})
    with pytest.raises(ValueError, match="no single one"):
        cc.OnlineReconciler(TREE, models=["a", "b"], fixed=["total"])
    with pytest.raises(TypeError, match="list of names"):
        cc.OnlineReconciler(TREE, models="ets")


def backtest():
    frame = cross_validation(TREE, 60, 2, models=("a", "b"))[0]
    frame["heat"] = np.sin(frame["ds"].dt.hour)
    return frame.assign(b=frame["b"] + 3 * frame["heat"])


def test_frames_and_files_equal_arrays(run):
    frame, settings = backtest(), {"combine": True, "feedback": True, "regressors": ["heat"]}
    a, b, heat, y = (np.moveaxis(frame[name].to_numpy().reshape(8, 60, 2), 0, -1) for name in ("a", "b", "heat", "y"))
    r = cc.OnlineReconciler(TREE, [1, 2], models=["a", "b"], feedback=True, season=24)
    observed = np.r_[np.full((1, 5), np.nan), y[:-1, 0, 3:]]
    expected = np.moveaxis(r.run(np.stack([a, b], 2), observed, regressors=heat[..., :1]).mean, -1, 0).ravel()
    whole = frames.reconcile_online(frame, TREE, **settings)
    assert list(whole.columns) == [*frame.columns, "combined/online"]
    assert_allclose(whole["combined/online"], expected, rtol=1e-10)

    late = frame["cutoff"] > frame["cutoff"].median()
    for part, extra in ((~late, "--combine --feedback --regressor heat"), (late, "")):
        frame[part].to_csv("cv.csv", index=False)
        run(f"reconcile cv.csv --hierarchy tree.json -o {len(extra)}.csv --state s --reach 2 --report r.html {extra}")
        assert_allclose(pd.read_csv(f"{len(extra)}.csv")["combined/online"], expected[part], rtol=1e-8)
        assert ("feedback gave" in Path("r.html").read_text()) == bool(extra)


def test_models_come_and_go_between_updates():
    frame, live = backtest().drop(columns="heat"), frames.Reconciler(TREE, combine=True, reach=1)
    third = frame["cutoff"].rank(method="dense").sub(1) // 20
    for part, absent in enumerate((["b"], [], ["a"])):
        assert live.update(frame[third == part].drop(columns=absent))["combined/online"].notna().all()
    assert live.reconciler("combined").settings.models == ("a", "b")


def test_a_regressor_that_differs_by_series_is_refused():
    with pytest.raises(ValueError, match=r"'b', row .* the same for all series"):
        frames.reconcile_online(backtest(), TREE, regressors=["b"])


@pytest.mark.slow
def test_real_models(data):
    gains = {name: make() for name, make in combining.CASES.items()}
    four, five = gains["Four flu teams"], gains["The same, and a fifth that triples their mean"]
    assert four["Combined"] > -0.5
    assert five["Combined"] > four["Combined"] - 2
    for name in ("france", "labour", "zones-1h"):
        copy = gains[f"{name} and a noisy copy"]
        assert copy["Combined"] > copy["Reconciled"] - 2
