"""The pipeline, which turns robot datasets into versions in a store. Start at build.py, and then read stages.py."""

from roboshard.pipeline.build import build
from roboshard.pipeline.from_config import build_datasets
from roboshard.pipeline.outcome import Built, Estimate

__all__ = ["Built", "Estimate", "build", "build_datasets"]
