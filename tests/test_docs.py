"""Every example in the docstrings, the README, the manual and examples/ runs."""

import doctest
import importlib
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cohercast as cc

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_docstrings():
    names = [
        module.name for module in pkgutil.walk_packages(cc.__path__, "cohercast.") if "._kernels." not in module.name
    ]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 30


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page, tmp_path, monkeypatch):
    """A page's Python runs in one namespace, and then its `cohercast` commands. Its links must lead somewhere."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    namespace = {}
    for block in python_blocks(page):
        if "statsforecast" not in block:  # that one runs in an environment of its own, in test_packaging.py
            exec(block, namespace)
    for block in python_blocks(page, "sh"):
        if block.startswith("cohercast"):
            subprocess.run(["sh", "-ec", block], check=True)
    for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [
        name
        for name in (*cc.__all__, *cc.frames.__all__, *cc.report.__all__)
        if not re.search(rf"[`.]{name}\b", reference)
    ] == []


@pytest.mark.parametrize(
    ("script", "options"), [("heat_study", ["--train", "500"]), ("predictability_study", ["--horizon", "24"])]
)
def test_studies(script, options, tmp_path, monkeypatch, capsys, rng):
    hours = pd.date_range("2024-01-01", periods=2400, freq="h", name="time")
    load = 50 + 9 * np.sin(np.arange(2400) * np.pi / 12)[:, None] + rng.normal(size=(2400, 2)).cumsum(axis=0) / 3
    pd.DataFrame(load, hours, ["a", "b"]).to_csv(tmp_path / "load.csv")
    monkeypatch.setattr(sys, "argv", [script, str(tmp_path / "load.csv"), str(tmp_path / "pictures"), *options])
    runpy.run_path(str(ROOT / f"examples/{script}.py"), run_name="__main__")
    assert "scp" in capsys.readouterr().out
    assert len(list((tmp_path / "pictures").glob("*.png"))) == 2
