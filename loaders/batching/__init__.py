"""Turns samples into batches: plans their reads, looks up their numbers, augments them and copies them to a device.

Start at `assemble.py` for the workers' half, and at `delivery.py` for the training process's.
"""
