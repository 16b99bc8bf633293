"""A run's own images, on which its ONNX file is checked, quantised and scored."""

import functools

import numpy as np

from optomotor.algorithms.stages import ImageNetwork
from optomotor.data.dataset import Subset
from optomotor.data.fingerprints import NO_MATCH
from optomotor.data.image_set import ImageSet, Split
from optomotor.data.pictures import as_array, load_upright
from optomotor.errors import BadInput
from optomotor.nets.runtime import Session
from optomotor.tasks.images import datasets
from optomotor.tasks.images.objective import AnyObjective
from optomotor.tasks.images.provenance import Pixels, read_fingerprints
from optomotor.training.folder import RunFolder, damaged_if_unreadable, read_json

CALIBRATION_IMAGES = 64
CHECKING_IMAGES = 300
PICTURES = 6
LARGEST_REDUCTION = 2
"""Pillow shrinks an image that is several times the frame in two steps, so larger pictures are first cut to this."""


class RunExamples:
    """It is `signatures.Examples`. Only the images that are asked for are decoded."""

    def __init__(self, objective: AnyObjective, network: ImageNetwork, found: ImageSet, folder: RunFolder) -> None:
        self.metric = objective.kind.metric
        self._objective = objective
        self._network = network
        self._folder = folder
        self._pixels = Pixels(found.with_range(network.pixel_range))
        records = read_fingerprints(folder, network.frame, network.keeps_aspect, self._pixels)
        self._fingerprints = records[0] if records else None
        self._training = self._find(Split.TRAIN, CALIBRATION_IMAGES)
        if not len(self._training):
            raise BadInput(f"These are not the images that {folder.path} was trained on.")
        self.training = objective.file_inputs(network, self._training)

    @functools.cached_property
    def pictures(self) -> list[np.ndarray]:
        height, width, channels = self._network.frame
        pictures = []
        for index in self._training.spread(PICTURES).ids:
            image = load_upright(self._pixels.found.pictures[index], channels, self._network.pixel_range).copy()
            image.thumbnail((LARGEST_REDUCTION * width + 1, LARGEST_REDUCTION * height + 1))
            pictures.append(as_array(image))
        # A set of one shape would not show a fault with another.
        return [*pictures, pictures[0].swapaxes(0, 1).copy(), pictures[-1][: len(pictures[-1]) // 2 + 1]]

    def score(self, session: Session) -> float | None:
        test = self._find(Split.TEST)
        return self._objective.score_file(self._network, session, test) if len(test) else None

    def keeps_answers(self, session: Session, quantised: Session) -> bool:
        validation = self._find(Split.VALIDATION, CHECKING_IMAGES)
        images = validation if len(validation) else self._training
        return self._objective.keeps_answers(self._network, session, quantised, images)

    def _find(self, split: Split, most: int | None = None) -> Subset:
        """Decode the images of one of the run's splits that are still there, or a sample of them."""
        found, network, ids = self._pixels.found, self._network, np.zeros(0, int)
        if self._fingerprints:
            rows = np.random.default_rng(0).permutation(np.flatnonzero(self._fingerprints.splits == split))[:most]
            with damaged_if_unreadable(self._folder.splits):
                ids = datasets.find_again(self._pixels, self._fingerprints, read_json(self._folder.splits) or {}, rows)
        ids = ids[ids != NO_MATCH]
        store, _ = self._pixels.read(ids, network.frame, network.keeps_aspect, network.pixel_range)
        if split != Split.TRAIN and (classes := self._objective.classes(network)):
            found = found.relabel(classes, ids)
        return Subset(found, store, ids, found.labels[ids])
