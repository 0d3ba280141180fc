from collections.abc import Sequence

class DftPlan:
    def __init__(self, shape: tuple[int, ...], axes: Sequence[int], in_place: bool) -> None: ...
