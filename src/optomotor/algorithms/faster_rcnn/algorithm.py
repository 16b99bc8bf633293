"""The settings of Faster R-CNN, their defaults for a set and a budget, and the network that they describe."""

import dataclasses
import math
from typing import Self, cast

import numpy as np

from optomotor.algorithms.faster_rcnn import costs, sizing
from optomotor.algorithms.faster_rcnn.anchors import box_sides
from optomotor.algorithms.faster_rcnn.backbone import COARSEST_STRIDE, complete_pyramid, drop_coarsest_stage
from optomotor.algorithms.faster_rcnn.context import CONTEXT_LEVEL, build_context, transformer_of
from optomotor.algorithms.faster_rcnn.detector import Detector, scale_images
from optomotor.algorithms.faster_rcnn.losses import Sampling
from optomotor.algorithms.faster_rcnn.network import MAX_PROPOSALS, Geometry, rename_classes
from optomotor.algorithms.faster_rcnn.sizing import BoxStatistics
from optomotor.algorithms.faster_rcnn.tiling import LARGEST_SCALE
from optomotor.algorithms.faster_rcnn.trainer import Body, DetectorTrainer, Recipe
from optomotor.algorithms.stages import Curriculum, Stage, TaskInfo
from optomotor.algorithms.supervised import make_standardiser
from optomotor.data.dataset import Dataset
from optomotor.data.pictures import ImageShape
from optomotor.errors import BadInput
from optomotor.nets.backbones import sources
from optomotor.nets.layer_spec import parse_layers
from optomotor.nets.optimisers import Optimiser
from optomotor.nets.options import FINETUNE_HELP, LARGEST_SIDE, Finetune
from optomotor.nets.pretrained import count_frozen_layers
from optomotor.nets.sequential import Sequential
from optomotor.settings import setting, with_defaults

SCRATCH_BACKBONE = (
    "conv(16, size=4, stride=2), conv(32, size=4, stride=2), conv(32), conv(64, size=4, stride=2), conv(64)"
)
SMALLEST_PRETRAINED_SIDE = 128
"""ImageNet's features are of little use on images that are only a few cells of its last map across."""
LARGEST_TUNED_PRODUCTS = 1e8
"""An encoder from another run is tuned if it has fewer multiplications for an image than this."""
USUAL_VIEWS = 10_000
FEWEST_EPOCHS, MOST_EPOCHS = 4, 150
ECHOES = 4
MOST_VIEWS = 1000
USUAL_PROPOSALS = (48, 512)
"""The range of the default. In a more crowded image, the detector retries with more."""
USUAL_REGIONS = (32, 256)
INHERITED = "init"
"""The `context` of a run that has the one of its --init."""


@dataclasses.dataclass(frozen=True)
class FasterRCNN:
    """Faster R-CNN with a feature pyramid: the default for images with boxes."""

    pretrained: str = setting(None, sources.HELP)
    finetune: Finetune = setting(None, FINETUNE_HELP)
    layers: str = setting(None, "The backbone's layers when it starts from scratch, written as for cnn.")
    context: str = setting(None, "A frozen transformer that sees the whole image beside the backbone, or none.")
    context_size: tuple[int, ...] = setting(None, "The height and width of the image that it sees.", 1, LARGEST_SIDE)
    tile_scale: float = setting(
        None, "Images are scaled by this and cut into tiles of `size`. 0 shrinks them whole.", 0, LARGEST_SCALE
    )
    crop: tuple[int, ...] = setting(
        None, "The height and width of the crops that it trains on, from 64 up.", 1, LARGEST_SIDE
    )
    width: int = setting(64, "The number of channels in the feature pyramid (FPN).", 8, 1024)
    proposals: int = setting(None, "How many RPN proposals the box head scores in each image.", 2, MAX_PROPOSALS)
    refine: bool = setting(True, "Whether boxes get a second look and a vote, which makes them a little tighter.")
    regions: int = setting(None, "How many of a crop's proposals are sampled as RoIs for training.", 2, MAX_PROPOSALS)
    views: int = setting(
        None, "The most augmented views of each part of an image. 0 never uses a view twice.", 0, MOST_VIEWS
    )
    batch_size: int = setting(8, "Crops in a minibatch.", 1, 1024)
    learning_rate: float = setting(6e-3, "The peak learning rate.", 0, 1)
    optimiser: Optimiser = setting("muon", "The optimiser that updates the weights.")
    weight_decay: float = setting(0.1, "Shrinks the weights by this times the learning rate, each step.", 0, 10)

    def fit_to(self, task: TaskInfo) -> Self:
        boxes = _training_boxes(task)
        leaves_backbone_open = sources.resolve_source(self.pretrained, True, False) == sources.ANY
        self = self._inherit(task, start) if (start := _start_of(task)) else self
        self = self._choose_backbone(task)
        encoder = self._encoder(task)
        scales = [] if task.size or (encoder and encoder.is_transformer) else sizing.list_tile_scales(boxes)
        self = with_defaults(self, tile_scale=costs.choose_tile_scale(task, encoder, scales) if scales else 0.0)
        frame = (task.size[0], task.size[-1], 3) if task.size else self.frame(task)
        self = self._choose_context(
            task, frame, by_default=leaves_backbone_open and self.pretrained == sources.MOBILENET
        )
        return self._choose_sampling(task, boxes, frame)

    def frame(self, task: TaskInfo) -> ImageShape:
        if start := _start_of(task):
            return start.frame
        boxes = _training_boxes(task)
        if self.tile_scale:
            return sizing.choose_tile(boxes, self.tile_scale)
        encoder = self._encoder(task)
        if encoder and encoder.is_transformer:
            return costs.choose_transformer_frame(task, encoder, sizing.choose_frame(boxes))
        return sizing.choose_frame(boxes, costs.affordable_zoom(task))

    def make_curriculum(
        self, task: TaskInfo, data: Dataset, encoder: Sequential | None, rng: np.random.Generator
    ) -> Curriculum:
        boxes = _training_boxes(task)
        frame = data.train.frame
        scales = self.tile_scale or boxes.scales_in(frame)
        crops_in_image = max(np.median(boxes.image_sizes.prod(1) * scales**2) / math.prod(self.crop), 1)
        crops = round(crops_in_image * len(data.train))
        recipe = Recipe(
            self.width,
            self.proposals,
            self.refine,
            Sampling(min(3 * self.regions // 2, self.proposals), self.regions),
            (self.crop[0], self.crop[1]),
            ECHOES if self.views else 1,
            self.views * crops or None,
            self.batch_size,
            self.learning_rate,
            self.optimiser,
            self.weight_decay,
        )
        trainer = DetectorTrainer(recipe, self._build_body(task, data, encoder, boxes, rng), data)
        start = cast(Detector | None, task.load_model())
        heads = rename_classes(start.heads, start.classes, data.classes) if start else None
        state = trainer.init_state(heads, rng)
        views = np.clip(USUAL_VIEWS, FEWEST_EPOCHS * len(data.train), max(MOST_EPOCHS * crops, 800))
        stage = Stage("training", math.ceil(views / self.batch_size), trainer.train_step, prepare=trainer.prepare)
        return Curriculum(
            state,
            [stage],
            trainer.network,
            trainer.validate,
            first_cycle=0.4,
            check_cost=frame[0] * frame[1] / math.prod(self.crop),
            frozen=(trainer.frozen, trainer.body.context),
            calibrate=lambda detector: trainer.choose_thresholds(cast(Detector, detector)),
        )

    def _inherit(self, task: TaskInfo, start: Detector) -> Self:
        """The heads of --init fit only the features and the scale that they learnt from."""
        inherited = {
            "context": INHERITED if start.context else sources.NONE,
            "tile_scale": start.tiling.scale if start.tiling else 0.0,
            "layers": "",
        }
        changed = [name for name, value in inherited.items() if getattr(self, name) not in (None, value)]
        if task.size and (task.size[0], task.size[-1]) != start.frame[:2]:
            changed.append("size")
        if changed:
            raise BadInput(
                f"--init keeps the {changed[0]} of the run that it starts from. To change it, use --encoder."
            )
        is_pretrained = start.backbone.layers[0].borrowed
        self = with_defaults(self, **inherited, finetune="none" if is_pretrained else "all")
        return dataclasses.replace(self, width=start.heads.rpn_head.shape[2])

    def _choose_backbone(self, task: TaskInfo) -> Self:
        large = max(task.found.typical[:2]) >= SMALLEST_PRETRAINED_SIDE
        source = sources.resolve_source(
            self.pretrained, large and self.layers is None and not task.has_encoder, task.has_encoder
        )
        if source == sources.ANY:  # XLA is slow at the gradients of MobileNet's depthwise convolutions.
            source = sources.MOBILENET if self.finetune in (None, "none") else sources.RESNET_18
        from_scratch = source == sources.NONE and not task.has_encoder
        # On a CPU's budget, tuning a pretrained backbone allows so few updates that it often ends far worse.
        is_small = from_scratch or (task.encoder is not None and task.encoder.products < LARGEST_TUNED_PRODUCTS)
        finetune = "all" if is_small else "none"
        self = dataclasses.replace(self, pretrained=source)
        return with_defaults(self, layers=SCRATCH_BACKBONE if from_scratch else "", finetune=finetune)

    def _choose_context(self, task: TaskInfo, frame: ImageShape, by_default: bool) -> Self:
        was_asked_for = self.context is not None or bool(self.context_size)
        source = sources.resolve_source(self.context, was_asked_for or (by_default and not self.tile_scale), False)
        self = dataclasses.replace(self, context=sources.DINOV2_SMALL if source == sources.ANY else source)
        without_context = dataclasses.replace(self, context=sources.NONE, context_size=())
        if self.context == sources.NONE or not (was_asked_for or costs.has_time_for_context(task)):
            return without_context
        encoder, transformer = self._encoder(task), self._context_transformer(task)
        if self.tile_scale or (encoder and encoder.is_transformer) or not transformer.is_transformer:
            raise BadInput(
                "context is a transformer, beside a convolutional backbone that sees whole images, not tiles."
            )
        if self.context_size:
            return dataclasses.replace(self, context_size=(self.context_size[0], self.context_size[-1]))
        size = costs.choose_context_size(task, transformer, frame)
        if (start := _start_of(task)) and start.context:
            size = costs.keep_context_size(task, start.context) or size
        if size is None and not was_asked_for:
            return without_context
        return dataclasses.replace(self, context_size=size or costs.smallest_context_size(transformer))

    def _choose_sampling(self, task: TaskInfo, boxes: BoxStatistics, frame: ImageShape) -> Self:
        """A transformer takes only its own frame, so it does not train on crops."""
        scales = self.tile_scale or boxes.scales_in(frame)
        encoder = self._encoder(task)
        wanted = self.crop or sizing.choose_crop(boxes, scales)
        if encoder and encoder.is_transformer:
            wanted = frame[:2]
        crop = tuple(np.minimum(np.maximum([wanted[0], wanted[-1]], 2 * COARSEST_STRIDE), frame[:2]).tolist())
        in_frame = boxes.count_within(frame[0] * frame[1], scales, quantile=1)
        self = with_defaults(self, proposals=int(np.clip(3 * _round_up_to_8(in_frame), *USUAL_PROPOSALS)))
        in_crop = boxes.count_within(crop[0] * crop[1], scales, quantile=0.9)
        regions = int(np.clip(_round_up_to_8(1.5 * in_crop), *USUAL_REGIONS))
        self = with_defaults(
            self, regions=min(regions, self.proposals), views=0 if self.finetune == "all" else MOST_VIEWS
        )
        if self.regions > self.proposals:
            raise BadInput(f"regions must be at most proposals, which is {self.proposals}.")
        return dataclasses.replace(self, crop=crop)

    def _encoder(self, task: TaskInfo) -> Sequential | None:
        return task.encoder if self.pretrained == sources.NONE else task.load_backbone(self.pretrained)

    def _context_transformer(self, task: TaskInfo) -> Sequential:
        """A run that resumes takes it from its own model, so that it needs no download."""
        model = cast(Detector | None, task.load_model())
        return (
            transformer_of(model.context) if model and model.context else task.load_pretrained(self.context, "context")
        )

    def _build_body(
        self, task: TaskInfo, data: Dataset, encoder: Sequential | None, boxes: BoxStatistics, rng: np.random.Generator
    ) -> Body:
        """Add layers until the backbone has a map for each FPN level."""
        frame = data.train.frame
        tiling = sizing.choose_tiling(boxes, self.tile_scale, frame) if self.tile_scale else None
        box_area = np.median(box_sides(scale_images(data.train, tiling)).prod(1))
        if encoder and not task.continues_model and box_area <= (2 * COARSEST_STRIDE) ** 2:
            encoder = drop_coarsest_stage(encoder, rng)
        backbone = (encoder or make_standardiser(data.train)).extend(parse_layers(self.layers, "relu"), rng)
        backbone = complete_pyramid(backbone, rng)
        context = None
        if self.context != sources.NONE:
            cells = Geometry.of(backbone).maps[CONTEXT_LEVEL]
            context = build_context(self._context_transformer(task), frame, self.context_size, cells)
        return Body(backbone, count_frozen_layers(encoder, self.finetune) if encoder else 0, context, tiling)


def _start_of(task: TaskInfo) -> Detector | None:
    """Give the model of --init. When such a run resumes, its own model stands in."""
    return cast(Detector | None, task.load_model()) if task.continues_model else None


def _training_boxes(task: TaskInfo) -> BoxStatistics:
    boxes = BoxStatistics.of(task.found)
    if not len(boxes.labels):
        raise BadInput("No training image has a box.")
    return boxes


def _round_up_to_8(count: float) -> int:
    return 8 * max(math.ceil(count / 8), 1)
