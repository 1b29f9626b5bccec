"""`roboshard demo`: from a simulated robot to a trained policy, with no download."""
