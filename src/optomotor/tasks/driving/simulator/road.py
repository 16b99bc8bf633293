"""A generated winding road that can be rendered exactly from any pose. It stands in for the real world.

The centre line of the car's lane is y = Σ aᵢ·sin(kᵢ·x + φᵢ). A road's `waves` are a 3×3 array with rows a, k and φ.
The oncoming lane is on the left. Posts and trees stand beside the road, and hills lie on the horizon.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from PIL import Image

from optomotor.compiling import compiled
from optomotor.data.drives.camera import Camera
from optomotor.data.drives.drive import Drive
from optomotor.data.drives.route import Segment, checksum_route
from optomotor.settings import setting
from optomotor.tasks.driving.simulator.path import CELL_METRES, Car, NumpyOrJax, ReferencePath, cell_centres
from optomotor.tasks.driving.simulator.sampling import GREY_WEIGHTS
from optomotor.tasks.driving.simulator.window import Window

Colour = tuple[int, int, int]

CAMERA = Camera(rows=144, columns=720, focal_px=165.0, center_x_px=360.0, horizon_px=44.0, height_m=1.4)
FRAME_SECONDS = 0.1
RENDER_BATCH_SIZE = 32

WAVELENGTHS = np.array([330, 170, 95])
"""The typical length of each wave, in metres."""
CURVATURE_SHARES = np.array([0.25, 0.35, 0.4])
"""The share of the sharpest curvature that each wave may contribute."""
MAX_WAVE_SLOPE = 0.4
HALF_LANE = 1.8
HALF_LINE = 0.09
"""Half of the width of a painted line, in metres."""
OBJECT_SPACING = 11.0
"""The metres from one post or tree to the next, on one side of the road."""
VISIBLE_OBJECTS = 12
"""Only this many posts and trees ahead of the car are drawn."""

GRASS = (74, 116, 58)
ASPHALT = (88, 88, 92)
WHITE = (232, 232, 226)
YELLOW = (226, 190, 62)
SKY = (158, 196, 234)
HILL = (104, 128, 140)
TRUNK = (84, 62, 44)
LEAVES = (38, 78, 44)


@dataclasses.dataclass(frozen=True)
class Road:
    """A generated winding road: record a drive on it, learn from the recording, and drive on new roads."""

    length_m: float = setting(3000.0, "The length of the recorded drive, in metres.", 50, 100_000)
    speed: float = setting(12.0, "The car's speed, in metres a second.", 1, 40)
    sharpest: float = setting(0.03, "The largest curvature that a bend may have, in 1/m.", 0.001, 0.05)

    def generated(self, rng: np.random.Generator, length: float) -> tuple[np.ndarray, Segment, np.ndarray]:
        """Make a random road. Returns its waves, a drive along its centre line, and the x of each frame."""
        wavenumbers = 2 * math.pi / WAVELENGTHS * rng.uniform(0.8, 1.25, 3)
        amplitudes = np.minimum(self.sharpest * CURVATURE_SHARES / wavenumbers**2, MAX_WAVE_SLOPE / wavenumbers)
        phases = rng.uniform(0, 2 * math.pi, 3)
        waves = np.array([amplitudes, wavenumbers, phases], np.float32)

        dx = 0.1
        x = np.arange(0, length + 2, dx)
        _, slope = _centre_line(waves, x)
        arc_length = np.r_[0, np.cumsum(np.hypot(1, (slope[1:] + slope[:-1]) / 2) * dx)]

        metres_per_frame = FRAME_SECONDS * self.speed
        frames = np.arange(int(length / metres_per_frame) + 1)
        distances = metres_per_frame * frames
        headings = np.interp(distances, arc_length, np.arctan(slope))
        segment = Segment(frames, FRAME_SECONDS * frames, distances, headings, np.full(len(frames), self.speed))
        return waves, segment, np.interp(distances, arc_length, x)

    def recording(self, seed: int) -> Drive:
        """Make the recording of a human who keeps exactly to the middle of the lane."""
        waves, segment, x = self.generated(np.random.default_rng([seed, 2]), self.length_m)
        return Drive("road", CAMERA, RenderedFootage(waves, x), [segment], checksum_route([segment]))

    def exact(
        self, rng: np.random.Generator, window: Window, count: int, length: float
    ) -> tuple[list[Segment], "ExactScene"]:
        """Make `count` new roads. Returns their segments, and the scene for the `ReferencePath` of those segments."""
        segments = []
        cell_waves = []
        cell_x = []
        for _ in range(count):
            waves, segment, frame_x = self.generated(rng, length)
            cell_edges = cell_centres(segment)[:, None] + [-CELL_METRES / 2, CELL_METRES / 2]
            segments.append(segment)
            cell_waves.append(np.broadcast_to(waves, (len(cell_edges), 3, 3)))
            cell_x.append(np.interp(cell_edges, segment.distances, frame_x))
        scene = ExactScene(np.concatenate(cell_waves), np.concatenate(cell_x, dtype=np.float32), window)
        return segments, jax.device_put(scene)


@dataclasses.dataclass(frozen=True)
class RenderedFootage:
    """The footage of a generated drive. A frame is rendered only when it is asked for."""

    waves: np.ndarray
    x: np.ndarray

    def __len__(self) -> int:
        return len(self.x)

    def frames(self, numbers: Sequence[int] | np.ndarray) -> Iterator[Image.Image]:
        x = self.x[np.asarray(numbers, int)]
        waves = np.broadcast_to(self.waves, (len(x), 3, 3))
        return render_photographs(waves, x, left=0 * x, turned=0 * x, camera=CAMERA)


class ExactScene(eqx.Module):
    """A `Scene` that renders each view directly, so it has none of the errors of view synthesis."""

    waves: NumpyOrJax
    """The waves of the road that each cell of the course belongs to."""
    x: NumpyOrJax
    """The x at the start and at the end of each cell."""
    window: Window = eqx.field(static=True)

    def snap_to_frame(self, course: ReferencePath, along: NumpyOrJax) -> NumpyOrJax:
        return along

    def is_filled(self, course: ReferencePath, car: Car, pitch: NumpyOrJax) -> Array:
        return jnp.array(True)

    def is_in_sight(self, course: ReferencePath, car: Car) -> Array:
        return jnp.array(True)

    def seen(self, course: ReferencePath, car: Car, pitch: NumpyOrJax) -> tuple[NumpyOrJax, NumpyOrJax]:
        u, level_v = self.window.directions
        width, height = self.window.pixel
        # The window may have been fitted to a camera at another height than the renderer's.
        v = (level_v + pitch) * jnp.where(level_v + pitch > 0, CAMERA.height_m / self.window.height, 1)
        waves, x = self.locate(course, car.along)
        red, green, blue = _draw_road(waves, x, car.left, car.turned, u, v, 0.8 * width, 0.6 * height)
        return GREY_WEIGHTS[0] * red + GREY_WEIGHTS[1] * green, blue

    def locate(self, course: ReferencePath, along: NumpyOrJax) -> tuple[NumpyOrJax, NumpyOrJax]:
        """Convert a distance along the course to the waves of that road and the x on it."""
        row = course.row(along)
        start, end = self.x[row, 0], self.x[row, 1]
        return self.waves[row], start + (along / CELL_METRES - row) * (end - start)


class _Viewpoint(NamedTuple):
    """The camera's position on the ground plane, and the cosine and sine of its heading from the x axis."""

    x: NumpyOrJax
    y: NumpyOrJax
    cos: NumpyOrJax
    sin: NumpyOrJax


def render_photographs(
    waves: NumpyOrJax, x: NumpyOrJax, left: NumpyOrJax, turned: NumpyOrJax, camera: Camera
) -> Iterator[Image.Image]:
    """Render a whole camera frame for each pose. `left` is the lateral offset and `turned` is the heading error."""
    for start in range(0, len(x), RENDER_BATCH_SIZE):
        # The last batch is padded with its last pose, so that the renderer compiles only once.
        indices = np.arange(start, start + RENDER_BATCH_SIZE).clip(max=len(x) - 1)
        batch = [np.asarray(array[indices], np.float32) for array in (waves, x, left, turned)]
        frames = np.asarray(_render_packed(*batch, camera), "<u4")
        for pixels in frames[: len(x) - start]:
            yield Image.frombytes("RGB", (camera.columns, camera.rows), pixels.tobytes(), "raw", "RGBX")


@functools.partial(compiled, static=("camera",))
def _render_packed(waves: Array, x: Array, left: Array, turned: Array, camera: Camera) -> Array:
    """Render frames with a pixel's RGB in one integer. Given three outputs, XLA would draw the scene three times."""
    u = (np.arange(camera.columns, dtype=np.float32)[None] + 0.5 - camera.center_x_px) / camera.focal_px
    v = (np.arange(camera.rows, dtype=np.float32)[:, None] + 0.5 - camera.horizon_px) / camera.focal_px
    pixel = 1 / camera.focal_px
    channels = jax.vmap(functools.partial(_draw_road, u=u, v=v, width=pixel, height=pixel))(waves, x, left, turned)
    red, green, blue = ((channel + 0.5).clip(0, 255).astype(jnp.int32) for channel in channels)
    return red + (green << 8) + (blue << 16)


def _draw_road(
    waves: NumpyOrJax,
    x: NumpyOrJax,
    offset: NumpyOrJax,
    heading_error: NumpyOrJax,
    u: np.ndarray,
    v: NumpyOrJax,
    width: float,
    height: float,
) -> list[NumpyOrJax]:
    """Return red, green and blue in the directions (u, v), for a car that is `offset` from the centre line at `x`.

    `width` and `height` are the size of a pixel, over which edges are anti-aliased.
    """
    eye = _find_viewpoint(waves, x, offset, heading_error)

    # Each ray meets the ground at some point, which is `across` metres to the left of the centre line.
    ground_v = jnp.maximum(v, 0.004)
    depth = CAMERA.height_m / ground_v
    ground_x = eye.x + depth * (eye.cos + u * eye.sin)
    ground_y = eye.y + depth * (eye.sin - u * eye.cos)
    centre_y, slope = _centre_line(waves, ground_x)
    across = (ground_y - centre_y) * jax.lax.rsqrt(1 + slope * slope)

    # `blur` is how many metres across the road a pixel spans, so that edges are as soft as a camera's.
    across_per_u = eye.cos + slope * eye.sin
    across_per_depth = (eye.sin - slope * eye.cos) - u * across_per_u
    squared_span = jnp.square(width * across_per_u) + jnp.square(height * across_per_depth / ground_v)
    blur = depth * jnp.sqrt(squared_span / (1 + slope * slope)) + 1e-3

    def band(centre: float, half_width: float) -> Array:
        """Return the share of each pixel that is covered by a strip along the road."""
        return ((half_width - jnp.abs(across - centre)) / blur + 0.5).clip(0, jnp.minimum(2 * half_width / blur, 1))

    bearing = eye.sin - np.arctan(u)
    on_dash = _sine(0.7 * ground_x) > -0.2
    skyline = -0.05 - 0.03 * _sine(5 * bearing + waves[2, 0]) - 0.015 * _sine(13 * bearing)
    # Each layer is a colour and the share of each pixel that it covers. Later layers are painted over earlier ones.
    layers: list[tuple[Colour, NumpyOrJax]] = [
        (ASPHALT, band(HALF_LANE, 2 * HALF_LANE + 0.5)),
        (WHITE, band(-HALF_LANE, HALF_LINE) + band(3 * HALF_LANE, HALF_LINE)),
        (YELLOW, band(HALF_LANE, HALF_LINE) * on_dash),
        (HILL, (0.5 - v / height).clip(0, 1)),
        (SKY, (0.5 + (skyline * np.hypot(1, u) - v) / height).clip(0, 1)),
    ]
    layers += _standing(waves, x, eye, u, v, width, height)

    texture = 1 + 0.1 * _sine(0.9 * ground_x + 2 * across) * _sine(0.37 * ground_x - across) / (1 + blur * blur)
    channels = [value * texture for value in GRASS]
    for colour, cover in layers:
        shade = 0.5 + 0.5 * texture if colour is ASPHALT else 1
        channels = [below + cover * (value * shade - below) for below, value in zip(channels, colour, strict=True)]
    return channels


def _find_viewpoint(waves: NumpyOrJax, x: NumpyOrJax, offset: NumpyOrJax, heading_error: NumpyOrJax) -> _Viewpoint:
    """Convert a pose relative to the centre line at `x` into one on the ground plane."""
    y, slope = _centre_line(waves, x)
    cos_road = jax.lax.rsqrt(1 + slope * slope)
    cos_error = _sine(heading_error + math.pi / 2)
    sin_error = _sine(heading_error)
    return _Viewpoint(
        x=x - offset * slope * cos_road,
        y=y + offset * cos_road,
        cos=cos_road * (cos_error - slope * sin_error),
        sin=cos_road * (slope * cos_error + sin_error),
    )


def _standing(
    waves: NumpyOrJax, x: NumpyOrJax, eye: _Viewpoint, u: np.ndarray, v: NumpyOrJax, width: float, height: float
) -> list[tuple[Colour, NumpyOrJax]]:
    """Return the layers of the trunks, crowns and posts beyond `x`. Each is a rectangle that faces the camera."""
    # The objects are numbered along the road, and the odd ones stand on the left.
    number = jnp.floor(x / OBJECT_SPACING * 2) + jnp.arange(VISIBLE_OBJECTS)
    # Hashing its number gives an object the same kind and size in every frame.
    kind = jnp.abs(_sine(number * 12.9898 + waves[2, 1]))
    size = jnp.abs(_sine(number * 78.233 + waves[2, 1]))
    is_tree = kind > 0.6

    foot_x = number * OBJECT_SPACING / 2
    centre_y, slope = _centre_line(waves, foot_x)
    from_edge = 1.2 + is_tree * (2 + 4 * size)
    across = jnp.where(number % 2, 3 * HALF_LANE + from_edge, -HALF_LANE - from_edge)
    foot_y = centre_y + across * jnp.sqrt(1 + slope * slope)
    depth = (foot_x - eye.x) * eye.cos + (foot_y - eye.y) * eye.sin
    min_depth = 0.5
    scale = 1 / jnp.maximum(depth, min_depth)
    centre_u = ((foot_x - eye.x) * eye.sin - (foot_y - eye.y) * eye.cos) * scale

    def cover(shown: Array, half_width: Array | float, bottom: float, top: Array | float) -> Array:
        """Return the share of each pixel that is covered by rectangles of these sizes, in metres."""
        half_u = half_width * scale
        bottom_v = (CAMERA.height_m - bottom) * scale
        top_v = (CAMERA.height_m - top) * scale
        of_columns = ((half_u - jnp.abs(u.T - centre_u)) / width + 0.5).clip(0, jnp.minimum(2 * half_u / width, 1))
        of_rows = (jnp.minimum(bottom_v - v, v - top_v) / height + 0.5).clip(0, 1) * (shown & (depth > min_depth))
        return jnp.minimum(of_rows @ of_columns.T, 1)

    return [
        (TRUNK, cover(is_tree, half_width=0.22, bottom=0.0, top=2.5)),
        (LEAVES, cover(is_tree, half_width=0.9 + 0.8 * size, bottom=2.2, top=4 + 2 * size)),
        (WHITE, cover(~is_tree, half_width=0.07, bottom=0.0, top=1.0)),
    ]


def _centre_line(waves: NumpyOrJax, x: NumpyOrJax) -> tuple[NumpyOrJax, NumpyOrJax]:
    """Return the y of the centre line at `x`, and its slope dy/dx."""
    heights = []
    slopes = []
    for i in range(3):
        amplitude, wavenumber, phase = waves[0, i], waves[1, i], waves[2, i]
        angle = wavenumber * x + phase
        heights.append(amplitude * _sine(angle))
        slopes.append(amplitude * wavenumber * _sine(angle + math.pi / 2))
    return functools.reduce(operator.add, heights), functools.reduce(operator.add, slopes)


def _sine(angle: NumpyOrJax) -> NumpyOrJax:
    """Compute the sine to within 4e-6 by its Taylor series, which XLA vectorises, unlike its own sine."""
    turns = angle / (2 * math.pi) - 0.25
    # The builtin `abs` keeps NumPy arrays in NumPy.
    turns_from_peak = cast(NumpyOrJax, abs(turns - turns.round()))
    x = 2 * math.pi * (0.25 - turns_from_peak)  # This has the same sine, and lies within ±π/2.
    return x * (1 - x * x / 6 * (1 - x * x / 20 * (1 - x * x / 42 * (1 - x * x / 72))))
