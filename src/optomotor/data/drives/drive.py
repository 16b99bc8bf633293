"""A drive in any layout, read and checked."""

import dataclasses
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from optomotor.data.drives import motion
from optomotor.data.drives.camera import Calibration, Camera
from optomotor.data.drives.footage import Footage
from optomotor.data.drives.formats import READERS, Recording
from optomotor.data.drives.layouts import entries, layout_of
from optomotor.data.drives.route import Stretch, stretches_of
from optomotor.errors import BadInput

GAP = 40.0
"""Metres left out before a held-out part, so that no training frame looks far into it."""


@dataclasses.dataclass(frozen=True)
class Drive:
    name: str
    camera: Camera
    footage: Footage
    stretches: Sequence[Stretch]
    assumed: dict[str, float] = dataclasses.field(default_factory=dict)
    """What no file or setting gave."""

    @property
    def length(self) -> float:
        return sum(stretch.length for stretch in self.stretches)

    @property
    def fingerprint(self) -> int:
        """The same for the same route, wherever its files are and however they were saved."""
        facts = [(s.frames[0], s.frames[-1], s.length, 10 * np.abs(np.diff(s.headings)).sum()) for s in self.stretches]
        return zlib.crc32(np.round(facts).astype(np.int64).tobytes())

    def part(self, start: float, end: float) -> "Drive":
        """Between two shares of its length, and stopping short of an end that is not the drive's."""
        first, last = start * self.length, end * self.length - min(GAP, 0.04 * self.length) * (end < 1)
        kept, passed = [], 0.0
        for stretch in self.stretches:
            zero = stretch.distances[0] - passed
            part = stretch.between(zero + first - 1e-6, zero + last + 1e-6)
            kept += [part] * (len(part.frames) > 2)
            passed += stretch.length
        return dataclasses.replace(self, stretches=kept)

    def require_true_turns(self) -> None:
        if motion.turns_the_other_way(self.footage, self.camera, self.stretches):
            raise BadInput(
                f"The turn direction in the telemetry of {self.name} disagrees with the motion in its images. "
                f"Left is positive: change the sign of curvature or yaw_rate. To see it: optomotor watch {self.name}"
            )


def read_drive(path: Path, given: Calibration) -> Drive:
    """`given` overrides a camera.toml beside the footage, which overrides the layout's own calibration."""
    recording = READERS[layout_of(path) or "own"](path)
    columns, rows = next(iter(recording.footage.frames([0]))).size
    said = _calibration(path, recording, columns).overridden(given)
    if not (said.focal_px or said.fov_degrees):
        raise BadInput(
            f"{path} has no calibration. Put focal_px or fov_degrees in a camera.toml beside the footage, with "
            "height_m and horizon_px if you know them, or give the field of view: --set env.fov_degrees=120"
        )
    camera = Camera.of(said, rows, columns)
    assumed = {} if said.height_m else {"height_m": camera.height_m}
    times = recording.times
    if times is None:
        count, moments = len(recording.footage), recording.telemetry.speed.times
        if not said.fps and len(moments) != count:
            assumed["fps"] = round((count - 1) / max(float(moments[-1]), 1e-6), 4)
        times = np.arange(count) / rate if (rate := said.fps or assumed.get("fps")) else moments
    stretches = stretches_of(str(path), times + (said.time_offset or 0), recording.telemetry, camera.height_m)
    if said.horizon_px is None:
        # With no motion to go by, the camera counts as level.
        horizon = motion.estimated_horizon(recording.footage, camera, stretches) or camera.center_y_px or rows / 2
        assumed["horizon_px"] = round(horizon, 1)
        camera = dataclasses.replace(camera, horizon_px=assumed["horizon_px"])
    return Drive(str(path), camera, recording.footage, stretches, assumed)


def _calibration(path: Path, recording: Recording, columns: int) -> Calibration:
    zoom = columns / (recording.calibrated_width or columns)
    lengths = {name: x * zoom for name, x in vars(recording.calibration).items() if name.endswith("_px") and x}
    own = dataclasses.replace(recording.calibration, **lengths)
    file = entries(path if path.is_dir() else path.parent).get("camera.toml")
    return own.overridden(Calibration.read(file)) if file else own
