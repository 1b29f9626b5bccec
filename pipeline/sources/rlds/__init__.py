"""Reads RLDS datasets, such as those of Open X-Embodiment, without TensorFlow. Start at source.py.

A dataset has features.json (its schema), dataset_info.json (its splits and files), and files of *records*. Each record
is one whole episode, serialized as a tf.train.Example.
"""
