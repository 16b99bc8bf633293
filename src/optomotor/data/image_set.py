"""A set of images as it was found, with their splits, labels and boxes. No pixels have been decoded yet."""

import collections
import contextlib
import dataclasses
import enum
import functools
import re
import time
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optomotor.data.notes import Note
from optomotor.data.pictures import (
    ImageInfo,
    Picture,
    PixelRange,
    UnreadableImage,
    load_resized,
    range_to_stretch,
    read_info,
    read_value_stats,
)
from optomotor.errors import BadInput, suggest
from optomotor.machine import cores

NO_LABEL = -1
MAX_CLASSES = 10_000

CocoId = int | float | str
"""The id of an image or a category. COCO's own are integers, but exporters also write other values."""


class Split(enum.IntEnum):
    TRAIN = 0
    VALIDATION = 1
    TEST = 2


class BoxFlag(enum.IntEnum):
    """How a box is scored. Finding or missing a difficult object, or anything in a crowd, counts for nothing."""

    PLAIN = 0
    DIFFICULT = 1
    CROWD = 2


class Boxes(NamedTuple):
    """The objects in one image."""

    corners: np.ndarray
    """Rows of x0, y0, x1, y1, as shares of the upright image's width and height."""
    labels: np.ndarray
    marks: np.ndarray
    """The `BoxFlag` of each box."""

    def in_pixels(self, size: tuple[int, int]) -> "Boxes":
        """Scale the corners to an image of that width and height."""
        return self._replace(corners=self.corners * np.tile(size, 2).astype(np.float32))


@dataclasses.dataclass(frozen=True)
class ImageSet:
    root: Path | None
    names: Sequence[str]
    pictures: Sequence[Picture]
    splits: np.ndarray
    """The `Split` of each image, as the user gave it."""
    labels: np.ndarray
    classes: tuple[str, ...]
    boxes: Sequence[Boxes] = ()
    headers: Sequence[ImageInfo | None] = ()
    """In a set with boxes, the header of each image, or None for an image that is unreadable."""
    notes: Sequence[Note] = ()
    class_ids: tuple[CocoId, ...] = ()
    """In a COCO set, the id of each class. `image_ids` has the id of each image."""
    image_ids: Sequence[CocoId | None] = ()
    origin: Path | None = None
    """The file or folder that was named."""
    format: str = "arrays"
    sources: frozenset[str] = frozenset()
    """The annotation files that were read."""
    unread: Sequence[tuple[str, str]] = ()
    """Files that look like annotations and were not read, each with what it seems to be."""
    pixel_range: PixelRange | None = None
    """The values that are black and white in images of over 8 bits, if not those that their type suggests."""

    def with_range(self, pixel_range: PixelRange | None) -> "ImageSet":
        return self if pixel_range == self.pixel_range else dataclasses.replace(self, pixel_range=pixel_range)

    def measure_range(self) -> PixelRange | None:
        """The range to stretch the images by, if they are of over 8 bits and their type's range would lose them."""
        if not self.typical.deep:
            return None
        stats = list(filter(None, map(read_value_stats, self.pictures)))
        return range_to_stretch(stats) if stats else None

    def names_of(self, ids: Iterable[int]) -> list[str]:
        return [self.names[i] for i in ids]

    @functools.cached_property
    def sampled_headers(self) -> list[ImageInfo]:
        """The headers of up to 512 readable images from all over the set."""
        headers = []
        for index in np.unique(np.linspace(0, len(self.names) - 1, 512, dtype=int)):
            with contextlib.suppress(UnreadableImage):
                headers.append((self.headers and self.headers[index]) or read_info(self.pictures[index]))
        return headers

    @functools.cached_property
    def decoding_seconds(self) -> float:
        """Estimate, from a few images, how long all cores take to decode the set at a small size."""
        seconds = []
        for index in np.linspace(0, len(self.names) - 1, 9, dtype=int):
            start = time.perf_counter()
            with contextlib.suppress(UnreadableImage):
                load_resized(self.pictures[index], (128, 128, 3))
            seconds.append(time.perf_counter() - start)
        return float(np.median(seconds)) * len(self.names) / cores()

    @property
    def has_mixed_shapes(self) -> bool:
        """Whether stretching to one size would distort over a tenth of the images by more than a quarter."""
        aspects = np.log([header.width / header.height for header in self.sampled_headers] or [1])
        return bool(np.mean(np.abs(aspects - np.median(aspects)) > np.log(1.25)) > 0.1)

    @functools.cached_property
    def typical(self) -> ImageInfo:
        """The median size, and whether there is colour."""
        headers = self.sampled_headers
        sizes = [(header.height, header.width) for header in headers]
        height, width = np.median(sizes or [(32, 32)], axis=0)
        colour = any(header.colour for header in headers)
        deep = any(header.deep for header in headers)
        return ImageInfo(round(height), round(width), colour, deep=deep)

    def relabel(self, classes: tuple[str, ...], ids: np.ndarray) -> "ImageSet":
        """Renumber the labels to match a model's classes by name, ignoring case where that is unambiguous.

        Raises BadInput if one of the images `ids` has a class that the model lacks.
        """
        exact = {class_key(name): label for label, name in enumerate(classes)}
        folded = {name.casefold(): label for name, label in exact.items()}
        ambiguous = {name.casefold() for name, label in exact.items() if folded[name.casefold()] != label}
        unambiguous = {name: label for name, label in folded.items() if name not in ambiguous}
        keys = map(class_key, self.classes)
        matches = [exact.get(key, unambiguous.get(key.casefold(), NO_LABEL)) for key in keys]
        new_labels = np.array([*matches, NO_LABEL], np.int32)  # The last entry maps NO_LABEL, which is −1, to itself.
        box_labels = [self.boxes[i].labels for i in ids] if self.boxes else []
        used = np.unique(np.concatenate([self.labels[ids], *box_labels]))
        unknown = [self.classes[label] for label in used if label != NO_LABEL and new_labels[label] == NO_LABEL]
        if unknown:
            raise BadInput(f"The model has no class '{unknown[0]}'.{suggest(unknown[0], classes)}")
        boxes = [each._replace(labels=new_labels[each.labels]) for each in self.boxes]
        return dataclasses.replace(self, labels=new_labels[self.labels], classes=classes, boxes=boxes)


def class_key(name: str) -> str:
    """Normalise a class name, so that differences in spacing or in the encoding of accents do not matter."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def natural_key(name: str) -> list[int | str]:
    """A sort key that ignores case and compares numbers by value, so that 2 comes before 10."""
    return [int(part) if i % 2 else part.casefold() for i, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def assign_labels(
    names: Iterable[str | None], splits: Iterable[int], declared: Iterable[str] = ()
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Number the classes in natural order, and return the label for each name with the list of classes.

    "Cat" in one split and "cat" in another are one class. "K" and "k" are two classes if they occur in the same split,
    or if both are `declared`.
    """
    names = list(names)
    uses = {(split, name) for split, name in dict.fromkeys(zip(splits, names, strict=True)) if name is not None}
    declared_uses = {(-1, name) for name in declared}  # The declared names count as a split of their own.
    spellings_used = {(split, class_key(name)) for split, name in uses | declared_uses}
    per_split = collections.Counter((split, key.casefold()) for split, key in spellings_used)
    case_matters = {folded for (_, folded), count in per_split.items() if count > 1}

    def canonical_name(name: str) -> str:
        key = class_key(name)
        return key if key.casefold() in case_matters else key.casefold()

    spellings: dict[str, str] = {}
    for _, name in sorted(uses):
        spellings.setdefault(canonical_name(name), " ".join(name.split()))
    if len(spellings) > MAX_CLASSES:
        raise BadInput(f"There are {len(spellings):,} classes, and the limit is {MAX_CLASSES:,}.")
    classes = tuple(sorted(sorted(spellings.values()), key=natural_key))
    index = {canonical_name(name): label for label, name in enumerate(classes)}
    labels: dict[str | None, int] = {None: NO_LABEL} | {name: index[canonical_name(name)] for _, name in uses}
    return np.array([labels[name] for name in names], np.int32), classes
