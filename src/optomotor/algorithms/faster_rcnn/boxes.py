"""The geometry of boxes, each a row x0, y0, x1, y1 in pixels. Every function is for one image."""

import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

LARGEST_GROWTH = math.log(1000 / 16)
CLUSTER_NMS_ROUNDS = 16


Values = TypeVar("Values", Array, np.ndarray)


class Detections(NamedTuple):
    """The detections in one image, sorted by falling score. Boxes are in pixels of the resized image."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    proposals: np.ndarray
    objectness: np.ndarray

    def above(self, min_scores: np.ndarray) -> "Detections":
        """Keep the boxes that reach their class's entry in `min_scores`. A score of 0 marks a row that holds no box."""
        kept = (self.scores >= min_scores[self.labels]) & (self.scores > 0)
        return self._replace(boxes=self.boxes[kept], scores=self.scores[kept], labels=self.labels[kept])


def area(boxes: Values) -> Values:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: Values, b: Values) -> Values:
    """Compute the area that each of the n boxes in `a` shares with each of the m in `b`, in JAX or in NumPy."""
    xp = np if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else jnp
    width, height = (
        xp.maximum(xp.minimum(a[:, i + 2, None], b[:, i + 2]) - xp.maximum(a[:, i, None], b[:, i]), 0) for i in (0, 1)
    )
    return width * height


def iou(a: Values, b: Values) -> Values:
    """Compute the intersection over union (IoU) of each box in `a` with each box in `b`."""
    shared = intersection(a, b)
    return shared / (area(a)[:, None] + area(b) - shared).clip(1e-9)


def generalised_iou(a: Float[Array, "n 4"], b: Float[Array, "n 4"]) -> Float[Array, " n"]:
    """Compare each box with its own partner: the IoU, less the empty share of their hull (Rezatofighi et al. 2019)."""
    low, high = jnp.minimum(a, b), jnp.maximum(a, b)
    shared = jnp.maximum(low[:, 2:] - high[:, :2], 0).prod(1)
    hull = (high[:, 2:] - low[:, :2]).prod(1) + 1e-6
    union = area(a) + area(b) - shared + 1e-6
    return shared / union - (hull - union) / hull


def encode_boxes(boxes: Float[Array, "n 4"], references: Float[Array, "n 4"]) -> Float[Array, "n 4"]:
    """Compute box regression deltas: the centre's offset in the reference's sides, and the log ratios of sides."""
    centre, size = _centre_and_size(boxes)
    reference_centre, reference_size = _centre_and_size(references)
    return jnp.concatenate([(centre - reference_centre) / reference_size, jnp.log(size / reference_size)], -1)


def decode_boxes(deltas: Float[Array, "n 4"], references: Float[Array, "n 4"]) -> Float[Array, "n 4"]:
    reference_centre, reference_size = _centre_and_size(references)
    centre = reference_centre + reference_size * deltas[:, :2]
    size = reference_size * jnp.exp(jnp.minimum(deltas[:, 2:], LARGEST_GROWTH))
    return jnp.concatenate([centre - size / 2, centre + size / 2], -1)


def nms(
    boxes: Float[Array, "n 4"], scores: Float[Array, " n"], threshold: float, count: int, labels: Array | None = None
) -> tuple[Int[Array, " count"], Bool[Array, " count"]]:
    """Non-maximum suppression (NMS): keep the best box, suppress those of its class that overlap it, and repeat.

    Gives the indices of the first `count` boxes that are kept, and which of those rows are not padding.
    """

    def keep_best(remaining: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = remaining.argmax()
        overlapping = iou(boxes[best][None], boxes)[0] > threshold
        overlapping = overlapping if labels is None else overlapping & (labels == labels[best])
        suppressed = overlapping | (jnp.arange(len(remaining)) == best)
        return jnp.where(suppressed, -jnp.inf, remaining), (best, remaining[best] > -jnp.inf)

    return jax.lax.scan(keep_best, scores, length=count)[1]


def cluster_nms(
    boxes: Float[Array, "n 4"], scores: Float[Array, " n"], threshold: float, count: int, labels: Array | None = None
) -> tuple[Int[Array, " count"], Bool[Array, " count"]]:
    """`nms` without a loop, for small runtimes (Zheng et al. 2021). The boxes must be in order of falling score.

    Each round keeps the boxes that no better box of the last round overlaps, and the rounds converge on `nms`'s choice.
    """
    places = jnp.arange(len(boxes))
    overlapping = (iou(boxes, boxes) > threshold) & (places[:, None] < places)
    overlapping = overlapping if labels is None else overlapping & (labels[:, None] == labels)
    suppresses = overlapping.astype(jnp.float32)
    kept = jnp.ones((1, len(boxes)))
    for _ in range(CLUSTER_NMS_ROUNDS):
        kept = jnp.maximum(1 - kept @ suppresses, 0)
    priority = kept[0] * (len(boxes) - places)
    priority, best = jax.lax.top_k(jnp.pad(priority, (0, max(count - len(boxes), 0))), count)
    return jnp.minimum(best, len(boxes) - 1), priority > 0


def vote_on_boxes(
    winners: Float[Array, "n 4"], voters: Float[Array, "m 4"], weights: Float[Array, "n m"], threshold: float
) -> Float[Array, "n 4"]:
    """Move each box that NMS kept to the weighted mean of those that overlap it (Gidaris and Komodakis 2015)."""
    votes = jnp.where(iou(winners, voters) > threshold, weights, 0)
    own_vote = 1e-12  # A box with no area overlaps nothing.
    return (votes @ voters + own_vote * winners) / (votes.sum(1, keepdims=True) + own_vote)


def roi_align(
    features: Float[Array, "height width channels"],
    boxes: Float[Array, "n 4"],
    stride: float,
    size: int,
    samples: int = 2,
) -> Float[Array, "n size size channels"]:
    """RoI align (He et al. 2017): cut each box into size × size bins, each the mean of samples² bilinear samples.

    Bilinear sampling is linear in each axis, so this is two matrix products. Neither they nor their gradients
    need a gather, which is slow on a CPU.
    """
    rows = _bilinear_weights(boxes[:, 1] / stride, boxes[:, 3] / stride, features.shape[0], size, samples)
    columns = _bilinear_weights(boxes[:, 0] / stride, boxes[:, 2] / stride, features.shape[1], size, samples)
    if size == 1:
        weights = rows[:, 0, :, None] * columns[:, 0, None, :]
        return (weights.reshape(len(boxes), -1) @ features.reshape(-1, features.shape[2]))[:, None, None]
    strips = columns.reshape(-1, features.shape[1]) @ features.swapaxes(0, 1).reshape(features.shape[1], -1)
    return jnp.einsum("niy,njyc->nijc", rows, strips.reshape(len(boxes), size, features.shape[0], -1))


def _bilinear_weights(start: Array, end: Array, length: int, size: int, samples: int) -> Float[Array, "n size length"]:
    """How much of each cell along one axis goes into each bin. A cell's value belongs to its centre."""
    shares = (jnp.arange(size * samples) + 0.5) / (size * samples)
    at = (start[:, None] + shares * (end - start)[:, None] - 0.5)[..., None]
    weights = jnp.maximum(1 - jnp.abs(at.clip(0, length - 1) - jnp.arange(length)), 0) * ((at >= -1) & (at <= length))
    return weights.reshape(len(start), size, samples, length).mean(2)


def _centre_and_size(boxes: Array) -> tuple[Array, Array]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2, jnp.maximum(boxes[:, 2:] - boxes[:, :2], 1e-3)
