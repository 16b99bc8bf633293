"""Dense and convolutional layers. They take any leading batch axes, and images are NHWC.

Weights are drawn with NumPy, so making a network compiles nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from optomotor.nets.ops import add_bias, convolve

Activation = Literal["tanh", "relu", "silu", "sigmoid", "linear"]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "exp": jnp.exp,
    "linear": lambda x: x,
}


def orthogonal(rng: np.random.Generator, inputs: int, outputs: int, gain: float) -> np.ndarray:
    """Draw weights with orthogonal rows or columns. Inputs of variance 1 then give outputs of variance gain²."""
    gaussian = rng.standard_normal((max(inputs, outputs), min(inputs, outputs)), np.float32)
    # Long random vectors are nearly orthogonal already, and their QR decomposition is slow.
    basis = np.linalg.qr(gaussian).Q if gaussian.size <= 2**14 else gaussian / np.sqrt(len(gaussian))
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
        is_thin = outputs <= 4 < inputs
        product = _thin_matmul(x, self.weight) if is_thin else x @ self.weight
        return product + self.bias


@jax.custom_vjp
def _thin_matmul(x: Array, weight: ArrayLike) -> Array:
    """Return x @ weight, with a backward pass that is faster for a layer with few outputs.

    As plain matrix products, its two gradients take a fifth of the time of a small network's update.
    """
    return x @ weight


def _thin_matmul_backward(residuals: tuple[Array, ArrayLike], grad: Array) -> tuple[Array, Array]:
    x = residuals[0]
    weight = jnp.asarray(residuals[1])
    inputs, outputs = weight.shape
    x_grad = jnp.zeros_like(x)
    for output in range(outputs):
        x_grad = x_grad + grad[..., output, None] * weight[:, output]
    transposed_weight_grad = grad.reshape(-1, outputs).T @ x.reshape(-1, inputs)
    # The barrier keeps XLA from folding the transpose back into the product.
    return x_grad, jax.lax.optimization_barrier(transposed_weight_grad).T


_thin_matmul.defvjp(lambda x, weight: (x @ weight, (x, weight)), _thin_matmul_backward)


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
        return add_bias(convolve(x, self.weight, self.stride), self.bias)


def layer_norm(x: Float[Array, "*batch units"]) -> Float[Array, "*batch units"]:
    """Normalise the last axis to mean 0 and variance 1. There is no learnt gain or bias."""
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)


def hash_uniform(seed: ArrayLike, shape: tuple[int, ...], salt: int = 0) -> Array:
    """Make uniform numbers from 0 to 1 by hashing their indices. On a CPU, `jax.random` takes longer than a layer."""
    salt_offset = np.uint32(salt * 0x9E3779B9 % 2**32)
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32) + jnp.uint32(seed) + salt_offset
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # These are from MurmurHash3's finaliser.
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    top_24_bits = (bits >> 8).astype(jnp.int32)  # A float32 holds this many exactly.
    return top_24_bits.reshape(shape) / 2**24
