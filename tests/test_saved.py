import copy
import os
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cohercast as cc
from benches.synthetic import DAY, TREE, stream
from cohercast import _kernels
from tests.twins import assert_close

CASES = [
    (DAY, {}),
    (TREE, {"horizon": 3, "strength": "mint", "full_covariance": True, "update_every": 2}),
    (TREE, {"window": 7, "nonnegative": True}),
    (cc.Hierarchy.from_constraints([[0, 1, 1, -1]]), {"forgetting": 0.9, "prior": cc.Prior(2.0, 0.1)}),
]


@pytest.mark.parametrize(("h", "settings"), CASES)
def test_saving_at_every_tick_changes_no_number(h, settings, isa, tmp_path):
    base, observed, _ = stream(h, 40)
    base[10, 0] = observed[33] = np.nan
    whole = cc.OnlineReconciler(h, **settings).run(base, observed, regressors=np.ones(40))
    r, path = cc.OnlineReconciler(h, **settings), tmp_path / "state"
    for t in range(40):
        r.save(path)
        r = cc.OnlineReconciler.load(path)
        r.observe(observed[t])
        r = (copy.copy, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r)))[t % 3](r)
        f = r.issue(base[t], regressors=[1])
        assert_array_equal([f.mean, f.variance], [whole.mean[t], whole.variance[t]])
    assert r.hierarchy == h
    assert os.listdir(tmp_path) == ["state"]


def test_state_moves_between_instruction_sets(isa, monkeypatch):
    base, observed, _ = stream(DAY, 200)
    r = cc.OnlineReconciler(DAY)
    r.run(base[:100], observed[:100])
    monkeypatch.setattr(_kernels, "isa", "baseline")
    moved = copy.copy(r)
    assert_close(moved.run(base[100:], observed[100:]).mean, r.run(base[100:], observed[100:]).mean, 1e-12)


def test_damaged_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "state"
    cc.OnlineReconciler(TREE).save(path)
    content = path.read_bytes()
    damaged = [(content[:length], "truncated") for length in (0, 20, len(content) // 2, len(content) - 1)]
    damaged += [
        (content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :], "altered") for at in range(24, len(content), 97)
    ]
    damaged += [(content[:16] + b"\3" + content[17:], "version 3, newer"), (pickle.dumps([1] * 99), "not a saved")]
    for bad, message in damaged:
        path.write_bytes(bad)
        with pytest.raises(ValueError, match=message):
            cc.OnlineReconciler.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, r = tmp_path / "state", cc.OnlineReconciler(TREE)
    r.notes["run"] = 1
    r.save(path)
    r.notes["run"] = 2

    def full_disk(_):
        raise OSError("no space")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        r.save(path)
    assert cc.OnlineReconciler.load(path).notes == {"run": 1}
    assert os.listdir(tmp_path) == ["state"]
