"""How a detector is scored, shown and saved."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from optomotor import trees
from optomotor.algorithms.faster_rcnn.mean_ap import precision_recall
from optomotor.algorithms.faster_rcnn.network import MAX_PROPOSALS, Detections, Detector, Heads
from optomotor.data.dataset import Dataset, Subset
from optomotor.data.image_set import ImageSet
from optomotor.data.pictures import ImageShape
from optomotor.errors import BadInput
from optomotor.exports.signatures import Signature
from optomotor.jsontypes import Json
from optomotor.nets.pretrained import cut_to_feature_maps
from optomotor.nets.runtime import Session
from optomotor.nets.sequential import Sequential
from optomotor.reports.drawing import colour
from optomotor.reports.figures import Chart, Figures, RunRecord, Stat
from optomotor.tasks.detection.figures import scene_galleries
from optomotor.tasks.detection.model import DetectorModel, detector_signature
from optomotor.tasks.images.figures import common_figures
from optomotor.tasks.images.models import run_file
from optomotor.tasks.images.objective import Objective
from optomotor.training.config import Config
from optomotor.training.folder import Arrays, read_json
from optomotor.training.progress import format_number


class Outputs(NamedTuple):
    detections: list[Detections]
    curves: np.ndarray
    """For each class, the precision at each recall, at an IoU of 0.5. A class with no test boxes has −1."""


class DetectionObjective(Objective[Detector, Outputs]):
    seconds_per_image = 0.02

    def adapt_encoder(self, encoder: Sequential, frame: ImageShape, source: str | None) -> Sequential:
        if str(source).startswith("python:"):
            raise BadInput(
                "A detector reads several of its backbone's layers, so its encoder must be a run, not a module."
            )
        backbone = cut_to_feature_maps(encoder, frame)
        if not backbone.weighted:
            raise BadInput(f"A detector needs a convolutional encoder, and {source} has only dense layers.")
        return backbone

    def scorable(self, images: ImageSet, ids: np.ndarray) -> np.ndarray:
        if not images.boxes:
            raise BadInput("The model is a detector, and these images have no boxes.")
        return ids

    def classes(self, network: Detector) -> tuple[str, ...]:
        return network.classes

    def score_noise(self, score: float, count: int) -> float:
        return 0.1 * (1 - score)

    def score(self, network: Detector, images: Subset) -> tuple[Json, Outputs]:
        detections = list(network.detect_in(images))
        truth = [images.boxes(row) for row in range(len(images))]
        matched = precision_recall(detections, truth, len(network.classes))
        curves = matched.curves[:, 0]
        per_class = {name: ap for name, ap in zip(network.classes, curves.mean(1).tolist(), strict=True) if ap >= 0}
        scores = {"score": matched.map50, "map50_95": matched.map50_95, "images": len(images), "per_class": per_class}
        return scores, Outputs(detections, curves)

    def describe_training(self, data: Dataset, score: float | None) -> Json:
        return {"shortfall": "it finds next to nothing"} if score is not None and score < 0.02 else {}

    def make_exhibits(self, network: Detector, data: Dataset, outputs: Outputs | None, config: Config) -> Json:
        if outputs is None:
            return {"galleries": []}
        curves = zip(network.classes, outputs.curves.round(3).tolist(), strict=True)
        return {
            "galleries": list(scene_galleries(network.classes, data.test, outputs.detections)),
            "precision": [{"name": name, "curve": curve} for name, curve in curves if curve[0] >= 0],
        }

    def figures(self, run: RunRecord) -> Figures:
        from optomotor.reports import charts

        exhibits = read_json(run.folder.exhibits) or {}
        figures = common_figures(run, exhibits, per_class="AP50", with_boxes=True)
        stats, shown = list(figures.stats), list(figures.charts)
        if run.result and "map50_95" in run.result:
            stats.insert(1, Stat("Test map50:95", format_number(run.result["map50_95"])))
        if curves := exhibits.get("precision"):
            legend = [(each["name"], colour(index)) for index, each in enumerate(curves)]
            svg = charts.plot_precision_recall([each["curve"] for each in curves])
            shown.append(Chart("Precision against recall, at an IoU of 0.5", svg, legend=legend))
        return dataclasses.replace(figures, stats=stats, charts=shown)

    def header(self, network: Detector) -> Json:
        return {"kind": "detector", "classes": network.classes, "proposals": network.proposals}

    def restore(self, stacks: Mapping[str, Sequential], arrays: Arrays, header: Json) -> Detector | None:
        if not 0 < header["proposals"] <= MAX_PROPOSALS:
            return None
        heads = Heads._make(
            stacks.get(f"heads.{name}") or tuple(trees.strip_prefix(f"heads.{name}", stacks).values())
            for name in Heads._fields
        )
        classes = tuple(map(str, header["classes"]))
        return Detector(stacks["backbone"], heads, arrays["anchors"], header["proposals"], classes)

    def make_model(self, network: Detector) -> DetectorModel:
        return DetectorModel(network)

    def signature(self, network: Detector) -> Signature:
        return detector_signature(network)

    def score_file(self, network: Detector, session: Session, images: Subset) -> float:
        found = zip(*run_file(session, images), strict=True)
        detections = [Detections(boxes, scores, labels, boxes[:0], scores[:0]) for boxes, scores, labels in found]
        truth = [images.boxes(row) for row in range(len(images))]
        return precision_recall(detections, truth, len(network.classes)).map50
