"""Online forecast reconciliation and predictability-aligned scoring."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cohercast._tables import Table
from cohercast.evaluation.accuracy import coverage, evaluate, rrmse_by_horizon
from cohercast.evaluation.drift import drift
from cohercast.evaluation.gate import Comparison, compare
from cohercast.evaluation.ranking import Leaderboard, leaderboard
from cohercast.evaluation.summary import Summary
from cohercast.hierarchy import Hierarchy
from cohercast.predictability.bands import Bands
from cohercast.predictability.extensions import RandomFourierFeatures, score_multivariate, score_nonlinear
from cohercast.predictability.reference import reference_error
from cohercast.predictability.results import CrossSpectra, ModelScores, Scores
from cohercast.predictability.scoring import scan, score, welch
from cohercast.reconciliation.batch.forecast import BatchForecast
from cohercast.reconciliation.batch.reconciler import BatchReconciler, fit, reconcile
from cohercast.reconciliation.forecast import Forecast
from cohercast.reconciliation.online.reconciler import OnlineReconciler
from cohercast.reconciliation.online.settings import Prior
from cohercast.reconciliation.online.weights import Tuning, Weights

if TYPE_CHECKING:
    from cohercast import frames as frames
    from cohercast import report as report

    __version__: str

__all__ = [
    "Bands",
    "BatchForecast",
    "BatchReconciler",
    "Comparison",
    "CrossSpectra",
    "Forecast",
    "Hierarchy",
    "Leaderboard",
    "ModelScores",
    "OnlineReconciler",
    "Prior",
    "RandomFourierFeatures",
    "Scores",
    "Summary",
    "Table",
    "Tuning",
    "Weights",
    "compare",
    "coverage",
    "drift",
    "evaluate",
    "fit",
    "get_include",
    "leaderboard",
    "reconcile",
    "reference_error",
    "rrmse_by_horizon",
    "scan",
    "score",
    "score_multivariate",
    "score_nonlinear",
    "welch",
]


def get_include() -> str:
    """The folder to give Cython as an include path, to cimport from `cohercast.embed`."""
    return str(Path(__file__).parent.parent)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """What is slow to import, or needs an extra, loads on first use."""
        if name in ("frames", "report"):
            return import_module(f"cohercast.{name}")
        if name == "__version__":
            return import_module("importlib.metadata").version("cohercast")
        raise AttributeError(f"module 'cohercast' has no attribute {name!r}")
