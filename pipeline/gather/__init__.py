"""A build's first stage, which turns its sources into one list of good episodes. Start at `gather` in episodes.py.

Each source is scanned and its episodes are numbered. The sources' cameras and dimensions are matched by name,
duplicates are looked for, and the user's edits are applied.
"""
