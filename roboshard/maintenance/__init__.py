"""The commands that look at a store or change it, without building anything.

A store is a folder or a bucket. Each version in it is a manifest, `versions/ID.json`, which lists shards and tables by
their hashes, so versions share the files that they have in common. A tag is a name for a version.
"""
