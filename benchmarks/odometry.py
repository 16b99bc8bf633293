"""Motion and calibration from the frames alone, beside the truth: python benchmarks/odometry.py DATA

DATA is the folder with kitti-corner and tub-lanes.
"""

import os
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import numpy as np

from optomotor.data.drives.camera import Calibration
from optomotor.data.drives.drive import Drive
from optomotor.data.drives.reading import read_drive
from optomotor.reports.video import video_writer
from optomotor.tasks.driving.simulator.road import Road


def compare(truth: Drive, folder: Path) -> None:
    """Film the drive's frames, and read that video with nothing beside it."""
    (segment,) = truth.stretches
    with video_writer(folder / "bare.mp4", Fraction(10)) as add_frame:
        for frame in truth.footage.frames(segment.frames):
            add_frame(np.asarray(frame))
    start = time.perf_counter()
    found = read_drive(folder / "bare.mp4", Calibration())
    speed = len(segment.frames) / 10 / (time.perf_counter() - start)
    turns = np.concatenate([np.diff(each.headings) for each in found.stretches])
    true_turns = np.concatenate([np.diff(segment.headings[each.frames]) for each in found.stretches])
    print(
        f"{Path(truth.name).name}: turns correlate at {np.corrcoef(turns, true_turns)[0, 1]:.4f}"
        f" | horizon {(found.camera.horizon_px - truth.camera.horizon_px) / truth.camera.rows:+.1%} of the height"
        f" | focal length {found.camera.focal_px / truth.camera.focal_px - 1:+.1%} | {speed:.1f} times as fast"
    )


with tempfile.TemporaryDirectory() as folder:
    os.environ["OPTOMOTOR_CACHE"] = folder
    data = Path(sys.argv[1])
    compare(read_drive(data / "kitti-corner", Calibration(), refine=False), Path(folder))
    compare(Road().recording(0), Path(folder))
    start = time.perf_counter()
    tub = read_drive(data / "tub-lanes", Calibration())
    speed = len(tub.footage) / 20 / (time.perf_counter() - start)
    print(f"tub-lanes: turns correlate with the steering at {tub.controls.correlation} | {speed:.1f} times as fast")
