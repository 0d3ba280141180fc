"""Imports point one way, as docs/architecture.md draws them."""

import ast
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "src/cohercast"
CORE = {"_kernels", "hierarchy", "reconciliation", "predictability", "evaluation"}
MAY_IMPORT = {
    "_kernels": set(),
    "hierarchy": {"_kernels"},
    "predictability": {"_kernels"},
    "reconciliation": {"_kernels", "hierarchy"},
    "evaluation": CORE,
    "embed": CORE,
    "report": CORE - {"_kernels"},
    "frames": CORE - {"_kernels"},
    "io": CORE - {"_kernels"} | {"frames"},
    "cli": CORE - {"_kernels"} | {"frames", "io", "report", "demo"},
}
ADAPTERS = ("frames", "io", "cli", "report")


def imports(folder):
    """(file, module) for each import or cimport from the package."""
    for path in (SOURCE / folder).rglob("*.p*"):
        if path.suffix in (".py", ".pyx", ".pxd", ".pxi"):
            for module in re.findall(r"^\s*(?:from|c?import) cohercast\.([\w.]+)", path.read_text(), re.MULTILINE):
                yield path.name, module


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below(layer):
    allowed = MAY_IMPORT[layer] | {layer, "_checks", "_files", "_forks", "_lazy", "_tables"}
    assert [pair for pair in imports(layer) if pair[1].split(".")[0] not in allowed] == []


@pytest.mark.parametrize(
    ("folder", "other"),
    [
        ("reconciliation/online", "reconciliation.batch"),
        ("reconciliation/batch", "reconciliation.online"),
        ("_kernels/online/learners", "_kernels.online.calibrators"),
        ("_kernels/online/calibrators", "_kernels.online.learners"),
        ("_kernels/linalg", "_kernels.online"),
        ("_kernels/platform", "_kernels.linalg"),
    ],
)
def test_neighbours_keep_apart(folder, other):
    assert [pair for pair in imports(folder) if pair[1].startswith(other)] == []


def private_names(folders, on_self):
    for path in (path for folder in folders for path in (SOURCE / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            is_private = isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)
            if is_private and (getattr(node.value, "id", None) == "self") == on_self:
                yield path.name, node.attr


def test_adapters_use_no_private_part_of_a_hierarchy_forecast_or_reconciler():
    private = {name for _, name in private_names(("hierarchy", "reconciliation"), on_self=True)}
    private -= {"_replace", "_asdict", "_fields"}  # of named tuples
    own = {name for _, name in private_names(ADAPTERS, on_self=True)}
    assert {"_constraints", "_reader", "_engine"} <= private - own
    assert [pair for pair in private_names(ADAPTERS, on_self=False) if pair[1] in private - own] == []
