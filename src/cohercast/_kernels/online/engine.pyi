from collections.abc import Sequence
from typing import Any

from cohercast._checks import Floats

MODES: dict[str, int]
PRIORS: dict[str, int]

class Engine:
    states: list[Floats]
    queues: list[Floats]
    window_solvers: list[list[Any]]
    position: tuple[int, bool, bool]
    def __init__(
        self, models: Sequence[object], shapes: tuple[tuple[int, ...], ...], members: int, workers: int, kernel: int
    ) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...
    def advance(
        self,
        mode: int,
        many: bool,
        base: object,
        observed: object,
        regressors: object,
        row_variance: object,
        out: tuple[Any, ...] | None,
    ) -> tuple[Any, ...] | None: ...
