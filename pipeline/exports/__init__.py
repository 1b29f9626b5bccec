"""`roboshard export`, which writes a dataset version in the format of another training codebase."""
