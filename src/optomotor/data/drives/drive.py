"""A drive: its footage, the camera that took it, and the route that the car followed."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optomotor.data.drives.camera import Camera
from optomotor.data.drives.controls import ControlMap
from optomotor.data.drives.footage import Footage
from optomotor.data.drives.route import Segment


class Thumbnails(NamedTuple):
    frames: np.ndarray
    """The numbers of the frames that have one."""
    pixels: np.ndarray


@dataclasses.dataclass(frozen=True)
class Drive:
    name: str
    camera: Camera
    footage: Footage
    stretches: Sequence[Segment]
    fingerprint: int
    """A checksum of what was recorded. It does not depend on where the files are or how they were saved."""
    assumed: dict[str, float] = dataclasses.field(default_factory=dict)
    """The calibration values that were assumed or estimated, because no file or setting gave them."""
    notes: Sequence[str] = ()
    """Messages for the user on what was read, and what was left out or corrected."""
    controls: ControlMap | None = None
    """It is always in real metres, even once the drive is `scaled`."""
    thumbnails: Thumbnails | None = None

    @property
    def length(self) -> float:
        return sum(segment.length for segment in self.stretches)

    def scaled(self, factor: float) -> "Drive":
        """The same footage, as if the vehicle and its road were `factor` times as large."""
        camera = dataclasses.replace(self.camera, height_m=factor * self.camera.height_m)
        return dataclasses.replace(self, camera=camera, stretches=[each.scaled(factor) for each in self.stretches])

    def cut(self, spans: Sequence[tuple[float, float]]) -> "Drive":
        """Keep what lies between each start and end, which count the distance driven."""
        kept = []
        for start, end in spans:
            passed = 0.0
            for segment in self.stretches:
                origin = segment.distances[0] - passed
                part = segment.between(origin + start - 1e-6, origin + end + 1e-6)
                if len(part.frames) > 2:
                    kept.append(part)
                passed += segment.length
        return dataclasses.replace(self, stretches=kept)
