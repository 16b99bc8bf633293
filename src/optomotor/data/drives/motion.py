"""The motion that the frames show, on their clock. It stands in for telemetry that is missing, and refines the rest."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d, median_filter

from optomotor.data.drives.odometry import Odometry
from optomotor.data.drives.telemetry import Signal, Telemetry, longest_frame_interval
from optomotor.errors import BadInput

MAX_TRACKED_RATE = 24.0
"""Faster footage is tracked at every second or third frame, or the ground would hardly move between two."""
MIN_TRACKED_SHARE, MIN_CLEAR_SHARE = 0.5, 0.2
"""Without telemetry, this share of the steps must show the turn, and this share the advance."""
SMOOTHING_SECONDS = 0.3
EXACT_AGREEMENT = 0.99
"""Telemetry that correlates with the frames' turns this well is as good as they are."""


class Motion(NamedTuple):
    """Each array has an entry for each step from one tracked frame to the next, and is NaN where that is unclear."""

    times: np.ndarray
    """The middle of the step, in seconds."""
    seconds: np.ndarray
    yaw_rates: np.ndarray
    speeds: np.ndarray
    """In camera heights a second."""

    @staticmethod
    def of(odometry: Odometry, frame_times: np.ndarray) -> "Motion":
        is_new = np.r_[True, ~find_repeated_frames(odometry)]
        times = frame_times[is_new]
        seconds = np.maximum(np.diff(times), 1e-3)
        is_gap = seconds > longest_frame_interval(times)
        rates = np.array([odometry.turns, odometry.advances])[:, is_new[1:]] / np.where(is_gap, np.nan, seconds)
        return Motion((times[1:] + times[:-1]) / 2, seconds, *rates)

    @property
    def is_moving(self) -> np.ndarray:
        """Steps that could not be tracked count as moving."""
        return (self.yaw_rates != 0) | (self.speeds != 0)

    def smooth(self, values: np.ndarray, seconds: float = SMOOTHING_SECONDS) -> np.ndarray:
        """Average a value for each step over time. What is NaN has no say, and stays NaN."""
        is_known = np.isfinite(values)
        sigma = seconds / np.median(self.seconds)
        weights = np.where(is_known, self.seconds, 0.0)
        totals = gaussian_filter1d(np.nan_to_num(values) * weights, sigma)
        return np.where(is_known, totals / (gaussian_filter1d(weights, sigma) + 1e-12), np.nan)

    def zoomed(self, factor: float) -> "Motion":
        """The motion that looks the same through a lens whose focal length is `factor` times as long."""
        return self._replace(yaw_rates=self.yaw_rates / factor, speeds=self.speeds * factor)

    def fill(self, values: np.ndarray) -> np.ndarray:
        is_known = np.isfinite(values)
        return np.interp(self.times, self.times[is_known], values[is_known])


def choose_tracked_frames(times: np.ndarray) -> np.ndarray:
    numbers = np.flatnonzero(np.isfinite(times))
    rate = 1 / max(float(np.median(np.diff(times[numbers]))), 1e-3)
    return numbers[:: int(np.ceil(rate / MAX_TRACKED_RATE))]


def find_repeated_frames(odometry: Odometry) -> np.ndarray:
    """Mark the steps to a frame that was saved twice, as when a camera is slower than the loop that logs it."""
    is_still = (odometry.turns == 0) & (odometry.advances == 0)
    return is_still & ~median_filter(is_still, 7, mode="nearest")


def require_reliable(name: str, motion: Motion) -> None:
    """Refuse footage whose frames alone cannot say how the car moved."""
    is_moving = motion.is_moving
    tracked = np.isfinite(motion.yaw_rates[is_moving]).sum() / max(is_moving.sum(), 1)
    forward = (motion.speeds[is_moving] > 0).sum() / max(is_moving.sum(), 1)
    if tracked < MIN_TRACKED_SHARE:
        reason = (
            f"only {tracked:.0%} of its frames could be matched with the next. "
            "They may be still, dark, blurred, or too far apart"
        )
    elif forward < MIN_CLEAR_SHARE:
        reason = (
            f"only {forward:.0%} of its frames show ground that comes toward the camera. "
            "The camera must look ahead, from a vehicle that drives forward"
        )
    else:
        return
    raise BadInput(f"{name} gives no reliable motion: {reason}. With telemetry beside it, that would be used instead.")


def make_telemetry(motion: Motion, height_m: float, speed: Signal | None, steered: np.ndarray | None) -> Telemetry:
    """Make telemetry from the frames. `steered` has the curvatures that the steering gives, for unclear steps."""
    if speed is None:
        # One step's advance is much less certain than its turn, and a car's speed changes slowly.
        steady = median_filter(motion.fill(motion.speeds), 5, mode="nearest")
        speed = Signal(motion.times, height_m * motion.smooth(steady) * motion.is_moving)
    yaw_rates = motion.yaw_rates
    if steered is not None:
        yaw_rates = np.where(np.isfinite(yaw_rates), yaw_rates, steered * speed.at(motion.times))
    return Telemetry(speed, Signal.of(motion.times, yaw_rates, "the turn between frames"))


def refine_yaw_rate(motion: Motion, recorded: Signal) -> Signal:
    """Prefer the frames' turns to a record that is only roughly right, as one from GPS or the steering wheel is.

    The record still stands where the frames are unclear, and it limits how far a passing lorry can mislead them.
    """
    expected = recorded.at(motion.times)
    is_usable = np.isfinite(motion.yaw_rates) & recorded.covers(motion.times)
    if is_usable.mean() < MIN_TRACKED_SHARE:
        return recorded
    agreement = cosine(motion.smooth(motion.yaw_rates)[is_usable], motion.smooth(expected)[is_usable])
    if not 0.5 < agreement < EXACT_AGREEMENT:
        return recorded
    errors = np.where(is_usable, motion.yaw_rates - expected, 0.0)
    limit = 5 * np.median(np.abs(errors[is_usable & motion.is_moving]))
    is_covered = recorded.covers(motion.times)
    return Signal(motion.times[is_covered], (expected + errors.clip(-limit, limit))[is_covered])


def measure_height(motion: Motion, speed: Signal) -> float | None:
    """The camera's height at which the ground passes at the recorded speed, or None if the frames do not say."""
    recorded = speed.at(motion.times)
    is_driving = speed.covers(motion.times) & (recorded > 0.3 * np.percentile(recorded, 90)) & (recorded > 0)
    is_clear = is_driving & (motion.speeds > 0)
    if is_clear.sum() < max(20, 0.3 * is_driving.sum()):
        return None
    low, middle, high = np.percentile(recorded[is_clear] / motion.speeds[is_clear], [25, 50, 75])
    return round(float(middle), 3) if high < 1.5 * low else None


def cosine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first * second).sum(-1) / (np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1) + 1e-30)
