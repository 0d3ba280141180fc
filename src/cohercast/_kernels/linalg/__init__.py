"""Vectors and factorisations."""
