"""An image set that has been decoded, once, to the size that a network takes."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optomotor.data.image_set import NO_LABEL, Boxes, ImageSet
from optomotor.data.pictures import ImageShape, UnreadableImage, fitted_size, load_resized, scaled_size
from optomotor.errors import BadInput
from optomotor.machine import allocate, parallel_map

TINY_PIXELS = 64 * 64
MAX_UNREADABLE_SHARE = 0.1
"""The share of a set that may be skipped as unreadable. A small set may still lose up to three images."""


@dataclasses.dataclass(frozen=True)
class Subset:
    """The images of one split. Indexing it gives their pixels.

    All splits share `store`, which has a row for every image in `found`. `ids` are the rows that belong to this split.
    """

    found: ImageSet
    store: np.ndarray
    ids: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: int | slice | Sequence[int] | np.ndarray) -> np.ndarray:
        return self.store[self.ids[rows]]

    @property
    def frame(self) -> ImageShape:
        return self.store.shape[1], self.store.shape[2], self.store.shape[3]

    @property
    def labelled(self) -> "Subset":
        return self.only(self.labels != NO_LABEL)

    def only(self, rows: slice | Sequence[int] | np.ndarray) -> "Subset":
        return Subset(self.found, self.store, self.ids[rows], self.labels[rows])

    def joined_with(self, other: "Subset") -> "Subset":
        return Subset(self.found, self.store, np.r_[self.ids, other.ids], np.r_[self.labels, other.labels])

    def spread(self, count: int) -> "Subset":
        """Take a fixed random sample of at most `count` images, in their original order."""
        shuffled = np.random.default_rng(0).permutation(len(self))
        return self.only(np.sort(shuffled[:count]))

    def name(self, row: int) -> str:
        return self.found.names[self.ids[row]]

    def extent(self, row: int) -> tuple[int, int]:
        """The width and height that an image with boxes takes up in the frame."""
        return fitted_size(self.found.headers[self.ids[row]], self.frame)

    def boxes(self, row: int) -> Boxes:
        """The boxes of one image, in pixels of the frame."""
        return self.found.boxes[self.ids[row]].in_pixels(self.extent(row))


@dataclasses.dataclass(frozen=True)
class ScaledImages:
    """A split's images at `scale` times their own sizes. They may be huge, so each is decoded when it is asked for."""

    subset: Subset
    scale: float

    def __len__(self) -> int:
        return len(self.subset)

    def __getitem__(self, row: int) -> np.ndarray:
        found = self.subset.found
        width, height = self.extent(row)
        picture = found.pictures[self.subset.ids[row]]
        return load_resized(picture, (height, width, self.subset.frame[2]), pixel_range=found.pixel_range)[0]

    def extent(self, row: int) -> tuple[int, int]:
        return scaled_size(self.subset.found.headers[self.subset.ids[row]], self.scale)

    def boxes(self, row: int) -> Boxes:
        return self.subset.found.boxes[self.subset.ids[row]].in_pixels(self.extent(row))


class Dataset(NamedTuple):
    train: Subset
    validation: Subset
    test: Subset
    classes: tuple[str, ...]
    keeps_aspect: bool
    """The images were padded to the frame, and not stretched."""


def decode_images(
    image_set: ImageSet, frame: ImageShape, ids: np.ndarray, keep_shape: bool, store: np.ndarray | None = None
) -> tuple[np.ndarray, dict[int, str]]:
    """Decode the images `ids` into their rows of `store`, which has a row for every image of the set.

    Returns the store, and the reason for each image that had to be skipped.
    """
    store = allocate((len(image_set.names), *frame), np.uint8) if store is None else store
    skipped: dict[int, str] = {}

    def decode(block: np.ndarray) -> None:
        for index in block.tolist():
            try:
                store[index] = load_resized(image_set.pictures[index], frame, keep_shape, image_set.pixel_range)[0]
            except UnreadableImage as reason:
                skipped[index] = str(reason)

    block_size = 8192 if isinstance(image_set.pictures[0], np.ndarray) else 16
    # Opening a tiny file is nearly all Python, so threads would only wait for each other.
    tiny = frame[0] * frame[1] <= TINY_PIXELS and image_set.typical.height * image_set.typical.width <= TINY_PIXELS
    blocks = (ids[start : start + block_size] for start in range(0, len(ids), block_size))
    max_skipped = min(max(3, MAX_UNREADABLE_SHARE * len(ids)), len(ids) - 1)
    for _ in map(decode, blocks) if tiny else parallel_map(decode, blocks):
        if len(skipped) > max_skipped:
            examples = "; ".join(f"{image_set.names[i]}: {skipped[i]}" for i in sorted(skipped.copy())[:3])
            raise BadInput(
                f"Too many images cannot be read: at least {len(skipped):,} of {len(ids):,} ({examples}). "
                "Repair or remove them."
            )
    return store, dict(sorted(skipped.items()))
