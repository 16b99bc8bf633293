"""Fit a request to its task: settings, budget and memory. All is checked before anything is written."""

import dataclasses
from typing import Any

import psutil

from optomotor import settings
from optomotor.control.algorithms import learner_class, require_fit
from optomotor.control.learner import Learner
from optomotor.errors import BadInput
from optomotor.nets.network import Architecture
from optomotor.runs.config import Config
from optomotor.runs.control_job import ControlJob
from optomotor.runs.loop import Loop, budget_of
from optomotor.runs.training import Closing
from optomotor.worlds.interface import Source
from optomotor.worlds.tasks import Hosting

PATIENCE = 10
"""With a target and no budget, a run may take this many times its usual steps."""


def fitted(config: Config, source: Source) -> tuple[Config, Learner]:
    """The config with every default written out, so that it repeats the run in any later release."""
    algo = str(config.algo)
    cls = learner_class(algo)
    known = [name for each in (cls, Hosting, Closing) for name in settings.declared(each)]
    settings.refuse_unknown(config.settings, known, algo)
    require_fit(algo, source.name, source.spaces)
    learner = settings.build(cls, config.settings)
    if source.single and (learner := settings.with_defaults(learner, copies=1)).copies > 1:
        raise BadInput(f"Only one copy of {source.name} can exist, so copies must be 1, not {learner.copies}.")
    learner = learner.fitted(source)
    _require_memory(learner, source)

    hosting = dataclasses.replace(settings.build(Hosting, config.settings), single=source.single)
    parts = (learner, hosting, settings.build(Closing, config.settings))
    chosen = {name: value for part in parts for name, value in settings.values_of(part).items()}
    steps = config.steps if config.steps or config.minutes else usual_steps(config, learner, source)
    return dataclasses.replace(config, steps=steps, settings=chosen), learner


def usual_steps(config: Config, learner: Learner, source: Source) -> int:
    return learner.usual_steps(source) * (1 if config.target is None else PATIENCE)


def extended(saved: Config, loop: Loop, job: ControlJob, new_budget: bool, new_target: bool) -> Config:
    """The config for a restored run, given what `resume` was asked to change."""
    config, ledger = loop.config, loop.ledger
    if config.steps and config.steps != saved.steps and config.steps <= job.steps:
        raise BadInput(f"--steps is the run's new total, and it has made {job.steps:,} already. Give more.")
    if config.minutes and config.minutes != saved.minutes and 60 * config.minutes <= ledger.seconds:
        raise BadInput(
            f"--minutes is the run's new total, and it has had {ledger.seconds / 60:.2g} already. Give more."
        )
    if ledger.reached and not new_target and budget_of(config) != budget_of(saved):
        return dataclasses.replace(config, target=None)
    if ledger.spent and not new_budget and config.target != saved.target:
        return dataclasses.replace(config, steps=job.steps + usual_steps(config, job.learner, job.source), minutes=None)
    return config


def _require_memory(learner: Any, source: Source) -> None:
    weights = Architecture(getattr(learner, "hidden", ()), "relu").dense_weights(source.spaces)
    needed, free = learner.memory(source) + 64 * weights, psutil.virtual_memory().available
    if needed > free:
        sizes = [n for n in ("replay", "copies", "horizon", "hidden") if n in settings.declared(learner)]
        raise BadInput(
            f"These settings need about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. "
            f"Lower one of: {', '.join(sizes)}."
        )
