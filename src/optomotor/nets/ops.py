"""Convolution, pooling and batch norm on NHWC images, each in the form that XLA runs fastest on a CPU."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from PIL import Image

from optomotor.devices import has_accelerator

THIN_FILTER_WEIGHTS = 12
"""A filter with at most this many weights, such as 3×3 on one channel, is applied without XLA's convolution."""
EPSILON = 1e-5


def convolve(
    images: Float[ArrayLike, "*batch height width inputs"],
    filters: Float[ArrayLike, "size size inputs outputs"],
    stride: int = 1,
    pad: int = 0,
) -> Float[Array, "*batch rows columns outputs"]:
    """Slide each filter over the images, with `pad` zeros round them, and sum the products at each `stride`th place."""
    x = jnp.asarray(images)
    weight = jnp.asarray(filters)
    batch_shape = x.shape[:-3]
    x = x.reshape(-1, *x.shape[-3:])
    size, _, inputs, _ = weight.shape
    if size == 1 and not pad:
        x = x[:, ::stride, ::stride]
        stride = 1
    extra = -size % stride  # This pads the filter to a multiple of the stride.
    if stride > 1 and (not extra or inputs <= 4):
        # Space-to-depth gives the same sums at stride 1 over more channels, which XLA's CPU kernels do faster.
        x = _space_to_depth(jnp.pad(x, ((0, 0), (pad, pad + extra), (pad, pad + extra), (0, 0))), stride)
        weight = jnp.pad(weight, ((0, extra), (0, extra), (0, 0), (0, 0)))
        outputs_first = jnp.moveaxis(weight, -1, 0)
        weight = jnp.moveaxis(_space_to_depth(outputs_first, stride), 0, -1)
        stride = 1
        pad = 0
    if stride == len(weight) == 1 and not pad:
        # A 1×1 convolution is a matrix product.
        y = (x.reshape(-1, x.shape[3]) @ weight[0, 0]).reshape(*x.shape[:3], -1)
    elif stride == 1 and math.prod(weight.shape[:3]) <= THIN_FILTER_WEIGHTS:
        y = _thin_convolve(jnp.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0))), weight)
    else:
        y = _xla_convolve(x, weight, stride, pad)
    return y.reshape(*batch_shape, *y.shape[1:])


def convolve_depthwise(
    images: Float[Array, "batch height width channels"],
    filters: Float[ArrayLike, "size size 1 channels"],
    stride: int,
    pad: int,
) -> Float[Array, "batch rows columns channels"]:
    """Slide each channel's own filter over that channel alone.

    Along a row, that is a product with a banded matrix. This form multiplies many zeros, and yet on a CPU its gradient
    is over ten times as fast as that of XLA's grouped convolution.
    """
    count, height, width, channels = images.shape
    weight = jnp.asarray(filters)
    if has_accelerator():
        return _xla_convolve(images, weight, stride, pad, groups=channels)
    size = len(weight)
    rows, columns = ((side + 2 * pad - size) // stride + 1 for side in (height, width))
    # Whether, for each of the filter's columns, an input column lies under it at an output column.
    lies_under = np.arange(width)[:, None] == np.arange(size)[:, None, None] + stride * np.arange(columns) - pad
    bands = jnp.einsum("ijc,jxq->cixq", weight[:, :, 0], lies_under.astype(weight.dtype))

    planes = jnp.pad(images.transpose(3, 1, 0, 2), ((0, 0), (pad, pad), (0, 0), (0, 0)))
    shifted = jnp.concatenate([planes[:, i : i + (rows - 1) * stride + 1 : stride] for i in range(size)], -1)
    y = shifted.reshape(channels, -1, size * width) @ bands.reshape(channels, size * width, columns)
    return y.reshape(channels, rows, count, columns).transpose(2, 1, 3, 0)


def max_pool(
    images: Float[ArrayLike, "*batch height width channels"], size: int, stride: int | None = None, pad: int = 0
) -> Float[Array, "*batch rows columns channels"]:
    """Take the largest value in each size × size window. Windows lie side by side unless `stride` is given."""
    return _pool(jnp.asarray(images), size, stride or size, pad, -np.inf, _block_max, jnp.maximum)


def mean_pool(
    images: Float[ArrayLike, "*batch height width channels"], size: int, stride: int | None = None, pad: int = 0
) -> Float[Array, "*batch rows columns channels"]:
    """Take the mean of each size × size window. Any padding counts as zeros."""
    sums = _pool(jnp.asarray(images), size, stride or size, pad, 0.0, lambda blocks: blocks.sum((-4, -2)), jnp.add)
    return sums / size**2


@functools.cache
def resize_weights(inputs: int, outputs: int, resampling: Image.Resampling = Image.Resampling.BILINEAR) -> np.ndarray:
    """Give the matrix that resizes one axis. Pillow's antialiased filters are the ones that timm uses."""
    identity = Image.fromarray(np.eye(inputs, dtype=np.float32))
    return np.asarray(identity.resize((inputs, outputs), resampling))


def _pool(
    x: Array,
    size: int,
    stride: int,
    pad: int,
    pad_value: float,
    reduce_blocks: Callable[[Array], Array],
    reduce_pair: Callable[[Array, Array], Array],
) -> Array:
    """Pool with reshapes and slices, whose gradients are faster on a CPU than those of `reduce_window`.

    Windows that lie side by side go to `reduce_blocks`, with the axes (…, row, row within, column, column within,
    channel). Otherwise `reduce_pair` combines shifted copies of the image, along one axis at a time.
    """
    batch_padding = [(0, 0)] * (x.ndim - 3)
    x = jnp.pad(x, (*batch_padding, (pad, pad), (pad, pad), (0, 0)), constant_values=pad_value)
    *batch_shape, height, width, channels = x.shape
    rows = (height - size) // stride + 1
    columns = (width - size) // stride + 1
    if stride == size:
        blocks = x[..., : rows * size, : columns * size, :].reshape(*batch_shape, rows, size, columns, size, channels)
        return reduce_blocks(blocks)
    for axis, count in ((-3, rows), (-2, columns)):
        span = (count - 1) * stride + 1
        shifted = (jax.lax.slice_in_dim(x, shift, shift + span, stride, axis) for shift in range(size))
        x = functools.reduce(reduce_pair, shifted)
    return x


@jax.custom_vjp
def _block_max(blocks: Array) -> Array:
    largest, _ = _block_max_forward(blocks)
    return largest


def _block_max_forward(blocks: Array) -> tuple[Array, tuple[Array, Array]]:
    """Return each block's maximum, and its position for the backward pass. Of equal values, the first wins."""
    size = blocks.shape[-2]
    cells = [blocks[..., i, :, j, :] for i, j in np.ndindex(size, size)]
    largest = functools.reduce(jnp.maximum, cells)
    argmax = jnp.zeros_like(largest)
    for position, cell in reversed(list(enumerate(cells))):
        argmax = jnp.where(cell == largest, position, argmax)
    positions = jnp.arange(size * size, dtype=argmax.dtype).reshape(size, 1, size, 1)
    return largest, (argmax, positions)


def _block_max_backward(residuals: tuple[Array, ArrayLike], grad: Array) -> tuple[Array]:
    argmax, positions = residuals
    is_largest = argmax[..., :, None, :, None, :] == positions
    return (jnp.where(is_largest, grad[..., :, None, :, None, :], 0),)


_block_max.defvjp(_block_max_forward, _block_max_backward)


def _xla_convolve(x: Array, weight: Array, stride: int, pad: int, groups: int = 1) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, weight, (stride, stride), [(pad, pad)] * 2, dimension_numbers=layout, feature_group_count=groups
    )


@jax.custom_jvp
def _thin_convolve(x: Array, weight: Array) -> Array:
    """Add up shifted copies of the image. For a first layer's few channels, this is many times faster than XLA."""
    rows = x.shape[1] - len(weight) + 1
    columns = x.shape[2] - len(weight) + 1
    terms = (x[:, i : i + rows, j : j + columns, c, None] * weight[i, j, c] for i, j, c in np.ndindex(weight.shape[:3]))
    return functools.reduce(jnp.add, terms)


# Only the forward pass uses the shifted copies. The derivatives use XLA's convolution.
_thin_convolve.defjvps(
    lambda x_tangent, y, x, weight: _xla_convolve(x_tangent, weight, 1, 0),
    lambda weight_tangent, y, x, weight: _xla_convolve(x, weight_tangent, 1, 0),
)


def _space_to_depth(x: Array, block: int) -> Array:
    """Turn each block × block square of pixels into one pixel with all of their channels."""
    count, height, width, _ = x.shape
    rows, columns = height // block, width // block
    x = x[:, : rows * block, : columns * block].reshape(count, rows, block, columns, -1)
    return x.swapaxes(2, 3).reshape(count, rows, columns, -1)


def channel_sums(x: Array) -> Array:
    """Sum over all axes but the last. As a matrix product, this is ten times as fast as `sum`."""
    over_batch = jnp.ones(len(x), x.dtype) @ x.reshape(len(x), -1)
    return over_batch.reshape(-1, x.shape[-1]).sum(0)


@jax.custom_vjp
def add_bias(x: Array, bias: ArrayLike) -> Array:
    """Return x + bias, with a backward pass that uses the faster `channel_sums`."""
    return x + bias


add_bias.defvjp(lambda x, bias: (x + bias, None), lambda _, grad: (grad, channel_sums(grad)))


@jax.custom_vjp
def batch_norm(x: Array, gain: ArrayLike, bias: ArrayLike) -> tuple[Array, Array, Array]:
    """Return gain · (x − mean) / √(variance + ε) + bias, and the batch's mean and variance of each channel."""
    inverse_count = x.shape[-1] / x.size
    mean = inverse_count * channel_sums(x)
    variance = inverse_count * channel_sums(jnp.square(x - mean))
    y = (x - mean) * (gain * jax.lax.rsqrt(variance + EPSILON)) + bias
    return y, mean, variance


def _batch_norm_forward(
    x: Array, gain: ArrayLike, bias: ArrayLike
) -> tuple[tuple[Array, Array, Array], tuple[Array, ArrayLike, Array, Array]]:
    y, mean, variance = batch_norm(x, gain, bias)
    inverse_std = jax.lax.rsqrt(variance + EPSILON)
    return (y, mean, variance), (x, gain, mean, inverse_std)


def _batch_norm_backward(
    residuals: tuple[Array, ArrayLike, Array, Array], grads: tuple[Array, ArrayLike, ArrayLike]
) -> tuple[Array, Array, Array]:
    x, gain, mean, inverse_std = residuals
    grad, _, _ = grads  # No loss depends on the returned mean and variance, so their gradients are ignored.
    normalised = (x - mean) * inverse_std
    inverse_count = x.shape[-1] / x.size
    bias_grad = channel_sums(grad)
    gain_grad = channel_sums(grad * normalised)
    x_grad = (gain * inverse_std) * (grad - inverse_count * bias_grad - normalised * (inverse_count * gain_grad))
    return x_grad, gain_grad, bias_grad


batch_norm.defvjp(_batch_norm_forward, _batch_norm_backward)
