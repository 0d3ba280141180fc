"""Fits on more and more rows, each in a time that does not grow with the rows before."""

import numpy as np
from scipy.linalg.lapack import dpstrf

from cohercast._checks import DENSE_LIMIT, Floats
from cohercast.reconciliation.batch.proportions import ShareSums, Split
from cohercast.reconciliation.batch.reconciler import BatchReconciler
from cohercast.reconciliation.batch.rules import Method
from cohercast.reconciliation.residuals import Residuals

_FEW_VALUES = 2**15  # up to here, fitting anew is as fast


class Refits:
    """Reconcilers for means alone, from runs of rows. A run that extends the one before reads only its new rows."""

    def __init__(self, method: Method, past: Floats) -> None:
        """`past` is the method's one input, (rows, nodes): its residuals or its history."""
        self._method, self._past, self._known = method, past, slice(-1, -1)
        self._sums: ShareSums | Moments | None = None

    def on(self, known: slice) -> BatchReconciler:
        method, rows = self._method, self._past[known]
        extends = known.start == self._known.start and known.stop >= self._known.stop
        sums = self._sums if extends else None
        new, self._known, self._sums = rows if sums is None else self._past[self._known.stop : known.stop], known, None
        if isinstance(method, Split):
            self._sums = method.share_sums(new, sums if isinstance(sums, ShareSums) else None)
            return BatchReconciler(method, None, self._sums)
        nodes = rows.shape[1]
        is_wide = method.uses_correlations and (len(rows) < 4 * nodes or 8 * (3 * nodes) ** 2 > DENSE_LIMIT)
        if not extends or rows.size <= _FEW_VALUES or is_wide:
            return BatchReconciler(method, rows, None)
        self._sums = sums if isinstance(sums, Moments) else Moments(method, nodes)
        self._sums.add(new)
        return BatchReconciler(method, self._sums.residuals(), None)


class Moments:
    """Sums of products of e^2, e and 1 where a residual e is known. Any centring is a combination of those."""

    def __init__(self, method: Method, nodes: int) -> None:
        self._center, self._terms = method.options.center, 2 + method.options.center
        self._rows, self._sums, self._origin = 0, np.zeros((3, nodes)), np.zeros(nodes)
        self._products = np.zeros((self._terms * nodes,) * 2) if method.uses_correlations else None

    def add(self, rows: Floats) -> None:
        known = ~np.isnan(rows)
        if self._center and not self._sums[2].all():  # sums about a value near the mean do not cancel
            means = rows.sum(axis=0, where=known) / np.maximum(known.sum(axis=0), 1)
            self._origin = np.where(self._sums[2] > 0, self._origin, means)
        errors = np.where(known, rows - self._origin, 0)
        terms = np.concatenate([errors**2, errors, known], axis=1)
        self._rows += int(np.count_nonzero(known.any(axis=1)))
        self._sums += terms.sum(axis=0).reshape(3, -1)
        if self._products is not None:
            terms = terms[:, : len(self._products)]
            self._products += np.dot(terms.T, terms)

    def residuals(self) -> Residuals:
        """As `checked_residuals` gives them, but with a root of their products in place of the rows."""
        (squares, sums, counts), divisor = self._sums, self._rows - self._center
        scale = divisor * (counts > self._center) / np.maximum(counts - self._center, 1)
        mean = self._center * sums / np.maximum(counts, 1)
        power = np.maximum(squares - mean * sums, 0) * scale
        summary = Residuals(np.zeros((0, len(sums))), divisor, power / max(divisor, 1), counts * (scale > 0))
        if self._products is None:
            return summary
        unit = np.sqrt(np.divide(scale, power, out=np.zeros(len(power)), where=power > 0))
        blocks = self._products.reshape(self._terms, len(sums), self._terms, len(sums))
        if self._center:
            first, second = np.array([unit, -mean * unit]), np.array([np.ones(len(mean)), -2 * mean, mean**2]) * unit**2
            correlations = np.einsum("ai,aibj,bj->ij", first, blocks[1:, :, 1:], first)
            fourths = np.einsum("ai,aibj,bj->ij", second, blocks, second)
        else:
            pairs = unit * unit[:, None]
            correlations, fourths = blocks[1, :, 1] * pairs, blocks[0, :, 0] * pairs * pairs
        triangle, pivots, rank, _ = dpstrf(correlations)
        root = np.empty((rank, len(sums)))
        root[:, pivots - 1] = np.triu(triangle[:rank])
        pair_sums = np.array([correlations**2, fourths])
        pair_sums.reshape(2, -1)[:, :: len(sums) + 1] = 0
        return summary._replace(rows=root * np.sqrt(power), pairs=(self._rows, pair_sums))
