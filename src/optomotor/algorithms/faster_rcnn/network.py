"""The network of Faster R-CNN (Ren et al. 2015).

A backbone feeds a feature pyramid network (FPN). On each level, the region proposal network (RPN) scores and moves
the anchors, and non-maximum suppression (NMS) picks the proposals. RoI align pools the features of each region of
interest (RoI), and from those the box head predicts a class and a refined box.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from optomotor.algorithms.faster_rcnn.anchors import LEVELS, RATIOS, SIZES
from optomotor.algorithms.faster_rcnn.boxes import decode_boxes, nms, roi_align, vote_on_boxes
from optomotor.algorithms.faster_rcnn.context import CONTEXT_LEVEL
from optomotor.data.image_set import class_key
from optomotor.nets.layer import Layer
from optomotor.nets.sequential import Sequential

ROI_SIZE = 5
BOX_HEAD_WIDTH = 256
DROPOUT = 0.2
ROI_MARGIN = 0.1
"""An RoI is pooled with this share of its size added on each side, so that the head sees where the object ends."""
BOX_DELTA_SCALE = 0.2
RPN_NMS_IOU = 0.6
DETECTION_NMS_IOU = 0.5
VOTING_IOU = 0.6
OBJECTNESS_WEIGHT = 0.35
"""A box's score is a geometric mean of its class probability and the RPN's objectness, which has this weight."""
MAX_PROPOSALS = 4096

Map = TypeVar("Map")
Suppression = Callable[..., tuple[Array, Array]]
"""`nms`, or a function that does the same."""


class Heads(NamedTuple):
    """The FPN, the RPN and the box head. Each tuple has one entry for each level of the FPN, the finest first."""

    scales: tuple[Sequential, ...]
    laterals: tuple[Sequential, ...]
    smoothing: tuple[Sequential, ...]
    rpn_head: Sequential
    rpn_outputs: tuple[Sequential, ...]
    box_head: Sequential
    classes: Sequential
    box_regression: Sequential


class Geometry(NamedTuple):
    """The shapes and strides of the FPN's levels, and the backbone's maps that they are made from."""

    taps: tuple[int, ...]
    """For each map, how many layers of the backbone are below it. A transformer has only one."""
    maps: tuple[tuple[int, ...], ...]
    """The rows and columns of each level."""
    strides: tuple[int, ...]
    frame: tuple[int, ...]

    @staticmethod
    def of(backbone: Sequential) -> "Geometry":
        if backbone.is_transformer:
            rows, columns, _ = backbone.shapes[-1]
            stride = backbone.stride
            levels = (2 * rows, 2 * columns), (rows, columns), (rows // 2, columns // 2)
            return Geometry((len(backbone.layers),), levels, (stride // 2, stride, 2 * stride), backbone.shape)
        taps = tuple(backbone.stage_ends[-LEVELS:])
        strides = tuple(backbone[:tap].stride for tap in taps)
        return Geometry(taps, tuple(backbone.shapes[tap][:2] for tap in taps), strides, backbone.shape)


def init_heads(samples: Sequence[np.ndarray], width: int, classes: int, rng: np.random.Generator) -> Heads:
    """Initialise the heads. `samples` are a few images' maps from the backbone, used to standardise the channels."""

    def stack(shape: tuple[int, ...], *layers: Layer) -> Sequential:
        return Sequential((), (), shape).extend(layers, rng)

    def output(shape: tuple[int, ...], layer: Layer, bias: np.ndarray | float = 0.0) -> Sequential:
        weights = stack(shape, layer).weights[0]
        return Sequential(
            ({"weight": 0.05 * weights["weight"], "bias": weights["bias"] + np.float32(bias)},), (layer,), shape
        )

    def scale(maps: np.ndarray) -> Sequential:
        spread = maps.std((0, 1, 2))
        return Sequential.scaling(maps.shape[1:], maps.mean((0, 1, 2)), spread + 0.5 * spread.mean() + 1e-6)

    conv = Layer("conv", width, 3, 1, 1, "relu")
    dense = Layer("dense", BOX_HEAD_WIDTH, activation="relu")
    dropout = Layer("dropout", rate=DROPOUT)
    lateral_layers = [Layer("conv", width, 1)] * LEVELS
    if len(samples) == 1:
        # As in ViTDet (Li et al. 2022), a finer and a coarser level are made from a transformer's one map.
        lateral_layers = [Layer("upsample", width), Layer("conv", width, 1), Layer("conv", width, 2, 2)]
    sources = _for_each_level(samples)
    laterals = tuple(stack(maps.shape[1:], layer) for maps, layer in zip(sources, lateral_layers, strict=True))
    levels = [lateral.shapes[-1] for lateral in laterals]
    rpn_bias = np.tile([-4, 0, 0, 0, 0], SIZES * RATIOS)  # Few anchors hold an object.
    roi_width = ROI_SIZE * ROI_SIZE * width + sum(maps.shape[3] for maps in _coarse_maps(samples))
    return Heads(
        scales=tuple(map(scale, samples)),
        laterals=laterals,
        smoothing=tuple(stack(level, conv) for level in levels),
        rpn_head=stack(levels[0], Layer("conv", width, 1, activation="relu")),
        rpn_outputs=tuple(output(level, Layer("conv", len(rpn_bias), 1), rpn_bias) for level in levels),
        box_head=stack((roi_width,), dropout, dense, dropout, dense),
        classes=output((BOX_HEAD_WIDTH,), Layer("dense", classes + 1)),
        box_regression=output((BOX_HEAD_WIDTH,), Layer("dense", 4)),
    )


def rename_classes(heads: Heads, old: Sequence[str], new: Sequence[str]) -> Heads:
    """Fit the class layer to other classes, by name. A class that is new starts as an average of the old ones."""
    columns = {class_key(name).casefold(): column for column, name in enumerate(old, 1)}
    columns |= {name: column for column, name in enumerate(old, 1)}
    chosen = [0, *(columns.get(name, columns.get(class_key(name).casefold(), -1)) for name in new)]
    (layer,), (weights,) = heads.classes.layers, heads.classes.weights
    with_mean = {name: np.concatenate([x, x[..., 1:].mean(-1, keepdims=True)], -1) for name, x in weights.items()}
    picked = {name: np.ascontiguousarray(x[..., chosen]) for name, x in with_mean.items()}
    layer = dataclasses.replace(layer, units=len(chosen))
    return heads._replace(classes=Sequential((picked,), (layer,), heads.classes.shape))


def join_context(maps: Sequence[Array]) -> list[Array]:
    """A map after those of the levels is the context network's, which joins one of them as further channels."""
    joined = [x.astype(jnp.float32) for x in maps[:LEVELS]]
    for context in maps[LEVELS:]:
        joined[CONTEXT_LEVEL] = jnp.concatenate([joined[CONTEXT_LEVEL], context.astype(jnp.float32)], -1)
    return joined


def feature_pyramid(heads: Heads, maps: Sequence[Array], strides: Sequence[int]) -> tuple[list[Array], list[Array]]:
    """Run the FPN (Lin et al. 2017), in which each level adds the upsampled, coarser level above it.

    Gives the levels, and the maps that RoI align pools from: the finest level, and the backbone's coarser maps.
    """
    maps = [scale(x) for scale, x in zip(heads.scales, join_context(maps), strict=True)]
    merged = [lateral(x) for lateral, x in zip(heads.laterals, _for_each_level(maps), strict=True)]
    for level in reversed(range(LEVELS - 1)):
        merged[level] += _upsample(merged[level + 1], strides[level + 1] // strides[level], merged[level].shape)
    levels = [smooth(x) for smooth, x in zip(heads.smoothing, merged, strict=True)]
    return levels, [levels[0], *_coarse_maps(maps)]


def run_rpn(heads: Heads, levels: Sequence[Array]) -> tuple[Array, Array]:
    """Predict each anchor's objectness logit, and the box deltas that would move it onto its object."""
    per_level = [
        output(heads.rpn_head(x)).reshape(len(x), -1, 5) for output, x in zip(heads.rpn_outputs, levels, strict=True)
    ]
    outputs = jnp.concatenate(per_level, 1)
    return outputs[..., 0], outputs[..., 1:]


def select_proposals(
    logits: Array, deltas: Array, anchors: Array, frame: Sequence[int], count: int, suppress: Suppression = nms
) -> tuple[Float[Array, "count 4"], Float[Array, " count"]]:
    """Keep the best `count` proposals of one image after NMS. Gives their boxes and their objectness."""
    logits, best = jax.lax.top_k(logits, min(10 * count, len(logits)))
    boxes = clip_boxes(decode_boxes(deltas[best], anchors[best]), frame)
    kept, valid = suppress(boxes, logits, RPN_NMS_IOU, count)
    return boxes[kept], jnp.where(valid, jax.nn.sigmoid(logits[kept]), 0)


def roi_features(maps: Sequence[Array], regions: Array, strides: Sequence[int]) -> Array:
    """Pool each RoI with RoI align: a grid from the fine map for its outline, and coarse means for its class."""

    def pool(maps: Sequence[Array], regions: Array) -> Array:
        margin = ROI_MARGIN * (regions[:, 2:] - regions[:, :2])
        grid = roi_align(maps[0], regions + jnp.concatenate([-margin, margin], 1), strides[0], ROI_SIZE, 3)
        means = [roi_align(x, regions, stride, 1, 6) for x, stride in zip(maps[1:], strides[1:], strict=False)]
        return jnp.concatenate([x.reshape(len(regions), -1) for x in (grid, *means)], 1)

    features = jax.vmap(pool)(maps, regions)
    return features.reshape(-1, features.shape[2])


def clip_boxes(boxes: Array, frame: Sequence[int]) -> Array:
    return boxes.clip(0, np.array([frame[1], frame[0]] * 2, np.float32))


class Search(NamedTuple):
    """How hard `detect` looks."""

    proposals: int
    refines: bool
    """Whether the box head looks again at its own boxes, and overlapping boxes vote on where each one lies."""


def detect(
    heads: Heads, anchors: Array, maps: Sequence[Array], geometry: Geometry, search: Search, suppress: Suppression = nms
) -> tuple[Array, Array, Array, Array, Array]:
    """Run both stages and class-wise NMS on one image. Gives the fields of `Detections`."""
    levels, roi_maps = feature_pyramid(heads, maps, geometry.strides)
    logits, deltas = run_rpn(heads, levels)
    count = search.proposals
    regions, objectness = select_proposals(logits[0], deltas[0], anchors.T, geometry.frame, count, suppress)

    def run_box_head(regions: Array) -> tuple[Array, Array]:
        features = heads.box_head(roi_features(roi_maps, regions[None], geometry.strides))
        boxes = decode_boxes(BOX_DELTA_SCALE * heads.box_regression(features), regions)
        return clip_boxes(boxes, geometry.frame), jax.nn.softmax(heads.classes(features))[:, 1:]

    boxes, probabilities = run_box_head(regions)
    if search.refines:
        second_boxes, second_probabilities = run_box_head(boxes)
        boxes, probabilities = (boxes + second_boxes) / 2, (probabilities + second_probabilities) / 2
    class_scores = probabilities ** (1 - OBJECTNESS_WEIGHT) * objectness[:, None] ** OBJECTNESS_WEIGHT
    scores, best = jax.lax.top_k(class_scores.ravel(), min(3 * count, class_scores.size))
    region, labels = jnp.divmod(best, class_scores.shape[1])
    kept, valid = suppress(boxes[region], scores, DETECTION_NMS_IOU, count, labels)
    winners = boxes[region[kept]]
    if search.refines:
        winners = vote_on_boxes(winners, boxes, jnp.square(class_scores.T[labels[kept]]), VOTING_IOU)
    return winners, jnp.where(valid, scores[kept], 0), labels[kept], regions, objectness


def _for_each_level(maps: Sequence[Map]) -> list[Map]:
    return list(maps) * (LEVELS // len(maps))


def _coarse_maps(maps: Sequence[Map]) -> Sequence[Map]:
    """Give the backbone's maps that have the strides of the second level and up."""
    return maps[1:] or maps


def _upsample(x: Array, factor: int, shape: tuple[int, ...]) -> Array:
    """Upsample by nearest neighbour, and crop or pad to the `shape` of the finer map."""
    x = jnp.repeat(jnp.repeat(x, factor, 1), factor, 2)[:, : shape[1], : shape[2]]
    return jnp.pad(x, [(0, wanted - side) for side, wanted in zip(x.shape, shape, strict=True)])
