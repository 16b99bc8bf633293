"""The route that the driver took: where the car was at each frame, and where the recording has gaps."""

import dataclasses
import zlib
from collections.abc import Sequence

import numpy as np

from optomotor.data.drives.telemetry import STANDING_SPEED, Signal, Telemetry, longest_frame_interval
from optomotor.errors import BadInput

MAX_SPEED = 100.0
"""A speed of more metres a second than this must be in the wrong unit."""
MAX_CURVATURE_TIMES_HEIGHT = 0.75
"""A sharper turn is not believable: for a car, a radius under 1.7 m. Scaling by camera height allows for toy cars."""
MAX_FRAME_SPACING = 15.0
"""Frames that are more metres apart than this have a gap between them."""
MIN_SEGMENT_METRES = 10.0
"""This, the spacing of frames and the speed of standing are for a full-size car. See `vehicle_size`."""


@dataclasses.dataclass(frozen=True)
class Segment:
    """An unbroken part of a drive. The arrays have an entry for each frame, except where the car stood still."""

    frames: np.ndarray
    times: np.ndarray
    distances: np.ndarray
    headings: np.ndarray
    speeds: np.ndarray

    @property
    def length(self) -> float:
        return float(self.distances[-1] - self.distances[0])

    def __getitem__(self, part: slice | np.ndarray) -> "Segment":
        return Segment(*(array[part] for array in vars(self).values()))

    def scaled(self, factor: float) -> "Segment":
        return Segment(self.frames, self.times, factor * self.distances, self.headings, factor * self.speeds)

    def between(self, start: float, end: float) -> "Segment":
        return self[(self.distances >= start) & (self.distances <= end)]

    def thin(self, seconds: float, metres: float) -> "Segment":
        """Drop frames, so that those that remain are at least about this many seconds and metres apart."""
        kept = [0]
        last = len(self.frames) - 1
        while kept[-1] < last:
            later = np.searchsorted(self.times, self.times[kept[-1]] + 0.9 * seconds)
            farther = np.searchsorted(self.distances, self.distances[kept[-1]] + 0.9 * metres)
            kept.append(int(np.clip(max(later, farther), kept[-1] + 1, last)))
        return self[np.array(kept)]

    def curvatures(self, distances: np.ndarray, span: float = 1.0) -> np.ndarray:
        """The mean curvature over `span` metres around each distance."""
        starts = (distances - span / 2).clip(self.distances[0], self.distances[-1])
        ends = (distances + span / 2).clip(self.distances[0], self.distances[-1])
        turns = np.interp(ends, self.distances, self.headings) - np.interp(starts, self.distances, self.headings)
        return turns / np.maximum(ends - starts, 1e-6)


def vehicle_size(height: float) -> float:
    """The size of a vehicle beside a full-size car's, judged by its camera's height in metres."""
    return min(1.0, round(2 * height, 3))


def split_into_segments(name: str, times: np.ndarray, telemetry: Telemetry, height: float) -> list[Segment]:
    """Integrate the telemetry at the frames' `times`, and cut the route wherever it has a gap or reverses.

    Distances and headings run on from one segment to the next. `height` is the camera's, in metres.
    """
    frames = np.flatnonzero(np.isfinite(times))
    times = times[frames]
    speed, yaw_rate = telemetry
    size = vehicle_size(height)
    fastest = np.percentile(speed.values, 99)
    if fastest > MAX_SPEED:
        raise BadInput(
            f"In {name} the speed reaches {fastest:,.0f} m/s. Give it in m/s, or name its unit: speed (km/h)"
        )

    moments = np.unique(np.r_[times, speed.times, yaw_rate.times].clip(times[0], times[-1]))
    moving = speed.at(moments) >= size * STANDING_SPEED  # A gyro's drift must not turn a car that stands.
    distances = np.interp(times, moments, _integrate(speed.at(moments) * moving, moments))
    headings = np.interp(times, moments, _integrate(yaw_rate.at(moments) * moving, moments))
    speeds = speed.at(times)
    usable = speed.covers(times) & yaw_rate.covers(times) & (speeds > -size * STANDING_SPEED)
    is_gap = (np.diff(times) > longest_frame_interval(times)) | (np.diff(distances) > size * MAX_FRAME_SPACING)
    broken = ~usable[1:] | ~usable[:-1] | is_gap
    whole = Segment(frames, times, distances, headings, speeds)
    segments = []
    for run in np.split(np.arange(len(times)), np.flatnonzero(broken) + 1):
        has_moved = np.diff(distances[run], prepend=-np.inf) > 1e-4
        segment = whole[run[has_moved]]
        if segment.length >= size * MIN_SEGMENT_METRES:
            segments.append(segment)
    if not segments:
        raise BadInput(
            f"In {name} the car never goes {size * MIN_SEGMENT_METRES:.2g} m forward without a gap in the recording."
        )
    curvatures = np.concatenate([segment.curvatures(segment.distances, size) for segment in segments])
    sharpest = np.percentile(np.abs(curvatures), 90)
    if sharpest * height > MAX_CURVATURE_TIMES_HEIGHT:
        raise BadInput(
            f"In {name} the car often turns on a radius of {1 / sharpest:.2g} m. "
            "Give curvature in 1/m and yaw_rate in rad/s, or name the unit: yaw_rate (deg/s)"
        )
    return segments


def checksum_route(segments: Sequence[Segment]) -> int:
    facts = []
    for segment in segments:
        total_turn = np.abs(np.diff(segment.headings)).sum()
        facts.append((segment.frames[0], segment.frames[-1], segment.length, 10 * total_turn))
    return zlib.crc32(np.round(facts).astype(np.int64).tobytes())


def _integrate(rates: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The cumulative integral by the trapezoidal rule, starting from 0."""
    return np.r_[0, np.cumsum((rates[1:] + rates[:-1]) / 2 * np.diff(times))]


def require_coverage(name: str, times: np.ndarray, signal: Signal) -> None:
    times = times[np.isfinite(times)]
    slack = max(signal.max_interval, 0.02 * (times[-1] - times[0]))
    if signal.times[0] > times[0] + slack or signal.times[-1] < times[-1] - slack:
        raise BadInput(
            f"The telemetry of {name} does not cover its video: it runs from {signal.times[0]:,.1f} s to "
            f"{signal.times[-1]:,.1f} s, and the frames from {times[0]:,.1f} s to {times[-1]:,.1f} s. "
            "Check the times and time_offset, or cut the video."
        )
    share = signal.covers(times).mean()
    if share < 0.5:
        raise BadInput(f"The telemetry of {name} does not cover its video: gaps leave only {share:.0%} of the frames.")
