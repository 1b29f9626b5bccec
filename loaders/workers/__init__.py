"""The worker processes that fill batches in shared memory, ahead of the training loop."""
