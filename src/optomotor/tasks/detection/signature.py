"""A trained detector as an ONNX file."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper

from optomotor.algorithms.faster_rcnn.boxes import cluster_nms
from optomotor.algorithms.faster_rcnn.detector import Detector, more_proposals
from optomotor.algorithms.faster_rcnn.network import MAX_PROPOSALS, Geometry, Search, detect
from optomotor.exports.signatures import IMAGE, Signature, TensorSpec
from optomotor.jsontypes import Json
from optomotor.nets.onnx_graph import OnnxGraph, Value
from optomotor.nets.runtime import Session
from optomotor.tasks.detection.model import DetectorModel
from optomotor.tasks.images.models import image_spec

CHECKED_BOXES = 5
OUTPUTS = ("boxes", "scores", "labels")


def detector_signature(detector: Detector) -> Signature:
    """With tiling, the file takes one tile and no other size, so that a whole image cannot be given by mistake."""
    facts = _describe(detector)
    is_tiled = detector.tiling is not None
    detector = dataclasses.replace(jax.tree.map(np.asarray, detector), tiling=None)
    signature = Signature(
        "detector",
        [image_spec(detector)],
        _describe_outputs(MAX_PROPOSALS),
        functools.partial(_differences, DetectorModel(detector)),
        function=functools.partial(_detect_with_retries, detector),
        stack=detector.backbone,
        record=functools.partial(_record_maps, detector),
        classes=detector.classes,
        batched=False,  # NMS is a loop over one image's boxes.
        has_transformer=detector.context is not None,
        finish=functools.partial(_apply_thresholds, detector.min_scores()) if detector.thresholds else None,
        facts=facts,
    )
    portable = signature._replace(
        outputs=_describe_outputs(detector.proposals),
        differences=functools.partial(_differences, DetectorModel(dataclasses.replace(detector, retries=False))),
        function=functools.partial(_detect_without_loops, detector),
        batched=True,
    )
    return signature._replace(portable=portable, is_always_portable=is_tiled)


def _describe(detector: Detector) -> Json:
    facts: Json = {"thresholds": detector.thresholds_by_name} if detector.thresholds else {}
    if tiling := detector.tiling:
        height, width, _ = detector.frame
        facts["tiling"] = tiling._asdict()
        facts["note"] = (
            f"The file takes one tile of {width}×{height}. Scale a large image by {tiling.scale:g}, "
            f"and cut it into tiles that overlap by {tiling.overlap} pixels."
        )
    return facts


def _record_maps(detector: Detector, graph: OnnxGraph, activations: list[Value]) -> list[Value]:
    maps = [activations[tap] for tap in Geometry.of(detector.backbone).taps]
    return [*maps, detector.context.apply(graph, activations[0])[-1]] if detector.context else maps


def _apply_thresholds(min_scores: np.ndarray, model: onnx.ModelProto) -> None:
    """Zero the rows that are under their class's threshold, and move them to the end."""
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [f"all_{name}" if name in OUTPUTS else name for name in names]
    rows = model.graph.output[0].type.tensor_type.shape.dim[1].dim_value
    constants = {
        "thresholds": min_scores.clip(np.finfo(np.float32).tiny),
        "zero": np.float32(0),
        "no_label": np.int64(0),
        "row_count": np.array([rows]),
    }
    constants |= {"corner_axis": np.array([2]), "corner_count": np.array([1, 1, 4])}
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    nodes = [
        helper.make_node("Gather", ["thresholds", "all_labels"], ["own_thresholds"]),
        helper.make_node("Less", ["all_scores", "own_thresholds"], ["is_unsure"]),
        helper.make_node("Where", ["is_unsure", "zero", "all_scores"], ["sure_scores"]),
        helper.make_node("Where", ["is_unsure", "no_label", "all_labels"], ["sure_labels"]),
        helper.make_node("Unsqueeze", ["is_unsure", "corner_axis"], ["is_unsure_box"]),
        helper.make_node("Where", ["is_unsure_box", "zero", "all_boxes"], ["sure_boxes"]),
        helper.make_node("TopK", ["sure_scores", "row_count"], ["scores", "order"], axis=1),
        helper.make_node("GatherElements", ["sure_labels", "order"], ["labels"], axis=1),
        helper.make_node("Unsqueeze", ["order", "corner_axis"], ["order_column"]),
        helper.make_node("Tile", ["order_column", "corner_count"], ["corner_order"]),
        helper.make_node("GatherElements", ["sure_boxes", "corner_order"], ["boxes"], axis=1),
    ]
    model.graph.node.extend(nodes)


def _describe_outputs(rows: int) -> list[TensorSpec]:
    return [
        TensorSpec("boxes", "float32", (rows, 4), "x0, y0, x1, y1 in the image's pixels, after NMS.", boxes=True),
        TensorSpec("scores", "float32", (rows,), "Falling, then 0 for rows that hold no box."),
        TensorSpec("labels", "int64", (rows,), "Each box's place in classes."),
    ]


def _differences(model: DetectorModel, session: Session, images: np.ndarray) -> Iterator[np.ndarray]:
    side = max(images.shape[1:3])
    for predicted, boxes, scores, labels in zip(model.predict(images, 0), *session({IMAGE: images}), strict=True):
        for each in predicted[:CHECKED_BOXES]:
            apart = np.maximum(np.abs(boxes - each["box"]).max(1) / side, np.abs(scores - each["score"]))
            yield np.where(labels == model.classes.index(each["label"]), apart, 1).min()
        yield abs(scores[0] - (predicted[0]["score"] if predicted else 0))


def _detect_without_loops(model: Detector, *maps: jax.Array) -> list[jax.Array]:
    """It takes the backbone's maps for a batch of one image."""
    geometry = Geometry.of(model.backbone)
    search = Search(model.proposals, model.refines)
    *found, _, _ = detect(model.heads, jnp.asarray(model.anchors), maps, geometry, search, cluster_nms)
    return [each[None] for each in found]


def _detect_with_retries(model: Detector, *image_maps: jax.Array) -> list[jax.Array]:
    """It takes the backbone's maps for one image. Where even the last proposal looks like an object, it takes more."""
    geometry = Geometry.of(model.backbone)
    anchors = jnp.asarray(model.anchors)
    maps = [each[None] for each in image_maps]

    def look(count: int) -> list[jax.Array]:
        *found, _, objectness = detect(model.heads, anchors, maps, geometry, Search(count, model.refines))
        found = [jnp.pad(x, [(0, MAX_PROPOSALS - count)] + [(0, 0)] * (x.ndim - 1)) for x in found]
        if count == MAX_PROPOSALS:
            return found
        return jax.lax.cond(objectness[-1] > 0.5, lambda: look(more_proposals(count)), lambda: found)

    return look(model.proposals)
