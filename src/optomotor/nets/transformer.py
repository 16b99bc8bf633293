"""The parts of a vision transformer (ViT, Dosovitskiy et al. 2021). It works on tokens, of shape (count, width).

The first tokens are the prefix: the class token, and in some models registers (Darcet et al. 2024). Each of the others
stands for one square patch of the image, row by row.
"""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from optomotor.nets.backend import Backend, Tensor, Weight
from optomotor.nets.ops import resize_weights


def embed_patches(backend: Backend[Tensor], weights: Mapping[str, Weight], image: Tensor) -> Tensor:
    """Turn each patch into a token, add its position's embedding, and put the prefix tokens first."""
    patch = len(weights["weight"])
    grid = backend.convolve(image, weights["weight"], weights["bias"], patch, 0)
    rows, columns, width = backend.shape(grid)
    tokens = backend.reshape(grid, (rows * columns, width))
    tokens = backend.scale(tokens, None, resample_positions(weights["positions"], rows, columns))

    prefix = len(weights["prefix"])
    placement = np.eye(prefix + rows * columns, prefix, dtype=np.float32)
    return backend.scale(backend.pad_rows(tokens, prefix), None, placement @ weights["prefix"])


def resample_positions(table: Weight, rows: int, columns: int) -> Weight:
    """Stretch the embeddings of the grid that the model was trained on to another grid, by bicubic interpolation."""
    side, _, width = table.shape
    by_row = (resize_weights(side, rows, Image.Resampling.BICUBIC) @ table.reshape(side, -1)).reshape(rows, side, width)
    return (resize_weights(side, columns, Image.Resampling.BICUBIC) @ by_row).reshape(rows * columns, width)


def attend(backend: Backend[Tensor], weights: Mapping[str, Weight], tokens: Tensor, heads: int) -> Tensor:
    """Multi-head self-attention: softmax(Q·Kᵀ)·V in each head. The factor 1/√d is folded into the queries' weights."""
    count, width = backend.shape(tokens)
    projected = backend.linear(tokens, weights["weight"], weights["bias"])
    by_head = backend.transpose(backend.reshape(projected, (count, 3 * heads, width // heads)), (0, 2, 1, 3))
    queries, keys, values = (backend.rows(by_head, part * heads, (part + 1) * heads) for part in range(3))
    attention = backend.softmax(backend.matmul(queries, backend.transpose(keys, (0, 1, 3, 2))))
    mixed = backend.matmul(attention, values)
    return backend.reshape(backend.transpose(mixed, (0, 2, 1, 3)), (count, width))


def pool_tokens(backend: Backend[Tensor], tokens: Tensor, prefix: int) -> Tensor:
    """Give the class token followed by the mean of the patches' tokens, as one vector."""
    count, width = backend.shape(tokens)
    mean_patch = backend.mean_of_rows(backend.rows(tokens, prefix, count))
    return backend.reshape(backend.join_rows(backend.rows(tokens, 0, 1), mean_patch), (2 * width,))


def arrange_patches(backend: Backend[Tensor], tokens: Tensor, prefix: int, columns: int) -> Tensor:
    """Put the patches' tokens back in their grid, as a feature map."""
    count, width = backend.shape(tokens)
    return backend.reshape(backend.rows(tokens, prefix, count), ((count - prefix) // columns, columns, width))
