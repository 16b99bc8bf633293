"""Fit a request to a set of images: the settings, the image size, the encoder, the splits and the budget."""

import dataclasses
import functools
import math
from typing import NamedTuple, cast

import numpy as np

from optomotor import registry, settings
from optomotor.algorithms.stages import ImageAlgorithm, ImageNetwork, TaskInfo, batches_per_epoch
from optomotor.data.image_set import ImageSet, Split
from optomotor.data.pictures import ImageShape, PixelRange
from optomotor.data.splits import SplitSettings
from optomotor.errors import BadInput
from optomotor.machine import require_memory
from optomotor.nets.backbones import sources
from optomotor.nets.backbones.loading import load_backbone
from optomotor.nets.sequential import Sequential
from optomotor.tasks import pretrained
from optomotor.tasks.images import datasets, provenance
from optomotor.tasks.images.job import ImageJob
from optomotor.tasks.images.objective import AnyObjective
from optomotor.tasks.images.results import finish_run
from optomotor.tasks.images.settings import ImageSettings
from optomotor.tasks.kind import TrainRequest
from optomotor.tasks.loading import load_network
from optomotor.training.folder import RunFolder
from optomotor.training.plan import Plan, with_budget

USUAL_VALIDATION = 0.1
NOT_CLASSES = {"images", "img", "imgs", "masks", "labels", "annotations", "ann"}


class Fit(NamedTuple):
    """An algorithm with its defaults filled in, and what it will be given."""

    algorithm: ImageAlgorithm
    frame: ImageShape
    keeps_aspect: bool
    encoder: Sequential | None
    encoder_frame: ImageShape | None
    """The size of image that the encoder had in its own run."""


def make_plan(objective: AnyObjective, request: TrainRequest, found: ImageSet) -> Plan:
    config = request.config
    _refuse_unread_labels(objective, request, found)
    objective.require_fitting_set(found, config)
    framing, splitting = _check_settings(objective, request)
    resumed = request.resumed
    if config.init and not resumed:
        objective.require_fitting_start(load_network(RunFolder(config.init), None, config.kind), found, config.init)
    if resumed and not (resumed.splits.exists() or resumed.checkpoint.exists()):
        resumed = None  # It was stopped before it chose its images.
    pixel_range = cast(PixelRange | None, framing.pixel_range) or (None if resumed else found.measure_range())
    pixels = provenance.Pixels(found.with_range(pixel_range))
    info = _describe_task(request, found, framing)

    fit = _fit(objective, request, framing, info)
    request.say(f"Reading {len(found.names):,} images at {fit.frame[0]}×{fit.frame[1]} ({found.format})")
    if resumed:
        selection = datasets.reselect(pixels, fit.frame, fit.keeps_aspect, resumed, with_classes=objective.uses_labels)
    else:
        lender = config.lender if splitting.holdout else None
        upstream = provenance.encoder_fingerprints(lender, fit.encoder_frame or fit.frame, pixels)
        selection = datasets.select(
            pixels, fit.frame, fit.keeps_aspect, upstream, splitting, config.seed, keep_splits=bool(config.init)
        )
    if objective.uses_labels and found.boxes:  # Defaults follow from the training boxes, which are only now known.
        info = info._replace(found=dataclasses.replace(found, splits=selection.splits))
        fit = _fit(objective, request, framing, info)
        pixels.keep_only(fit.frame)
        selection = selection.decoded_as(pixels, fit.frame)
    store, thumbnails = pixels.read(selection.ids, fit.frame, fit.keeps_aspect, pixel_range)
    data, label_notes = objective.prepare_labels(selection.dataset(store), splitting, config.seed)

    parts = {"train": data.train, "validation": data.validation, "test": data.test}
    summary = datasets.summarise_data(parts, [*selection.notes, *label_notes])
    for line in datasets.describe_data(summary["data"], bool(found.boxes)):
        request.say(line)
    for name, reason in selection.skipped.items():
        request.say(f"Skipped {name}: {reason}.")
    if config.target is not None and not len(data.validation):
        raise BadInput("A target is checked on validation images, and there are none. Raise validation, or add images.")

    batch_size = fit.algorithm.batch_size
    curriculum = fit.algorithm.make_curriculum(info, data, fit.encoder, np.random.default_rng([config.seed, 0]))
    usual_steps = sum(stage.steps for stage in curriculum.stages)
    if config.target is None:
        usual_steps = curriculum.usual_steps or usual_steps
    each_epoch = batches_per_epoch(curriculum.epoch_images or len(data.train), batch_size)
    steps = max(round(config.epochs * each_epoch), 1) if config.epochs else config.steps
    framing = ImageSettings(fit.frame[:2], "rgb" if fit.frame[2] == 3 else "grey", pixel_range)
    chosen = settings.values_of(fit.algorithm, framing, splitting)
    config = with_budget(dataclasses.replace(config, steps=steps, epochs=None, settings=chosen), usual_steps)
    job = ImageJob(objective, curriculum, data, batch_size, config.seed, selection.checksum(thumbnails))
    activations = sum(map(math.prod, job.network.encoder.shapes))
    require_memory(8 * activations * min(batch_size, len(data.train)), "batch_size, size")
    finish = functools.partial(finish_run, job, each_epoch, summary, selection.skipped)
    return Plan(config, job, usual_steps, finish, selection.write)


def _check_settings(objective: AnyObjective, request: TrainRequest) -> tuple[ImageSettings, SplitSettings]:
    config, kind = request.config, objective.kind
    given = [*config.settings, *(f"env.{key}" for key in config.env)]
    settings.refuse_unknown(given, settings.names_in(request.algorithm, *kind.setting_groups()), str(config.algo))
    if config.target is not None and not 0 <= config.target <= 1:
        raise BadInput(f"{kind.metric} is a number from 0 to 1, so the target cannot be {config.target:g}.")
    if config.lender and "finetune" not in settings.names_in(request.algorithm):
        others = [
            name for name in registry.ALGORITHMS if "finetune" in settings.names_in(registry.algorithm_class(name))
        ]
        raise BadInput(f"{config.algo} learns an encoder of its own. These can start from one: {', '.join(others)}.")
    framing = settings.build(ImageSettings, config.settings)
    if framing.size is not None and len(framing.size) not in (1, 2):
        raise BadInput("size is one side, or a height and a width, as in --set size=96,128.")
    if framing.pixel_range is not None and (len(framing.pixel_range) != 2 or np.diff(framing.pixel_range) <= 0):
        raise BadInput("pixel_range is the value of black and a higher one for white: --set pixel_range=0,4095.")
    splitting = settings.build(SplitSettings, config.settings)
    return framing, settings.with_defaults(splitting, validation=USUAL_VALIDATION if splitting.holdout else 0.0)


def _refuse_unread_labels(objective: AnyObjective, request: TrainRequest, found: ImageSet) -> None:
    """Annotations in a format that we do not read must not be passed over, unless the user wants no labels."""
    wants_no_labels = request.algorithm_was_named and not objective.uses_labels
    folders_are_classes = len(found.classes) > 1 and not {*map(str.lower, found.classes)} & NOT_CLASSES
    if found.unread and not (found.boxes or wants_no_labels or folders_are_classes):
        file, format_name = found.unread[0]
        raise BadInput(
            f"{file} is {format_name}, which Optomotor does not read. It reads a folder for each class, or boxes from "
            f"VOC, COCO, YOLO, Darknet, LabelMe or CVAT. To learn without labels: --algo {registry.WITHOUT_LABELS}."
        )


def _describe_task(request: TrainRequest, found: ImageSet, framing: ImageSettings) -> TaskInfo:
    config = request.config
    has_own_model = bool(request.resumed and request.resumed.model.exists())

    @functools.cache
    def load_model() -> ImageNetwork | None:
        run = request.resumed if has_own_model else config.init and RunFolder(config.init)
        return load_network(run, request.encoder_module, config.kind) if run else None

    def own_encoder() -> Sequential | None:
        """With this a run resumes even if the source of its pretrained layers is gone."""
        model = load_model() if has_own_model else None
        count = sum(layer.borrowed for layer in model.encoder.layers) if model else 0
        return model.encoder[:count] if model and count else None

    encoder = None
    if config.lender:
        encoder = own_encoder() or pretrained.load_encoder(config.lender, request.encoder_module)
    return TaskInfo(
        found,
        training=int(np.count_nonzero(found.splits == Split.TRAIN)) or len(found.names),
        has_encoder=bool(config.lender),
        size=framing.size,
        steps=config.steps,
        epochs=config.epochs,
        minutes=config.minutes,
        encoder=encoder,
        continues_model=bool(config.init),
        load_model=load_model,
        load_backbone=functools.cache(lambda source: own_encoder() or load_backbone(source)),
        load_pretrained=functools.cache(load_backbone),
    )


def _fit(objective: AnyObjective, request: TrainRequest, framing: ImageSettings, info: TaskInfo) -> Fit:
    config = request.config
    algorithm = settings.build(request.algorithm, config.settings).fit_to(info)
    chosen = settings.values_of(algorithm)
    keeps_aspect = objective.kind.keeps_aspect or chosen.get("resize") == "pad"
    has_backbone = chosen.get("pretrained", sources.NONE) != sources.NONE
    encoder = info.load_backbone(chosen["pretrained"]) if has_backbone else info.encoder

    height, width, channels = algorithm.frame(info)
    if info.encoder and not objective.kind.keeps_aspect:
        height, width = info.encoder.shape[:2]
    if framing.size:
        height, width = framing.size[0], framing.size[-1]
    if encoder:
        channels = encoder.shape[2]
    elif framing.colours:
        channels = 3 if framing.colours == "rgb" else 1
    frame = height, width, channels

    if config.lender and not encoder:
        encoder = pretrained.wrap_module(request.encoder_module, frame)
    if not encoder:
        return Fit(algorithm, frame, keeps_aspect, None, None)
    fitted = objective.adapt_encoder(encoder, frame, config.lender)
    return Fit(algorithm, frame, keeps_aspect, fitted, cast(ImageShape, encoder.shape))
