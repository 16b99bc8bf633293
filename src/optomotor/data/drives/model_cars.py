"""Readers of DonkeyCar tubs and of the logs of Udacity's simulator. Both record the steering, but no path or camera."""

import contextlib
import csv
import datetime
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from optomotor.data.drives.footage import Stills
from optomotor.data.drives.layouts import list_entries
from optomotor.data.drives.recording import ControlLog, Recording
from optomotor.data.drives.tables import BLANK, MAX_FILE_BYTES, UNITS
from optomotor.data.pictures import UnreadableImage, load_upright
from optomotor.errors import BadInput
from optomotor.machine import parallel_map

MODEL_CAR_HEIGHT_M = 0.15
TUB_RATE = 20.0
"""DonkeyCar's default for its drive loop, in frames a second."""
UDACITY_RATE = 12.0
BELIEVABLE_INTERVALS = 0.008, 0.5
"""Stamps that are usually closer than this, or further apart, are not those of the drive."""
BREAK_SECONDS = 10.0
"""The time that is put between two sessions, whose clocks may have nothing in common."""
UDACITY_COLUMNS = ["center", "left", "right", "steering", "throttle", "brake", "speed"]
UDACITY_STAMP = re.compile(r"\d{4}(_\d\d){5}_\d{3}")


class Record(NamedTuple):
    """One frame of a log. Each number is NaN if the log does not give it."""

    number: int
    session: object
    seconds: float
    image: Path | None
    steering: float
    throttle: float
    speed: float = math.nan


def read_tub(path: Path) -> Recording:
    """Read every catalog, since the manifest of a car that lost its power may not list the last."""
    contents = list_entries(path)
    images = contents | list_entries(contents.get("images", path))
    manifest = [*_read_json_lines(contents["manifest.json"])] if "manifest.json" in contents else []
    listed = (line["deleted_indexes"] for line in manifest if line and isinstance(line.get("deleted_indexes"), list))
    deleted = {index for indexes in listed for index in indexes if isinstance(index, int)}

    lines: list[Mapping[str, Any] | None] = []
    for name, file in contents.items():
        if name.endswith(".catalog"):
            lines += _read_json_lines(file)
        elif numbered := re.fullmatch(r"record_(\d+)\.json", name):
            lines += (line and {"_index": int(numbered[1]), **line} for line in _read_json_lines(file))
    whole = [_parse_tub_line(line, images) for line in lines if line and isinstance(line.get("_index"), int)]
    # A car that was restarted may write an index again, and the new image then replaces the old one.
    records = {record.number: record for record in whole}
    kept = [records[index] for index in sorted(records.keys() - deleted)]

    left_out = {"they are marked as deleted": len(records) - len(kept), "they are damaged": len(lines) - len(whole)}
    notes = [f"Records left out, as {reason}: {count:,}." for reason, count in left_out.items() if count]
    return _make_recording(path, kept, TUB_RATE, notes)._replace(usual_height_m=MODEL_CAR_HEIGHT_M)


def read_udacity(path: Path) -> Recording:
    """The speed is in miles an hour, and the time of a frame is in the name of its file."""
    contents = list_entries(path)
    images = contents | list_entries(contents.get("img", path))
    file = contents["driving_log.csv"]
    records: list[Record] = []
    for image, (steering, throttle, brake, speed) in _read_udacity_rows(file):
        stamp = UDACITY_STAMP.search(image)
        taken = math.nan
        with contextlib.suppress(ValueError):
            taken = datetime.datetime.strptime(f"{stamp and stamp[0]}Z", "%Y_%m_%d_%H_%M_%S_%f%z").timestamp()
        metres_a_second = speed * UNITS["speed"]["mph"]
        found = _find_image(image, images)
        records.append(
            Record(len(records), None, taken, found, steering, throttle - np.nan_to_num(brake), metres_a_second)
        )
    if all(math.isfinite(record.seconds) for record in records):
        in_order = sorted(records, key=lambda record: record.seconds)  # A spreadsheet may have sorted the rows.
        records = [record._replace(number=index) for index, record in enumerate(in_order)]
    return _make_recording(path, records, UDACITY_RATE, [])


def _read_udacity_rows(file: Path) -> Iterator[tuple[str, list[float]]]:
    """Yield the centre image and the four numbers of each row. A header may give the columns another order."""
    header = UDACITY_COLUMNS
    lines = _read_text(file).lower().splitlines()
    for number, line in enumerate(lines, 1):
        separator = next((mark for mark in ";\t|" if line.count(mark) >= 4), ",")
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
            if not re.search(r"\.(jpe?g|png)", line):  # It is a header, a title or an empty row.
                header = cells if {"center", *UDACITY_COLUMNS[3:]} <= set(cells) else header
            elif len(cells) >= len(header) and not any(cells[len(header) :]):
                row = dict(zip(header, cells, strict=False))
                yield row["center"], [_parse_cell(row[name]) for name in UDACITY_COLUMNS[3:]]
            elif number < len(lines):  # The simulator may have been closed in the middle of the last line.
                raise ValueError(
                    f"it has {len(cells)} cells for the columns {', '.join(header)}. "
                    "With decimal commas, save it with semicolons between the cells"
                )
        except (ValueError, csv.Error) as error:
            raise BadInput(f"Line {number} of {file} cannot be read: {str(error)[:300]}.") from None


def _parse_cell(cell: str) -> float:
    return math.nan if BLANK.fullmatch(cell) else _to_number(float(cell.replace(",", ".").replace("−", "-")))


def _parse_tub_line(line: Mapping[str, Any], images: Mapping[str, Path]) -> Record:
    """While the autopilot drove, the car followed its values, and not the user's."""
    mode = line.get("user/mode")
    steering = line.get("pilot/angle" if mode in ("local", "local_angle") else "user/angle")
    throttle = line.get("pilot/throttle" if mode == "local" else "user/throttle")
    seconds = _to_number(line.get("_timestamp_ms", line.get("milliseconds"))) / 1000
    image = _find_image(str(line.get("cam/image_array")), images)
    return Record(line["_index"], line.get("_session_id"), seconds, image, _to_number(steering), _to_number(throttle))


def _make_recording(path: Path, records: Sequence[Record], usual_rate: float, notes: list[str]) -> Recording:
    sizes = list(parallel_map(_image_size, (record.image for record in records)))
    readable = [size for size in sizes if size]
    if len(readable) < 2:
        raise BadInput(f"{path} has {len(records):,} records, and {len(readable)} with an image that can be read.")
    if len(set(readable)) > 1:
        found = " and ".join(f"{columns}×{rows}" for columns, rows in sorted(set(readable))[:3])
        raise BadInput(f"The frames of {path} differ in size: {found}. Keep each camera's in a folder of its own.")
    if len(readable) < len(records):
        notes.append(f"Records left out, as their images are missing or damaged: {len(records) - len(readable):,}.")
    records = [record for record, size in zip(records, sizes, strict=True) if size]
    times, guessed_rate = _make_times(records, usual_rate)
    steering, throttle, speed = np.array([(each.steering, each.throttle, each.speed) for each in records]).T
    controls = ControlLog(steering, throttle, speed if np.isfinite(speed).any() else None)
    footage = Stills([record.image for record in records if record.image])
    return Recording(footage, times, None, notes=notes, guessed_fps=guessed_rate, controls=controls)


def _make_times(records: Sequence[Record], usual_rate: float) -> tuple[np.ndarray, float | None]:
    """Give times that rise, with a break between sessions. Also gives the rate, if that had to be assumed."""
    intervals = np.diff([record.seconds for record in records])
    shortest, longest = BELIEVABLE_INTERVALS
    guessed_rate = None
    if np.mean((shortest < intervals) & (intervals < longest)) < 0.5:
        guessed_rate = usual_rate
        intervals = np.diff([record.number for record in records]) / usual_rate
    is_new_session = [before.session != after.session for before, after in itertools.pairwise(records)]
    is_unbroken = (intervals >= 0) & (intervals < BREAK_SECONDS) & ~np.array(is_new_session)
    return np.r_[0, np.cumsum(np.where(is_unbroken, np.maximum(intervals, 0.001), BREAK_SECONDS))], guessed_rate


def _find_image(recorded: str, images: Mapping[str, Path]) -> Path | None:
    """Only the name counts, since the path is that on the machine that recorded."""
    return images.get(PureWindowsPath(recorded).name.lower())


def _image_size(path: Path | None) -> tuple[int, int] | None:
    with contextlib.suppress(UnreadableImage):
        return load_upright(path).size if path else None
    return None


def _to_number(value: object) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = float(value)  # type: ignore[arg-type]
        return number if math.isfinite(number) else math.nan
    return math.nan


def _read_json_lines(path: Path) -> Iterator[Mapping[str, Any] | None]:
    """Yield each line's object, or None for a line that holds none. A cut in power leaves runs of NUL bytes."""
    text = _read_text(path)
    for line in [text] if path.name.lower().startswith("record_") else re.split(r"[\n\0]+", text):
        if line.strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError):
                value = None
            yield value if isinstance(value, dict) else None


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"{path} is over {MAX_FILE_BYTES / 1e6:.0f} MB, which is the limit for a log.")
        return path.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error}.") from None
