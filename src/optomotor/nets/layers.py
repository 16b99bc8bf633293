"""Layers. They take any leading batch axes, and images are NHWC.

Weights are drawn with NumPy, so making a network compiles nothing.
"""

from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

Activation = Literal["tanh", "relu", "silu"]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def orthogonal(rng: np.random.Generator, inputs: int, outputs: int, gain: float) -> np.ndarray:
    """Weights with orthogonal rows or columns, under which a unit's output has variance gain²."""
    draw = rng.standard_normal((max(inputs, outputs), min(inputs, outputs)), np.float32)
    # Long random vectors are as good as orthogonal already, and their QR is slow.
    basis = np.linalg.qr(draw)[0] if draw.size <= 2**14 else draw / np.sqrt(len(draw))
    basis = basis * rng.choice([-1, 1], basis.shape[1])
    weights = basis if inputs >= outputs else basis.T * np.sqrt(outputs / inputs)
    return np.ascontiguousarray(gain * weights, np.float32)


class Dense(eqx.Module):
    weight: Float[ArrayLike, "inputs outputs"]
    bias: Float[ArrayLike, " outputs"]

    def __init__(self, inputs: int, outputs: int, gain: float, rng: np.random.Generator) -> None:
        self.weight = orthogonal(rng, inputs, outputs, gain)
        self.bias = np.zeros(outputs, np.float32)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        inputs, outputs = np.shape(self.weight)
        return (_thin_product(x, self.weight) if outputs <= 4 < inputs else x @ self.weight) + self.bias


@jax.custom_vjp
def _thin_product(x: Array, weight: ArrayLike) -> Array:
    """x @ weight for a few outputs. As matrix products, its two gradients take a fifth of a small network's update."""
    return x @ weight


def _thin_gradients(operands: tuple[Any, Any], slope: Array) -> tuple[Array, Array]:
    x, weight = operands
    by_x = sum((slope[..., i, None] * weight[:, i] for i in range(weight.shape[1])), jnp.zeros_like(x))
    by_weight = slope.reshape(-1, slope.shape[-1]).T @ x.reshape(-1, x.shape[-1])
    return by_x, jax.lax.optimization_barrier(by_weight).T


_thin_product.defvjp(lambda x, weight: (x @ weight, (x, weight)), _thin_gradients)


class Conv(eqx.Module):
    """A convolution without padding."""

    weight: Float[ArrayLike, "size size inputs outputs"]
    bias: Float[ArrayLike, " outputs"]
    stride: int = eqx.field(static=True)

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rng: np.random.Generator) -> None:
        self.weight = orthogonal(rng, size * size * inputs, outputs, 2**0.5).reshape(size, size, inputs, -1)
        self.bias = np.zeros(outputs, np.float32)
        self.stride = stride

    def __call__(self, x: Float[Array, "*batch height width inputs"]) -> Float[Array, "*batch rows columns outputs"]:
        images, weight, stride = x.reshape(-1, *x.shape[-3:]), jnp.asarray(self.weight), self.stride
        if weight.shape[0] % stride == 0:
            # The same sums at stride 1 over deeper pixels, which XLA's CPU kernels do faster.
            images = _fold(images, stride)
            weight = jnp.moveaxis(_fold(jnp.moveaxis(weight, -1, 0), stride), 0, -1)
            stride = 1
        y = jax.lax.conv_general_dilated(
            images, weight, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return y.reshape(*x.shape[:-3], *y.shape[1:]) + self.bias


def _fold(x: Array, block: int) -> Array:
    """Each block × block square of pixels as one pixel (space to depth)."""
    count, rows, columns = len(x), x.shape[1] // block, x.shape[2] // block
    x = x[:, : rows * block, : columns * block].reshape(count, rows, block, columns, -1)
    return x.swapaxes(2, 3).reshape(count, rows, columns, -1)


def layer_norm(x: Float[Array, "*batch units"]) -> Float[Array, "*batch units"]:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
