"""The convolutional encoder under a network that looks at images."""

import math
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from optomotor.nets.layers import Conv, layer_norm
from optomotor.spaces import Leaf

Convolutions = Literal["motion", "small", "nature", "road"]

# Filters, size and stride of each layer: Mnih et al. 2013 and 2015.
LAYERS = {"small": ((16, 8, 4), (32, 4, 2)), "nature": ((32, 8, 4), (64, 4, 2), (64, 3, 1))}
LAYERS["motion"] = LAYERS["road"] = LAYERS["small"]
LARGEST_SIDE = 128
"""Larger images are averaged down to this first."""


def channels_last(x: Array, shape: tuple[int, ...]) -> Array:
    """Images of `shape` as height, width, channels. Stacked frames become channels."""
    lead = x.ndim - len(shape)
    if len(shape) == 2:
        return x[..., None]
    if len(shape) == 4 or shape[0] < shape[2]:
        x = jnp.moveaxis(x, lead, lead + 2)
    return x.reshape(*x.shape[: lead + 2], -1)


class ImageEncoder(eqx.Module):
    """`motion` sees the newest frame and the changes that led to it, and normalises each layer as a whole.

    A moving ball then stands out from a still background, which normalising each pixel would undo.
    `road` takes a driver's view, whose contrast is spread round middle grey, and centres it.
    """

    layers: tuple[Conv, ...]
    leaf: Leaf = eqx.field(static=True)
    shrink: int = eqx.field(static=True)
    normalised: bool = eqx.field(static=True)
    features: int = eqx.field(static=True)
    kind: Convolutions = eqx.field(static=True)
    frames: int = eqx.field(static=True)

    def __init__(self, leaf: Leaf, frames: int, kind: Convolutions, normalised: bool, rng: np.random.Generator) -> None:
        example = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
        *sides, channels = jax.eval_shape(lambda x: channels_last(x, leaf.shape), example).shape
        self.shrink = min(math.ceil(max(sides) / LARGEST_SIDE), min(sides))
        sides = [side // self.shrink for side in sides]
        layers: list[Conv] = []
        for filters, size, stride in LAYERS[kind]:
            if not layers and max(sides) < 60:
                size, stride = size // 2, stride // 2
            size = min(size, *sides)
            layers.append(Conv(channels, filters, size, stride, rng))
            sides, channels = [(side - size) // stride + 1 for side in sides], filters
        self.layers, self.leaf, self.normalised = tuple(layers), leaf, normalised
        self.features, self.kind, self.frames = math.prod(sides) * channels, kind, frames

    def __call__(self, images: Array) -> Float[Array, "*batch features"]:
        x = channels_last(images, self.leaf.shape).astype(jnp.float32) * (1 / self.leaf.white)
        x = 6 * x - 3 if self.kind == "road" else x
        if self.shrink > 1:
            window = (*[1] * (x.ndim - 3), self.shrink, self.shrink, 1)
            x = jax.lax.reduce_window(x, 0.0, jax.lax.add, window, window, "VALID") / self.shrink**2
        for layer in (self._first, *self.layers[1:]):
            x = layer(x)
            if self.normalised:
                x = layer_norm(x.reshape(*x.shape[:-3], -1) if self.kind == "motion" else x).reshape(x.shape)
            x = jax.nn.relu(x)
        return x.reshape(*x.shape[:-3], -1)

    @property
    def _first(self) -> Conv:
        """Taking differences of the weights gives the same sums as taking them of every pixel."""
        layer = self.layers[0]
        if self.kind != "motion" or self.frames == 1:
            return layer
        changes = np.eye(self.frames, k=-1, dtype=np.float32) - np.eye(self.frames, dtype=np.float32)
        changes[-1, -1] = 1
        mixing = np.kron(changes, np.eye(np.shape(layer.weight)[2] // self.frames, dtype=np.float32))
        return eqx.tree_at(lambda layer: layer.weight, layer, mixing @ jnp.asarray(layer.weight))
