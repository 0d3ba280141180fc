"""The .pxd modules, used from the examples against the installed package."""

import ctypes
import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba.extending import get_cython_function_address
from numpy.testing import assert_allclose, assert_array_equal

import cohercast as cc
from benches.synthetic import TREE, stream
from cohercast.embed import reconciler

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = shutil.copytree(EXAMPLES / "embedding", tmp_path_factory.mktemp("engine") / "source")
    subprocess.run([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("module", ["engine", "numba_loop"])
def test_the_examples_equal_the_python_api(module, built, monkeypatch, rng):
    monkeypatch.syspath_prepend(built)
    example, (base, observed, _) = importlib.import_module(module), stream(TREE, 50)
    embedded, plain = cc.OnlineReconciler(TREE), cc.OnlineReconciler(TREE)
    assert_array_equal(example.reconcile(embedded, base, observed), plain.run(base, observed).mean)
    with pytest.raises(ValueError, match="status"):
        example.reconcile(embedded, base + np.inf, observed)
    assert_array_equal(embedded.step(base[0], observed[0]).variance, plain.step(base[0], observed[0]).variance)
    for count in (1, 21):
        x, y, f = rng.normal(size=(3, count, 96))
        assert_allclose(example.score(x, y, f), [cc.score(x, y).scp, cc.score(x, y, f).lur], rtol=1e-12)
    with pytest.raises(ValueError, match="status"):
        example.score(x, y + np.inf, f)


def test_the_halves_and_their_status_codes():
    def function(name, pointers):
        address = get_cython_function_address("cohercast.embed.reconciler", name)
        return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * pointers)(address)

    observe, issue, predict = function("observe", 2), function("issue", 5), function("predict", 5)
    (base, observed, _), r = stream(TREE, 5), cc.OnlineReconciler(TREE)
    state, out, expected = reconciler.address(r), np.empty((3, 8)), cc.OnlineReconciler(TREE).run(base, observed)
    outputs = [row.ctypes.data for row in out]
    for t in range(5):
        assert observe(state, observed[t].ctypes.data) == predict(state, base[0].ctypes.data, *outputs) == 0
        assert issue(state, base[t].ctypes.data, *outputs) == 0
    assert_array_equal(
        [out[0], out[1], 1 / out[2]], [expected.mean[4], expected.variance[4], expected.degrees_of_freedom[4]]
    )
    address = get_cython_function_address("cohercast.embed.reconciler", "quantile")
    quantile = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_double, ctypes.c_void_p)(address)
    assert (quantile(state, 0.9, outputs[0]), quantile(state, 1.0, outputs[1])) == (0, 1)
    assert_array_equal(out[0], expected.quantile(0.9)[4])
    with pytest.raises(ValueError, match="once C code has it"):
        r.predict(base[0], base_quantiles={0.9: base[0]})
    assert (issue(state, base.ctypes.data, *outputs), issue(state, None, *outputs)) == (3, 4)
    with r._engine:
        assert observe(state, None) == 2


def test_reconciling_loads_no_heavy_module():
    program = """
import sys, cohercast as cc, cohercast.embed.reconciler
h = cc.Hierarchy.from_matrix([[1, 1]])
cc.OnlineReconciler(h).step([3, 1, 1], [1, 1]).interval(0.9), cc.reconcile([3, 1, 1], h, "ols")
print(sorted({"pandas", "matplotlib", "pyfftw", "narwhals", "dask"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize(("name", "printed"), [("baseline", "baseline"), ("sse9", "this build runs only baseline")])
def test_the_environment_chooses_the_instruction_set(name, printed, monkeypatch):
    monkeypatch.setenv("COHERCAST_ISA", name)
    result = subprocess.run(
        [sys.executable, "-c", "from cohercast import _kernels; print(_kernels.isa)"], capture_output=True, text=True
    )
    assert printed in result.stdout + result.stderr
