"""What the tests and the benchmarks share: made-up datasets, servers on loopback, and ways to run roboshard."""
