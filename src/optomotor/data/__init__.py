"""Files in, arrays out: images, their classes and their boxes. Nothing here imports JAX."""
