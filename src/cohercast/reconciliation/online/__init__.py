"""Reconciliation that learns as outcomes arrive."""
