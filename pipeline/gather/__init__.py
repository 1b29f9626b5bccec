"""From the sources to one list of episodes: numbered on, matched by name, without duplicates, and edited."""
