"""A trained autoencoder. It is apart from its training, so that prediction imports no optimiser."""

import functools
from collections.abc import Iterator
from typing import ClassVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from optomotor.algorithms.inference import Images, batch_size_for, map_batches
from optomotor.compiling import compiled
from optomotor.data.pictures import ImageShape, PixelRange
from optomotor.nets.layer import Weights
from optomotor.nets.layers import ACTIVATIONS, Activation
from optomotor.nets.ops import add_bias
from optomotor.nets.sequential import Sequential


class EncoderDecoder(eqx.Module):
    encoder: Sequential
    decoder: tuple[Weights, ...]
    """For each of the encoder's weighted layers: a bias, and unless they are tied a weight of the same shape."""
    output: Activation = eqx.field(static=True)
    pixel_range: PixelRange | None = eqx.field(static=True, default=None)
    keeps_aspect: ClassVar[bool] = False

    @staticmethod
    def from_encoder(encoder: Sequential, tied: bool, output: Activation) -> "EncoderDecoder":
        """Add a fresh decoder to an encoder."""

        def init_decoder_layer(index: int) -> Weights:
            shape = encoder.shapes[index]
            bias = np.zeros(shape if encoder.layers[index].kind == "dense" else shape[-1:], np.float32).ravel()
            return {"bias": bias} if tied else {"bias": bias, "weight": encoder.weights[index]["weight"]}

        return EncoderDecoder(encoder, tuple(map(init_decoder_layer, encoder.weighted)), output)

    @property
    def frame(self) -> ImageShape:
        return cast(ImageShape, self.encoder.shape)

    def decode(self, code: Array) -> Array:
        """Run the decoder, up to but not including the output's activation."""
        encoder = self.encoder
        x = code
        for index, decoder_weights in reversed(list(zip(encoder.weighted, self.decoder, strict=True))):
            layer = encoder.layers[index]
            weight = (decoder_weights if "weight" in decoder_weights else encoder.weights[index])["weight"]
            below = jnp.zeros((len(x), *encoder.shapes[index]))
            (x,) = jax.vjp(functools.partial(layer.linear, weight=weight), below)[1](x)  # The transpose.
            x = add_bias(x.reshape(len(x), -1, len(decoder_weights["bias"])), decoder_weights["bias"]).reshape(x.shape)
            x = x if index == encoder.weighted[0] else ACTIVATIONS[encoder.layers[index - 1].activation](x)
        return x

    def reconstructions(self, images: Images) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each batch's codes, its reconstructions (from 0 to 1), and their mean squared errors."""
        autoencoder = jax.device_put(self)
        return map_batches(lambda batch: _reconstruct(autoencoder, batch), images, batch_size_for(self.encoder))

    def errors(self, images: Images) -> np.ndarray:
        return np.concatenate([errors for _, _, errors in self.reconstructions(images)])


@compiled
def _reconstruct(autoencoder: EncoderDecoder, images: Array) -> tuple[Array, Array, Array]:
    code = autoencoder.encoder(images)
    reconstruction = ACTIVATIONS[autoencoder.output](autoencoder.decode(code))
    return code, reconstruction, jnp.square(reconstruction - images / 255).mean((1, 2, 3))
