"""Lets a package export names whose modules are imported only on first use, so that unused extras need no install."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def lazy_names(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a function for a package to set as its module-level `__getattr__`.

    Args:
        package: The package's `__name__`.
        modules: For each exported name, the module that defines it, relative to the package, such as ".loaders".
    """

    def import_name(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(modules[name], package), name)

    return import_name
