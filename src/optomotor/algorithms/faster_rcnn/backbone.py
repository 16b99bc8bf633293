"""A detector's backbone: layers that give a feature map for each level of the feature pyramid."""

import numpy as np

from optomotor.algorithms.faster_rcnn.anchors import LEVELS
from optomotor.errors import BadInput
from optomotor.nets.layer import Layer
from optomotor.nets.sequential import Sequential

COARSEST_STRIDE = 32


def drop_coarsest_stage(encoder: Sequential, rng: np.random.Generator) -> Sequential:
    """The last stage is a quarter of the work, and its cells are too coarse to tell much of small objects."""
    if encoder.stride != COARSEST_STRIDE or encoder.is_transformer:
        return encoder
    return encoder[: encoder.stage_ends[-2]].extend([Layer("max", 0, 3, 2, 1)], rng).as_pretrained()


def complete_pyramid(stack: Sequential, rng: np.random.Generator) -> Sequential:
    """Add layers until there is a map for each level."""
    if len(stack.shapes[-1]) != 3:
        raise BadInput("A detector's layers must keep the image's layout: no dense layer or whole-image pool.")
    if stack.is_transformer:  # Its one map serves every level.
        if min(stack.shapes[-1][:2]) < 2:
            raise _too_small(stack)
        return stack
    while stack.stride < COARSEST_STRIDE or len(stack.stage_ends) <= LEVELS:
        if min(stack.shapes[-1][:2]) < 2:
            raise _too_small(stack)
        stack = stack.extend([Layer("conv", max(stack.shapes[-1][2], 64), 4, 2, 1, "relu")], rng)
    return stack


def _too_small(stack: Sequential) -> BadInput:
    return BadInput(f"Images of {stack.shape[0]}×{stack.shape[1]} are too small to detect in. Raise size.")
