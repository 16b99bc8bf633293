"""An autoencoder: squeeze an image into a code, and learn to make the image again from the code alone.

A denoising one (Vincent et al. 2008) sees the image with a share of it set to zero and must give back
the clean image. Copying is then no use, and it has to learn how the parts of an image go together.
Each layer of the decoder is the transpose of one in the encoder, with the same weights if they are tied.
"""

import dataclasses
import math
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from optomotor.algorithms.encoder_decoder import EncoderDecoder
from optomotor.algorithms.stages import Curriculum, Metrics, Stage, TaskInfo, UpdateStep, frame_within
from optomotor.algorithms.supervised import usual_batch, usual_images
from optomotor.compiling import compiled
from optomotor.data.dataset import Dataset
from optomotor.data.pictures import ImageShape
from optomotor.devices import shard_batch
from optomotor.nets.layer import Layer
from optomotor.nets.layers import ACTIVATIONS, Activation, hash_uniform
from optomotor.nets.optimisers import Optimiser, create_train_state, gradient_sizes
from optomotor.nets.sequential import Sequential
from optomotor.nets.train_state import TrainState
from optomotor.settings import setting, with_defaults

NOISE_HELP = "The share of an input that is set to zero. 0 is a plain autoencoder."
LEFT_CLEAN = 4
"""One input in this many is not corrupted, since in use the encoder will meet clean ones."""


@dataclasses.dataclass(frozen=True)
class Autoencoder:
    """A denoising autoencoder: the default for images without labels. Other runs can start from its encoder."""

    network: Literal["conv", "dense"] = setting(None, "The kind of the hidden layers. Each conv halves the image.")
    hidden: tuple[int, ...] = setting(None, "Their filters or widths, from the image to the code.", 1, 16_384)
    code: int = setting(64, "The size of the latent code that an image is compressed into.", 1, 16_384)
    activation: Activation = setting(
        "relu", "The hidden layers' activation function. With linear, the output is linear too."
    )
    code_activation: Activation = setting("linear", "The code's non-linearity.")
    tied: bool = setting(False, "The decoder uses the encoder's weights.")
    noise: float = setting(0.5, NOISE_HELP, 0, 0.99)
    batch_size: int = setting(None, "Images in a minibatch.", 1, 2**16)
    learning_rate: float = setting(None, "The peak learning rate.", 0, 1)
    optimiser: Optimiser = setting(None, "The optimiser that updates the weights.")

    def fit_to(self, task: TaskInfo) -> Self:
        side = min(task.size or self.frame(task)[:2])
        self = with_defaults(
            self, network="conv" if side >= 16 else "dense", batch_size=usual_batch(task.training, 128)
        )
        # Muon's step for a wide dense layer costs many times the gradient.
        self = with_defaults(self, optimiser="muon" if self.network == "conv" else "adam")
        filters = (16, 32, 64) if side >= 40 else (16, 32)
        hidden = filters if self.network == "conv" else (512,)
        return with_defaults(self, hidden=hidden, learning_rate=6e-3 if self.optimiser == "muon" else 2e-3)

    def frame(self, task: TaskInfo) -> ImageShape:
        return frame_within(task.found.typical, 32 if self.network == "dense" else 64)

    def make_curriculum(
        self, task: TaskInfo, data: Dataset, encoder: Sequential | None, rng: np.random.Generator
    ) -> Curriculum:
        conv = self.network == "conv"
        train = data.train
        hidden = [
            Layer("conv", n, 4, 2, 1, self.activation) if conv else Layer("dense", n, activation=self.activation)
            for n in self.hidden
        ]
        stack = Sequential.scaling(train.frame).extend(
            [*hidden, Layer("dense", self.code, activation=self.code_activation)], rng
        )
        autoencoder = EncoderDecoder.from_encoder(
            stack, self.tied, "linear" if self.activation == "linear" else "sigmoid"
        )

        def update(train_state: TrainState, step: UpdateStep) -> tuple[TrainState, Metrics]:
            images = train[step.rows(len(train), self.batch_size)]
            return denoising_update(train_state, None, images, step, self.learning_rate, self.noise)

        steps = math.ceil(usual_images(len(train)) / min(self.batch_size, len(train)))
        return Curriculum(
            create_train_state(autoencoder, self.optimiser),
            [Stage("training", steps, update)],
            lambda train_state: train_state.network,
            lambda train_state: float(train_state.network.errors(data.validation).mean()),
        )


def denoising_update(
    train_state: TrainState,
    below: Sequential | None,
    images: np.ndarray,
    step: UpdateStep,
    learning_rate: float,
    noise: float,
) -> tuple[TrainState, Metrics]:
    """Take one gradient step of an autoencoder on the images, or on the features that `below` makes of them."""
    rate = learning_rate * step.rate
    seed = step.rng.integers(2**32, dtype=np.uint32)
    train_state, metrics = _step(train_state, below, images, seed, np.float32(rate), np.float32(noise))
    return train_state, {**metrics, "learning_rate": rate}


@compiled
def _step(
    train_state: TrainState, below: Sequential | None, images: Array, seed: Array, rate: Array, noise: Array
) -> tuple[TrainState, Metrics]:
    images = shard_batch(images)
    inputs = below(images) if below else images
    clean = inputs if below else images / 255
    is_noisy = np.arange(len(inputs)) % LEFT_CLEAN != LEFT_CLEAN - 1
    mask_rate = noise * is_noisy.reshape(-1, *[1] * (inputs.ndim - 1))
    corrupted = jnp.where(hash_uniform(seed, inputs.shape) < mask_rate, 0, inputs)

    def loss(autoencoder: EncoderDecoder) -> tuple[Array, Metrics]:
        logits = autoencoder.decode(autoencoder.encoder(corrupted))
        mse = jnp.square(ACTIVATIONS[autoencoder.output](logits) - clean).mean()
        # Through a sigmoid, the cross-entropy's gradient stays alive where the squared error's dies.
        loss = (jax.nn.softplus(logits) - clean * logits).mean() if autoencoder.output == "sigmoid" else mse
        return loss, {"loss": loss, "mse": mse}

    gradient, metrics = jax.grad(loss, has_aux=True)(train_state.network)
    sizes = {} if below else {"gradient": gradient_sizes(gradient.encoder)}
    return train_state.apply_gradients(gradient, rate), {**metrics, **sizes}
