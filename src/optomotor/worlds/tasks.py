"""From a TASK, as the user names it, to a source of copies."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
import sys
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

from optomotor.cluster import Cluster, Parcel
from optomotor.errors import BadInput, require_extra, suggest
from optomotor.settings import setting
from optomotor.worlds.builtin import WORLDS, make_world
from optomotor.worlds.interface import Source
from optomotor.worlds.patience import Patience
from optomotor.worlds.simulator import Simulator

Task = Any
"""A name, or in Python an environment, a `World`, or a class or function that makes one."""

EXTRAS = {"box2d": ("Box2D", "box2d"), "mujoco": ("mujoco", "mujoco")}
"""For a part of Gymnasium: the module that it needs, and our extra that installs it."""


@dataclasses.dataclass(frozen=True)
class Hosting:
    max_steps: int | None = setting(None, "The time limit of an episode, where the task's own won't do.", 1, 10**8)
    single: bool | None = setting(None, "Never make a second copy of the environment. copies=1 implies it.")
    processes: int | None = setting(None, "Processes that step a Gymnasium environment's copies.", 1, 256)
    patience: float | None = setting(None, "Seconds after which a Gymnasium environment counts as hung.", 0.1, 10**7)


def task_name(task: Task) -> str:
    if isinstance(task, str):
        return task
    return f"python:{getattr(task, '__name__', type(task).__name__)}"


def is_users_code(name: str) -> bool:
    """Whether opening this task would import something that the name chooses."""
    return ":" in name and not name.startswith("gymnax:")


def open_source(task: Task, options: Mapping[str, Any], hosting: Hosting, cluster: Cluster | None = None) -> Source:
    """`options` go to the task's constructor."""
    name = task_name(task)
    if isinstance(task, str) and ":" not in task and (game := _atari_spec(task)):
        from optomotor.worlds.atari import AtariSource

        if cluster:
            raise BadInput(f"{name} is stepped by ALE's own threads, which --ray cannot share out. A sweep of it can.")
        return AtariSource(game, options, hosting.max_steps)
    try:
        recipe = _recipe(task, dict(options))
        made = recipe() if recipe else task
    except BadInput:
        raise
    except Exception as error:
        given = f" with {', '.join(f'env.{key}' for key in options)}" if options else ""
        raise BadInput.caused_by(f"{name} cannot be made{given}", error) from error

    if isinstance(made, gym.Env):
        make = None if hosting.single else recipe
        filmed = recipe and dataclasses.replace(recipe, filmed=True)
        far = (cluster, _carried(name, make)) if cluster else None
        patience = Patience(hosting.patience)
        try:
            return Simulator(name, made, make, filmed, patience, hosting.max_steps, hosting.processes, not recipe, far)
        except BaseException:
            patience.close()
            raise

    from optomotor.worlds.compiled import CompiledSource
    from optomotor.worlds.world import World

    if isinstance(made, World):
        return CompiledSource(name, made, hosting.max_steps, cluster and (_carried(name, recipe), cluster))
    raise BadInput(
        f"{name} gives a {type(made).__name__}. It must give one gymnasium.Env (Optomotor makes "
        "the copies itself, so not a vector environment) or an optomotor.World."
    )


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Makes one copy, here or in a worker."""

    factory: Callable[..., Any]
    options: dict[str, Any]
    filmed: bool = False

    def __call__(self) -> Any:
        factory = self.factory.load() if isinstance(self.factory, Named) else self.factory
        if not self.filmed:
            return factory(**self.options)
        try:
            inspect.signature(factory).bind_partial(render_mode="rgb_array")
        except TypeError:
            return factory(**self.options)
        return factory(**{**self.options, "render_mode": "rgb_array"})


@dataclasses.dataclass(frozen=True)
class Named:
    """A class or function in a user's file."""

    file: Path
    name: str

    def __call__(self, **options: Any) -> Any:
        return self.load()(**options)

    def load(self) -> Any:
        module = _module(self.file, self.file.stat().st_mtime_ns)
        if not hasattr(module, self.name):
            public = [name for name in vars(module) if not name.startswith("_")]
            raise BadInput(f"{self.file} defines no '{self.name}'.{suggest(self.name, public)}")
        found = getattr(module, self.name)
        return found if callable(found) else lambda: found


@dataclasses.dataclass(frozen=True)
class Carried:
    """A `Named` with its file and the Python files beside it, for a machine that lacks them."""

    files: Parcel
    file: str
    name: str

    @staticmethod
    def of(named: Named) -> "Carried":
        return Carried(Parcel.of(named.file.parent, named.file.parent.glob("*.py")), named.file.name, named.name)

    def __call__(self, **options: Any) -> Any:
        return Named(self.files.unpacked() / self.file, self.name)(**options)


def portable(task: Task) -> Task:
    """The task in a form that another machine can open."""
    recipe = _recipe(task, {}) if isinstance(task, str) and ".py:" in task else None
    return Carried.of(recipe.factory) if recipe and isinstance(recipe.factory, Named) else task


def _carried(name: str, recipe: Recipe | None) -> Recipe:
    if recipe is None:
        raise BadInput(f"--ray makes copies of {name} on other machines, and only one copy of it can exist.")
    return Recipe(Carried.of(recipe.factory), recipe.options) if isinstance(recipe.factory, Named) else recipe


@functools.cache
def _module(file: Path, version: int) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"optomotor_task_{zlib.crc32(bytes(file))}", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # For the files beside it.
    spec.loader.exec_module(module)
    return module


def _recipe(task: Task, options: dict[str, Any]) -> Recipe | None:
    if not isinstance(task, str):
        if options and not callable(task):
            raise BadInput("env.* settings go to a constructor: give the class or a function, not an instance.")
        return Recipe(task, options) if callable(task) else None
    if task.lower() in WORLDS:
        return Recipe(functools.partial(make_world, task.lower(), options), {})
    if task.startswith("gymnax:"):
        require_extra(task, "gymnax", "gymnax")
        from optomotor.worlds.from_gymnax import GymnaxWorld

        return Recipe(functools.partial(GymnaxWorld, task.removeprefix("gymnax:"), options), {})
    file, _, name = task.rpartition(":")
    if task.endswith(".py"):
        raise BadInput(f"Say which class or function of the file makes the environment: {task}:Name")
    if file.endswith(".py"):
        if not (path := Path(file).expanduser()).is_file():
            raise BadInput(f"There is no file {file}. Give its path from the current folder.")
        return Recipe(Named(path.resolve(), name), options)
    return Recipe(functools.partial(_registered, file, _spec(file, name)), options)


def _atari_spec(name: str) -> gym.envs.registration.EnvSpec | None:
    if name.upper().startswith("ALE/") or "NoFrameskip" in name:
        require_extra(name, "atari", "ale_py")
        importlib.import_module("ale_py")  # It registers the games.
        return _spec("", name)
    return None


def _registered(module: str, spec: gym.envs.registration.EnvSpec, **options: Any) -> gym.Env[Any, Any]:
    if module:
        importlib.import_module(module)
    return gym.make(dataclasses.replace(spec, disable_env_checker=True), **options)


def _spec(module: str, name: str) -> gym.envs.registration.EnvSpec:
    if module:
        if "" not in sys.path:
            sys.path.append("")  # As under `python`, a module in the current folder is found.
        importlib.import_module(module)
    spec = gym.registry.get(name)
    if spec is None:
        raise BadInput(
            f"There is no task, file or folder '{name}'.{suggest(name, [*WORLDS, 'shapes', *gym.registry])} "
            "'optomotor list' shows the tasks; your own is my_file.py:Name or my_module:Id-v0."
        )
    for part, (needed, extra) in EXTRAS.items():
        if str(spec.entry_point).startswith(f"gymnasium.envs.{part}"):
            require_extra(name, extra, needed)
    return spec
