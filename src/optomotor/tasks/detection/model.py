"""A trained detector in Python."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from optomotor.algorithms.faster_rcnn.detector import Detector, DetectorRunner
from optomotor.data.pictures import ImageInfo, Picture, fitted_size, load_resized, read_info, scaled_size
from optomotor.jsontypes import Json
from optomotor.tasks.images.models import Framed, ImageModel, read_or_refuse
from optomotor.tasks.kind import PredictOptions


class DetectorModel(ImageModel[Detector]):
    def __init__(self, network: Detector) -> None:
        super().__init__(network)
        self._runner = DetectorRunner(network)
        if network.tiling:  # Its images are large, and of any sizes.
            self.batch = 1

    @property
    def classes(self) -> tuple[str, ...]:
        return self.network.classes

    @property
    def thresholds(self) -> dict[str, float]:
        """For each class, the lowest score that `predict` shows by default."""
        return self.network.thresholds_by_name

    def predict(self, images: object, min_score: float | None = None) -> Any:
        """A list of {"label", "score", "box"}, the surest first. A box is x0, y0, x1, y1 in the upright image."""
        options = PredictOptions(min_score)
        if self.network.tiling:
            pictures, several = self._list_pictures(images)
            scaled = (read_or_refuse(self.framed, picture) for picture in pictures)
            answers = [self.answers(pixels[None], [header], options)[0] for pixels, header in scaled]
        else:
            pixels, headers, several = self._read(images)
            answers = self.answers(pixels, headers, options)
        boxes = [answer["boxes"] for answer in answers]
        return boxes if several else boxes[0]

    def framed(self, picture: Picture) -> Framed:
        if not self.network.tiling:
            return self._resize(picture)
        width, height = self._extent(read_info(picture))
        return load_resized(picture, (height, width, self.network.frame[2]), pixel_range=self.network.pixel_range)

    def answers(self, pixels: np.ndarray, headers: Sequence[ImageInfo], options: PredictOptions) -> list[Json]:
        min_scores = self.network.min_scores(options.min_score)
        answers = []
        for detections, header in zip(self._runner.detect_in(pixels), headers, strict=True):
            found = detections.above(min_scores)
            size = np.tile([header.width, header.height], 2)
            corners = (found.boxes * size / np.tile(self._extent(header), 2)).clip(0, size).round(2)
            shown = (corners[:, 2:] > corners[:, :2]).all(1)
            rows = zip(found.labels[shown], found.scores[shown].tolist(), corners[shown].tolist(), strict=True)
            boxes = [{"label": self.classes[label], "score": round(score, 6), "box": box} for label, score, box in rows]
            answers.append({"boxes": boxes})
        return answers

    def _extent(self, header: ImageInfo) -> tuple[int, int]:
        """The width and height that an image has as the network sees it."""
        tiling = self.network.tiling
        return scaled_size(header, tiling.scale) if tiling else fitted_size(header, self.network.frame)
