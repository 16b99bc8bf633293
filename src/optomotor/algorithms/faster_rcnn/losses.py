"""The losses of the region proposal network (RPN) and of the box head.

Both stages learn at once. No gradient flows from the box head into the coordinates of the proposals.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from optomotor.algorithms.faster_rcnn import network
from optomotor.algorithms.faster_rcnn.boxes import area, decode_boxes, generalised_iou, intersection, iou
from optomotor.algorithms.faster_rcnn.targets import AnchorTargets, BoxTargets, Targets
from optomotor.algorithms.stages import Metrics
from optomotor.nets.layers import hash_uniform
from optomotor.nets.sequential import Sequential

ROI_POSITIVE_IOU = 0.5
"""A region of interest (RoI) is positive if its IoU with a ground-truth box is at least this."""
JITTER = 0.3
CLASS_WEIGHT, BOX_WEIGHT = 2, 5
FEWEST_POSITIVES = 8
"""A sum over positives is divided by at least this, so that a nearly empty batch does not make a huge step."""


class Sampling(NamedTuple):
    """How many regions of each view pass from the RPN to the box head in training."""

    proposals: int
    rois: int
    """How many of the proposals are sampled for the box head's loss."""


class SampledRois(NamedTuple):
    boxes: Float[Array, "... 4"]
    labels: Int[Array, "..."]
    """0 is the background."""
    targets: Float[Array, "... 4"]
    """The ground-truth box of a positive RoI, and any other's own box."""
    valid: Bool[Array, "..."]
    """False for padding."""


def detection_loss(
    heads: network.Heads,
    flip_head: Sequential,
    maps: Sequence[Array],
    anchors: Float[Array, "4 anchors"],
    truth: Targets,
    seed: UInt32[Array, ""],
    geometry: network.Geometry,
    sampling: Sampling,
) -> tuple[Array, Metrics]:
    """Sum the RPN's objectness and box losses and the box head's class and box losses."""
    fpn_levels, roi_maps = network.feature_pyramid(heads, maps, geometry.strides)
    rpn_logits, rpn_deltas = network.run_rpn(heads, fpn_levels)
    anchors = anchors.T
    objectness_loss, proposal_loss = _rpn_losses(rpn_logits, rpn_deltas, anchors, truth.anchors)

    def sample_rois(logits: Array, deltas: Array, truth: BoxTargets, uniform: Array) -> SampledRois:
        proposals, objectness = network.select_proposals(logits, deltas, anchors, geometry.frame, sampling.proposals)
        # Jittered ground-truth boxes give the box head objects to learn from before the RPN proposes any.
        jittered = decode_boxes(JITTER * (uniform[sampling.proposals :, 1:] - 0.5), truth.corners)
        usable = jnp.concatenate([objectness > 0, truth.real])
        return _sample_rois(jnp.concatenate([proposals, jittered]), usable, truth, uniform[:, 0], sampling.rois)

    # Each candidate RoI has five random numbers: its priority in sampling, and four that jitter it.
    uniform = hash_uniform(seed, (len(rpn_logits), sampling.proposals + truth.boxes.real.shape[1], 5))
    rois = jax.vmap(sample_rois)(*jax.lax.stop_gradient((rpn_logits, rpn_deltas)), truth.boxes, uniform)
    features, _ = heads.box_head.training(
        network.roi_features(roi_maps, rois.boxes, geometry.strides), seed + 1_000_003
    )
    # Flipping can change a class, as from a left hand to a right. So flipped images add the logits of a separate
    # classification head, which the saved model does not keep.
    logits = heads.classes(features) + jnp.repeat(truth.mirrored, sampling.rois)[:, None] * flip_head(features)
    deltas = network.BOX_DELTA_SCALE * heads.box_regression(features)
    class_loss, box_loss = _box_head_losses(logits, deltas, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), rois))

    loss = objectness_loss + proposal_loss + CLASS_WEIGHT * class_loss + BOX_WEIGHT * box_loss
    parts = {"objectness_loss": objectness_loss, "proposal_loss": proposal_loss}
    return loss, {"loss": loss, **parts, "class_loss": class_loss, "box_loss": box_loss}


def _rpn_losses(logits: Array, deltas: Array, anchors: Array, truth: AnchorTargets) -> tuple[Array, Array]:
    """The focal loss (Lin et al. 2017) uses every anchor, where the Faster R-CNN paper samples 256."""
    wrong_logits = jnp.where(truth.positive, -logits, logits)
    focus = jnp.where(truth.positive, 1, jnp.square(jax.nn.sigmoid(wrong_logits)) * truth.negative)
    objectness_loss = (focus * jax.nn.softplus(wrong_logits)).sum() / jnp.maximum(
        truth.positive.sum(), FEWEST_POSITIVES
    )

    sampled = jnp.maximum(truth.sampled, 0)
    sampled_deltas = jnp.take_along_axis(deltas, sampled[..., None], 1).reshape(-1, 4)
    errors = _box_errors(sampled_deltas, anchors[sampled.ravel()], truth.boxes.reshape(-1, 4))
    return objectness_loss, _mean_where(truth.sampled.ravel() >= 0, errors)


def _box_head_losses(logits: Array, deltas: Array, rois: SampledRois) -> tuple[Array, Array]:
    wanted = jax.nn.one_hot(rois.labels, logits.shape[1])
    cross_entropy = -(wanted * jax.nn.log_softmax(logits)).sum(1)
    errors = _box_errors(deltas, rois.boxes, rois.targets)
    return _mean_where(rois.valid, cross_entropy), _mean_where(rois.valid & (rois.labels > 0), errors)


def _box_errors(deltas: Float[Array, "n 4"], references: Float[Array, "n 4"], targets: Array) -> Float[Array, " n"]:
    return 1 - generalised_iou(decode_boxes(deltas, references), targets)


def _mean_where(chosen: Array, values: Array) -> Array:
    return jnp.where(chosen, values, 0).sum() / jnp.maximum(chosen.sum(), FEWEST_POSITIVES)


def _sample_rois(
    candidates: Float[Array, "n 4"],
    usable: Bool[Array, " n"],
    truth: BoxTargets,
    uniform: Float[Array, " n"],
    count: int,
) -> SampledRois:
    """Sample `count` RoIs, of which up to half are positive."""
    overlap = iou(truth.corners, candidates) * truth.real[:, None]
    ignored = (intersection(truth.corners, candidates) * truth.ignored[:, None]).max(0) > 0.5 * area(candidates)
    positive = usable & (overlap.max(0) >= ROI_POSITIVE_IOU)
    nearest = overlap.argmax(0)
    negative = usable & ~positive & ~ignored
    cutoff = jax.lax.top_k(jnp.where(positive, uniform, -1), max(count // 2, 1))[0][-1]
    # Positives up to the quota come first, then negatives, and then the other positives.
    priority = jnp.where(positive, uniform, -1)
    priority = jnp.where(negative, 1 + uniform, priority)
    priority = jnp.where(positive & (uniform >= cutoff), 2 + uniform, priority)
    priority, rows = jax.lax.top_k(priority, count)
    rois, positive, nearest = candidates[rows], positive[rows], nearest[rows]
    targets = jnp.where(positive[:, None], truth.corners[nearest], rois)
    return SampledRois(rois, jnp.where(positive, truth.labels[nearest] + 1, 0), targets, priority >= 0)
