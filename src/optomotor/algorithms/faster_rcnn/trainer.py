"""Training Faster R-CNN: one update on a batch of views, and the checks on the validation images."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, UInt32

from optomotor.algorithms.faster_rcnn import matching
from optomotor.algorithms.faster_rcnn.anchors import anchor_boxes, anchor_shapes
from optomotor.algorithms.faster_rcnn.augment import Window
from optomotor.algorithms.faster_rcnn.boxes import Detections
from optomotor.algorithms.faster_rcnn.context import drop_channels, without_stretching
from optomotor.algorithms.faster_rcnn.detector import Detector, DetectorRunner
from optomotor.algorithms.faster_rcnn.losses import Sampling, detection_loss
from optomotor.algorithms.faster_rcnn.mean_ap import precision_recall
from optomotor.algorithms.faster_rcnn.network import Geometry, Heads, init_heads, join_context
from optomotor.algorithms.faster_rcnn.targets import Targets, pad_boxes
from optomotor.algorithms.faster_rcnn.tiling import Tiling
from optomotor.algorithms.faster_rcnn.views import View, ViewMaker, ViewStream
from optomotor.algorithms.inference import Predictor
from optomotor.algorithms.stages import Metrics, UpdateStep
from optomotor.compiling import compiled
from optomotor.data.dataset import Dataset
from optomotor.devices import shard_batch
from optomotor.nets.optimisers import Optimiser, create_train_state
from optomotor.nets.sequential import Sequential
from optomotor.nets.train_state import TrainState

MOST_VALIDATION_IMAGES = 200
VALIDATION_TILES = 96
FEW_IMAGES = 24
"""How many stand in where there are no validation images, and how many the validation tiles are cut from."""
SAMPLE_IMAGES = 8


class Body(NamedTuple):
    """All of a detector that lies under its heads."""

    backbone: Sequential
    frozen: int
    """How many of the backbone's layers do not learn."""
    context: Sequential | None
    tiling: Tiling | None


class Recipe(NamedTuple):
    width: int
    proposals: int
    """For a whole frame."""
    refines: bool
    sampling: Sampling
    """For a crop."""
    crop: tuple[int, int]
    echoes: int
    most_views: int | None
    batch_size: int
    learning_rate: float
    optimiser: Optimiser
    weight_decay: float


class DetectorTrainer:
    """Its state is a `TrainState` of the backbone's tuned layers, the heads, and flip augmentation's class head."""

    def __init__(self, recipe: Recipe, body: Body, data: Dataset) -> None:
        self.recipe = recipe
        self.body = body
        self.data = data
        self.frozen = body.backbone[: body.frozen]
        self._context = Predictor(without_stretching(body.context), int8=True) if body.context else None
        on_crops = body.backbone.resize((*recipe.crop, data.train.frame[2]))
        self._crops = ViewMaker(data.train, body.tiling, on_crops, body.frozen, self._context)
        # With no validation images there are no checks, and a few training images serve to choose the thresholds.
        held_out = data.validation.spread(MOST_VALIDATION_IMAGES) or data.train.spread(FEW_IMAGES)
        self._frames = ViewMaker(held_out, body.tiling, body.backbone, body.frozen, self._context)
        shapes = anchor_shapes(self._crops.images)
        self._crop_anchors, self._anchors = (
            jax.device_put(anchor_boxes(shapes, maker.geometry.maps, maker.geometry.strides))
            for maker in (self._crops, self._frames)
        )
        self._stream = ViewStream(self._crops, np.asarray(self._crop_anchors), recipe.echoes, recipe.most_views)
        self._checked: tuple[Heads, list[Detections]] | None = None
        self._most_boxes = max(len(data.train.boxes(row).labels) for row in range(len(data.train)))

    def init_state(self, start: Heads | None, rng: np.random.Generator) -> TrainState:
        tuned = self.body.backbone[self.body.frozen :]
        heads = start or init_heads(self._sample_maps(tuned), self.recipe.width, len(self.data.classes), rng)
        flip_head = jax.tree.map(np.zeros_like, heads.classes)
        return create_train_state((tuned, heads, flip_head), self.recipe.optimiser)

    def network(self, train_state: TrainState) -> Detector:
        tuned, heads, _ = train_state.network
        backbone = self.frozen + tuned
        return Detector(
            backbone,
            heads,
            self._anchors,
            self.recipe.proposals,
            self.data.classes,
            self.body.context,
            self.body.tiling,
            self.recipe.refines,
        )

    def prepare(self) -> Iterator[float]:
        """Run the context network first, so that a schedule in minutes does not run on while no updates are made."""
        counts = len(self._crops.images), len(self._frames.images)
        yield from (share * counts[0] / sum(counts) for share in self._crops.prepare())
        yield from ((counts[0] + share * counts[1]) / sum(counts) for share in self._frames.prepare())

    def train_step(self, train_state: TrainState, step: UpdateStep) -> tuple[TrainState, Metrics]:
        recipe = self.recipe
        views, anchor_targets = zip(*self._stream.take_batch(step, recipe.batch_size), strict=True)
        box_targets = pad_boxes([view.boxes for view in views], self._most_boxes)
        mirrored = [np.array(view.mirrored) for view in views]
        targets = map(Targets._make, zip(anchor_targets, box_targets, mirrored, strict=True))
        truth = jax.tree.map(lambda *parts: np.stack(parts), *targets)
        maps = jax.tree.map(lambda *parts: np.concatenate(parts), *((view.maps, view.context) for view in views))
        rate = recipe.learning_rate * step.rate
        seed = step.rng.integers(2**32, dtype=np.uint32)
        hyperparameters = np.array([rate, recipe.weight_decay], np.float32)
        static = self._crops.geometry, recipe.sampling, self.body.frozen
        train_state, metrics = _step(train_state, maps, self._crop_anchors, truth, seed, hyperparameters, *static)
        return train_state, {**metrics, "learning_rate": rate}

    def validate(self, train_state: TrainState) -> float:
        """Measure the mean average precision (mAP) at an IoU of 0.5 on the validation images."""
        detections = self._detect_in_validation(self.network(train_state))
        truth = [view.boxes for view in self._validation_views]
        return precision_recall(detections, truth, len(self.data.classes)).map50

    def choose_thresholds(self, detector: Detector) -> Detector:
        truth = [view.boxes for view in self._validation_views]
        thresholds = matching.choose_thresholds(self._detect_in_validation(detector), truth, len(self.data.classes))
        return dataclasses.replace(detector, thresholds=thresholds)

    def _detect_in_validation(self, detector: Detector) -> list[Detections]:
        """The thresholds are usually chosen for the model that was checked last, so its detections are kept."""
        if self._checked and self._checked[0] is detector.heads:
            return self._checked[1]
        runner = DetectorRunner(detector)
        tuned = detector.backbone[self.body.frozen :]
        static = self._frames.geometry, self.body.frozen
        maps = (_backbone_maps(tuned, view.maps, view.context, *static) for view in self._validation_views)
        self._checked = detector.heads, list(map(runner.detect_from, maps))
        return self._checked[1]

    @functools.cached_property
    def _validation_views(self) -> list[View]:
        """Whole frames. All the tiles of large images would take too long, so a sample of them stands in."""
        maker = self._frames
        count = len(maker.images)
        height, width, _ = maker.geometry.frame

        def make_frame(row: int) -> View:
            return maker.make_view(row, Window(np.ones(2), np.zeros(2), (width, height)))

        def make_tile(number: int) -> View:
            row = number * min(count, FEW_IMAGES) // VALIDATION_TILES
            return maker.make_view(row, maker.choose_window(row, np.random.default_rng(number), augmented=False))

        list(maker.prepare())
        return (
            maker.map(make_tile, range(VALIDATION_TILES)) if self.body.tiling else maker.map(make_frame, range(count))
        )

    def _sample_maps(self, tuned: Sequential) -> list[np.ndarray]:
        """Give the maps of a few frames, by which the heads standardise their inputs."""
        sample = self.data.train.spread(SAMPLE_IMAGES)
        maker = ViewMaker(sample, self.body.tiling, self.body.backbone, self.body.frozen, self._context)
        list(maker.prepare())
        rng = np.random.default_rng(0)
        views = [maker.make_view(row, maker.choose_window(row, rng, augmented=False)) for row in range(len(sample))]
        maps = [_backbone_maps(tuned, view.maps, view.context, maker.geometry, self.body.frozen) for view in views]
        return [np.concatenate(level) for level in zip(*maps, strict=True)]


def _gather_maps(
    tuned: Sequential, frozen_maps: list[Array], context: list[Array], geometry: Geometry, frozen: int
) -> list[Array]:
    """Gather the map for each FPN level: first the frozen layers' maps, and then the tuned layers'."""
    outputs = tuned.outputs(frozen_maps[-1])
    upper = [outputs[tap - frozen] for tap in geometry.taps if tap >= frozen]
    return join_context([*frozen_maps[:-1], *upper, *context])


_backbone_maps = compiled(_gather_maps, static=("geometry", "frozen"))


@functools.partial(compiled, static=("geometry", "sampling", "frozen"))
def _step(
    train_state: TrainState,
    inputs: tuple[list[Array], list[Array]],
    anchors: Float[Array, "4 anchors"],
    truth: Targets,
    seed: UInt32[Array, ""],
    hyperparameters: Float[Array, "2"],
    geometry: Geometry,
    sampling: Sampling,
    frozen: int,
) -> tuple[TrainState, Metrics]:
    (frozen_maps, context), truth = shard_batch((inputs, truth))
    context = [drop_channels(maps, seed) for maps in context]

    def loss(weights: tuple[Sequential, Heads, Sequential]) -> tuple[Array, Metrics]:
        tuned, heads, flip_head = weights
        maps = _gather_maps(tuned, frozen_maps, context, geometry, frozen)
        return detection_loss(heads, flip_head, maps, anchors, truth, seed, geometry, sampling)

    gradient, metrics = jax.grad(loss, has_aux=True)(train_state.network)
    learning_rate, weight_decay = hyperparameters
    return train_state.apply_gradients(gradient, learning_rate, weight_decay=weight_decay), metrics
