import os
import signal
import threading

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc
from benches.synthetic import TREE, cross_validation


def never(*_, **__):
    raise AssertionError("computed too early")


def assert_same_summary(first, second):
    assert first.counts() == second.counts()
    for name in ("mse", "mse_lower", "pooled_lur"):
        assert_allclose(first.models()[name], second.models()[name], rtol=1e-10)
    assert_allclose(first.overall()["mean"], second.overall()["mean"], rtol=1e-10)


@pytest.mark.parametrize("chunks", [(130, 48, 2), (400, 20, 3)])
def test_score_stays_lazy_and_equals_the_local_result(chunks, rng):
    x, y, f = rng.normal(size=(3, 900, 48, 3))
    with dask.config.set(scheduler=never):
        lazy = cc.score(da.from_array(x[:, 8:], chunks), da.from_array(y, 77), {"f": f}, axis=1, bands=3)
        assert "not computed" in repr(lazy)
        assert all(isinstance(values, da.Array) for values in lazy.columns().values())
    local = cc.score(x[:, 8:], y, {"f": f}, axis=1, bands=3)
    for name, values in lazy.compute().columns().items():
        assert_allclose(values, local.columns()[name], rtol=1e-12, atol=1e-14)
    summaries = cc.Summary(), cc.Summary()
    summaries[0].update(x, y, f, axis=1)
    summaries[1].update(*(da.from_array(values, chunks) for values in (x, y, f)), axis=1)
    assert_same_summary(*summaries)


@pytest.mark.parametrize("stride", [1, 5])
@pytest.mark.parametrize("with_forecast", [False, True])
def test_scan_stays_lazy_across_chunk_edges(stride, with_forecast, rng):
    series = rng.normal(size=(3, 700))
    forecast = rng.normal(size=(652 // stride + 1, 24, 3)) if with_forecast else None
    with dask.config.set(scheduler=never):
        lazy = cc.scan(
            da.from_array(series, (2, 30)), 24, da.from_array(forecast, 50) if with_forecast else None, 1, stride
        )
    for name, values in cc.scan(series, 24, forecast, 1, stride).columns().items():
        assert_allclose(lazy.columns()[name].compute(), values, rtol=1e-11, atol=1e-13)


def assert_groups_equal_local(folder):
    frame = pd.concat(
        [cross_validation(TREE, 30, 2, seed=shop)[0].assign(shop=f"s{shop}") for shop in range(7)], ignore_index=True
    )
    dd.from_pandas(frame.sample(frac=1, random_state=0).reset_index(drop=True), npartitions=5).to_parquet(
        folder, partition_on=["shop"]
    )
    keys = ["shop", "unique_id", "cutoff", "ds"]
    result = cc.frames.reconcile_online(dd.read_parquet(folder), TREE, level=[80], by="shop").compute()
    expected = cc.frames.reconcile_online(frame, TREE, level=[80], by="shop")
    assert_array_equal(
        result.astype({"shop": str}).sort_values(keys)["m/online-lo-80"], expected.sort_values(keys)["m/online-lo-80"]
    )


def test_partitioned_parquet_reconciles_by_group(tmp_path):
    assert_groups_equal_local(tmp_path / "shops")


@pytest.mark.slow
def test_a_cluster_survives_a_killed_worker_on_input_larger_than_its_memory(tmp_path):
    from distributed import Client, LocalCluster

    blocks, rows, path = 96, 16_000, tmp_path / "windows.npy"
    stored = np.lib.format.open_memmap(path, "w+", float, (blocks * rows, 192))
    for block in range(blocks):
        stored[block * rows :][:rows] = np.random.default_rng(block).normal(size=(rows, 192))
    assert stored.nbytes > 2 * 1e9
    offset = stored.offset

    def read(block_id=None):
        return np.fromfile(path, count=rows * 192, offset=offset + block_id[0] * rows * 192 * 8).reshape(rows, 192)

    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path, "memory_limit": 1e9}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        lazy = da.map_blocks(read, chunks=((rows,) * blocks, (192,)), meta=np.empty((0, 0)))
        future = client.compute(cc.score(lazy[:, :96], lazy[:, 96:], lazy[:, :96]).lur)
        victim = next(iter(client.run(os.getpid).values()))
        while sum(map(len, client.has_what().values())) < 10:
            threading.Event().wait(0.01)
        assert not future.done()
        os.kill(victim, signal.SIGKILL)
        assert_array_equal(future.result(), cc.score(stored[:, :96], stored[:, 96:], stored[:, :96]).lur)

        remote, local = cc.Summary(), cc.Summary()
        for summary, values in ((remote, lazy), (local, stored)):
            summary.update(values[:, :96], values[:, 96:], values[:, :96])
        assert_same_summary(remote, local)
        assert_groups_equal_local(tmp_path / "shops")
