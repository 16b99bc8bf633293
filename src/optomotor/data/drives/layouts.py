"""Detects the layout of a drive's folder from the names of its files."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from optomotor.data.image_set import natural_key
from optomotor.data.listing import JUNK_NAMES
from optomotor.data.videos import VIDEO_SUFFIXES

Layout = Literal["own", "kitti-odometry", "kitti-raw", "comma2k19", "vista", "tub", "udacity"]

TELEMETRY_SUFFIXES = frozenset({".csv", ".tsv", ".gpx"})
MAX_SEARCH_DEPTH = 3
MAX_ENTRIES = 2000
"""A folder with more entries than this is taken for a set of images, and is not searched."""
MAX_MISSES = 12
"""The search gives up if it has seen this many folders and found no drive."""


def list_entries(folder: Path) -> dict[str, Path]:
    """Map the lower-case names in a folder to their paths, in natural order and without system junk."""
    try:
        names = sorted((natural_key(path.name), path) for path in folder.iterdir())
    except OSError:
        return {}
    return {
        path.name.lower(): path
        for _, path in names
        if not path.name.startswith((".", "~$")) and path.name.lower() not in JUNK_NAMES
    }


def with_suffix(contents: Mapping[str, Path], suffixes: frozenset[str]) -> list[Path]:
    return [path for path in contents.values() if path.suffix.lower() in suffixes]


def detect_layout(path: Path) -> Layout | None:
    """The layout of a drive, or None if it is not one. Files may still be missing, which the reader reports."""
    if not path.is_dir():
        return "own" if path.suffix.lower() in VIDEO_SUFFIXES and path.is_file() else None
    contents = list_entries(path)
    if any(re.fullmatch(r"catalog_\d+\.catalog|record_\d+\.json", name) for name in contents):
        return "tub"
    if "driving_log.csv" in contents:
        return "udacity"
    if "global_pose" in contents:
        return "comma2k19"
    if "camera_front.csv" in contents or "camera_front.avi" in contents:
        return "vista"
    if "oxts" in contents:
        return "kitti-raw"
    if contents.keys() & {"calib.txt", "poses.txt"} and any(re.fullmatch(r"image_\d", name) for name in contents):
        return "kitti-odometry"
    if contents.keys() & {"telemetry.csv", "camera.toml"} or with_suffix(contents, frozenset({".gpx"})):
        has_footage = "frames" in contents or with_suffix(contents, VIDEO_SUFFIXES)
        return "own" if has_footage or contents.keys() <= {"telemetry.csv", "camera.toml"} else None
    videos = with_suffix(contents, VIDEO_SUFFIXES)
    return "own" if videos and len(videos) + len(with_suffix(contents, TELEMETRY_SUFFIXES)) == len(contents) else None


def find_drives(path: Path) -> list[Path]:
    """List `path` if it is a drive, or else the drives under it. A subfolder with only videos is not a drive."""
    drives: list[Path] = []
    misses = 0
    stack = [(path, 0)]
    while stack and (drives or misses < MAX_MISSES):
        folder, depth = stack.pop()
        layout = detect_layout(folder)
        contents = list_entries(folder)
        tracks = {track.stem.lower() for track in with_suffix(contents, TELEMETRY_SUFFIXES)}
        if layout and (layout != "own" or tracks or "camera.toml" in contents or not depth):
            videos = with_suffix(contents, VIDEO_SUFFIXES)
            separate = [video for video in videos if video.stem.lower() in tracks or not tracks]
            drives += separate if layout == "own" and len(separate) > 1 else [folder]
        else:
            misses += 1
            inside = contents.values() if depth < MAX_SEARCH_DEPTH and len(contents) <= MAX_ENTRIES else ()
            stack += reversed([(each, depth + 1) for each in inside if each.is_dir()])
    return drives


def drive_paths(task: object) -> list[Path]:
    """Give the drives that a TASK names, with commas between or in a list. Empty unless all of them are drives."""
    if isinstance(task, str) and not os.path.exists(os.path.expanduser(task)):  # noqa: PTH110, PTH111
        task = [part.strip() for part in task.split(",")] if "," in task else []
    named: Sequence[Any] = task if isinstance(task, list | tuple) else [task]
    if not named or not all(isinstance(each, str | os.PathLike) and each != "" for each in named):
        return []
    paths: list[Path] = []
    for each in named:
        if not (found := find_drives(Path(each).expanduser())):
            return []
        paths += found
    return list({path.resolve(): path for path in paths}.values())
