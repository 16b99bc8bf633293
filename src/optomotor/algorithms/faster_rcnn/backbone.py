"""A detector's backbone: layers that give a feature map for each level of the feature pyramid."""

import numpy as np

from optomotor.algorithms.faster_rcnn.anchors import LEVELS
from optomotor.algorithms.faster_rcnn.network import stride_of
from optomotor.errors import BadInput
from optomotor.nets.layer import Layer
from optomotor.nets.sequential import Sequential

COARSEST_STRIDE = 32
PYRAMID_CHANNELS = 64


def drop_coarsest_stage(encoder: Sequential, rng: np.random.Generator) -> Sequential:
    """The last stage is a quarter of the work, and its cells are too coarse to tell much of small objects."""
    if stride_of(encoder) != COARSEST_STRIDE or encoder.is_transformer:
        return encoder
    return encoder[: encoder.stage_ends[-2]].extend([Layer("max", 0, 3, 2, 1)], rng).as_pretrained()


def complete_pyramid(stack: Sequential, rng: np.random.Generator) -> Sequential:
    """Add layers until there is a map for each level."""
    if len(stack.shapes[-1]) != 3:
        raise BadInput("A detector's layers must keep the image's layout: no dense layer or whole-image pool.")
    if stack.is_transformer:
        # As in ViTDet (Li et al. 2022), the finer and the coarser level are both made from the one map of patches.
        upsample = Layer("upsample", PYRAMID_CHANNELS, activation="relu")
        return stack.extend([upsample, *[_halve(2 * PYRAMID_CHANNELS)] * (LEVELS - 1)], rng)
    while stride_of(stack) < COARSEST_STRIDE or len(stack.stage_ends) <= LEVELS:
        if min(stack.shapes[-1][:2]) < 2:
            raise BadInput(f"Images of {stack.shape[0]}×{stack.shape[1]} are too small to detect in. Raise size.")
        stack = stack.extend([_halve(max(stack.shapes[-1][2], PYRAMID_CHANNELS))], rng)
    return stack


def _halve(channels: int) -> Layer:
    return Layer("conv", channels, 4, 2, 1, "relu")
