"""Python 3.15, free threading, and Arm64 under emulation."""

import os
import shlex
import sys
from importlib.metadata import version

import pytest

from tests.environments import (
    BOTH_JOBS,
    QUICK_BUILD,
    ROOT,
    TEST_TOOLS,
    Environment,
    from_conda_forge,
    needs,
    output_of,
)

pytestmark = pytest.mark.slow
ARM_COMPILER = "aarch64-linux-gnu-gcc"
# Without SVE and pointer authentication, which are very slow to emulate.
EMULATOR = ("qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu")
KERNEL_TESTS = (
    *("online", "online_hard_inputs", "twin", "intervals", "feedback", "combining", "migration", "fleets"),
    *("windows", "batch", "scoring", "long_windows", "reference_error", "properties"),
)
# QEMU 7 aborts when a forked child starts a thread. The others take too long under it.
NOT_EMULATED = (
    *("fork", "ctrl_c", "_threads", "report", "files", "white_noise", "far_more_rows"),
    *("too_large_for_the_cache", "reference_solver", "cover_again"),
)


def with_pyfftw_from_source(folder, python, *packages):
    """For a Python that pyfftw has no wheel for."""
    prefix = folder / "conda"
    base = from_conda_forge(prefix, python, "fftw")
    fftw = {"PYFFTW_INCLUDE": f"{prefix}/include", "PYFFTW_LIB_DIR": f"{prefix}/lib", "LD_RUN_PATH": f"{prefix}/lib"}
    # The cache would keep a wheel that links to this folder.
    cache = {"PIP_CACHE_DIR": str(folder / "cache")}
    return Environment.with_packages(folder, *QUICK_BUILD, *packages, base=base, COHERCAST_DATA="", **fftw, **cache)


@needs("micromamba")
def test_python_3_15_with_the_latest_numpy(tmp_path):
    """numba would hold NumPy back, so the tests that need it are left out."""
    tools = (*TEST_TOOLS, "utilsforecast", "scoringrules", "psutil")
    environment = with_pyfftw_from_source(tmp_path, "python=3.15", f"{ROOT}[all]", *tools)
    environment.variables["PATH"] = f"{environment.interpreter.parent}{os.pathsep}{os.environ['PATH']}"
    names = {file.stem.removeprefix("test_") for file in ROOT.glob("tests/test_*.py")}
    environment.passes(sorted(names - {"embedding", "peers"}))


@needs("micromamba")
def test_free_threading(tmp_path):
    """pyfftw asks for the GIL, which PYTHON_GIL=0 overrules."""
    packages = (f"{ROOT}[frames]", "pytest", "hypothesis")
    environment = with_pyfftw_from_source(tmp_path, "python-freethreading=3.14", *packages)
    program = """
import importlib, pkgutil, sys, cohercast
for module in pkgutil.walk_packages(cohercast.__path__, "cohercast."):
    if module.name.startswith(("cohercast._kernels", "cohercast.embed")) and not module.name.endswith("fftw"):
        importlib.import_module(module.name)
        assert not sys._is_gil_enabled(), module.name
"""
    assert "enabled to load module 'pyfftw" in environment.python("-c", program + BOTH_JOBS)
    environment.variables["PYTHON_GIL"] = "0"
    environment.passes(["threads", "fleets"], "-k", "thread or helper or workers")


@needs(ARM_COMPILER, EMULATOR[0])
def test_arm64_fuses_and_flushes(tmp_path):
    (tmp_path / "probe.c").write_text("""
#include <stdio.h>
#include "lanes.h"
volatile double tiny = 0x1p-1022, near_one = 1 + 0x1p-30;
int main(void) {
    printf("%a ", lane(multiply_add(splat(near_one), splat(2 - near_one), splat(-1)), 1));
    unsigned mode = flush_subnormals();
    printf("%a ", tiny / 2);
    restore_subnormals(mode);
    printf("%a", tiny / 2);
}
""")
    include = ROOT / "src/cohercast/_kernels/platform"
    output_of(ARM_COMPILER, "-O3", "-ffp-contract=off", "-I", include, "probe.c", "-o", "probe", folder=tmp_path)
    assert list(map(float.fromhex, output_of(*EMULATOR, tmp_path / "probe").split())) == [-(2**-60), 0, 2**-1023]


@needs(ARM_COMPILER, EMULATOR[0], "micromamba")
def test_arm64_passes_the_kernel_tests(tmp_path):
    release = "{}.{}".format(*sys.version_info)
    real = from_conda_forge(tmp_path / "conda", "--platform", "linux-aarch64", f"python={release}")
    emulated = real.with_name("emulated")  # it is also sys.executable there, so that tests can start processes
    emulated.write_text(f'#!/bin/sh\nexec {shlex.join(EMULATOR)} -0 "$0" {shlex.quote(str(real))} "$@"\n')
    emulated.chmod(0o755)
    (tmp_path / "arm64.ini").write_text(f"""
[binaries]
c = '{ARM_COMPILER}'
python = '{emulated}'
[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
""")
    site = tmp_path / f"conda/lib/python{release}/site-packages"
    install = (sys.executable, "-m", "pip", "install", "--quiet", "--target", site)
    # Cython runs natively, and reads the declarations of the native packages.
    same = (f"{name}=={version(name)}" for name in ("numpy", "scipy", "pyfftw"))
    wheels = ("--only-binary=:all:", "--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64")
    output_of(*install, *wheels, *same, "narwhals", "pandas", "pyarrow", "dask", *TEST_TOOLS)
    output_of(*install, "--no-deps", "--no-build-isolation", f"-Csetup-args=--cross-file={tmp_path}/arm64.ini", ROOT)
    environment = Environment(emulated, tmp_path, OPENBLAS_NUM_THREADS="1", COHERCAST_DATA="")
    environment.python("-c", BOTH_JOBS + "import platform; assert platform.machine() == 'aarch64'")
    environment.passes(KERNEL_TESTS, "-k", f"not ({' or '.join(NOT_EMULATED)})")
