"""How a detector is scored, shown and saved."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from optomotor import trees
from optomotor.algorithms.faster_rcnn import costs
from optomotor.algorithms.faster_rcnn.boxes import Detections
from optomotor.algorithms.faster_rcnn.detector import Detector, DetectorRunner, scale_images
from optomotor.algorithms.faster_rcnn.matching import Outcome, count_confusion, match_detections
from optomotor.algorithms.faster_rcnn.mean_ap import precision_recall
from optomotor.algorithms.faster_rcnn.network import MAX_PROPOSALS, Heads
from optomotor.algorithms.faster_rcnn.tiling import Tiling, cut_tiles
from optomotor.data.dataset import Dataset, Subset
from optomotor.data.image_set import ImageSet
from optomotor.data.pictures import ImageShape
from optomotor.errors import BadInput
from optomotor.exports.signatures import IMAGE, Signature
from optomotor.jsontypes import Json
from optomotor.nets.pretrained import cut_to_feature_maps
from optomotor.nets.runtime import Session
from optomotor.nets.sequential import Sequential
from optomotor.reports.drawing import colour
from optomotor.reports.figures import Chart, Figures, RunRecord, Stat, render_template
from optomotor.tasks.detection.figures import scene_galleries
from optomotor.tasks.detection.model import DetectorModel
from optomotor.tasks.detection.signature import detector_signature
from optomotor.tasks.images.figures import common_figures, describe_confusion, render_confusion
from optomotor.tasks.images.objective import Objective
from optomotor.training.config import Config
from optomotor.training.folder import Arrays, read_json
from optomotor.training.progress import format_number

CALIBRATION_IMAGES = 8
"""Of a tiled detector. Each gives several tiles."""


class Outputs(NamedTuple):
    outcomes: list[Outcome]
    confusion: np.ndarray
    curves: np.ndarray
    """For each class, the precision at each recall, at an IoU of 0.5. A class with no test boxes has −1."""


class DetectionObjective(Objective[Detector, Outputs]):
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
        scaled = scale_images(images, network.tiling)
        rows = range(len(images))
        detections = list(DetectorRunner(network).detect_in(map(scaled.__getitem__, rows)))
        truth = [scaled.boxes(row) for row in rows]
        matched = precision_recall(detections, truth, len(network.classes))
        curves = matched.curves[:, 0]
        per_class = {name: ap for name, ap in zip(network.classes, curves.mean(1).tolist(), strict=True) if ap >= 0}
        min_scores = network.min_scores()
        outcomes = [match_detections(*pair, min_scores) for pair in zip(detections, truth, strict=True)]
        confusion = count_confusion(outcomes, truth, len(network.classes))
        scores = {
            "score": matched.map50,
            "map50_95": matched.map50_95,
            "max_detections": matched.max_detections,
            "images": len(images),
            "per_class": per_class,
            "thresholds": network.thresholds_by_name,
            **_precision_and_recall(network.classes, confusion),
        }
        return scores, Outputs(outcomes, confusion, curves)

    def estimate_scoring(self, network: Detector, images: Subset, speed: Callable[[Sequential], float]) -> float:
        return costs.scoring_seconds(network, images, speed)

    def describe_training(self, data: Dataset, score: float | None) -> Json:
        return {"shortfall": "it finds next to nothing"} if score is not None and score < 0.02 else {}

    def make_exhibits(self, network: Detector, data: Dataset, outputs: Outputs | None, config: Config) -> Json:
        if outputs is None:
            return {"galleries": []}
        curves = zip(network.classes, outputs.curves.round(3).tolist(), strict=True)
        return {
            "galleries": list(scene_galleries(network, data.test, outputs.outcomes)),
            "confusion": describe_confusion([*network.classes, "background"], outputs.confusion),
            "precision": [{"name": name, "curve": curve} for name, curve in curves if curve[0] >= 0],
        }

    def figures(self, run: RunRecord) -> Figures:
        from optomotor.reports import charts

        exhibits = read_json(run.folder.exhibits) or {}
        has_precision = bool(run.result and "precision" in run.result)
        figures = common_figures(run, exhibits, per_class="" if has_precision else "AP50", with_boxes=True)
        stats, shown = list(figures.stats), list(figures.charts)
        if run.result and "map50_95" in run.result:
            stats.insert(1, Stat("Test map50:95", format_number(run.result["map50_95"])))
        if curves := exhibits.get("precision"):
            legend = [(each["name"], colour(index)) for index, each in enumerate(curves)]
            svg = charts.plot_precision_recall([each["curve"] for each in curves])
            shown.append(Chart("Precision against recall, at an IoU of 0.5", svg, legend=legend))
        classes = render_template(__package__, "classes.html", result=run.result) if has_precision else ""
        confusion = render_confusion(exhibits["confusion"], "objects") if "confusion" in exhibits else ""
        return dataclasses.replace(figures, stats=stats, charts=shown, details=classes + confusion + figures.details)

    def header(self, network: Detector) -> Json:
        return {
            "kind": "detector",
            "classes": network.classes,
            "proposals": network.proposals,
            "thresholds": network.thresholds,
            "tiling": network.tiling,
            "refines": network.refines,
        }

    def restore(self, stacks: Mapping[str, Sequential], arrays: Arrays, header: Json) -> Detector | None:
        if not 0 < header["proposals"] <= MAX_PROPOSALS:
            return None
        heads = Heads._make(
            stacks.get(f"heads.{name}") or tuple(trees.strip_prefix(f"heads.{name}", stacks).values())
            for name in Heads._fields
        )
        classes = tuple(map(str, header["classes"]))
        thresholds = tuple(map(float, header.get("thresholds", ())))
        backbone = stacks["backbone"]
        tiling = Tiling(float(header["tiling"][0]), int(header["tiling"][1])) if header.get("tiling") else None
        if len(thresholds) not in (0, len(classes)) or (tiling and not tiling.suits(backbone.shape)):
            return None
        return Detector(
            backbone,
            heads,
            arrays["anchors"],
            header["proposals"],
            classes,
            context=stacks.get("context"),
            tiling=tiling,
            refines=bool(header.get("refines")),
            thresholds=thresholds,
        )

    def make_model(self, network: Detector) -> DetectorModel:
        return DetectorModel(network)

    def signature(self, network: Detector) -> Signature:
        return detector_signature(network)

    def file_inputs(self, network: Detector, images: Subset) -> np.ndarray:
        if not network.tiling:
            return images[:]
        scaled = scale_images(images.spread(CALIBRATION_IMAGES), network.tiling)
        tiles: list[np.ndarray] = []
        for row in range(len(scaled)):
            corners = (
                scaled.boxes(row).corners[:CALIBRATION_IMAGES, :2]
                if len(scaled.boxes(row).corners)
                else np.zeros((1, 2))
            )
            origins = (corners - np.array(network.frame[1::-1]) / 2).clip(0).astype(int)
            tiles += cut_tiles(scaled[row], origins, network.frame)
        return np.stack(tiles)

    def score_file(self, network: Detector, session: Session, images: Subset) -> float:
        def detect_in_frames(frames: Iterable[np.ndarray]) -> Iterator[Detections]:
            for frame in frames:
                (boxes,), (scores,), (labels,) = session({IMAGE: frame[None]})
                yield Detections(boxes, scores, labels, boxes[:0], scores[:0])

        scaled = scale_images(images, network.tiling)
        rows = range(len(images))
        detections = list(network.detect_with(detect_in_frames, map(scaled.__getitem__, rows)))
        return precision_recall(detections, [scaled.boxes(row) for row in rows], len(network.classes)).map50


def _precision_and_recall(classes: tuple[str, ...], confusion: np.ndarray) -> Json:
    """A class with no boxes has no precision, and one with no objects has no recall."""
    precision: Json = {}
    recall: Json = {}
    for label, name in enumerate(classes):
        hits, boxes, objects = confusion[label, label], confusion[:, label].sum(), confusion[label].sum()
        precision[name] = float(hits / boxes) if boxes else None
        if objects:
            recall[name] = float(hits / objects)
    return {"precision": precision, "recall": recall}
