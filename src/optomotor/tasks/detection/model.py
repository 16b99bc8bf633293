"""A trained detector: in Python, and as an ONNX file."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optomotor.algorithms.faster_rcnn.boxes import cluster_nms
from optomotor.algorithms.faster_rcnn.network import MAX_PROPOSALS, Detector, Geometry, detect
from optomotor.data.pictures import ImageInfo, fitted_size
from optomotor.exports.signatures import IMAGE, Signature, TensorSpec
from optomotor.jsontypes import Json
from optomotor.nets.runtime import Session
from optomotor.tasks.images.models import ImageModel, image_spec
from optomotor.tasks.kind import PredictOptions

SURE = 0.5
"""The lowest score of a box that is shown by default."""
CHECKED_BOXES = 5


class DetectorModel(ImageModel[Detector]):
    def __init__(self, network: Detector) -> None:
        super().__init__(network)
        self._map_predictor = network.make_map_predictor()

    @property
    def classes(self) -> tuple[str, ...]:
        return self.network.classes

    def predict(self, images: object, min_score: float = SURE) -> Any:
        """A list of {"label", "score", "box"}, the surest first. A box is x0, y0, x1, y1 in the upright image."""
        pixels, headers, several = self._read(images)
        boxes = [answer["boxes"] for answer in self.answers(pixels, headers, PredictOptions(min_score))]
        return boxes if several else boxes[0]

    def answers(self, pixels: np.ndarray, headers: Sequence[ImageInfo], options: PredictOptions) -> list[Json]:
        min_score = SURE if options.min_score is None else options.min_score
        answers = []
        for found, header in zip(self.network.detect_in(pixels, self._map_predictor), headers, strict=True):
            size = np.tile([header.width, header.height], 2)
            corners = (found.boxes * size / np.tile(fitted_size(header, self.network.frame), 2)).clip(0, size).round(2)
            shown = (found.scores >= min_score) & (found.scores > 0) & (corners[:, 2:] > corners[:, :2]).all(1)
            rows = zip(found.labels[shown], found.scores[shown].tolist(), corners[shown].tolist(), strict=True)
            answers.append(
                {"boxes": [{"label": self.classes[k], "score": round(p, 6), "box": box} for k, p, box in rows]}
            )
        return answers


def detector_signature(detector: Detector) -> Signature:
    detector = jax.tree.map(np.asarray, detector)
    taps = Geometry.of(detector.backbone).taps
    signature = Signature(
        "detector",
        [image_spec(detector)],
        _describe_outputs(MAX_PROPOSALS),
        functools.partial(_differences, DetectorModel(detector)),
        function=functools.partial(_detect_with_retries, detector),
        stack=detector.backbone,
        record=lambda graph, activations: [activations[tap] for tap in taps],
        classes=detector.classes,
        batched=False,  # NMS is a loop over one image's boxes.
    )
    portable = signature._replace(
        outputs=_describe_outputs(detector.proposals),
        differences=functools.partial(_differences, DetectorModel(dataclasses.replace(detector, retries=False))),
        function=functools.partial(_detect_without_loops, detector),
        batched=True,
    )
    return signature._replace(portable=portable)


def _describe_outputs(rows: int) -> list[TensorSpec]:
    return [
        TensorSpec("boxes", "float32", (rows, 4), "x0, y0, x1, y1 in the image's pixels, after NMS.", boxes=True),
        TensorSpec("scores", "float32", (rows,), "Falling, then 0 for rows that hold no box. 0.5 is a good cut."),
        TensorSpec("labels", "int64", (rows,), "Each box's place in classes."),
    ]


def _differences(model: DetectorModel, session: Session, images: np.ndarray) -> Iterator[np.ndarray]:
    side = max(images.shape[1:3])
    for predicted, boxes, scores, labels in zip(model.predict(images, 0), *session({IMAGE: images}), strict=True):
        for each in predicted[:CHECKED_BOXES]:
            apart = np.maximum(np.abs(boxes - each["box"]).max(1) / side, np.abs(scores - each["score"]))
            yield np.where(labels == model.classes.index(each["label"]), apart, 1).min()
        yield abs(scores[0] - (predicted[0]["score"] if predicted else 0))


def _detect_without_loops(model: Detector, *maps: jax.Array) -> list[jax.Array]:
    """It takes the backbone's maps for a batch of one image."""
    geometry = Geometry.of(model.backbone)
    *found, _, _ = detect(model.heads, jnp.asarray(model.anchors), maps, geometry, model.proposals, cluster_nms)
    return [each[None] for each in found]


def _detect_with_retries(model: Detector, *image_maps: jax.Array) -> list[jax.Array]:
    """It takes the backbone's maps for one image. Where even the last proposal looks like an object, it takes more."""
    geometry = Geometry.of(model.backbone)
    anchors = jnp.asarray(model.anchors)
    maps = [each[None] for each in image_maps]

    def look(count: int) -> list[jax.Array]:
        *found, _, objectness = detect(model.heads, anchors, maps, geometry, count)
        found = [jnp.pad(x, [(0, MAX_PROPOSALS - count)] + [(0, 0)] * (x.ndim - 1)) for x in found]
        if count == MAX_PROPOSALS:
            return found
        return jax.lax.cond(objectness[-1] > 0.5, lambda: look(min(4 * count, MAX_PROPOSALS)), lambda: found)

    return look(model.proposals)
