"""Reading given directions out of a camera's frames, smoothed to the size of a window's pixel."""

import dataclasses
import math
from typing import Any

import numpy as np

from optomotor.data.drives.camera import Camera
from optomotor.worlds.driving.window import Window

WARM = np.array([0.6, 0.4, 0.0], np.float32)
"""The policy's grey. Without blue, yellow paint stands out from the road as white paint does."""
SPREAD = ((-0.5, 0.25), (0.0, 0.5), (0.5, 0.25))
"""The samples across one pixel of the window, each with its weight."""


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Crop to `box`, average blocks of `block` pixels, then sum a few of those for each direction."""

    box: tuple[int, int, int, int]
    """Left, top, right, bottom."""
    block: tuple[int, int]
    """Columns and rows."""
    places: np.ndarray
    """(taps, *directions) into the flattened blocks."""
    weights: np.ndarray

    @staticmethod
    def of(camera: Camera, window: Window, u: np.ndarray, v: np.ndarray) -> "Sampler":
        """Rows are not blended beyond their own height, or the slant of their noise would give the pose away."""
        u, v = np.broadcast_arrays(u, window.for_camera(camera, v))
        seen, edges = camera.sees(u, v), (camera.columns, int(min(camera.rows, camera.bonnet_px or camera.rows)))
        spots = np.array([camera.pixels(u + shift * window.pixel[0], v) for shift, _ in SPREAD]).swapaxes(0, 1)
        starts, ends, block, corners, shares = (list[Any]() for _ in range(5))
        for spot, edge, size in zip(spots, edges, window.pixel, strict=True):
            spot = np.where(seen & np.isfinite(spot), spot, np.nanmean(spot[:, seen])).clip(0, edge)
            side = max(1, math.floor(camera.focal_px * size / 2))
            start = max(0, math.floor(spot.min()) - side)
            count = max(1, (min(edge, math.ceil(spot.max()) + 2 * side) - start) // side)
            exact = ((spot - start) / side - 0.5).clip(0, count - 1)
            starts, ends, block = [*starts, start], [*ends, start + count * side], [*block, side]
            corners.append(np.stack([exact.astype(int), np.minimum(exact.astype(int) + 1, count - 1)]))
            shares.append(np.stack([1 - exact % 1, exact % 1]))
        places = corners[0][None] + corners[1][:, None] * ((ends[0] - starts[0]) // block[0])
        weights = shares[0][None] * shares[1][:, None] * np.reshape([w for _, w in SPREAD], (-1, *[1] * u.ndim))
        return Sampler(
            (starts[0], starts[1], ends[0], ends[1]),
            (block[0], block[1]),
            places.reshape(-1, *u.shape).astype(np.int32),
            weights.reshape(-1, *u.shape).astype(np.float32),
        )

    @property
    def blocks(self) -> tuple[int, int]:
        """How many rows and columns of them there are."""
        left, top, right, bottom = self.box
        return (bottom - top) // self.block[1], (right - left) // self.block[0]

    def __call__(self, frames: Any) -> Any:
        """The policy's grey, from a batch of RGB frames in NumPy or JAX."""
        (left, top, right, bottom), (rows, columns) = self.box, self.blocks
        grey = frames[:, top:bottom, left:right].astype(np.float32) @ WARM
        blocks = grey.reshape(-1, rows, self.block[1], columns, self.block[0]).mean((2, 4)).reshape(-1, rows * columns)
        return (blocks.take(self.places.ravel(), axis=1).reshape(-1, *self.places.shape) * self.weights).sum(1)
