"""The sizes that suit a set's objects: of the frame, of a training crop, and of tiles."""

import math
from typing import NamedTuple

import numpy as np

from optomotor.algorithms.faster_rcnn.tiling import Tiling
from optomotor.data.image_set import BoxFlag, ImageSet, Split
from optomotor.data.pictures import ImageShape

SMALL_BOX = 17.5
"""Pixels. Images are scaled so that the small boxes of the class with the smallest are about this wide."""
SMALLEST_BOX = 10
"""If even the largest frame would leave those boxes narrower than this, the images are tiled."""
LONG_SIDES = (288, 1024)
LARGEST_ENLARGEMENT = 3
TILE_SIDES = (512, 1024)
SMALLEST_CROP = 160
FREE_ZOOM = 1.5
"""A finer frame costs an update nothing while objects still fit the smallest crop, so it is taken up to this."""
CROP_PER_OBJECT = 1.15
"""A crop's side, as a multiple of the length of the large boxes of the class with the largest."""


class BoxStatistics(NamedTuple):
    """Of the training images alone."""

    image_sizes: np.ndarray
    """The width and height of each image."""
    counts: np.ndarray
    """The number of boxes in each image."""
    sides: np.ndarray
    """The width and height of each box that is not ignored, in its image's pixels."""
    images: np.ndarray
    """Which image each box is in."""
    labels: np.ndarray

    @staticmethod
    def of(found: ImageSet) -> "BoxStatistics":
        is_training = (found.splits == Split.TRAIN) | (Split.TRAIN not in found.splits)
        headers = {row: header for row in np.flatnonzero(is_training).tolist() if (header := found.headers[row])}
        rows = list(headers)
        sizes = np.array([(header.width, header.height) for header in headers.values()]).reshape(-1, 2)
        counts = np.array([len(found.boxes[row].labels) for row in rows], int)
        corners, labels, marks = (
            np.concatenate(parts) for parts in zip(*(found.boxes[row] for row in rows), strict=True)
        )
        images = np.repeat(np.arange(len(rows)), counts)
        sides = (corners[:, 2:] - corners[:, :2]) * sizes[images]
        kept = marks == BoxFlag.PLAIN
        return BoxStatistics(sizes, counts, sides[kept], images[kept], labels[kept])

    def scales_in(self, frame: ImageShape) -> np.ndarray:
        """Give the factor by which each image is scaled to fit in the frame."""
        return (np.array(frame[1::-1]) / self.image_sizes).min(1)

    def small_side(self, scales: np.ndarray | float) -> float:
        return min(self._quantile_by_class(np.sqrt(self._scaled(scales).prod(1)), 0.25))

    def large_side(self, scales: np.ndarray | float) -> float:
        return max(self._quantile_by_class(self._scaled(scales).max(1), 0.75))

    def count_within(self, area: float, scales: np.ndarray | float, quantile: float) -> float:
        """Estimate the boxes in a part of an image that has that area. Objects cluster, so it doubles an even share."""
        shares = np.minimum(2 * area / (self.image_sizes.prod(1) * scales**2), 1)
        return float(np.quantile(self.counts * shares, quantile))

    def _scaled(self, scales: np.ndarray | float) -> np.ndarray:
        return self.sides * np.broadcast_to(scales, self.counts.shape)[self.images, None]

    def _quantile_by_class(self, values: np.ndarray, quantile: float) -> list[float]:
        return [float(np.quantile(values[self.labels == label], quantile)) for label in np.unique(self.labels)]


def choose_frame(boxes: BoxStatistics, zoom: float = 1.0) -> ImageShape:
    """`zoom` asks for a finer frame than the objects need, as far as the images have the pixels for it."""
    longest = boxes.image_sizes.max(1)
    own_side = np.median(longest)
    # Enlarging an image adds nothing to it, unless its objects would be smaller than a cell of the finest map.
    needed = max(SMALL_BOX / boxes.small_side(1 / longest), min(LONG_SIDES[0], own_side))
    fitting = SMALLEST_CROP / CROP_PER_OBJECT / boxes.large_side(needed / longest)
    zoom *= np.clip(fitting, 1, FREE_ZOOM)
    side = min(max(needed, min(zoom * needed, own_side)), LONG_SIDES[1], LARGEST_ENLARGEMENT * own_side)
    width, height = side * np.quantile(boxes.image_sizes / longest[:, None], 0.8, axis=0)
    return max(math.ceil(height / 16 - 0.3) * 16, 32), max(math.ceil(width / 16 - 0.3) * 16, 32), 3


def list_tile_scales(boxes: BoxStatistics) -> list[float]:
    """List the scales at which tiles keep the small objects, the finest first, or none if no tiles are needed."""
    longest = boxes.image_sizes.max(1)
    if boxes.small_side(LONG_SIDES[1] / longest) >= SMALLEST_BOX or np.median(longest) < 1.5 * LONG_SIDES[1]:
        return []
    finest, coarsest = (min(side / boxes.small_side(1.0), 1.0) for side in (SMALL_BOX, SMALLEST_BOX))
    return np.linspace(finest, coarsest, 4).round(2).clip(0.01).tolist()


def choose_tile(boxes: BoxStatistics, scale: float) -> ImageShape:
    side = int(np.clip(_round_up_to_32(3 * boxes.large_side(scale)), *TILE_SIDES))
    return side, side, 3


def choose_tiling(boxes: BoxStatistics, scale: float, tile: ImageShape) -> Tiling:
    overlap = min(_round_up_to_32(CROP_PER_OBJECT * boxes.large_side(scale)), min(tile[:2]) // 3)
    return Tiling(scale, overlap)


def choose_crop(boxes: BoxStatistics, scales: np.ndarray | float) -> tuple[int, int]:
    side = max(_round_up_to_32(CROP_PER_OBJECT * boxes.large_side(scales)), SMALLEST_CROP)
    return side, side


def _round_up_to_32(length: float) -> int:
    return 32 * math.ceil(length / 32)
