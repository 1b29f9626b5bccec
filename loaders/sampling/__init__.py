"""Decides which sample is at each position of an epoch, and which rank and worker take it.

The order is a pure function of the epoch and the position. So there is no shuffle buffer, every process computes its
own samples, and a checkpoint needs to hold only those two numbers.
"""
