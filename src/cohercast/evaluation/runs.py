"""Several summaries of the same data, lined up cell by cell for the gate."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cohercast._checks import Floats
from cohercast.evaluation.quantities import key
from cohercast.evaluation.sums import Sums, differences
from cohercast.evaluation.tables import LEVEL, counts
from cohercast.evaluation.tally import STRATUM, Pair, Tally, combined

_STRETCH_AND_SERIES = np.array([[1], [1], [0], [0]], np.intp)
_OF_STRATA = ("difficulty", "strata", "edges")
_OF_HISTORIES = (*_OF_STRATA, "season")


class Runs:
    """`cells` and `series` hold every run's columns side by side. The new run is the last.

    If a run lacks scale-free losses, as a version 1 result does, `cells` has plain MSEs and `series` nothing.
    """

    def __init__(self, runs: Sequence[Sums], of_quantiles: bool) -> None:
        self.all, self.new = runs, runs[-1]
        sources = set(map(_source, runs))
        self.scale_free = len(sources) == 1 and None not in sources
        for run in runs[1:]:
            for name, was, now in differences(runs[0].settings, run.settings):
                if of_quantiles if name == "quantiles" else self.scale_free or name not in _OF_HISTORIES:
                    raise ValueError(f"the runs' settings differ: {name} was {was!r} and is now {now!r}")
        means = _side_by_side((run.means, run.means.columns) for run in runs)
        alike = self._alike(means, "variance", "mse_bound", "coherent_share")
        # Version 1 cut all windows to the commonest horizon, so it pairs only where that changed none.
        self.unpaired = 1 - means.count(key(0, "scored"), alike) / max(means.count(key(0, "scored")), 1)
        same = self.unpaired < 0.5 if None in sources else alike.all()
        if self.scale_free:
            self.cells = _side_by_side((run.losses, run.losses.columns) for run in runs)
            self.series = _side_by_side((run.series, run.series.columns) for run in runs)
            same = same and self._alike(means, "size").all() and self._alike(self.cells, "scale").all()
        else:
            same_strata = all(run.settings[name] == self.new.settings[name] for run in runs for name in _OF_STRATA)
            cells = _side_by_side((run.means, _plain(run, same_strata)) for run in runs)
            columns = {name: (tops * alike, bottoms * alike) for name, (tops, bottoms) in cells.columns.items()}
            self.cells, self.series = replace(cells, columns=columns), Tally()
        if not same:
            sizes = " and ".join(f"{counts(run)['instances']:,}" for run in runs)
            raise ValueError(
                f"the runs' data differ: their histories or actual values are not the same ({sizes} instances)"
            )

    def of_model(self, tally: Tally, model: str, *name: str) -> tuple[Floats, Floats]:
        """The sums and the counts of one of a model's columns, each (runs, rows)."""
        pairs = np.array([tally.pair(key(r, key(run.models.index(model), *name))) for r, run in enumerate(self.all)])
        return pairs[:, 0], pairs[:, 1]

    def _alike(self, tally: Tally, *names: str) -> NDArray[np.bool_]:
        """The rows in which these columns, which depend on the data alone, are the same in every run."""
        sums = np.array([[tally.pair(key(r, name)) for name in names] for r in range(len(self.all))])
        return np.asarray(np.isclose(sums, sums[0], rtol=1e-9, atol=0).all(axis=(0, 1, 2)))


def _source(run: Sums) -> str | None:
    """What all of a run's scales were made from."""
    scored, measured = run.means.count("scored"), run.means.count("size")
    return None if run.losses.count("scale") != scored else {0: "scores", scored: "histories"}.get(measured)


def _side_by_side(runs: Iterable[tuple[Tally, Mapping[str, Pair]]]) -> Tally:
    return combined(
        [
            Tally(
                tally.keys * _STRETCH_AND_SERIES, {key(r, n): p for n, p in columns.items()}, tally.width, tally.groups
            )
            for r, (tally, columns) in enumerate(runs)
        ]
    )


def _plain(run: Sums, with_strata: bool) -> dict[str, Pair]:
    """MSEs in the data's own unit, under the names that scale-free losses have."""
    columns, means = {}, run.means
    for i in range(len(run.models)):
        tops, bottoms = columns[key(i, "mse", "all")] = means.pair(key(i, "windowed_mse"))
        for s in range(run.settings["strata"] if with_strata else 0):
            columns[key(i, "mse", "stratum", s)] = (
                tops * (means.keys[STRATUM] == s),
                bottoms * (means.keys[STRATUM] == s),
            )
        for part in (*(f"band:{b}" for b in range(len(run.settings["bands"]))), LEVEL):
            columns[key(i, "mse", part)] = means.pair(key(i, part))
    return columns
