"""A stack of layers that is described by data, so that it can be saved, cut in two and built upon.

It is the network of a classifier and of an autoencoder, a detector's backbone, and the encoder that `--encoder` loads.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from optomotor.errors import BadInput
from optomotor.machine import require_memory
from optomotor.nets.backend import JAX, Backend, Shape, Tensor
from optomotor.nets.layer import WEIGHTED, Layer, Weights
from optomotor.nets.layers import ACTIVATIONS, hash_uniform
from optomotor.nets.ops import batch_norm
from optomotor.nets.options import LARGEST_SIDE

FIXED = frozenset({"factor", "offset", "mean", "variance", "positions"})
"""The names of weights that no gradient moves."""
BATCH_NORM_MOMENTUM = 0.2
"""The share of a batch in batch norm's running statistics."""


class Sequential(eqx.Module):
    """A stack of layers. It takes a batch with one leading axis."""

    weights: tuple[Weights, ...]
    layers: tuple[Layer, ...] = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)
    """The shape of one input."""

    @staticmethod
    def scaling(shape: Shape, mean: ArrayLike = 0.0, spread: ArrayLike = 255.0) -> "Sequential":
        """The first layer of every stack that takes bytes: (pixel − mean) / spread."""
        factor = np.ones(shape[-1], np.float32) / np.asarray(spread, np.float32)
        return Sequential(
            ({"factor": factor, "offset": -np.asarray(mean, np.float32) * factor},), (Layer("scale"),), shape
        )

    @property
    def shapes(self) -> list[Shape]:
        """The shape of the input, and of each layer's output."""
        return list(itertools.accumulate(self.layers, lambda shape, layer: layer.gives(shape), initial=self.shape))

    @property
    def weighted(self) -> list[int]:
        """The indices of the layers that have filters or a matrix."""
        return [i for i, layer in enumerate(self.layers) if layer.kind in WEIGHTED]

    @property
    def stage_ends(self) -> list[int]:
        """For each size of feature map, the number of layers up to the last that gives it."""
        return sorted({shape[:2]: i for i, shape in enumerate(self.shapes) if len(shape) == 3}.values())

    @property
    def stride(self) -> int:
        """The pixels across that one cell of its last feature map stands for, or one patch of a transformer."""
        return math.prod(layer.stride for layer in self.layers)

    @property
    def products(self) -> int:
        """The multiplications for one input."""
        return sum(map(Layer.products, self.layers, self.shapes))

    @property
    def weights_fit(self) -> bool:
        """Whether the weights have the names and the shapes that the layers need."""
        return self._weight_shapes() == [{name: w.shape for name, w in each.items()} for each in self.weights]

    @property
    def is_transformer(self) -> bool:
        """Whether any of its layers gives tokens."""
        return any(len(shape) == 2 for shape in self.shapes)

    @property
    def has_user_module(self) -> bool:
        return any(layer.own for layer in self.layers)

    def extend(self, layers: Sequence[Layer], rng: np.random.Generator) -> "Sequential":
        """Add newly initialised layers on top."""
        shapes = Sequential((), tuple(layers), self.shapes[-1]).shapes
        count = sum(
            math.prod(w) for layer, s in zip(layers, shapes, strict=False) for w in layer.weight_shapes(s).values()
        )
        require_memory(32 * count, "layers, hidden, size")
        weights = tuple(layer.init_weights(shape, rng) for layer, shape in zip(layers, shapes, strict=False))
        return Sequential(self.weights + weights, (*self.layers, *layers), self.shape)

    def as_pretrained(self) -> "Sequential":
        return Sequential(
            self.weights, tuple(dataclasses.replace(each, borrowed=True) for each in self.layers), self.shape
        )

    def resize(self, shape: Shape) -> "Sequential":
        stack = Sequential(self.weights, self.layers, shape)
        is_rigid = self.has_user_module or any(layer.kind == "grid" for layer in self.layers)
        if (is_rigid and shape != self.shape) or stack._weight_shapes() != self._weight_shapes():
            raise BadInput(f"The encoder takes images of {self.shape[0]}×{self.shape[1]} only. Leave size as it is.")
        return stack

    def with_layer(self, index: int, weights: Weights) -> "Sequential":
        replaced = list(self.weights)
        replaced[index] = {**replaced[index], **weights}
        return Sequential(tuple(replaced), self.layers, self.shape)

    def __getitem__(self, part: slice) -> "Sequential":
        return Sequential(self.weights[part], self.layers[part], self.shapes[part.indices(len(self.layers))[0]])

    def __add__(self, upper: "Sequential") -> "Sequential":
        return Sequential(self.weights + upper.weights, self.layers + upper.layers, self.shape)

    def __call__(self, x: ArrayLike) -> Array:
        return self.outputs(x)[-1]

    def outputs(self, x: ArrayLike) -> list[Array]:
        """The input, and what each layer gives."""
        held = tuple(
            {name: jax.lax.stop_gradient(w) if name in FIXED else w for name, w in weights.items()}
            for weights in self.weights
        )
        return Sequential(held, self.layers, self.shape).apply(JAX, jnp.asarray(x, jnp.float32))

    def apply(self, backend: Backend[Tensor], x: Tensor) -> list[Tensor]:
        """Give the input, and what each layer gives, on any backend."""
        activations = [x]
        for layer, weights in zip(self.layers, self.weights, strict=True):
            activations.append(layer.apply(backend, weights, activations[-1]))
        return activations

    def training(self, inputs: ArrayLike, seed: ArrayLike, half: bool = False) -> tuple[Array, dict[int, Weights]]:
        """Run in training mode, with dropout and batch statistics. Also gives batch norm's new running statistics.

        With `half`, the layers that multiply work in bfloat16. Weights and statistics stay in float32.
        """
        x = jnp.asarray(inputs, jnp.float32)
        running = {}
        for index, (layer, weights) in enumerate(zip(self.layers, self.weights, strict=True)):
            if layer.kind == "dropout":
                x = jnp.where(hash_uniform(seed, x.shape, index) < layer.rate, 0, x / (1 - layer.rate))
            if layer.kind == "norm":
                x, *batch = batch_norm(x, weights["gain"], weights["bias"])
                statistics = zip(("mean", "variance"), batch, strict=True)
                running[index] = {
                    name: weights[name] + BATCH_NORM_MOMENTUM * (now - weights[name]) for name, now in statistics
                }
            if half and layer.kind in ("conv", "dense", "residual", "block"):
                weights, x = jax.tree.map(lambda each: each.astype(jnp.bfloat16), (weights, x))
            x = (ACTIVATIONS[layer.activation](x) if layer.kind == "norm" else layer(weights, x)).astype(jnp.float32)
        return x, running

    def describe(self) -> dict[str, object]:
        """Describe all but the weights, for JSON."""
        return {"shape": self.shape, "layers": [layer.describe() for layer in self.layers]}

    @staticmethod
    def restore(described: Mapping[str, Any], arrays: Mapping[str, np.ndarray], module: object = None) -> "Sequential":
        """The inverse of `describe` and `trees.named`. It allocates nothing, and a misfit is a ValueError."""
        layers = tuple(Layer.restore(each, module) for each in described["layers"])
        shape = tuple(described["shape"])
        weight_shapes = Sequential((), layers, shape)._weight_shapes()
        weights = tuple({name: arrays[f"weights.{i}.{name}"] for name in each} for i, each in enumerate(weight_shapes))
        stack = Sequential(weights, layers, shape)
        if not stack.weights_fit or max(shape[:-1], default=0) > LARGEST_SIDE:
            raise ValueError("its header does not describe its weights")
        return stack

    def _weight_shapes(self) -> list[dict[str, Shape]]:
        return [layer.weight_shapes(shape) for layer, shape in zip(self.layers, self.shapes, strict=False)]
