"""Learning classes from labels: descend on the cross-entropy −log softmax(network(image))[label].

Without augmentation, the frozen layers see each image once and their features are cached. On pretrained features
the output layer is first fitted as a linear probe, so that its random start does not spoil them in fine-tuning.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from optomotor.algorithms.augment import augment_images
from optomotor.algorithms.classifier import Classifier
from optomotor.algorithms.inference import FrozenFeatures, Images, Predictor, run_network
from optomotor.algorithms.linear_probe import fit_linear_probe
from optomotor.algorithms.stages import Curriculum, Metrics, Stage, UpdateStep, batches_per_epoch
from optomotor.compiling import compiled
from optomotor.data.dataset import Dataset, Subset
from optomotor.devices import has_accelerator, shard_batch
from optomotor.nets.layer import Layer, Weights
from optomotor.nets.optimisers import Optimiser, create_train_state, gradient_sizes
from optomotor.nets.options import Finetune
from optomotor.nets.pretrained import count_frozen_layers
from optomotor.nets.sequential import Sequential
from optomotor.nets.train_state import TrainState
from optomotor.settings import setting, with_defaults

USUAL_IMAGES = 140_000
"""How many images a network that starts from scratch is shown when there is no budget."""
USUAL_PRODUCTS = 1e12
"""A large network is shown fewer, so that its forward passes take about this many multiplications."""
FEWEST_EPOCHS, MOST_EPOCHS = 2, 40
PROBE_IMAGES = 20_000
SMOOTHING_HELP = "Label smoothing spreads this share of each label over all classes."


@dataclasses.dataclass(frozen=True)
class ClassifierSettings:
    """The settings that every classifier has."""

    batch_size: int = setting(None, "Images in a minibatch.", 1, 2**16)
    learning_rate: float = setting(None, "The peak learning rate.", 0, 1)
    optimiser: Optimiser = setting(None, "The optimiser that updates the weights.")
    weight_decay: float = setting(None, "Shrinks the weights by this times the learning rate, each step.", 0, 10)
    smoothing: float = setting(0.05, SMOOTHING_HELP, 0, 0.9)
    augment: float = setting(None, "The share of images that are shifted, flipped or partly erased.", 0, 1)
    bfloat16: bool | None = setting(None, "Train with products in half precision. A GPU does by default.")
    int8: bool = setting(True, "Run a transformer's frozen layers in 8 bits for training. The model stays float32.")


def make_standardiser(train: Subset) -> Sequential:
    pixels = train.spread(256)[:].reshape(-1, train.frame[2])
    return Sequential.scaling(train.frame, pixels.mean(0), pixels.std(0) + 1)


def add_output_layer(body: Sequential, classes: int, rng: np.random.Generator) -> Sequential:
    stack = body.extend([Layer("dense", classes)], rng)
    return stack.with_layer(-1, {"weight": 0.1 * stack.weights[-1]["weight"]})


class ClassifierTrainer:
    """The stages that learn from labels. Their state is a `TrainState` of the tuned layers and the flip head."""

    def __init__(self, settings: ClassifierSettings, data: Dataset, stack: Sequential, frozen: int = 0) -> None:
        self.settings = with_defaults(settings, bfloat16=has_accelerator())
        self.data = data
        self.train = data.train.labelled
        self.frozen, tuned = stack[:frozen], stack[frozen:]
        self._run_frozen_layers = Predictor(self.frozen, settings.int8)
        self._frozen_features = [
            FrozenFeatures(Predictor(self.frozen, settings.int8), part, keep_on_disk=False)
            for part in (self.train, data.validation)
        ]
        self._tuned_products = tuned.products
        # Flip augmentation can change a class, as from b to d. So flipped images add the logits of a separate
        # classification head, which stays near zero where flipping changes nothing. The saved model does not keep it.
        flip_head = jax.tree.map(np.zeros_like, tuned[-1:])
        self.state = create_train_state((tuned, flip_head), settings.optimiser)

    def curriculum(self, stages: list[Stage]) -> Curriculum:
        return Curriculum(self.state, stages, self.network, self.validate, 0.55, len(self.train), self.frozen)

    @property
    def fewest_steps(self) -> int:
        return max(FEWEST_EPOCHS * batches_per_epoch(len(self.train), self.settings.batch_size), 2)

    @property
    def affordable_steps(self) -> int:
        return int(USUAL_PRODUCTS / (self.settings.batch_size * self._tuned_products))

    @property
    def usual_tuning_steps(self) -> int:
        return max(self.fewest_steps, min(self.affordable_steps // 2, 4 * self.fewest_steps))

    def prepare(self) -> Iterator[float]:
        """Run the frozen layers on the training images, if their features are to be cached."""
        if self.frozen.layers and not self.settings.augment:
            yield from self._frozen_features[0].compute()

    def network(self, train_state: TrainState) -> Classifier:
        return Classifier(self.frozen + train_state.network[0], self.data.classes, self.data.keeps_aspect)

    def validate(self, train_state: TrainState) -> float:
        return accuracy(run_network(train_state.network[0], self._validation_inputs), self.data.validation.labels)

    def fit_output_layer(self, train_state: TrainState, step: UpdateStep) -> tuple[TrainState, Metrics]:
        tuned, flip_head = train_state.network
        output_layer, _ = self.probe(tuned[:-1])
        return train_state.with_network((tuned.with_layer(-1, output_layer), flip_head)), {}

    def probe(self, body: Sequential) -> tuple[Weights, float]:
        """Fit a linear probe to the features of `body`. Gives its weights and its validation accuracy."""
        train_inputs, validation_inputs = self._train_inputs, self._validation_inputs
        validation_labels = self.data.validation.labels
        rows = slice(None, None, len(train_inputs) // PROBE_IMAGES + 1)
        features = run_network(body, train_inputs[rows])
        validation_features = run_network(body, validation_inputs)
        weights = fit_linear_probe(
            features, self.train.labels[rows], len(self.data.classes), validation_features, validation_labels
        )
        flat = validation_features.reshape(len(validation_features), features[0].size)
        return weights, accuracy(flat @ weights["weight"] + weights["bias"], validation_labels)

    def train_step(self, train_state: TrainState, step: UpdateStep) -> tuple[TrainState, Metrics]:
        settings = self.settings
        rng = step.rng
        rows = step.rows(len(self.train), settings.batch_size)
        if self.frozen.layers and not settings.augment:
            inputs = self._train_inputs[rows]
            flipped = np.zeros(len(rows), bool)
        else:
            inputs, flipped = augment_images(self.train[rows], settings.augment, rng)
            inputs = self._run_frozen_layers(inputs, np.float16) if self.frozen.layers else inputs
        rate = settings.learning_rate * step.rate
        hyperparameters = np.array([rate, settings.weight_decay, settings.smoothing], np.float32)
        seed = rng.integers(2**32, dtype=np.uint32)
        batch = inputs, self.train.labels[rows], flipped
        train_state, metrics = _step(train_state, batch, seed, hyperparameters, bool(settings.bfloat16))
        return train_state, {**metrics, "learning_rate": rate}

    @property
    def _train_inputs(self) -> Images:
        """The inputs of the lowest layer that learns."""
        return self._frozen_features[0].values if self.frozen.layers else self.train

    @property
    def _validation_inputs(self) -> Images:
        return self._frozen_features[1].values if self.frozen.layers else self.data.validation


def make_curriculum(
    settings: ClassifierSettings,
    data: Dataset,
    encoder: Sequential | None,
    layers: list[Layer],
    finetune: Finetune,
    rng: np.random.Generator,
) -> Curriculum:
    """Plan the stages that train `layers` and an output layer, on top of an encoder or of the pixels."""
    body = (encoder or make_standardiser(data.train)).extend(layers, rng)
    stack = add_output_layer(body, len(data.classes), rng)
    trainer = ClassifierTrainer(settings, data, stack, count_frozen_layers(encoder, finetune) if encoder else 0)
    if not encoder or any(layer.units for layer in layers) or encoder.has_user_module:
        count = len(trainer.train)
        usual = math.ceil(usual_images(count) / min(settings.batch_size, count))
        steps = max(trainer.fewest_steps, min(trainer.affordable_steps, usual))
        return trainer.curriculum([Stage("training", steps, trainer.train_step, prepare=trainer.prepare)])
    stages = [
        Stage("top layer", 1, trainer.fit_output_layer, prepare=trainer.prepare),
        Stage("fine-tuning", trainer.usual_tuning_steps, trainer.train_step),
    ]
    return trainer.curriculum(stages[:1] if finetune == "none" and not settings.augment else stages)


def usual_images(count: int) -> int:
    return min(max(USUAL_IMAGES, 2 * count), max(MOST_EPOCHS * count, 5000))


def accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    return int(np.count_nonzero(logits.argmax(1) == labels)) / max(len(labels), 1)


def usual_batch(count: int, largest: int) -> int:
    """Small sets get small minibatches, so that an epoch has some updates."""
    return min(largest * (4 if has_accelerator() else 1), max(16, 1 << (count // 64).bit_length()))


@functools.partial(compiled, static=("bfloat16",))
def _step(
    train_state: TrainState, batch: tuple[Array, Array, Array], seed: Array, hyperparameters: Array, bfloat16: bool
) -> tuple[TrainState, Metrics]:
    inputs, labels, flipped = shard_batch(batch)
    learning_rate, weight_decay, smoothing = hyperparameters

    def loss(weights: tuple[Sequential, Sequential]) -> tuple[Array, tuple[Metrics, dict[int, Weights]]]:
        stack, flip_head = weights
        features, batch_stats = stack[:-1].training(inputs, seed, bfloat16)
        logits = stack[-1:](features) + flipped[:, None] * flip_head(features)
        targets = (1 - smoothing) * jax.nn.one_hot(labels, logits.shape[1]) + smoothing / logits.shape[1]
        loss = -(targets * jax.nn.log_softmax(logits)).sum(1).mean()
        return loss, ({"loss": loss, "accuracy": jnp.mean(logits.argmax(1) == labels)}, batch_stats)

    gradient, (metrics, batch_stats) = jax.grad(loss, has_aux=True)(train_state.network)
    train_state = train_state.apply_gradients(gradient, learning_rate, weight_decay=weight_decay)
    stack, flip_head = train_state.network
    for index, statistics in batch_stats.items():
        stack = stack.with_layer(index, statistics)
    return train_state.with_network((stack, flip_head)), {**metrics, "gradient": gradient_sizes(gradient[0])}
