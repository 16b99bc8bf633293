"""Run folders of earlier releases, brought to today's names as they are read. The files themselves never change.

Up to 0.3.0 a run did not record its kind of task, and the arrays of its checkpoint had other names. A safetensors file
with today's names says `"layout": 2` in its header.
"""

import re
from collections.abc import Mapping

import numpy as np

from optomotor.jsontypes import Json

LAYOUT = 2

KIND_OF_ALGORITHM = {
    **dict.fromkeys(("cnn", "mlp", "sdae"), "classification"),
    **dict.fromkeys(("autoencoder", "pca"), "reconstruction"),
    "faster-rcnn": "detection",
}
KIND_OF_MODEL = {
    **dict.fromkeys(("table", "policy"), "control"),
    **{"classifier": "classification", "autoencoder": "reconstruction", "detector": "detection"},
}
KIND_OF_SWEEP = {"world": "control", "drive": "driving", "images": "classification"}
"""A sweep uses its kind only to find and send its data, which all the kinds for images do alike."""

RENAMES = (
    (r"\bproposing\b", "rpn_head"),
    (r"\banchor_outputs\b", "rpn_outputs"),
    (r"\bjudging\b", "box_head"),
    (r"\brefinement\b", "box_regression"),
    (r"^learner\.network\.", "learner.online."),
    (r"^learner\.units\.", "learner.popart."),
    (r"^learner\.brake$", "learner.kl_scale"),
    (r"^(learner\..*)\.vector$", r"\1.params"),
    (r"^(learner\..*)\.moments\.", r"\1.opt_state."),
    (r"^(learner(?:\.whole|\.coders\.\d+)?)\.weights\.", r"\1.params."),
)
IMAGE_OPTIMISER = re.compile(r"(learner(?:\.whole|\.coders\.\d+)?)\.(count|means|squares)(\.\d+)?")
OPTAX_NAMES = {"count": "count", "means": "mu", "squares": "nu"}
OPTAX_STATES = ("adam.inner_state", "muon.inner_state", "gentle.inner_state.0", "relative.inner_state.0")


def kind_of_config(algo: object, settings: Mapping[str, object]) -> str:
    """Of the runs that trained a policy, only one on a drive held out a share of its data."""
    return KIND_OF_ALGORITHM.get(str(algo), "driving" if "holdout" in settings else "control")


def upgrade_settings(algo: object, settings: Json) -> Json:
    """Write out what a run did before there was a setting for it. A run's config has every setting of its day."""
    if algo == "cnn" and {"pretrained", "finetune", "layers", "size"} <= settings.keys():
        return {"head": "linear", "resize": "stretch", **settings}
    if algo == "faster-rcnn" and {"pretrained", "finetune", "layers", "size"} <= settings.keys():
        return {"context": "none", "tile_scale": 0.0, "refine": False, "crop": settings["size"], **settings}
    if {"holdout", "validation", "rows", "columns"} <= settings.keys():
        ideal_car = {"delay": 0.0, "delay_spread": 0.0, "steering_error": 0.0}
        return {"blocks": 1, "lane": 1.0, "refine": False, **ideal_car, **settings}
    return settings


def upgrade_header(header: Json) -> Json:
    if "kind" in header:
        header["task_kind"] = "driving" if "driver" in header else KIND_OF_MODEL[header["kind"]]
    if "stacks" in header:
        header["stacks"] = {_rename(name): layers for name, layers in header["stacks"].items()}
    return header


def upgrade_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    upgraded = {}
    for name, array in arrays.items():
        if match := IMAGE_OPTIMISER.fullmatch(name):
            # Which rule a weight has is not known here, so its moments are offered to each, and one takes them.
            owner, moment, index = match.groups("")
            for state in OPTAX_STATES:
                new_name = f"{owner}.opt_state.inner_states.{state}.{OPTAX_NAMES[moment]}{index}"
                upgraded[new_name] = array.astype(np.int32) if moment == "count" else array
        else:
            upgraded[_rename(name)] = array
    return upgraded


def _rename(name: str) -> str:
    for old, new in RENAMES:
        name = re.sub(old, new, name)
    return name
