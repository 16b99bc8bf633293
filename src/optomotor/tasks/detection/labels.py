"""A detector's boxes as labels, for a person to correct in a labelling tool. No label file is ever overwritten."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from optomotor.data import live
from optomotor.data.videos import VIDEO_SUFFIXES
from optomotor.errors import BadInput
from optomotor.jsontypes import Json
from optomotor.tasks.predictions import Prediction
from optomotor.training.folder import RunFolder, check_output, write_text


def write_labels(
    predictions: Iterable[Prediction], files: Sequence[str], classes: tuple[str, ...], out: Path
) -> Iterator[Prediction]:
    """Images are named from the deepest folder that holds all of `files`."""
    paths = [Path(name).expanduser().absolute() for name in files]
    for name, path in zip(files, paths, strict=True):
        if (live.is_live(name) or path.suffix.lower() in VIDEO_SUFFIXES) and not os.path.isdir(path):  # noqa: PTH112
            raise BadInput(f"--labels is for image files, and {live.without_secrets(name)} is a video.")
    root = Path(os.path.commonpath([os.path.normpath(path if path.is_dir() else path.parent) for path in paths]))
    write = _write_coco if out.suffix.lower() == ".json" else _write_yolo
    return write(predictions, root, classes, out)


def _write_yolo(
    predictions: Iterable[Prediction], root: Path, classes: tuple[str, ...], out: Path
) -> Iterator[Prediction]:
    names_file = RunFolder(out).make() / "classes.txt"
    if not names_file.exists():
        write_text(names_file, "".join(f"{name}\n" for name in classes))
    elif names_file.read_text(encoding="utf-8-sig", errors="replace").split() != " ".join(classes).split():
        raise BadInput(f"{names_file} lists other classes than the model's. Give --labels a new folder.")
    for prediction in predictions:
        if prediction.framed and not prediction.rate:
            path = out / _relative_name(prediction, root).with_suffix(".txt")
            is_taken = os.path.lexists(path)
            if not is_taken:
                header = prediction.framed[1]
                rows = (_yolo_row(box, classes, (header.width, header.height)) for box in prediction.line["boxes"])
                RunFolder(path.parent).make()
                write_text(path, "".join(rows))
            prediction.line["labels_kept" if is_taken else "labels"] = str(path)
        yield prediction


def _yolo_row(box: Json, classes: tuple[str, ...], size: tuple[int, int]) -> str:
    start, end = np.reshape(box["box"], (2, 2)) / size
    numbers = " ".join(f"{each:.6f}" for each in (*(start + end) / 2, *(end - start)))
    return f"{classes.index(box['label'])} {numbers}\n"


def _write_coco(
    predictions: Iterable[Prediction], root: Path, classes: tuple[str, ...], out: Path
) -> Iterator[Prediction]:
    if os.path.lexists(check_output(out, ".json", "--labels")):
        raise BadInput(f"{out} exists, and may hold corrected labels. Give --labels a new file.")
    folder = Path(os.path.normpath(out.absolute().parent))
    root = folder if root.is_relative_to(folder) else root  # Tools look for an image from the file's own folder.
    images: list[Json] = []
    annotations: list[Json] = []
    for prediction in predictions:
        if prediction.framed and not prediction.rate:
            header = prediction.framed[1]
            name = _relative_name(prediction, root).as_posix()
            images.append({"id": len(images) + 1, "file_name": name, "width": header.width, "height": header.height})
            for box in prediction.line["boxes"]:
                x0, y0, x1, y1 = box["box"]
                width, height = round(x1 - x0, 2), round(y1 - y0, 2)
                ids = {
                    "id": len(annotations) + 1,
                    "image_id": len(images),
                    "category_id": classes.index(box["label"]) + 1,
                }
                annotations.append({**ids, "bbox": [x0, y0, width, height], "area": width * height, "iscrowd": 0})
        yield prediction
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    info = {"description": "Model-labelled by Optomotor"}
    write_text(out, json.dumps({"info": info, "categories": categories, "images": images, "annotations": annotations}))


def _relative_name(prediction: Prediction, root: Path) -> Path:
    return Path(os.path.relpath(prediction.line["file"], root))
