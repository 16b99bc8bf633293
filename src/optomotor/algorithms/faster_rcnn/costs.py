"""What a detector's passes over the images cost, and so how fine a frame, a context and tiles its budget pays for."""

import math
from collections.abc import Callable

import numpy as np

from optomotor.algorithms.backbone_choice import float_speed, held_out_images, pass_seconds
from optomotor.algorithms.faster_rcnn.detector import Detector, scale_images
from optomotor.algorithms.faster_rcnn.network import ROI_SIZE, Geometry
from optomotor.algorithms.stages import TaskInfo
from optomotor.data.dataset import Subset
from optomotor.data.pictures import ImageShape
from optomotor.nets.pretrained import cut_to_feature_maps
from optomotor.nets.sequential import Sequential

USUAL_MINUTES = 3
"""A run with no budget in minutes is planned as if it had this one."""
RESERVED_SECONDS = 40
"""For starting, compiling, the report and the first few hundred updates. The context gets a share of the rest."""
CONTEXT_SHARE = 0.5
TRANSFORMER_BACKBONE_SHARE = 0.25
"""The share of the budget for one pass of a transformer that is the backbone. Training makes about two more."""
TILED_SCORING_SHARE = 0.3
FEWEST_PATCHES = 64
"""A context with fewer patches than this tells too little."""
CONTEXT_STRIDE = 16
"""A patch of the context stands for at least this many pixels of the frame, as a cell of the map that it joins does."""
LARGEST_ZOOM, LARGEST_ZOOM_MINUTES = 1.3, 6
HEADS_SPEED = 6e10
"""The multiplications a second of the heads, in XLA."""
FRAME_SECONDS = 0.003
"""For suppression and matching, in each frame or tile."""
HEADS_PRODUCTS_PER_PIXEL = 1500
DECODING_SECONDS_PER_PIXEL = 1e-8


def budget_seconds(task: TaskInfo) -> float:
    return 60 * (task.minutes or USUAL_MINUTES)


def affordable_zoom(task: TaskInfo) -> float:
    """A finer frame gives tighter boxes and dearer updates, so it grows with the budget."""
    return float(np.interp(budget_seconds(task) / 60, [USUAL_MINUTES, LARGEST_ZOOM_MINUTES], [1, LARGEST_ZOOM]))


def has_time_for_context(task: TaskInfo) -> bool:
    """It spares a very short run the download."""
    return budget_seconds(task) > RESERVED_SECONDS


def keep_context_size(task: TaskInfo, context: Sequential) -> tuple[int, int] | None:
    """Give the size of a context that the heads have already learnt from, unless it would take nearly all the time."""
    height, width, _ = context.shapes[1]
    return (height, width) if pass_seconds(task, context) <= budget_seconds(task) - RESERVED_SECONDS else None


def smallest_context_size(transformer: Sequential) -> tuple[int, int]:
    side = math.isqrt(FEWEST_PATCHES) * transformer.stride
    return side, side


def choose_context_size(task: TaskInfo, transformer: Sequential, frame: ImageShape) -> tuple[int, int] | None:
    """Give the largest size of image, in the frame's shape, at which the context is worth its cost."""
    finest = frame[0] * transformer.stride / CONTEXT_STRIDE, frame[1] * transformer.stride / CONTEXT_STRIDE
    allowance = CONTEXT_SHARE * (budget_seconds(task) - RESERVED_SECONDS)
    size = _shrink_until_affordable(task, transformer, finest, allowance)
    is_affordable = _pass_seconds(task, transformer, size) <= allowance
    return size if is_affordable and math.prod(size) >= FEWEST_PATCHES * transformer.stride**2 else None


def choose_transformer_frame(task: TaskInfo, transformer: Sequential, wanted: ImageShape) -> ImageShape:
    allowance = TRANSFORMER_BACKBONE_SHARE * budget_seconds(task)
    return *_shrink_until_affordable(task, transformer, wanted[:2], allowance), 3


def choose_tile_scale(task: TaskInfo, backbone: Sequential | None, scales: list[float]) -> float:
    """Give the first of `scales` at which all tiles of the test images can be scored in time, or else the last."""
    pixel_seconds = HEADS_PRODUCTS_PER_PIXEL / HEADS_SPEED
    if backbone:
        pixel_seconds += backbone.products / math.prod(backbone.shape[:2]) / float_speed(backbone, bool(task.minutes))
    seconds = held_out_images(task) * task.found.typical.height * task.found.typical.width * pixel_seconds
    return next(
        (scale for scale in scales if scale**2 * seconds <= TILED_SCORING_SHARE * budget_seconds(task)), scales[-1]
    )


def scoring_seconds(detector: Detector, images: Subset, speed: Callable[[Sequential], float]) -> float:
    """`speed` gives the multiplications a second at which layers run."""
    stacks = [detector.backbone, *([detector.context] if detector.context else [])]
    frame_seconds = sum(stack.products / speed(stack) for stack in stacks)
    frame_seconds += _head_products(detector) / HEADS_SPEED + FRAME_SECONDS
    if not detector.tiling:
        return len(images) * frame_seconds
    scaled = scale_images(images, detector.tiling)
    sizes = [scaled.extent(row) for row in range(len(images))]
    tiles = sum(len(detector.tiling.place_tiles(size, detector.frame)) for size in sizes)
    # The report decodes a dozen of them again.
    pixels = np.prod(sizes, 1).mean() * (len(images) + 12) / detector.tiling.scale**2 if sizes else 0
    return float(tiles * frame_seconds + pixels * DECODING_SECONDS_PER_PIXEL)


def _head_products(detector: Detector) -> int:
    heads = detector.heads
    cells = list(map(math.prod, Geometry.of(detector.backbone).maps))
    channels = [lateral.shape[2] for lateral in heads.laterals]
    width = heads.rpn_head.shape[2]
    pyramid = sum(count * width * (inputs + 10 * width) for count, inputs in zip(cells, channels, strict=True))
    pooling = ROI_SIZE * cells[0] * width + cells[1] * channels[1]
    return pyramid + (1 + detector.refines) * detector.proposals * (pooling + heads.box_head.products)


def _shrink_until_affordable(
    task: TaskInfo, transformer: Sequential, wanted: tuple[float, float], allowance: float
) -> tuple[int, int]:
    patch = transformer.stride
    for zoom in np.arange(1, 0.1, -0.02):
        height, width = (max(round(zoom * side / patch), 2) * patch for side in wanted)
        if _pass_seconds(task, transformer, (height, width)) <= allowance:
            break
    return height, width


def _pass_seconds(task: TaskInfo, transformer: Sequential, size: tuple[int, int]) -> float:
    return pass_seconds(task, cut_to_feature_maps(transformer, (*size, 3)))
