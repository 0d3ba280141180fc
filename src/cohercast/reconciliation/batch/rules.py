"""What all batch methods share: a `Method` says what it needs, and fitting it gives a `Rule`."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cohercast._checks import Floats, Integers
from cohercast.hierarchy import Hierarchy
from cohercast.hierarchy.structure import Name
from cohercast.reconciliation.covariance import Covariance, sample_covariance
from cohercast.reconciliation.residuals import Residuals

Flags: TypeAlias = NDArray[np.bool_]
_BLOCK_VALUES = 2**20


def blocks(rows: int, width: int, fewest: int = 64) -> list[slice]:
    """Runs of rows that keep temporary arrays small."""
    if rows * width <= _BLOCK_VALUES:
        return [slice(None)]
    step = max(fewest, _BLOCK_VALUES // width)
    return [slice(first, first + step) for first in range(0, rows, step)]


class Options(NamedTuple):
    center: bool
    nonnegative: bool
    fixed: Integers
    proportions: str
    level: Name | None


class Method(ABC):
    """A batch method, set up for one hierarchy.

    Attributes
    ----------
    inputs : tuple of "residuals" or "history"
        What its means depend on, besides the base forecasts. Intervals always need residuals.
    reads : array of int, or None for all
        The nodes whose base forecasts and residuals it uses. The others' may be NaN.
    """

    inputs: tuple[str, ...] = ()
    reads: Integers | None = None
    holds_nodes_fixed = False

    def __init__(self, name: str, hierarchy: Hierarchy, options: Options) -> None:
        self.name, self.hierarchy, self.options = name, hierarchy, options
        if len(options.fixed) and not self.holds_nodes_fixed:
            raise ValueError(f"{name} cannot hold nodes fixed; use a least-squares method such as wls_struct")

    @cached_property
    def unread(self) -> Flags:
        unread = np.ones(len(self.hierarchy.nodes), bool)
        unread[slice(None) if self.reads is None else self.reads] = False
        return unread

    @abstractmethod
    def fit(self, residuals: Residuals | None, history: ArrayLike | None) -> "Rule": ...


class Rule(ABC):
    """A fitted method for one horizon.

    Its variances, covariances and samples all come from `errors` through `leaf_errors`, and so agree.
    """

    intensity: float | None = None
    follows_base = False  # whether the errors depend on the base forecasts

    def __init__(self, method: Method, residuals: Residuals | None) -> None:
        self.method, self.hierarchy, self.residuals = method, method.hierarchy, residuals

    @abstractmethod
    def reconcile(self, base: Floats) -> Floats:
        """Coherent forecasts from base forecasts, both (rows, nodes)."""

    @abstractmethod
    def past_errors(self, residuals: Residuals) -> Floats:
        """One row for each of the residuals', in the form that `leaf_errors` takes."""

    def leaf_errors(self, errors: Floats, base: Floats) -> Floats:
        """The reconciled leaves' errors, from (draws, 1 or rows of base, ...) errors; by default those themselves."""
        return errors

    @property
    def has_errors(self) -> bool:
        return self.residuals is not None

    @cached_property
    def errors(self) -> Covariance:
        """The second moments of `past_errors`, which are its factor."""
        if self.residuals is None:
            raise ValueError("intervals and samples need residuals; pass residuals= when reconciling")
        return sample_covariance(self.past_errors(self.residuals), self.residuals.divisor)

    def variances(self, base: Floats) -> Floats:
        """(rows of base, nodes), or one row for all."""
        if not self.follows_base:
            return self.shared_variances
        errors, result = self.errors.compact(), np.empty(base.shape)
        for block in blocks(len(base), errors.factor.size, fewest=1):
            result[block] = self.mean_squares(errors, base[block])
        return result

    @cached_property
    def shared_variances(self) -> Floats:
        return self.mean_squares(self.errors, np.zeros((1, len(self.hierarchy.nodes))))

    def mean_squares(self, errors: Covariance, base: Floats) -> Floats:
        total = np.zeros(base.shape)
        for block in blocks(len(errors.factor), base.size):
            nodes = self.hierarchy.aggregate(self.leaf_errors(errors.factor[block, None], base))
            total += np.einsum("trj,trj->rj", nodes, nodes)
        return total * errors.weight


class SingleLevel(Rule):
    """Makes the leaves from some of the base forecasts, and adds them up."""

    @abstractmethod
    def leaves(self, base: Floats) -> Floats: ...

    def bounded(self, values: Floats) -> Floats:
        return np.maximum(values, 0) if self.method.options.nonnegative else values

    def reconcile(self, base: Floats) -> Floats:
        # Bounded before splitting too, so that the total stays.
        return self.hierarchy.aggregate(self.bounded(self.leaves(self.bounded(base))))


class BottomUp(Method):
    def __init__(self, name: str, hierarchy: Hierarchy, options: Options) -> None:
        super().__init__(name, hierarchy, options)
        self.reads = hierarchy.leaf_positions

    def fit(self, residuals: Residuals | None, history: ArrayLike | None) -> Rule:
        return OwnLeaves(self, residuals)


class OwnLeaves(SingleLevel):
    def leaves(self, base: Floats) -> Floats:
        return base.take(self.hierarchy.leaf_positions, axis=1)

    def past_errors(self, residuals: Residuals) -> Floats:
        return self.leaves(residuals.rows)
