"""Building a version's latent layer, for training video models and world models.

A layer is a second set of shards beside the frames. It holds Wan VAE latents of short clips or of whole episodes, and
may come with umT5 embeddings of the instructions. Start at `layer.py`, which plans the layer and hands out its tasks.
"""
