"""A control run from end to end: fit the settings to the task, train, score, film and report."""

import dataclasses
import json
import math
import time
from typing import Any

import psutil

from optomotor import settings
from optomotor.control.algorithms import learner_class, require_fit
from optomotor.control.learner import Learner
from optomotor.errors import BadInput
from optomotor.nets.network import Architecture
from optomotor.nets.table import Table
from optomotor.runs.config import Config
from optomotor.runs.control_job import REPORT_SECONDS, USUAL_EPISODES, ControlJob, summary
from optomotor.runs.folder import Folder, write_text
from optomotor.runs.loop import Loop, budget_of
from optomotor.runs.model import save_policy
from optomotor.runs.progress import Progress
from optomotor.settings import setting
from optomotor.worlds.interface import CannotRender, Seeds, Source, Stream
from optomotor.worlds.tasks import Hosting

PATIENCE = 10
"""With a target and no budget, a run may take this many times its usual steps."""


@dataclasses.dataclass(frozen=True)
class Closing:
    episodes: int | None = setting(None, "Episodes for the final score: 100, or fewer if they are slow.", 1, 10**6)
    video: bool = setting(True, "Film the policy for the report.")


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


def train_and_report(loop: Loop, job: ControlJob, folder: Folder, quiet: bool, extra: dict[str, Any]) -> dict[str, Any]:
    config = loop.config
    with Progress(f"{config.algo} on {config.task}, in {folder.path}", job.metric, quiet) as display:
        if not job.record.exact:
            display.say(f"{config.task} cannot be replayed, so this resume is not exact: new episodes begin.")
        loop.run(folder, display)
    closing = settings.build(Closing, config.settings)
    policy, scored = _score(loop, job, closing)
    save_policy(folder.model, policy)
    if isinstance(policy, Table):
        legend = {"actions": job.source.action_names, "map": job.source.map and job.source.map._asdict()}
        write_text(folder.legend, json.dumps(legend))
    result = {
        **identity(config, folder, job.source),
        "steps": job.steps,
        "seconds": None,
        **extra,
        **({"exact": job.record.exact} if extra else {}),
        **_target(loop),
        **scored,
        **_film(folder, job, policy, closing, scored["episode_length"], 1.3 + 0.01 * loop.seconds),
    }
    result["seconds"] = round(loop.seconds, 3)
    write_text(folder.result, json.dumps(result, indent=1) + "\n")

    from optomotor.runs.report import write_report

    write_report(folder.report, [folder])
    return result


def identity(config: Config, folder: Folder, source: Source) -> dict[str, Any]:
    named = {"task": source.name, "algo": config.algo, "seed": config.seed, "run": str(folder.path)}
    return {**named, "conditions": source.notes} if source.notes else named


def _score(loop: Loop, job: ControlJob, closing: Closing) -> tuple[Any, dict[str, Any]]:
    training = loop.ledger.seconds - loop.ledger.check_seconds
    episode_seconds = job.episode_length * training / job.steps
    seconds, start = max(4.0, 0.5 * training), time.perf_counter()
    if loop.config.minutes:
        seconds = max(min(seconds, 60 * loop.config.minutes - loop.seconds - REPORT_SECONDS), 0.5)
    policy, step = job.chosen(seconds / 2 if loop.config.minutes else math.inf, episode_seconds)
    seeds, seconds = Seeds.of(job.seed, Stream.SCORING), seconds - (time.perf_counter() - start)
    if closing.episodes:
        episodes = job.scorer.play(policy, seeds, 0, closing.episodes)
    else:
        episodes = job.scorer.play_within(policy, seeds, USUAL_EPISODES, seconds, episode_seconds)
    return policy, {"model_steps": step, **summary(episodes)}


def _target(loop: Loop) -> dict[str, Any]:
    seconds = loop.ledger.seconds_to_target
    if loop.config.target is None:
        return {}
    return {"reached": seconds is not None, "seconds_to_target": seconds and round(seconds, 3)}


def _film(
    folder: Folder, job: ControlJob, policy: Any, closing: Closing, length: float, seconds: float
) -> dict[str, str]:
    """A clip of one episode, with steps skipped so that it is drawn in about `seconds`."""
    if not closing.video:
        return {"no_video": "The setting video is false."}
    from optomotor.runs.video import record

    frames = min(seconds * (250 if job.source.compiled else 100), 1000)
    try:
        record(folder.clip, job.source, policy, job.seed, math.ceil(length / frames), seconds)
    except CannotRender as error:
        return {"no_video": str(error)}
    return {}
