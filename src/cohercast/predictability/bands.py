"""Frequency bands, in cycles per tick."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from cohercast._checks import one_of, real_number, whole_number

NYQUIST = 0.5
_MOST_BANDS = 1024


@dataclass(frozen=True)
class Bands:
    """Bands that cover all frequencies from 0 to 0.5 cycles per tick. Each includes its lower edge.

    Examples
    --------
    >>> Bands.from_periods([24, 6]).names
    ('period > 24', 'period 24-6', 'period <= 6')
    """

    edges: tuple[float, ...]
    names: tuple[str, ...]

    @classmethod
    def from_frequencies(cls, edges: Iterable[float]) -> Bands:
        """Cut at these frequencies, in cycles per tick."""
        cuts = {
            real_number("a band edge, in cycles per tick (for periods use Bands.from_periods),", e, 0, NYQUIST)
            for e in edges
        }
        ordered = tuple(sorted(cuts | {0.0, NYQUIST}))
        whole_number("the number of bands", len(ordered) - 1, most=_MOST_BANDS)
        return cls(ordered, tuple(f"{low:.4g}-{high:.4g}" for low, high in pairwise(ordered)))

    @classmethod
    def from_periods(cls, periods: Iterable[float]) -> Bands:
        """Cut at these periods, in ticks."""
        edges = cls.from_frequencies(1 / real_number("a period, in ticks,", period, 2) for period in periods).edges
        cuts = [f"{1 / edge:.4g}" for edge in edges[1:-1]]
        if not cuts:
            raise ValueError("give at least one period above 2 ticks")
        middle = (f"period {long}-{short}" for long, short in pairwise(cuts))
        return cls(edges, (f"period > {cuts[0]}", *middle, f"period <= {cuts[-1]}"))


type BandsLike = Bands | int | str | Iterable[float] | None


def as_bands(bands: BandsLike) -> Bands | None:
    if bands is None or isinstance(bands, Bands):
        return bands
    if isinstance(bands, str):
        one_of("bands, if not a count or a list of edges,", bands, ("low/mid/high",))
        return Bands((0.0, NYQUIST / 3, 2 * NYQUIST / 3, NYQUIST), ("low", "mid", "high"))
    if isinstance(bands, Iterable):
        return Bands.from_frequencies(bands)
    count = whole_number("bands", bands, most=_MOST_BANDS)
    return as_bands("low/mid/high") if count == 3 else Bands.from_frequencies(NYQUIST * i / count for i in range(count))
