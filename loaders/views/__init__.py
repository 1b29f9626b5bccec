"""Decides, before any shard is read, which steps are samples and what each sample holds.

A `View` (view.py) is one dataset version with the loader's options applied. A `Mixture` (mixture.py) brings one or
more views to a common batch shape. The loaders call `open_mixture`, so start reading there.
"""
