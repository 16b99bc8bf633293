"""Transfer learning: fit a kernel head to a backbone's frozen features, and then see whether fine-tuning beats it.

Fine-tuning has a linear head of its own, which starts as a linear probe (Kumar et al. 2022), so that a random head
does not spoil the features. The run keeps the first model unless the tuned one is clearly better on validation.
"""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from optomotor.algorithms.classifier import Classifier
from optomotor.algorithms.inference import FrozenFeatures, Predictor, run_network
from optomotor.algorithms.kernel_head import LabelCheck, Labelled, count_centres, fit_kernel_head, make_blank_head
from optomotor.algorithms.linear_probe import fit_linear_probe
from optomotor.algorithms.stages import Curriculum, Metrics, Stage, UpdateStep, batches_per_epoch
from optomotor.algorithms.supervised import (
    PROBE_IMAGES,
    ClassifierSettings,
    ClassifierTrainer,
    accuracy,
    add_output_layer,
)
from optomotor.data.dataset import Dataset
from optomotor.nets.options import Finetune
from optomotor.nets.pretrained import count_frozen_layers
from optomotor.nets.sequential import Sequential
from optomotor.nets.train_state import TrainState

MOST_TUNING_EPOCHS = 30
"""A budget in minutes ends early after this many, or after `FEWEST_TUNING_STEPS` if that is more."""
FEWEST_TUNING_STEPS = 200


class TransferState(NamedTuple):
    head: Sequential
    label_check: LabelCheck
    tuning: TrainState
    is_tuned: np.ndarray
    """Whether fine-tuning has begun, so that the model is `tuning`'s and no longer `head`'s."""


class TransferTrainer:
    def __init__(
        self,
        settings: ClassifierSettings,
        data: Dataset,
        encoder: Sequential,
        finetune: Finetune,
        rng: np.random.Generator,
    ) -> None:
        self.data = data
        self.finetune = finetune
        stack = add_output_layer(encoder, len(data.classes), rng)
        self.tuner = ClassifierTrainer(settings, data, stack, count_frozen_layers(encoder, finetune))
        self.labelled = self.tuner.train.joined_with(data.validation)
        self.features = FrozenFeatures(Predictor(encoder, settings.int8), self.labelled, keep_on_disk=True)

        count = len(self.tuner.train)
        shape = encoder.shapes[-1]
        centres = count_centres(count, len(data.classes), math.prod(shape), sum(map(np.size, jax.tree.leaves(encoder))))
        blank_head = make_blank_head(shape, centres, len(data.classes))
        no_check = LabelCheck(np.zeros(count, int), np.zeros(count, np.float32), np.ones(count, np.float32))
        self.state = TransferState(blank_head, no_check, self.tuner.state, np.array(False))

    def curriculum(self) -> Curriculum:
        settings = self.tuner.settings
        count = len(self.tuner.train)
        longest = max(MOST_TUNING_EPOCHS * batches_per_epoch(count, settings.batch_size), FEWEST_TUNING_STEPS)
        stages = [
            Stage("top layer", 1, self.fit_head, prepare=self.features.compute),
            Stage("fine-tuning", self.tuner.usual_tuning_steps, self.tune, prepare=self.tuner.prepare, longest=longest),
        ]
        return Curriculum(
            self.state,
            stages[:1] if self.finetune == "none" else stages,
            self.network,
            self.validate,
            first_cycle=0.55,
            epoch_images=count,
            frozen=self.tuner.frozen,
            usual_steps=1,  # Tuning takes several times as long as the head, and gains little, so it needs a budget.
            prefers_first_stage=True,
            label_check=lambda state: state.label_check,
        )

    def network(self, state: TransferState) -> Classifier:
        tuned = self.tuner.network(state.tuning)
        return tuned if state.is_tuned else Classifier(tuned.encoder + state.head, tuned.classes, tuned.keeps_aspect)

    def validate(self, state: TransferState) -> float:
        if state.is_tuned:
            return self.tuner.validate(state.tuning)
        _, validation = self._examples
        return accuracy(run_network(state.head, validation.features), validation.labels)

    def fit_head(self, state: TransferState, step: UpdateStep) -> tuple[TransferState, Metrics]:
        head, label_check = fit_kernel_head(state.head, *self._examples)
        left_out_accuracy = np.mean(label_check.guesses == self.tuner.train.labels)
        return state._replace(head=head, label_check=label_check), {"accuracy": left_out_accuracy}

    def tune(self, state: TransferState, step: UpdateStep) -> tuple[TransferState, Metrics]:
        tuning = state.tuning if state.is_tuned else self._start_from_probe(state.tuning)
        tuning, metrics = self.tuner.train_step(tuning, step)
        return state._replace(tuning=tuning, is_tuned=np.array(True)), metrics

    def _start_from_probe(self, tuning: TrainState) -> TrainState:
        train, validation = self._examples
        rows = slice(None, None, len(train.labels) // PROBE_IMAGES + 1)
        output_layer = fit_linear_probe(train.features[rows], train.labels[rows], len(self.data.classes), *validation)
        tuned, flip_head = tuning.network
        return tuning.with_network((tuned.with_layer(-1, output_layer), flip_head))

    @functools.cached_property
    def _examples(self) -> tuple[Labelled, Labelled]:
        """The whole backbone's features, for training and for validation."""
        features = self.features.values
        labels = self.labelled.labels
        count = len(self.tuner.train)
        return Labelled(features[:count], labels[:count]), Labelled(features[count:], labels[count:])
