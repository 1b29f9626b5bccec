"""`roboshard demo`: from a simulated robot to streamed batches, with no download."""
