"""A build's second stage, which decides everything before a shard is written. Start at `make_plan` in planner.py.

It chooses each episode's split, measures the statistics, fixes the picture sizes, and assigns the steps to shards.
"""
