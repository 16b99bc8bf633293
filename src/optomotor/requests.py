"""From the arguments of `train`, `resume` or `sweep` to a task, a config and a plan."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from optomotor import registry, user_algorithms
from optomotor.errors import BadInput, require_extra
from optomotor.tasks.kind import AnyKind, Task, TrainRequest
from optomotor.tasks.loading import kind_of_model
from optomotor.tasks.recognition import find_kind, require_fitting_algorithm
from optomotor.training.config import Config
from optomotor.training.folder import RunFolder
from optomotor.user_algorithms import AlgorithmArgument, UserAlgorithms

if TYPE_CHECKING:
    from optomotor.training.plan import Plan


def as_task(argument: object) -> Task | None:
    """Call this on a verb's TASK argument and on nothing else, since code that it names may now be imported."""
    return argument if argument is None or isinstance(argument, Task) else Task(argument, from_caller=True)


def parse_request(
    task: Task | None,
    algo: AlgorithmArgument,
    config_file: str | os.PathLike[str] | None,
    encoder: object,
    settings: Mapping[str, object],
    tensorboard: bool,
    budget: Mapping[str, object],
    init: str | os.PathLike[str] | None = None,
) -> tuple[Task, Config]:
    """`budget` holds the seed too. Its `epochs` is a budget where the kind counts them, and elsewhere a setting."""
    config = Config.read(Path(config_file).expanduser()) if config_file else Config()
    if task is None and not config.task:
        raise BadInput("Name a task, as in: optomotor train vacuum. 'optomotor list' shows them.")
    algo = algo or config.algo
    name = user_algorithms.algorithm_name(algo) if algo else None
    named = task or Task(config.task)
    kind = find_kind(named, user_algorithms.kinds_of(name))
    if task is None:
        saved = kind.saved_task(config)
        task = named if saved == named else saved  # `named` keeps the files that recognising it has read.

    settings, budget = dict(settings), dict(budget)
    if kind.counts_epochs:
        budget["epochs"] = settings.pop("epochs", budget["epochs"])
    elif budget["epochs"] is not None:
        settings["epochs"] = budget.pop("epochs")
    config = dataclasses.replace(config, kind=None)
    config = config.override(settings, task=kind.task_name(task), algo=name, encoder=_encoder_name(encoder), **budget)
    config = config.override(init=str(Path(init).expanduser().absolute()) if init else None)
    return task, with_tensorboard(config, tensorboard)


def plan_run(
    task: Task,
    config: Config,
    algorithms: UserAlgorithms,
    encoder: object = None,
    resumed: RunFolder | None = None,
    ray: str | None = None,
    quiet: bool = False,
) -> contextlib.AbstractContextManager["Plan"]:
    """A resumed run has its kind already. A new one gets the kind of its task, and by default that kind's algorithm."""
    allowed = user_algorithms.kinds_of(config.algo)
    kind = registry.get_kind(config.kind) if config.kind else find_kind(task, allowed)
    require_fitting_algorithm(kind, task, config.algo, allowed)
    if ray is not None and not kind.uses_cluster:
        raise BadInput(f"--ray shares out a sweep, or a world's copies. One run on {config.task} stays on one machine.")
    if config.epochs and not kind.counts_epochs:
        raise BadInput(f"{config.task} is not a set of images, so its budget is in steps or minutes, not epochs.")
    if config.init and not resumed:
        _require_fitting_start(kind, config)
    user_algorithms.require_named(config.algo, algorithms)
    algo = config.algo or registry.algorithms_for(kind.name)[0]
    fitted = dataclasses.replace(config, kind=kind.name, algo=algo)
    algorithm = functools.partial(user_algorithms.load, algo, algorithms)
    return kind.plan(TrainRequest(task, fitted, algorithm, module_of(encoder), resumed, ray, quiet, bool(config.algo)))


def module_of(encoder: object) -> object:
    """Give the user's own module, or None if `encoder` is the path of a run."""
    return None if isinstance(encoder, str | os.PathLike) else encoder


def with_tensorboard(config: Config, tensorboard: bool) -> Config:
    config = config.override(tensorboard=tensorboard or None)
    if config.tensorboard:
        require_extra("--tensorboard", "tensorboard", "tensorboardX")
    return config


def _require_fitting_start(kind: AnyKind, config: Config) -> None:
    if config.encoder:
        raise BadInput("Start from either --init or --encoder, not both.")
    if not kind.takes_init:
        raise BadInput(f"--init does not yet take a run on {kind.subject}. To reuse an encoder, give --encoder.")
    start = kind_of_model(RunFolder(str(config.init)))
    if start is not kind:
        raise BadInput(f"{config.init} is a run on {start.subject}, and these are {kind.subject}. Try --encoder.")


def _encoder_name(encoder: object) -> str | None:
    if isinstance(encoder, str | os.PathLike):
        return str(Path(encoder).expanduser().absolute()) if encoder else None
    return None if encoder is None else f"python:{type(encoder).__name__}"
