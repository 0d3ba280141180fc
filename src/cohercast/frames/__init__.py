"""pandas, Polars and Arrow tables in Nixtla's long form. This layer only aligns; the array API gives the numbers."""

from cohercast._tables import optional

optional("pyarrow", "frames")

from cohercast.frames.accuracy import evaluate  # noqa: E402
from cohercast.frames.aggregation import aggregate, aggregate_time  # noqa: E402
from cohercast.frames.batch import reconcile  # noqa: E402
from cohercast.frames.hierarchies import hierarchy  # noqa: E402
from cohercast.frames.live import Reconciler  # noqa: E402
from cohercast.frames.online import reconcile_online  # noqa: E402
from cohercast.frames.scoring import score, summarize  # noqa: E402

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
