"""Welch spectra, SCP and LUR, scans and extensions."""
