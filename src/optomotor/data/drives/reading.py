"""Reads a drive, whatever its layout, and completes and checks it by the motion in its frames."""

import dataclasses
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optomotor.data.drives import consistency, motion, route
from optomotor.data.drives.camera import Calibration, Camera
from optomotor.data.drives.controls import ControlMap, fit_control_map
from optomotor.data.drives.drive import Drive, Thumbnails
from optomotor.data.drives.formats import READERS
from optomotor.data.drives.layouts import Layout, detect_layout, list_entries
from optomotor.data.drives.motion import Motion
from optomotor.data.drives.odometry_cache import load_odometry
from optomotor.data.drives.recording import Recording
from optomotor.data.drives.telemetry import Signal, Telemetry
from optomotor.errors import BadInput

CLOCK_SLACK_SECONDS = 2.0
"""A camera's clock and a GPS receiver's may differ by this much."""


class Observed(NamedTuple):
    """A recording, with what its frames show."""

    name: str
    recording: Recording
    calibration: Calibration
    times: np.ndarray
    """The time of each frame on the footage's own clock, or NaN for one that is not to be used."""
    camera: Camera
    motion: Motion


class Resolved(NamedTuple):
    """How the car moved, by all that is known of it."""

    camera: Camera
    segments: list[route.Segment]
    fingerprint: int
    notes: list[str]
    time_offset: float = 0.0
    controls: ControlMap | None = None


def read_drive(path: Path, given: Calibration, refine: bool = True, checked: bool = True) -> Drive:
    """Read a drive. `given` overrides a camera.toml beside the footage, which overrides the layout's calibration.

    With `refine`, the frames correct the telemetry. With `checked`, telemetry that contradicts them is refused.
    """
    layout = detect_layout(path) or "own"
    recording = READERS[layout](path)
    columns, rows = next(iter(recording.footage.frames([0]))).size
    calibration = _load_calibration(path, recording, columns).override(given)
    first_guess, unknown = _guess_camera(path, recording, calibration, rows, columns)
    times, assumed_rate = _frame_times(path, layout, recording, calibration)

    tracked = motion.choose_tracked_frames(times)
    odometry = load_odometry(recording.footage, tracked, first_guess, unknown if refine else unknown - {"bonnet_px"})
    observed = Observed(str(path), recording, calibration, times, odometry.camera, Motion.of(odometry, times[tracked]))
    if recording.telemetry:
        resolved = _follow_telemetry(observed, recording.telemetry, refine, checked)
    else:
        times = times.copy()
        times[tracked[1:][motion.find_repeated_frames(odometry)]] = np.nan
        resolved = _follow_frames(observed._replace(times=times))

    camera, segments = resolved.camera, resolved.segments
    assumed = {name: getattr(camera, name) for name in sorted(unknown - {"center_y_px"}) if getattr(camera, name)}
    assumed |= {} if calibration.height_m else {"height_m": camera.height_m}
    assumed |= {"fps": assumed_rate} if assumed_rate else {}
    assumed |= {"time_offset": resolved.time_offset} if calibration.time_offset is None and resolved.time_offset else {}
    used = sum(len(segment.frames) for segment in segments)
    metres = sum(segment.length for segment in segments)
    notes = [f"{used:,} of {len(times):,} frames are used, over {metres:,.0f} m. Stretches: {len(segments)}."]
    notes += [*recording.notes, *resolved.notes]
    if unused := int(np.isfinite(observed.times).sum()) - used:
        notes.append(f"Frames left out, as the car stood or reversed, or the recording had a gap: {unused:,}.")
    thumbnails = Thumbnails(tracked[1:], odometry.thumbnails)
    footage = recording.footage
    return Drive(
        str(path), camera, footage, segments, resolved.fingerprint, assumed, notes, resolved.controls, thumbnails
    )


def _follow_telemetry(observed: Observed, telemetry: Telemetry, refine: bool, checked: bool) -> Resolved:
    name, recording, calibration, times, camera, seen = observed
    notes = []
    offset = calibration.time_offset or 0.0
    if calibration.time_offset is None and (by_clocks := _offset_from_clocks(recording, telemetry, np.nanmax(times))):
        offset = by_clocks
        notes.append(f"By its creation time, the video begins {offset:g} s into the track.")
    seen = seen._replace(times=seen.times + offset)
    turns = consistency.compare_turns(seen, telemetry.yaw_rate, camera)
    if turns and turns.lag and refine and calibration.time_offset is None:
        offset = round(offset + turns.lag, 3)
        notes.append(f"By the turns in its frames, the footage begins at {offset:g} s of the telemetry.")
        seen = seen._replace(times=seen.times + turns.lag)
        turns = consistency.compare_turns(seen, telemetry.yaw_rate, camera)
    else:
        for signal in telemetry:
            route.require_coverage(name, times + offset, signal)
    segments = route.split_into_segments(name, times + offset, telemetry, camera.height_m)
    fingerprint = route.checksum_route(segments)

    has_focal_length = calibration.focal_px or calibration.fov_degrees
    if turns and not has_focal_length and turns.agreement > 0.9 and 0.2 < turns.ratio < 1.9:
        # The frames show how many pixels a turn moves the scenery, and the telemetry how many radians that is.
        camera = dataclasses.replace(camera, focal_px=round(camera.focal_px / turns.ratio, 2))
        seen, turns = seen.zoomed(1 / turns.ratio), turns._replace(ratio=1.0)
    height = motion.measure_height(seen, telemetry.speed)
    fault = (turns and consistency.diagnose_turns(name, turns, offset)) or (
        height and consistency.diagnose_speed(name, height, camera.height_m, bool(calibration.height_m))
    )
    if fault and checked:
        raise BadInput(f"{fault} To see it: optomotor watch {name}")
    if not has_focal_length and not np.isfinite(seen.yaw_rates).any():
        raise BadInput(
            f"{name} has no calibration, and its frames show too little to measure one by. "
            "Put focal_px or fov_degrees in a camera.toml beside the footage, or give: --set env.fov_degrees=120"
        )
    if refine and not fault:
        camera = dataclasses.replace(camera, height_m=calibration.height_m or height or camera.height_m)
        yaw_rate = motion.refine_yaw_rate(seen, telemetry.yaw_rate) if turns else telemetry.yaw_rate
        if yaw_rate is not telemetry.yaw_rate:
            notes.append("The turns are taken from the frames, as the telemetry follows them only roughly.")
        segments = route.split_into_segments(
            name, times + offset, Telemetry(telemetry.speed, yaw_rate), camera.height_m
        )
    return Resolved(camera, segments, fingerprint, notes, offset)


def _follow_frames(observed: Observed) -> Resolved:
    name, recording, calibration, times, camera, seen = observed
    motion.require_reliable(name, seen)
    log = recording.controls
    speed = Signal.of(times, log.speed, f"speed in {name}") if log and log.speed is not None else None
    height = calibration.height_m or (speed and motion.measure_height(seen, speed))
    notes = []
    if height:
        camera = dataclasses.replace(camera, height_m=height)
    elif not speed:
        notes.append(
            f"Nothing gives the scale, so every length assumes a camera {camera.height_m:g} m above the ground. "
            "If you know its height, give --set env.height_m=METRES."
        )
    telemetry = motion.make_telemetry(seen, camera.height_m, speed, None)
    controls = None
    if log:
        controls = fit_control_map(name, log, times, seen, telemetry.speed.at(seen.times))
        telemetry = motion.make_telemetry(seen, camera.height_m, speed, controls.curvatures(log, times, seen.times))
        notes.append(
            f"The car turns {controls.delay:g} s after its steering, and the two correlate at "
            f"{controls.correlation:.2f}. A steering of 1 is a radius of {1 / abs(controls.gain):.2g} m."
        )
    segments = route.split_into_segments(name, times, telemetry, camera.height_m)
    return Resolved(camera, segments, _checksum_recording(recording), notes, controls=controls)


def _checksum_recording(recording: Recording) -> int:
    """Identify a drive without telemetry. Its route is an estimate, which may differ from one machine to the next."""
    if recording.controls:
        values = np.nan_to_num(recording.controls.steering).round(3)
    else:
        values = np.array([file.stat().st_size for file in recording.footage.files], float)
    return zlib.crc32(values.tobytes(), len(recording.footage))


def _guess_camera(
    path: Path, recording: Recording, calibration: Calibration, rows: int, columns: int
) -> tuple[Camera, set[str]]:
    """Give the camera as far as it is known, and the names of the fields that the frames are to decide."""
    camera = Camera.of(calibration, rows, columns, recording.usual_height_m)
    if not 0.1 * columns < camera.center_x_px < 0.9 * columns:
        raise BadInput(
            f"The calibration of {path} puts straight ahead at column {camera.center_x_px:g} of {columns}, so it is "
            "for frames of another size. Give focal_px, center_x_px and horizon_px for these frames in a camera.toml."
        )
    names = {"horizon_px", "bonnet_px"}
    if not (calibration.focal_px or calibration.fov_degrees):
        names |= {"focal_px", "center_x_px", "center_y_px"} | (set() if calibration.distortion else {"fisheye"})
        camera = dataclasses.replace(camera, center_y_px=camera.center_y_px or rows / 2)
    if calibration.horizon_px is None:
        camera = dataclasses.replace(camera, horizon_px=camera.axis_px)  # Until more is known, it is level.
    return camera, {name for name in names if getattr(calibration, name) is None}


def _frame_times(
    path: Path, layout: Layout, recording: Recording, calibration: Calibration
) -> tuple[np.ndarray, float | None]:
    """Give the time of each frame, and the frame rate if that had to be assumed."""
    count = len(recording.footage)
    times, assumed_rate = recording.times, recording.guessed_fps
    if calibration.fps and layout == "own":
        times, assumed_rate = np.arange(count) / calibration.fps, None
    elif calibration.fps and recording.controls and times is not None:
        times, assumed_rate = times / (calibration.fps * np.median(np.diff(times))), None
    elif times is None:
        if not recording.telemetry:
            raise BadInput(f"{path} has no telemetry.csv, so nothing gives its frames' times. Give --set env.fps=20.")
        # Image files take the telemetry's times if it has a row for each, or are spread evenly over it.
        times = recording.telemetry.speed.times
        if len(times) != count:
            assumed_rate = round((count - 1) / max(float(times[-1]), 1e-6), 4)
            times = np.arange(count) / max(assumed_rate, 1e-6)
    known = times[np.isfinite(times)]
    if len(known) < 3 or (np.diff(known) < 0).any():
        raise BadInput(f"{path} needs three frames or more, with times that rise.")
    return times, assumed_rate


def _offset_from_clocks(recording: Recording, telemetry: Telemetry, duration: float) -> float | None:
    """The seconds from the start of a longer track to the start of the video, by its creation time.

    Returns None unless exactly one time zone puts the video inside the track.
    """
    began, created = recording.track_began, recording.video_created
    spare_seconds = float(telemetry.speed.times[-1]) - duration
    if began is None or created is None or spare_seconds <= CLOCK_SLACK_SECONDS:
        return None

    def fits(offset: float) -> bool:
        return -CLOCK_SLACK_SECONDS <= offset <= spare_seconds + CLOCK_SLACK_SECONDS

    # Cameras often write their local time as if it were UTC, so every half-hour time zone is tried.
    zones = [0.0] if fits(created - began) else 1800.0 * np.arange(-28, 25)
    fitting = list(filter(fits, (created - began + zone for zone in zones)))
    return round(float(fitting[0]), 3) if len(fitting) == 1 else None


def _load_calibration(path: Path, recording: Recording, columns: int) -> Calibration:
    """Scale the layout's calibration to frames of this width, and apply any camera.toml on top of it."""
    scale = columns / (recording.calibrated_width or columns)
    lengths = {name: x * scale for name, x in vars(recording.calibration).items() if name.endswith("_px") and x}
    from_layout = dataclasses.replace(recording.calibration, **lengths)
    file = list_entries(path if path.is_dir() else path.parent).get("camera.toml")
    return from_layout.override(Calibration.read(file)) if file else from_layout
