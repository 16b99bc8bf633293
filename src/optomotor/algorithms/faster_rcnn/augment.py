"""Augmentation for detection. A view is a crop of an image, zoomed, tinted and perhaps mirrored, with its boxes."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from optomotor.data.image_set import Boxes, BoxFlag
from optomotor.data.pictures import PADDING, as_array, as_image

ZOOM = 1.3
STRETCH = 1.08
OVERHANG = 0.05
"""The share of a crop that may lie beyond the image's edge."""
ROUND_AN_OBJECT = 0.8
"""The share of crops that are placed round an object. The others fall anywhere, so that all background is seen."""
LEAST_VISIBLE = 0.4
"""A box that has less of itself left in the crop is neither an object nor background."""


class Window(NamedTuple):
    """The point p of the image lands at zoom · p + shift in the crop. Each field is for x and then y."""

    zoom: np.ndarray
    shift: np.ndarray
    size: tuple[int, int]

    @property
    def mirrored(self) -> bool:
        return bool(self.zoom[0] < 0)


def choose_window(
    boxes: Boxes,
    extent: tuple[int, int],
    size: tuple[int, int],
    class_weights: np.ndarray,
    rng: np.random.Generator,
    augment: bool = True,
) -> Window:
    """Place a crop of `size` on an image of `extent`. An object is chosen in proportion to its class's weight."""
    zoom = ZOOM ** rng.uniform(-1, 1) * STRETCH ** rng.uniform(-1, 1, 2) if augment else np.ones(2)
    spare = size - zoom * extent
    overhang = OVERHANG * np.array(size) * augment
    low, high = np.minimum(spare, 0) - overhang, np.maximum(spare, 0) + overhang
    shift = rng.uniform(low, high)
    weights = class_weights[boxes.labels] * (boxes.marks == BoxFlag.PLAIN)
    if weights.any() and rng.random() < ROUND_AN_OBJECT:
        start, end = zoom * boxes.corners[rng.choice(len(weights), p=weights / weights.sum())].reshape(2, 2)
        flush_with_start, flush_with_end = np.clip([-start, size - end], low, high)
        shift = flush_with_start + rng.random(2) * (flush_with_end - flush_with_start)
    if not augment:
        return Window(zoom, shift.round(), size)
    if rng.random() < 0.5:
        return Window(zoom * [-1, 1], np.array([size[0] - shift[0], shift[1]]), size)
    return Window(zoom, shift, size)


def crop_pixels(image: np.ndarray, window: Window) -> np.ndarray:
    # Only the part that shows is given to Pillow, which would otherwise copy all of a huge image.
    corners = np.sort((np.array([[0, 0], window.size]) - window.shift) / window.zoom, 0)
    start = np.clip(np.floor(corners[0]) - 1, 0, np.array(image.shape[1::-1]) - 1).astype(int)
    end = np.maximum(np.ceil(corners[1]) + 1, start + 1).astype(int)
    part = as_image(image[start[1] : end[1], start[0] : end[0]])
    step = 1 / window.zoom
    origin = -window.shift / window.zoom - start
    inverse = (step[0], 0, origin[0], 0, step[1], origin[1])
    fill = (PADDING,) * image.shape[2]
    return as_array(
        part.transform(window.size, Image.Transform.AFFINE, inverse, Image.Resampling.BILINEAR, fillcolor=fill)
    )


def crop_boxes(boxes: Boxes, window: Window) -> Boxes:
    """Give the boxes that show in the crop, clipped to it."""
    moved = np.sort(boxes.corners.reshape(-1, 2, 2) * window.zoom + window.shift, 1)
    inside = moved.clip(0, window.size)
    visible = np.diff(inside, axis=1).prod((1, 2)) / np.diff(moved, axis=1).prod((1, 2))
    marks = np.where(visible < LEAST_VISIBLE, np.maximum(boxes.marks, BoxFlag.DIFFICULT), boxes.marks)
    shown = visible > 0
    return Boxes(inside.reshape(-1, 4).astype(np.float32)[shown], boxes.labels[shown], marks[shown])


def crop_map(
    features: np.ndarray, covered: tuple[int, int], window: Window, cells: tuple[int, int], stride: int
) -> np.ndarray:
    """Resample a feature map that spans `covered` pixels of the image, onto the crop's columns and rows of `cells`."""
    # It takes no matrix products, after which BLAS's threads would spin, and slow the update beside them by a fifth.
    for axis in (1, 0):
        length = features.shape[1 - axis]
        centres = (np.arange(cells[axis]) + 0.5) * stride
        places = (centres - window.shift[axis]) / window.zoom[axis] * length / covered[axis] - 0.5
        shares, before = np.modf(places.clip(0, length - 1))
        neighbours = (np.minimum(before.astype(int) + step, length - 1) for step in (0, 1))
        first, second = (features.take(each, 1 - axis).astype(np.float32) for each in neighbours)
        features = first + np.expand_dims(shares.astype(np.float32), (axis, 2)) * (second - first)
    return features


def tint(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Change the contrast, the brightness and the balance of colours at random."""
    gains = rng.uniform(0.8, 1.2) * rng.uniform(0.95, 1.05, (image.shape[2], 1))
    tables = (np.arange(256) - 128) * gains + 128 + rng.uniform(-20, 20)
    return as_array(as_image(image).point(tables.clip(0, 255).astype(int).ravel().tolist()))
