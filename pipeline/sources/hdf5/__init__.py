"""Reads datasets of HDF5 files. Start at source.py.

robomimic, LIBERO and Isaac Lab put many episodes ("demos") in one file. ALOHA and ACT write a file for each episode.
"""
