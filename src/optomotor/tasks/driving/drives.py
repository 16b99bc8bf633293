"""From a TASK to drives: one folder or video, a folder of them, several with commas between, or `road`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from optomotor import settings
from optomotor.data.drives.layouts import drive_paths
from optomotor.errors import BadInput
from optomotor.tasks.kind import Task

if TYPE_CHECKING:
    from optomotor.data.drives.drive import Drive
    from optomotor.tasks.driving.simulator.road import Road

ROAD = "road"


def is_road(task: object) -> bool:
    return isinstance(task, str) and task.lower() == ROAD


def open_drives(
    task: Task, options: Mapping[str, object], refine: bool = True, checked: bool = True
) -> "Road | list[Drive]":
    """`options` are the env.* settings. See `read_drive` for the rest."""
    if is_road(task.given):
        from optomotor.tasks.driving.simulator.road import Road

        return settings.build_env(Road, options, ROAD)

    from optomotor.data.drives.camera import Calibration
    from optomotor.data.drives.reading import read_drive

    if not (paths := task.read(drive_paths)):
        raise BadInput(f"There is no drive at {task.given}. A drive is a video, a folder with one, or a DonkeyCar tub.")
    given = settings.build_env(Calibration, options, "A drive")
    return [read_drive(path, given, refine, checked) for path in paths]
