"""Feeds a store to trainers other than roboshard's own: LeRobot, openpi, and those that call `build_dataloader`."""
