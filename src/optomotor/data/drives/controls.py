"""The map between a car's own controls and the curvature that it drives, fitted to a recording."""

from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from optomotor.data.drives.motion import Motion
from optomotor.data.drives.recording import ControlLog
from optomotor.errors import BadInput

if TYPE_CHECKING:
    from jaxtyping import Array

Values = TypeVar("Values", np.ndarray, "Array")

DELAYS = np.arange(0, 0.51, 0.025)
"""The delays that are tried, in seconds."""
MIN_CORRELATION = 0.3
SMOOTHING_SECONDS = 0.1


class ControlMap(NamedTuple):
    """The car drives the curvature `gain`·steering + `trim`, in 1/m to the left, after `delay` seconds.

    The human's throttle was about `throttle` + `throttle_in_bends`·|curvature|.
    """

    gain: float
    trim: float
    delay: float
    correlation: float
    """Between the delayed steering and the turns in the frames."""
    full_lock: float
    """The steering is limited to this, to either side."""
    throttle: float
    throttle_in_bends: float
    least_throttle: float
    most_throttle: float

    def controls(self, curvature: Values) -> tuple[Values, Values]:
        """Give the steering and the throttle for a curvature."""
        steering = (curvature - self.trim) / self.gain
        throttle = self.throttle + self.throttle_in_bends * abs(curvature)
        return steering.clip(-self.full_lock, self.full_lock), throttle.clip(self.least_throttle, self.most_throttle)

    def curvatures(self, log: ControlLog, frame_times: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Give the curvature that the logged steering leads to at `times`."""
        return self.gain * _sample(log.steering, frame_times, times - self.delay) + self.trim


def fit_control_map(name: str, log: ControlLog, times: np.ndarray, motion: Motion, speeds: np.ndarray) -> ControlMap:
    """Regress the yaw rate on speed times steering, at each delay. `speeds` has the m/s of each step of `motion`."""
    yaw_rates = motion.smooth(motion.yaw_rates, SMOOTHING_SECONDS)
    is_usable = np.isfinite(yaw_rates) & (speeds > 0.2 * np.percentile(speeds, 90))
    known = log.steering[np.isfinite(log.steering)]
    if len(known) < 20 or not np.ptp(known) or is_usable.sum() < 20:
        raise BadInput(f"{name} has too few frames in which the car drives and the steering is logged and changes.")
    yaw_rates, speeds = yaw_rates[is_usable], speeds[is_usable]

    def fit(delay: float) -> tuple[float, float, float, float]:
        steering = motion.smooth(_sample(log.steering, times, motion.times - delay), SMOOTHING_SECONDS)[is_usable]
        terms = np.stack([speeds * steering, speeds], 1)
        (gain, trim), *_ = np.linalg.lstsq(terms, yaw_rates)
        return abs(np.corrcoef(terms[:, 0], yaw_rates)[0, 1]), gain, trim, delay

    correlation, gain, trim, delay = max(map(fit, DELAYS))
    if not correlation > MIN_CORRELATION:
        raise BadInput(
            f"The steering in {name} does not match the turns in its images: they correlate at {correlation:.2f}. "
            "The images may be out of order, or from another drive."
        )

    bends = np.abs(gain * _sample(log.steering, times, motion.times[is_usable]) + trim)
    throttles = _sample(log.throttle, times, motion.times[is_usable])
    (throttle, in_bends), *_ = np.linalg.lstsq(np.stack([np.ones_like(bends), bends], 1), throttles)
    least, most = np.percentile(throttles, [1, 99])
    full_lock = max(1.0, np.abs(known).max())
    values = gain, trim, delay, correlation, full_lock, throttle, in_bends, least, most
    return ControlMap(*(float(f"{value:.4g}") for value in values))


def _sample(values: np.ndarray, frame_times: np.ndarray, times: np.ndarray) -> np.ndarray:
    is_known = np.isfinite(values) & np.isfinite(frame_times)
    return np.interp(times, frame_times[is_known], values[is_known]) if is_known.any() else np.zeros(len(times))
