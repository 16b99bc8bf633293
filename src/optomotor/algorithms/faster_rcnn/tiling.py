"""Detection in an image too large for the network: cut it into overlapping tiles, and merge their boxes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optomotor.algorithms.faster_rcnn.boxes import Detections, intersection, iou
from optomotor.data.pictures import PADDING, ImageShape

SEAM_MARGIN = 2
"""Pixels. A box that ends this near a tile's edge has probably been cut off by it."""
SAME_OBJECT = 0.5
"""Boxes of two tiles are one object if their parts within both tiles have a higher IoU than this."""

LARGEST_SCALE = 2

FrameDetector = Callable[[Iterable[np.ndarray]], Iterator[Detections]]
"""It detects in images of the network's own size."""


class Tiling(NamedTuple):
    scale: float
    """Images are scaled by this before they are cut."""
    overlap: int
    """The fewest pixels that neighbouring tiles share. An object no larger than this is whole in some tile."""

    def suits(self, tile: Sequence[int]) -> bool:
        return 0 < self.scale <= LARGEST_SCALE and 0 <= self.overlap <= min(tile[:2]) / 2

    def place_tiles(self, size: Sequence[int], tile: ImageShape) -> np.ndarray:
        """Give the x and y of each tile's top left corner, in a scaled image of that width and height."""
        starts = []
        for length, side in zip(size, (tile[1], tile[0]), strict=True):
            spare = max(length - side, 0)
            starts.append(np.linspace(0, spare, math.ceil(spare / (side - self.overlap)) + 1).round().astype(int))
        return np.array(list(itertools.product(*starts)))

    def detect(self, image: np.ndarray, tile: ImageShape, detect_in_tiles: FrameDetector) -> Detections:
        origins = self.place_tiles(image.shape[1::-1], tile)
        found = detect_in_tiles(cut_tiles(image, origins, tile))
        return merge_tiles(list(found), origins, tile, image.shape[1::-1])


def cut_tiles(image: np.ndarray, origins: np.ndarray, tile: ImageShape) -> Iterator[np.ndarray]:
    for x, y in origins:
        part = image[y : y + tile[0], x : x + tile[1]]
        yield np.pad(
            part, [(0, want - have) for want, have in zip(tile, part.shape, strict=True)], constant_values=PADDING
        )


def merge_tiles(found: Sequence[Detections], origins: np.ndarray, tile: ImageShape, size: Sequence[int]) -> Detections:
    """Join the boxes that neighbouring tiles have of one object.

    A box that a seam has cut gives way to a whole one. If both are cut, they are parts of a large object, and unite.
    """
    areas = np.c_[origins, origins + [tile[1], tile[0]]]
    tiles = np.concatenate([np.full(np.count_nonzero(each.scores), index) for index, each in enumerate(found)])
    boxes, scores, labels = (np.concatenate([each[field][each.scores > 0] for each in found]) for field in range(3))
    boxes = boxes + np.tile(origins[tiles], 2).astype(np.float32)
    is_seam = np.c_[areas[:, :2] > 0, areas[:, 2:] < size]
    is_cut = ((np.abs(boxes - areas[tiles]) < SEAM_MARGIN) & is_seam[tiles]).any(1)

    heirs = np.arange(len(boxes))  # Each box that has been merged points at the one that stands for its object.
    sources = [{each} for each in tiles.tolist()]
    for pair in _find_pairs(boxes, scores, labels, tiles, areas):
        best, other = sorted(heirs[list(pair)], key=lambda row: -scores[row])
        if sources[best] & sources[other]:  # They are merged already, or one tile has told them apart.
            continue
        sources[best] |= sources[other]
        heirs[heirs == other] = best
        if is_cut[best] and is_cut[other]:
            both = boxes[[best, other]]
            boxes[best] = np.r_[both[:, :2].min(0), both[:, 2:].max(0)]
        elif is_cut[best]:
            boxes[best], is_cut[best] = boxes[other], False

    kept = np.unique(heirs)
    order = kept[np.argsort(-scores[kept], kind="stable")]
    proposals = np.concatenate(
        [each.proposals + np.tile(origin, 2) for each, origin in zip(found, origins, strict=True)]
    )
    objectness = np.concatenate([each.objectness for each in found])
    ranked = np.argsort(-objectness, kind="stable")[: len(found[0].objectness)]
    return Detections(boxes[order], scores[order], labels[order], proposals[ranked], objectness[ranked])


def _find_pairs(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, tiles: np.ndarray, areas: np.ndarray
) -> list[tuple[int, int]]:
    """List the pairs of boxes that agree where their tiles overlap. The surest pair comes first."""
    rows_of = np.split(np.arange(len(tiles)), np.searchsorted(tiles, np.arange(1, len(areas))))
    pairs = []
    for first, second in np.argwhere(np.triu(intersection(areas, areas) > 0, 1)):
        start, end = np.maximum(areas[first], areas[second])[:2], np.minimum(areas[first], areas[second])[2:]
        rows, other_rows = rows_of[first], rows_of[second]
        ours, theirs = (boxes[each].clip(np.tile(start, 2), np.tile(end, 2)) for each in (rows, other_rows))
        agree = (iou(ours, theirs) > SAME_OBJECT) & (labels[rows, None] == labels[other_rows])
        for i, j in np.argwhere(agree):
            pairs.append((int(rows[i]), int(other_rows[j])))
    return sorted(pairs, key=lambda pair: -scores[list(pair)].sum())
