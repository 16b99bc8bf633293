"""Which kind of task a TASK is, and which algorithms there are for each kind."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

from optomotor.control.algorithms import ALGORITHMS as ACTING
from optomotor.errors import BadInput, suggest
from optomotor.perception.algorithms import ALGORITHMS as SEEING
from optomotor.worlds import tasks
from optomotor.worlds.builtin import WORLDS

ARRAYS = "python:arrays"
BUILT_IN_IMAGES = ("shapes", "shapes-boxes")


def is_images(task: Any) -> bool:
    """A world's name wins over a folder of that name, which can still be given as ./name."""
    if not isinstance(task, str):
        return isinstance(task, os.PathLike | tuple | list | Mapping) or hasattr(task, "__array__")
    if task.lower() in WORLDS or task in gym.registry or task.endswith(".py") or not task:
        return False
    return task.lower() in BUILT_IN_IMAGES or os.path.exists(os.path.expanduser(task))  # noqa: PTH110, PTH111


def task_name(task: Any) -> str:
    if isinstance(task, os.PathLike):
        return str(Path(task))
    return ARRAYS if not isinstance(task, str) and is_images(task) else tasks.task_name(task)


def known_algorithm(name: str) -> str:
    known = [*ACTING, *SEEING]
    if name.lower() not in known:
        raise BadInput(f"There is no algorithm '{name}'.{suggest(name, known)} Choose from: {', '.join(known)}.")
    return name.lower()


def sees(algo: str | None) -> bool:
    return algo in SEEING


def metric_of(algo: str | None) -> str:
    return SEEING[algo][1] if algo in SEEING else "return"
