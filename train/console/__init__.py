"""`roboshard console`: look at the data, start a run and watch it, in a browser."""
