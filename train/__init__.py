"""Policies, and the task that they are scored in."""
