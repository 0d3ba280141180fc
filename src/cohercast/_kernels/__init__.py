"""Cython kernels, and the choice between their builds for each instruction set."""

import os
from collections.abc import Iterator
from types import ModuleType

from cohercast._forks import imported
from cohercast._kernels.platform.cpu import instruction_sets

AVAILABLE = instruction_sets()
isa = os.environ.get("COHERCAST_ISA", "").strip().lower() or AVAILABLE[-1]
if isa not in AVAILABLE:
    raise ImportError(f"COHERCAST_ISA is {isa!r}, but this build runs only {', '.join(AVAILABLE)} on this processor")


def variant(kernel: str) -> ModuleType:
    """The build of a kernel for the chosen instruction set."""
    return _load(kernel, isa)


def narrowing(kernel: str) -> Iterator[ModuleType]:
    """That build, and then those with fewer and fewer lanes."""
    return (_load(kernel, name) for name in AVAILABLE[AVAILABLE.index(isa) :: -1])


def _load(kernel: str, instruction_set: str) -> ModuleType:
    return imported(f"cohercast._kernels.{kernel}_{instruction_set}")
