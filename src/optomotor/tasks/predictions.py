"""Files, folders, videos and cameras through a model, a few at a time, so that memory does not grow with them."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from optomotor.compiling import jax_session
from optomotor.data import live
from optomotor.data.listing import walk
from optomotor.data.pictures import IMAGE_SUFFIXES, ImageInfo, Picture, UnreadableImage
from optomotor.data.videos import VIDEO_SUFFIXES, VideoFrame, video_frames
from optomotor.errors import BadInput
from optomotor.jsontypes import Json
from optomotor.machine import parallel_map
from optomotor.tasks.kind import PredictOptions
from optomotor.training.folder import RunFolder


class Prediction(NamedTuple):
    """One image or frame on its way."""

    line: Json
    picture: Picture | None = None
    rate: Fraction | None = None
    """Of the video that it is a frame of."""
    framed: tuple[np.ndarray, ImageInfo] | None = None


class PictureModel(Protocol):
    batch: int

    def framed(self, picture: Picture) -> tuple[np.ndarray, ImageInfo]:
        """Read the picture and bring it to the network's size."""

    def answers(self, pixels: np.ndarray, headers: Sequence[ImageInfo], options: PredictOptions) -> list[Json]:
        """Give what the `predict` verb says of each."""


def predict_lines(run: RunFolder, model: PictureModel, files: Iterable[str], options: PredictOptions) -> Iterator[Json]:
    """The `predict` verb, for a model that gives no boxes."""
    if options.out or options.coco or options.labels:
        raise BadInput(f"--out, --coco and --labels write boxes, and {run.path} is not a detector.")
    with jax_session():
        yield from (prediction.line for prediction in predict_files(model, files, options))


def predict_files(model: PictureModel, files: Iterable[str], options: PredictOptions) -> Iterator[Prediction]:
    """In the order given. What cannot be read has an error in its line."""
    keep_pictures = bool(options.out)

    def read(prediction: Prediction) -> Prediction:
        try:
            framed = None if prediction.picture is None else model.framed(prediction.picture)
            return prediction._replace(framed=framed, picture=prediction.picture if keep_pictures else None)
        except UnreadableImage as reason:
            return Prediction({**prediction.line, "error": str(reason)})

    for is_live, names in itertools.groupby(files, _is_live):
        unread = itertools.chain.from_iterable(map(_read_pictures, names))
        # A live frame is answered at once, and does not wait for a batch to fill.
        size = 1 if is_live else min(model.batch, 16 if keep_pictures else 256)
        predictions = map(read, unread) if is_live else parallel_map(read, unread, min(size, 32))
        while batch := list(itertools.islice(predictions, size)):
            if good := [prediction for prediction in batch if prediction.framed]:
                pixels, headers = zip(*(prediction.framed for prediction in good), strict=True)
                for prediction, answer in zip(good, model.answers(np.stack(pixels), headers, options), strict=True):
                    prediction.line.update(answer)
            yield from batch


def _is_live(name: str) -> bool:
    """A folder of images may well be called webcam."""
    return live.is_live(name) and not os.path.isdir(name)  # noqa: PTH112  (A URL may be no valid path.)


def _read_pictures(name: str) -> Iterator[Prediction]:
    path = Path(name).expanduser()
    try:
        if _is_live(name):
            yield from _label_frames(live.without_secrets(name), live.live_frames(name))
        elif path.is_dir():
            inside = (file for file in walk(path) if file.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES)
            if (first := next(inside, None)) is None:
                raise UnreadableImage("the folder holds no images")
            for file in itertools.chain([first], inside):
                yield from _read_pictures(str(file))
        elif path.suffix.lower() in VIDEO_SUFFIXES:
            yield from _label_frames(name, enumerate(video_frames(path)))
        else:
            yield Prediction({"file": name}, path)
    except BadInput as reason:
        yield Prediction({"file": live.without_secrets(name), "error": str(reason)})


def _label_frames(name: str, frames: Iterable[tuple[int, VideoFrame]]) -> Iterator[Prediction]:
    for number, frame in frames:
        yield Prediction({"file": name, "frame": number, "seconds": round(frame.seconds, 4)}, frame.pixels, frame.rate)
