"""Visual odometry: how far the car turns and advances from frame to frame, and the camera that shows it so.

A sample of pairs calibrates the camera. Then every pair is aligned with that camera, a chunk at a time.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter1d

from optomotor.data.drives import alignment, overlays
from optomotor.data.drives.alignment import ADVANCE, ADVANCES, TURN, Fit, Prior, Rig
from optomotor.data.drives.camera import Camera
from optomotor.data.drives.footage import Footage
from optomotor.data.drives.tracking import Matches, match_patches
from optomotor.machine import parallel_map

MAX_PIXELS = 70_000
"""Larger frames are shrunk to about this many."""
SAMPLE_PAIRS = 150
SAMPLED_FRAMES = 12_000
"""The sample comes from the start of a long drive, so that little of it is decoded twice."""
CHUNK_PAIRS = 100
MOST_ROUNDS = 10
"""The calibration stops sooner once the focal length and the horizon have settled."""
THUMBNAIL_SIZE = 24, 16
MIN_AGREEMENT = 6
"""A pair counts as tracked if this many sharp patches agree with its move."""
STILL_PX = 0.15
"""The car stands if the patches move by less than this."""

Pair = tuple[np.ndarray, np.ndarray]


class Odometry(NamedTuple):
    """`turns` and `advances` have an entry for each step from one of the frames to the next."""

    camera: Camera
    turns: np.ndarray
    """In radians to the left, or NaN where the frames could not be aligned."""
    advances: np.ndarray
    """In camera heights. It is 0 where the car stood, negative where it reversed, and NaN where that is unclear."""
    thumbnails: np.ndarray
    """A tiny grey copy of the later frame of each step, by which a place can be recognised."""


def measure_odometry(footage: Footage, numbers: np.ndarray, camera: Camera, unknown: Collection[str]) -> Odometry:
    """Align the frames with these `numbers`. `unknown` names the camera's fields that are only first guesses."""
    small = camera.scaled(min(1.0, (MAX_PIXELS / (camera.rows * camera.columns)) ** 0.5))
    lost = np.full(len(numbers) - 1, np.nan)

    def read(numbers: np.ndarray) -> Iterator[np.ndarray]:
        size = small.columns, small.rows
        return (np.asarray(frame.convert("L").resize(size, Image.Resampling.BOX)) for frame in footage.frames(numbers))

    firsts = np.unique(np.linspace(0, min(len(lost), SAMPLED_FRAMES) - 1, SAMPLE_PAIRS).astype(int))
    sampled = np.union1d(firsts, firsts + 1)
    frames = dict(zip(sampled, read(numbers[sampled]), strict=True))
    calibrated = _calibrate(small, [(frames[first], frames[first + 1]) for first in firsts], unknown)
    if calibrated is None:
        return Odometry(camera, lost, lost, np.zeros((len(lost), *THUMBNAIL_SIZE[::-1]), np.uint8))
    rig, mask = calibrated

    chunks = _split_into_chunks(itertools.pairwise(read(numbers)))
    measured = parallel_map(lambda pairs: _measure_chunk(rig, pairs, mask), chunks)
    turns, advances, thumbnails = map(np.concatenate, zip(*measured, strict=True))
    found = rig.camera.scaled(camera.columns / small.columns)
    changed = {name: value for name, value in vars(found).items() if getattr(rig.camera, name) != getattr(small, name)}
    rounded = {name: round(value, 2) for name, value in changed.items()}
    return Odometry(dataclasses.replace(camera, **rounded), turns, advances, thumbnails)


def _calibrate(camera: Camera, pairs: Sequence[Pair], unknown: Collection[str]) -> tuple[Rig, np.ndarray] | None:
    """Give the rig and the pixels that can be tracked, or None if too few of the pairs can be."""
    camera = overlays.find_borders(camera, np.array([after for _, after in pairs]))
    mask = overlays.usable_pixels(camera)
    matches = _match(pairs, mask)
    is_moving = ~_is_still(matches)
    pairs = list(itertools.compress(pairs, is_moving))
    if len(pairs) < 10:
        return None
    frames = np.array([after for _, after in pairs])
    priors = _make_priors(camera, unknown)
    matches = _match(pairs, overlays.usable_pixels(camera, overlays.find_fixed_edges(camera, frames)))

    rig = Rig(camera)
    if "horizon_px" in unknown:
        rig = _search_horizon(rig, pairs[:: 1 + len(pairs) // 30], mask)
    fixed_edges = overlays.find_fixed_edges(rig.camera, frames)
    if "bonnet_px" in unknown:
        rig = rig._replace(camera=overlays.find_bonnet(rig.camera, fixed_edges))
    mask = overlays.usable_pixels(rig.camera, fixed_edges)
    fit = _align_rotations(rig, matches)
    if np.median(fit.agreement) < MIN_AGREEMENT:
        return None
    for round_number in range(MOST_ROUNDS):
        before = fit.rig.camera
        fit, _ = _align_ground(fit, pairs, mask, priors, [4, 3, 2, 2, 2])
        zoomed = abs(fit.rig.camera.focal_px / before.focal_px - 1)
        tilted = abs(fit.rig.camera.horizon_px - before.horizon_px) / before.rows
        if zoomed < 0.01 and tilted < 0.002 and (round_number or "horizon_px" not in unknown):
            break
    return fit.rig, mask


def _make_priors(camera: Camera, unknown: Collection[str]) -> dict[str, Prior]:
    width, height = camera.columns, camera.rows
    priors = {
        "focal_px": Prior(0.65 * width, 0.25 * width, 0.2 * width, 6 * width),
        "fisheye": Prior(0.0, 1.0, 0.0, 2.5),
        "horizon_px": Prior(height / 2, 0.2 * height, -0.2 * height, 0.9 * height),
        "center_x_px": Prior(width / 2, 0.02 * width, 0.3 * width, 0.7 * width),
        "center_y_px": Prior(height / 2, 0.05 * height, 0.2 * height, 0.55 * height),
    }
    return {"slip": Prior(1.0, 2.0, 0.0, 15.0)} | {name: prior for name, prior in priors.items() if name in unknown}


def _search_horizon(rig: Rig, pairs: Sequence[Pair], mask: np.ndarray) -> Rig:
    """Try rows down the frame. The best has many patches that agree, and little difference between aligned frames."""
    matches = _match(pairs, mask)

    def merit(rig: Rig) -> float:
        fit = _align_rotations(rig, matches)
        search = alignment.AdvanceSearch(rig, mask, road_only=False)
        errors = [search.errors(move, *pair).mean(1).min() for move, pair in zip(fit.moves.T, pairs, strict=True)]
        return float(fit.agreement.mean() / (np.mean(errors) + 1e-3))

    rows = rig.camera.rows * np.arange(0.1, 0.8, 0.06)
    return max((Rig(dataclasses.replace(rig.camera, horizon_px=float(row))) for row in rows), key=merit)


def _measure_chunk(rig: Rig, pairs: Sequence[Pair], mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the turns, the advances and the thumbnails."""
    matches = _match(pairs, mask)
    is_still = _is_still(matches)
    fit, is_clear = _align_ground(_align_rotations(rig, matches), pairs, mask, {}, [3, 2, 2])
    turns = np.where(fit.agreement >= MIN_AGREEMENT, fit.moves[TURN], np.nan)
    advances = np.where(is_clear, fit.moves[ADVANCE], np.nan)
    thumbnails = np.array([cv2.resize(after, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA) for _, after in pairs])
    return np.where(is_still, 0.0, turns), np.where(is_still, 0.0, advances), thumbnails


def _align_rotations(rig: Rig, matches: Matches) -> Fit:
    """A first alignment, which has only a rough idea of the advance."""
    guess = alignment.guess_turns(rig, matches)
    guess[ADVANCE] = 0.4
    return alignment.adjust(rig, matches, guess, {}, [20, 8, 4, 2], advance_spread=1.0)


def _align_ground(
    fit: Fit, pairs: Sequence[Pair], mask: np.ndarray, priors: dict[str, Prior], tolerances: Sequence[float]
) -> tuple[Fit, np.ndarray]:
    """Search for each advance, track again with the ground's stretching undone, and adjust.

    Also says which pairs clearly show the advance.
    """
    rig, moves = fit.rig, fit.moves.copy()
    search = alignment.AdvanceSearch(rig, mask)
    scores = np.array([search.score(move, *pair) for move, pair in zip(moves.T, pairs, strict=True)])
    scores = scores + 3 * gaussian_filter1d(scores, 3, axis=0)  # A car's speed changes slowly.
    moves[ADVANCE] = ADVANCES[scores.argmax(1)]
    is_clear = scores.max(1) > 1e-2
    guesses = (alignment.predict_flow(rig, move, mask.shape) for move in moves.T)
    matches = Matches.stack([match_patches(*pair, mask, guess) for pair, guess in zip(pairs, guesses, strict=True)])
    return alignment.adjust(rig, matches, moves, priors, tolerances, advance_spread=0.15), is_clear


def _match(pairs: Sequence[Pair], mask: np.ndarray) -> Matches:
    return Matches.stack([match_patches(before, after, mask) for before, after in pairs])


def _is_still(matches: Matches) -> np.ndarray:
    """Other traffic may move while the car stands, so it is enough that most of the sharp patches stay put."""
    is_sharp = matches.covariance[0] + matches.covariance[2] < 1
    has_moved = np.hypot(*(matches.after - matches.before)) > STILL_PX
    return (is_sharp & has_moved).sum(1) < 0.25 * is_sharp.sum(1)


def _split_into_chunks(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    remaining = iter(pairs)
    while chunk := list(itertools.islice(remaining, CHUNK_PAIRS)):
        yield chunk
