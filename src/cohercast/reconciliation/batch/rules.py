"""What all batch methods share: a `Method` says what it needs, and fitting it gives a `Rule`."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cohercast._checks import Floats, Integers, first_index
from cohercast.hierarchy import Hierarchy
from cohercast.hierarchy.structure import Name
from cohercast.reconciliation.absent import Flags
from cohercast.reconciliation.batch.bounds import Bounds
from cohercast.reconciliation.covariance import Covariance, sample_covariance
from cohercast.reconciliation.residuals import Residuals

_BLOCK_VALUES = 2**20


def blocks(rows: int, width: int, fewest: int = 64) -> list[slice]:
    """Runs of rows that keep temporary arrays small."""
    if rows * width <= _BLOCK_VALUES:
        return [slice(None)]
    step = max(fewest, _BLOCK_VALUES // width)
    return [slice(first, first + step) for first in range(0, rows, step)]


class MethodOptions(NamedTuple):
    center: bool
    nonnegative: bool
    fixed: Integers
    proportions: str
    level: Name | None
    bounds: Bounds | None


class Method(ABC):
    """A batch method, set up for one hierarchy.

    Attributes
    ----------
    inputs : tuple of "residuals" or "history"
        What its means depend on, besides the base forecasts. Intervals always need residuals.
    reads : array of int, or None for all
        The nodes whose base forecasts and residuals it uses. The others' may be NaN.
    projects : bool
        Whether it is least squares, which can hold nodes fixed or within bounds, and do without some forecasts.
    """

    inputs: tuple[str, ...] = ()
    reads: Integers | None = None
    projects = False
    uses_correlations = False

    def __init__(self, name: str, hierarchy: Hierarchy, options: MethodOptions) -> None:
        self.name, self.hierarchy, self.options = name, hierarchy, options
        if not self.projects and (len(options.fixed) or options.bounds is not None):
            held = "fixed" if len(options.fixed) else "within bounds"
            raise ValueError(f"{name} cannot hold nodes {held}; use a least-squares method such as wls_struct")

    @cached_property
    def unread(self) -> Flags:
        unread = np.ones(len(self.hierarchy.nodes), bool)
        unread[slice(None) if self.reads is None else self.reads] = False
        return unread

    def first_lacking(self, absent: Flags) -> tuple[int, int, str] | None:
        """The first row and node of (rows, nodes) whose forecast is absent but needed, and why it is needed."""
        if not (lacking := absent & ~self.unread).any():
            return None
        row, node = first_index(lacking)
        return row, node, f"which {self.name} needs"

    @abstractmethod
    def fit(self, residuals: Residuals | None, history: Any) -> Rule: ...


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

    def without(self, absent: Flags | None) -> Rule:
        """The rule for rows that lack forecasts of these nodes."""
        return self

    def leaf_errors(self, errors: Floats, base: Floats) -> Floats:
        """The reconciled leaves' errors, from (draws, 1 or rows of base, ...) errors; by default those themselves."""
        return errors

    def lasting_error(self) -> Floats | float:
        """The part of each node's error that is known already, and so does not grow with the horizon."""
        return 0.0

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
    def __init__(self, name: str, hierarchy: Hierarchy, options: MethodOptions) -> None:
        super().__init__(name, hierarchy, options)
        self.reads = hierarchy.leaf_positions

    def fit(self, residuals: Residuals | None, history: Any) -> Rule:
        return OwnLeaves(self, residuals)


class OwnLeaves(SingleLevel):
    def leaves(self, base: Floats) -> Floats:
        return base.take(self.hierarchy.leaf_positions, axis=1)

    def reconcile(self, base: Floats) -> Floats:
        return self.hierarchy._from_leaves_of(self.bounded(base))

    def past_errors(self, residuals: Residuals) -> Floats:
        return self.leaves(residuals.rows)
