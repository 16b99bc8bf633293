"""Loads a pretrained network as a `Sequential` that takes bytes and gives one vector of features."""

import json
import re

import numpy as np
import safetensors
import safetensors.numpy

from optomotor.errors import BadInput
from optomotor.jsontypes import Json
from optomotor.nets.backbones import efficientnet, mobilenet, resnet, vit
from optomotor.nets.backbones.sources import fetch_files
from optomotor.nets.backbones.state_dict import Family, StateDict
from optomotor.nets.sequential import Sequential

FAMILIES = (resnet.RESNET, mobilenet.MOBILENET, efficientnet.EFFICIENTNET, vit.DINOV2, vit.VIT)
SUPPORTED = "ResNet, MobileNetV4 (conv), EfficientNet (B0 to B8), ViT or DINOv2"
USUAL_FRAME = (224, 224, 3)


def load_backbone(source: str, setting: str = "pretrained") -> Sequential:
    """`source` is a safetensors file, a folder that holds one, or a name on the hub. `resize` gives it any frame."""
    files = fetch_files(source, setting)
    try:
        config = json.loads(files.config.read_text("utf-8")) if files.config else {}
        state = StateDict(safetensors.numpy.load_file(files.weights))
        return _build_backbone(state, config)
    except (OSError, LookupError, ValueError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        reason = f"it has no weight {error}" if isinstance(error, KeyError) else str(error)
        raise BadInput(f"{source} is not a {SUPPORTED} in safetensors, with timm's names ({reason}).") from None


def _build_backbone(state: StateDict, config: Json) -> Sequential:
    family = _find_family(state, config.get("architecture"))
    layers, weights = zip(*family.build(state), strict=True)
    if state.unread:
        raise ValueError(f"it has {len(state.unread)} weights that would not be used, such as {min(state.unread)}")
    usual_mean, usual_std = family.standardisation
    preprocessing = config.get("pretrained_cfg", {})
    mean = 255 * np.array(preprocessing.get("mean", usual_mean))
    std = 255 * np.array(preprocessing.get("std", usual_std))
    backbone = Sequential.scaling(USUAL_FRAME, mean, std) + Sequential(weights, layers, USUAL_FRAME)
    if not backbone.weights_fit:
        raise ValueError("the shapes of its weights do not fit together")
    return backbone.as_pretrained()


def _find_family(state: StateDict, architecture: str | None) -> Family:
    for family in FAMILIES:
        if re.fullmatch(family.architectures, architecture) if architecture else family.telltale in state:
            return family
    raise ValueError(f"it is a {architecture}" if architecture else "its weights have other names")
