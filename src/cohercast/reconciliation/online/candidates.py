"""The linear systems that a learner solves at each tick, and the candidates that they give."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cohercast._checks import Floats
from cohercast.reconciliation.online.settings import Prior, Settings

PAST_ERRORS, TOP_DOWN, SIZE_AWARE = range(3)  # the sets of variances, as in _kernels/online/stage.pxd
NAMES = ("steady ridge", "quick ridge", "top-down projection", "size-aware projection")
# `factor` is the forgetting factor whose K, L and H the system uses, or -1 for a projection.
_SYSTEM = np.dtype(
    [("factor", "i"), ("variances", "i"), ("candidate", "i"), ("grows", "i"), ("share", "d")], align=True
)


def candidate_count(settings: Settings) -> int:
    """Explicit settings give one ridge. A prior in the data's own units leaves no room for projections."""
    return 1 if not settings.tuned else 2 if isinstance(settings.prior, Prior) else 4


class Candidates:
    """A candidate is one system, unless a temporal hierarchy's leaves have different strengths.

    Attributes
    ----------
    systems : array of (factor, variances, candidate, whether its strength grows, share of the leaves)
    ridges, ridge_systems : how many of the candidates, and of the systems, are ridges; those come first
    strengths : array of shape (horizons, systems)
    leaf_choice : array of shape (systems, leaves), 1 where a leaf takes that system's correction; or None for all
    """

    def __init__(self, settings: Settings, constants: Mapping[str, Any], period: int, leaves: int) -> None:
        self.count, self.mint = candidate_count(settings), settings.strength == "mint"
        self.forgetting = np.array(constants["forgetting"], float)
        self.idle, self.largest_imputed = constants["idle"], constants["largest_imputed"]
        self._update_every = settings.update_every
        systems, strengths, choices = [], [], []
        for candidate in range(self.count):
            is_ridge = candidate < len(constants["strength"])
            factor = min(candidate, len(self.forgetting) - 1) if is_ridge else -1
            variances = PAST_ERRORS if is_ridge else candidate - 1
            given = np.array(constants["strength"][candidate] if is_ridge else 1.0)
            grows = is_ridge and bool(constants["grows"][candidate])
            by_tick = given if period > 1 and given.ndim else np.zeros(period)
            for strength in np.unique(by_tick):
                choices.append(by_tick == strength)
                systems.append((factor, variances, candidate, grows, choices[-1].mean()))
                strengths.append(np.broadcast_to(strength if by_tick is given else given, len(settings.horizons)))
        self.systems, self.strengths = np.array(systems, _SYSTEM), np.array(strengths, float).T
        self.ridges, self.ridge_systems = len(constants["strength"]), int((self.systems["factor"] >= 0).sum())
        self.leaf_choice: Floats | None = None
        if len(systems) > self.count:
            self.leaf_choice = np.tile(np.array(choices, float), leaves // period)

    def strengths_at(self, horizon: int, pending: float) -> Floats:
        return np.asarray(self.strengths[horizon] * max(pending / self._update_every, 1) ** (self.systems["grows"] / 2))
