"""Stages that say how far off the means may be."""
