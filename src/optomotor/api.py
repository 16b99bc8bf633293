"""The verbs. The command line is a thin layer over these, with the same names.

JAX is imported only after the task is open: bad input is answered at once, and an environment's
worker processes start up while JAX loads.
"""

import builtins
import contextlib
import dataclasses
import os
import shlex
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from optomotor import settings
from optomotor.control.algorithms import ALGORITHMS, DEFAULT, known_algorithm, learner_class
from optomotor.errors import BadInput, Interrupted
from optomotor.runs.config import Config
from optomotor.runs.folder import Folder, write_text
from optomotor.worlds.builtin import WORLDS, world_class
from optomotor.worlds.interface import CannotRender, Seeds, Source, Stream
from optomotor.worlds.tasks import Hosting, Task, is_users_code, open_source, task_name

if TYPE_CHECKING:
    from optomotor.runs.model import Model

PathLike = str | os.PathLike[str]


class Run(dict[str, Any]):
    """A verb's result: the keys that `--json` prints, also as attributes. It serves as the run's path."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __fspath__(self) -> str:
        return self["run"]

    @property
    def path(self) -> Path:
        return Path(self["run"])

    @property
    def model(self) -> "Model":
        return load(self)


def train(
    task: Task = None,
    algo: str | None = None,
    *,
    out: PathLike | None = None,
    seed: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    target: float | None = None,
    config: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    quiet: bool = False,
    started: float | None = None,
    **more: Any,
) -> Run:
    """Learn `task` and leave a run folder. Settings go in `set` or as keywords, as in `gamma=0.9`.

    `started` is the `time.perf_counter()` from which seconds count, if not from this call.
    """
    started = started or time.perf_counter()
    asked = Config.read(Path(config).expanduser()) if config else Config()
    if task is None:
        if not asked.task:
            raise BadInput("Name a task, as in: optomotor train vacuum. 'optomotor list' shows them.")
        task = _saved_task(asked)
    asked = asked.overridden(
        {**(set or {}), **more},
        task=task_name(task),
        algo=algo,
        seed=seed,
        steps=steps,
        minutes=minutes,
        target=target,
    )
    asked = dataclasses.replace(asked, algo=known_algorithm(asked.algo or DEFAULT))
    if out:
        Folder(out).require_free()
    with _opened(task, asked) as source:
        from optomotor.runs import planning, training

        full, learner = planning.fitted(asked, source)
        job = training.ControlJob(source, learner, full.seed)
        folder = Folder(out) if out else Folder.unused(source.name, learner.name)
        with folder.created(full), _how_to_resume(folder, full):
            return Run(training.train_and_report(training.Loop(job, full, started), job, folder, quiet, resumed=False))


def resume(
    run: PathLike,
    task: Task = None,
    *,
    steps: int | None = None,
    minutes: float | None = None,
    target: float | None = None,
    quiet: bool = False,
    started: float | None = None,
) -> Run:
    """Carry on from the last checkpoint. A budget given here is the new total."""
    started = started or time.perf_counter()
    folder = Folder(run)
    folder.read_config()
    with folder.locked():
        saved = folder.read_config()
        asked = saved.overridden(steps=steps, minutes=minutes, target=target)
        if task is not None and not is_users_code(str(saved.task)) and task_name(task) != saved.task:
            raise BadInput(f"{folder.path} is a run on {saved.task}, and can resume on no other task.")
        with _opened(_saved_task(saved) if task is None else task, saved) as source:
            from optomotor.runs import planning, training

            full, learner = planning.fitted(asked, source)
            job = training.ControlJob(source, learner, full.seed)
            loop = training.Loop(job, full, started)
            loop.restore(folder)
            folder.read_metrics(), folder.read_result()  # Damage is found before anything changes.
            loop.config = planning.extended(saved, loop, job, bool(steps or minutes), target is not None)
            write_text(folder.config, loop.config.as_toml())
            with _how_to_resume(folder, saved):
                return Run(training.train_and_report(loop, job, folder, quiet, resumed=True))


def eval(
    run: PathLike,
    task: Task = None,
    *,
    episodes: int = 100,
    seed: int | None = None,
    deterministic: bool = True,
    set: Mapping[str, Any] | None = None,
) -> Run:
    """Score a run's model on fresh episodes of its own task, or of another with the same spaces."""
    started, folder = time.perf_counter(), Folder(run)
    with _model_in_task(folder, task, seed, set) as (config, policy, source):
        from optomotor.control.scoring import Scorer
        from optomotor.runs import training

        count = settings.build(training.Closing, {"episodes": episodes}).episodes or 100
        rng = None if deterministic else np.random.default_rng(config.seed)
        played = Scorer(source).play(policy, Seeds.of(config.seed, Stream.SCORING), 0, count, rng)
        trained = (folder.read_metrics() or [{}])[-1].get("steps", 0)
        spent = {"steps": trained, "seconds": round(time.perf_counter() - started, 3)}
        return Run(training.identity(config, folder, source), **spent, **training.summary(played))


def watch(
    run: PathLike,
    task: Task = None,
    *,
    out: PathLike | None = None,
    seed: int | None = None,
    set: Mapping[str, Any] | None = None,
) -> Path:
    """Film one whole episode into `out`, or `video.mp4` in the run folder."""
    folder = Folder(run)
    path = _output(out or folder.path / "video.mp4", ".mp4", run_must_exist=folder)
    with _model_in_task(folder, task, seed, set) as (config, policy, source):
        from optomotor.runs.video import record

        try:
            record(path, source, policy, config.seed)
        except CannotRender as error:
            raise BadInput(f"There is nothing to watch: {error}") from error
    return path


def report(*runs: PathLike, out: PathLike | None = None) -> Path:
    """Write one run's page into its folder, or a comparison of several to `comparison.html`."""
    listed = runs[0] if len(runs) == 1 and isinstance(runs[0], builtins.list | tuple) else runs
    folders = [*{Folder(run).path.resolve(): Folder(run) for run in listed}.values()]
    if not folders:
        raise BadInput("Name at least one run folder to report on.")
    path = _output(out or (folders[0].report if len(folders) == 1 else "comparison.html"), ".html", folders[0])

    from optomotor.runs.report import write_report

    write_report(path, folders)
    return path


def load(run: PathLike) -> "Model":
    """A run's model, from its folder or from `model.safetensors` alone."""
    from optomotor.runs.model import Model, load_policy

    folder = Folder(run)
    if not folder.path.is_file() and not folder.model.exists():
        folder.read_config()
    return Model(load_policy(folder.path if folder.path.is_file() else folder.model))


def list() -> dict[str, Any]:
    """The tasks, the algorithms and their settings."""
    from optomotor.runs.training import Closing

    def entry(cls: Any) -> dict[str, Any]:
        return {"about": cls.__doc__, "settings": settings.describe(cls)}

    return {
        "tasks": {name: entry(world_class(name)) for name in WORLDS},
        "gymnasium": [name for name, spec in gym.registry.items() if _is_listed(spec)],
        "algorithms": {name: entry(learner_class(name)) for name in ALGORITHMS},
        "settings": settings.describe(Hosting) + settings.describe(Closing),
    }


def _is_listed(spec: Any) -> bool:
    newest = f"{spec.name}-v{(spec.version or 0) + 1}" not in gym.registry
    return newest and isinstance(spec.entry_point, str) and not spec.namespace


def _saved_task(config: Config) -> str:
    if is_users_code(task := str(config.task)):
        raise BadInput(
            f"The task {task} is code, and a run folder or config never runs code by itself. "
            "If you trust it, name it again as TASK."
        )
    return task


@contextlib.contextmanager
def _opened(task: Task, config: Config) -> Iterator[Source]:
    hosting = settings.with_defaults(
        settings.build(Hosting, config.settings), single=config.settings.get("copies") == 1
    )
    with contextlib.closing(open_source(task, config.env, hosting)) as source:
        from optomotor.compiling import persistent_cache

        with persistent_cache():
            yield source


@contextlib.contextmanager
def _model_in_task(
    folder: Folder, task: Task, seed: int | None, changes: Mapping[str, Any] | None
) -> Iterator[tuple[Config, Any, Source]]:
    config = folder.read_config()
    if task is not None and task_name(task) != config.task and not is_users_code(str(config.task)):
        config = dataclasses.replace(config, env={})  # Those were for another constructor.
    settings.refuse_unknown(Config().overridden(changes).settings, settings.declared(Hosting), "Scoring")
    config = config.overridden(changes, seed=seed)
    with _opened(_saved_task(config) if task is None else task, config) as source:
        from optomotor.runs.control_job import require_same_spaces
        from optomotor.runs.model import load_policy, spaces_as_json

        policy = load_policy(folder.model)
        require_same_spaces(source, spaces_as_json(policy.spaces))
        yield config, policy, source


@contextlib.contextmanager
def _how_to_resume(folder: Folder, config: Config) -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        words = [
            "optomotor",
            "resume",
            str(folder.path),
            *[str(config.task)] * is_users_code(str(config.task)),
        ]
        raise Interrupted(f"{stop} Carry on with: {shlex.join(words)}") from None


def _output(out: PathLike, suffix: str, run_must_exist: Folder) -> Path:
    run_must_exist.read_config()
    path = Path(out).expanduser()
    if path.suffix.lower() != suffix or not path.parent.is_dir():
        raise BadInput(f"--out must be a {suffix} file in a folder that exists, not {path}.")
    return path
