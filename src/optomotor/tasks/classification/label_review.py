"""Training images whose labels look wrong: those that the model is sure belong to another class."""

import numpy as np
from PIL import Image

from optomotor.algorithms.calibration import softmax
from optomotor.algorithms.classifier import Classifier
from optomotor.algorithms.inference import run_network
from optomotor.algorithms.kernel_head import LabelCheck
from optomotor.data.dataset import Subset
from optomotor.data.pictures import as_image
from optomotor.reports.drawing import make_gallery
from optomotor.tasks.images.objective import Review

SURE, UNLIKELY = 0.8, 0.03
"""A label is suspect if another class has at least the first probability, and its own at most the second."""
MOST_LISTED, MOST_SHOWN = 1000, 24
AFFORDABLE_PRODUCTS = 4e10
"""Without leave-one-out answers the network runs on its training images, or on as many as this pays for."""


def review_labels(network: Classifier, train: Subset, check: LabelCheck | None) -> Review:
    if check is None:
        train = train.spread(max(int(AFFORDABLE_PRODUCTS / network.stack.products), 1))
        check = LabelCheck.of(softmax(run_network(network.stack, train)), train.labels)
    rows = np.flatnonzero((check.guess_probabilities >= SURE) & (check.label_probabilities <= UNLIKELY))
    rows = rows[np.argsort(check.label_probabilities[rows], kind="stable")][:MOST_LISTED]
    suspects = [
        {
            "file": train.name(row),
            "label": network.classes[train.labels[row]],
            "likely": network.classes[check.guesses[row]],
            "probability": round(float(check.guess_probabilities[row]), 4),
        }
        for row in rows.tolist()
    ]
    items = [
        (make_thumbnail(train[row]), "Labelled {label}, looks like {likely} ({probability:.0%})\n{file}".format(**each))
        for row, each in zip(rows[:MOST_SHOWN], suspects, strict=False)
    ]
    caption = (
        f"The model doubts {len(rows):,} of the {len(train):,} training labels that it checked, these most of all."
    )
    gallery = make_gallery("Labels that look wrong", f"{caption} result.json lists them.", "small", items)
    return Review({"suspect_labels": suspects}, [gallery] if items else [])


def make_thumbnail(pixels: np.ndarray) -> Image.Image:
    image = as_image(pixels)
    return image.resize((128, max(1, 128 * image.height // image.width)), Image.Resampling.BICUBIC)
