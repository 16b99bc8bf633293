"""Finds what stays put in the footage while the car moves: black borders, the bonnet, and text such as a clock."""

import dataclasses

import cv2
import numpy as np

from optomotor.data.drives.camera import Camera

BLACK = 24
"""A border is darker than this grey level in nearly every frame."""
STEADINESS = 0.7
"""An edge is fixed if the mean of its unit gradient over the frames is at least this long."""
SMALLEST_OVERLAY = 0.08
"""As a share of the frame's width."""


def find_borders(camera: Camera, frames: np.ndarray) -> Camera:
    """Give the camera with the black borders of these grey frames. One at the bottom counts as a bonnet."""
    is_lit = np.percentile(frames, 95, axis=0) > BLACK
    rows, columns = (np.flatnonzero(is_lit.mean(axis) > 0.02) for axis in (1, 0))
    if not (len(rows) and len(columns)):
        return camera
    # Compression smears a border's edge, so a pixel more is left out.
    top, bottom, left, right = (
        float(width + (width > 0))
        for width in (rows[0], camera.rows - 1 - rows[-1], columns[0], camera.columns - 1 - columns[-1])
    )
    bonnet = camera.bonnet_px or (camera.rows - bottom if bottom else None)
    return dataclasses.replace(camera, top_px=top, left_px=left, right_px=right, bonnet_px=bonnet)


def find_fixed_edges(camera: Camera, frames: np.ndarray) -> np.ndarray:
    """Mark the edges that all the frames share, except the horizon and the lines that run toward it, as a lane's do."""
    total = np.zeros(frames.shape[1:], np.complex64)
    for frame in frames:
        gradient = cv2.Sobel(frame, cv2.CV_32F, 1, 0) + 1j * cv2.Sobel(frame, cv2.CV_32F, 0, 1)
        total += gradient / (np.abs(gradient) + 8)
    mean = total / len(frames)

    rows, columns = np.indices(mean.shape) + 0.5
    rays = camera.rays(columns, rows)
    # The angle round the direction of travel is constant along a lane's line, through any lens.
    down_slope, right_slope = np.gradient(np.arctan2(rays[0], rays[1]))
    across_lines = right_slope + 1j * down_slope
    is_lane_line = np.abs(np.sin(np.angle(mean * across_lines.conj()))) < 0.35
    is_low = rows > camera.horizon_px + 0.3 * (camera.rows - camera.horizon_px)
    is_high = rows < 0.5 * camera.horizon_px
    return (np.abs(mean) > STEADINESS) & (is_high | (is_low & ~is_lane_line))


def find_bonnet(camera: Camera, fixed_edges: np.ndarray) -> Camera:
    """Give the camera with a bonnet from the top of any fixed edges below the horizon, unless it has a higher one."""
    first_row = max(int(camera.horizon_px), 0)
    below = (fixed_edges & usable_pixels(camera))[first_row:]
    tops = below.argmax(0)[below.any(0)] if len(below) else ()
    if len(tops) < SMALLEST_OVERLAY * camera.columns:
        return camera
    return dataclasses.replace(camera, bonnet_px=float(first_row + np.percentile(tops, 10) - 1))


def usable_pixels(camera: Camera, fixed_edges: np.ndarray | None = None) -> np.ndarray:
    """Mark where a patch can be tracked: clear of the frame's edge, its borders, the bonnet and any fixed edges."""
    is_clear = np.zeros((camera.rows, camera.columns), np.uint8)
    bottom, right = int(camera.bonnet_px or camera.rows), camera.columns - int(camera.right_px)
    is_clear[int(camera.top_px) : bottom, int(camera.left_px) : right] = 1
    if fixed_edges is not None:
        is_clear[fixed_edges] = 0
    return cv2.erode(is_clear, np.ones((7, 7), np.uint8), borderValue=0).astype(bool)
