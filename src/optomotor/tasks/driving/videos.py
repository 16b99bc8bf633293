"""Videos of a drive with a path drawn on the road: the human's path, to check a calibration, or the policy's.

A point on the ground is a complex number, ahead + i·left, in metres from the camera.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from optomotor.data.drives.camera import Camera
from optomotor.data.drives.drive import Drive
from optomotor.data.drives.route import Segment
from optomotor.envs.interface import SeedStream
from optomotor.reports.video import video_writer
from optomotor.tasks.driving.model import Driver
from optomotor.tasks.driving.simulator import passes, road
from optomotor.tasks.driving.simulator.path import CELL_METRES, STEP_SECONDS, Car, ReferencePath
from optomotor.tasks.driving.simulator.recorded import nearest_frames
from optomotor.tasks.driving.simulator.window import Pose, Window
from optomotor.tasks.driving.tracks import Track, rng_for

WIDTH = 640
FRAME_RATE = Fraction(round(1 / STEP_SECONDS))
MAX_FRAMES = 3000
HALF_TRACK = 0.6
"""From the middle of the car to a wheel, in camera heights."""
PATH_POINTS = 60
ALARM_STEPS = 4
"""The red border of an intervention stays on for this many more frames."""
HUMAN_COLOUR = "#4da3ff"
POLICY_COLOUR = "#2ee66b"
WINDOW_COLOUR = "#ffd43b"
ALARM_COLOUR = "#ff3b1d"
ROAD_CAMERA = Camera(rows=280, columns=WIDTH, focal_px=330.0, center_x_px=320.0, horizon_px=120.0, height_m=1.4)


class _Background(NamedTuple):
    """A frame to draw on, the camera that took it, and the car's pose relative to that camera."""

    picture: Image.Image
    camera: Camera
    pose: Pose
    taken_at: float | None
    """The distance along its segment at which a recorded frame was taken. A generated road has none."""


def write_calibration_video(path: Path, drives: Sequence[Drive]) -> None:
    """Write the calibration video. If all is right, the red line lies on the horizon and the tracks follow the road."""
    rows = max(_scale_to_video(drive.camera).rows for drive in drives)
    with video_writer(path, FRAME_RATE) as add_frame:
        for drive in drives:
            camera = _scale_to_video(drive.camera)
            frames_left = MAX_FRAMES // len(drives) + 1
            for segment in drive.stretches:
                shown = segment.thin(STEP_SECONDS, 0)[:frames_left]
                frames_left -= len(shown.frames)
                frames = drive.footage.frames(shown.frames)
                for distance, speed, frame in zip(shown.distances, shown.speeds, frames, strict=True):
                    picture = frame.resize((camera.columns, camera.rows), Image.Resampling.BILINEAR)
                    _draw_calibration(ImageDraw.Draw(picture), camera, segment, distance, speed)
                    add_frame(np.asarray(picture.crop((0, 0, WIDTH, rows))))


def write_policy_video(path: Path, ground: Track, driver: Driver, seed: int, most: int = MAX_FRAMES) -> None:
    """Write a pass over each block. Green is where the policy steers, blue the human's path, and yellow the window."""
    rng = rng_for(seed, SeedStream.WATCHING)
    steps = passes.drive_passes(ground.lane, driver.policy, rng, metres=2 * ground.lane.course.length)
    unmirrored = np.flatnonzero(steps.look.side > 0)
    in_order = unmirrored[steps.car.along[0, unmirrored].argsort()]
    pictures = itertools.chain.from_iterable(_draw_pass(ground, driver, steps, number) for number in in_order)
    rows = max((_scale_to_video(drive.camera).rows for drive in ground.drives), default=ROAD_CAMERA.rows)
    with video_writer(path, FRAME_RATE) as add_frame:
        for picture in itertools.islice(pictures, most):
            add_frame(np.asarray(picture.crop((0, 0, WIDTH, rows))))


def _draw_pass(ground: Track, driver: Driver, steps: passes.Steps, number: int) -> Iterator[Image.Image]:
    count = int((steps.metres[:, number] > 0).sum())
    cars = jax.tree.map(lambda x: x[:count, number], steps.car)
    starts = np.unique(np.asarray(ground.lane.course.start))
    block = int(np.searchsorted(starts, cars.along[0] + CELL_METRES / 2) - 1)
    segment, along = ground.stretches[block], cars.along - starts[block]
    if isinstance(ground.lane.scene, road.ExactScene):
        backgrounds = _render_backgrounds(ground.lane.scene, ground.lane.course, cars)
    else:
        backgrounds = _read_backgrounds(ground.drives[block], segment, cars._replace(along=along))
    for step, (picture, camera, pose, taken_at) in enumerate(backgrounds):
        draw = ImageDraw.Draw(picture)
        if taken_at is not None:
            _draw_human_path(draw, camera, segment, taken_at)
        _draw_policy_path(draw, camera, pose, steps.curvature[step, number])
        _draw_window(draw, camera, pose, driver.window)
        if steps.intervened[max(0, step - ALARM_STEPS) : step + 1, number].any():
            draw.rectangle((0, 0, *picture.size), outline=ALARM_COLOUR, width=6)
        place = f"block {block + 1}   {driver.lane_m * along[step]:,.0f} m"
        interventions = steps.intervened[: step + 1, number].sum()
        _draw_caption(
            draw, f"{place}   offset {driver.lane_m * cars.left[step]:+.2f} m   interventions {interventions}"
        )
        yield picture


def _read_backgrounds(drive: Drive, segment: Segment, cars: Car) -> Iterator[_Background]:
    """Yield the recorded frame that is nearest to the car at each step."""
    camera = _scale_to_video(drive.camera)
    distances = segment.distances[0] + cars.along
    nearest = np.maximum.accumulate(nearest_frames(segment, distances))  # Footage can only be read forward.
    for step, frame in enumerate(drive.footage.frames(segment.frames[nearest])):
        taken_at = segment.distances[nearest[step]]
        pose = Pose(distances[step] - taken_at, cars.left[step], cars.turned[step])
        picture = frame.resize((camera.columns, camera.rows), Image.Resampling.BILINEAR)
        yield _Background(picture, camera, pose, taken_at)


def _render_backgrounds(scene: road.ExactScene, course: ReferencePath, cars: Car) -> Iterator[_Background]:
    """Yield the view from the car itself at each step."""
    waves, x = jax.device_get(scene.locate(course, cars.along))
    for picture in road.render_photographs(waves, x, cars.left, cars.turned, ROAD_CAMERA):
        yield _Background(picture, ROAD_CAMERA, Pose(), None)


def _scale_to_video(camera: Camera) -> Camera:
    return camera.scaled(WIDTH / camera.columns)


def _path_length(camera: Camera) -> float:
    """Return how many metres of a path to draw. A narrow camera needs more, since it sees only the distant road."""
    return camera.height_m * min(35.0, 7 + 8 * camera.focal_px / camera.columns)


def _integrate_path(headings: np.ndarray, metres: np.ndarray) -> np.ndarray:
    """Return the points of a path that starts at the origin and has these headings after these distances."""
    moves = np.diff(metres) * np.exp(0.5j * (headings[1:] + headings[:-1]))
    return np.r_[0, np.cumsum(moves)]


def _draw_calibration(
    draw: ImageDraw.ImageDraw, camera: Camera, segment: Segment, distance: float, speed: float
) -> None:
    horizon_u = np.tan(np.linspace(-1.4, 1.4, 300))
    _draw_line(draw, camera, horizon_u, 0 * horizon_u, ALARM_COLOUR, 1)
    if camera.bonnet_px:
        draw.line((0, camera.bonnet_px, WIDTH, camera.bonnet_px), WINDOW_COLOUR)
    _draw_human_path(draw, camera, segment, distance)
    curvature = segment.curvatures(np.array([distance]), camera.height_m)[0]
    turn = "left" if curvature > 0 else "right"
    _draw_caption(draw, f"{speed:.1f} m/s   curvature {curvature:+.4f} ({turn})")


def _draw_human_path(draw: ImageDraw.ImageDraw, camera: Camera, segment: Segment, distance: float) -> None:
    metres = np.linspace(0, min(_path_length(camera), segment.distances[-1] - distance), PATH_POINTS)
    headings = np.interp(distance + metres, segment.distances, segment.headings)
    headings = headings - headings[0]
    _draw_wheel_tracks(draw, camera, _integrate_path(headings, metres), headings, HUMAN_COLOUR)


def _draw_policy_path(draw: ImageDraw.ImageDraw, camera: Camera, pose: Pose, curvature: float) -> None:
    """Draw the arc that the car would follow if it held this curvature."""
    metres = np.linspace(0, _path_length(camera), PATH_POINTS)
    headings = np.asarray(pose.turned + curvature * metres)
    points = np.asarray(pose.ahead + 1j * pose.left + _integrate_path(headings, metres))
    _draw_wheel_tracks(draw, camera, points, headings, POLICY_COLOUR)


def _draw_window(draw: ImageDraw.ImageDraw, camera: Camera, pose: Pose, window: Window) -> None:
    right, down, ahead = map(np.asarray, window.cast_rays(*window.outline, pose, np))
    _draw_line(draw, camera, right / ahead, window.v_for_camera(camera, down / ahead), WINDOW_COLOUR, 1)


def _draw_wheel_tracks(
    draw: ImageDraw.ImageDraw, camera: Camera, points: np.ndarray, headings: np.ndarray, colour: str
) -> None:
    for side in (-1, 1):
        wheel = points + side * HALF_TRACK * camera.height_m * 1j * np.exp(1j * headings)
        in_front = (wheel.real > camera.height_m) & (np.abs(headings) < math.pi / 2)
        ahead, left = wheel[in_front].real, wheel[in_front].imag
        _draw_line(draw, camera, -left / ahead, camera.height_m / ahead, colour, 3)


def _draw_line(
    draw: ImageDraw.ImageDraw, camera: Camera, u: np.ndarray, v: np.ndarray, colour: str, width: int
) -> None:
    """Draw a line through the directions (u, v), leaving out those that have no pixel anywhere near the frame."""
    points = np.stack(camera.pixels(u, v), axis=1)
    drawable = (np.abs(points) < 1e4).all(axis=1)
    draw.line(points[drawable].ravel().tolist(), colour, width, joint="curve")


def _draw_caption(draw: ImageDraw.ImageDraw, text: str) -> None:
    corner = (10, 8)
    draw.rectangle(draw.textbbox(corner, text, _font(), stroke_width=4), "#1d2430")
    draw.text(corner, text, "white", _font())


@functools.cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(15)
