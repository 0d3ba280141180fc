"""One horizon's constants, in the form that the tick kernel reads."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, tril

from cohercast import _kernels
from cohercast._checks import Floats, refuse_dense
from cohercast._kernels.engine import PRIORS
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.online import layout
from cohercast.reconciliation.online.layout import Padding, Record
from cohercast.reconciliation.online.settings import AUTO_FORGETTING, AUTO_STRENGTHS, Prior, Settings

_AUTO_SCALE_FORGETTING = 0.998
_AUTO_VARIANCE_FORGETTING = 0.995
# From this many inputs LAPACK takes over: sooner for a lone system, which would leave lanes idle in `step`.
_LAPACK_ALONE, _LAPACK_TOGETHER = 96, 288
_BARRED = 1e300
_TICK_OVERHEAD = 50  # nanoseconds that do not depend on the model's size
_LARGEST_IN_LANES = 1e5  # nanoseconds of arithmetic; a group of larger models outgrows the cache

Positions = NDArray[np.intc]


class Operator(NamedTuple):
    shape: tuple[int, int]
    outputs_padded: int
    starts: Positions
    columns: Positions
    values: Floats
    dense: Floats | None  # transposed and padded


class Model:
    """Sizes and offsets are known at once; arrays are formed when the engine asks, after the size checks."""

    def __init__(self, hierarchy: Hierarchy, settings: Settings, horizon_index: int, regressors: int) -> None:
        self.hierarchy, self.settings = hierarchy, settings
        k, m = map(int, hierarchy.aggregation_matrix.shape)
        self.k, self.m, self.p = k, m, k + regressors
        self.delay = settings.horizons[horizon_index] * hierarchy.period
        self.dense = settings.window is None
        self.mint = settings.strength == "mint"
        if isinstance(settings.prior, Prior):
            settings.prior.require_size(self.p, m)

        self.forgetting = np.array(AUTO_FORGETTING if settings.forgetting == "auto" else [settings.forgetting])
        strengths, self._leaf_choice = self._strengths(horizon_index)
        self.strengths = np.tile(strengths, len(self.forgetting))
        count, factors = len(self.strengths), len(self.forgetting)
        self.lapack = self.dense and self.p >= (_LAPACK_ALONE if count <= 2 else _LAPACK_TOGETHER)
        self.kernel = _kernels.variant("fleet" if self._suits_member_lanes() else "tick")
        self.padding = Padding(self.kernel.pad)

        plain, two_parts = self.padding.plain, self.padding.two_parts
        nodes = two_parts(k, m)
        moments = layout.square_of(nodes) if self.mint and self.dense else None
        self.state = Record(
            counters=plain(layout.COUNTERS),
            rows=plain(factors),
            gram=self.padding.triangle(self.p, factors) if self.dense else None,
            cross=two_parts(m, self.p, factors, self.p) if self.dense else None,
            window=plain(m) if hierarchy.period > 1 else None,
            base_mse=nodes,
            base_mse_weight=nodes,
            variance=nodes,
            recent_variance=nodes,
            deviation=nodes,
            variance_weight=nodes,
            correlation=plain(m, m) if settings.full_covariance else None,
            loss=two_parts(k, m, count) if settings.tuned else None,
            mixture=plain(m, count) if count > 1 else None,
            shares=plain(count) if count > 1 else None,
            moments=moments,
            squared_moments=moments,
            missed=plain(k),
            gap_trackers=two_parts(k, m, 4),
        )
        self.slot = Record(
            scalars=plain(layout.SLOT_SCALARS),
            base=nodes,
            inputs=plain(self.p),
            correction=plain(m),
            candidates=plain(m, count) if settings.tuned else None,
        )
        if settings.full_covariance:
            refuse_dense(f"the full covariance of {m:,} leaves", m * m, "leave full_covariance off")
        remedy = "set window=, for example 365, to keep only the latest rows" if self.dense else "use fewer horizons"
        refuse_dense(f"the state of {k:,} aggregates by {m:,} leaves", self.state.size, remedy)
        self.at, self.slot_at = self.state.offsets, self.slot.offsets

    def _suits_member_lanes(self) -> bool:
        """Whether the fleet's build is the faster: it saves each member's overhead, but works on spare lanes too."""
        members = self.settings.batch or 1
        if members == 1 or self.lapack or not self.dense or self._arithmetic > _LARGEST_IN_LANES:
            return False
        spare = -members % (_kernels.variant("fleet").group * self.settings.workers)
        return bool(spare * self._arithmetic < members * (_TICK_OVERHEAD + self._arithmetic / 8))

    def _strengths(self, horizon_index: int) -> tuple[Floats, NDArray[np.intp] | None]:
        """The strengths to run side by side, and the one that each leaf must use, if it has no choice."""
        strength = self.settings.strength
        if isinstance(self.settings.prior, Prior) or strength == "mint":
            return np.ones(1), None
        if isinstance(strength, str):
            return np.array(AUTO_STRENGTHS), None
        if not isinstance(strength, tuple):
            return np.array([strength]), None
        if self.hierarchy.period == 1:
            return np.array([strength[horizon_index]]), None
        distinct, choice = np.unique(strength, return_inverse=True)
        return distinct, np.tile(choice, self.m // self.hierarchy.period)

    @property
    def sizes(self) -> dict[str, int]:
        count, padded = len(self.strengths), self.padding.padded
        return {
            "k": self.k,
            "m": self.m,
            "p": self.p,
            "k_padded": padded(self.k),
            "m_padded": padded(self.m),
            "p_padded": padded(self.p),
            "packed": self.padding.packed_start(self.p) if self.dense else 0,
            "factors": len(self.forgetting),
            "candidates": count,
            "levels": len(self.hierarchy.levels) if self.settings.tuned else 1,
            "period": self.hierarchy.period,
            "ticks_per_solve": max(1, self.padding.unit // count) if self.dense and not self.lapack else 1,
            "state": self.state.size,
            "slot": self.slot.size,
        }

    @property
    def options(self) -> dict[str, Any]:
        settings = self.settings
        auto = settings.forgetting == "auto"
        return {
            "prior": PRIORS["given" if isinstance(settings.prior, Prior) else settings.prior],
            "tuned": settings.tuned,
            "mint": self.mint,
            "nonnegative": settings.nonnegative,
            "full_covariance": settings.full_covariance,
            "fleet": settings.batch is not None,
            "lapack": self.lapack,
            "windowed": not self.dense,
            "delay": self.delay,
            "update_every": settings.update_every,
            "scale_forgetting": _AUTO_SCALE_FORGETTING if auto else settings.forgetting,
            "variance_forgetting": _AUTO_VARIANCE_FORGETTING if auto else settings.forgetting,
            # One wild reading stays in a temporal hierarchy's blocks, and in forecasts made from them, for periods.
            "probation": 32 + 8 * max(1, self.hierarchy.period // settings.update_every),
        }

    @property
    def tick_cost(self) -> float:
        """Rough nanoseconds, to pace the checks for Ctrl-C and to judge whether threads pay."""
        if self.settings.window is not None:
            return 1e5 + (self.k + self.m) * self.settings.window
        return float(_TICK_OVERHEAD / self.kernel.group + self._arithmetic)

    @property
    def _arithmetic(self) -> float:
        p, n = self.p, self.k + self.m
        extras = n * n * (self.mint + self.settings.full_covariance)
        return extras + len(self.strengths) * (2 * n + p * n / 8 + p**3 / 200)

    @property
    def allowed(self) -> Floats:
        """(candidates, leaves): 1 where the leaf may use the candidate."""
        if self._leaf_choice is None:
            return np.ones((len(self.strengths), self.m))
        per_factor = len(self.strengths) // len(self.forgetting)
        return np.equal.outer(np.arange(len(self.strengths)) % per_factor, self._leaf_choice).astype(float)

    def initialise(self, states: Floats) -> None:
        if len(self.strengths) > 1:
            mixture = self.allowed / self.allowed.sum(axis=0)
            self.state.write(states, "mixture", mixture)
            self.state.write(states, "shares", mixture.mean(axis=1))

    @property
    def barred(self) -> Floats:
        return self.padding.columns(_BARRED * (1 - self.allowed))

    @property
    def precision(self) -> Floats | None:
        if not (isinstance(self.settings.prior, Prior) and self.dense):
            return None
        field = self.padding.triangle(self.p)
        packed = np.zeros(field.width)
        packed[field.columns()] = np.dot(self.settings.prior.precision, np.eye(self.p))[np.tril_indices(self.p)]
        return packed

    @property
    def pull(self) -> Floats | None:
        pull = self.settings.prior.pull(self.p, self.m) if isinstance(self.settings.prior, Prior) else None
        return None if pull is None else self.padding.columns(pull)

    @property
    def row_starts(self) -> Positions:
        """After the matrix comes its right-hand side; the solver's blocks may overrun into one spare row."""
        starts = [self.padding.packed_start(i) for i in range(self.p + 1 if self.dense else 1)]
        return np.array(starts + [starts[-1] + self.padding.padded(self.p)] * 4, np.intc)

    @property
    def level(self) -> Positions:
        field = self.padding.two_parts(self.k, self.m)
        level = np.zeros(field.width, np.intc)
        if self.settings.tuned:
            level[field.columns()] = self.hierarchy.level_index[self.hierarchy.positions]
        return level

    @property
    def order(self) -> Positions | None:
        return None if self.hierarchy._order is None else self.hierarchy._order.astype(np.intc)

    @property
    def operators(self) -> list[Operator]:
        """A, A', each aggregate's shares of its leaves, and the distinct sums that make up A D A'."""
        a = self.hierarchy.aggregation_matrix
        counts = np.diff(a.indptr)
        coverage = csr_array((1 / np.repeat(counts, counts), a.indices, a.indptr), a.shape)
        return [_operator(matrix, self.padding) for matrix in (a, a.T.tocsr(), coverage, self._overlaps[0])]

    @property
    def overlap_positions(self) -> Positions:
        return self._overlaps[1]

    @property
    def overlap_sources(self) -> Positions:
        return self._overlaps[2]

    @cached_property
    def _overlaps(self) -> tuple[csr_array, Positions, Positions]:
        """Entry (i, j) of A D A' sums D over the leaves that i and j share, and few such sets are distinct."""
        a = self.hierarchy.aggregation_matrix
        if not self.dense or isinstance(self.settings.prior, Prior):
            return a[:1], np.zeros(0, np.intc), np.zeros(0, np.intc)
        # Two entries are the same sum exactly when they agree at a random complex D.
        random = np.random.default_rng(0).uniform(1, 2, (self.m, 2)) @ [1, 1j]
        below = tril(csr_array((a.data * random[a.indices], a.indices, a.indptr), a.shape) @ a.T, -1).tocoo()
        row, column = np.r_[: self.k, below.row], np.r_[: self.k, below.col]
        sums = np.concatenate([a.multiply(a) @ random, below.data])
        _, first, source = np.unique(sums, return_index=True, return_inverse=True)
        positions = self.row_starts[row] + column
        return a[row[first]].multiply(a[column[first]]).tocsr(), positions.astype(np.intc), source.astype(np.intc)


def _operator(matrix: csr_array, padding: Padding) -> Operator:
    outputs, inputs = matrix.shape
    vector_products = inputs * -(-outputs // 8)  # whatever the padding, for both builds to sum in one order
    is_dense = vector_products <= matrix.nnz + 4 * outputs
    return Operator(
        matrix.shape,
        padding.padded(outputs),
        matrix.indptr.astype(np.intc, copy=False),
        matrix.indices.astype(np.intc, copy=False),
        np.ascontiguousarray(matrix.data),
        padding.columns(padding.columns(matrix.toarray()).T) if is_dense else None,
    )
