"""How a classifier is scored, shown and saved."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from optomotor import registry
from optomotor.algorithms.calibration import calibration_error, fit_logit_scale, softmax
from optomotor.algorithms.classifier import Classifier
from optomotor.algorithms.inference import run_network
from optomotor.algorithms.kernel_head import LabelCheck
from optomotor.data.dataset import Dataset, Subset
from optomotor.data.image_set import NO_LABEL, ImageSet
from optomotor.data.notes import Note, make_notes
from optomotor.data.splits import SplitSettings, keep_labels
from optomotor.errors import BadInput, suggest
from optomotor.exports.signatures import Signature
from optomotor.jsontypes import Json
from optomotor.nets.runtime import Session
from optomotor.nets.sequential import Sequential
from optomotor.reports.drawing import make_gallery
from optomotor.reports.figures import Figures, RunRecord, render_template
from optomotor.tasks.classification.label_review import make_thumbnail, review_labels
from optomotor.tasks.classification.model import ClassifierModel, classifier_signature
from optomotor.tasks.images.figures import common_figures, describe_confusion, encoder_galleries, render_confusion
from optomotor.tasks.images.models import run_file
from optomotor.tasks.images.objective import Objective, Review, describe_mean
from optomotor.training.config import Config
from optomotor.training.folder import Arrays, read_json

FEWEST_TO_CALIBRATE = 20
LEAST_AGREEMENT = 0.98
"""The share of images that must keep their class for a file to compute in 8 bits."""


class ClassificationObjective(Objective[Classifier, np.ndarray]):
    def require_fitting_set(self, images: ImageSet, config: Config) -> None:
        if len(images.classes) < 2:
            raise BadInput(
                f"{config.task} has only one class, '{images.classes[0]}'. Give a folder for each of two or more, "
                f"or learn features without labels: --algo {registry.WITHOUT_LABELS}."
            )

    def prepare_labels(self, data: Dataset, splitting: SplitSettings, seed: int) -> tuple[Dataset, Sequence[Note]]:
        train = data.train
        taught = {data.classes[label] for label in np.unique(train.labels) if label != NO_LABEL}
        scored = {data.classes[label] for label in np.r_[data.validation.labels, data.test.labels]}
        for name in sorted(scored - taught):
            raise BadInput(f"The class '{name}' has images to be scored but none to train on.{suggest(name, taught)}")
        without_label = train.found.names_of(train.ids[train.labels == NO_LABEL])
        train = dataclasses.replace(train, labels=keep_labels(train.labels, splitting.labels, seed))
        return data._replace(train=train), make_notes("unlabelled", "Training images without a class", without_label)

    def scorable(self, images: ImageSet, ids: np.ndarray) -> np.ndarray:
        labelled = ids[images.labels[ids] != NO_LABEL]
        if not len(labelled):
            raise BadInput("These images have no classes. Name another set as TASK.")
        return labelled

    def classes(self, network: Classifier) -> tuple[str, ...]:
        return network.classes

    def score_noise(self, score: float, count: int) -> float:
        return 0.5 * math.sqrt(score * (1 - score) / count)

    def calibrate(self, network: Classifier, validation: Subset) -> Classifier:
        """A kernel head is calibrated as it is fitted."""
        if network.stack.layers[-1].kind != "dense" or len(validation) < FEWEST_TO_CALIBRATE:
            return network
        factor, _ = fit_logit_scale(run_network(network.stack, validation), validation.labels)
        scaled = {name: factor * np.asarray(weight) for name, weight in network.stack.weights[-1].items()}
        return dataclasses.replace(network, stack=network.stack.with_layer(-1, scaled))

    def score(self, network: Classifier, images: Subset) -> tuple[Json, np.ndarray]:
        probabilities = softmax(run_network(network.stack, images))
        guesses, labels = probabilities.argmax(1), images.labels
        right = guesses == labels
        precision, recall = {}, {}
        for label in np.unique(labels):
            name = network.classes[label]
            precision[name] = float(right[guesses == label].mean()) if label in guesses else None
            recall[name] = float(right[labels == label].mean())
        by_class = {"per_class": recall, "precision": precision, "recall": recall}
        error = calibration_error(probabilities, labels)
        return {**describe_mean(right), **by_class, "calibration_error": error}, probabilities

    def review_labels(self, network: Classifier, train: Subset, left_out: LabelCheck | None) -> Review:
        return review_labels(network, train.labelled, left_out)

    def describe_training(self, data: Dataset, score: float | None) -> Json:
        result: Json = {}
        if unlabelled := len(data.train) - len(data.train.labelled):
            result["unlabelled"] = unlabelled
        if score is not None and score <= np.bincount(data.test.labels).max() / len(data.test) < 1:
            result["shortfall"] = "it does no better than always naming the commonest class"
        return result

    def make_exhibits(self, network: Classifier, data: Dataset, outputs: np.ndarray | None, config: Config) -> Json:
        galleries = encoder_galleries(network.encoder, data.train[:1])
        if outputs is None:
            return {"galleries": galleries}
        return {
            "galleries": [_mistakes(network.classes, data.test, outputs), *galleries],
            "confusion": _confusion(network.classes, data.test.labels, outputs.argmax(1)),
        }

    def figures(self, run: RunRecord) -> Figures:
        exhibits = read_json(run.folder.exhibits) or {}
        has_precision = bool(run.result and "precision" in run.result)
        figures = common_figures(run, exhibits, per_class="" if has_precision else "accuracy")
        if "confusion" not in exhibits:
            return figures
        confusion = render_confusion(exhibits["confusion"], "images")
        classes = render_template(__package__, "classes.html", result=run.result) if has_precision else ""
        return dataclasses.replace(figures, details=confusion + classes + figures.details)

    def header(self, network: Classifier) -> Json:
        return {"kind": "classifier", "classes": network.classes, "keeps_aspect": network.keeps_aspect}

    def restore(self, stacks: Mapping[str, Sequential], arrays: Arrays, header: Json) -> Classifier | None:
        classes = tuple(map(str, header["classes"]))
        if stacks["stack"].shapes[-1] != (len(classes),):
            return None
        return Classifier(stacks["stack"], classes, bool(header.get("keeps_aspect")))

    def make_model(self, network: Classifier) -> ClassifierModel:
        return ClassifierModel(network)

    def signature(self, network: Classifier) -> Signature:
        return classifier_signature(network)

    def score_file(self, network: Classifier, session: Session, images: Subset) -> float:
        _, guesses = run_file(session, images)
        return float(np.mean(guesses == images.labels))

    def keeps_answers(self, network: Classifier, session: Session, quantised: Session, images: Subset) -> bool:
        """On a few hundred images, agreement is a less noisy test than accuracy."""
        _, guesses = run_file(session, images)
        return self.score_file(network, quantised, dataclasses.replace(images, labels=guesses)) >= LEAST_AGREEMENT


def _confusion(classes: tuple[str, ...], labels: np.ndarray, guesses: np.ndarray) -> Json:
    counts = np.zeros((len(classes), len(classes)), np.int32)
    np.add.at(counts, (labels, guesses), 1)
    return describe_confusion(classes, counts)


def _mistakes(classes: tuple[str, ...], test: Subset, chances: np.ndarray) -> Json:
    wrong, items = np.flatnonzero(chances.argmax(1) != test.labels), []
    for row in wrong[np.argsort(chances[wrong, test.labels[wrong]], kind="stable")[:24]]:
        verdict = f"{classes[test.labels[row]]}, taken for {classes[chances[row].argmax()]} ({chances[row].max():.0%})"
        items.append((make_thumbnail(test[row]), f"{verdict}\n{test.name(row)}"))
    caption = "The test images whose true class it thought least likely. Some may be wrongly labelled."
    return make_gallery("The worst mistakes", caption if items else "It made none on the test images.", "small", items)
