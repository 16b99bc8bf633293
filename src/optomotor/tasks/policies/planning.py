"""Fit an algorithm to an environment: its settings, its encoder and its memory."""

import dataclasses
from typing import Any

import numpy as np

from optomotor import settings
from optomotor.algorithms.interface import Algorithm
from optomotor.envs.interface import EnvFactory
from optomotor.errors import BadInput
from optomotor.machine import require_memory
from optomotor.nets.backbones import sources
from optomotor.nets.backbones.loading import load_backbone
from optomotor.nets.network import Architecture
from optomotor.nets.pretrained import PretrainedEncoder, picture_shape
from optomotor.nets.sequential import Sequential
from optomotor.spaces import Spaces
from optomotor.tasks import pretrained
from optomotor.tasks.kind import TrainRequest
from optomotor.tasks.policies.job import PolicyJob
from optomotor.tasks.policies.model import encoder_of, restore_policy
from optomotor.tasks.policies.settings import EncoderSettings, EvaluationSettings
from optomotor.training.config import Config
from optomotor.training.folder import damaged_if_unreadable, read_arrays

BACKBONE_SIDES = (64, 128)
"""The smallest and the largest side at which a pretrained backbone sees an observation."""


def require_known_settings(request: TrainRequest, kind_settings: type) -> None:
    config = request.config
    groups = [request.algorithm, kind_settings, EvaluationSettings]
    if config.encoder or "pretrained" in config.settings:
        groups.append(EncoderSettings)
    settings.refuse_unknown(config.settings, settings.names_in(*groups), str(config.algo))


def make_job(request: TrainRequest, env: EnvFactory) -> tuple[Config, PolicyJob]:
    """Gives the config too, with the algorithm's settings written out."""
    config = request.config
    algorithm: Algorithm[Any] = settings.build(request.algorithm, config.settings)
    if env.single:
        if config.settings.get("copies") not in (None, 1):
            raise BadInput(f"Only one copy of {env.name} can exist, so copies must be 1, not {algorithm.copies}.")
        algorithm = settings.replace(algorithm, copies=1)
    algorithm = algorithm.fit_to(env)
    weights = Architecture(algorithm.hidden, "relu").dense_weights(env.spaces.features, env.spaces.actions.outputs)
    sizes = [name for name in ("replay", "copies", "horizon", "hidden") if name in settings.declared_fields(algorithm)]
    require_memory(algorithm.memory(env) + 64 * weights, ", ".join(sizes))

    tuning, encoder = settings.build(EncoderSettings, config.settings), None
    backbone = sources.resolve_source(tuning.pretrained, False, bool(config.encoder))
    if config.encoder or backbone != sources.NONE:
        backbone = sources.MOBILENET if backbone == sources.ANY else backbone
        tuning = dataclasses.replace(tuning, pretrained=None if config.encoder else backbone)
        # A user's own module has yet to learn anything.
        tuning = settings.with_defaults(tuning, finetune="none" if request.encoder_module is None else "all")
        encoder = _make_encoder(request, algorithm, env, tuning)
    groups = (algorithm, settings.build(EvaluationSettings, config.settings), tuning)
    config = dataclasses.replace(config, settings=settings.values_of(*groups))
    return config, PolicyJob(str(config.kind), env, algorithm, config.seed, encoder)


def _make_encoder(
    request: TrainRequest, algorithm: Algorithm[Any], env: EnvFactory, tuning: EncoderSettings
) -> PretrainedEncoder:
    config, module, spaces = request.config, request.encoder_module, env.spaces
    finetune = tuning.finetune
    if not algorithm.has_network:
        raise BadInput(f"{config.algo} has no network, so it takes no encoder.")
    if not spaces.images and not str(config.encoder).startswith("python:"):
        raise BadInput(f"A pretrained encoder takes images, and {env.name} shows none.")
    if not spaces.images and finetune != "all":
        raise BadInput("Your own network on vectors always learns, so finetune can only be all.")
    if spaces.images and algorithm.has_population and finetune != "none":
        raise BadInput(f"{config.algo} would need a copy of the encoder for each of its population. Set finetune=none.")
    kept = _encoder_in_own_model(request)
    if kept:
        return PretrainedEncoder.of(kept.frozen + kept.tuned, finetune)
    if tuning.pretrained:
        return PretrainedEncoder.of(_load_backbone_for(tuning.pretrained, spaces), finetune)
    encoder = pretrained.load_encoder(str(config.encoder), module)
    return PretrainedEncoder.of(encoder or pretrained.wrap_module(module, _input_shape(spaces)), finetune)


def _load_backbone_for(source: str, spaces: Spaces) -> Sequential:
    """It sees the observation at about its own size, in whole cells of the last feature map."""
    backbone = load_backbone(source)
    cell = backbone.stride
    height, width = (round(np.clip(side, *BACKBONE_SIDES) / cell) * cell for side in _input_shape(spaces)[:2])
    return backbone.resize((height, width, 3))


def _encoder_in_own_model(request: TrainRequest) -> PretrainedEncoder | None:
    """With this a run resumes even if the run that lent its encoder is gone."""
    if not request.resumed or not request.resumed.model.exists():
        return None
    arrays, header = read_arrays(request.resumed.model)
    with damaged_if_unreadable(request.resumed.model):
        return encoder_of(restore_policy(arrays, header, request.encoder_module))


def _input_shape(spaces: Spaces) -> tuple[int, ...]:
    return picture_shape(spaces.images[0])[1:] if spaces.images else (spaces.features,)
