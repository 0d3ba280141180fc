"""Graphs, summing matrices and temporal blocks."""

from cohercast.hierarchy.core import Hierarchy

__all__ = ["Hierarchy"]
