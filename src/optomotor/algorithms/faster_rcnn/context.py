"""The context network: a frozen transformer that sees the whole image, at a lower resolution than the backbone does.

DINOv2 tells what things are far better than a small convolutional network, and costs too much to run at the resolution
that boxes need. So its patch features are resized, and joined to the backbone's middle map as further channels.
"""

import numpy as np
from jaxtyping import Array

from optomotor.nets.backend import Shape
from optomotor.nets.layer import Layer
from optomotor.nets.layers import hash_uniform
from optomotor.nets.pretrained import cut_to_feature_maps
from optomotor.nets.sequential import Sequential

CHANNEL_DROPOUT = 0.3
CONTEXT_LEVEL = 1
"""The level of the feature pyramid whose map the context is joined to."""


def build_context(transformer: Sequential, frame: Shape, size: Shape, cells: Shape) -> Sequential:
    """It shrinks an image of `frame` to `size`, and gives a map with the rows and columns of `cells`."""
    shrinking = Sequential(({},), (Layer("resize", rows=size[0], grid=size[1]),), frame)
    stretching = Layer("resize", rows=cells[0], grid=cells[1])
    patches = cut_to_feature_maps(transformer, shrinking.shapes[-1])
    return (shrinking + patches).extend([stretching], np.random.default_rng(0)).as_pretrained()


def drop_channels(maps: Array, seed: Array) -> Array:
    """An image's context is computed only once, so in training this keeps the heads from learning it by heart."""
    is_kept = hash_uniform(seed, (len(maps), 1, 1, maps.shape[3]), 1) >= CHANNEL_DROPOUT
    return maps * (is_kept / np.float32(1 - CHANNEL_DROPOUT))


def transformer_of(context: Sequential) -> Sequential:
    return context[1:]


def without_stretching(context: Sequential) -> Sequential:
    """Give the layers up to the transformer's own grid of patches."""
    return context[:-1]
