"""Online forecast reconciliation and predictability-aligned scoring."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from cohercast._forks import imported
from cohercast._lazy import on_first_use

if TYPE_CHECKING:
    from cohercast import frames as frames
    from cohercast import report as report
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
    _public, __dir__ = on_first_use(
        globals(),
        {
            "_tables": ("Table",),
            "evaluation.accuracy": ("coverage", "evaluate", "rrmse_by_horizon"),
            "evaluation.drift": ("drift",),
            "evaluation.gate": ("Comparison", "compare"),
            "evaluation.ranking": ("Leaderboard", "leaderboard"),
            "evaluation.summary": ("Summary",),
            "hierarchy": ("Hierarchy",),
            "predictability.bands": ("Bands",),
            "predictability.extensions": ("RandomFourierFeatures", "score_multivariate", "score_nonlinear"),
            "predictability.reference": ("reference_error",),
            "predictability.results": ("CrossSpectra", "ModelScores", "Scores"),
            "predictability.scoring": ("scan", "score", "welch"),
            "reconciliation.batch.forecast": ("BatchForecast",),
            "reconciliation.batch.reconciler": ("BatchReconciler", "fit", "reconcile"),
            "reconciliation.forecast": ("Forecast",),
            "reconciliation.online.reconciler": ("OnlineReconciler",),
            "reconciliation.online.settings": ("Prior",),
            "reconciliation.online.weights": ("Tuning", "Weights"),
        },
    )

    def __getattr__(name: str) -> Any:
        if name in ("frames", "report"):
            return imported(f"cohercast.{name}")
        if name == "__version__":
            return imported("importlib.metadata").version("cohercast")
        return _public(name)
