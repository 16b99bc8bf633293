"""What the motion in the images says: where the horizon is, and which way the car turns."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from optomotor.data.drives.camera import Camera
from optomotor.data.drives.footage import Footage
from optomotor.data.drives.route import Stretch

PAIRS = 48
WIDTH = 160
"""Frames are compared at this size."""
SEARCHED_FRAMES = 6000
"""Pairs come from the start of a long drive, so that little of it is decoded twice."""


class Pair(NamedTuple):
    before: np.ndarray
    after: np.ndarray
    metres: float
    radians: float


def estimated_horizon(footage: Footage, camera: Camera, stretches: Sequence[Stretch]) -> float | None:
    """The row for which flat ground best explains how each frame follows from the last. None if no row does."""
    pairs = _pairs(footage, camera, stretches, turning=False)
    small = dataclasses.replace(camera.scaled(WIDTH / camera.columns), center_y_px=None, distortion=())
    rows = np.arange(0.1 * small.rows, 0.85 * min(small.rows, small.bonnet_px or small.rows), 1.5)

    def misfits(rows: np.ndarray) -> np.ndarray:
        cameras = [dataclasses.replace(small, horizon_px=row) for row in rows]
        return np.array([np.mean([_misfit(pair, each, 0, small.rows) for pair in pairs]) for each in cameras])

    coarse = misfits(rows)
    if coarse.argmin() in (0, len(rows) - 1) or coarse.min() >= 0.97 * np.median(coarse):
        return None
    rows = rows[coarse.argmin()] + np.arange(-1.25, 1.3, 0.25)
    return float(rows[misfits(rows).argmin()] * camera.columns / WIDTH)


def turns_the_other_way(footage: Footage, camera: Camera, stretches: Sequence[Stretch]) -> bool:
    """Whether what lies near the horizon clearly slides against the telemetry in most of the sharpest turns."""
    small = camera.scaled(WIDTH / camera.columns)
    band = small.horizon_px - 0.3 * small.rows, small.horizon_px + 0.06 * small.rows
    pairs = _pairs(footage, camera, stretches, turning=True)
    agreeing, opposed = (
        np.array([_misfit(pair._replace(radians=sign * pair.radians), small, *band) for pair in pairs])
        for sign in (1, -1)
    )
    against, along = (opposed < 0.85 * agreeing).sum(), (agreeing < 0.85 * opposed).sum()
    return bool(against >= max(4, len(pairs) / 4, 4 * along))


def _pairs(footage: Footage, camera: Camera, stretches: Sequence[Stretch], turning: bool) -> list[Pair]:
    """Frames a metre or so apart, in the sharpest turns or else spread over the straighter half."""
    parts = [each.thinned(0.1, 0.6 * camera.height_m) for each in stretches]
    steps = [[s.frames[:-1], s.frames[1:], np.diff(s.distances), np.diff(s.headings)] for s in parts]
    moves = np.concatenate(steps, 1).T
    moves = moves[moves[:, 1] <= moves[0, 1] + SEARCHED_FRAMES]
    ranked = np.argsort(np.abs(moves[:, 3]), kind="stable")
    chosen = np.sort(ranked[-max(PAIRS, len(ranked) // 5) :] if turning else ranked[: max(PAIRS, len(ranked) // 2)])
    moves = moves[chosen[:: max(1, len(chosen) // PAIRS)]]
    numbers = np.unique(moves[:, :2]).astype(int)
    size = WIDTH, round(camera.rows * WIDTH / camera.columns)
    greys = {
        number: np.log(np.asarray(frame.convert("L").resize(size, Image.Resampling.BILINEAR), np.float32) + 16)
        for number, frame in zip(numbers, footage.frames(numbers), strict=True)
    }
    return [Pair(greys[first], greys[second], metres, radians) for first, second, metres, radians in moves]


def _misfit(pair: Pair, camera: Camera, top: float, bottom: float) -> float:
    """How unlike the later frame is to what the earlier one predicts, between two rows."""
    from scipy.ndimage import map_coordinates

    rows = np.arange(max(int(top), 0), min(int(bottom) + 1, int(camera.bonnet_px or camera.rows), len(pair.after)))
    u = (np.arange(WIDTH) + 0.5 - camera.center_x_px) / camera.focal_px
    v = (rows[:, None] + 0.5 - camera.horizon_px) / camera.focal_px
    nearness, (cos, sin) = v.clip(0) / camera.height_m, (np.cos(pair.radians), np.sin(pair.radians))
    ahead = np.maximum(cos + u * sin + pair.metres * nearness, 0.05)
    right = u * cos - sin - pair.metres * pair.radians / 2 * nearness
    places = camera.horizon_px + camera.focal_px * v / ahead, camera.center_x_px + camera.focal_px * right / ahead
    predicted = map_coordinates(pair.before, np.array(places) - 0.5, order=1, mode="nearest")
    return float(np.minimum(np.abs(predicted - pair.after[rows]), 0.5).sum() / max(predicted.size, 1)) + 1e-3
