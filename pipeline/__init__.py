"""Writes stores from robot datasets."""

from pipeline.api import build
from pipeline.outcome import Built, Estimate

__all__ = ["Built", "Estimate", "build"]
