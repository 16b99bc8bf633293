"""What `predict` can write besides its lines: pictures with their boxes, and COCO's results."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from optomotor.algorithms.faster_rcnn.detector import Detector
from optomotor.compiling import jax_session
from optomotor.data import live
from optomotor.data.pictures import PixelRange, load_upright
from optomotor.errors import BadInput
from optomotor.jsontypes import Json
from optomotor.reports.drawing import colour, draw_boxes
from optomotor.tasks.detection.labels import write_labels
from optomotor.tasks.images.models import ImageModel
from optomotor.tasks.kind import PredictOptions
from optomotor.tasks.predictions import Prediction, predict_files
from optomotor.training.folder import RunFolder, atomic_write, read_json

COCO_MIN_SCORE = 0.01
"""COCO ranks the boxes itself, and unsure ones only raise its score."""


def predict_boxes(
    run: RunFolder, model: ImageModel[Detector], files: Sequence[str], options: PredictOptions
) -> Iterator[Json]:
    """The `predict` verb for a detector."""
    detector = model.network
    if options.coco and options.min_score is None:
        if options.labels:
            raise BadInput(
                "--coco keeps unsure boxes, which make poor labels. Give --min-score, or use them one at a time."
            )
        options = options._replace(min_score=COCO_MIN_SCORE)
    predictions = predict_files(model, files, options)
    if options.labels:
        predictions = write_labels(predictions, files, detector.classes, options.labels)
    if options.coco:
        predictions = write_coco(predictions, detector.classes, read_json(run.splits) or {}, options.coco)
    if options.out:
        predictions = write_pictures(predictions, detector.classes, detector.pixel_range, RunFolder(options.out).make())
    with jax_session():
        yield from (prediction.line for prediction in predictions)


def write_pictures(
    predictions: Iterable[Prediction], classes: tuple[str, ...], pixel_range: PixelRange | None, out: Path
) -> Iterator[Prediction]:
    """Write each image or video with its boxes into `out`, under a name that is not yet taken."""
    from optomotor.reports.video import video_writer

    add: Callable[[np.ndarray], None]
    source = ""
    with contextlib.ExitStack() as films, live.ending_normally(lambda: live.is_live(source)) as stops:
        for prediction in predictions:
            if prediction.picture is not None:
                boxes = [
                    (b["box"], colour(classes.index(b["label"])), f"{b['label']} {b['score']:.2f}")
                    for b in prediction.line["boxes"]
                ]
                picture = draw_boxes(load_upright(prediction.picture, 3, pixel_range), boxes)
                frame = prediction.line.get("frame", 0)
                if not frame or prediction.line["file"] != source:  # A camera's first frames may have been dropped.
                    source = prediction.line["file"]
                    films.close()
                    path = _unused(out, Path(prediction.line["file"]).stem, ".mp4" if prediction.rate else ".jpg")
                    add = (
                        films.enter_context(video_writer(path, prediction.rate)) if prediction.rate else lambda _: None
                    )
                if prediction.rate:
                    add(np.asarray(picture))
                else:
                    with atomic_write(path) as partial:
                        picture.save(partial, "jpeg", quality=92)
                prediction.line["picture"] = str(path)
            yield prediction
    if stops:
        raise stops[0]


def write_coco(
    predictions: Iterable[Prediction], classes: tuple[str, ...], recorded: Json, out: Path
) -> Iterator[Prediction]:
    """Write COCO's list of results. A run on COCO files gives their own ids for its classes and its images."""
    if out.is_file() and out.read_bytes().lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"{"):
        raise BadInput(f"{out} holds annotations or other data, not results. Give --coco a new file.")
    categories = dict(zip(classes, recorded.get("class_ids") or itertools.count(1), strict=False))
    known = recorded.get("image_ids", {})
    with atomic_write(out) as partial, partial.open("w", encoding="utf-8") as file:
        separator = "[\n"
        for number, prediction in enumerate(predictions, 1):
            parts, stem = Path(os.path.realpath(prediction.line["file"])).parts, Path(prediction.line["file"]).stem
            ids = (known[name] for start in range(len(parts)) if (name := "/".join(parts[start:])) in known)
            image = next(
                ids, int(stem) if stem.isdecimal() and not prediction.rate and not known else number + len(known)
            )
            for box in prediction.line.get("boxes", ()):
                x0, y0, x1, y1 = box["box"]
                entry = {"image_id": image, "category_id": categories[box["label"]], "score": box["score"]}
                entry |= {"bbox": [x0, y0, round(x1 - x0, 2), round(y1 - y0, 2)], "file_name": prediction.line["file"]}
                file.write(separator + json.dumps(entry))
                separator = ",\n"
            yield prediction
        file.write("\n]\n" if separator == ",\n" else "[]\n")


def _unused(folder: Path, stem: str, suffix: str) -> Path:
    names = (f"{stem}{'' if number == 1 else f'-{number}'}{suffix}" for number in itertools.count(1))
    return next(folder / name for name in names if not os.path.lexists(folder / name))
