"""Training Faster R-CNN. The backbone's frozen layers see each augmented view once, and their maps are cached.

On a CPU those layers cost many times what the rest does, so this is what makes training take minutes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeVar, cast

import jax
import numpy as np
from jaxtyping import Array, Float, UInt32

from optomotor.algorithms.backbone_choice import pass_seconds
from optomotor.algorithms.faster_rcnn.anchors import anchor_boxes, anchor_shapes, box_sides, frame_for
from optomotor.algorithms.faster_rcnn.augment import make_view
from optomotor.algorithms.faster_rcnn.backbone import COARSEST_STRIDE, complete_pyramid, drop_coarsest_stage
from optomotor.algorithms.faster_rcnn.losses import Sampling, Targets, detection_loss
from optomotor.algorithms.faster_rcnn.mean_ap import precision_recall
from optomotor.algorithms.faster_rcnn.network import (
    MAX_PROPOSALS,
    Detections,
    Detector,
    Geometry,
    Heads,
    init_heads,
)
from optomotor.algorithms.inference import Predictor
from optomotor.algorithms.stages import Curriculum, Metrics, Stage, TaskInfo, UpdateStep
from optomotor.algorithms.supervised import make_standardiser
from optomotor.compiling import compiled
from optomotor.data.dataset import Dataset
from optomotor.data.image_set import Boxes, BoxFlag, Split
from optomotor.data.pictures import ImageShape
from optomotor.devices import shard_batch
from optomotor.errors import BadInput
from optomotor.machine import free_memory, parallel_map
from optomotor.nets.backbones import sources
from optomotor.nets.layer_spec import parse_layers
from optomotor.nets.optimisers import Optimiser, create_train_state
from optomotor.nets.options import FINETUNE_HELP, Finetune
from optomotor.nets.pretrained import count_frozen_layers, cut_to_feature_maps
from optomotor.nets.sequential import Sequential
from optomotor.nets.train_state import TrainState
from optomotor.settings import setting, with_defaults

SCRATCH_BACKBONE = (
    "conv(16, size=4, stride=2), conv(32, size=4, stride=2), conv(32), conv(64, size=4, stride=2), conv(64)"
)
CACHE_BYTES = 1.4e9
"""The memory for cached feature maps and one update together. Maps that do not fit are computed each time."""
UPDATE_BYTES = 1500
"""The memory that an update takes for each anchor of each image in a minibatch."""
USUAL_IMAGES = 4500
FEWEST_EPOCHS, MOST_EPOCHS = 4, 60
EPOCHS_PER_VIEW = 3
MOST_USUAL_PROPOSALS = 512
"""The most proposals by default. In a more crowded image, the detector retries with more."""
USUAL_MINUTES = 3
PASS_SHARE, VIEWS_SHARE = 0.25, 0.45
"""The shares of the budget that a transformer may take for one view of every image, and for all views."""

Example = tuple[list[np.ndarray], Targets]
"""The frozen layers' feature maps for one view of an image, and its ground truth."""
CacheKey = tuple[int | str, int]
Cached = TypeVar("Cached")


@dataclasses.dataclass(frozen=True)
class FasterRCNN:
    """Faster R-CNN with a feature pyramid: the default for images with boxes."""

    pretrained: str = setting(None, sources.HELP)
    finetune: Finetune = setting(None, FINETUNE_HELP)
    layers: str = setting(None, "The backbone's layers when it starts from scratch, written as for cnn.")
    width: int = setting(64, "The number of channels in the feature pyramid (FPN).", 8, 1024)
    proposals: int = setting(None, "How many RPN proposals the box head scores in each image.", 2, MAX_PROPOSALS)
    regions: int = setting(None, "How many proposals are sampled as RoIs for training.", 2, MAX_PROPOSALS)
    views: int = setting(
        None, "The most augmented views of an image that are cached. 0 makes a new one each time.", 0, 1000
    )
    batch_size: int = setting(4, "Images in a minibatch.", 1, 1024)
    learning_rate: float = setting(3e-3, "The peak learning rate.", 0, 1)
    optimiser: Optimiser = setting("muon", "The optimiser that updates the weights.")
    weight_decay: float = setting(0.1, "Shrinks the weights by this times the learning rate, each step.", 0, 10)

    def fit_to(self, task: TaskInfo) -> Self:
        # ImageNet's features are of little use on images that are only a few cells of its last map across.
        large = max(task.found.typical[:2]) >= 128
        wanted = large and self.layers is None and not task.has_encoder
        source = sources.resolve_source(self.pretrained, wanted, task.has_encoder)
        self = dataclasses.replace(self, pretrained=sources.RESNET_18 if source == sources.ANY else source)
        from_scratch = self.pretrained == sources.NONE and not task.has_encoder
        # On a CPU's budget, tuning a pretrained backbone allows so few updates that it often ends far worse.
        finetune = "all" if self.pretrained == sources.NONE else "none"
        self = with_defaults(self, layers=SCRATCH_BACKBONE if from_scratch else "", finetune=finetune)
        training = np.flatnonzero(task.found.splits == Split.TRAIN).tolist()
        most_boxes = max((len(task.found.boxes[i].labels) for i in training), default=0)
        self = with_defaults(self, proposals=min(max(3 * _round_up_to_8(most_boxes), 48), MOST_USUAL_PROPOSALS))
        self = with_defaults(self, regions=min(max(2 * self.proposals // 3, 2), 256))
        if self.regions > self.proposals:
            raise BadInput(f"regions must be at most proposals, which is {self.proposals}.")
        views = 24
        if transformer := self._transformer(task):
            frame = (task.size[0], task.size[-1], 3) if task.size else self.frame(task)
            passes = VIEWS_SHARE * _budget_seconds(task) / pass_seconds(task, cut_to_feature_maps(transformer, frame))
            views = int(np.clip(round(passes), 1, views))
        return with_defaults(self, views=0 if self.finetune == "all" else views)

    def frame(self, task: TaskInfo) -> ImageShape:
        """A transformer's cost grows faster than the area, so its frame is cut to what the budget pays for."""
        frame = wanted = frame_for(task.found)
        if transformer := self._transformer(task):
            patch = transformer.stride
            for zoom in np.arange(1, 0.1, -0.02):
                height, width = (max(round(zoom * side / patch), 2) * patch for side in wanted[:2])
                frame = height, width, 3
                if pass_seconds(task, cut_to_feature_maps(transformer, frame)) <= PASS_SHARE * _budget_seconds(task):
                    break
        return frame

    def _transformer(self, task: TaskInfo) -> Sequential | None:
        """Give the encoder that the run starts from, if it is a transformer."""
        encoder = task.encoder if self.pretrained == sources.NONE else task.load_backbone(self.pretrained)
        return encoder if encoder and encoder.is_transformer else None

    def make_curriculum(self, data: Dataset, encoder: Sequential | None, rng: np.random.Generator) -> Curriculum:
        if not any((data.train.boxes(row).marks == BoxFlag.PLAIN).any() for row in range(len(data.train))):
            raise BadInput("No training image has a box.")
        backbone, frozen = self._build_backbone(data, encoder, rng)
        trainer = DetectorTrainer(self, data, backbone, frozen, rng)
        steps = math.ceil(_usual_images(len(data.train)) / min(self.batch_size, len(data.train)))
        stages = [Stage("training", steps, trainer.train_step, prepare=trainer.prepare)]
        return Curriculum(trainer.state, stages, trainer.network, trainer.validate, 0.4, frozen=trainer.frozen)

    def _build_backbone(
        self, data: Dataset, encoder: Sequential | None, rng: np.random.Generator
    ) -> tuple[Sequential, int]:
        """Add layers until the backbone has a map for each FPN level. Also gives how many layers are frozen."""
        if encoder and np.median(box_sides(data.train).prod(1)) <= (2 * COARSEST_STRIDE) ** 2:
            encoder = drop_coarsest_stage(encoder, rng)
        stack = (encoder or make_standardiser(data.train)).extend(parse_layers(self.layers, "relu"), rng)
        stack = complete_pyramid(stack, rng)
        return stack, count_frozen_layers(encoder, self.finetune) if encoder else 0


class DetectorTrainer:
    """Its state is a `TrainState` of the backbone's tuned layers, the heads, and flip augmentation's class head."""

    def __init__(
        self, settings: FasterRCNN, data: Dataset, backbone: Sequential, frozen: int, rng: np.random.Generator
    ) -> None:
        self.settings = settings
        self.data = data
        self.geometry = Geometry.of(backbone)
        anchors = anchor_boxes(anchor_shapes(data.train), self.geometry.maps, self.geometry.strides)
        self.anchors = jax.device_put(anchors)
        self.frozen = backbone[:frozen]
        self._frozen_taps = (*(tap for tap in self.geometry.taps if tap < frozen), frozen)
        self._frozen_predictor = Predictor(self.frozen, int8=True, taps=self._frozen_taps)
        self._is_prepared = False
        self._box_slots = _round_up_to_8(max(len(data.train.boxes(row).labels) for row in range(len(data.train))))
        self._cache: dict[CacheKey, object] = {}
        view_bytes = 2 * sum(math.prod(backbone.shapes[tap]) for tap in self._frozen_taps)
        budget = max(CACHE_BYTES - UPDATE_BYTES * anchors.shape[1] * settings.batch_size, CACHE_BYTES / 4)
        self._planned_views = int(budget / view_bytes)
        # Where memory is short the views are the same, and more of them are computed again.
        self._cache_capacity = int(min(budget, free_memory() / 2) / view_bytes)
        tuned = backbone[frozen:]
        samples = [
            _backbone_maps(tuned, self._run_frozen_layers(image), self.geometry, frozen)
            for image in data.train.spread(8)[:]
        ]
        level_samples = [np.concatenate(maps) for maps in zip(*samples, strict=True)]
        heads = init_heads(level_samples, settings.width, len(data.classes), rng)
        flip_head = jax.tree.map(np.zeros_like, heads.classes)
        self.state = create_train_state((tuned, heads, flip_head), settings.optimiser)

    def network(self, train_state: TrainState) -> Detector:
        tuned, heads, _ = train_state.network
        return Detector(self.frozen + tuned, heads, self.anchors, self.settings.proposals, self.data.classes)

    def validate(self, train_state: TrainState) -> float:
        """Measure the mean average precision (mAP) at an IoU of 0.5 on the validation images."""
        images = self.data.validation
        detector = self.network(train_state)
        tuned, _, _ = train_state.network

        def run_frozen_layers(row: int) -> list[np.ndarray]:
            return self._get_or_compute(("validation", row), lambda: self._run_frozen_layers(images[row]))

        detections: list[Detections] = []
        for frozen_maps in self._map(run_frozen_layers, range(len(images))):
            detections += detector.detect_from(
                _backbone_maps(tuned, frozen_maps, self.geometry, len(self.frozen.layers))
            )
        truth = [images.boxes(row) for row in range(len(images))]
        return precision_recall(detections, truth, len(self.data.classes)).map50

    def prepare(self) -> Iterator[float]:
        """Cache each image's first view, so that a schedule in minutes does not run on while few updates are made."""
        count = min(len(self.data.train), self._cache_capacity) if self.settings.views else 0
        if not self._is_prepared:
            unchanged = functools.partial(self._cached_example, number=0, seed=0)  # The first view is not random.
            yield from (done / count for done, _ in enumerate(self._map(unchanged, range(count)), 1))
        self._is_prepared = True

    def train_step(self, train_state: TrainState, step: UpdateStep) -> tuple[TrainState, Metrics]:
        settings = self.settings
        count = len(self.data.train)
        epoch = step.epoch(count, settings.batch_size)
        rows = step.rows(count, settings.batch_size).tolist()
        examples = list(self._map(functools.partial(self._next_example, epoch=epoch, seed=step.seed), rows))
        frozen_maps, truth = jax.tree.map(lambda *parts: np.concatenate(parts), *examples)
        truth = truth.trim_padding()
        rate = settings.learning_rate * step.rate
        seed = step.rng.integers(2**32, dtype=np.uint32)
        sampling = Sampling(settings.proposals, settings.regions)
        hyperparameters = np.array([rate, settings.weight_decay], np.float32)
        train_state, metrics = _step(
            train_state,
            frozen_maps,
            self.anchors,
            truth,
            seed,
            hyperparameters,
            self.geometry,
            sampling,
            len(self.frozen.layers),
        )
        return train_state, {**metrics, "learning_rate": rate}

    def _next_example(self, row: int, epoch: int, seed: int) -> Example:
        """Choose a view of an image. It gets a new one every few epochs, and between those reuses cached ones."""
        if not self.settings.views:
            return self._make_example(row, 2 + row + epoch, seed)
        affordable_views = self._planned_views // (len(self.data.train) + len(self.data.validation) // 4)
        most_views = min(self.settings.views, max(affordable_views, 2))
        newest, age = divmod(epoch + row % EPOCHS_PER_VIEW, EPOCHS_PER_VIEW)
        needs_new_view = newest < most_views and not age
        number = newest if needs_new_view else (row + epoch) % min(newest + 1, most_views)
        return self._cached_example(row, number, seed)

    def _cached_example(self, row: int, number: int, seed: int) -> Example:
        return self._get_or_compute((row, number), lambda: self._make_example(row, number, seed))

    def _make_example(self, row: int, number: int, seed: int) -> Example:
        train = self.data.train
        rng = np.random.default_rng([seed, 5, row, number])
        view = make_view(train[row], train.boxes(row), train.extent(row), number, rng)
        return self._run_frozen_layers(view.image), _make_targets(view.boxes, view.mirrored, self._box_slots)

    def _run_frozen_layers(self, image: np.ndarray) -> list[np.ndarray]:
        """Each image goes through alone, so that its feature maps never depend on the rest of a batch."""
        if not self.frozen.layers:
            return [image[None]]
        return self._frozen_predictor.run_taps(image[None], np.float16)

    def _map(self, function: Callable[[int], Cached], rows: Sequence[int]) -> Iterator[Cached]:
        """onnxruntime gives each image one core, so several images go through it at a time."""
        return parallel_map(function, rows) if self._frozen_predictor.uses_onnxruntime else map(function, rows)

    def _get_or_compute(self, key: CacheKey, compute: Callable[[], Cached]) -> Cached:
        value = cast("Cached | None", self._cache.get(key)) or compute()
        if len(self._cache) < self._cache_capacity:
            self._cache[key] = value
        return value


def _make_targets(boxes: Boxes, mirrored: bool, slots: int) -> Targets:
    columns = boxes.corners, boxes.labels.astype(np.int32), boxes.marks == BoxFlag.PLAIN, boxes.marks != BoxFlag.PLAIN
    padded = (np.concatenate([x, np.zeros((slots - len(x), *x.shape[1:]), x.dtype)])[None] for x in columns)
    return Targets._make([*padded, np.array([mirrored])])


def _round_up_to_8(count: int) -> int:
    return 8 * max(math.ceil(count / 8), 1)


def _budget_seconds(task: TaskInfo) -> float:
    return 60 * (task.minutes or USUAL_MINUTES)


def _usual_images(count: int) -> int:
    return int(np.clip(USUAL_IMAGES, FEWEST_EPOCHS * count, max(MOST_EPOCHS * count, 400)))


def _gather_maps(tuned: Sequential, frozen_maps: list[Array], geometry: Geometry, frozen: int) -> list[Array]:
    """Gather the backbone's map for each FPN level: first the frozen layers' maps, and then the tuned layers'."""
    outputs = tuned.outputs(frozen_maps[-1])
    lower = [x.astype(np.float32) for x in frozen_maps[:-1]]
    upper = [outputs[tap - frozen] for tap in geometry.taps if tap >= frozen]
    return lower + upper


_backbone_maps = compiled(_gather_maps, static=("geometry", "frozen"))


@functools.partial(compiled, static=("geometry", "sampling", "frozen"))
def _step(
    train_state: TrainState,
    frozen_maps: list[Array],
    anchors: Float[Array, "4 anchors"],
    truth: Targets,
    seed: UInt32[Array, ""],
    hyperparameters: Float[Array, "2"],
    geometry: Geometry,
    sampling: Sampling,
    frozen: int,
) -> tuple[TrainState, Metrics]:
    frozen_maps, truth = shard_batch((frozen_maps, truth))

    def loss(weights: tuple[Sequential, Heads, Sequential]) -> tuple[Array, Metrics]:
        tuned, heads, flip_head = weights
        maps = _gather_maps(tuned, frozen_maps, geometry, frozen)
        return detection_loss(heads, flip_head, maps, anchors, truth, seed, geometry, sampling)

    gradient, metrics = jax.grad(loss, has_aux=True)(train_state.network)
    learning_rate, weight_decay = hyperparameters
    return train_state.apply_gradients(gradient, learning_rate, weight_decay=weight_decay), metrics
