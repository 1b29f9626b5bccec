"""A build's third stage, which decodes the pictures and writes the shards.

sharding.py runs in the driver and hands out one task for each shard. writer.py is what a worker does with such a task.
"""
