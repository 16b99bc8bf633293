"""The car's speed and yaw rate, read from a table or derived from a GPS track."""

import datetime
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import ParseError

import defusedxml.ElementTree
import numpy as np

from optomotor.data.drives.tables import MAX_FILE_BYTES, read_table
from optomotor.errors import BadInput

EARTH_RADIUS = 6_371_000.0
STANDING_SPEED = 0.3
"""Below this many metres a second, a full-size car counts as standing still."""
MAX_SLOW_CURVATURE = 10.0
"""A slow car's curvature is not believed if it is sharper than this. A model car's is."""
GPS_STANDING_SPEED = 1.5
"""The same limit for a GPS track. The position of a parked receiver wanders this fast."""


class Signal(NamedTuple):
    """Samples of one quantity, in order of time."""

    times: np.ndarray
    values: np.ndarray

    @staticmethod
    def of(times: np.ndarray, values: np.ndarray, name: str) -> "Signal":
        """Build a signal, dropping empty samples and averaging those that have the same time."""
        known = np.isfinite(times) & np.isfinite(values)
        moments, group = np.unique(times[known], return_inverse=True)
        if len(moments) < 2:
            raise BadInput(f"There are fewer than two values of {name} at different times.")
        return Signal(moments, np.bincount(group, values[known]) / np.bincount(group))

    @property
    def max_interval(self) -> float:
        """Samples that are more seconds apart than this have a gap between them."""
        return max(1.0, 3.5 * float(np.median(np.diff(self.times))))

    def covers(self, times: np.ndarray) -> np.ndarray:
        """Whether each time lies between two samples with no gap between them, or else close to a sample."""
        index = np.searchsorted(self.times, times).clip(1, len(self.times) - 1)
        before, after = self.times[index - 1], self.times[index]
        between = (after - before <= self.max_interval) & (before <= times) & (times <= after)
        to_nearest = np.minimum(np.abs(times - before), np.abs(times - after))
        return between | (to_nearest <= 0.3 * self.max_interval)

    def at(self, times: np.ndarray) -> np.ndarray:
        return np.interp(times, self.times, self.values)


class Telemetry(NamedTuple):
    speed: Signal
    yaw_rate: Signal
    """The yaw rate is in radians a second, and a left turn is positive."""


def longest_frame_interval(times: np.ndarray) -> float:
    """Frames that are more seconds apart than this have a gap between them."""
    return max(0.2, 2.5 * float(np.median(np.diff(times)))) + 1e-6


def read_telemetry_table(path: Path) -> Telemetry:
    """Read telemetry from a table. Times of day, and Unix times in a table of positions, are shifted to start at 0."""
    columns, by_clock = read_table(path)
    times = columns["time"]
    has_turns = "speed" in columns and bool(columns.keys() & {"yaw_rate", "curvature"})
    first = float(np.nanmin(times, initial=np.inf))
    if (by_clock and first > 60) or (first > 1e6 and not has_turns):
        times = times - first
    if not has_turns:
        if columns.keys() >= {"latitude", "longitude"}:
            return _derive_from_positions(path, times, columns["latitude"], columns["longitude"])
        raise BadInput(
            f"{path} has the columns {', '.join(columns)}. "
            "It needs time and speed with curvature or yaw_rate, or else time, latitude and longitude."
        )
    speed = Signal.of(times, columns["speed"], f"speed in {path}")
    if "yaw_rate" in columns and (np.isfinite(columns["yaw_rate"]).any() or "curvature" not in columns):
        return Telemetry(speed, Signal.of(times, columns["yaw_rate"], f"yaw_rate in {path}"))
    speeds = speed.at(times)
    is_undefined = (np.abs(speeds) < STANDING_SPEED) & ~(np.abs(columns["curvature"]) < MAX_SLOW_CURVATURE)
    yaw_rates = np.where(is_undefined, 0, columns["curvature"] * speeds)
    return Telemetry(speed, Signal.of(times, yaw_rates, f"curvature in {path}"))


def read_gpx(path: Path) -> tuple[Telemetry, float]:
    """Read a GPX track, with times counted from its first point. Also returns the Unix time of that point."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES / 1e6:.0f} MB")
        points = defusedxml.ElementTree.fromstring(path.read_bytes().lstrip()).iterfind(".//{*}trkpt")
        rows = [
            (seconds_since_1970(time), float(point.attrib["lat"]), float(point.attrib["lon"]))
            for point in points
            if (time := point.findtext("{*}time", "").strip())
        ]
    except (OSError, ParseError, ValueError, LookupError) as error:
        raise BadInput(f"{path} cannot be read as GPX ({error}).") from None
    if not rows:
        raise BadInput(f"{path} has no track points with a time. A planned route has none: export the recorded track.")
    times, latitudes, longitudes = np.array(rows).T
    return _derive_from_positions(path, times - times.min(), latitudes, longitudes), float(times.min())


def seconds_since_1970(text: str) -> float:
    moment = datetime.datetime.fromisoformat(text.upper())
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


def _derive_from_positions(path: Path, times: np.ndarray, latitudes: np.ndarray, longitudes: np.ndarray) -> Telemetry:
    """Derive speed and yaw rate from GPS positions.

    Curvature is a second derivative, so the positions go through a smoothing spline, which is stiffer for noisier ones.
    """
    from scipy.interpolate import make_smoothing_spline

    if (np.abs(latitudes) > 90).any() or (np.abs(longitudes) > 360).any():
        raise BadInput(f"{path} has places that are not on the Earth. Give latitude and longitude in decimal degrees.")
    has_fix = np.isfinite(latitudes + longitudes) & ((latitudes != 0) | (longitudes != 0))  # 0, 0 means no fix.
    times = np.where(has_fix, times, np.nan)
    north, east = (Signal.of(times, np.radians(x), f"place in {path}") for x in (latitudes, longitudes))
    eastward = np.r_[0, np.cumsum(np.diff(np.unwrap(east.values)) * np.cos(north.values[1:]))]
    positions = EARTH_RADIUS * np.stack([eastward, north.values - north.values[0]], 1)
    moments, speeds, yaw_rates = [], [], []
    gaps = np.flatnonzero(np.diff(north.times) > north.max_interval)
    for run in np.split(np.arange(len(positions)), gaps + 1):
        if len(run) < 6:
            continue
        run_times = north.times[run]
        # Fourth differences of white noise have 70 times its variance, and a median size of 0.6745 deviations.
        noise = np.median(np.abs(np.diff(positions[run], 4, axis=0))) / 0.6745 / 70**0.5
        stiffness = np.clip(0.6 + noise, 0.6, 2.5) ** 4 / np.median(np.diff(run_times))
        splines = [make_smoothing_spline(run_times, x, lam=stiffness) for x in positions[run].T]
        fine_times = np.linspace(run_times[0], run_times[-1], 2 + int(10 * (run_times[-1] - run_times[0])))
        dx, dy = (spline(fine_times, nu=1) for spline in splines)
        ddx, ddy = (spline(fine_times, nu=2) for spline in splines)
        speed = np.hypot(dx, dy)
        moments.append(fine_times)
        speeds.append(np.where(speed < GPS_STANDING_SPEED, 0.0, speed))
        yaw_rates.append((dx * ddy - dy * ddx) / np.maximum(speed, GPS_STANDING_SPEED) ** 2)
    if not moments:
        raise BadInput(f"{path} has fewer than 6 places in a row, which is too few to tell the curvature from.")
    all_times = np.concatenate(moments)
    return Telemetry(Signal(all_times, np.concatenate(speeds)), Signal(all_times, np.concatenate(yaw_rates)))
