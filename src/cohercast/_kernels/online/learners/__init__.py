"""Stages that decide the leaves' corrections."""
