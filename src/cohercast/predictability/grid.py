"""How a window is cut into segments and bins, and what follows from that alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cohercast._checks import Floats, as_floats, real_number, refuse_dense, whole_number
from cohercast._forks import imported
from cohercast.predictability.bands import Bands, BandsLike, as_bands

FEWEST_SEGMENTS = 3
_SHORTEST_WINDOW = 6  # for the default segment
LONGEST_CACHED = 2**14  # values in a segment; with the caches' sizes, this bounds what they hold

type Window = str | tuple[Any, ...] | ArrayLike
type Taper = str | tuple[Any, ...] | bytes  # a window that can be hashed


@dataclass(frozen=True)
class Grid:
    """The settings of a Welch estimate.

    Attributes
    ----------
    length : int
        Values of history, and of future, that are scored; with `difference`, the number of differences.
    segment, hop, segments : int
        All 0 where the window is too short for a spectrum.
    """

    length: int
    segment: int
    hop: int
    window: Taper
    bands: Bands | None
    difference: bool
    overlap: float = 0.5  # as asked for; `hop` is what came of it

    @classmethod
    def without_segments(cls, values: int, window: Window, bands: BandsLike, difference: bool) -> Grid:
        return cls(max(values - bool(difference), 0), 0, 0, _hashable(window), as_bands(bands), bool(difference))

    @cached_property
    def segments(self) -> int:
        return (self.length - self.segment) // self.hop + 1 if self.segment else 0

    @property
    def frequencies(self) -> Floats:
        return np.arange(self.segment // 2 + 1) / self.segment

    @cached_property
    def taper(self) -> Floats:
        if self.window == "hann":
            return np.asarray(0.5 - 0.5 * np.cos(2 * np.pi * np.arange(self.segment) / self.segment))
        if isinstance(self.window, bytes):
            values = np.frombuffer(self.window)
        else:
            values = np.ascontiguousarray(imported("scipy.signal").get_window(self.window, self.segment), float)
        if len(values) != self.segment or not np.isfinite(values).all() or not values.any():
            raise ValueError(f"window must hold {self.segment} finite values, one for each of a segment, not all zero")
        return np.asarray(values / np.abs(values).max())

    @cached_property
    def padded_taper(self) -> Floats:
        """For a kernel that reads it in whole vectors."""
        return np.concatenate([self.taper, np.zeros(8)])

    @cached_property
    def overlaps(self) -> Floats:
        """rho[j]: the correlation between the tapers of segments j hops apart."""
        taper, rho = self.taper, np.zeros(self.segments)
        for j, shift in enumerate(range(0, min(self.segment, self.segments * self.hop), self.hop)):
            rho[j] = np.sum(taper[shift:] * taper[: self.segment - shift])
        return np.asarray(rho / rho[0])

    @cached_property
    def noise_floor(self) -> float:
        """The mean coherence of two independent white noises."""
        n = self.segments
        return float((2 * np.sum((1 - np.arange(n) / n) * self.overlaps**2) - 1) / n) if n else np.nan

    @cached_property
    def overlap_correlation(self) -> NDArray[np.complex128]:
        """(bins, lags): the correlation between one bin of two segments of white noise."""
        phase = np.outer(self.frequencies, self.hop * np.arange(self.segments))
        return np.asarray(self.overlaps * np.exp(2j * np.pi * phase))

    @cached_property
    def density(self) -> float:
        return float(1 / (self.segments * np.sum(self.taper**2)))

    @cached_property
    def leakage(self) -> NDArray[np.complex128]:
        """The taper's own spectrum, up to its last bin that is not rounding error."""
        spectrum = np.fft.rfft(self.taper)
        return spectrum[: np.flatnonzero(np.abs(spectrum) > 1e-14 * np.abs(spectrum).max())[-1] + 1]

    @cached_property
    def band_count(self) -> int:
        return 0 if self.bands is None else len(self.bands.names)

    @cached_property
    def band_of_bin(self) -> NDArray[np.intc] | None:
        if self.bands is None:
            return None
        inner = np.array(self.bands.edges[1 : self.band_count]) * (1 - 1e-12)  # a bin on an edge is above it
        return np.searchsorted(inner, self.frequencies, side="right").astype(np.intc)

    def __repr__(self) -> str:
        return f"Grid(length={self.length}, segment={self.segment}, hop={self.hop}, segments={self.segments})"


def make_grid(
    values: int, segment: int | None, overlap: float, window: Window, bands: BandsLike = None, difference: bool = False
) -> Grid:
    """The grid for windows of this many values, or an error that says what would work."""
    plain = segment is bands is None and type(window) is str and type(overlap) is float and values <= 4 * LONGEST_CACHED
    return (_plain_grid if plain else _checked_grid)(values, segment, overlap, window, bands, bool(difference))


def _checked_grid(values: int, segment: int | None, overlap: float, window: Any, bands: Any, difference: bool) -> Grid:
    length, taper = values - bool(difference), _hashable(window)
    if not 0 <= real_number("overlap", overlap) < 1:
        raise ValueError(f"overlap is a share of the segment, at least 0 and below 1; got {overlap}")
    if segment is not None:
        segment = whole_number("segment", segment, least=2)
    else:
        segment = len(taper) // 8 if isinstance(taper, bytes) else max(length // 4, min(32, length // 3))
    if segment < 2 or length < _span(segment, overlap):
        longest = next((s for s in range(int(length / (3 - 2 * overlap)) + 2, 1, -1) if _span(s, overlap) <= length), 0)
        remedy = f"a segment from 2 to {longest}, or " if longest else ""
        raise ValueError(
            f"windows of {values} values give fewer than {FEWEST_SEGMENTS} segments of {max(segment, 2)}, and "
            "coherence "
            f"from so few means nothing; use {remedy}windows of at least "
            f"{(_span(segment, overlap) if segment >= 2 else _SHORTEST_WINDOW) + bool(difference)} values"
        )
    grid = Grid(length, segment, _hop(segment, overlap), taper, as_bands(bands), bool(difference), overlap)
    refuse_dense(f"the spectra of {grid.segments:,} segments", grid.segments * segment, "use less overlap", 2**33)
    return _known(grid) if length <= 4 * LONGEST_CACHED else grid


_plain_grid: Callable[..., Grid] = lru_cache(maxsize=32)(_checked_grid)  # the checks outlast a small job


def grid_for(
    values: int,
    segment: int | None = None,
    overlap: float = 0.5,
    window: Window = "hann",
    bands: BandsLike = None,
    difference: bool = False,
) -> Grid:
    """`make_grid`, but a window too short for any spectrum gets no segments, unless their length was asked for."""
    if segment is None and not isinstance(_hashable(window), bytes) and values - bool(difference) < _SHORTEST_WINDOW:
        return Grid.without_segments(values, window, bands, difference)
    return make_grid(values, segment, overlap, window, bands, difference)


@lru_cache(maxsize=32)
def _known(grid: Grid) -> Grid:
    """An equal grid whose arrays may be formed already."""
    return grid


def _hop(segment: int, overlap: float) -> int:
    return max(1, int(segment * (1 - overlap) + 1e-9))


def _span(segment: int, overlap: float) -> int:
    return segment + (FEWEST_SEGMENTS - 1) * _hop(segment, overlap)


def _hashable(window: Window) -> Taper:
    if isinstance(window, str | bytes) or (isinstance(window, tuple) and window and isinstance(window[0], str)):
        return window
    values = as_floats("window", window)
    if values.ndim != 1:
        raise ValueError(f"window must be a name that scipy.signal.get_window knows, or a 1-D array; got {window!r}")
    return values.tobytes()
