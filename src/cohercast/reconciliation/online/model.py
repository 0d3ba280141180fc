"""A reconciler's stages, with the sizes, offsets and matrices that they are built from."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from cohercast import _kernels
from cohercast._checks import Floats, refuse_dense
from cohercast._kernels.online.engine import scratch_offset
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.online import operators
from cohercast.reconciliation.online.candidates import Candidates, candidate_count
from cohercast.reconciliation.online.layout import Record, packed_start, padded
from cohercast.reconciliation.online.operators import Operator, Positions, with_values
from cohercast.reconciliation.online.schema import Part, Schema, has_sparse_window, solves_in_lanes
from cohercast.reconciliation.online.settings import Prior, Settings
from cohercast.reconciliation.online.windowed import WindowSolver

_TOTAL_LIMIT = 16 * 2**30  # bytes over all members, horizons and workers
_TICK_OVERHEAD = 50  # nanoseconds that do not depend on the model's size
_LARGEST_IN_LANES = 1e5  # nanoseconds of arithmetic; a group of larger models outgrows the cache
_LONE_PAD = 8  # as in members.h
_FEW_NODES = 256  # up to which a whole block of ticks stays in the nearest cache

Constants = Mapping[str, Mapping[str, Any]]
_BY_HIERARCHY: WeakKeyDictionary[Hierarchy, dict[tuple[str, int], Any]] = WeakKeyDictionary()


def _shared[Result](form: Callable[[Model], Result]) -> Callable[[Model], Result]:
    """For what depends on the hierarchy and the padding alone, so that its reconcilers form it once."""

    def get(model: Model) -> Any:
        if (key := (form.__name__, model.unit)) not in model.formed:
            model.formed[key] = form(model)
        return model.formed[key]

    return get


class Model:
    """Sizes are known and checked at once; arrays are formed when the stages ask for them.

    `constants` overrules the schema's, part by part. `takes_stated` makes room for the base model's own quantiles.
    """

    def __init__(
        self,
        hierarchy: Hierarchy,
        settings: Settings,
        regressors: int = 0,
        takes_stated: bool = False,
        constants: Constants | None = None,
        delays: list[int] | None = None,
    ) -> None:
        self.hierarchy, self.settings, self.regressors = hierarchy, settings, regressors
        self.takes_stated, self.members = takes_stated, settings.batch or 1
        self.formed = _BY_HIERARCHY.setdefault(hierarchy, {})
        k, m = map(int, hierarchy.aggregation_matrix.shape)
        self.k, self.m, self.p = k, m, k + regressors
        self.delays = delays or [ahead * hierarchy.period + settings.lead for ahead in settings.horizons]
        if isinstance(settings.prior, Prior):
            settings.prior.require_size(self.p, m)
        self.needs_aggregate_errors = settings.tuned or settings.nonnegative or not isinstance(settings.prior, Prior)
        self.sparse_window = has_sparse_window(settings, self.p, m)
        self._in_lanes, dense = solves_in_lanes(settings, self.p), not self.sparse_window
        self.group: int = self._fleet_group() if self._suits_member_lanes() else 1
        self.unit = _LONE_PAD if self.group == 1 else 1
        self.packed = int(packed_start(self.p, self.unit)) if dense else 0

        self.schema = Schema(hierarchy, settings, regressors, takes_stated, self.unit)
        self.parts = {
            part.name: part._replace(constants={**part.constants, **(constants or {}).get(part.name, {})})
            for part in self.schema.parts()
        }
        self.reader = self.parts["calibrator"].reader
        self.candidates = Candidates(settings, self.parts["learner"].constants, hierarchy.period, m)
        self.state, self.slot = self._record("state"), self._record("pending")
        self.scratch_sizes: list[int] = []
        if settings.full_covariance:
            refuse_dense(f"the full covariance of {m:,} leaves", m * m, "leave full_covariance off")
        remedy = "set window=, for example 365, to keep only the latest rows" if dense else "use a shorter window"
        refuse_dense(f"the state of {k:,} aggregates by {m:,} leaves", self.state.size, remedy)
        self._refuse_total()

    @property
    def constants(self) -> Constants:
        return {name: part.constants for name, part in self.parts.items() if part.constants}

    def stages(self) -> list[Any]:
        stages = []
        for part in self.parts.values():
            if part.kernel is not None and part.name != "combiner":  # the queue runs that one
                stages.append(self.stage(part))
                if part.name in ("learner", "projections"):
                    self.projector = stages[-1]
        self._refuse_total()
        return stages

    def stage(self, part: Part) -> Any:
        module, _, name = f"online.{part.kernel}".rpartition(".")
        return getattr(_kernels.variant(module + "_fleet" * (self.group > 1)), name)(self, part)

    def offsets(self, part: Part) -> dict[str, int]:
        """Of a part's own fields, in the state or in a slot."""
        records = ((self.state, part.state), (self.slot, part.pending))
        return {name: record.offsets[f"{part.name}/{name}"] for record, names in records for name in names}

    def scratch(self, size: int) -> int:
        """The offset of a new block in each thread's scratch, which all horizons and members share."""
        offset: int = scratch_offset(self.scratch_sizes, self.group)
        self.scratch_sizes.append(size)
        return offset

    def named_scratch(self, **sizes: int) -> dict[str, int]:
        return {name: self.scratch(size) for name, size in sizes.items()}

    def _record(self, kind: str) -> Record:
        named = ((part.name, getattr(part, kind)) for part in self.parts.values())
        return Record({f"{part}/{name}": field for part, fields in named for name, field in fields.items()}, self.unit)

    def _refuse_total(self) -> None:
        each = sum(self.state.size + (delay + self.block) * self.slot.size for delay in self.delays)
        scratch = min(self.settings.workers, self.members) * self.group * sum(self.scratch_sizes)
        refuse_dense(
            "the state, with its pending forecasts,",
            self.members * each + scratch,
            "use a smaller batch, horizon or window",
            _TOTAL_LIMIT,
        )

    @staticmethod
    def _fleet_group() -> Any:
        return _kernels.variant("online.queue_fleet").group

    def _suits_member_lanes(self) -> bool:
        """The fleet's build has only the plain recursion. It saves each member's overhead, but works on spare lanes."""
        s = self.settings
        if s.tuned or s.strength == "mint" or s.intervals != "plain" or s.nonnegative or s.full_covariance:
            return False
        if self.members == 1 or not self._in_lanes or self._arithmetic > _LARGEST_IN_LANES:
            return False
        if s.feedback or s.models:
            return False
        spare = -self.members % (self._fleet_group() * s.workers)
        return bool(spare * self._arithmetic < self.members * (_TICK_OVERHEAD + self._arithmetic / 8))

    @property
    def block(self) -> int:
        """Ticks that each stage takes at a time."""
        if self.group > 1 or self.sparse_window:
            return 1
        if self.members == 1 and self.k + self.m <= _FEW_NODES:
            return _LONE_PAD
        together = 2 if self.candidates.count > 2 else self.candidates.ridge_systems if self._in_lanes else _LONE_PAD
        return max(1, _LONE_PAD // together)

    @property
    def tick_cost(self) -> float:
        """Rough nanoseconds for one member, to pace the checks for Ctrl-C and to judge whether threads pay."""
        if self.sparse_window:
            return len(self.delays) * (1e5 + (self.k + self.m) * (self.settings.window or 0))
        return len(self.delays) * (_TICK_OVERHEAD / self.group + self._arithmetic)

    @property
    def _arithmetic(self) -> float:
        p, n, s = self.p, self.k + self.m, self.settings
        extras = n * n * ((s.strength == "mint") + s.full_covariance) + 5 * n * ((s.intervals != "plain") + s.feedback)
        extras += n * len(s.models) ** 2
        return extras + (candidate_count(s) + 3 * s.nonnegative) * (2 * n + p * n / 8) + p**3 / 200

    @property
    def call_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of one tick's base, observed and regressors."""
        lead, series = self.settings.lead_shape, self.m // self.hierarchy.period
        members = lead[: self.settings.batch is not None]
        observed = members if self.hierarchy.period > 1 and series == 1 else (*members, series)
        models = (len(self.settings.models),) if self.settings.models else ()
        return (*lead, *models, self.k + self.m), observed, (*lead, self.regressors)

    @cached_property
    def shape(self) -> dict[str, int]:
        sizes = {"k": self.k, "m": self.m, "p": self.p}
        sizes |= {f"{name}_padded": padded(size, self.unit) for name, size in sizes.items()}
        return sizes | {"nodes_padded": self.schema.nodes.width, "period": self.hierarchy.period}

    @cached_property
    def row(self) -> dict[str, int]:
        own = self.offsets(self.parts["row"])
        return {"correction": own["candidates"], "leverage": own["leverages"]} | own

    @property
    @_shared
    def order(self) -> Positions | None:
        positions = self.hierarchy.positions
        return None if (positions == np.arange(len(positions))).all() else positions.astype(np.intc)

    def node_array(self, values: ArrayLike) -> Floats:
        result = np.zeros(self.schema.nodes.width)
        result[self.schema.nodes.places] = values
        return result

    def padded_columns(self, matrix: Floats | None) -> Floats | None:
        return None if matrix is None else np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % self.unit)])

    @property
    @_shared
    def structural(self) -> Floats:
        return self.node_array(operators.structural_variances(self.hierarchy))

    @property
    @_shared
    def top_down(self) -> Floats:
        """Times the root of the structural variances, these give OLS on plain sums."""
        hierarchy = self.hierarchy
        return self.node_array(np.sqrt(operators.structural_variances(hierarchy)) / operators.leaf_counts(hierarchy))

    @property
    def precision(self) -> Floats | None:
        if not isinstance(self.settings.prior, Prior):
            return None
        packed, (row, column) = np.zeros(self.packed), np.tril_indices(self.p)
        packed[self.row_starts[row] + column] = np.dot(self.settings.prior.precision, np.eye(self.p))[row, column]
        return packed

    @property
    def pull(self) -> Floats | None:
        return self.settings.prior.pull(self.p, self.m) if isinstance(self.settings.prior, Prior) else None

    @property
    def row_starts(self) -> Positions:
        """After the matrix comes its right-hand side; the solver's blocks may overrun into one spare row."""
        starts = packed_start(np.arange(self.p + 1), self.unit)
        return np.append(starts, [self.packed + padded(self.p, self.unit)] * 4).astype(np.intc)

    @property
    def ridge_overlaps(self) -> tuple[Operator, Positions, Positions]:
        if isinstance(self.settings.prior, Prior):
            return self.aggregate, np.zeros(0, np.intc), np.zeros(0, np.intc)
        return self._packed_overlaps()

    @_shared
    def _overlaps(self) -> operators.Overlaps:
        return operators.distinct_overlaps(self.hierarchy.aggregation_matrix)

    @_shared
    def _packed_overlaps(self) -> tuple[Operator, Positions, Positions]:
        sums, row, column, source = self._overlaps()
        return operators.operator(sums, self.unit), (self.row_starts[row] + column).astype(np.intc), source

    @property
    @_shared
    def projection_pattern(self) -> operators.FactorPattern:
        return operators.factor_pattern(self._overlaps(), self._packed_overlaps()[0])

    @property
    @_shared
    def aggregate(self) -> Operator:
        return operators.operator(self.hierarchy.aggregation_matrix, self.unit)

    @property
    @_shared
    def spread(self) -> Operator:
        return operators.operator(self.hierarchy.aggregation_matrix.T.tocsr(), self.unit)

    @property
    @_shared
    def coverage(self) -> Operator:
        """Each aggregate's equal shares of its leaves."""
        a = self.hierarchy.aggregation_matrix
        counts = np.diff(a.indptr)
        return operators.operator(with_values(a, 1 / np.repeat(counts, counts)), self.unit)

    @property
    @_shared
    def squared_aggregate(self) -> Operator:
        a = self.hierarchy.aggregation_matrix
        return operators.operator(with_values(a, a.data**2), self.unit)

    @property
    @_shared
    def to_levels(self) -> Operator:
        return operators.operator(self._levels, self.unit)

    @property
    @_shared
    def from_levels(self) -> Operator:
        return operators.operator(self._levels.T.tocsr(), self.unit)

    @cached_property
    def _levels(self) -> csr_array:
        level, nodes = self.hierarchy.level_index[self.hierarchy.positions], self.schema.nodes
        return csr_array((np.ones(len(level)), (level, nodes.places)), (len(self.hierarchy.levels), nodes.width))

    @cached_property
    def window_solver(self) -> WindowSolver:
        return WindowSolver(self.hierarchy, self.settings, self.candidates, self.state, self.schema.nodes.places)
