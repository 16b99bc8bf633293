"""A convolutional classifier: from scratch, on a pretrained ResNet, or on the encoder of another run."""

import dataclasses
import math
from typing import ClassVar, Self

import numpy as np

from optomotor.data.dataset import Dataset
from optomotor.data.pictures import Frame
from optomotor.nets import resnet
from optomotor.nets.borrowed import FINETUNE_HELP, Finetune
from optomotor.nets.layer_list import parse_layers
from optomotor.nets.layers import Activation
from optomotor.nets.stack import Stack
from optomotor.perception.classifier import USUAL_IMAGES, Supervised, classifying, usual_batch, usual_images
from optomotor.perception.course import Brief, Course, frame_within
from optomotor.settings import setting, with_defaults

SMALL_RATE = 8000
"""About how many images of 28×28 the small network learns from in a second on two cores."""
RESNET_RATE = 800_000
"""And how many pixels of a set the ResNet has seen and been fine-tuned on."""
TRUNKS = {
    "small": "conv(32, size=4, stride=2), norm, conv(64, size=4, stride=2), norm, conv(64), norm, dropout(0.1)",
    "large": "conv(48, 4, 2), norm, conv(48), norm, conv(96, 4, 2), norm, conv(96), norm, dropout(0.2)",
}


@dataclasses.dataclass(frozen=True)
class CNN(Supervised):
    """A convolutional network: the default for images with classes. For photographs it starts from a pretrained one."""

    name: ClassVar[str] = "cnn"

    layers: str = setting(None, "Under the top layer, as in: conv(32, size=5, stride=2, pad=0), max(2), dense(64).")
    activation: Activation = setting("relu", "The non-linearity of layers that name none.")
    pretrained: str = setting(None, resnet.HELP)
    finetune: Finetune = setting("last", FINETUNE_HELP)

    def fitted(self, brief: Brief) -> Self:
        typical = brief.found.typical
        photographs = min(typical.height, typical.width) >= (32 if typical.colour else 64)
        wanted = photographs and self.layers is None and not brief.borrows
        self = dataclasses.replace(self, pretrained=resnet.source_of(self.pretrained, wanted, brief.borrows))
        if brief.borrows or self.pretrained != resnet.NONE:
            self = with_defaults(self, layers="", batch_size=usual_batch(brief.training, 32), optimiser="adam")
            return with_defaults(self, learning_rate=4e-3, weight_decay=0.0, augment=float(self.finetune == "all"))
        self = with_defaults(self, batch_size=usual_batch(brief.training, 128), optimiser="muon", weight_decay=0.05)
        images = brief.images(self.batch_size, SMALL_RATE) or usual_images(brief.training)
        trunk = TRUNKS["large" if images >= 6 * USUAL_IMAGES else "small"]
        # Larger images are first brought down to the size that the trunk is made for.
        halvings = max(0, round(math.log2(min(self.frame(brief)[:2]) / 30)))
        layers = "conv(16, size=4, stride=2), norm, " * halvings + trunk
        self = with_defaults(
            self, layers=layers if min(self.frame(brief)[:2]) >= 8 else "conv(32), norm, conv(64), norm"
        )
        # Changed images pay only once the true ones have been seen a few times.
        augment = round(float(np.clip((images / brief.training - 4) / 16, 0, 1)), 2)
        return with_defaults(self, learning_rate=0.015 if self.optimiser == "muon" else 3e-3, augment=augment)

    def frame(self, brief: Brief) -> Frame:
        typical = brief.found.typical
        if self.pretrained == resnet.NONE:
            return frame_within(typical, 64)
        # As large as the time allows, in whole cells of the last feature map. Small images gain from being enlarged.
        affordable = math.sqrt(RESNET_RATE * (45 * brief.minutes if brief.minutes else 90) / len(brief.found.names))
        side = min(max(affordable, 64), 224, 3 * math.sqrt(typical.height * typical.width))
        stretch = np.clip(typical.width / typical.height, 0.25, 4) ** 0.5
        return max(1, round(side / stretch / 32)) * 32, max(1, round(side * stretch / 32)) * 32, 3

    def course(self, data: Dataset, encoder: Stack | None, rng: np.random.Generator) -> Course:
        return classifying(self, data, encoder, parse_layers(self.layers, self.activation), self.finetune, rng)
