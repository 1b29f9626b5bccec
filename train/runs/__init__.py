"""A run is one training job, by imitation or by PPO. This package reads and writes the folder in which it is kept.

`folder.py` knows the folder's layout, `records.py` its JSON files, `checkpoints.py` the saved models, and `metrics.py`
and `trackers.py` the logged metrics. `session.py` sets the folder up for training, and `stopping.py` notices a stop.
"""
