"""Writes stores from robot datasets."""

from pipeline.api import build, build_datasets
from pipeline.outcome import Built, Estimate

__all__ = ["Built", "Estimate", "build", "build_datasets"]
