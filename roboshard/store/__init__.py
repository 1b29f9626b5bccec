"""Reading and publishing the contents of a store.

A store is a folder or a bucket prefix that holds any number of immutable versions of one dataset. Start at `store.py`,
which finds and publishes versions, and at `version.py`, which reads one. `storage/` does all file access. The other
modules each keep one kind of record beside the versions, or derive facts from them.
"""

from roboshard.store.store import LATEST, Store, check_tag, is_tag, load_version, split_reference

__all__ = ["LATEST", "Store", "check_tag", "is_tag", "load_version", "split_reference"]
