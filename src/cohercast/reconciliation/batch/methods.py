"""The table of batch methods."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from cohercast._checks import one_of
from cohercast.hierarchy.core import Hierarchy, require_hierarchy, require_nonnegative_weights
from cohercast.hierarchy.structure import Name
from cohercast.reconciliation import covariance
from cohercast.reconciliation.batch.bounds import checked_bounds
from cohercast.reconciliation.batch.least_squares import Estimated, GivenCovariance, Shrunk, Structural, Unshrunk
from cohercast.reconciliation.batch.proportions import RULES, Split
from cohercast.reconciliation.batch.rules import BottomUp, Method, MethodOptions
from cohercast.reconciliation.projection import fixed_positions

METHODS: dict[str, Callable[[str, Hierarchy, MethodOptions], Method]] = {
    "bottom_up": BottomUp,
    "top_down": Split,
    "middle_out": Split,
    "ols": partial(Structural, covariance.identity),
    "wls_struct": partial(Structural, covariance.structural),
    "wls_var": partial(Estimated, covariance.by_node),
    "wls_level": partial(Estimated, covariance.by_level),
    "mint_cov": Unshrunk,
    "mint_shrink": Shrunk,
}


def choose(
    hierarchy: Hierarchy,
    method: str | ArrayLike,
    center: bool = False,
    nonnegative: bool = False,
    fixed: Iterable[Name] | None = None,
    proportions: str = RULES[0],
    level: Name | None = None,
    bounds: Any = None,
) -> Method:
    """A method set up for a hierarchy, before it sees any data. `fit` describes the arguments."""
    require_hierarchy(hierarchy)
    if isinstance(method, str):
        name, set_up = method, METHODS[one_of("method", method, METHODS)]
    else:
        name, set_up = "covariance", partial(GivenCovariance, partial(covariance.from_matrix, method))
    if (level is None) == (name == "middle_out"):
        raise ValueError(f"level= goes with middle_out and no other method; it is one of {list(hierarchy.levels)}")
    if nonnegative:
        require_nonnegative_weights(hierarchy)
    one_of("proportions", proportions, RULES)
    limits = None if bounds is None else checked_bounds(bounds, hierarchy)
    options = MethodOptions(
        bool(center), bool(nonnegative), fixed_positions(fixed, hierarchy), proportions, level, limits
    )
    return set_up(name, hierarchy, options)
