"""The store: versions of a dataset, each named by the hash of its content."""

from roboshard.errors import ConfigError, DamagedError, RoboshardError, SourceError, StorageError, StoreError

__all__ = ["ConfigError", "DamagedError", "RoboshardError", "SourceError", "StorageError", "StoreError"]
