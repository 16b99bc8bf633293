"""What the readers of VOC, COCO and YOLO share: finding an annotation's image, and cleaning its boxes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from optomotor.data.collection import NO_LABEL, Boxes, Collection, Mark, Split, class_key, natural, numbered
from optomotor.data.listing import split_along
from optomotor.data.pictures import Header, Unreadable, header
from optomotor.errors import BadInput
from optomotor.machine import in_parallel

MOST_BOXES = 2000
LARGEST_ANNOTATION = 10_000_000
"""Bytes, of a file that describes one image."""


class Box(NamedTuple):
    name: str
    corners: Sequence[float]
    mark: Mark = Mark.PLAIN


class Annotated(NamedTuple):
    image: PurePosixPath
    split: Split
    boxes: list[Box]
    recorded: tuple[Any, Any] | None
    """The width and height in the annotation. None means that corners are shares of the image, not pixels."""
    id: Any = None


class Finder:
    """Annotations name their images loosely: by a path from another machine, or with another suffix or case."""

    def __init__(self, images: Sequence[PurePosixPath]) -> None:
        self._by_stem = defaultdict(list)
        for image in images:
            self._by_stem[image.stem.casefold()].append(image)

    def find(self, name: str, annotation: PurePosixPath) -> PurePosixPath | None:
        named = PurePosixPath(name.replace("\\", "/"))
        split = split_along((*annotation.parent.parts, annotation.stem))

        def likeness(image: PurePosixPath) -> tuple[int, ...]:
            return (
                _shared(image.parent.parts[::-1], named.parent.parts[::-1]),
                _shared(image.parent.parts, annotation.parent.parts),
                _shared(image.parent.parts[::-1], annotation.parent.parts[::-1]),
                split_along(image.parent.parts) == split,
                image.name.casefold() == named.name.casefold(),
            )

        ranked = sorted(self._by_stem.get(named.stem.casefold(), []), key=likeness, reverse=True)
        if len(ranked) > 1 and likeness(ranked[0]) == likeness(ranked[1]):
            raise BadInput(f"{annotation} could describe {ranked[0]} or {ranked[1]}. Rename or remove one of them.")
        return ranked[0] if ranked else None


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def number(value: Any, file: Path, field: str) -> float:
    """A comma may stand for the decimal point."""
    try:
        if math.isfinite(parsed := float(value.replace(",", ".") if isinstance(value, str) else value)):
            return parsed
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadInput(f"In {file}, {field} must be a number, and is {'missing' if value is None else repr(value)[:40]}.")


def contents(file: Path, limit: int = LARGEST_ANNOTATION) -> bytes:
    try:
        if file.stat().st_size > limit:
            raise BadInput(f"{file} is over {limit:,} bytes, which is the limit for such a file.")
        return file.read_bytes()
    except OSError as error:
        raise BadInput(f"{file} cannot be read ({error.strerror}).") from None


def lines(file: Path, limit: int = LARGEST_ANNOTATION) -> list[str]:
    try:
        text = contents(file, limit).decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError
    except UnicodeError:
        raise BadInput(f"{file} is not text in UTF-8. Save it in that encoding.") from None
    return [line.strip() for line in text.splitlines()]


def assembled(
    root: Path, annotated: list[Annotated], unlabelled: int = 0, class_ids: Mapping[str, int] | None = None
) -> Collection:
    """An image that is in two splits stays in the later one, so that nothing that is scored is trained on."""
    once = {each.image: each for each in sorted(annotated, key=lambda each: each.split)}
    annotated = sorted(once.values(), key=lambda each: natural(str(each.image)))
    labels, classes = numbered(box.name for each in annotated for box in each.boxes)
    if not classes:
        raise BadInput(f"The annotations in {root} have no boxes.")
    pictures = [root / each.image for each in annotated]
    headers = list(in_parallel(_header_or_none, pictures))
    own_labels = np.split(labels, np.cumsum([len(each.boxes) for each in annotated]))
    boxes = list(map(_cleaned, annotated, own_labels, headers))
    notes = {"dropped_boxes": len(labels) - sum(len(each.labels) for each in boxes), "unlabelled": unlabelled}
    ids = {class_key(name): id for name, id in (class_ids or {}).items()}
    return Collection(
        root,
        [str(each.image) for each in annotated],
        pictures,
        np.array([each.split for each in annotated]),
        np.full(len(annotated), NO_LABEL),
        classes,
        boxes,
        headers,
        notes,
        tuple(ids[class_key(name)] for name in classes) if ids else (),
        [each.id for each in annotated] if ids else (),
    )


def _header_or_none(picture: Path) -> Header | None:
    try:
        return header(picture)
    except Unreadable:
        return None


def _cleaned(annotated: Annotated, labels: np.ndarray, found: Header | None) -> Boxes:
    """Clipped to the image, and without the boxes that then have no area."""
    if len(labels) > MOST_BOXES:
        raise BadInput(
            f"{annotated.image} has {len(labels):,} boxes, and the limit is {MOST_BOXES:,}. Cut it in tiles."
        )
    points = np.array([box.corners for box in annotated.boxes], float).reshape(-1, 2, 2)
    marks = np.array([box.mark for box in annotated.boxes], int)
    if found and annotated.recorded is not None:
        size = (found.width, found.height)
        if found.orientation > 4 and annotated.recorded == size[::-1] != size:
            # The labelling tool ignored EXIF, and drew on the pixels as they are stored.
            mirrored = [found.orientation in (6, 7), found.orientation in (7, 8)]
            points = np.where(mirrored, size - points[..., ::-1], points[..., ::-1])
        points = points / size
    corners = np.sort(points, 1).clip(0, 1).reshape(-1, 4).astype(np.float32)
    kept = (corners[:, 2:] > corners[:, :2]).all(1) | (found is None)
    return Boxes(corners[kept], labels[kept], marks[kept])
