"""Stacked denoising autoencoders (Vincent et al. 2008): a deep network that is built one layer at a time.

Each layer first learns, without labels, to restore the corrupted output of the layers below it. Then a
top layer is fitted to the frozen features, and last the whole network is fine-tuned on the labels.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np

from optomotor.algorithms.autoencoder import NOISE_HELP, denoising_update
from optomotor.algorithms.encoder_decoder import EncoderDecoder
from optomotor.algorithms.mlp import dense_layers
from optomotor.algorithms.stages import (
    Curriculum,
    Metrics,
    Stage,
    TaskInfo,
    Update,
    UpdateStep,
    batches_per_epoch,
    frame_within,
)
from optomotor.algorithms.supervised import (
    SMOOTHING_HELP,
    ClassifierSettings,
    ClassifierTrainer,
    add_output_layer,
    usual_batch,
)
from optomotor.data.dataset import Dataset
from optomotor.data.pictures import ImageShape
from optomotor.nets.layers import Activation
from optomotor.nets.optimisers import create_train_state
from optomotor.nets.sequential import Sequential
from optomotor.nets.train_state import TrainState
from optomotor.settings import setting, with_defaults

MOST_STEPS, MOST_EPOCHS = 2000, 40
"""These limit the length of a stage when there is no budget."""


class State(NamedTuple):
    whole: TrainState
    """The whole classifier."""
    coders: tuple[TrainState, ...]
    """The denoising autoencoder of each hidden layer."""


@dataclasses.dataclass(frozen=True)
class SDAE(ClassifierSettings):
    """Layer-wise pretraining by denoising autoencoders, for many images of which few have labels."""

    hidden: tuple[int, ...] = setting((512, 512, 512), "Widths of the hidden layers.", 1, 16_384)
    activation: Activation = setting("sigmoid", "The hidden layers' activation function.")
    noise: float = setting(0.5, NOISE_HELP, 0, 0.99)
    pretrain: bool = setting(True, "Without it, the same network learns the labels from random weights.")
    pretrain_learning_rate: float = setting(5e-3, "Adam's peak learning rate for the autoencoders.", 0, 1)
    dropout: float = setting(0.2, "The share of each layer's inputs that is dropped in fine-tuning.", 0, 0.99)
    smoothing: float = setting(0.15, SMOOTHING_HELP, 0, 0.9)

    def fit_to(self, task: TaskInfo) -> Self:
        self = with_defaults(self, batch_size=usual_batch(task.training, 128), optimiser="adam", weight_decay=0.1)
        return with_defaults(self, learning_rate=5e-3, augment=0.3)

    def frame(self, task: TaskInfo) -> ImageShape:
        return frame_within(task.found.typical, 32)

    def make_curriculum(
        self, task: TaskInfo, data: Dataset, encoder: Sequential | None, rng: np.random.Generator
    ) -> Curriculum:
        layers = dense_layers(self.hidden, self.activation, self.dropout)
        body = Sequential.scaling(data.train.frame).extend(layers, rng)
        trainer = ClassifierTrainer(self, data, add_output_layer(body, len(data.classes), rng))
        layer_indices = body.weighted if self.pretrain else []

        def init_autoencoder(depth: int, index: int) -> TrainState:
            bounded = depth == 0 or self.activation == "sigmoid"  # Pixels and a sigmoid's outputs lie in [0, 1].
            output: Activation = "sigmoid" if bounded else "linear"
            return create_train_state(EncoderDecoder.from_encoder(body[index : index + 1], True, output), "adam")

        autoencoders = tuple(init_autoencoder(depth, index) for depth, index in enumerate(layer_indices))

        def pretrain(depth: int, state: State, step: UpdateStep) -> tuple[State, Metrics]:
            stack, flip_head = state.whole.network
            images = data.train[step.rows(len(data.train), self.batch_size)]
            index = layer_indices[depth]
            coders = list(state.coders)
            coders[depth], metrics = denoising_update(
                coders[depth], stack[:index], images, step, self.pretrain_learning_rate, self.noise
            )
            stack = stack.with_layer(index, coders[depth].network.encoder.weights[0])
            return State(state.whole.with_network((stack, flip_head)), tuple(coders)), metrics

        def probe(depth: int, state: State) -> float:
            return trainer.probe(state.whole.network[0][: layer_indices[depth] + 1])[1]

        def train_classifier(update: Update, state: State, step: UpdateStep) -> tuple[State, Metrics]:
            whole, metrics = update(state.whole, step)
            return State(whole, state.coders), metrics

        steps = min(MOST_STEPS, max(MOST_EPOCHS * batches_per_epoch(len(data.train), self.batch_size), 200))
        stages = [
            Stage(f"layer {depth + 1}", steps, functools.partial(pretrain, depth), functools.partial(probe, depth))
            for depth in range(len(layer_indices))
        ]
        if self.pretrain:
            stages.append(Stage("top layer", 1, functools.partial(train_classifier, trainer.fit_output_layer)))
        stages.append(Stage("fine-tuning", steps, functools.partial(train_classifier, trainer.train_step)))
        return Curriculum(
            State(trainer.state, autoencoders),
            stages,
            lambda state: trainer.network(state.whole),
            lambda state: trainer.validate(state.whole),
        )
