"""Fit a request to a set of images: algorithm, settings, image size, encoder, splits and budget."""

import dataclasses
import functools
import math
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from optomotor import settings
from optomotor.data import splits
from optomotor.data.collection import NO_LABEL, Collection, Split
from optomotor.data.dataset import Dataset, Part, decoded
from optomotor.data.pictures import Frame
from optomotor.errors import BadInput, suggest
from optomotor.machine import require_memory
from optomotor.nets import resnet
from optomotor.nets.stack import LARGEST_SIDE, Stack
from optomotor.perception.algorithms import ALGORITHMS
from optomotor.perception.course import Brief, Learner, batches
from optomotor.runs import borrowing
from optomotor.runs.config import Config
from optomotor.runs.folder import Folder, damaged_if_unreadable, read_json
from optomotor.runs.training import Plan, with_budget
from optomotor.runs.vision.job import VisionJob
from optomotor.runs.vision.results import concluded
from optomotor.settings import setting

USUAL_VALIDATION = 0.1


@dataclasses.dataclass(frozen=True)
class Framing:
    size: tuple[int, ...] = setting(
        None, "The height and width that images are brought to, or one side for both.", 1, LARGEST_SIDE
    )
    colours: Literal["grey", "rgb"] = setting(None, "What the network sees.")


def learner_class(algo: str) -> Any:
    return pkgutil.resolve_name(ALGORITHMS[algo][0])


def planned(config: Config, found: Collection, module: Any, resumed: Folder | None, say: Callable[[str], None]) -> Plan:
    config = dataclasses.replace(config, algo=_fitting_algorithm(config, found))
    algo, seed = str(config.algo), config.seed
    cls, metric = learner_class(algo), ALGORITHMS[algo][1]
    known = [name for each in (cls, Framing, splits.Splitting) for name in settings.declared(each)]
    settings.refuse_unknown([*config.settings, *(f"env.{key}" for key in config.env)], known, algo)
    splitting = settings.build(splits.Splitting, config.settings)
    splitting = settings.with_defaults(splitting, validation=USUAL_VALIDATION if splitting.holdout else 0.0)
    if config.target is not None and not 0 <= config.target <= 1:
        raise BadInput(f"{metric} is a number from 0 to 1, so the target cannot be {config.target:g}.")
    if config.encoder and "finetune" not in settings.declared(cls):
        raise BadInput(f"{algo} learns an encoder of its own. These can start from one: cnn, mlp, faster-rcnn.")

    count = np.count_nonzero(found.splits == Split.TRAIN) or len(found.names)
    framing = settings.build(Framing, config.settings)
    if framing.size is not None and len(framing.size) not in (1, 2):
        raise BadInput("size is one side, or a height and a width, as in --set size=96,128.")
    brief = Brief(found, int(count), bool(config.encoder), framing.size, config.steps, config.epochs, config.minutes)
    learner: Learner = settings.build(cls, config.settings).fitted(brief)
    frame, encoder = _frame_and_encoder(config, framing, learner, brief, module, resumed)
    say(f"Reading {len(found.names):,} images at {frame[0]}×{frame[1]}")
    data, memory = _dataset(found, frame, metric, splitting, seed, resumed and read_json(resumed.splits), resumed)
    for name, reason in memory["skipped"].items():
        say(f"Skipped {name}: {reason}.")
    if config.target is not None and not len(data.validation):
        raise BadInput("A target is checked on validation images, and there are none. Raise validation, or add images.")

    course = learner.course(data, encoder, np.random.default_rng([seed, 0]))
    usual = sum(stage.steps for stage in course.stages)
    each_epoch = batches(len(data.train.labelled if algo in ("cnn", "mlp") else data.train), learner.batch_size)
    steps = max(round(config.epochs * each_epoch), 1) if config.epochs else config.steps
    parts = (learner, Framing(frame[:2], "rgb" if frame[2] == 3 else "grey"), splitting)
    chosen = {name: value for part in parts for name, value in settings.values_of(part).items()}
    config = with_budget(dataclasses.replace(config, steps=steps, epochs=None, settings=chosen), usual)
    job = VisionJob(course, data, metric, learner.batch_size, seed)
    values = sum(map(math.prod, job.network.encoder.shapes))
    require_memory(8 * values * min(learner.batch_size, len(data.train)), "batch_size, size")
    return Plan(config, job, usual, functools.partial(concluded, job, each_epoch, memory["skipped"]), memory)


def _fitting_algorithm(config: Config, found: Collection) -> str:
    """The first that fits is the default."""
    metric = "map50" if found.boxes else "accuracy" if found.classes else "mse"
    fitting = [name for each in dict.fromkeys((metric, "mse")) for name in ALGORITHMS if ALGORITHMS[name][1] == each]
    if config.algo and config.algo not in fitting:
        has = {"map50": "boxes", "accuracy": "a class each", "mse": "no labels"}[metric]
        raise BadInput(
            f"{config.algo} cannot learn {config.task}: its images have {has}. These can: {', '.join(fitting)}."
        )
    algo = config.algo or fitting[0]
    if ALGORITHMS[algo][1] == "accuracy" and len(found.classes) < 2:
        raise BadInput(
            f"{config.task} has only one class, '{found.classes[0]}'. Give a folder for each of two or more, "
            "or learn features without labels: --algo autoencoder."
        )
    return algo


def _frame_and_encoder(
    config: Config, framing: Framing, learner: Learner, brief: Brief, module: Any, resumed: Folder | None
) -> tuple[Frame, Stack | None]:
    detects = config.algo == "faster-rcnn"
    source = getattr(learner, "pretrained", resnet.NONE)
    encoder = borrowing.kept_in(resumed, module) if config.encoder or source != resnet.NONE else None
    if config.encoder and not encoder:
        encoder = borrowing.lent_by(config.encoder, module)
    height, width, channels = learner.frame(brief)
    if encoder and not detects:
        height, width = encoder.shape[:2]
    if framing.size:
        height, width = framing.size[0], framing.size[-1]
    channels = {"grey": 1, "rgb": 3}.get(framing.colours, channels)
    frame = height, width, encoder.shape[2] if encoder else 3 if source != resnet.NONE else channels
    if not encoder and source != resnet.NONE:
        encoder = resnet.pretrained(source, frame)
    if config.encoder and not encoder:
        if detects:
            raise BadInput(
                "A detector reads several of its backbone's layers, so its encoder must be a run, not a module."
            )
        encoder = borrowing.from_module(module, frame)
    if encoder and detects and not (encoder := encoder[: encoder.stage_ends[-1]]).weighted:
        raise BadInput(f"A detector needs a convolutional encoder, and {config.encoder} has only dense layers.")
    return frame, encoder and encoder.resized(frame)


def _dataset(
    found: Collection,
    frame: Frame,
    metric: str,
    asked: splits.Splitting,
    seed: int,
    memory: Any,
    resumed: Folder | None,
) -> tuple[Dataset, dict[str, Any]]:
    """Also what splits.json is to hold."""
    if memory and resumed:
        with damaged_if_unreadable(resumed.splits):
            given = _recalled(found, memory, resumed.path)
            ids = np.flatnonzero(given != splits.UNUSED)
            found = found if metric == "mse" else found.relabelled(tuple(memory["classes"]), ids)
        store, skipped = decoded(found, frame, ids, metric == "map50")
        for index, reason in skipped.items():
            raise BadInput(f"{found.names[index]} is part of the run and can no longer be read: {reason}.")
    else:
        store, skipped = decoded(found, frame, np.arange(len(found.names)), metric == "map50")
        given = splits.made_splits(found, store, ~np.isin(np.arange(len(store)), list(skipped)), asked, seed)
        memory = {
            "root": found.origin and str(found.origin),
            "classes": found.classes,
            "skipped": {found.names[index]: reason for index, reason in skipped.items()},
            **splits.remembered(found, given),
        }
    train, validation, test = (
        Part(found, store, ids := np.flatnonzero(given == each), found.labels[ids]) for each in Split
    )
    if metric == "accuracy":
        taught = {found.classes[label] for label in np.unique(train.labels) if label != NO_LABEL}
        for name in sorted({found.classes[label] for label in np.r_[validation.labels, test.labels]} - taught):
            raise BadInput(f"The class '{name}' has images to be scored but none to train on.{suggest(name, taught)}")
        train = dataclasses.replace(train, labels=splits.kept_labels(train.labels, asked.labels, seed))
    return Dataset(train, validation, test, found.classes), memory


def _recalled(found: Collection, memory: dict[str, Any], run: Path) -> np.ndarray:
    given = splits.recalled(found, memory)
    if given is None:
        raise BadInput(f"These are not the images that {run} was trained on, and it can resume on no others.")
    if gone := sorted({name for split in Split for name in memory[split.name.lower()]} - set(found.names)):
        raise BadInput(f"{len(gone):,} of the run's images are gone, such as {gone[0]}. Put them back, or train anew.")
    return given
