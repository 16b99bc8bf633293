"""Which layout a folder has, told by its names alone."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from optomotor.data.collection import natural
from optomotor.data.listing import LITTER
from optomotor.data.videos import VIDEO_SUFFIXES

Layout = Literal["own", "kitti-odometry", "kitti-raw", "comma2k19", "vista"]

TELEMETRY_SUFFIXES = frozenset({".csv", ".tsv", ".gpx"})
SEARCHED_DEPTH = 3
MOST_FOLDERS = 2000
"""More sub-folders than this are a set of images."""


def entries(folder: Path) -> dict[str, Path]:
    """By their names in lower case and in natural order, without litter."""
    try:
        names = sorted((natural(path.name), path) for path in folder.iterdir())
    except OSError:
        return {}
    return {p.name.lower(): p for _, p in names if not p.name.startswith((".", "~$")) and p.name.lower() not in LITTER}


def with_suffix(found: Mapping[str, Path], suffixes: frozenset[str]) -> list[Path]:
    return [path for path in found.values() if path.suffix.lower() in suffixes]


def layout_of(path: Path) -> Layout | None:
    """Parts may be missing: the reader then names them."""
    if not path.is_dir():
        return "own" if path.suffix.lower() in VIDEO_SUFFIXES and path.is_file() else None
    found = entries(path)
    if "global_pose" in found:
        return "comma2k19"
    if "camera_front.csv" in found or "camera_front.avi" in found:
        return "vista"
    if "oxts" in found:
        return "kitti-raw"
    if found.keys() & {"calib.txt", "poses.txt"} and any(re.fullmatch(r"image_\d", name) for name in found):
        return "kitti-odometry"
    if found.keys() & {"telemetry.csv", "camera.toml"} or with_suffix(found, frozenset({".gpx"})):
        filmed = "frames" in found or with_suffix(found, VIDEO_SUFFIXES)
        return "own" if filmed or found.keys() <= {"telemetry.csv", "camera.toml"} else None
    videos = with_suffix(found, VIDEO_SUFFIXES)
    return "own" if videos and len(videos) + len(with_suffix(found, TELEMETRY_SUFFIXES)) == len(found) else None


def drives_in(path: Path, depth: int = SEARCHED_DEPTH) -> list[Path]:
    """`path` if it is a drive, and else the drives under it. A folder with many files holds none."""
    if layout_of(path):
        found = entries(path)
        videos = with_suffix(found, VIDEO_SUFFIXES)
        tracks = {track.stem.lower() for track in with_suffix(found, TELEMETRY_SUFFIXES)}
        paired = [video for video in videos if video.stem.lower() in tracks]
        return paired if layout_of(path) == "own" and len(paired) > 1 else [path]
    inside = list(entries(path).values()) if depth else []
    if len(inside) > MOST_FOLDERS:
        return []
    return [drive for each in inside if each.is_dir() for drive in drives_in(each, depth - 1)]
