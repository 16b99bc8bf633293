"""An algorithm at work in a driving simulator. Its checks count interventions, not reward."""

import dataclasses
from collections.abc import Mapping

from jaxtyping import ArrayLike

from optomotor.envs.interface import SeedStream
from optomotor.jsontypes import Json
from optomotor.nets.policy import Policy
from optomotor.tasks.driving.model import Driver
from optomotor.tasks.driving.settings import METRIC
from optomotor.tasks.driving.simulator import passes
from optomotor.tasks.driving.tracks import Tracks, rng_for
from optomotor.tasks.policies.job import PolicyJob
from optomotor.tasks.policies.model import save_policy
from optomotor.training.config import Config
from optomotor.training.folder import Arrays, RunFolder
from optomotor.training.job import Job

CHECK_METRES = 3000
"""A check that meets the target is confirmed over the metres of a score."""
SCORE_METRES = 10_000
CLOSING_SECONDS = 16.0
"""About what compiling for the score, the video and the report take."""


@dataclasses.dataclass
class Record:
    checked_at: int = 0
    checked_progress: float = 0.0
    score: float | None = None


class DrivingJob(Job):
    metric = METRIC

    def __init__(self, policy_job: PolicyJob, all_tracks: Tracks) -> None:
        self.policy_job, self.all_tracks, self.record = policy_job, all_tracks, Record()

    @property
    def steps(self) -> int:
        return self.policy_job.steps

    @property
    def score(self) -> float | None:
        return self.record.score

    @property
    def shortfall(self) -> str | None:
        return self.policy_job.shortfall

    @property
    def policy(self) -> Policy:
        assert isinstance(self.policy_job.policy, Policy)  # No table can take images.
        return self.policy_job.policy

    @property
    def driver(self) -> Driver:
        controls = {drive.camera: drive.controls for drive in self.all_tracks.parts["training"]}
        lane = self.all_tracks.training.lane
        cameras, maps = tuple(controls), tuple(controls.values())
        return Driver(self.policy, lane.scene.window, cameras, lane.steering, self.all_tracks.lane_m, maps)

    def advance(self, progress: float, config: Config) -> Mapping[str, ArrayLike]:
        return self.policy_job.advance(progress, config)

    def check(self, progress: float, target: float | None) -> tuple[float, bool] | None:
        waited = self.steps - self.record.checked_at
        if target is None:
            due = waited >= 25_000 and self.record.checked_progress + 0.05 <= progress < 1
        else:
            due = waited >= max(25_000, 0.1 * self.steps) or progress >= 1
        if not due:
            return None
        rng, lane = rng_for(self.all_tracks.seed, SeedStream.CHECKS, self.steps), self.all_tracks.checks.lane
        for metres in (CHECK_METRES, SCORE_METRES):
            score = passes.drive_passes(lane, self.policy, rng, metres).interventions_per_km / self.all_tracks.lane_m
            if not (met := target is not None and score <= target):
                break
        self.record = Record(self.steps, progress, score)
        return score, met

    def closing_seconds(self, step_seconds: float, budget_seconds: float) -> float:
        return min(CLOSING_SECONDS + 40_000 * step_seconds, 0.7 * budget_seconds)

    def save(self) -> tuple[Arrays, Json]:
        arrays, header = self.policy_job.save()
        return arrays, {**header, "driving": dataclasses.asdict(self.record)}

    def restore(self, arrays: Arrays, header: Json) -> None:
        self.policy_job.restore(arrays, header)
        self.record = Record(**header["driving"])

    def save_model(self, folder: RunFolder) -> None:
        save_policy(folder.model, self.policy_job.kind, self.policy_job.policy, driver=self.driver.describe())
