from collections.abc import Sequence
from typing import Any

from cohercast._checks import Floats

MODES: dict[str, int]

class Engine:
    states: list[Floats]
    queues: list[Floats]
    position: tuple[int, bool, bool]
    handle: object
    def __init__(self, model: object) -> None: ...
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
        stated: object,
        out: tuple[Any, ...] | None,
    ) -> tuple[Any, ...] | None: ...

def scratch_offset(sizes: Sequence[int], group: int) -> int: ...
