"""Columns of numbers from a table as spreadsheets and loggers save it."""

import csv
import math
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optomotor.errors import BadInput

LARGEST_FILE = 500_000_000
HEADER_WITHIN = 100
"""Rows."""
NAMES = {
    "time": ("time", "t", "timestamp", "seconds", "date time", "datetime", "utc"),
    "speed": ("speed", "velocity"),
    "curvature": ("curvature",),
    "yaw_rate": ("yaw rate", "yawrate"),
    "latitude": ("latitude", "lat"),
    "longitude": ("longitude", "lon", "lng", "long"),
}
DEGREE = math.pi / 180
ANGLES = {"": 1.0, "deg": 1.0, "degrees": 1.0, "°": 1.0}
UNITS: Mapping[str, Mapping[str, float]] = {
    "time": {"": 1, "s": 1, "sec": 1, "seconds": 1, "utc": 1, "ms": 1e-3},
    "speed": {"": 1, "m/s": 1, "ms": 1, "mps": 1, "mph": 0.44704} | dict.fromkeys(("km/h", "kmh", "kph"), 1 / 3.6),
    "curvature": {"": 1, "1/m": 1, "1m": 1, "m-1": 1, "m^-1": 1, "1/km": 1e-3},
    "yaw_rate": {"": 1.0, "rad/s": 1, "rads": 1} | dict.fromkeys(("deg/s", "degs", "°/s", "dps"), DEGREE),
    "latitude": ANGLES,
    "longitude": ANGLES,
}
BLANK = re.compile(r"|-|[-+]?inf|nan|n/?a|null|none|#.*")
"""Also a spreadsheet's errors, such as a curvature that was divided by a speed of 0."""
CLOCK = re.compile(r"(?:(\d{1,2}):)?(\d{1,2}):(\d\d(?:[.,]\d+)?)\s*(?:([ap])\.?m)?")
DAY = 86_400
FIRST_DAY = 30_000
"""A spreadsheet counts days from 1900. Times past this that all lie within 1 of each other are such dates."""


class Table(NamedTuple):
    columns: dict[str, np.ndarray]
    """In seconds, metres and radians, or degrees for a place. NaN is an empty cell."""
    by_clock: bool
    """The times were spelt as hours, minutes and seconds."""


def read_table(path: Path) -> Table:
    """The columns that `NAMES` knows, under the first row that names a time and one more."""
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise BadInput(f"{path} is over {LARGEST_FILE / 1e6:.0f} MB, which is the limit for telemetry.")
        lines = unicodedata.normalize("NFKC", path.read_text("utf-8-sig", "replace")).casefold().splitlines()
        start, separator, header = _header(path, lines)
        rows = [(n, row) for n, row in enumerate(csv.reader(lines[start + 1 :], delimiter=separator), start + 2)]
    except (OSError, csv.Error) as error:
        raise BadInput(f"{path} cannot be read: {error}.") from None
    rows = [(n, row) for n, row in rows if "".join(row).strip() and not row[0].startswith("# ")]
    if not rows:
        raise BadInput(f"{path} has no rows under its header.")
    for number, row in rows:
        if "".join(row[len(header) :]).strip():
            raise BadInput(
                f"Line {number} of {path} has {len(row)} cells under {len(header)} names. "
                "With decimal commas, save it with semicolons between the cells."
            )
    columns, by_clock = {}, False
    for place, named in enumerate(map(_named, header)):
        if not named:
            continue
        name, unit = named
        if name in columns:
            raise BadInput(f"{path} has two columns for {name}. Keep one.")
        if unit not in UNITS[name]:
            raise BadInput(f"In {path}, {name} is in '{unit}'. Give one of: {', '.join(filter(None, UNITS[name]))}.")
        cells = [(n, row[place].strip() if place < len(row) else "") for n, row in rows]
        if name == "time" and any(":" in cell for _, cell in cells):
            columns[name], by_clock = _clock_times(path, cells), True
        else:
            columns[name] = _numbers(path, name, cells) * UNITS[name][unit]
    known = columns["time"][np.isfinite(columns["time"])]
    if not by_clock and len(known) and known.min() > FIRST_DAY and np.ptp(known) < 1:
        columns["time"], by_clock = columns["time"] * DAY, True
    return Table(columns, by_clock)


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:HEADER_WITHIN]):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator), [])
            names = {named[0] for named in map(_named, cells) if named}
            if "time" in names and len(names) > 1:
                return number, separator, cells
    raise BadInput(
        f"{path} has no header that names time and speed, or time, latitude and longitude. "
        "Save it as CSV in UTF-8, with a header such as: time,speed,curvature"
    )


def _named(cell: str) -> tuple[str, str] | None:
    """The column and the unit of a header such as `Speed (km/h)` or `yaw_rate_dps`."""
    words, *bracketed = re.split(r"[(\[]", cell, maxsplit=1)
    words = " ".join(re.sub(r"^[#\s]+|[_\"'-]", " ", words).split())
    for name, spellings in NAMES.items():
        for spelling in spellings:
            after = words.removeprefix(f"{spelling} ").replace(" ", "")
            if words == spelling:
                return name, re.sub(r"[\s)\]]", "", "".join(bracketed)).replace("−", "-")
            if words.startswith(f"{spelling} ") and after in UNITS[name]:
                return name, after
    return None


def _numbers(path: Path, name: str, cells: list[tuple[int, str]]) -> np.ndarray:
    """Where a column has both marks, the last in a cell is the decimal one, and the other parts thousands."""
    both = next((cell for _, cell in cells if "," in cell and "." in cell), "")
    marked = [next((cell for _, cell in cells if mark in cell), "") for mark in ",."]
    if all(marked) and not both:
        raise BadInput(f"In {path}, {name} has both '{marked[0][:20]}' and '{marked[1][:20]}'. Use one decimal mark.")
    dotted = both.rfind(".") > both.rfind(",")
    spelling = str.maketrans(
        {"−": "-", " ": "", "'": "", ",": "" if dotted else ".", ".": "." if dotted or not both else ""}
    )
    values = np.full(len(cells), np.nan)
    for row, (number, cell) in enumerate(cells):
        if not BLANK.fullmatch(cell):
            try:
                values[row] = float(cell.translate(spelling))
            except ValueError:
                raise BadInput(f"On line {number} of {path}, {name} is '{cell[:40]}', which is no number.") from None
    return np.where(np.isfinite(values), values, np.nan)


def _clock_times(path: Path, cells: list[tuple[int, str]]) -> np.ndarray:
    """Seconds of the day, counted on past midnight. So it does not matter how a date is spelt."""
    times = np.full(len(cells), np.nan)
    for row, (number, cell) in enumerate(cells):
        if not BLANK.fullmatch(cell):
            if not (found := CLOCK.search(cell)):
                raise BadInput(f"On line {number} of {path}, time is '{cell[:40]}', which is no time of day.")
            hours = int(found[1] or 0)
            hours = hours % 12 + 12 * (found[4] == "p") if found[4] else hours
            times[row] = 3600 * hours + 60 * int(found[2]) + float(found[3].replace(",", "."))
    known = np.isfinite(times)
    times[known] = np.unwrap(times[known], period=DAY)
    return times
