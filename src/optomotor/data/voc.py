"""Pascal VOC: an XML file for each image, in the standard tree or beside the image."""

import contextlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element, ParseError

import defusedxml.ElementTree

from optomotor.data.boxes import Annotated, Box, Finder, assembled, contents, lines, number
from optomotor.data.collection import Collection, Mark, Split
from optomotor.data.listing import SPLIT_WORDS, split_along
from optomotor.data.pictures import SUFFIXES
from optomotor.errors import BadInput

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(root: Path, files: Sequence[PurePosixPath], images: Sequence[PurePosixPath]) -> Collection | None:
    """None if no XML file is an annotation. An image without one may hold objects, so it is left out."""
    finder, listed, annotated = Finder(images), _listed_splits(root, files), []
    for file in files:
        if file.suffix.lower() != ".xml":
            continue
        image = finder.find(file.name, file) or finder.find(file.stem, file)
        try:
            tree = _parsed(root / file)
        except BadInput:
            if image or file.parent.name.lower() == "annotations":
                raise
            continue  # Some other program's file.
        if tree.tag != "annotation":
            continue
        recorded_name = (tree.findtext("filename") or "").strip()
        image = image or finder.find(recorded_name, file)
        image = image or file.with_name(f"{file.stem}.jpg")  # It is reported with the other unreadable images.
        split = listed.get(file.stem.casefold(), split_along(image.parent.parts))
        boxes = [_box(each, root / file, i) for i, each in enumerate(tree.findall("object"), 1)]
        annotated.append(Annotated(image, split, boxes, (_size(tree, "width"), _size(tree, "height"))))
    if not annotated:
        return None
    described = {each.image.stem for each in annotated}
    return assembled(root, annotated, sum(image.stem not in described for image in images))


def _parsed(file: Path) -> Element:
    try:
        tree = defusedxml.ElementTree.fromstring(contents(file).lstrip(b" \r\n\t"))
    except defusedxml.DefusedXmlException:
        raise BadInput(f"{file} declares XML entities, which are not read. Remove its DOCTYPE.") from None
    except (ParseError, LookupError) as error:
        raise BadInput(f"{file} is not well-formed XML: {error}.") from None
    for element in tree.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return tree


def _box(element: Element, file: Path, place: int) -> Box:
    if not (name := (element.findtext("name") or "").strip()):
        raise BadInput(f"In {file}, object {place} has no name.")
    corners = [number(element.findtext(f"bndbox/{key}"), file, f"{key} of object {place}") for key in CORNERS]
    difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    return Box(name, corners, Mark.DIFFICULT if difficult else Mark.PLAIN)


def _size(tree: Element, side: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(tree.findtext(f"size/{side}") or "")
    return None


def _listed_splits(root: Path, files: Sequence[PurePosixPath]) -> dict[str, Split]:
    """From train.txt, val.txt and test.txt. VOC's lists for its other challenges are no concern of ours."""
    lists = [
        (SPLIT_WORDS[file.stem.lower()], file)
        for file in files
        if file.suffix.lower() == ".txt"
        and file.stem.lower() in SPLIT_WORDS
        and file.parent.name.lower() not in ("segmentation", "layout", "action")
    ]
    listed = {}
    for split, file in sorted(lists):
        for line in filter(None, lines(root / file, 10**9)):
            name = PurePosixPath(line.replace("\\", "/").casefold())
            listed[name.stem if name.suffix in SUFFIXES else name.name] = split
    return listed
