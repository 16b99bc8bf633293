"""A classifier of dense layers only. It knows nothing of which pixels are neighbours."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from optomotor.algorithms.stages import Curriculum, TaskInfo, frame_within
from optomotor.algorithms.supervised import ClassifierSettings, make_curriculum, usual_batch
from optomotor.data.dataset import Dataset
from optomotor.data.pictures import ImageShape
from optomotor.nets.layer import Layer
from optomotor.nets.layers import Activation
from optomotor.nets.options import FINETUNE_HELP, Finetune
from optomotor.nets.sequential import Sequential
from optomotor.settings import setting, with_defaults


@dataclasses.dataclass(frozen=True)
class MLP(ClassifierSettings):
    """A multi-layer perceptron, for small, aligned images or on top of an encoder."""

    hidden: tuple[int, ...] = setting((512, 256), "Widths of the hidden layers.", 1, 16_384)
    activation: Activation = setting("relu", "The hidden layers' activation function.")
    dropout: float = setting(0.1, "The share of each layer's inputs that is dropped in training.", 0, 0.99)
    finetune: Finetune = setting("none", FINETUNE_HELP)

    def fit_to(self, task: TaskInfo) -> Self:
        self = with_defaults(self, batch_size=usual_batch(task.training, 128), optimiser="adam", weight_decay=0.05)
        return with_defaults(self, learning_rate=2e-3, augment=0.0)

    def frame(self, task: TaskInfo) -> ImageShape:
        return frame_within(task.found.typical, 32)

    def make_curriculum(
        self, task: TaskInfo, data: Dataset, encoder: Sequential | None, rng: np.random.Generator
    ) -> Curriculum:
        layers = dense_layers(self.hidden, self.activation, self.dropout)
        return make_curriculum(self, data, encoder, layers, self.finetune, rng)


def dense_layers(hidden: Sequence[int], activation: Activation, dropout: float) -> list[Layer]:
    dropped = [Layer("dropout", rate=dropout)] if dropout else []
    return [layer for width in hidden for layer in (*dropped, Layer("dense", width, activation=activation))] + dropped
