"""Saved state that release 0.1.0 wrote."""

import hashlib
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc

FIXTURES = Path(__file__).parent / "fixtures"


def arrays_of(content):
    """By docs/formats.md, which is the same in this for both versions."""
    end = 32 + struct.unpack_from("<Q", content, 24)[0]
    shapes = json.loads(content[32:end])["arrays"]
    parts = np.split(np.frombuffer(content[end:-32], "<f8"), np.cumsum([int(np.prod(s)) for s in shapes.values()])[:-1])
    return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def continued(name):
    """(today's forecast, what 0.1.0 gave) for the ticks after the file was saved."""
    document = json.loads((FIXTURES / ("fleet.v1.json" if name == "fleet" else "continued.v1.json")).read_text())
    then = {key: np.array(values, float) for key, values in document.get(name, document).items()}
    r = cc.OnlineReconciler.from_bytes(cc.OnlineReconciler.load(FIXTURES / f"{name}.v1.state").to_bytes())
    return r.run(then["base"], then["observed"], regressors=then.get("regressors")), then


@pytest.mark.parametrize("name", ["mint", "windowed", "fleet"])
def test_explicit_settings_continue_with_the_same_means(name):
    f, then = continued(name)
    assert_allclose(f.mean, then["mean"], rtol=1e-9)


@pytest.mark.parametrize("name", ["tuned", "frames", "mint", "windowed"])
def test_forecasts_continue_with_about_the_same_distributions(name):
    f, then = continued(name)
    assert np.nanmean(abs(f.mean - then["mean"]) / np.sqrt(then["variance"])) < 0.25
    assert np.nanmean(np.sqrt(f.variance / then["variance"])[0]) == pytest.approx(1, abs=0.3)


def test_a_default_keeps_its_sums_variances_and_pending_forecasts():
    path = FIXTURES / "tuned.v1.state"
    old, new = arrays_of(path.read_bytes()), arrays_of(cc.OnlineReconciler.load(path).to_bytes())
    assert_array_equal(new["0/learner/gram"][:, ::-1][..., *np.tril_indices(3)], old["0/state/gram"])
    both = np.concatenate([new["0/learner/cross"], new["0/learner/noise"]], axis=-1)
    assert_array_equal(both[:, ::-1], old["0/state/cross"])
    assert_array_equal(new["0/calibrator/variance"], old["0/state/variance"])
    assert_array_equal(new["0/errors/mse"], old["0/state/base_mse"])
    slots = np.arange(26, 30) % 4
    assert_array_equal(new["0/row/base"][..., 3:], old["0/queue/base"][:, slots, 3:])
    for name in ("inputs", "correction"):
        assert_array_equal(new[f"0/row/{name}"], old[f"0/queue/{name}"][:, slots])


def test_a_file_holds_its_resolved_constants_and_they_are_used():
    content = cc.OnlineReconciler(cc.Hierarchy.temporal([2, 1])).to_bytes()
    header = json.loads(content[32 : 32 + struct.unpack_from("<Q", content, 24)[0]])
    assert b"auto" not in content
    assert header["constants"]["learner"]["strength"] == [30, 0.1]
    body = content[:-32].replace(b'"strength": [30.0', b'"strength": [77.0')
    changed = cc.OnlineReconciler.from_bytes(body + hashlib.sha256(body).digest())
    assert (0.9999, 77) in changed.tuning().candidates
