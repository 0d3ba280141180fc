"""Cython interfaces for engines: cimport `cohercast.embed.reconciler` or `cohercast.embed.scorer`."""
