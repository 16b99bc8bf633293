"""A convolutional classifier: from scratch, on a pretrained backbone, or on the encoder of another run."""

import dataclasses
import math
from typing import Literal, Self

import numpy as np

from optomotor.algorithms import backbone_choice
from optomotor.algorithms.inference import LARGE_PRODUCTS
from optomotor.algorithms.stages import Curriculum, TaskInfo, frame_within
from optomotor.algorithms.supervised import ClassifierSettings, make_curriculum, usual_batch, usual_images
from optomotor.algorithms.transfer import TransferTrainer
from optomotor.data.dataset import Dataset
from optomotor.data.pictures import ImageShape
from optomotor.devices import has_accelerator
from optomotor.errors import BadInput
from optomotor.nets.backbones import sources
from optomotor.nets.layer_spec import parse_layers
from optomotor.nets.layers import Activation
from optomotor.nets.options import FINETUNE_HELP, Finetune
from optomotor.nets.sequential import Sequential
from optomotor.settings import setting, with_defaults

SMALL = "conv(16), max(2), norm, conv(48), max(2), norm, dense(128), norm"
LARGE = "conv(24), max(2), norm, conv(48), norm, conv(48), max(2), norm, conv(96), norm, max(2), dense(128), norm"
SMALL_RATE, LARGE_RATE = 6500, 2000
"""About how many images of 28×28 each learns from in a second on two cores."""
ACCELERATED = 50
"""A guess at how many times as many a GPU learns from. It only chooses the network for --minutes."""
SMALL_ENOUGH = 800_000
"""Images shown, past which the small network gains little."""
TUNING_PASSES = 5
"""A budget in minutes allows fine-tuning if it would pay for this many passes through the backbone."""


@dataclasses.dataclass(frozen=True)
class CNN(ClassifierSettings):
    """A convolutional network: the default for images with classes. For photographs it starts from a pretrained one."""

    layers: str = setting(
        None, "The layers before the classification head, as in: conv(32, size=5, stride=2, pad=0), max(2), dense(64)."
    )
    activation: Activation = setting("relu", "The non-linearity of layers that name none.")
    pretrained: str = setting(None, sources.HELP)
    finetune: Finetune = setting(None, FINETUNE_HELP)
    head: Literal["kernel", "linear"] = setting(None, "The classification head that is fitted to a frozen backbone.")
    resize: Literal["stretch", "pad"] = setting(None, "How an image of another shape is brought to the network's size.")

    def fit_to(self, task: TaskInfo) -> Self:
        typical = task.found.typical
        photographs = min(typical.height, typical.width) >= (32 if typical.colour else 64)
        wanted = photographs and self.layers is None and not task.has_encoder
        source = sources.resolve_source(self.pretrained, wanted, task.has_encoder)
        source = backbone_choice.choose_backbone(task) if source == sources.ANY else source
        self = dataclasses.replace(self, pretrained=source)
        if source != sources.NONE:
            backbone = task.load_backbone(source)
            size = (task.size[0], task.size[-1], 3) if task.size else self.frame(task)
            return self._fit_to_backbone(task, backbone.resize(size))
        if task.encoder and task.encoder.products >= LARGE_PRODUCTS and len(task.encoder.shapes[-1]) == 1:
            return self._fit_to_backbone(task, task.encoder)
        if self.head == "kernel":
            raise BadInput("head=kernel is fitted to the features of a pretrained backbone, and this run has none.")
        self = with_defaults(self, head="linear", resize="stretch", finetune="all" if task.continues_model else "last")
        return self._fit_to_encoder(task, learning_rate=0.01) if task.has_encoder else self._fit_to_pixels(task)

    def frame(self, task: TaskInfo) -> ImageShape:
        if self.pretrained == sources.NONE:
            return frame_within(task.found.typical, 64)
        return backbone_choice.choose_frame(task, task.load_backbone(self.pretrained))

    def make_curriculum(
        self, task: TaskInfo, data: Dataset, encoder: Sequential | None, rng: np.random.Generator
    ) -> Curriculum:
        if encoder and self.head == "kernel":
            return TransferTrainer(self, data, encoder, self.finetune, rng).curriculum()
        return make_curriculum(self, data, encoder, parse_layers(self.layers, self.activation), self.finetune, rng)

    def _fit_to_backbone(self, task: TaskInfo, backbone: Sequential) -> Self:
        if self.head == "kernel" and self.layers:
            raise BadInput("head=kernel is fitted straight to the backbone's features, so it takes no layers.")
        needed_seconds = TUNING_PASSES * backbone_choice.pass_seconds(task, backbone) + backbone_choice.FIXED_SECONDS
        has_time = not task.minutes or needed_seconds < 60 * task.minutes
        trains_head_alone = self.finetune == "none" and self.augment  # Only a linear head learns by gradient.
        self = with_defaults(
            self,
            head="linear" if self.layers or trains_head_alone else "kernel",
            finetune="last" if has_time else "none",
            resize="pad" if task.found.has_mixed_shapes else "stretch",
        )
        return self._fit_to_encoder(task, learning_rate=0.01 if self.layers else 0.001)

    def _fit_to_encoder(self, task: TaskInfo, learning_rate: float) -> Self:
        self = with_defaults(self, layers="", batch_size=usual_batch(task.training, 32), optimiser="adam")
        return with_defaults(self, learning_rate=learning_rate, weight_decay=0.0, augment=float(self.finetune == "all"))

    def _fit_to_pixels(self, task: TaskInfo) -> Self:
        self = with_defaults(self, batch_size=usual_batch(task.training, 128), optimiser="muon", weight_decay=0.05)
        speedup = ACCELERATED if has_accelerator() else 1
        images = task.images(self.batch_size, SMALL_RATE * speedup) or usual_images(task.training)
        trunk = SMALL
        if images > SMALL_ENOUGH:
            images = task.images(self.batch_size, LARGE_RATE * speedup) or images
            trunk = LARGE
        # Larger images are first brought down to the size that the trunk is made for.
        side = min(task.size or self.frame(task)[:2])
        stem = "conv(16, size=4, stride=2), norm, " * max(0, round(math.log2(side / 30)))
        self = with_defaults(self, layers=stem + trunk if side >= 8 else "conv(32), norm, dense(128), norm")
        # Augmentation pays only once the original images have been seen a few times.
        augment = round(float(np.clip((images / task.training - 4) / 32, 0, 0.8)), 2)
        rate = (0.025 if trunk == SMALL else 0.015) * min(self.batch_size / 128, 1) ** 0.5
        return with_defaults(
            self, learning_rate=round(rate if self.optimiser == "muon" else rate / 3, 4), augment=augment
        )
