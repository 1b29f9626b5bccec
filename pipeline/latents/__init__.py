"""The latent layer: Wan VAE latents of clips or whole episodes, and umT5 embeddings of their instructions."""
