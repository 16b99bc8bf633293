"""A reader for each layout of a drive. Each returns the frames, their times, the telemetry and a calibration."""

import contextlib
import csv
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import ParseError

import defusedxml.ElementTree
import numpy as np

from optomotor.data.drives.camera import Calibration
from optomotor.data.drives.footage import Footage, Stills, Video
from optomotor.data.drives.layouts import TELEMETRY_SUFFIXES, Layout, list_entries, with_suffix
from optomotor.data.drives.model_cars import read_tub, read_udacity
from optomotor.data.drives.recording import Recording
from optomotor.data.drives.telemetry import Signal, Telemetry, read_gpx, read_telemetry_table, seconds_since_1970
from optomotor.data.pictures import IMAGE_SUFFIXES
from optomotor.data.videos import VIDEO_SUFFIXES
from optomotor.errors import BadInput

KITTI_HEIGHT = 1.65
KITTI_RATE = 10.0
KITTI_SIZE = 1241, 376
"""The width and height of KITTI's rectified frames, to within 2%."""


def read_own(path: Path) -> Recording:
    """Read Optomotor's own layout: a folder, or a video with or without a track beside it."""
    contents = list_entries(path if path.is_dir() else path.parent)
    videos = with_suffix(contents, VIDEO_SUFFIXES) if path.is_dir() else [path]
    videos = [video for video in videos if video.stem.lower() == "video"][:1] or videos
    use_stills = "frames" in contents and path.is_dir() and not (videos and videos[0].stem.lower() == "video")
    if not use_stills and len(videos) != 1:
        many = f"holds {len(videos)} videos. Name one, or give each a track of its own name"
        raise BadInput(f"{path} {many if videos else 'has no video.mp4, and no folder of frames'}.")
    tables = with_suffix(contents, TELEMETRY_SUFFIXES)
    preferred_stems = [*(video.stem.lower() for video in videos), "telemetry"]
    named = [table for stem in preferred_stems for table in tables if table.stem.lower() == stem]
    if not named and len(tables) > 1:
        raise BadInput(
            f"{path} has {len(tables)} tables or tracks. Call the right one telemetry, or give it the video's name."
        )
    telemetry, began = None, None
    if tables and (named or tables)[0].suffix.lower() == ".gpx":
        telemetry, began = read_gpx((named or tables)[0])
    elif tables:
        telemetry = read_telemetry_table((named or tables)[0])
    if use_stills:
        return Recording(_load_stills(contents["frames"]), None, telemetry)
    video = Video(videos[0])
    created = None
    with contextlib.suppress(ValueError):
        created = seconds_since_1970(video.created or "")
    return Recording(
        video, video.times, telemetry, guessed_fps=video.guessed_rate, track_began=began, video_created=created
    )


def read_kitti_odometry(path: Path) -> Recording:
    contents = list_entries(path)
    number = next(n for n in "2031456789" if f"image_{n}" in contents)  # Camera 2 is the left colour one.
    footage = _load_stills(contents[f"image_{number}"])
    elsewhere = path.absolute().parent.parent / "poses" / f"{path.absolute().name}.txt"
    file = elsewhere if "poses.txt" not in contents and elsewhere.exists() else _require_file(path, "poses.txt")
    poses = _read_rows(file, 12)[:, :12].reshape(-1, 3, 4)
    times = (
        _read_rows(contents["times.txt"], 1)[:, 0] if "times.txt" in contents else np.arange(len(footage)) / KITTI_RATE
    )
    _require_one_per_frame(footage, poses=poses, times=times)
    heading = np.unwrap(-np.arctan2(poses[:, 0, 2], poses[:, 2, 2]))  # x is to the right.
    seconds = np.maximum(np.diff(times), 1e-6)
    middles = (times[1:] + times[:-1]) / 2
    ahead = (np.diff(poses[:, :, 3], axis=0) * poses[:-1, :, 2]).sum(1)
    speed = Signal.of(middles, ahead / seconds, f"pose in {file}")
    yaw_rate = Signal.of(middles, np.diff(heading) / seconds, f"pose in {file}")
    projections = _read_rows(_require_file(path, "calib.txt"), 12)
    calibration = _calibration_from_projection(projections[min(int(number), len(projections) - 1)])
    # calib.txt gives no size, but KITTI's own has its centre in the middle of frames of KITTI's size.
    size = _frame_size(footage)
    centre = calibration.center_x_px or 0
    resized = abs(centre / KITTI_SIZE[0] - 0.5) < 0.02 and abs(centre / size[0] - 0.5) > 0.05
    width = KITTI_SIZE[0] if resized and _aspect_ratio_error(size, KITTI_SIZE) < 0.03 else None
    return Recording(footage, times, Telemetry(speed, yaw_rate), calibration, width)


def read_kitti_raw(path: Path) -> Recording:
    contents = list_entries(path)
    number = next((n for n in ("02", "00", "03", "01") if f"image_{n}" in contents), "02")
    footage = _load_stills(_require_file(path, f"image_{number}/data"))
    times = _read_timestamps(_require_file(path, f"image_{number}/timestamps.txt"))
    files = with_suffix(list_entries(_require_file(path, "oxts/data")), frozenset({".txt"}))
    oxts = np.array([_read_rows(file, 23)[0, :23] for file in files]).reshape(-1, 23)
    own_clock = path / "oxts" / "timestamps.txt"
    moments = _read_timestamps(own_clock) if own_clock.exists() else times
    _require_one_per_frame(footage, timestamps=times)
    if len(moments) != len(oxts):
        raise BadInput(f"{path} has {len(oxts):,} oxts files for {len(moments):,} timestamps.")
    file = _require_file(path if "calib_cam_to_cam.txt" in contents else path.absolute().parent, "calib_cam_to_cam.txt")
    with _reading(file):
        lines = dict(line.split(":", 1) for line in file.read_text("utf-8-sig").splitlines() if ":" in line)
        calibration, width = _kitti_camera(lines, number, _frame_size(footage), file)
    speed = Signal.of(moments, oxts[:, 8], f"oxts in {path}")
    yaw_rate = Signal.of(moments, oxts[:, 22], f"oxts in {path}")
    return Recording(footage, times, Telemetry(speed, yaw_rate), calibration, width)


def _kitti_camera(
    lines: Mapping[str, str], number: str, size: tuple[int, int], file: Path
) -> tuple[Calibration, float | None]:
    """Return the calibration and the width that it is for. The aspect ratio tells whether frames are rectified."""
    sizes = {kind: _parse_floats(lines[key]) for kind in ("rect_", "") if (key := f"S_{kind}{number}") in lines}
    kind = min(sizes, key=lambda kind: _aspect_ratio_error(size, sizes[kind])) if "rect_" in sizes else "rect_"
    if kind in sizes and _aspect_ratio_error(size, sizes[kind]) > 0.03:
        raise BadInput(
            f"The frames are {size[0]}×{size[1]}, and {file} is for {sizes[kind][0]:g}×{sizes[kind][1]:g}. "
            "Cropped or stretched frames cannot be used with it."
        )
    width = sizes[kind][0] if kind in sizes else None
    if kind == "rect_":
        return _calibration_from_projection(np.array(_parse_floats(lines[f"P_rect_{number}"]))), width
    matrix = np.array(_parse_floats(lines[f"K_{number}"])).reshape(3, 3)
    level = _calibration_from_projection(np.c_[matrix, np.zeros(3)].ravel())
    distortion = tuple(_parse_floats(lines[f"D_{number}"]))
    return dataclasses.replace(level, center_y_px=level.horizon_px, distortion=distortion), width


def read_comma2k19(path: Path) -> Recording:
    def load_array(name: str) -> np.ndarray:
        file = _require_file(path, name)
        with _reading(file):
            values = np.load(file).astype(float)
            return values.reshape(len(values), -1)

    def load_signal(name: str, column: int, sign: int) -> Signal:
        with _reading(path / "processed_log" / name):
            times = load_array(f"processed_log/{name}/t")
            values = load_array(f"processed_log/{name}/value")
            return Signal.of(times[:, 0], sign * values[:, column], f"{name} in {path}")

    speed = load_signal("CAN/speed", column=0, sign=1)
    yaw_rate = load_signal("IMU/gyro", column=2, sign=-1)  # The gyro's third axis points down.
    videos = with_suffix(list_entries(path), VIDEO_SUFFIXES)
    footage = Video(videos[0] if videos else _require_file(path, "video.hevc"))
    times = load_array("global_pose/frame_times")[:, 0]
    _require_one_per_frame(footage, frame_times=times)
    # Each user mounted the camera at their own angle, so the horizon is left to be estimated.
    lens = Calibration(focal_px=910, center_x_px=582, center_y_px=437, height_m=1.22)
    return Recording(footage, times, Telemetry(speed, yaw_rate), lens, calibrated_width=1164)


def read_vista(path: Path) -> Recording:
    videos = [v for v in with_suffix(list_entries(path), VIDEO_SUFFIXES) if v.stem.lower() == "camera_front"]
    footage = Video(videos[0] if videos else _require_file(path, "camera_front.avi"))
    numbers, moments = _read_rows(_require_file(path, "camera_front.csv"), 2)[:, :2].T
    listed = (numbers >= 0) & (numbers < len(footage))
    times = np.full(len(footage), np.nan)
    times[numbers[listed].astype(int)] = moments[listed]
    notes = []
    if labels := list_entries(path).get("video_labels.csv"):
        unstable = np.isfinite(times) & ~_is_stable(labels, times)
        if unstable.sum() == np.isfinite(times).sum():
            raise BadInput(f"{labels} marks no frame as stable. Correct it, or remove it to use every frame.")
        times[unstable] = np.nan
        if unstable.any():
            notes.append(f"Frames left out, as {labels.name} does not mark them as stable: {unstable.sum():,}.")
    speed = _read_rows(_require_file(path, "speed.csv"), 2)
    imu = _read_rows(_require_file(path, "imu.csv"), 7)
    telemetry = Telemetry(
        Signal.of(speed[:, 0], speed[:, 1], f"speed in {path}"), Signal.of(imu[:, 0], imu[:, 6], f"imu in {path}")
    )
    file = _require_file(path, "params.xml")
    with _reading(file):
        cameras = list(defusedxml.ElementTree.fromstring(file.read_bytes().lower()).iterfind(".//sensors/camera"))
        camera = next((each for each in cameras if each.get("name") == "camera_front"), cameras[0])
        properties = {each.get("name"): each.get("value", "") for each in camera.iterfind("property")}
        (fx,) = _parse_floats(properties["fx"])
        (fy,) = _parse_floats(properties["fy"])
        (cx,) = _parse_floats(properties["cx"])
        (cy,) = _parse_floats(properties["cy"])
        (width,) = _parse_floats(properties["width"])
        position = _parse_floats(properties["position"])
        x, y, z, w = _parse_floats(properties["quaternion"])
        # The horizon follows from the ground's normal, which VISTA takes from a quaternion whose z is the pitch.
        horizon = cy - fy * 2 * (x * y - z * w) / (1 - 2 * (x * x + z * z))
        distortion = tuple(_parse_floats(properties.get("distortion", "")))
        calibration = Calibration(
            focal_px=fx, center_x_px=cx, center_y_px=cy, horizon_px=horizon, height_m=position[1], distortion=distortion
        )
    return Recording(footage, times, telemetry, calibration, width, notes)


def _is_stable(labels: Path, times: np.ndarray) -> np.ndarray:
    """Whether VISTA's labels give the manoeuvre as "stable" at each time.

    Each row has a time, the time of day, the weather, the road and the manoeuvre, and applies until the next row.
    """
    with _reading(labels):
        lines = [line for line in labels.read_text("utf-8-sig").splitlines() if re.match(r'\s*"?\d', line)]
        rows = list(csv.reader(lines, delimiter=max(",;\t", key=lines[0].count)))
        moments = np.array([float(row[0].replace(",", ".")) for row in rows])
        stable = np.array([row[4].strip().lower() == "stable" for row in rows])
    order = np.argsort(moments, kind="stable")
    latest = np.searchsorted(moments[order], np.nan_to_num(times) + 0.002, "right") - 1
    return stable[order][latest.clip(0)]


READERS: Mapping[Layout, Callable[[Path], Recording]] = {
    "own": read_own,
    "kitti-odometry": read_kitti_odometry,
    "kitti-raw": read_kitti_raw,
    "comma2k19": read_comma2k19,
    "vista": read_vista,
    "tub": read_tub,
    "udacity": read_udacity,
}


def _require_file(folder: Path, name: str) -> Path:
    path = list_entries(folder).get(name, folder / name)
    if not path.exists():
        raise BadInput(f"{folder} lacks {name}, which a drive in its layout needs.")
    return path


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Report any failure to read or parse `path` as BadInput."""
    try:
        yield
    except BadInput:
        raise
    except (OSError, ValueError, LookupError, EOFError, ZeroDivisionError, ParseError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise BadInput(f"{path} cannot be read: {cause}.") from None


def _parse_floats(text: str) -> list[float]:
    return [float(word) for word in re.split(r"[,;\s]+", text) if word]


def _read_rows(path: Path, min_columns: int) -> np.ndarray:
    """Read the lines of numbers in a logger's file, skipping any header and any label such as `P0:`."""
    with _reading(path):
        lines = (line.rpartition(":")[2].strip() for line in path.read_text("utf-8-sig").splitlines())
        rows = [_parse_floats(line) for line in lines if re.match(r"[-+.\d]", line)]
        if not rows or min(map(len, rows)) < min_columns:
            raise ValueError(f"each of its lines needs {min_columns} numbers")
        width = min(map(len, rows))
        return np.array([row[:width] for row in rows])


def _read_timestamps(path: Path) -> np.ndarray:
    with _reading(path):
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        return np.array(lines, "datetime64[ns]").astype(np.int64) / 1e9


def _calibration_from_projection(numbers: np.ndarray) -> Calibration:
    """Take the calibration from one of KITTI's 3×4 projection matrices, given row by row."""
    if not (math.isfinite(numbers[:12].sum()) and numbers[0] > 0):
        raise BadInput(f"The calibration gives a focal length of {numbers[0]}.")
    focal, column, row = numbers[[0, 2, 6]].tolist()
    return Calibration(focal, center_x_px=column + 0.5, horizon_px=row + 0.5, height_m=KITTI_HEIGHT)


def _frame_size(footage: Footage) -> tuple[int, int]:
    return next(iter(footage.frames([0]))).size


def _aspect_ratio_error(size: Sequence[float], other: Sequence[float]) -> float:
    return abs(math.log(size[0] * other[1] / (size[1] * other[0])))


def _load_stills(folder: Path) -> Stills:
    if not (files := with_suffix(list_entries(folder), IMAGE_SUFFIXES)):
        raise BadInput(f"{folder} holds no images.")
    return Stills(files)


def _require_one_per_frame(footage: Footage, **lists: np.ndarray) -> None:
    for name, values in lists.items():
        if len(values) != len(footage):
            raise BadInput(f"The drive has {len(footage):,} frames and {len(values):,} {name}. It needs one for each.")
