"""The lines of `predict` as a CSV table."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from optomotor.data import live
from optomotor.errors import BadInput
from optomotor.jsontypes import Json
from optomotor.training.folder import atomic_write

FIRST_COLUMNS = ("file", "frame", "seconds")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_table(
    lines: Iterable[Json], path: Path, columns: Sequence[str], make_row: Callable[[Json], Sequence[object]]
) -> Iterator[Json]:
    """Pass the lines on, and write a row for each. `make_row` gives the `columns` that hold the model's answer."""
    _refuse_other_table(path)
    source = ""
    # The byte order mark is how Excel knows UTF-8.
    with (
        atomic_write(path) as partial,
        partial.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
        live.ending_normally(lambda: live.is_live(source)) as stops,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_as_text, [*FIRST_COLUMNS, *columns, "error"]))
        for line in lines:
            source = line["file"]
            answers = [None] * len(columns) if "error" in line else make_row(line)
            cells = [*map(line.get, FIRST_COLUMNS), *answers, line.get("error")]
            writer.writerow(map(_as_text, cells))
            yield line
    if stops:
        raise stops[0]


def _as_text(value: object) -> object:
    """A spreadsheet would run a name that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value


def _refuse_other_table(path: Path) -> None:
    """A table of earlier predictions may be replaced, but not the user's table of labels."""
    if path.is_file() and path.stat().st_size:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            if not file.readline(100).startswith(",".join(FIRST_COLUMNS)):
                raise BadInput(f"{path} holds something other than predictions. Give --csv a new file.")
