from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import cohercast as cc
from benches.synthetic import TREE, stream
from cohercast.cli import main


def long(h, first, **columns):
    rows = len(next(iter(columns.values())))
    keys = {"unique_id": np.tile(h.nodes, rows), "ds": np.repeat(first + np.arange(rows), len(h.nodes))}
    return pd.DataFrame(keys | {name: np.ravel(values) for name, values in columns.items()})


def test_quantiles_are_named_in_percent_in_frames_and_files(tmp_path):
    base, _, outcome = stream(TREE, 61)
    fitted, frame = long(TREE, 0, y=outcome[:60], m=base[:60]), long(TREE, 60, m=base[60:])
    out = cc.frames.reconcile(frame, TREE, method="ols", fitted=fitted, level=[80], quantiles=[0.1, 0.025, 0.07])
    assert [name[5:] for name in out.columns[3:]] == ["", "-lo-80", "-hi-80", "-q-2.5", "-q-7", "-q-10"]
    deviation = cc.reconcile(base[60], TREE, "ols", (outcome - base)[:60]).variance ** 0.5
    assert_allclose(out["m/ols-q-2.5"], out["m/ols"] + NormalDist().inv_cdf(0.025) * deviation)
    with pytest.raises(ValueError, match="strictly between 0 and 1"):
        cc.frames.reconcile(frame, TREE, fitted=fitted, quantiles=[10])

    paths = {name: str(tmp_path / f"{name}.csv") for name in ("frame", "fitted", "hierarchy", "output")}
    summing = pd.DataFrame(TREE.summing_matrix.toarray(), pd.Index(TREE.nodes, name="unique_id"), TREE.leaves)
    for name, table in {"frame": frame, "fitted": fitted, "hierarchy": summing.reset_index()}.items():
        table.to_csv(paths[name], index=False)
    options = [f"--{name}={paths[name]}" for name in ("fitted", "hierarchy", "output")]
    assert not main(["reconcile", paths["frame"], *options, "--method=ols", "--quantile=0.025"])
    written = pd.read_csv(paths["output"])
    assert list(written.columns[3:]) == ["m/ols", "m/ols-q-2.5"]
    assert_allclose(written["m/ols-q-2.5"], out["m/ols-q-2.5"])
