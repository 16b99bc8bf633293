"""The policy's window: a fixed patch of road ahead, and where it falls in a frame taken from another pose.

The window lies well inside the camera's view, so the car can stray and every pixel of the window is still one that was
recorded. If any pixels were filled in, their outline would tell the policy its pose, and it would ignore the road.

A direction is (u, v), as in `Camera`: metres to the right and metres down for each metre ahead.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optomotor.data.drives.camera import Camera
from optomotor.errors import BadInput
from optomotor.tasks.driving.simulator.path import NumpyOrJax

INTERVENTION_OFFSET = 1.0
"""A lateral offset of more than this many metres counts as an intervention."""
MAX_HALF_ANGLE = math.radians(30)
"""The largest angle from straight ahead to the side of the window."""
FIELD_OF_VIEW_SHARE = 0.46
"""The window takes at most this share of the camera's field of view. The rest leaves room for the car to turn."""
NEAR_EDGE = 4.0
"""The window's near edge is at least this many camera heights ahead, which is past most bonnets."""
NEAREST_EDGE = 2.0
REACH_IN_RADII = 0.5
"""On a tight track the near edge comes as near as `NEAREST_EDGE`, to lie within this many of a sharp bend's radii."""
FAR_TO_NEAR = 4.5
"""The far edge is this many times as distant as the near one. Trees and skylines would only identify the place."""
CRAMPED_SHARE, CRAMPED_FAR_TO_NEAR = 0.62, 12.0
"""With a narrow camera on a tight track the car can hardly stray anyway, so the window shows more of the frame."""
SHADING = 0.5
MIN_PIXEL_SPACING = 4.0, 2.4
"""Distinct columns, and distinct rows, of the window are at least this many pixels apart in the frame."""
REQUIRED_OFFSET = 0.8
"""The recording must fill the window from a lateral offset of this many metres."""


class Pose(NamedTuple):
    """The car's pose relative to the place where a frame was taken, in metres and radians."""

    ahead: NumpyOrJax | float = 0.0
    left: NumpyOrJax | float = 0.0
    turned: NumpyOrJax | float = 0.0
    """The yaw. Left is positive."""
    pitch: NumpyOrJax | float = 0.0


@dataclasses.dataclass(frozen=True)
class Window:
    """The directions with |u| < half_width and top < v < bottom, seen from `height` metres above the road."""

    half_width: float
    top: float
    bottom: float
    height: float
    rows: int
    columns: int
    distinct: tuple[int, int]
    """How many of the columns, and of the rows, differ. With a coarse camera, the others repeat their neighbours.

    If two distinct pixels shared one pixel of the frame, the sensor noise would slant with the car's offset and
    stretch with its heading, and a policy would learn to read its pose from that.
    """
    max_pitch: float = 0.012
    """The most that the simulator pitches the camera, as a bump or a hill would."""
    shading: float = 0.0
    """The share that is kept of the differences between rows. They show the foot of a wall, but also shadows."""

    @staticmethod
    def fit_to(
        cameras: Sequence[Camera], spacing: float, rows: int, columns: int, radius: float = math.inf
    ) -> "Window":
        """Find the largest window that every camera fills from `REQUIRED_OFFSET`, with frames `spacing` m apart.

        `radius` is that of the track's sharp bends. A window that lay beyond them would miss the road, so a narrow
        camera on a tight track gives up some of the offset.
        """
        height = cameras[0].height_m
        reach = REACH_IN_RADII * radius
        near_edge = float(np.clip(reach / height, NEAREST_EDGE, NEAR_EDGE))
        half_view = _half_field_of_view(cameras)
        is_cramped = reach * math.tan(half_view) < REQUIRED_OFFSET
        share, depth = (CRAMPED_SHARE, CRAMPED_FAR_TO_NEAR) if is_cramped else (FIELD_OF_VIEW_SHARE, FAR_TO_NEAR)
        half_width = math.tan(min(share * half_view, MAX_HALF_ANGLE))
        resolutions = [(camera.focal_px, camera.focal_px * camera.height_m / height) for camera in cameras]
        coarsest_resolution = np.min(resolutions, axis=0)
        # Move the window up the road, 2% at a time, until it is filled from all the extreme poses.
        for attempt in range(150):
            bottom = 0.98**attempt / near_edge
            top = bottom / depth
            resolvable = np.array([2 * half_width, bottom - top]) * coarsest_resolution / MIN_PIXEL_SPACING
            distinct = tuple(resolvable.clip(2, (columns, rows)).astype(int).tolist())
            sides = round(half_width, 4), round(top, 4), round(bottom, 4)
            window = Window(*sides, height, rows, columns, distinct, round(min(0.12 * bottom, 0.6 * top), 4), SHADING)
            offset = REQUIRED_OFFSET if height / bottom < reach else 0.0
            extreme_poses = [
                Pose(ahead * spacing / 2, side * offset, pitch=tilt * window.max_pitch)
                for ahead, side, tilt in itertools.product((-1, 1), repeat=3)
            ]
            if half_width > 0.01 and window._is_always_filled(cameras, extreme_poses):
                return window
        raise BadInput(
            "The camera shows too little of the road ahead to steer by. "
            "Check focal_px, center_x_px, horizon_px and bonnet_px with: optomotor watch DRIVE"
        )

    @property
    def pixel(self) -> tuple[float, float]:
        """The width (in u) and the height (in v) of one distinct pixel."""
        distinct_columns, distinct_rows = self.distinct
        return 2 * self.half_width / distinct_columns, (self.bottom - self.top) / distinct_rows

    @property
    def sample_size(self) -> tuple[float, float]:
        """Half of the smallest width and height that a pixel can shrink to in the frame, as the car turns and moves."""
        width, height = self.pixel
        shrinkage = 1 / (1 + self.half_width**2)
        return width * shrinkage / 2, height * 0.9 * shrinkage**0.5 / 2

    @property
    def directions(self) -> tuple[np.ndarray, np.ndarray]:
        """The u of each column and the v of each row, shaped to broadcast against each other."""
        width, height = self.pixel
        distinct_columns, distinct_rows = self.distinct
        u = _pixel_centres(self.columns, distinct_columns) * width
        v = _pixel_centres(self.rows, distinct_rows) * height
        return u[None] - self.half_width, v[:, None] + self.top

    @property
    def outline(self) -> tuple[np.ndarray, np.ndarray]:
        """The directions of the pixels on the window's border, clockwise from the top left."""
        u, v = np.broadcast_arrays(*self.directions)
        return _border(u), _border(v)

    def cast_rays(
        self, u: np.ndarray, v: np.ndarray, pose: Pose, xp: ModuleType = jnp
    ) -> tuple[NumpyOrJax, NumpyOrJax, NumpyOrJax]:
        """Return the rays (right, down, ahead) from the recording camera to what the car sees in directions (u, v).

        Everything below the horizon is taken to be flat ground. Everything above it is taken to be so far away that
        only turning moves it. `xp` is the array library to compute with: NumPy or `jax.numpy`.
        """
        down = v + pose.pitch
        inverse_depth = xp.maximum(down, 0) / self.height
        cos, sin = xp.cos(pose.turned), xp.sin(pose.turned)
        right = u * cos - sin - pose.left * inverse_depth
        ahead = u * sin + cos + pose.ahead * inverse_depth
        return right, down, ahead

    def v_for_camera(self, camera: Camera, v: np.ndarray) -> np.ndarray:
        """Convert the window's v to the v at which a camera at another height sees the same ground."""
        return np.where(v > 0, v * camera.height_m / self.height, v)

    def is_filled(self, camera: Camera, pose: Pose) -> bool:
        """Return whether a frame from `camera` contains all that the window shows from `pose`."""
        right, down, ahead = map(np.asarray, self.cast_rays(*self.outline, pose, np))
        if not (ahead > 0).all():
            return False
        return bool(camera.sees(right / ahead, self.v_for_camera(camera, down / ahead)).all())

    def farthest(self, cameras: Sequence[Camera], name: str, most: float) -> float:
        """Find how far, up to `most`, the field `name` of `Pose` can go either way while the window stays filled."""
        values = np.linspace(0, most, 201)

        def leaves_frame(value: float) -> bool:
            return not self._is_always_filled(cameras, [Pose(**{name: -value}), Pose(**{name: value})])

        first_outside = bisect.bisect_left(values.tolist(), True, lo=1, key=leaves_frame)
        return float(values[first_outside - 1])

    def normalise_contrast(self, brightness: jax.Array) -> jax.Array:
        """Apply local contrast normalisation, and return the policy's view as whole grey levels in float32.

        Each pixel becomes its log ratio to its neighbours, mostly those in its row, divided by the contrast around it.
        A road marking then looks the same in sun and in shade. No pixel outside the window has any effect.
        """
        rows, columns = self.rows, self.columns
        log_brightness = jnp.log(brightness + 6)
        blur_rows = (1 - self.shading) * np.eye(rows, dtype=np.float32) + self.shading * _blur_matrix(rows, 0.2).T
        detail = log_brightness - blur_rows @ log_brightness @ _blur_matrix(columns, 0.3)
        local_variance = _blur_matrix(rows, 0.15).T @ jnp.square(detail) @ _blur_matrix(columns, 0.25)
        grey_levels = 128.5 + 36 * detail * jax.lax.rsqrt(local_variance + 0.04**2)
        # A cast to uint8 would be exported with an IsNaN guard, which OpenVINO computes wrongly.
        return jnp.floor(jnp.clip(grey_levels, 0, 255))

    def _is_always_filled(self, cameras: Sequence[Camera], poses: Sequence[Pose]) -> bool:
        return all(self.is_filled(camera, pose) for camera in cameras for pose in poses)


def _blur_matrix(size: int, sigma: float) -> np.ndarray:
    """Return the matrix of a Gaussian blur along one axis. `sigma` is a share of the axis's size."""
    distances = np.arange(size) - np.arange(size)[:, None]
    weights = np.exp(-0.5 * np.square(distances / (sigma * size)))
    weights = np.where(weights < 1e-6, 0, weights)  # A CPU is slow on numbers that underflow.
    return (weights / weights.sum(0)).astype(np.float32)


def _half_field_of_view(cameras: Sequence[Camera]) -> float:
    """Return the smallest angle from straight ahead at which some camera stops seeing the distant road."""
    angles = np.radians(np.arange(0.25, 85, 0.25))
    below_horizon = np.full_like(angles, 0.01)
    seen = [camera.sees(side * np.tan(angles), below_horizon) for camera in cameras for side in (-1, 1)]
    seen_by_all = np.all(seen, axis=0)
    seen_by_all[-1] = False  # The search ends at the last angle, however wide the cameras are.
    return angles[np.argmin(seen_by_all)]


def _pixel_centres(count: int, distinct: int) -> np.ndarray:
    """Spread `count` pixels over `distinct` centres. For example, 4 pixels over 2 give 0.5, 0.5, 1.5 and 1.5."""
    return (np.arange(count, dtype=np.float32) + 0.5) * distinct // count + 0.5


def _border(grid: np.ndarray) -> np.ndarray:
    return np.r_[grid[0], grid[:, -1], grid[-1, ::-1], grid[::-1, 0]]
