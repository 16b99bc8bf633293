"""Which detections are right: the counts behind each class's threshold, its precision and recall, and the confusion."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optomotor.algorithms.faster_rcnn.boxes import Detections, area, intersection, iou
from optomotor.data.image_set import Boxes, BoxFlag

MATCH_IOU = 0.5
UNMATCHED, IGNORED = -1, -2
THRESHOLDS = np.arange(2, 97) / 100
PRIOR_OBJECTS = 10
"""A rare class's counts are noisy, so each class also gets those of all classes, scaled to this many objects."""
SMOOTHING = 0.05
"""F1 is blurred over thresholds by this much, so that the choice is the middle of a plateau and not a lucky spike."""


class Outcome(NamedTuple):
    """How the detections of one image fare, from some thresholds up."""

    found: Detections
    matches: np.ndarray
    """For each detection, the row of its true box, `UNMATCHED` or `IGNORED`."""
    missed: np.ndarray
    """The rows of the true boxes that no detection matches."""

    @property
    def false(self) -> np.ndarray:
        return np.flatnonzero(self.matches == UNMATCHED)


def match_detections(found: Detections, truth: Boxes, min_scores: np.ndarray) -> Outcome:
    """As COCO does, the surest detection first takes the free true box of its class that it overlaps most."""
    found = found.above(min_scores)
    same_class = found.labels[:, None] == truth.labels
    overlap = iou(found.boxes, truth.corners) * same_class
    matches = _match_greedily(overlap * (truth.marks == BoxFlag.PLAIN))
    covered = intersection(found.boxes, truth.corners) * same_class / area(found.boxes).clip(1e-9)[:, None]
    excuses = np.where(truth.marks == BoxFlag.CROWD, covered, overlap * (truth.marks == BoxFlag.DIFFICULT))
    matches[(matches == UNMATCHED) & (excuses >= MATCH_IOU).any(1)] = IGNORED
    return Outcome(found, matches, np.setdiff1d(np.flatnonzero(truth.marks == BoxFlag.PLAIN), matches))


def choose_thresholds(found: Sequence[Detections], truth: Sequence[Boxes], classes: int) -> tuple[float, ...]:
    """Give each class the threshold with the best F1, the harmonic mean of precision and recall."""
    hits, guesses = np.zeros((2, classes, len(THRESHOLDS)))
    objects = np.zeros((classes, 1))
    for detections, boxes in zip(found, truth, strict=True):
        outcome = match_detections(detections, boxes, np.full(classes, THRESHOLDS[0]))
        shown = outcome.found.scores[:, None] >= THRESHOLDS
        np.add.at(hits, outcome.found.labels, shown & (outcome.matches >= 0)[:, None])
        np.add.at(guesses, outcome.found.labels, shown & (outcome.matches != IGNORED)[:, None])
        np.add.at(objects, boxes.labels[boxes.marks == BoxFlag.PLAIN], 1)
    if not hits.any():
        return ()
    prior_weight = PRIOR_OBJECTS / objects.sum()
    hits, guesses, objects = (counts + prior_weight * counts.sum(0) for counts in (hits, guesses, objects))
    f1 = 2 * hits / (guesses + objects)
    blur = np.exp(-0.5 * np.square((THRESHOLDS[:, None] - THRESHOLDS) / SMOOTHING))
    return tuple(THRESHOLDS[(f1 @ (blur / blur.sum(0))).argmax(1)].tolist())


def count_confusion(outcomes: Sequence[Outcome], truth: Sequence[Boxes], classes: int) -> np.ndarray:
    """Count by true class and by predicted class. The last row and the last column are for the background."""
    counts = np.zeros((classes + 1, classes + 1), int)
    for outcome, boxes in zip(outcomes, truth, strict=True):
        labels, false, missed = outcome.found.labels, outcome.false, outcome.missed
        right = labels[outcome.matches >= 0]
        np.add.at(counts, (right, right), 1)
        # A false box that lies on a missed object has taken it for another class.
        mistaken = _match_greedily(iou(outcome.found.boxes[false], boxes.corners[missed]))
        true_labels = np.r_[boxes.labels[missed], classes][mistaken]  # UNMATCHED takes the last.
        np.add.at(counts, (true_labels, labels[false]), 1)
        np.add.at(counts[:, classes], np.delete(boxes.labels[missed], mistaken[mistaken >= 0]), 1)
    return counts


def _match_greedily(overlap: np.ndarray) -> np.ndarray:
    matches = np.full(len(overlap), UNMATCHED)
    is_free = np.ones(overlap.shape[1], bool)
    for row in np.flatnonzero((overlap >= MATCH_IOU).any(1)):
        best = np.argmax(overlap[row] * is_free)
        if is_free[best] and overlap[row, best] >= MATCH_IOU:
            matches[row] = best
            is_free[best] = False
    return matches
