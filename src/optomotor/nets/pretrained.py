"""An encoder from another run, cut into the layers that stay as they are and those that go on learning."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from optomotor.nets.backend import Shape
from optomotor.nets.encoders import channels_last
from optomotor.nets.layer import Layer
from optomotor.nets.layers import layer_norm
from optomotor.nets.options import Finetune
from optomotor.nets.sequential import Sequential
from optomotor.spaces import Leaf

TUNED_TRANSFORMER_BLOCKS = 2


def count_frozen_layers(encoder: Sequential, finetune: Finetune) -> int:
    """`last` is the last dense layer, a transformer's last blocks, or else all that work on the smallest maps."""
    if finetune != "last" or not encoder.weighted:
        return 0 if finetune == "all" else len(encoder.layers)
    if encoder.is_transformer:
        blocks = [index for index, layer in enumerate(encoder.layers) if layer.kind == "block"]
        return blocks[-2 * TUNED_TRANSFORMER_BLOCKS :][0]  # Attention and the MLP are a layer each.
    last = encoder.weighted[-1]
    dense = encoder.layers[last].kind in ("dense", "own")
    count = last if dense else max((end for end in encoder.stage_ends[:-1] if end <= last), default=0)
    return count if count > encoder.weighted[0] else 0


def cut_to_feature_maps(encoder: Sequential, frame: Shape) -> Sequential:
    """Give the encoder up to its last feature map, for images of that size. A transformer's is its grid of patches."""
    if not encoder.is_transformer:
        return encoder[: encoder.stage_ends[-1]].resize(frame)
    last_with_tokens = max(count for count, shape in enumerate(encoder.shapes) if len(shape) == 2)
    patches = next(layer for layer in encoder.layers if layer.kind == "patches")
    grid = Layer("grid", prefix=patches.prefix, grid=frame[1] // patches.stride, borrowed=True)
    return encoder[:last_with_tokens].resize(frame).extend([grid], np.random.default_rng(0))


class PretrainedEncoder(NamedTuple):
    """Under a policy. The frozen part belongs to its normaliser, so no optimiser sees it."""

    frozen: Sequential
    tuned: Sequential

    @staticmethod
    def of(encoder: Sequential, finetune: Finetune) -> "PretrainedEncoder":
        count = count_frozen_layers(encoder, finetune)
        return PretrainedEncoder(encoder[:count], encoder[count:])


def picture_shape(leaf: Leaf) -> tuple[int, int, int, int]:
    """How many pictures one observation holds, and the height, width and channels of each."""
    shape = leaf.shape
    height, width, channels = jax.eval_shape(
        lambda x: channels_last(x, shape), jax.ShapeDtypeStruct(shape, leaf.dtype)
    ).shape
    each = 3 if channels == 3 or (len(shape) == 4 and shape[3] == 3) else 1
    return channels // each, height, width, each


def run_frozen_layers(frozen: Sequential, leaf: Leaf, images: Array) -> Array:
    """Each picture in the encoder's size and colours, and through its frozen layers. They keep an axis of their own."""
    x, (count, height, width, channels) = channels_last(jnp.asarray(images), leaf.shape), picture_shape(leaf)
    lead = x.shape[:-3]
    x = jnp.moveaxis(x.reshape(-1, height, width, count, channels), 3, 1).reshape(-1, height, width, channels)
    x = x.astype(jnp.float32) * (255 / leaf.white)
    if channels > frozen.shape[2]:
        x = x @ jnp.array([[0.299], [0.587], [0.114]])
    x = jax.image.resize(x, (x.shape[0], *frozen.shape[:2], x.shape[3]), "bilinear")
    y = frozen(jnp.broadcast_to(x, (x.shape[0], *frozen.shape)))
    return y.reshape(*lead, count, *y.shape[1:])


class VectorEncoder(eqx.Module):
    """The user's own module under a policy that sees no images. It takes the normalised observation as one vector."""

    stack: Sequential

    @property
    def features(self) -> int:
        return math.prod(self.stack.shapes[-1])

    def __call__(self, vector: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        """Inputs beyond the observation's, such as a critic's action, pass by the module unchanged."""
        (size,) = self.stack.shape
        encoded = self.stack(vector[..., :size].reshape(-1, size)).reshape(*vector.shape[:-1], -1)
        return jnp.concatenate([encoded, vector[..., size:]], -1)


class TunedEncoder(eqx.Module):
    """The rest of the encoder, in the place of an `ImageEncoder`."""

    stack: Sequential
    pictures: int = eqx.field(static=True)

    @property
    def features(self) -> int:
        return self.pictures * math.prod(self.stack.shapes[-1])

    def __call__(self, x: Array) -> Float[Array, "*batch features"]:
        lead = x.shape[: x.ndim - len(self.stack.shape) - 1]
        return layer_norm(self.stack(x.reshape(-1, *self.stack.shape)).reshape(*lead, -1))
