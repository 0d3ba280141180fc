"""Everything that is measured on a batch of instances, before any of it is summed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cohercast._checks import Floats, as_floats
from cohercast.evaluation.metrics import QuantileLosses, quantile_losses
from cohercast.predictability import jobs
from cohercast.predictability.grid import Grid, make_grid
from cohercast.predictability.reference import Errors, error_rows
from cohercast.predictability.results import Scores
from cohercast.predictability.scoring import score_on

type OwnDifficulty = Callable[[Floats, Floats], ArrayLike]
type Quantiles = Mapping[str, Mapping[float, Any]]


@dataclass
class Instances:
    """Every array has one axis of instances. Scores that come without their data have no `errors`."""

    scores: Scores
    differenced: Floats  # the adjusted share of the differences
    horizon: int
    errors: Errors | None = None
    quantiles: Mapping[str, QuantileLosses] = field(default_factory=dict)
    levels: tuple[float, ...] = ()
    own_difficulty: Floats | None = None

    def blank_those_with_gaps(self) -> None:
        """In an array, a NaN near the cutoff or after it marks the whole instance as unusable, as `score` has it."""
        assert self.errors is not None
        gaps = np.isnan(self.scores.variance) | (self.errors.known < self.horizon - self.scores.grid.difference)
        if gaps.any():
            losses = [array for own in self.quantiles.values() for array in (own.pinball, *own.others.values())]
            for values in (self.scores._rows, self.differenced, *vars(self.errors).values(), *losses):
                values[..., gaps] = np.nan


def measure(
    history: NDArray[Any],
    actual: NDArray[Any],
    forecasts: Mapping[str, NDArray[Any]],
    quantiles: Quantiles,
    grid: Grid,
    season: int,
    difficulty: OwnDifficulty | None = None,
    workers: int = 1,
    lead: int = 0,
    longer: Iterable[Floats] | None = None,
) -> Instances:
    """For arrays with time last. The first `lead` steps of the future were not forecast, and are NaN.

    `longer` gives more of the histories than the spectra need, for one run of instances after another.
    """
    ahead = {name: values[..., lead:] for name, values in forecasts.items()}
    scores = score_on(grid, history, actual[..., lead:], ahead, -1, workers).flattened()
    differenced = scores.adjusted_share
    if not grid.difference:
        other = _differenced_grid(grid)
        differenced = np.ravel(score_on(other, history, actual[..., lead:], {}, -1, workers).adjusted_share)
    for name, bounds in quantiles.items():
        jobs.refuse_overflow({f"the {level:g} quantile of {name!r}": values for level, values in bounds.items()})
    losses = {name: quantile_losses(actual, forecasts[name], bounds) for name, bounds in quantiles.items()}
    errors, owns, done = [], [], 0
    for past in [history] if longer is None else longer:
        run = slice(done, done + len(past))
        future, predicted, done = actual[run], {name: values[run] for name, values in forecasts.items()}, run.stop
        if difficulty is not None:
            owns.append(_own_difficulty(difficulty, past, future))
        if grid.difference:
            past, future, *steps = (np.diff(np.asarray(v, float)) for v in (past, future, *predicted.values()))
            predicted = dict(zip(forecasts, steps, strict=True))
        errors.append(error_rows(past, future, predicted, season, workers))
    horizon, levels = actual.shape[-1], tuple(next(iter(quantiles.values()), ()))
    measured, own = Errors(np.hstack(errors), horizon - grid.difference), np.hstack(owns) if owns else None
    return Instances(scores, differenced, horizon, measured, losses, levels, own)


def _differenced_grid(grid: Grid) -> Grid:
    """The same segments where three still fit the differences."""
    for segment in (grid.segment, grid.segment - 1):
        try:
            return make_grid(grid.length, segment, grid.overlap, grid.window, difference=True)
        except ValueError:
            continue
    return Grid.without_segments(grid.length, grid.window, None, True)


def _own_difficulty(difficulty: OwnDifficulty, history: NDArray[Any], actual: NDArray[Any]) -> Floats:
    count = int(np.prod(actual.shape[:-1]))
    past, future = (np.asarray(values, float).reshape(count, values.shape[-1]) for values in (history, actual))
    values = as_floats("the difficulty", difficulty(past, future))
    if values.shape != (count,):
        raise ValueError(f"difficulty must give one number for each of {count} instances, not shape {values.shape}")
    return values
