"""Implements `roboshard lerobot`, which writes the folder that LeRobot is given in place of one of its own datasets.

The folder holds LeRobot's `meta/` files and a pointer to a dataset version, and no pictures or steps. The reader in
`integrations/lerobot` follows the pointer. Nothing in this package imports LeRobot.
"""
