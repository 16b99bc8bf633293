"""The shapes of anchor that suit the boxes of a set, and their places on the feature maps."""

import math
from collections.abc import Sequence

import numpy as np

from optomotor.data.dataset import ScaledImages, Subset
from optomotor.data.image_set import BoxFlag

LEVELS, SIZES, RATIOS = 3, 2, 3
"""Each of the FPN's three levels has anchors of two sizes and three aspect ratios."""


def box_sides(train: Subset | ScaledImages) -> np.ndarray:
    """The width and height of every box but the crowds, in pixels of the frame."""
    every = [train.boxes(row) for row in range(len(train))]
    corners = np.concatenate([boxes.corners[boxes.marks != BoxFlag.CROWD] for boxes in every])
    return corners[:, 2:] - corners[:, :2]


def anchor_shapes(train: Subset | ScaledImages) -> np.ndarray:
    """Widths and heights, of shape (level, anchor, 2). Sizes rise in equal ratios over those of the boxes."""
    width, height = np.log(box_sides(train)).T
    low, high = np.quantile((width + height) / 2, [0.01, 0.995])
    spare = max(0, math.log(3) - (high - low)) / 2
    sizes = np.linspace(low - spare, high + spare, LEVELS * SIZES)
    wide, middle, tall = np.quantile(height - width, [0.07, 0.5, 0.93])
    ratios = np.array([min(wide, middle - 0.4), middle, max(tall, middle + 0.4)])
    shapes = sizes[:, None, None] + ratios[:, None] * [-0.5, 0.5]
    return np.exp(shapes).reshape(LEVELS, SIZES * RATIOS, 2).astype(np.float32)


def anchor_boxes(shapes: np.ndarray, maps: Sequence[tuple[int, ...]], strides: Sequence[int]) -> np.ndarray:
    """Place every anchor shape on every cell of its level's map, in the order of the RPN's outputs.

    An anchor is a column, not a row, so that comparing a box with all of them reads memory in order.
    """
    boxes = []
    for level, ((rows, columns, *_), stride) in enumerate(zip(maps, strides, strict=True)):
        centres = (np.indices((rows, columns), np.float32)[::-1].reshape(2, -1, 1).transpose(1, 2, 0) + 0.5) * stride
        boxes.append(np.concatenate([centres - shapes[level] / 2, centres + shapes[level] / 2], -1).reshape(-1, 4))
    return np.concatenate(boxes).T.copy()
