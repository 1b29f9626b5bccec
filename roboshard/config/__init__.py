"""Reading what users configure: single settings, the training YAML, and CSV tables of episodes."""
