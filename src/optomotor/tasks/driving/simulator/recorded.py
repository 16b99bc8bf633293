"""View synthesis from a recording: the nearest frame is reprojected through the ground plane (Amini et al. 2020)."""

import dataclasses
import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from PIL import Image

from optomotor.data.drives.camera import Camera
from optomotor.data.drives.drive import Drive
from optomotor.data.drives.route import Segment
from optomotor.errors import BadInput
from optomotor.machine import allocate, parallel_map
from optomotor.tasks.driving.simulator.path import (
    CELL_METRES,
    SHORTEST_STEP,
    STEP_SECONDS,
    Car,
    NumpyOrJax,
    ReferencePath,
    cell_centres,
)
from optomotor.tasks.driving.simulator.sampling import GREY_WEIGHTS, Sampler
from optomotor.tasks.driving.simulator.window import Pose, Window

MAX_FRAME_BYTES = 1_400_000_000
"""The memory for all stored frames. A longer recording keeps its frames farther apart."""
BYTES_PER_PIXEL = 2
MAX_BEARING = math.radians(66)
"""A stored frame reaches at most this far to either side of straight ahead."""


@dataclasses.dataclass(frozen=True)
class Panorama:
    """The layout of a stored frame: undistorted, resampled to the window's `sample_size`, and cropped to what is used.

    A column is a bearing θ, spaced evenly in tan(θ/2), and a row is a slope down from the horizon. A wide lens then
    takes little memory, and finding a ray's pixel needs no trigonometry.
    """

    top: float
    pixel: tuple[float, float]
    rows: int
    columns: int

    @staticmethod
    def around(window: Window, drives: Sequence[Drive]) -> "Panorama":
        """Make a panorama with enough margin around the window for the car to pitch, turn and move between frames."""
        width, height = window.sample_size
        top = window.top - 1.5 * window.max_pitch - height
        bottom = 1.3 * window.bottom + window.max_pitch + height
        rows = math.ceil((bottom - top) / height)
        columns = 2 * math.ceil(2 * math.tan(MAX_BEARING / 2) / width)
        widest = Panorama(top, (width, height), rows, columns)
        unseen_on_each_side = int(widest.recorded_mask(window, drives).any(0).argmax())
        return dataclasses.replace(widest, columns=columns - 2 * unseen_on_each_side)

    @property
    def directions(self) -> tuple[np.ndarray, np.ndarray]:
        """The direction (u, v) of each pixel, shaped to broadcast."""
        width, height = self.pixel
        bearing = 2 * np.arctan((np.arange(self.columns) + 0.5 - self.columns / 2) * width / 2)
        slope = self.top + (np.arange(self.rows)[:, None] + 0.5) * height
        return np.tan(bearing)[None], slope / np.cos(bearing)

    def recorded_mask(self, window: Window, drives: Sequence[Drive]) -> np.ndarray:
        """Mark the pixels that every camera saw, and whose mirror images they saw too.

        The border counts as unseen, because rays that miss the panorama are clipped to it.
        """
        u, v = np.broadcast_arrays(*self.directions)
        seen = np.all([drive.camera.sees(u, window.v_for_camera(drive.camera, v)) for drive in drives], axis=0)
        symmetric = seen & seen[:, ::-1]
        return np.pad(symmetric[1:-1, 1:-1], 1)

    def pixel_indices(self, right: NumpyOrJax, down: NumpyOrJax, ahead: NumpyOrJax) -> Array:
        """Return the index of each ray's pixel in the flattened panorama."""
        width, height = self.pixel
        horizontal = jnp.sqrt(right * right + ahead * ahead)
        tan_half_bearing = right / jnp.maximum(horizontal + ahead, 1e-6)
        x = tan_half_bearing * (2 / width) + self.columns / 2
        y = (down / horizontal - self.top) * (1 / height)
        column = jnp.clip(x, 0, self.columns - 1).astype(jnp.int32)
        row = jnp.clip(y, 0, self.rows - 1).astype(jnp.int32)
        return row * self.columns + column


class RecordedScene(eqx.Module):
    """A `Scene` that synthesises each view from the nearest frame of a recording."""

    frames: NumpyOrJax
    """One flattened panorama for each frame. A pixel's low byte is the policy's grey, and its high byte is blue."""
    recorded: NumpyOrJax
    """Whether each pixel of the flattened panorama was recorded."""
    nearest: NumpyOrJax
    """The index of the nearest frame, for each cell of the course."""
    taken_at: NumpyOrJax
    """The distance along the course at which that frame was taken, for each cell."""
    window: Window = eqx.field(static=True)
    panorama: Panorama = eqx.field(static=True)

    @staticmethod
    def of(window: Window, drives: Sequence[Drive]) -> "RecordedScene":
        """Decode the drives' footage. The scene belongs to the `ReferencePath` of all their segments, in order."""
        for drive in drives:
            if not window.is_filled(drive.camera, Pose()):
                raise BadInput(
                    f"The camera of {drive.name} does not cover the policy's window, which reaches "
                    f"{math.degrees(math.atan(window.half_width)):.1f}° to each side and begins "
                    f"{window.height / window.bottom:.1f} m ahead."
                )
        panorama = Panorama.around(window, drives)
        pixels = panorama.rows * panorama.columns
        total_metres = sum(drive.length for drive in drives)
        # `Segment.thin` keeps frames as close together as 0.9 of the spacing that it is given.
        spacing = max(SHORTEST_STEP, total_metres * BYTES_PER_PIXEL * pixels / MAX_FRAME_BYTES / 0.9)
        thinned = [[segment.thin(STEP_SECONDS / 2, spacing) for segment in drive.stretches] for drive in drives]
        frame_count = sum(len(segment.frames) for segments in thinned for segment in segments)
        frames = _allocate_aligned(frame_count, pixels)

        nearest = []
        taken_at = []
        first_frame = 0
        start = 0.0
        for drive, segments in zip(drives, thinned, strict=True):
            sampler = Sampler.of(drive.camera, window, *panorama.directions)
            _decode_into(frames[first_frame:], drive, segments, sampler)
            for segment in segments:
                cells = cell_centres(segment)
                in_segment = nearest_frames(segment, cells)
                nearest.append(first_frame + in_segment)
                taken_at.append(start + segment.distances[in_segment] - segment.distances[0])
                first_frame += len(segment.frames)
                start += CELL_METRES * len(cells)
        scene = RecordedScene(
            frames=frames,
            recorded=panorama.recorded_mask(window, drives).ravel(),
            nearest=np.concatenate(nearest, dtype=np.int32),
            taken_at=np.concatenate(taken_at, dtype=np.float32),
            window=window,
            panorama=panorama,
        )
        return jax.device_put(scene, may_alias=True)

    def max_heading_error(self, cameras: Sequence[Camera]) -> float:
        return self.window.farthest(cameras, "turned", MAX_BEARING - math.atan(self.window.half_width))

    def snap_to_frame(self, course: ReferencePath, along: NumpyOrJax) -> NumpyOrJax:
        return self.taken_at[course.row(along)]

    def is_filled(self, course: ReferencePath, car: Car, pitch: NumpyOrJax) -> Array:
        # The recorded area has no holes, so it is enough to test the window's outline.
        indices = self._pixel_indices(*self.window.outline, self._pose_in_frame(course, car, pitch))
        return jnp.all(self.recorded[indices])

    def is_in_sight(self, course: ReferencePath, car: Car) -> Array:
        middle = np.array([[0.0], [(self.window.top + self.window.bottom) / 2]], np.float32)
        return jnp.all(self.recorded[self._pixel_indices(middle[0], middle[1], self._pose_in_frame(course, car, 0.0))])

    def seen(self, course: ReferencePath, car: Car, pitch: NumpyOrJax) -> tuple[Array, Array]:
        """Render the window's grey and blue. Pixels that were not recorded show no road."""
        indices = self._pixel_indices(*self.window.directions, self._pose_in_frame(course, car, pitch))
        frame = self.nearest[course.row(car.along)]
        packed = jnp.asarray(self.frames).at[frame, indices].get(mode="promise_in_bounds")
        grey = (packed & 255).astype(jnp.float32)
        blue = (packed >> 8).astype(jnp.float32)
        return grey, blue

    def _pose_in_frame(self, course: ReferencePath, car: Car, pitch: NumpyOrJax | float) -> Pose:
        """Return the car's pose relative to the nearest frame, allowing for the bend of the path between the two."""
        past_frame = car.along - self.snap_to_frame(course, car.along)
        bend = course.curvature[course.row(car.along)] * past_frame
        return Pose(
            ahead=past_frame - car.left * bend,
            left=car.left + bend * past_frame / 2,
            turned=car.turned + bend,
            pitch=pitch,
        )

    def _pixel_indices(self, u: np.ndarray, v: np.ndarray, pose: Pose) -> Array:
        return self.panorama.pixel_indices(*self.window.cast_rays(u, v, pose))


def nearest_frames(segment: Segment, distances: np.ndarray) -> np.ndarray:
    """Return the position in `segment.frames` of the frame that was taken nearest to each distance."""
    midpoints = (segment.distances[1:] + segment.distances[:-1]) / 2
    return np.searchsorted(midpoints, distances)


def _allocate_aligned(count: int, pixels: int) -> np.ndarray:
    """Allocate the frames on a boundary of 64 bytes, where JAX can use the array without copying it."""
    alignment = 64
    padded = allocate((count * pixels + alignment // BYTES_PER_PIXEL,), np.uint16)
    start = -padded.ctypes.data % alignment // BYTES_PER_PIXEL
    return np.asarray(padded[start : start + count * pixels]).reshape(count, pixels)


def _decode_into(frames: np.ndarray, drive: Drive, segments: Sequence[Segment], sampler: Sampler) -> None:
    """Store a panorama of each of the segments' frames in the first rows of `frames`."""
    indices = sampler.indices.reshape(4, -1)
    size = (drive.camera.columns, drive.camera.rows)

    def sample(channel: np.ndarray) -> np.ndarray:
        return (channel[indices].mean(0) + 0.5).astype(np.uint16)

    def to_panorama(frame: Image.Image) -> np.ndarray:
        if frame.size != size:
            raise BadInput(f"The frames of {drive.name} differ in size: {size} and {frame.size}.")
        blocks = np.asarray(frame.reduce(sampler.block, sampler.box), np.float32).reshape(-1, 3)
        grey = sample(blocks @ GREY_WEIGHTS)
        blue = sample(blocks[:, 2])
        return grey | blue << 8

    numbers = np.concatenate([segment.frames for segment in segments])
    for row, panorama in enumerate(parallel_map(to_panorama, drive.footage.frames(numbers))):
        frames[row] = panorama
