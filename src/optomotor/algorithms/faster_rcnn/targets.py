"""What the two stages should predict for a view: which anchors hold an object, and the boxes that RoIs are matched to.

Anchors are assigned in NumPy, once for each view. In compiled code every view would cost as much as the most crowded.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from optomotor.algorithms.faster_rcnn.boxes import area, intersection, iou
from optomotor.data.image_set import Boxes, BoxFlag

RPN_POSITIVE_IOU = 0.5
"""An anchor is positive if its IoU with a ground-truth box is above this."""
RPN_NEGATIVE_IOU = 0.35
"""An anchor is background if its IoU with every ground-truth box is below this."""
NEARLY_BEST = 0.7
"""However odd its shape, a box gets the anchors whose IoU with it is this share of the best one's."""
SAMPLED_ANCHORS = 256
"""At most this many of a view's positive anchors learn to move onto their boxes."""
CHUNK = 16
"""How many ground-truth boxes are compared with every anchor at once. This bounds the memory that is used."""
FEWEST_SLOTS = 128


class AnchorTargets(NamedTuple):
    positive: Array
    negative: Array
    sampled: Array
    """The indices of some positive anchors, padded with −1."""
    boxes: Array
    """The ground-truth box of each sampled anchor."""


class BoxTargets(NamedTuple):
    """Ground-truth boxes, padded to a fixed number."""

    corners: Array
    labels: Array
    real: Array
    """True for an ordinary object, and False for padding and for ignored boxes."""
    ignored: Array
    """True for difficult objects and crowds, inside which nothing counts as background."""


class Targets(NamedTuple):
    """Every array has a leading batch axis."""

    anchors: AnchorTargets
    boxes: BoxTargets
    mirrored: Array
    """Whether flip augmentation mirrored each view."""


def assign_anchors(anchors: np.ndarray, truth: Boxes, rng: np.random.Generator) -> AnchorTargets:
    """Match each anchor, a row of `anchors`, with the ground-truth box that it overlaps most."""
    objects = truth.corners[truth.marks == BoxFlag.PLAIN]
    quality = np.zeros(len(anchors), np.float32)  # The IoU with that box, plus 1 if it makes the anchor positive.
    matched = np.zeros(len(anchors), int)
    for start in range(0, len(objects), CHUNK):
        overlaps = iou(objects[start : start + CHUNK], anchors)
        overlaps += overlaps >= np.minimum(RPN_POSITIVE_IOU, NEARLY_BEST * overlaps.max(1, keepdims=True) + 1e-6)
        best = overlaps.max(0)
        improved = np.flatnonzero((best > quality) & (best >= 1))
        matched[improved] = start + overlaps[:, improved].argmax(0)
        quality = np.maximum(quality, best)

    positive, negative = quality >= 1, quality < RPN_NEGATIVE_IOU
    for ignored in truth.corners[truth.marks != BoxFlag.PLAIN]:
        negative &= intersection(ignored[None], anchors)[0] <= 0.5 * area(anchors)
    sampled = rng.permutation(np.flatnonzero(positive))[:SAMPLED_ANCHORS].astype(np.int32)
    boxes = objects[matched[sampled]]
    return AnchorTargets._make(
        [positive, negative, _pad(sampled, SAMPLED_ANCHORS, -1), _pad(boxes, SAMPLED_ANCHORS, 0)]
    )


def pad_boxes(boxes: Sequence[Boxes], most: int) -> list[BoxTargets]:
    """Pad to one of a few sizes, so that a crowded view slows only its own batch, and little is compiled.

    `most` is the most boxes that any view can have.
    """
    slots = FEWEST_SLOTS
    while slots < max(len(each.labels) for each in boxes):
        slots *= 4
    padded = []
    for corners, labels, marks in boxes:
        columns = corners, labels.astype(np.int32), marks == BoxFlag.PLAIN, marks != BoxFlag.PLAIN
        padded.append(BoxTargets._make(_pad(column, min(slots, most), 0) for column in columns))
    return padded


def _pad(rows: np.ndarray, count: int, fill: int) -> np.ndarray:
    return np.concatenate([rows, np.full((count - len(rows), *rows.shape[1:]), fill, rows.dtype)])
