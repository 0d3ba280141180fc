"""The stages of a tick, in order, each with its constants and its named state. Saved files follow this.

The structs at the top of each kernel file say what its constants do, and docs/mathematics.md gives the formulas.
"""

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from cohercast._kernels.online.calibrators.readers import PROBABILITIES, KnotReader, Reader, t4_quantile
from cohercast.hierarchy import Hierarchy
from cohercast.reconciliation.online.candidates import Candidates, candidate_count
from cohercast.reconciliation.online.layout import Axis, Field, numbered, padded
from cohercast.reconciliation.online.operators import leaf_counts, structural_variances
from cohercast.reconciliation.online.settings import Prior, Settings

_NOTHING: Mapping[str, Any] = MappingProxyType({})
_MEMORY, _LONG_MEMORY, _SHORT_MEMORY = 0.998, 0.9999, 0.995
_NEVER = 1e300
_FEW_INPUTS, _SMALL_SUMS = 64, 2**20
_MOST_IN_LANES = 64  # inputs; beyond these `run` gains little from lanes, and `step` loses much
_KNOT_ROW = 16  # as in knots.pxd
SUMMARIES = (  # of the past, that feedback draws on
    "latest residual",
    "mean of recent residuals",
    "residual a season before the latest",
    "latest residual at this phase",
    "mean residual at this phase",
    "latest outcome less the forecast",
)


class Part(NamedTuple):
    name: str
    kernel: str | None  # module.Class, under _kernels/online; None if it only owns state
    constants: Mapping[str, Any] = _NOTHING
    state: Mapping[str, Field] = _NOTHING
    pending: Mapping[str, Field] = _NOTHING  # kept with each forecast until its outcome arrives
    tables: Callable[[], Mapping[str, Any]] | None = None  # further arrays that its kernel needs
    reader: Reader | None = None  # of a calibrator's output


def has_sparse_window(settings: Settings, inputs: int, leaves: int) -> bool:
    """Whether the rows are all that is kept. K, L and H are faster, and are kept too if they are not much larger."""
    if settings.window is None:
        return False
    is_small = inputs <= max(settings.window, _FEW_INPUTS) and inputs * (leaves + 2 * inputs) <= _SMALL_SUMS
    return not is_small or settings.strength == "mint"  # whose intensity is taken from the window's rows


def solves_in_lanes(settings: Settings, inputs: int) -> bool:
    """Whether several ticks' or members' systems are factorised side by side."""
    return settings.window is None and not _holds_prior(settings) and inputs < _MOST_IN_LANES


def _holds_prior(settings: Settings) -> bool:
    return candidate_count(settings) > 2 and settings.strength != "mint"


class Schema:
    def __init__(self, hierarchy: Hierarchy, settings: Settings, regressors: int, stated: bool, unit: int) -> None:
        self._hierarchy, self._settings, self._stated, self._unit = hierarchy, settings, stated, unit
        k, m = hierarchy.aggregation_matrix.shape
        names = [hierarchy.nodes[j] for j in hierarchy.positions.tolist()]
        self.aggregates, self.leaves = Axis(names[:k], padded(k, unit)), Axis(names[k:], padded(m, unit))
        self.nodes = Axis(names, self.aggregates.width + self.leaves.width, k, self.aggregates.width)
        self.inputs = Axis(names[:k] + [("regressor", i) for i in range(regressors)], padded(k + regressors, unit))
        self.candidates = numbered(candidate_count(settings))
        self.sparse_window = has_sparse_window(settings, k + regressors, m)

    def parts(self) -> Iterator[Part]:
        settings = self._settings
        yield self._row()
        yield self._queue()
        if settings.models:
            yield self._combiner()
        yield self._guard() if settings.tuned else self._equal_rows()
        if settings.strength == "mint" and not self.sparse_window:
            yield self._mint()
        if settings.window is not None:
            yield self._window(settings.window)
        yield (learner := self._learner())
        if _holds_prior(settings):
            yield self._prior(learner.constants)
        if not self.sparse_window and (len(self.candidates.labels) > 2 or settings.nonnegative):
            yield Part("projections", "learners.projections.Projections")
        if settings.tuned:
            yield self._stack()
        if settings.feedback:
            yield self._feedback()
        if settings.nonnegative:
            yield Part("nonnegative", "learners.nonnegative.Nonnegative", {"most_rounds": 50})
        yield Part("means", "means.Means")
        yield CALIBRATORS[settings.intervals](self)
        if settings.full_covariance:
            yield self._correlation()

    def _forgetting(self, default: float) -> float:
        return default if isinstance(self._settings.forgetting, str) else self._settings.forgetting

    def _row(self) -> Part:
        """What stages pass to each other: `Row` in stage.pxd."""
        each = (self.candidates,)
        pending = {"status": Field(), "row_variance": Field(), "unusual": Field()}
        pending |= {"base": Field((self.nodes,), np.nan), "inputs": Field((self.inputs,))}
        pending |= {"candidates": Field((*each, self.leaves)), "leverages": Field(each), "distances": Field(each)}
        if self._settings.tuned or self._settings.nonnegative or self._settings.feedback:
            pending["correction"] = Field((self.leaves,))
        if self._settings.tuned:
            pending["leverage"] = Field()
        return Part("row", None, pending=pending)

    def _queue(self) -> Part:
        scalars = ("pending", "were_pending", "skipped_observation", "last_outcome_complete", "issues", "gappy_issues")
        recent = self.leaves if self._hierarchy.period > 1 else numbered(0)
        state = dict.fromkeys(scalars, Field()) | {"missed": Field((self.aggregates,)), "recent": Field((recent,))}
        constants = {"least_share": 0.5, "patience": 20, "more_patience": 200, "memory": 0.98}
        return Part("queue", "queue.Queue", constants, state)

    def _combiner(self) -> Part:
        names, nodes = self._settings.models, (self.nodes,)
        models, levels = Axis(names, len(names)), Axis(list(self._hierarchy.levels), len(self._hierarchy.levels))
        constants = {
            "forgetting": 0.99,
            "scale_forgetting": _SHORT_MEMORY,
            "rate": 8,
            "pooling": 0.2,
            "largest_square": 25,
            "largest_loss": 30,
            "doubt": 3,
            "clear_ratio": 3,
            "farthest": 16,
            "lowest_score": -8,
            "largest_rise": 1,
        }
        state = {"mse": Field(nodes), "rows": Field(nodes), "outcome": Field(nodes, np.nan)}
        state |= {"gram": Field((levels, models, models)), "weights": Field((levels, models), 1 / len(names))}
        state |= dict.fromkeys(("noise", "scores"), Field((levels, models)))
        state |= dict.fromkeys(("standing", "latest_trust"), Field((models,), 1))
        pending = {"forecasts": Field((models, *nodes), np.nan)}
        return Part("combiner", "learners.combiner.Combiner", constants, state, pending)

    def _equal_rows(self) -> Part:
        state = {"mse": Field((self.nodes,), warm=0), "rows": Field((self.nodes,), warm=1)}
        return Part("errors", "learners.equal_rows.EqualRows", {"forgetting": self._settings.forgetting}, state)

    def _guard(self) -> Part:
        nodes, alike = (self.nodes,), structural_variances(self._hierarchy)
        constants = {
            "forgetting": self._forgetting(_MEMORY),
            "largest_surprise": 4,
            "largest_node_error": 30,
            "patience": 24,
            "changed_decay": 0.7,
            "outlier": 100,
            "recurrence": 4,
            "smallest_surprise": 0.1,
            "size_floor": 0.1,
            "largest_size": 1000,
        }
        state = {
            "mse": Field(nodes, warm=0),
            "size": Field(nodes),
            "rows": Field(nodes, warm=1),
            "node_weights": Field(nodes, warm=0),
            "latest_variances": Field(
                (numbered(3), *nodes), np.array([alike, alike / leaf_counts(self._hierarchy), alike]), warm=0
            ),
            "rows_seen": Field(warm=1),
            "streak": Field(),
            "calm": Field(),
            "peak": Field(),
            "tolerance": Field(initial=1),
        }
        return Part("errors", "learners.guard.Guard", constants, state)

    def _mint(self) -> Part:
        state = dict.fromkeys(("moments", "squared_moments"), Field((self.nodes, self.nodes), warm=1))
        state |= {"rows": Field(warm=1), "squared_rows": Field(warm=2), "data_weight": Field(warm=0)}
        return Part("mint", "learners.mint.Mint", {"forgetting": self._forgetting(_MEMORY)}, state)

    def _learner(self) -> Part:
        settings, prior = self._settings, self._settings.prior
        forgetting = [_LONG_MEMORY, _SHORT_MEMORY] if settings.forgetting == "auto" else [settings.forgetting]
        strength: list[Any] = [1.0 if isinstance(settings.strength, str) else settings.strength] * (1 + settings.tuned)
        grows = [0] * len(strength)  # with the root of the pending forecasts, which repeat each error in many rows
        if settings.strength == "auto" and not isinstance(prior, Prior):
            strength, grows = [30.0, 0.1], [0, 1]
        # A prior of the user's, or the default's fading, keeps inputs far beyond the past harmless.
        is_held = np.diag(np.atleast_2d(prior.precision)).min() > 0 if isinstance(prior, Prior) else settings.tuned
        constants: dict[str, Any] = {"forgetting": forgetting, "strength": strength, "grows": grows}
        constants |= {"idle": 1e-100 if is_held else 1e-12, "largest_imputed": 4}
        if self.sparse_window:
            return Part("learner", "learners.sparse_window.SparseWindow", constants)
        by_input = (numbered(len(forgetting)), self.inputs.unpadded)
        state = {
            "gram": Field((*by_input, self.inputs), warm=1, symmetric=True),
            "cross": Field((*by_input, self.leaves), warm=1),
            "noise": Field((*by_input, self.inputs), warm=2, symmetric=settings.intervals != "plain"),
            "rows": Field(by_input[:1], warm=1),
        }
        if _holds_prior(settings):
            state["inverses"] = Field((self._ridge_systems(constants), self.inputs, self.inputs))
            state["inverses_are"] = Field()
        in_lanes = solves_in_lanes(settings, len(self.inputs.labels))
        kernel = "ridges.Ridges" if in_lanes else "running_ridges.RunningRidges"
        return Part("learner", f"learners.{kernel}", constants, state)

    def _window(self, length: int) -> Part:
        rows = numbered(length)
        state = {"inputs": Field((rows, self.inputs), warm=0), "errors": Field((rows, self.leaves), warm=0)}
        state |= {"weights": Field((rows,), warm=1), "noise": Field((rows,), warm=0), "learned": Field(warm=0)}
        if not self.sparse_window:
            state |= {"input_margins": Field((self.inputs,), warm=1), "error_margins": Field((self.leaves,), warm=1)}
            state["noise_margin"] = Field(warm=1)
        return Part("window", None, state=state)

    def _ridge_systems(self, constants: Mapping[str, Any]) -> Axis:
        table = Candidates(self._settings, constants, self._hierarchy.period, len(self.leaves.labels))
        return numbered(table.ridge_systems)

    def _prior(self, learner: Mapping[str, Any]) -> Part:
        constants = {"most_rows": 64, "share_of_rows": 0.25, "variance_factor": 30, "strength_factor": 1.4}
        state = {"variances": Field((self.nodes,)), "powers": Field((self.inputs,)), "age": Field()}
        state["strengths"] = Field((self._ridge_systems(learner),))
        return Part("prior", None, constants, state)

    def _stack(self) -> Part:
        each = (self.candidates,)
        projects = len(self.candidates.labels) > 2
        prior = np.array([1, 0.1, 1, 0.25] if projects else [1, 1])
        constants = {
            "prior": prior.tolist(),
            "forgetting": _LONG_MEMORY,
            "rate": 3,
            "largest_loss": 8,
            "farthest": 4 if projects else _NEVER,
            "farthest_quick": 2 if projects else _NEVER,
            "lowest_score": -30,
        }
        state = {
            "gram": Field(each * 2, warm=1),
            "scores": Field(each),
            "weights": Field(each, prior / prior.sum()),
            "latest_shares": Field(each, prior / prior.sum()),
        }
        return Part("stack", "learners.stack.Stack", constants, state)

    def _feedback(self) -> Part:
        nodes, summaries = (self.nodes,), Axis(SUMMARIES, len(SUMMARIES))
        constants = {
            "forgetting": 0.999,
            "scale_forgetting": 0.98,
            "recent_gain": 0.15,
            "phase_gain": 0.1,
            "strength": 15,
            "largest_size": 9,
            "largest_change": 2,
            "doubt": 0.7,
            "few_rows": 16,
            "stake": 0.07,
        }
        scalars = ("answered_at", "usual_age", "gram_rows", "paid", "spent", "noise", "overlap", "latest_share")
        state = dict.fromkeys(scalars, Field()) | dict.fromkeys(("mse", "rows", "node_weights"), Field(nodes))
        state |= {"running": Field((numbered(3), *nodes)), "outcome": Field((self.leaves,), np.nan)}
        state["phases"] = Field((numbered(self._settings.season or 1), numbered(2), *nodes))
        state |= {"gram": Field((summaries,) * 2), "cross": Field((summaries,)), "coefficients": Field((summaries,))}
        pending = {"reconciled": Field((self.leaves,)), "summaries": Field((summaries, *nodes))}
        pending |= {"proposal": Field(nodes), "age": Field()}
        return Part("feedback", "learners.feedback.Feedback", constants, state, pending)

    def _correlation(self) -> Part:
        constants = {"forgetting": self._forgetting(_SHORT_MEMORY), "scale_gain": 0.05, "largest_residual": 6}
        state = {"products": Field((self.leaves.unpadded, self.leaves), warm=1), "scale": Field((self.leaves,), warm=0)}
        return Part("correlation", "calibrators.correlation.Correlation", constants, state)

    def _plain(self) -> Part:
        """Every calibrator has each node's `variance`, and the `rows` that it rests on."""
        state = {"variance": Field((self.nodes,), warm=0), "rows": Field((self.nodes,), warm=1)}
        reader = Reader(len(self.nodes.labels), self._settings.nonnegative)
        constants = {"forgetting": self._forgetting(_SHORT_MEMORY)}
        return Part("calibrator", "calibrators.plain.Plain", constants, state, reader=reader)

    def _conformal(self) -> Part:
        hierarchy, nodes, season = self._hierarchy, (self.nodes,), self._settings.season or 1
        names, series = list(hierarchy.levels), self.leaves.labels[:: hierarchy.period]
        levels, phases = Axis(names, padded(len(names), self._unit)), numbered(season if season > 1 else 0)
        terms, knots = Axis(("recent", "size", "phase", "stated"), 4), Axis(PROBABILITIES, _KNOT_ROW)
        constants = {
            "forgetting": _SHORT_MEMORY,
            "recent_gain": 0.25,
            "phase_gain": 0.03,
            "largest_residual": 20,
            "drift_gain": 0.05,
            "largest_drift": 0.4,
            "catch_up": 0.9,
            "ratio_floor": 0.1,
            "largest_ratio": 50,
            "largest_phase": 5,
            "few_rows": 0.5,
            "pooled_rows": 10,
            "first_terms": [0.15, 0.6, 0.6, 0.6],
            "term_gain": 2,
            "term_forgetting": 0.9997,
            "term_information": 50,
            "largest_miss": 6,
            "largest_power": 1.2,
            "largest_share": 0.95,
            "first_step": 0.04,
            "step_rows": 10,
            "least_step": 0.004,
            "margin": 0.25,
            "shortfall_margin": 5,
            "few_nodes": 8,
            "largest_square": 400,
            "largest_moment_weight": 2,
            "outlier_weight": 0.1,
        }
        state = dict.fromkeys(("usual", "recent", "variance"), Field(nodes, warm=0))
        state |= {"rows": Field(nodes, warm=1), "size": Field(nodes), "drift": Field(nodes), "sign": Field(nodes)}
        state |= {"phases": Field((phases, *nodes), 1), "phase_rows": Field((phases,))}
        state |= {"gap_ratio": Field(nodes, 1), "gap_rows": Field()}
        state |= {"terms": Field((terms,), np.array(constants["first_terms"])), "information": Field((terms,))}
        state["knots"] = Field((levels.unpadded, knots), np.array([t4_quantile(p) for p in PROBABILITIES]), warm=0)
        state |= {"shortfall": Field((levels,)), "series_sign": Field((Axis(series, padded(len(series), self._unit)),))}
        state["widening"] = state["moment_weight"] = Field((levels,), 1, warm=0)
        state |= {"second_moment": Field((levels,), 2, warm=0), "knot_rows": Field((levels,), warm=1)}
        pending = {"issued_size": Field(nodes), "issued_recent": Field(nodes), "issued_scale": Field(nodes, np.nan)}
        if self._stated:
            pending["issued_stated"] = Field((numbered(2), *nodes), np.nan)

        def tables() -> dict[str, Any]:
            level, p = hierarchy.level_index[hierarchy.positions], np.array(PROBABILITIES)
            shares, padding = np.zeros(self.nodes.width), (0, 2 * _KNOT_ROW - len(p))
            shares[self.nodes.places] = 1 / np.bincount(level)[level]
            return {
                "level_shares": shares,
                "probabilities": np.pad(p, padding),
                "steps": np.pad(1 / np.sqrt(p * (1 - p)), padding),
                "subtracts": (hierarchy.aggregation_matrix < 0).sum(axis=1).astype(float),
            }

        reader = KnotReader(hierarchy.level_index, self._settings.nonnegative)
        return Part("calibrator", "calibrators.conformal.Conformal", constants, state, pending, tables, reader)


CALIBRATORS: dict[str, Callable[[Schema], Part]] = {"calibrated": Schema._conformal, "plain": Schema._plain}
