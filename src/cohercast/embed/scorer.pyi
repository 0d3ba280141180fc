from cohercast.predictability.grid import Window

class Plan:
    def __init__(
        self,
        length: int,
        segment: int | None = None,
        overlap: float = 0.5,
        window: Window = "hann",
        difference: bool = False,
    ) -> None: ...

def address(plan: Plan) -> int: ...
