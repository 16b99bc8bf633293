"""Pictures of a detector at work on test images: its proposals, its boxes and its misses."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from optomotor.algorithms.faster_rcnn.detector import Detector, scale_images
from optomotor.algorithms.faster_rcnn.matching import Outcome
from optomotor.data.dataset import Subset
from optomotor.data.pictures import UnreadableImage, as_image, load_resized
from optomotor.jsontypes import Json
from optomotor.reports.drawing import colour, draw_boxes, make_gallery

SCENE_WIDTH = 480
SHOWN_PROPOSALS = 40
SHOWN_WORST = 6
YELLOW, RED, VIOLET = "#ffd43b", "#e03131", "#7048e8"

Drawn = tuple[np.ndarray, str, str]
"""A box's corners, colour and caption."""


def scene_galleries(detector: Detector, test: Subset, outcomes: Sequence[Outcome]) -> Iterator[Json]:
    def captioned(outcome: Outcome, rows: np.ndarray | slice, ink: str | None = None) -> list[Drawn]:
        boxes, scores, labels, *_ = outcome.found
        return [
            (box, ink or colour(label), f"{detector.classes[label]} {score:.2f}")
            for box, score, label in zip(boxes[rows], scores[rows], labels[rows], strict=True)
        ]

    items = []
    for row in np.unique(np.linspace(0, len(test) - 1, 3, dtype=int)).tolist():
        found = outcomes[row].found
        proposals = [(box, YELLOW, "") for box in found.proposals[found.objectness > 0][:SHOWN_PROPOSALS]]
        caption = f"The best {len(proposals)} proposals\n{test.name(row)}"
        items.append((_draw_scene(detector, test, row, proposals, thin=True), caption))
        items.append((_draw_scene(detector, test, row, captioned(outcomes[row], slice(None))), "The final boxes"))
    caption = "On test images. Final boxes are those that reach their class's threshold."
    yield make_gallery("Proposals and final boxes", caption, "scenes", items)

    items = []
    faults = np.array([len(outcome.missed) + len(outcome.false) for outcome in outcomes])
    for row in np.argsort(-faults, kind="stable")[: min(SHOWN_WORST, np.count_nonzero(faults))].tolist():
        outcome, truth = outcomes[row], scale_images(test, detector.tiling).boxes(row)
        missed = [(truth.corners[i], RED, detector.classes[truth.labels[i]]) for i in outcome.missed]
        picture = _draw_scene(detector, test, row, missed + captioned(outcome, outcome.false, VIOLET))
        items.append((picture, f"{len(missed)} missed, {len(outcome.false)} false\n{test.name(row)}"))
    caption = "Red objects were missed. Violet boxes match no labelled object, and may be ones that the labels lack."
    yield make_gallery("The worst misses", caption if items else "There were none on the test images.", "scenes", items)


def _draw_scene(detector: Detector, test: Subset, row: int, boxes: list[Drawn], thin: bool = False) -> Image.Image:
    """Of a tiled image it shows the tile round the first box, since objects would be too small to see in the whole."""
    images = scale_images(test, detector.tiling)
    if detector.tiling:
        tile = np.array(detector.frame[1::-1])
        centre = boxes[0][0].reshape(2, 2).mean(0) if boxes else tile / 2
        x, y = np.minimum(centre - tile / 2, images.extent(row) - tile).clip(0).astype(int)
        picture = as_image(images[row][y : y + tile[1], x : x + tile[0]])
        moved = [(corners - np.array([x, y, x, y]), ink, text) for corners, ink, text in boxes]
        return draw_boxes(picture, [box for box in moved if (box[0][2:] > 0).all() and (box[0][:2] < tile).all()], thin)
    width, height = test.extent(row)
    zoom = SCENE_WIDTH / max(width, height)
    size = (max(1, round(zoom * height)), max(1, round(zoom * width)), 3)
    try:
        pixels = load_resized(test.found.pictures[test.ids[row]], size, pixel_range=test.found.pixel_range)[0]
    except UnreadableImage:
        pixels = load_resized(test[row][:height, :width], size)[0]
    return draw_boxes(as_image(pixels), [(zoom * corners, ink, text) for corners, ink, text in boxes], thin)
