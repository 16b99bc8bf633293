"""What the training loop asks of an algorithm for images: a curriculum of stages, each a kind of update."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import ArrayLike, PyTree

from optomotor.data.dataset import Dataset
from optomotor.data.image_set import ImageSet
from optomotor.data.pictures import ImageInfo, ImageShape, PixelRange
from optomotor.nets.sequential import Sequential
from optomotor.settings import Field

if TYPE_CHECKING:
    from optomotor.algorithms.kernel_head import LabelCheck

Metrics = dict[str, ArrayLike]
WARM_UP = 0.04


class UpdateStep(NamedTuple):
    """All that one update may depend on, besides the state."""

    seed: int
    step: int
    progress: float
    """The share of the stage that is done."""

    @property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, 1, self.step])

    @property
    def rate(self) -> float:
        """One cycle: a short straight line up to 1, and a long one down to near 0."""
        return max(min(self.progress / WARM_UP, (1 - self.progress) / (1 - WARM_UP)), 0.01)

    def epoch(self, count: int, batch_size: int) -> int:
        return self.step // batches_per_epoch(count, batch_size)

    def rows(self, count: int, batch_size: int) -> np.ndarray:
        """This step's minibatch. Each epoch is a fresh shuffle."""
        start = self.step % batches_per_epoch(count, batch_size) * batch_size
        return _shuffle(self.seed, self.epoch(count, batch_size), count)[start : start + batch_size]


Update = Callable[[PyTree, UpdateStep], tuple[PyTree, Metrics]]


class Stage(NamedTuple):
    name: str
    steps: int
    """How many it usually has. Stages share any other budget in these proportions, but one of 1 step keeps that."""
    update: Update
    probe: Callable[[PyTree], float] | None = None
    """For a stage that leaves no whole model: the validation score that its work would allow."""
    prepare: Callable[[], Iterator[float]] | None = None
    """Does slow work that the updates would otherwise do unseen, and yields the share of it that is done."""
    longest: int | None = None
    """The steps after which it ends a budget in minutes early, since more would only overfit."""


class ImageNetwork(Protocol):
    """What a run on images trains. It is an Equinox module, and so a dataclass."""

    __dataclass_fields__: ClassVar[dict[str, Field]]

    @property
    def encoder(self) -> Sequential: ...

    @property
    def frame(self) -> ImageShape: ...

    @property
    def pixel_range(self) -> PixelRange | None: ...

    @property
    def keeps_aspect(self) -> bool: ...


class Curriculum(NamedTuple):
    state: PyTree
    """One pytree, which is the checkpoint."""
    stages: list[Stage]
    network: Callable[[PyTree], ImageNetwork]
    """The model that a state holds."""
    validate: Callable[[PyTree], float]
    first_cycle: float = 1.0
    """Toward a target, the first cycle is this share of the usual steps."""
    epoch_images: int | None = None
    """How many images make an epoch, if that is not all the training images."""
    frozen: PyTree = None
    """The layers that never change, which a checkpoint leaves out."""
    usual_steps: int | None = None
    """The budget when the user gives none, if that is not every stage's usual steps."""
    prefers_first_stage: bool = False
    """The first stage's model stands unless a later one is clearly better."""
    check_cost: float = 1.0
    """How many training examples one validation image is as large as. Dearer checks are made less often."""
    calibrate: Callable[[ImageNetwork], ImageNetwork] | None = None
    """Stands in for the objective's own calibration, since it has the validation images' features at hand."""
    label_check: Callable[[PyTree], "LabelCheck"] | None = None
    """What the model would say of each labelled training image, had it not learnt from that one."""


class TaskInfo(NamedTuple):
    """The facts about a task and its budget from which an algorithm chooses its defaults."""

    found: ImageSet
    training: int
    """Roughly how many images will train."""
    has_encoder: bool
    """The user gave an encoder, or a run to start from."""
    size: tuple[int, ...] | None
    """The size of image, if the user chose it."""
    steps: int | None
    epochs: float | None
    minutes: float | None
    encoder: Sequential | None
    """That encoder, unless it is the user's own module."""
    continues_model: bool
    """The encoder comes from --init, so it was trained for this very task."""
    load_model: Callable[[], ImageNetwork | None]
    """Gives the run's own model when it resumes, or else that of --init, if there is one."""
    load_backbone: Callable[[str], Sequential]
    """Gives the pretrained network that a `pretrained` setting names. A run that resumes has it in its own model."""
    load_pretrained: Callable[[str, str], Sequential]
    """Gives any other pretrained network, from its source and the name of the setting that has it."""

    def images(self, batch_size: int, each_second: float) -> float | None:
        """How many images the budget will show the learner, if there is a budget."""
        shown = [
            self.steps and self.steps * batch_size,
            self.epochs and self.epochs * self.training,
            self.minutes and 60 * self.minutes * each_second,
        ]
        return min((each for each in shown if each), default=None)


class ImageAlgorithm(Protocol):
    """A frozen dataclass of settings."""

    @property
    def batch_size(self) -> int: ...

    def fit_to(self, task: TaskInfo) -> Self:
        """Fill in every setting that the user left open."""

    def frame(self, task: TaskInfo) -> ImageShape:
        """The size of image that it would choose."""

    def make_curriculum(
        self, task: TaskInfo, data: Dataset, encoder: Sequential | None, rng: np.random.Generator
    ) -> Curriculum: ...


def batches_per_epoch(count: int, batch_size: int) -> int:
    """Count the minibatches in an epoch. What is left over waits for another shuffle, so every minibatch is whole."""
    return max(1, count // batch_size)


def frame_within(typical: ImageInfo, side: int) -> ImageShape:
    """The images' own size, or their shape with about side² pixels if that is smaller."""
    zoom = min(1.0, side / math.sqrt(typical.height * typical.width))
    return max(1, round(zoom * typical.height)), max(1, round(zoom * typical.width)), 3 if typical.colour else 1


@functools.lru_cache(4)
def _shuffle(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 4, epoch]).permutation(count)
