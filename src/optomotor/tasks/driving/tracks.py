"""The tracks on which a driver is trained, validated and tested: parts of recorded drives, or new generated roads."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from optomotor.data.drives.drive import Drive
from optomotor.data.drives.route import Segment
from optomotor.envs.interface import SeedStream
from optomotor.errors import BadInput
from optomotor.tasks.driving.simulator.lane import LaneKeeping, Limits, Steering
from optomotor.tasks.driving.simulator.passes import LOST_OFFSET
from optomotor.tasks.driving.simulator.path import ReferencePath
from optomotor.tasks.driving.simulator.recorded import RecordedScene
from optomotor.tasks.driving.simulator.road import CAMERA, Road
from optomotor.tasks.driving.simulator.vehicle import Vehicle
from optomotor.tasks.driving.simulator.window import REQUIRED_OFFSET, Pose, Window

NEW_ROADS = 16
NEW_ROAD_METRES = 640.0

Task = Road | Sequence[Drive]


@dataclasses.dataclass(frozen=True)
class Track:
    """A lane-keeping environment, together with the segments that its course is made of."""

    lane: LaneKeeping
    stretches: Sequence[Segment]
    drives: Sequence[Drive]
    """The drive that each segment belongs to. It is empty for generated roads."""

    @property
    def warnings(self) -> list[str]:
        if self.lane.limits.left >= REQUIRED_OFFSET / 2:
            return []
        return [
            "The camera is narrow for so tight a track, so the simulator can show the car only very near the human's "
            "path. The driver learns little about coming back to it, and most interventions are for a view that was "
            "not recorded. A wider lens would help."
        ]

    @staticmethod
    def recorded(window: Window, drives: Sequence[Drive], steering: Steering, vehicle: Vehicle) -> "Track":
        """Make a track whose views are synthesised from the drives' footage."""
        scene = RecordedScene.of(window, drives)
        cameras = [drive.camera for drive in drives]
        segments = [segment for drive in drives for segment in drive.stretches]
        drive_of_each_segment = [drive for drive in drives for _ in drive.stretches]
        limits = Limits(left=window.farthest(cameras, "left", LOST_OFFSET), turned=scene.max_heading_error(cameras))
        lane = LaneKeeping(scene, jax.device_put(ReferencePath.of(segments)), limits, steering, vehicle)
        return Track(lane, segments, drive_of_each_segment)

    @staticmethod
    def exact(window: Window, road: Road, rng: np.random.Generator, steering: Steering, vehicle: Vehicle) -> "Track":
        """Make a track of new generated roads, whose views are rendered directly."""
        if not window.is_filled(CAMERA, Pose()):
            raise BadInput("The camera of road does not cover the policy's window.")
        segments, scene = road.exact(rng, window, NEW_ROADS, NEW_ROAD_METRES)
        limits = Limits(left=LOST_OFFSET, turned=math.pi / 4)
        lane = LaneKeeping(scene, jax.device_put(ReferencePath.of(segments)), limits, steering, vehicle)
        return Track(lane, segments, ())


@dataclasses.dataclass(frozen=True)
class Tracks:
    """The tracks of one run. The validation and test tracks are made when they are first needed."""

    task: Task
    parts: Mapping[str, Sequence[Drive]]
    """What `split_drives` returned. A drive on a generated road is all for training."""
    training: Track
    seed: int
    lane_m: float

    @functools.cached_property
    def checks(self) -> Track:
        """The track for checks during training. It is the training track if no part is kept for validation."""
        return self._make_track("validation", SeedStream.CHECKS) or self.training

    @functools.cached_property
    def test(self) -> Track | None:
        return self._make_track("test", SeedStream.SCORING)

    def _make_track(self, split: str, stream: SeedStream) -> Track | None:
        window = self.training.lane.scene.window
        car = self.training.lane.steering, self.training.lane.vehicle
        if isinstance(self.task, Road):
            return Track.exact(window, self.task, rng_for(self.seed, stream), *car)
        return Track.recorded(window, self.parts[split], *car) if split in self.parts else None


def rng_for(seed: int, stream: SeedStream, number: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, 3, stream, number])
