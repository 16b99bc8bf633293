"""A whole detector, and how it runs on images: the backbone in onnxruntime or JAX, and then the heads in JAX."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, cast

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from optomotor.algorithms.faster_rcnn.boxes import Detections
from optomotor.algorithms.faster_rcnn.network import MAX_PROPOSALS, Geometry, Heads, Search, detect
from optomotor.algorithms.faster_rcnn.tiling import FrameDetector, Tiling
from optomotor.algorithms.inference import Predictor
from optomotor.compiling import compiled
from optomotor.data.dataset import ScaledImages, Subset
from optomotor.data.pictures import ImageShape, PixelRange
from optomotor.machine import parallel_map
from optomotor.nets.layer import Layer
from optomotor.nets.sequential import Sequential

USUAL_THRESHOLD = 0.5

BoxedImages = Subset | ScaledImages


class Detector(eqx.Module):
    backbone: Sequential
    heads: Heads
    anchors: Array | np.ndarray
    """Its shape is (4, anchors)."""
    proposals: int = eqx.field(static=True)
    classes: tuple[str, ...] = eqx.field(static=True)
    context: Sequential | None = None
    tiling: Tiling | None = eqx.field(static=True, default=None)
    """With this, the backbone takes one tile of an image."""
    refines: bool = eqx.field(static=True, default=False)
    """As in `Search`."""
    thresholds: tuple[float, ...] = eqx.field(static=True, default=())
    """For each class, the score from which a box is worth acting on. They are chosen when training ends."""
    pixel_range: PixelRange | None = eqx.field(static=True, default=None)
    retries: bool = eqx.field(static=True, default=True)
    """Whether a crowded image gets more proposals. A portable ONNX file cannot branch, so it never does."""
    keeps_aspect: ClassVar[bool] = True

    @property
    def frame(self) -> ImageShape:
        return cast(ImageShape, self.backbone.shape)

    @property
    def encoder(self) -> Sequential:
        return self.backbone + Sequential(({},), (Layer("mean"),), self.backbone.shapes[-1])

    @property
    def thresholds_by_name(self) -> dict[str, float]:
        return dict(zip(self.classes, self.thresholds or [USUAL_THRESHOLD] * len(self.classes), strict=True))

    def min_scores(self, min_score: float | None = None) -> np.ndarray:
        """Give the lowest score that is shown for each class: `min_score`, or else its own threshold."""
        scores = self.thresholds_by_name.values()
        return np.array([score if min_score is None else min_score for score in scores], np.float32)

    def detect_with(self, detect_in_frames: FrameDetector, images: Iterable[np.ndarray]) -> Iterator[Detections]:
        """The images have the size of the frame, or with tiling have been scaled."""
        if not (tiling := self.tiling):
            return detect_in_frames(images)
        return (tiling.detect(image, self.frame, detect_in_frames) for image in images)


def more_proposals(count: int) -> int:
    """Give the number to retry a crowded image with. Each one is compiled and exported apart, so there are few."""
    return min(10 * count, MAX_PROPOSALS)


def scale_images(images: Subset, tiling: Tiling | None) -> BoxedImages:
    """Give the images in the size that a detector takes them."""
    return ScaledImages(images, tiling.scale) if tiling else images


class DetectorRunner:
    """Runs one detector on any number of images. Keep it, if there will be more: it builds its graphs only once."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self._geometry = Geometry.of(detector.backbone)
        self._backbone = Predictor(detector.backbone, taps=self._geometry.taps)
        self._context = detector.context and Predictor(detector.context)

    def detect_in(self, images: Iterable[np.ndarray]) -> Iterator[Detections]:
        return self.detector.detect_with(self._detect_in_frames, images)

    def _detect_in_frames(self, frames: Iterable[np.ndarray]) -> Iterator[Detections]:
        """onnxruntime gives each frame one core, so several go through it at a time."""
        each_map = parallel_map if self._backbone.uses_onnxruntime else map
        return map(self.detect_from, each_map(self._compute_maps, frames))

    def detect_from(self, maps: Sequence[Array | np.ndarray], count: int = 0) -> Detections:
        """Detect from one frame's maps. If even the last proposal looks like an object, retry with more."""
        count = count or self.detector.proposals
        search = Search(count, self.detector.refines)
        found = Detections(*jax.device_get(_detect(*self._heads_and_anchors, maps, self._geometry, search)))
        if self.detector.retries and found.objectness[-1] > 0.5 and count < MAX_PROPOSALS:
            return self.detect_from(maps, more_proposals(count))
        return found

    def _compute_maps(self, frame: np.ndarray) -> list[np.ndarray]:
        maps = self._backbone.run_taps(frame[None])
        return [*maps, self._context(frame[None])] if self._context else maps

    @functools.cached_property
    def _heads_and_anchors(self) -> tuple[Heads, Array]:
        return jax.device_put((self.detector.heads, self.detector.anchors))


_detect = compiled(detect, static=("geometry", "search"))
