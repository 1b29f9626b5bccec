"""Defines the bytes of a store, for both the pipeline that writes them and the loaders that read them.

A store holds versions of a dataset. A version is a manifest (manifest.py) that lists tar shards, with one sample for
each recorded step, and NumPy tables (tables.py) that index those shards. docs/reference/format.md is the specification.
"""
