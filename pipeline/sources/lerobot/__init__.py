"""Reads LeRobot datasets of versions 2.0, 2.1 and 3.0, without the `lerobot` package. Start at source.py.

A dataset has three folders:

- meta/ has info.json, a *record* (a line or a table row of metadata) for each episode, and the list of tasks.
- data/ has parquet files with one *row* for each step.
- videos/ has each camera's videos, unless the pictures are in the rows.

In version 2 each episode has files of its own. In version 3 many episodes share each file.
"""
