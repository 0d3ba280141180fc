"""Accuracy by level, summaries of scores, drift, and comparison of runs."""
