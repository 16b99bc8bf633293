"""Aligns pairs of frames through the ground plane and the scenery, to find the car's motion and its camera.

A patch that is seen along the ray r, at the inverse distance ρ, was seen along R·r + ρ·t a frame earlier. Lengths are
in camera heights, so on flat ground ρ is the ray's downward part. Elsewhere ρ is unknown. It is given a typical value
and a wide spread, which leaves such a patch free to slide along its epipolar line.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from optomotor.data.drives.camera import Camera
from optomotor.data.drives.tracking import Matches, sample

Moves = Float[np.ndarray, "4 pairs"]
"""For each pair: the turn to the left, the pitch and the roll in radians, and the advance in camera heights."""
TURN, PITCH, ROLL, ADVANCE = range(4)

SCENERY_INVERSE_DISTANCE, SCENERY_SPREAD = 0.01, 0.04
GROUND_SPREAD = 0.08
"""As a share of the inverse distance. Roads are not quite flat."""
ROTATION_SPREADS = 0.2, 0.02, 0.01
"""How far the turn, the pitch and the roll are believed to be from their first guesses."""
ADVANCES = np.r_[0.005, -np.geomspace(0.06, 0.8, 10), np.geomspace(0.04, 4, 56)]
"""The advances that are searched."""
NEAREST_TO_HORIZON, STEEPEST_ROAD = 0.04, 0.6
"""The search looks at the road between these slopes down from the horizon."""


class Rig(NamedTuple):
    camera: Camera
    slip: float = 1.0
    """The camera travels at this many times a pair's turn from where it pointed. On the rear axle it would be ½."""

    @property
    def zoom(self) -> float:
        """The scenery's distances are taken to grow with the focal length, so that they say nothing about it."""
        return 0.65 * self.camera.columns / self.camera.focal_px

    def inverse_distance(self, rays: np.ndarray) -> np.ndarray:
        """That of the ground along each ray, or of typical scenery where that is nearer."""
        return np.maximum(rays[1], self.zoom * SCENERY_INVERSE_DISTANCE)

    def carry_over(self, moves: Moves, other: "Rig") -> Moves:
        """Give the moves that look about the same through the focal length of `other`."""
        ratio = other.zoom / self.zoom
        return moves * np.array([[ratio], [ratio], [1], [1 / ratio]])

    def value(self, name: str) -> float:
        return self.slip if name == "slip" else getattr(self.camera, name)

    def shift(self, changes: dict[str, float]) -> "Rig":
        values: dict[str, Any] = {name: float(self.value(name) + change) for name, change in changes.items()}
        slip = values.pop("slip", self.slip)
        return Rig(dataclasses.replace(self.camera, **values), slip)


class Prior(NamedTuple):
    """What is believed of a free parameter of the rig before any frame is seen."""

    mean: float
    spread: float
    least: float
    most: float


class Fit(NamedTuple):
    rig: Rig
    moves: Moves
    agreement: np.ndarray
    """For each pair, how many sharp patches moved as the fit says."""


def trace_back(rig: Rig, moves: Moves, rays: np.ndarray, inverse_distance: np.ndarray) -> np.ndarray:
    """Give the position in the earlier frame of what the later one shows along `rays`, with the axes (pair, patch)."""
    turn, pitch, roll, advance = moves.astype(np.float32)[..., None]
    right, down, ahead = rays
    right, down, ahead = right - roll * down, down + roll * right + pitch * ahead, ahead - pitch * down
    cos, sin = np.cos(turn), np.sin(turn)
    parallax = advance * inverse_distance
    depth = np.maximum(ahead * cos + right * sin + parallax, 0.02)
    sideways = right * cos - ahead * sin - parallax * rig.slip * turn
    return np.nan_to_num(np.array(rig.camera.pixels(sideways / depth, down / depth)), nan=-1.0)


def guess_turns(rig: Rig, matches: Matches) -> Moves:
    """Take the median shift of the sharp patches in the upper part of the view. The advance is left at 0."""
    before, after = (rig.camera.rays(*positions) for positions in matches[:2])
    shifts = np.arctan2(after[0], after[2]) - np.arctan2(before[0], before[2])
    weights = np.maximum(after[2], 0) ** 4 * np.where(after[1] < 0.08, 1, 0.03) / (0.3 + matches.covariance[0])
    order = shifts.argsort(1)
    totals = np.take_along_axis(weights, order, 1).cumsum(1)
    middle = (totals >= totals[:, -1:] / 2).argmax(1)
    moves = np.zeros((4, len(shifts)))
    moves[TURN] = np.take_along_axis(shifts, order, 1)[np.arange(len(shifts)), middle]
    return moves


class AdvanceSearch:
    """Compares the texture of two frames at each of `ADVANCES`. It needs no patch that can be tracked."""

    def __init__(self, rig: Rig, mask: np.ndarray, road_only: bool = True) -> None:
        rows, columns = np.nonzero(mask)
        right, down, _ = rays = rig.camera.rays(*np.array([columns, rows], np.float32) + 0.5)
        is_road = (rig.zoom * NEAREST_TO_HORIZON < down) & (down < STEEPEST_ROAD) & (np.abs(right) < 2.5 * down)
        is_central = np.abs(columns / mask.shape[1] - 0.5) < 0.35
        chosen = np.flatnonzero(is_road if road_only else is_central)
        chosen = chosen[:: 1 + len(chosen) // 2500]
        self._rig = rig
        self._rays = rays[:, chosen]
        self._pixels = rows[chosen], columns[chosen]

    def errors(self, move: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Give the squared differences at the most textured pixels, for each advance. `move` has the rotation."""
        seen = _texture(after)[self._pixels]
        if not len(seen):
            return np.zeros((len(ADVANCES), 1))
        strongest = np.abs(seen).argsort()[-300:]
        rays = self._rays[:, strongest]
        moves = np.repeat(move[:, None], len(ADVANCES), 1)
        moves[ADVANCE] = ADVANCES
        earlier = sample(_texture(before), trace_back(self._rig, moves, rays, self._rig.inverse_distance(rays)))
        return np.square(earlier - seen[strongest])

    def score(self, move: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Give how much each advance explains that the smallest does not.

        Lane lines and the reflections in a glossy floor look the same at any speed, and so they have no say.
        """
        likelihoods = np.exp(-4 * self.errors(move, before, after))
        gains = likelihoods - likelihoods[0]
        return np.maximum(gains, 0.6 * gains).mean(1)


def predict_flow(rig: Rig, move: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Give the position in the earlier frame of each pixel of the later one, as if all were ground or far away."""
    height, width = size
    rays = _coarse_rays(rig.camera, height, width)
    coarse = trace_back(rig, move[:, None], rays, rig.inverse_distance(rays))
    flow = coarse.reshape(2, height // 4, width // 4) - _pixel_centres(height, width, 4)
    return _pixel_centres(height, width, 1) + np.array([cv2.resize(part, (width, height)) for part in flow])


@functools.lru_cache(4)
def _pixel_centres(height: int, width: int, block: int) -> np.ndarray:
    rows, columns = ((np.arange(side // block) + 0.5) * side / (side // block) for side in (height, width))
    return np.array(np.meshgrid(columns, rows), np.float32)


@functools.lru_cache(2)
def _coarse_rays(camera: Camera, height: int, width: int) -> np.ndarray:
    return camera.rays(*_pixel_centres(height, width, 4).reshape(2, -1))


def adjust(
    rig: Rig,
    matches: Matches,
    guess: Moves,
    priors: dict[str, Prior],
    tolerances: Sequence[float],
    advance_spread: float,
) -> Fit:
    """Bundle adjustment, by Gauss–Newton steps under a Cauchy loss. It frees the rig's parameters that have priors.

    There is one step for each of `tolerances`, which is the loss's scale in standard errors. `advance_spread` is how
    far the guessed advance may be off, as a share of it.
    """
    moves = guess.copy()
    spreads = np.array([prior.spread for prior in priors.values()])
    for tolerance in tolerances:
        move_spreads = np.array(np.broadcast_arrays(*ROTATION_SPREADS, advance_spread * np.abs(guess[ADVANCE])))
        errors, jacobian, sharpness = _linearise(rig, matches, moves, move_spreads, priors)
        weights = 1 / (1 + np.square(errors).sum(2) / tolerance**2)
        rows = jacobian.reshape(len(errors), -1, 4 + len(priors))
        weighted = (rows * np.repeat(weights, 2, 1)[..., None]).swapaxes(1, 2)
        hessians, gradients = weighted @ rows, (weighted @ errors.reshape(len(errors), -1, 1))[..., 0]

        # Each unknown is in units of its prior's spread, so the prior adds the identity.
        inverses = np.linalg.inv(hessians[:, :4, :4] + np.eye(4))
        own_gradients = gradients[:, :4] + ((moves - guess) / move_spreads).T
        stepped = rig
        if priors:
            # The Schur complement eliminates the moves. Neighbouring errors are alike, so the frames count for less.
            coupling = hessians[:, 4:, :4] @ inverses
            hessian = (hessians[:, 4:, 4:] - coupling @ hessians[:, :4, 4:]).sum(0) / 8 + np.eye(len(priors))
            gradient = (gradients[:, 4:] - (coupling @ own_gradients[..., None])[..., 0]).sum(0) / 8
            values = np.array([rig.value(name) for name in priors])
            step = _bounded_step(hessian, gradient, values, list(priors.values()))
            stepped = rig.shift(dict(zip(priors, step * spreads, strict=True)))
            own_gradients = own_gradients + hessians[:, :4, 4:] @ step
        moves = moves - move_spreads * (inverses @ own_gradients[..., None])[..., 0].T
        moves, guess, rig = rig.carry_over(moves, stepped), rig.carry_over(guess, stepped), stepped
    agreement = (sharpness * (np.square(errors).sum(2) < 6)).sum(1)
    return Fit(rig, moves, agreement)


def _bounded_step(hessian: np.ndarray, gradient: np.ndarray, values: np.ndarray, priors: list[Prior]) -> np.ndarray:
    """Minimise the quadratic model, in units of the priors' spreads, within their bounds and half of a spread."""
    from scipy.optimize import lsq_linear

    means, spreads, least, most = np.array(priors).T
    gradient = gradient + (values - means) / spreads
    bounds = np.maximum((least - values) / spreads, -0.5), np.minimum((most - values) / spreads, 0.5)
    factor = np.linalg.cholesky(hessian)
    return lsq_linear(factor.T, -np.linalg.solve(factor, gradient), bounds, "bvls").x


def _linearise(
    rig: Rig, matches: Matches, moves: Moves, move_spreads: np.ndarray, priors: dict[str, Prior]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the whitened errors, with the axes (pair, patch, 2), their derivatives, and which patches are sharp."""

    def predict(rig: Rig, moves: Moves, rays: np.ndarray, nearer: np.ndarray | float = 0.0) -> np.ndarray:
        return trace_back(rig, moves, rays, rig.inverse_distance(rays) + nearer)

    rays = rig.camera.rays(*matches.after)
    predicted = predict(rig, moves, rays)
    # What lies far to the side, or near the horizon, is seldom the road.
    may_stand = np.exp(-np.square(3 * rays[1].clip(0) / (np.abs(rays[0]) + 0.15)))
    spread = rig.zoom * SCENERY_SPREAD * may_stand + GROUND_SPREAD * rays[1].clip(0)
    slide_x, slide_y = predict(rig, moves, rays, spread) - predicted
    xx, xy, yy = matches.covariance + np.array([slide_x**2, slide_x * slide_y, slide_y**2], float)

    def whiten(differences: np.ndarray) -> np.ndarray:
        x, y = differences
        return np.stack([x / np.sqrt(xx), (y - x * xy / xx) / np.sqrt(np.maximum(yy - xy * xy / xx, 1e-4))], -1)

    small = 0.01
    changed = [predict(rig, moves + small * move_spreads * unit[:, None], rays) for unit in np.eye(4)]
    for name, prior in priors.items():
        other = rig.shift({name: small * prior.spread})
        changed.append(predict(other, rig.carry_over(moves, other), other.camera.rays(*matches.after)))
    jacobian = np.stack([whiten(each - predicted) / small for each in changed], -1)
    errors = whiten(predicted - matches.before)
    # A reflection in the floor moves as the far scenery does. Its error stays, but it pulls on nothing.
    errors_if_far = whiten(trace_back(rig, moves, rays, 0 * rays[1]) - matches.before)
    is_reflection = (may_stand < 0.5) & (np.square(errors_if_far).sum(2) + 9 < np.square(errors).sum(2))
    jacobian[is_reflection] = 0
    return errors, jacobian, np.minimum(matches.covariance[0], matches.covariance[2]) < 0.25


def _texture(image: np.ndarray) -> np.ndarray:
    """Keep the fine detail, at a contrast that strong edges cannot dominate."""
    grey = image.astype(np.float32)
    detail = cv2.GaussianBlur(grey, (0, 0), 0.8) - cv2.blur(grey, (7, 7))
    return np.tanh(detail / 4)
