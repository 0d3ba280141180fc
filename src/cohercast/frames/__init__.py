"""pandas, Polars and Arrow tables in Nixtla's long form. This layer only aligns; the array API gives the numbers."""

from typing import TYPE_CHECKING

from cohercast._lazy import on_first_use
from cohercast._tables import optional

optional("pyarrow", "frames")

if TYPE_CHECKING:
    from cohercast.frames.accuracy import evaluate
    from cohercast.frames.aggregation import aggregate, aggregate_time
    from cohercast.frames.batch import reconcile
    from cohercast.frames.hierarchies import hierarchy
    from cohercast.frames.live import Reconciler
    from cohercast.frames.online import reconcile_online
    from cohercast.frames.scoring import score, summarize
else:
    __getattr__, __dir__ = on_first_use(
        globals(),
        {
            "accuracy": ("evaluate",),
            "aggregation": ("aggregate", "aggregate_time"),
            "batch": ("reconcile",),
            "hierarchies": ("hierarchy",),
            "live": ("Reconciler",),
            "online": ("reconcile_online",),
            "scoring": ("score", "summarize"),
        },
    )

__all__ = [
    "Reconciler",
    "aggregate",
    "aggregate_time",
    "evaluate",
    "hierarchy",
    "reconcile",
    "reconcile_online",
    "score",
    "summarize",
]
