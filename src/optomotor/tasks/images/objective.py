"""What differs between the kinds of task on images. All else, from the splits to the loop, they share."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from optomotor.algorithms.evaluation import standard_error
from optomotor.algorithms.kernel_head import LabelCheck
from optomotor.data.dataset import Dataset, Subset
from optomotor.data.image_set import ImageSet, class_key
from optomotor.data.notes import Note
from optomotor.data.pictures import ImageShape
from optomotor.data.splits import SplitSettings
from optomotor.errors import BadInput
from optomotor.exports.signatures import Signature
from optomotor.jsontypes import Json
from optomotor.nets.runtime import Session
from optomotor.nets.sequential import Sequential
from optomotor.reports.figures import Figures, RunRecord
from optomotor.tasks.images.models import ImageModel, Network
from optomotor.tasks.kind import AnyKind
from optomotor.training.config import Config
from optomotor.training.folder import Arrays

Outputs = TypeVar("Outputs")

QUANTISATION_LOSS = 0.015
"""The share of its score that a file may lose for the sake of 8-bit arithmetic."""


class Review(NamedTuple):
    result: Json
    galleries: list[Json]


class Objective(abc.ABC, Generic[Network, Outputs]):
    """`Outputs` is what the network gave for the test images, from which the report's pictures are made."""

    seconds_per_image: ClassVar[float] = 2e-5
    """What scoring takes, besides the network's own products."""

    def __init__(self, kind: AnyKind, uses_labels: bool) -> None:
        self.kind, self.uses_labels = kind, uses_labels

    def require_fitting_set(self, images: ImageSet, config: Config) -> None:
        """Refuse a set that cannot be trained on, before its pixels are read."""

    def require_fitting_start(self, network: Network, images: ImageSet, source: str) -> None:
        """Refuse a set on which the model of --init cannot be trained further."""
        present = {class_key(name).casefold() for name in images.classes}
        if absent := [name for name in self.classes(network) or () if class_key(name).casefold() not in present]:
            raise BadInput(
                f"{source} knows the class '{absent[0]}', and would forget it, as these images have none. Give the old "
                "images with the new ones, or learn other classes from its features with --encoder."
            )

    def adapt_encoder(self, encoder: Sequential, frame: ImageShape, source: str | None) -> Sequential:
        """Give the part of a pretrained encoder that this kind of network is built on, for images of that size."""
        return encoder.resize(frame)

    def prepare_labels(self, data: Dataset, splitting: SplitSettings, seed: int) -> tuple[Dataset, Sequence[Note]]:
        return data, ()

    def scorable(self, images: ImageSet, ids: np.ndarray) -> np.ndarray:
        """Give those of the images that have what a score needs."""
        return ids

    def classes(self, network: Network) -> tuple[str, ...] | None:
        return None

    @abc.abstractmethod
    def score_noise(self, score: float, count: int) -> float:
        """Estimate how much two equally good models differ by on `count` validation images."""

    @abc.abstractmethod
    def score(self, network: Network, images: Subset) -> tuple[Json, Outputs]: ...

    def estimate_scoring(self, network: Network, images: Subset, speed: Callable[[Sequential], float]) -> float:
        """Give the seconds that `score` will take. `speed` gives the multiplications a second at which layers run."""
        return len(images) * (network.encoder.products / speed(network.encoder) + self.seconds_per_image)

    def calibrate(self, network: Network, validation: Subset) -> Network:
        """Adjust the chosen model's confidence, before it is saved and scored."""
        return network

    def review_labels(self, network: Network, train: Subset, left_out: LabelCheck | None) -> Review:
        """Look for wrong labels. `left_out` is the algorithm's own check of them, if it makes one."""
        return Review({}, [])

    def describe_training(self, data: Dataset, score: float | None) -> Json:
        """Give more keys for the result. A `shortfall` says why the score shows that little was learnt."""
        return {}

    @abc.abstractmethod
    def make_exhibits(self, network: Network, data: Dataset, outputs: Outputs | None, config: Config) -> Json:
        """Make the report's pictures. They are kept in the run folder, so that a report needs no images at hand."""

    @abc.abstractmethod
    def figures(self, run: RunRecord) -> Figures: ...

    @abc.abstractmethod
    def header(self, network: Network) -> Json:
        """Give what the model file must say, besides the layers and their weights."""

    @abc.abstractmethod
    def restore(self, stacks: Mapping[str, Sequential], arrays: Arrays, header: Json) -> Network | None:
        """Give None if the header does not describe the weights."""

    @abc.abstractmethod
    def make_model(self, network: Network) -> ImageModel[Network]: ...

    @abc.abstractmethod
    def signature(self, network: Network) -> Signature: ...

    def file_inputs(self, network: Network, images: Subset) -> np.ndarray:
        """Give some of the images as the network takes them, to check and quantise its ONNX file on."""
        return images[:]

    @abc.abstractmethod
    def score_file(self, network: Network, session: Session, images: Subset) -> float:
        """Score the network's ONNX file."""

    def keeps_answers(self, network: Network, session: Session, quantised: Session, images: Subset) -> bool:
        """Whether the quantised file is about as good as the first."""
        before, after = (self.score_file(network, each, images) for each in (session, quantised))
        loss = after - before if self.kind.lower_is_better else before - after
        return loss <= QUANTISATION_LOSS * before


AnyObjective = Objective[Any, Any]


def describe_mean(values: np.ndarray) -> Json:
    """Give the result's keys for a score that is a mean over images."""
    values = values.astype(float)
    return {"score": float(values.mean()), "standard_error": standard_error(values), "images": len(values)}
