"""A set of images as it was found: what there is and what is known of each, with nothing decoded yet."""

import contextlib
import dataclasses
import enum
import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optomotor.data.pictures import Header, Picture, Unreadable, header
from optomotor.errors import BadInput, suggest

NO_LABEL = -1
MOST_CLASSES = 10_000


class Split(enum.IntEnum):
    TRAIN = 0
    VALIDATION = 1
    TEST = 2


class Mark(enum.IntEnum):
    """Finding or missing a difficult object, or anything in a crowd, counts for nothing."""

    PLAIN = 0
    DIFFICULT = 1
    CROWD = 2


class Boxes(NamedTuple):
    """The objects in one image."""

    corners: np.ndarray
    """Rows of x0, y0, x1, y1, as shares of the upright image's width and height."""
    labels: np.ndarray
    marks: np.ndarray


@dataclasses.dataclass(frozen=True)
class Collection:
    root: Path | None
    names: Sequence[str]
    pictures: Sequence[Picture]
    splits: np.ndarray
    """As the user gave them."""
    labels: np.ndarray
    classes: tuple[str, ...]
    boxes: Sequence[Boxes] = ()
    headers: Sequence[Header | None] = ()
    """Of every image, in a set with boxes. None where it is unreadable."""
    notes: dict[str, int] = dataclasses.field(default_factory=dict)
    """Counts of what was left out, for the result."""
    class_ids: tuple[int, ...] = ()
    """COCO's numbers for the classes and the images."""
    image_ids: Sequence[Any] = ()
    origin: Path | None = None
    """The file or folder that was named."""

    @functools.cached_property
    def typical(self) -> Header:
        """The median size, and whether there is colour, in up to 512 images from all over the set."""
        found = []
        for index in np.unique(np.linspace(0, len(self.names) - 1, 512, dtype=int)):
            with contextlib.suppress(Unreadable):
                found.append(header(self.pictures[index]))
        height, width, _, _ = np.median(found or [Header(32, 32, False)], 0)
        return Header(round(height), round(width), any(each.colour for each in found))

    def relabelled(self, classes: tuple[str, ...], ids: np.ndarray) -> "Collection":
        """With a model's classes, matched by name. Among `ids`, a class that it lacks is refused."""
        known = {class_key(name): label for label, name in enumerate(classes)}
        new = np.array([*(known.get(class_key(name), NO_LABEL) for name in self.classes), NO_LABEL], np.int32)
        used = np.concatenate([self.labels[ids], *(self.boxes[i].labels for i in ids if self.boxes)])
        if unknown := [self.classes[label] for label in np.unique(used) if label != NO_LABEL == new[label]]:
            raise BadInput(f"The model has no class '{unknown[0]}'.{suggest(unknown[0], classes)}")
        boxes = [each._replace(labels=new[each.labels]) for each in self.boxes]
        return dataclasses.replace(self, labels=new[self.labels], classes=classes, boxes=boxes)


def class_key(name: str) -> str:
    """Names that differ only in letter case, in spaces or in how an accent is encoded are one class."""
    return " ".join(unicodedata.normalize("NFC", name).split()).casefold()


def natural(name: str) -> list[Any]:
    """A key under which 2 comes before 10."""
    return [int(part) if i % 2 else part.casefold() for i, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def numbered(names: Iterable[str | None]) -> tuple[np.ndarray, tuple[str, ...]]:
    """A label for each name, and the classes in natural order."""
    names = list(names)
    spellings: dict[str, str] = {}
    distinct = [name for name in dict.fromkeys(names) if name is not None]
    for name in distinct:
        spellings.setdefault(class_key(name), " ".join(name.split()))
    if len(spellings) > MOST_CLASSES:
        raise BadInput(f"There are {len(spellings):,} classes, and the limit is {MOST_CLASSES:,}.")
    classes = tuple(sorted(spellings.values(), key=natural))
    index = {class_key(name): label for label, name in enumerate(classes)}
    labels: dict[str | None, int] = {None: NO_LABEL} | {name: index[class_key(name)] for name in distinct}
    return np.array([labels[name] for name in names], np.int32), classes
