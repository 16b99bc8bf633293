"""Which pretrained backbone a classifier starts from, and at what resolution: the best that its budget pays for.

Nearly all of the time goes into one pass of the images through the frozen backbone. With --minutes, that pass is
costed at this machine's measured speed. Otherwise a nominal speed is used, so that every machine makes the same choice.
"""

import math
from typing import NamedTuple

import numpy as np

from optomotor.algorithms.stages import TaskInfo
from optomotor.data.pictures import ImageShape
from optomotor.devices import has_accelerator
from optomotor.nets.backbones import sources
from optomotor.nets.runtime import Speed, measure_speed
from optomotor.nets.sequential import Sequential

NOMINAL_SPEED = Speed(float32=7e10, int8=1.3e11)
"""That of two cores of a laptop without instructions for 8-bit products."""
ACCELERATOR_SPEED = Speed(float32=2e12, int8=2e12)
"""A guess for a modest GPU."""
USUAL_SECONDS, LONGEST_USUAL_SECONDS = 33, 300
"""Without a budget the pass gets the first. A set that needs more for `GOOD_SIDE` gets up to the second."""
FIXED_SECONDS = 4.5
"""What starting, fitting the head and writing the report take."""
SHARE_OF_BUDGET = 0.8
"""The pass is planned to take this share of what is left, since its speed is only an estimate."""
TEST_SHARE = 0.15
SMALLEST_SIDE, GOOD_SIDE, LARGEST_SIDE = 64, 112, 224
LARGEST_ZOOM = 4
"""Small images gain from being enlarged, up to about this factor."""
CONVOLUTION_EFFICIENCY = 0.6
"""Convolutions keep a core less busy than large matrices do."""


class Candidate(NamedTuple):
    source: str
    products_per_pixel: float
    smallest_side: int
    """Below this side, the next candidate gives better features for the same time."""


BASE = Candidate(sources.DINOV2_BASE, 4.6e5, 168)
SMALL = Candidate(sources.DINOV2_SMALL, 1.15e5, 70)


def choose_backbone(task: TaskInfo) -> str:
    """The larger DINOv2 is a download of 350 MB, so it is chosen only for a budget that the user gave."""
    for candidate in (BASE, SMALL) if task.minutes else (SMALL,):
        side = math.sqrt(task.size[0] * task.size[-1]) if task.size else candidate.smallest_side
        is_useful = candidate is SMALL or candidate.smallest_side <= min(side, _largest_side(task))
        if is_useful and _transformer_seconds(task, candidate.products_per_pixel * side**2) <= _allowance(task):
            return candidate.source
    return sources.MOBILENET


def choose_frame(task: TaskInfo, backbone: Sequential) -> ImageShape:
    """Give the largest frame that is affordable, of about the images' shape, in whole cells of the last feature map."""
    cell = backbone.stride
    typical = task.found.typical
    aspect = float(np.clip(typical.width / typical.height, 0.25, 4)) ** 0.5
    for side in range(_largest_side(task), SMALLEST_SIDE - 1, -2):
        frame = max(1, round(side / aspect / cell)) * cell, max(1, round(side * aspect / cell)) * cell, 3
        if pass_seconds(task, backbone.resize(frame)) <= _allowance(task):
            break
    return frame


def pass_seconds(task: TaskInfo, backbone: Sequential) -> float:
    """Estimate how long the backbone takes for all of the images."""
    if backbone.is_transformer:
        return _transformer_seconds(task, backbone.products)
    return len(task.found.names) * backbone.products / float_speed(backbone, bool(task.minutes))


def float_speed(backbone: Sequential, timed: bool) -> float:
    """Give the multiplications a second at which the backbone runs in float32."""
    return _machine_speed(timed).float32 * (1 if backbone.is_transformer else CONVOLUTION_EFFICIENCY)


def held_out_images(task: TaskInfo) -> float:
    """Estimate how many images will be scored."""
    count = len(task.found.names)
    return max(count - task.training, TEST_SHARE * count)


def _machine_speed(timed: bool) -> Speed:
    if has_accelerator():
        return ACCELERATOR_SPEED
    return measure_speed() if timed else NOMINAL_SPEED


def _transformer_seconds(task: TaskInfo, products: float) -> float:
    """The test images are scored in float32, as `predict` would score them, and the rest run in int8."""
    speed = _machine_speed(bool(task.minutes))
    count, tested = len(task.found.names), held_out_images(task)
    return products * ((count - tested) / speed.int8 + tested / speed.float32)


def _allowance(task: TaskInfo) -> float:
    """Give the seconds that the pass may take."""
    if task.minutes:
        return SHARE_OF_BUDGET * (60 * task.minutes - FIXED_SECONDS - task.found.decoding_seconds)
    needed = 1.1 * _transformer_seconds(task, SMALL.products_per_pixel * GOOD_SIDE**2)
    return float(np.clip(needed, USUAL_SECONDS, LONGEST_USUAL_SECONDS))


def _largest_side(task: TaskInfo) -> int:
    typical = task.found.typical
    return int(np.clip(LARGEST_ZOOM * math.sqrt(typical.height * typical.width), SMALLEST_SIDE, LARGEST_SIDE))
