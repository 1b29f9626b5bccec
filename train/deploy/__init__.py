"""Everything that uses a trained policy.

`inference.py` runs it on a robot's raw observations, and `server.py` does so over a websocket. `evaluation.py` scores
it in a simulator, and `offline.py` and `plots.py` on recorded data. `export.py` converts it for LeRobot, and
`recording.py` writes simulated episodes as a dataset.
"""
