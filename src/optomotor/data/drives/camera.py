"""A camera on a car: its calibration, and the pixel at which it shows each direction.

A direction is (u, v): metres to the right and metres down for each metre ahead. So the horizon is v = 0, and ground
that lies Z metres ahead of a camera h metres up is at v = h / Z. Pixel (0, 0) covers the square from 0 to 1.
"""

import dataclasses
import math
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from optomotor import settings
from optomotor.errors import BadInput
from optomotor.settings import setting

MAX_FILE_BYTES = 100_000
UNDISTORTING_STEPS = 12
USUAL_FOV_DEGREES = 75.0


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The values that camera.toml and env.* may give. Pixels count from the top left of the upright frame."""

    focal_px: float | None = setting(None, "The focal length.", 5, 10**6)
    fov_degrees: float | None = setting(None, "The horizontal field of view, in place of focal_px.", 2, 175)
    center_x_px: float | None = setting(None, "The column that looks straight ahead.", -(10**5), 10**5)
    center_y_px: float | None = setting(None, "The row of the lens's axis, if the camera is tilted.", -(10**5), 10**5)
    horizon_px: float | None = setting(None, "The horizon's row.", -(10**5), 10**5)
    height_m: float | None = setting(None, "The lens's height above the road.", 0.02, 10)
    distortion: tuple[float, ...] | None = setting(None, "OpenCV's k1, k2, p1, p2, k3, or the first few.", -50, 50)
    fisheye: float | None = setting(None, "The lens's bend: 0 is none, and about 2 is an equidistant fisheye.", 0, 3)
    bonnet_px: float | None = setting(None, "The row at which the bonnet begins.", 1, 10**5)
    time_offset: float | None = setting(None, "The telemetry's seconds at the first frame.", -(10**10), 10**10)
    fps: float | None = setting(None, "Frames a second, for images or in place of a video's own times.", 0.1, 2000)

    def override(self, other: "Calibration") -> "Calibration":
        """Apply the values that `other` gives. Either of focal_px and fov_degrees replaces both of the old ones."""
        changes = settings.values_of(other)
        if "focal_px" in changes or "fov_degrees" in changes:
            changes = {"focal_px": None, "fov_degrees": None} | changes
        return dataclasses.replace(self, **changes)

    @staticmethod
    def read(path: Path) -> "Calibration":
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"it is over {MAX_FILE_BYTES:,} bytes")
            data = tomllib.loads(path.read_text("utf-8-sig", "replace"))
        except (OSError, ValueError, RecursionError) as error:
            raise BadInput(f"{path} cannot be read as TOML in UTF-8, as in focal_px = 910.5: {error}.") from None
        values = {re.sub("[- ]", "_", key.strip().lower()).replace("centre", "center"): x for key, x in data.items()}
        settings.refuse_unknown(values, settings.declared_fields(Calibration), str(path))
        try:
            return settings.build(Calibration, values)
        except BadInput as error:
            raise BadInput(f"In {path}, {error}") from None


@dataclasses.dataclass(frozen=True)
class Camera:
    rows: int
    columns: int
    focal_px: float
    center_x_px: float
    horizon_px: float
    height_m: float
    center_y_px: float | None = None
    """The row of the optical axis. If it is None, the camera is taken to be level, with its axis on the horizon."""
    distortion: tuple[float, ...] = ()
    bonnet_px: float | None = None
    fisheye: float = 0.0
    """The ξ of the unified camera model (Mei and Rives 2007), here with `focal_px` as the scale at the centre."""
    left_px: float = 0.0
    """The width of a black border at the left. The other two are at the right and at the top."""
    right_px: float = 0.0
    top_px: float = 0.0

    @staticmethod
    def of(calibration: Calibration, rows: int, columns: int, usual_height_m: float = 1.3) -> "Camera":
        """Fill in first guesses, such as the middle row for the horizon."""
        distortion = calibration.distortion or ()
        if len(distortion) > 5:
            raise BadInput(f"distortion has {len(distortion)} numbers. Give k1, k2, p1, p2, k3, or the first few.")
        edge = math.tan(math.radians(calibration.fov_degrees or USUAL_FOV_DEGREES) / 2)
        if calibration.fov_degrees and not calibration.focal_px and edge > _max_valid_radius(distortion):
            raise BadInput(f"A lens with distortion {list(distortion)} cannot see {calibration.fov_degrees:g} degrees.")
        fisheye = calibration.fisheye or 0.0
        bent_edge = edge * _fisheye_factor(np.array(edge), fisheye)
        distorted_edge, _ = _distort(bent_edge, np.array(0.0), distortion)
        is_distorted = any(distortion) or fisheye
        return Camera(
            rows=rows,
            columns=columns,
            focal_px=calibration.focal_px or columns / 2 / float(distorted_edge),
            center_x_px=columns / 2 if calibration.center_x_px is None else calibration.center_x_px,
            horizon_px=rows / 2 if calibration.horizon_px is None else calibration.horizon_px,
            height_m=calibration.height_m or usual_height_m,
            center_y_px=rows / 2 if calibration.center_y_px is None and is_distorted else calibration.center_y_px,
            distortion=distortion,
            bonnet_px=calibration.bonnet_px,
            fisheye=fisheye,
        )

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Camera":
        return Camera(**{**data, "distortion": tuple(data["distortion"])})

    def scaled(self, zoom: float) -> "Camera":
        lengths = {name: x * zoom for name, x in vars(self).items() if name.endswith("_px") and x is not None}
        return dataclasses.replace(self, rows=round(self.rows * zoom), columns=round(self.columns * zoom), **lengths)

    @property
    def axis_px(self) -> float:
        return self.horizon_px if self.center_y_px is None else self.center_y_px

    @property
    def tilt(self) -> float:
        """The angle by which the optical axis points below the horizon."""
        _, sin, cos = _unbend(np.zeros(()), np.array((self.axis_px - self.horizon_px) / self.focal_px), self.fisheye)
        return math.atan2(sin, cos)

    def pixels(self, u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Project each direction to a column and a row. They are NaN where the lens model does not reach."""
        cos, sin = math.cos(self.tilt), math.sin(self.tilt)
        depth = cos + v * sin
        depth = np.where(depth > 1e-6, depth, np.nan)
        x = u / depth
        y = (v * cos - sin) / depth
        factor = _fisheye_factor(np.hypot(x, y), self.fisheye)
        x, y = factor * x, factor * y
        x = np.where(np.hypot(x, y) <= _max_valid_radius(self.distortion), x, np.nan)
        x, y = _distort(x, y, self.distortion)
        return self.center_x_px + self.focal_px * x, self.axis_px + self.focal_px * y

    def rays(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The inverse of `pixels`, as unit vectors. The first axis has their parts to the right, down and ahead."""
        distorted_x = (columns - self.center_x_px) / self.focal_px
        distorted_y = (rows - self.axis_px) / self.focal_px
        x, y = distorted_x, distorted_y
        for _ in range(UNDISTORTING_STEPS if any(self.distortion) else 0):
            reached_x, reached_y = _distort(x, y, self.distortion)
            x = (x + distorted_x - reached_x).clip(-3, 3)
            y = (y + distorted_y - reached_y).clip(-3, 3)
        right, down, ahead = _unbend(x, y, self.fisheye)
        cos, sin = math.cos(self.tilt), math.sin(self.tilt)
        return np.stack([right, down * cos + ahead * sin, ahead * cos - down * sin])

    def sees(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Whether each direction falls inside the frame and its borders, and above the bonnet."""
        x, y = self.pixels(u, v)
        bottom = min(self.rows, self.bonnet_px or 1e9)
        in_columns = (x >= self.left_px + 0.5) & (x <= self.columns - self.right_px - 0.5)
        return in_columns & (y >= self.top_px + 0.5) & (y <= bottom - 0.5)


def _fisheye_factor(radius: np.ndarray, fisheye: float) -> np.ndarray:
    """By how much a fisheye shrinks the distance from the centre at which a pinhole would show a point."""
    return (1 + fisheye) / (1 + fisheye * np.sqrt(1 + radius * radius))


def _unbend(x: np.ndarray, y: np.ndarray, fisheye: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Lift a point of the image, in focal lengths from its centre, to the unit sphere."""
    x, y = x / (1 + fisheye), y / (1 + fisheye)
    squared_radius = x * x + y * y
    length = (fisheye + np.sqrt(np.maximum(1 + (1 - fisheye**2) * squared_radius, 0))) / (1 + squared_radius)
    return length * x, length * y, length - fisheye


def _distort(x: np.ndarray, y: np.ndarray, distortion: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Apply the Brown–Conrady distortion model, with the coefficients in OpenCV's order."""
    k1, k2, p1, p2, k3 = (*distortion, 0, 0, 0, 0, 0)[:5]
    r2 = x * x + y * y
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    distorted_x = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)
    distorted_y = y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)
    return distorted_x, distorted_y


def _max_valid_radius(distortion: tuple[float, ...]) -> float:
    """How far from the axis the distortion model holds. Beyond that, the polynomial folds back onto other pixels."""
    if not any(distortion):
        return math.inf
    radii = np.linspace(0, 25, 5001)
    radial_only = (*distortion[:2], 0, 0, *distortion[4:])
    distorted_radii, _ = _distort(radii, np.zeros_like(radii), radial_only)
    falling = np.flatnonzero(np.diff(distorted_radii) <= 0)
    return float(radii[falling[0]]) if len(falling) else math.inf
