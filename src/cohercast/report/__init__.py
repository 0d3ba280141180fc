"""Pictures, as matplotlib figures, and self-contained HTML reports."""

from cohercast._tables import optional

optional("matplotlib", "plot")

from cohercast.report.pages import reconciliation_page  # noqa: E402
from cohercast.report.plots import bands, bound, coverage, difficulty, drift, fan, rrmse, weights  # noqa: E402
from cohercast.report.scoring import leaderboard_page, scoring_page  # noqa: E402

__all__ = [
    "bands",
    "bound",
    "coverage",
    "difficulty",
    "drift",
    "fan",
    "leaderboard_page",
    "reconciliation_page",
    "rrmse",
    "scoring_page",
    "weights",
]
