"""Online and batch reconciliation, their predictive distributions, and saved state."""
