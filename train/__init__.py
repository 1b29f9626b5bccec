"""Policies, their trainer, and the task that they are scored in."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from train.api import fit
    from train.inference import load_policy
    from train.policies.base import Policy

__all__ = ["Policy", "fit", "load_policy"]

# Loaded on first use, so that `roboshard --help` needs no torch.
_MODULES = {"Policy": "policies.base", "fit": "api", "load_policy": "inference"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'train' has no attribute {name!r}")
    return getattr(import_module(f"train.{_MODULES[name]}"), name)
