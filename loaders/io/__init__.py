"""Reads byte ranges of shards from a file system, an object store or the disk cache, and verifies their checksums."""
