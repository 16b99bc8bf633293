"""The settings of a run on a drive, and of scoring one."""

import dataclasses
from typing import Literal

from optomotor.settings import setting

METRIC = "interventions_per_km"
LARGEST_VIEW = 256
MAX_DELAY = 0.6


@dataclasses.dataclass(frozen=True)
class DrivingSettings:
    holdout: float = setting(0.2, "The share of each drive that is kept for the score.", 0, 0.9)
    validation: float = setting(None, "The share that is kept for checks: 0.1 with a target, and else 0.", 0, 0.9)
    blocks: int = setting(None, "Into how many blocks, along each drive, those shares are divided.", 1, 1000)
    fold: int = setting(0, "Moves the held-out blocks back by this many of their lengths, to cross-validate.", 0, 1000)
    lane: float = setting(None, "The metres from the human's path at which there is an intervention.", 0.01, 20)
    delay: float = setting(None, "The seconds by which the wheels follow the steering.", 0, MAX_DELAY)
    delay_spread: float = setting(None, "Training varies the delay by up to this many seconds.", 0, MAX_DELAY)
    steering_error: float = setting(
        0.15, "Training varies the steering's gain by up to this share, and also its trim and its speed.", 0, 0.9
    )
    refine: bool = setting(True, "Correct the telemetry's clock, turns and scale by the motion in the frames.")
    rows: int = setting(24, "The height of the policy's view.", 20, LARGEST_VIEW)
    columns: int = setting(32, "The width of the policy's view.", 20, LARGEST_VIEW)


@dataclasses.dataclass(frozen=True)
class ScoringSettings:
    stretch: Literal["test", "validation", "training", "all"] | None = setting(
        None, "Of the run's own drive: the part to drive. By default the test blocks, or all if there are none."
    )
    delay: float = setting(None, "The seconds by which the wheels follow the steering.", 0, MAX_DELAY)
