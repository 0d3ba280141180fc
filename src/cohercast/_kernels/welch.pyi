from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from cohercast._checks import Floats

KINDS: dict[str, int]
AXES: int

class Driver:
    def __init__(self, kind: int, grid: object, transform: object, kernel: int, horizon: int, models: int) -> None: ...
    def run(
        self,
        history: NDArray[Any],
        actual: NDArray[Any],
        forecasts: Sequence[NDArray[Any]],
        out: Floats,
        workers: int,
        series_length: int = 0,
        origin_stride: int = 1,
    ) -> bool: ...
