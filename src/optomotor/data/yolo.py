"""YOLO: a text file of boxes for each image, and a YAML file or classes.txt with the names."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from optomotor.data.boxes import Annotated, Box, assembled, contents, lines, number
from optomotor.data.collection import Collection, Split
from optomotor.data.listing import SPLIT_WORDS, split_along, walk
from optomotor.data.pictures import SUFFIXES
from optomotor.errors import BadInput

NAME_FILES = ("classes.txt", "classes.names", "obj.names")


def read_yolo(root: Path, files: Sequence[PurePosixPath], images: Sequence[PurePosixPath]) -> Collection | None:
    """None if nothing names the classes. An image without a text file has no objects, as is YOLO's custom."""
    described = {file: _parsed(root / file) for file in files if file.suffix.lower() in (".yaml", ".yml")}
    described = {file: data for file, data in described.items() if "names" in data}
    if len(described) > 1:
        raise BadInput(f"{root} has several data sets: {', '.join(map(str, described))}. Name one as the task.")
    placed = {image: split_along(image.parent.parts) for image in images}
    if described:
        ((file, data),) = described.items()
        names, placed = _names(data["names"], root / file), dict(_listed(data, root, root / file)) or placed
    elif not (texts := [t for i in images[:: len(images) // 50 + 1] if (t := _label_file(root, i)).is_file()]):
        return None
    elif listed := next((file for file in files if file.name.lower() in NAME_FILES), None):
        names = dict(enumerate(filter(None, lines(root / listed))))
    elif any(re.match(rb"\W*\d+([ \t]+[\d.]+){4}", contents(text)) for text in texts):
        raise BadInput(f"{root} has YOLO labels but nothing that names the classes. Add a data.yaml with names.")
    else:
        return None
    annotated = [
        Annotated(image, split, _boxes(_label_file(root, image), names), None) for image, split in placed.items()
    ]
    return assembled(root, annotated)


def _parsed(file: Path) -> dict[str, Any]:
    raw = contents(file)
    try:
        data = yaml.safe_load(raw) if b"names" in raw.lower().replace(b"\0", b"") else None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInput(f"{file} is not well-formed YAML: {' '.join(str(error).split())}.") from None
    return {str(key).lower(): value for key, value in data.items()} if isinstance(data, dict) else {}


def _names(names: Any, file: Path) -> dict[int, str]:
    pairs = names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else ()
    found = {int(number(index, file, "each key of names")): name for index, name in pairs}
    if not found or not all(isinstance(name, str | int | float) for name in found.values()):
        raise BadInput(f"In {file}, names must be a list of the classes' names.")
    if any(isinstance(name, bool) for name in found.values()):
        raise BadInput(f"In {file}, put names such as yes, no, on and off in quotes: YAML reads them as true or false.")
    return {index: str(name) for index, name in found.items()}


def _listed(data: dict[str, Any], root: Path, file: Path) -> Iterator[tuple[PurePosixPath, Split]]:
    """Where two splits name the same place, it is the earlier one's, and the later is made."""
    bases = [file.parent / str(data["path"]), file.parent] if isinstance(data.get("path"), str) else [file.parent]
    seen = set()
    for split, key in sorted((SPLIT_WORDS[key], key) for key in data.keys() & SPLIT_WORDS.keys()):
        for entry in filter(None, data[key] if isinstance(data[key], list) else [data[key]]):
            place = _located(entry, bases) if isinstance(entry, str) else None
            if place is None and split is Split.TEST:
                continue  # Exporters write this key whether or not there is such a split.
            if place is None:
                raise BadInput(f"In {file}, {key} names a place that does not exist.")
            if place in seen:
                continue
            seen.add(place)
            named = () if place.is_dir() else filter(None, lines(place, 10**9))
            found = walk(place) if place.is_dir() else (_located(n, [place.parent, *bases]) or root / n for n in named)
            for image in found:
                if image.suffix.lower() in SUFFIXES:
                    yield PurePosixPath(Path(os.path.relpath(image, root)).as_posix()), split


def _located(entry: str, bases: list[Path]) -> Path | None:
    """Paths are often those of the machine that the set was made on, so ever shorter endings are tried."""
    parts = PurePosixPath(entry.replace("\\", "/")).parts
    tried = (base.joinpath(*parts[start:]) for start in range(len(parts) or 1) for base in bases)
    return next((Path(os.path.normpath(path)) for path in tried if path.exists()), None)


def _label_file(root: Path, image: PurePosixPath) -> Path:
    """Under labels in place of the last folder named images, or else beside the image."""
    beside = (root / image).with_suffix(".txt")
    parts = list(beside.parts)
    for index in [i for i, part in enumerate(parts[:-1]) if part.lower() == "images"][-1:]:
        parts[index] = {"Images": "Labels", "IMAGES": "LABELS"}.get(parts[index], "labels")
    return Path(*parts) if Path(*parts).is_file() else beside


def _boxes(file: Path, names: dict[int, str]) -> list[Box]:
    """A line is a class and a box's centre, width and height, or a class and the points of an outline."""
    boxes = []
    for place, line in enumerate(lines(file) if file.is_file() else [], 1):
        if not line or line.startswith("#"):
            continue
        words = re.split(r"[,;]?[\s;]+" if re.search(r"[\s;]", line) else ",", line.rstrip(",;"))
        label, *values = (number(word.strip('"'), file, f"each field of line {place}") for word in words)
        if label not in names:
            raise BadInput(f"In {file}, the class on line {place} is {label:g}, and the names have no such number.")
        if len(values) < 4 or (len(values) > 5 and len(values) % 2):
            raise BadInput(f"In {file}, line {place} must be a class, x, y, width and height.")
        if max(values) > 1.5:
            raise BadInput(f"In {file}, line {place} is in pixels. YOLO's numbers are shares of the image, up to 1.")
        x, y, width, height = *values[:2], max(values[2], 0), max(values[3], 0)
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        if len(values) > 5:
            corners = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
        boxes.append(Box(names[int(label)], corners))
    return boxes
