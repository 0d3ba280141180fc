"""Reconciliation with weights that are fitted once."""
