"""Follows patches from one frame to the next, with OpenCV's pyramidal Lucas–Kanade tracker.

A road has few corners, so patches on edges are tracked too. Each match comes with a covariance, which is long in the
direction of such an edge.
"""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

GRID_ROWS, GRID_COLUMNS = 12, 14
"""Each cell of this grid gives its best patch, or trees and buildings would leave none for the road."""
PATCH = 9
INDEPENDENT_PIXELS = 8
"""Neighbouring pixels err together, so a patch is worth only about this many."""
LEAST_ERROR_PX = 0.08
LOST = 1e6
"""The variance of a patch that could not be tracked, in square pixels."""


class Matches(NamedTuple):
    """Positions are a column and a row, counted from the frame's corner as `Camera` counts them."""

    before: Float[np.ndarray, "2 *pairs patches"]
    after: Float[np.ndarray, "2 *pairs patches"]
    covariance: Float[np.ndarray, "3 *pairs patches"]
    """The xx, xy and yy of the error in `before`."""

    @staticmethod
    def stack(pairs: list["Matches"]) -> "Matches":
        return Matches(*(np.stack(parts, 1) for parts in zip(*pairs, strict=True)))


def match_patches(before: np.ndarray, after: np.ndarray, mask: np.ndarray, guess: np.ndarray | None = None) -> Matches:
    """Find patches of the grey frame `after` in `before`. They are taken only from where `mask` is true.

    `guess` has the position in `before` of each pixel of `after`. It undoes the ground's stretching, which the
    tracker cannot follow.
    """
    points, structure = _choose_patches(after, mask)
    if guess is not None:
        before = sample(before, guess)
    stop = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 0.02
    found, is_found, errors = cv2.calcOpticalFlowPyrLK(
        after,
        before,
        points,
        points.copy(),
        winSize=(PATCH, PATCH),
        maxLevel=4 if guess is None else 1,
        criteria=stop,
        minEigThreshold=1e-6,
    )
    is_tracked = is_found[:, 0].astype(bool) & _lie_in(mask, points.T + 0.5)
    origins = np.where(is_tracked[:, None], found, points).T + 0.5
    if guess is not None:
        origins = np.array([sample(part, origins[:, None])[0] for part in guess])
    is_tracked &= _lie_in(mask, origins)
    covariance = _covariance(structure, np.where(is_tracked, errors[:, 0], 0))
    covariance[:, ~is_tracked] = np.array([[LOST], [0], [LOST]])
    return Matches(origins, points.T + 0.5, covariance)


def sample(image: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate an image at a 2-D array of columns and one of rows."""
    columns, rows = np.asarray(positions, np.float32) - np.float32(0.5)
    return cv2.remap(image, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _lie_in(mask: np.ndarray, positions: np.ndarray) -> np.ndarray:
    columns, rows = positions.astype(int)
    return mask[rows.clip(0, mask.shape[0] - 1), columns.clip(0, mask.shape[1] - 1)]


def _choose_patches(image: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the centre of the most distinct patch in each cell, and the xx, xy and yy of its structure tensor."""
    dx = cv2.Sobel(image, cv2.CV_32F, 1, 0, scale=1 / 8)
    dy = cv2.Sobel(image, cv2.CV_32F, 0, 1, scale=1 / 8)
    xx, xy, yy = (cv2.blur(product, (PATCH, PATCH)) for product in (dx * dx, dx * dy, dy * dy))
    # Corners score highest, and edges above flat patches.
    distinctness = ((xx * yy - xy * xy) + 0.01 * np.square(xx + yy) + 1e-9) * mask

    height, width = image.shape[0] // GRID_ROWS, image.shape[1] // GRID_COLUMNS
    cells = distinctness[: GRID_ROWS * height, : GRID_COLUMNS * width].reshape(GRID_ROWS, height, GRID_COLUMNS, width)
    best = cells.swapaxes(1, 2).reshape(GRID_ROWS, GRID_COLUMNS, -1).argmax(2)
    rows = (np.arange(GRID_ROWS)[:, None] * height + best // width).ravel()
    columns = (np.arange(GRID_COLUMNS) * width + best % width).ravel()
    return np.stack([columns, rows], 1, dtype=np.float32), np.array([part[rows, columns] for part in (xx, xy, yy)])


def _covariance(structure: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Invert the structure tensor, and scale it by the squared difference that is left between the two patches."""
    xx, xy, yy = structure
    half_gap = np.hypot((xx - yy) / 2, xy)
    larger, smaller = (xx + yy) / 2 + half_gap, (xx + yy) / 2 - half_gap
    noise = np.square(errors + 0.4)
    # Noise and the jags of an edge have gradients too, which say nothing of motion.
    across, along = (
        LEAST_ERROR_PX**2 + noise / INDEPENDENT_PIXELS / np.maximum(strength - 0.1 * noise, 1e-4 * noise)
        for strength in (larger, smaller - 0.12 * larger)
    )
    angle = np.arctan2(2 * xy, xx - yy) / 2
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([across * cos**2 + along * sin**2, (across - along) * cos * sin, across * sin**2 + along * cos**2])
