"""The operations that layers are written in. JAX computes them here, and `onnx_graph` records them as ONNX nodes.

So each layer is defined once, and serves both training and the faster runtimes. Every tensor has a leading batch
axis, which shapes leave out and axis numbers count. Images are NHWC.
"""

from collections.abc import Sequence
from typing import Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from optomotor.nets import ops
from optomotor.nets.layers import ACTIVATIONS

Tensor = TypeVar("Tensor")
Shape = tuple[int, ...]
Weight = Array | np.ndarray

LAYER_NORM_EPSILON = 1e-6


@runtime_checkable
class Backend(Protocol[Tensor]):
    def shape(self, x: Tensor) -> Shape: ...

    def convolve(self, x: Tensor, filters: Weight, bias: Weight | None, stride: int, pad: int) -> Tensor:
        """`filters` are HWIO. If they have one input and the image has more channels, they are depthwise."""

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None) -> Tensor:
        """Multiply the last axis by a matrix."""

    def scale(self, x: Tensor, factor: Weight | None, offset: Weight | None) -> Tensor:
        """Give x · factor + offset, for constants that broadcast over the last axes."""

    def activate(self, x: Tensor, name: str) -> Tensor: ...

    def max_pool(self, x: Tensor, size: int, stride: int, pad: int) -> Tensor:
        """A size of 0 covers the whole image, and gives a vector."""

    def mean_pool(self, x: Tensor, size: int, stride: int, pad: int) -> Tensor: ...

    def resample(self, x: Tensor, down: np.ndarray, across: np.ndarray) -> Tensor:
        """Multiply each axis of an image by a matrix, of shape (outputs, inputs)."""

    def layer_norm(self, x: Tensor, gain: Weight, bias: Weight) -> Tensor: ...

    def softmax(self, x: Tensor) -> Tensor: ...

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def gate(self, x: Tensor, gains: Tensor) -> Tensor:
        """Multiply each channel of an image by its entry in a vector."""

    def matmul(self, x: Tensor, y: Tensor) -> Tensor: ...

    def reshape(self, x: Tensor, shape: Shape) -> Tensor: ...

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor: ...

    def rows(self, x: Tensor, start: int, stop: int) -> Tensor:
        """Slice the first axis after the batch's."""

    def mean_of_rows(self, x: Tensor) -> Tensor:
        """Average over the first axis after the batch's, and keep it as one row."""

    def pad_rows(self, x: Tensor, count: int) -> Tensor:
        """Put rows of zeros before the others."""

    def join_rows(self, x: Tensor, y: Tensor) -> Tensor: ...


class JaxBackend(Backend[Array]):
    def shape(self, x: Array) -> Shape:
        return x.shape[1:]

    def convolve(self, x: Array, filters: Weight, bias: Weight | None, stride: int, pad: int) -> Array:
        is_depthwise = filters.shape[2] < x.shape[3]
        y = (ops.convolve_depthwise if is_depthwise else ops.convolve)(x, filters, stride, pad)
        return y if bias is None else ops.add_bias(y, bias)

    def linear(self, x: Array, weight: Weight, bias: Weight | None) -> Array:
        y = x.reshape(-1, x.shape[-1]) @ weight
        y = y if bias is None else ops.add_bias(y, bias)
        return y.reshape(*x.shape[:-1], y.shape[-1])

    def scale(self, x: Array, factor: Weight | None, offset: Weight | None) -> Array:
        scaled = x if factor is None else x * factor
        return scaled if offset is None else scaled + offset

    def activate(self, x: Array, name: str) -> Array:
        return ACTIVATIONS[name](x)

    def max_pool(self, x: Array, size: int, stride: int, pad: int) -> Array:
        return ops.max_pool(x, size, stride, pad) if size else x.max((1, 2))

    def mean_pool(self, x: Array, size: int, stride: int, pad: int) -> Array:
        return ops.mean_pool(x, size, stride, pad) if size else x.mean((1, 2))

    def resample(self, x: Array, down: np.ndarray, across: np.ndarray) -> Array:
        return jnp.einsum("iy,jx,byxc->bijc", down, across, x)

    def layer_norm(self, x: Array, gain: Weight, bias: Weight) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        variance = jnp.square(centred).mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(variance + LAYER_NORM_EPSILON) * gain + bias

    def softmax(self, x: Array) -> Array:
        return jax.nn.softmax(x)

    def add(self, x: Array, y: Array) -> Array:
        return x + y

    def gate(self, x: Array, gains: Array) -> Array:
        return x * gains[:, None, None]

    def matmul(self, x: Array, y: Array) -> Array:
        return x @ y

    def reshape(self, x: Array, shape: Shape) -> Array:
        return x.reshape(x.shape[0], *shape)

    def transpose(self, x: Array, axes: Sequence[int]) -> Array:
        return x.transpose(axes)

    def rows(self, x: Array, start: int, stop: int) -> Array:
        return x[:, start:stop]

    def mean_of_rows(self, x: Array) -> Array:
        return x.mean(1, keepdims=True)

    def pad_rows(self, x: Array, count: int) -> Array:
        return jnp.pad(x, ((0, 0), (count, 0), (0, 0)))

    def join_rows(self, x: Array, y: Array) -> Array:
        return jnp.concatenate([x, y], 1)


JAX = JaxBackend()
