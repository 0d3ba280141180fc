"""The one rule that says what each column is for."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from cohercast.predictability.results import SOLE_MODEL

ID, TIME, CUTOFF, TARGET, NODE = "unique_id", "ds", "cutoff", "y", "node"
GAPS = ("", "-", ".", "na", "n/a", "#n/a", "nan", "null", "none")  # as text, in lower case

# Columns of whole numbers under these names count rows, folds, horizons or the calendar.
COUNTER = re.compile(
    r"h|(?i:horizon|lead|step|fold|window|split|cv|index|row|rownames|level(_\d+)?|node|\.rep|(.*[._ ])?id"
    r"|year|quarter|month|week|day|hour|minute|weekday|dow|day_?of_?(week|month|year)|week_?of_?year)"
)
SAVED_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__|\.\.\.\d+")

_PERCENT, _SHARE = r"(?P<percent>\d\d?(\.\d+)?)", r"(?P<share>0\.\d+)"
_MODEL = r"((?P<model>.+)[-_ ])?"
_BOUNDS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_MODEL}(?P<side>lo|hi|lower|upper)[-_ .]?{_PERCENT}%?",
        rf"{_MODEL}{_PERCENT}%[-_ .](?P<side>lower|upper)",
        rf"{_MODEL}q-{_PERCENT}",
        rf"{_MODEL}(q|ql|quantile)_?{_SHARE}",
    )
]
# These may as well name models or quarters, so they are quantiles only in the company of others.
_IN_COMPANY = [re.compile(p, re.IGNORECASE) for p in (rf"{_MODEL}[qp]{_PERCENT}", _SHARE, rf"{_MODEL}median")]
_DETAIL = re.compile(r"(.+)[-_](lower|upper|lo|hi|loc|scale|df|sd|std|se|sigma|variance|sample-\d+)")
_POINT = re.compile(r"\.?mean|point[ ._]forecast|forecast|predictions?|yhat", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+|(?P<fraction>\d*[.,]\d+))(e[-+]?\d+)?")
_SPREADSHEET_ERROR = re.compile(r"#(div/0!|value!|ref!|num!|name\?|null!|spill!|calc!|#+)|err:\d+")


class ModelColumns(NamedTuple):
    name: str
    point: Any  # the column of its mean, or else of its median
    quantiles: dict[float, Any]  # their columns


class Roles:
    """Groups the columns of forecasts into models.

    Attributes
    ----------
    models : dict
        By the column of their point forecasts.
    orphan_quantiles : list
        Columns of quantiles whose model has neither a mean nor a median.
    """

    def __init__(self, columns: Sequence[Any]) -> None:
        families = _families(columns)
        bounds = {column for family in families.values() for column in family.values()}
        points = {str(column): column for column in columns if column not in bounds and not is_bound(column)}
        details = [name for name in points if (found := _DETAIL.fullmatch(name)) and found[1] in (*points, *families)]
        points = {name: column for name, column in points.items() if name not in details}
        models = {column: ModelColumns(name, column, {}) for name, column in points.items()}
        self.orphan_quantiles: list[Any] = []
        self._asked: dict[Any, ModelColumns] = {}
        for stem, family in families.items():
            own = [stem, f"{stem}-mean", f"{stem}_mean"] if stem else _unnamed_owner(points, families)
            median = family.get(0.5)
            if mean := next((name for name in own if name in points), None):
                models[points[mean]] = self._asked[stem] = ModelColumns(mean, points[mean], family)
            elif median is not None:
                name = str(median) if str(median).endswith("median") else stem or SOLE_MODEL
                models[median] = self._asked[stem or SOLE_MODEL] = ModelColumns(name, median, family)
            else:
                self.orphan_quantiles += family.values()
                self._asked[stem] = ModelColumns(stem, stem, family)
            if median is not None:
                self._asked[median] = models.get(median) or ModelColumns(str(median), median, family)
        self.models = {column: models[column] for column in columns if column in models}

    def model(self, name: Any) -> ModelColumns:
        """By its name, or by any column that is to serve as its point forecast."""
        return self.models.get(name) or self._asked.get(name) or ModelColumns(str(name), name, {})


def is_bound(column: Any) -> bool:
    """Whether the name alone says so."""
    return any((found := pattern.fullmatch(str(column))) and found["model"] for pattern in _BOUNDS)


def are_forecasts(cells: Iterable[str], vary: Callable[[], bool]) -> bool:
    """Whether text is meant as numbers. A code, such as a shop's, is whole and does not `vary` within a series."""
    texts = {cell.strip().lower() for cell in cells}.difference(GAPS)
    if any(map(_SPREADSHEET_ERROR.fullmatch, texts)):
        return True
    numbers = list(filter(None, map(_NUMBER.fullmatch, texts)))
    every, fractions = 0 < len(numbers) == len(texts), any(number["fraction"] for number in numbers)
    return (every and fractions) or ((every or fractions) and vary())


def _families(columns: Sequence[Any]) -> dict[str, dict[float, Any]]:
    """Each model's columns of quantiles; under "" those that name no model."""
    families: dict[str, dict[float, Any]] = defaultdict(dict)
    possible: dict[str, dict[float, Any]] = defaultdict(dict)
    for column in columns:
        for pattern in (*_BOUNDS, *_IN_COMPANY):
            if (found := pattern.fullmatch(str(column))) and 0 < (level := _probability(found.groupdict())) < 1:
                family = (families if pattern in _BOUNDS else possible)[found.groupdict().get("model") or ""]
                family.setdefault(level, column)
                break
    for stem, family in possible.items():
        levels = {*family, *families.get(stem, ())}
        if len(levels) > 1 and any(round(1 - level, 12) in levels for level in family):
            families[stem] = family | families[stem]
    return dict(families)


def _probability(parts: dict[str, Any]) -> float:
    level = float(parts["percent"]) / 100 if "percent" in parts else float(parts.get("share", 0.5))
    if "side" in parts:
        level = 0.5 + (-level if parts["side"].lower().startswith("lo") else level) / 2
    return round(level, 12)


def _unnamed_owner(points: Iterable[str], families: Iterable[str]) -> list[str]:
    """Of quantiles that name no model: a column such as ``mean``, or the only model without quantiles of its own."""
    free = [name for name in points if name not in families]
    return [name for name in free if _POINT.fullmatch(name)] or (free if len(free) == 1 else [])
