"""Opening a task for a verb, and closing it afterwards. JAX is imported once the task is known to be good."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optomotor import settings
from optomotor.control.algorithms import DEFAULT
from optomotor.errors import BadInput
from optomotor.runs import kinds
from optomotor.runs.config import Config
from optomotor.runs.folder import Folder, read_json
from optomotor.runs.progress import say
from optomotor.worlds.interface import Source
from optomotor.worlds.tasks import Hosting, Task, is_users_code, open_source

if TYPE_CHECKING:
    from optomotor.data.collection import Collection
    from optomotor.runs.training import Plan


def saved_task(config: Config, folder: Folder | None = None) -> str:
    """Images are looked for where the run found them, and then from the current folder."""
    task = str(config.task)
    if task == kinds.ARRAYS:
        raise BadInput("The run's images were arrays, which it does not keep. Pass them again as the task.")
    if folder and kinds.sees(config.algo):
        root = (read_json(folder.splits) or {}).get("root")
        for place in (root, task):
            if isinstance(place, str) and kinds.is_images(place):
                return place
        raise BadInput(f"The run's images are no longer at {root or task}. Name their new place as TASK.")
    if is_users_code(task) and not kinds.is_images(task):
        raise BadInput(
            f"The task {task} is code, and a run folder or config never runs code by itself. "
            "If you trust it, name it again as TASK."
        )
    return task


@contextlib.contextmanager
def planned(
    task: Task, images: bool, config: Config, module: Any, resumed: Folder | None, quiet: bool
) -> Iterator["Plan"]:
    if images:
        with _images(task) as found:
            from optomotor.runs.vision import planning

            yield planning.planned(config, found, module, resumed, functools.partial(say, quiet=quiet))
    else:
        with world(task, config) as source:
            from optomotor.runs import control_planning

            yield control_planning.planned(
                dataclasses.replace(config, algo=config.algo or DEFAULT), source, module, resumed
            )


@contextlib.contextmanager
def world(task: Task, config: Config) -> Iterator[Source]:
    hosting = settings.with_defaults(
        settings.build(Hosting, config.settings), single=config.settings.get("copies") == 1
    )
    with contextlib.closing(open_source(task, config.env, hosting)) as source:
        from optomotor.compiling import persistent_cache

        with persistent_cache():
            yield source


@contextlib.contextmanager
def model_in_world(
    folder: Folder, task: Task, seed: int | None, changes: Mapping[str, Any] | None, module: Any
) -> Iterator[tuple[Config, Any, Source]]:
    config = folder.read_config()
    if task is not None and kinds.task_name(task) != config.task and not is_users_code(str(config.task)):
        config = dataclasses.replace(config, env={})  # Those were for another constructor.
    settings.refuse_unknown(Config().overridden(changes).settings, settings.declared(Hosting), "Scoring")
    config = config.overridden(changes, seed=seed)
    with world(saved_task(config) if task is None else task, config) as source:
        from optomotor.runs.control_job import require_same_spaces
        from optomotor.runs.model import load_model, spaces_as_json

        policy = load_model(folder.model, module)
        require_same_spaces(source, spaces_as_json(policy.spaces))
        yield config, policy, source


@contextlib.contextmanager
def model_and_images(folder: Folder, task: Task, module: Any) -> Iterator[tuple[Any, "Collection"]]:
    with _images(saved_task(folder.read_config(), folder) if task is None else task) as found:
        from optomotor.runs.model import load_model

        yield load_model(folder.model, module), found


@contextlib.contextmanager
def _images(task: Task) -> Iterator["Collection"]:
    from optomotor.data.finding import collect

    found = collect(str(Path(task)) if isinstance(task, os.PathLike) else task)

    from optomotor.compiling import persistent_cache

    with persistent_cache():
        yield found
