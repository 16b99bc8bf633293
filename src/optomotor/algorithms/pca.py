"""Principal components, learnt by a layer of linear neurons y = Wᵀ·x with a Hebbian rule and no gradient.

Oja (1989):     ΔW = η·(x·yᵀ − W·y·yᵀ). The columns of W come to span the principal subspace.
Sanger (1989):  the same with only the upper triangle of y·yᵀ. Each neuron then learns from what those before
                it leave over, and the columns become the eigenvectors themselves, in order.
"""

import dataclasses
import functools
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from optomotor.algorithms.encoder_decoder import EncoderDecoder
from optomotor.algorithms.stages import Curriculum, Metrics, Stage, TaskInfo, UpdateStep, frame_within
from optomotor.compiling import compiled
from optomotor.data.dataset import Dataset
from optomotor.data.pictures import ImageShape
from optomotor.errors import BadInput
from optomotor.nets.layer import Layer, Weights
from optomotor.nets.sequential import Sequential
from optomotor.settings import setting

USUAL_STEPS = 4000


@dataclasses.dataclass(frozen=True)
class PCA:
    """Principal components by Oja's or Sanger's rule: the best linear code, and the simplest."""

    code: int = setting(16, "How many components.", 1, 16_384)
    rule: Literal["sanger", "oja"] = setting("sanger", "The components in order, or any basis of their subspace.")
    batch_size: int = setting(128, "Images in a minibatch.", 1, 2**16)
    learning_rate: float = setting(0.3, "The peak step size η is this divided by the first component's variance.", 0, 1)

    def fit_to(self, task: TaskInfo) -> Self:
        return self

    def frame(self, task: TaskInfo) -> ImageShape:
        return frame_within(task.found.typical, 64)

    def make_curriculum(
        self, task: TaskInfo, data: Dataset, encoder: Sequential | None, rng: np.random.Generator
    ) -> Curriculum:
        train = data.train
        inputs = int(np.prod(data.train.frame))
        if self.code > inputs:
            raise BadInput(f"code must be at most {inputs:,}, the number of values in an image.")
        total = sum(train[start : start + 1024].sum(0, dtype=float) for start in range(0, len(train), 1024))
        mean = (np.ravel(total) / (255 * len(train))).astype(np.float32)
        sample = train.spread(min(self.batch_size, 256))[:].reshape(-1, inputs) / 255 - mean
        top_variance = np.linalg.eigvalsh(sample @ sample.T)[-1] / len(sample) + 1e-9
        stack = Sequential.scaling(train.frame).extend([Layer("dense", self.code)], rng)

        def update(state: Weights, step: UpdateStep) -> tuple[Weights, Metrics]:
            rate = self.learning_rate * step.rate / top_variance
            weight, mse = _step(state["weight"], mean, train[step.rows(len(train), self.batch_size)], rate, self.rule)
            return {"weight": weight}, {"mse": mse, "learning_rate": rate}

        def network(state: Weights) -> EncoderDecoder:
            weight = np.asarray(state["weight"])
            return EncoderDecoder(
                stack.with_layer(1, {"weight": weight, "bias": -mean @ weight}), ({"bias": mean},), "linear"
            )

        return Curriculum(
            {"weight": stack.weights[1]["weight"]},
            [Stage("training", USUAL_STEPS, update)],
            network,
            lambda state: float(network(state).errors(data.validation).mean()),
        )


@functools.partial(compiled, static=("rule",))
def _step(
    weight: jax.Array, mean: jax.Array, images: jax.Array, rate: jax.Array, rule: str
) -> tuple[jax.Array, jax.Array]:
    x = images.reshape(len(images), -1) / 255 - mean
    y = x @ weight
    correlation = jnp.triu(y.T @ y) if rule == "sanger" else y.T @ y
    return weight + rate / len(x) * (x.T @ y - weight @ correlation), jnp.square(x - y @ weight.T).mean()
