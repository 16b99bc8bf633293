"""Compares a drive's telemetry with the motion in its frames, to find its clock and to catch a wrong sign or unit."""

from typing import NamedTuple

import numpy as np

from optomotor.data.drives.camera import Camera
from optomotor.data.drives.motion import Motion, cosine
from optomotor.data.drives.telemetry import Signal

MIN_SAMPLES, MAX_SAMPLES = 12, 400
MIN_SWEEP = 0.015
"""Scenery that moves sideways by less than this many frame widths a second says nothing about the telemetry."""
MIN_AGREEMENT = 0.7
"""The cosine similarity at which the observed turns count as agreeing with the recorded ones."""
SHORT_LAG_SECONDS = 0.7
"""A shorter lag is not a fault, since a car follows its steering wheel a little late."""
MAX_HEIGHT_M = 3.0


class Comparison(NamedTuple):
    """How the recorded turns compare with those that the frames show."""

    agreement: float
    """Their cosine similarity."""
    ratio: float
    """The size of the recorded turns over that of the observed ones."""
    lag: float
    """The seconds to add to the frames' times. It is 0 unless that makes the two agree clearly better."""
    turns_clearly: bool


def compare_turns(motion: Motion, yaw_rate: Signal, camera: Camera) -> Comparison | None:
    """Gives None for footage that cannot be tracked, or in which the car hardly turns."""
    steps = np.flatnonzero(np.isfinite(motion.yaw_rates) & motion.is_moving)
    steps = steps[:: 1 + len(steps) // MAX_SAMPLES]
    observed = Signal(motion.times[steps], motion.smooth(motion.yaw_rates)[steps])
    sweeps = observed.values * camera.focal_px / camera.columns
    if len(steps) < MIN_SAMPLES or np.percentile(np.abs(sweeps), 90) < MIN_SWEEP:
        return None
    fine_times = np.linspace(yaw_rate.times[0], yaw_rate.times[-1], 200_000)
    fine_times = fine_times[:: max(1, int(0.05 / (fine_times[1] - fine_times[0])))]
    fine = Motion(fine_times, np.gradient(fine_times), yaw_rate.at(fine_times), fine_times)
    recorded = Signal(fine_times, fine.smooth(fine.yaw_rates))

    (agreement,) = _agreements(observed, recorded, np.zeros(1))
    lags = np.round(fine_times - np.median(observed.times), 2)
    agreements = np.concatenate([_agreements(observed, recorded, part) for part in np.array_split(lags, 50)])
    lag, best = float(lags[agreements.argmax()]), agreements.max()
    needed_gain = 3 if abs(lag) > SHORT_LAG_SECONDS else 1.3
    is_shifted = abs(lag) > 0.1 and best > 0.85 and needed_gain * (1 - best) < 1 - abs(agreement) - 0.01
    is_covered = yaw_rate.covers(observed.times)
    sizes = [np.linalg.norm(values[is_covered]) + 1e-12 for values in (recorded.at(observed.times), observed.values)]
    return Comparison(float(agreement), float(sizes[0] / sizes[1]), lag * is_shifted, sweeps.std() > 3 * MIN_SWEEP)


def diagnose_turns(name: str, comparison: Comparison, time_offset: float) -> str | None:
    agreement, ratio, lag, turns_clearly = comparison
    if abs(lag) >= SHORT_LAG_SECONDS:
        return (
            f"The telemetry of {name} is shifted in time: its turns come {abs(lag):.1f} s "
            f"{'later' if lag > 0 else 'earlier'} than those in the images. "
            f"Put time_offset = {time_offset + lag:.1f} in camera.toml, or leave time_offset out."
        )
    if agreement >= MIN_AGREEMENT and not 0.4 < ratio < 1.9:
        return (
            f"The telemetry of {name} turns {ratio:.2g} times as fast as its images do. {_unit_advice(ratio)} "
            "If the units are right, correct focal_px or fov_degrees."
        )
    if agreement <= -MIN_AGREEMENT:
        return (
            f"The turn direction in the telemetry of {name} disagrees with the motion in its images. "
            "Left is positive: change the sign of curvature or yaw_rate."
        )
    if agreement < 0.3 and turns_clearly:
        return (
            f"The turns in the telemetry of {name} do not match those in its images. "
            "It may be from another drive, or its times or time_offset may be wrong."
        )
    return None


def diagnose_speed(name: str, measured_height: float, height: float, height_is_given: bool) -> str | None:
    """`measured_height` is the camera's height at which the ground would pass at the recorded speed."""
    ratio = measured_height / height
    if 0.5 < ratio < 2 or (not height_is_given and measured_height < MAX_HEIGHT_M):
        return None
    return (
        f"The speed in the telemetry of {name} is about {ratio:.2g} times that at which the road passes in "
        f"its images. {_unit_advice(ratio)} If the units are right, correct height_m, which is {height:g}."
    )


def _unit_advice(ratio: float) -> str:
    if ratio < 1:
        return "Give speed in m/s, curvature in 1/m and yaw_rate in rad/s."
    if ratio > 14:  # Between the 3.6 of km/h and the 57 of degrees.
        return "Its turns seem to be in degrees: give them in radians, or name the unit as in yaw_rate (deg/s)."
    return "Its speed may be in km/h or mph: give it in m/s, or name the unit as in speed (km/h)."


def _agreements(observed: Signal, recorded: Signal, lags: np.ndarray) -> np.ndarray:
    """The cosine similarity at each lag. It is 0 where the two overlap for less than half of the shorter one."""
    moments = observed.times + lags[:, None]
    is_covered = (moments >= recorded.times[0]) & (moments <= recorded.times[-1])
    needed = 0.5 * min(1.0, np.ptp(recorded.times) / np.ptp(observed.times))
    overlaps = (is_covered.mean(1) >= needed) & (is_covered.sum(1) >= MIN_SAMPLES)
    return cosine(is_covered * recorded.at(moments), is_covered * observed.values) * overlaps
