"""`roboshard doctor`: what is wrong or odd in a dataset, found without building it."""
