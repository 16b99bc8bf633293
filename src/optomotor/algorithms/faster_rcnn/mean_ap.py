"""Mean average precision (mAP), by COCO's rules and faster-coco-eval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optomotor.algorithms.faster_rcnn.boxes import Detections
from optomotor.data.image_set import Boxes, BoxFlag

MAX_DETECTIONS = 100
"""COCO counts only this many of an image's best detections of each class."""
OUT_OF_RANGE = 1e11
"""COCO ignores an object whose area is this large, and that is what VOC does with a difficult one."""


class PrecisionRecall(NamedTuple):
    curves: np.ndarray
    """Of shape (class, IoU from 0.5 to 0.95, recall from 0 to 1). NaN for a class with no objects."""
    max_detections: int
    """More than COCO's own only if an image has more objects of a class, which could otherwise not all be found."""

    @property
    def map50(self) -> float:
        return _mean(self.curves[:, 0])

    @property
    def map50_95(self) -> float:
        return _mean(self.curves)


def precision_recall(found: Sequence[Detections], truth: Sequence[Boxes], classes: int) -> PrecisionRecall:
    from faster_coco_eval import COCO, COCOeval_faster

    objects: list[dict[str, object]] = []
    predictions: list[dict[str, object]] = []
    for image, (detections, boxes) in enumerate(zip(found, truth, strict=True), 1):
        for corners, label, mark in zip(*boxes, strict=True):
            unseen = {"area": OUT_OF_RANGE} if mark == BoxFlag.DIFFICULT else {}
            objects.append(
                {**_annotation(len(objects), image, corners, label), "iscrowd": int(mark == BoxFlag.CROWD), **unseen}
            )
        for corners, score, label in zip(*(x[detections.scores > 0] for x in detections[:3]), strict=True):
            predictions.append({**_annotation(len(predictions), image, corners, label), "score": float(score)})
    shared = {
        "images": [{"id": i + 1} for i in range(len(truth))],
        "categories": [{"id": i + 1} for i in range(classes)],
    }
    datasets = (COCO({**shared, "annotations": each}) for each in (objects, predictions))
    coco_eval = COCOeval_faster(*datasets, "bbox", print_function=lambda *_: None)
    most_objects = max(int(np.bincount(boxes.labels, minlength=1).max()) for boxes in truth)
    max_detections = MAX_DETECTIONS if most_objects <= MAX_DETECTIONS else 3 * most_objects
    coco_eval.params.maxDets = [max_detections]
    coco_eval.params.areaRng, coco_eval.params.areaRngLbl = [[0, OUT_OF_RANGE / 10]], ["all"]
    coco_eval.evaluate()
    coco_eval.accumulate()
    curves = np.moveaxis(coco_eval.eval["precision"][..., 0, 0], 2, 0)
    return PrecisionRecall(np.where(curves < 0, np.nan, curves), max_detections)


def _annotation(index: int, image: int, corners: np.ndarray, label: int) -> dict[str, object]:
    x0, y0, x1, y1 = corners.tolist()
    box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
    return {"id": index + 1, "image_id": image, "category_id": int(label) + 1, "iscrowd": 0, **box}


def _mean(values: np.ndarray) -> float:
    return float(np.nanmean(values)) if np.isfinite(values).any() else 0.0
