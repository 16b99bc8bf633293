"""The `pretrained` setting, and the files that it names: on this machine, or on the Hugging Face hub."""

import re
from pathlib import Path
from typing import NamedTuple

from optomotor.errors import BadInput

NONE = "none"
ANY = "true"
"""The setting's value that leaves the choice of backbone to the algorithm."""
HELP = "A timm backbone to start from: NAME[@REVISION] on the Hugging Face hub, a safetensors file, or none."

RESNET_18 = "timm/resnet18.a1_in1k"
MOBILENET = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
DINOV2_SMALL = "timm/vit_small_patch14_dinov2.lvd142m"
DINOV2_BASE = "timm/vit_base_patch14_dinov2.lvd142m"
REVISIONS = {
    RESNET_18: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet34.a1_in1k": "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    MOBILENET: "331fb803779522b685cf942e15f914fb6741c1eb",
    DINOV2_SMALL: "4610ca143709d58a633b6397a74412c2c3842454",
    DINOV2_BASE: "4685c99dabffe5affac90bd99dbffd25801ae58d",
}
"""The defaults were measured with these commits, which are pinned because a model's main branch may change."""

WEIGHTS, CONFIG = "model.safetensors", "config.json"
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w.-]+)?")
WEIGHT_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


class ModelFiles(NamedTuple):
    weights: Path
    config: Path | None


def resolve_source(asked: str | None, by_default: bool, has_encoder: bool) -> str:
    """Turn the `pretrained` setting into a file, a name on the hub, `ANY` or `NONE`.

    `by_default` stands in for a setting that was not given. `has_encoder` says that the run was given --encoder.
    """
    asked = str(by_default) if asked is None else asked
    source = {ANY: ANY, "false": NONE, "none": NONE, "": NONE}.get(asked.lower(), asked)
    if has_encoder and source != NONE:
        raise BadInput("Start from either another run or pretrained, not both.")
    return source


def fetch_files(source: str, setting: str) -> ModelFiles:
    """Find a model's files, and download them if need be. A name with no owner is one of timm's.

    `setting` is the one that named it, for messages.
    """
    path = Path(source).expanduser()
    if path.exists():
        weights = path / WEIGHTS if path.is_dir() else path
        config = weights.with_name(CONFIG)
        return ModelFiles(weights, config if weights.name == WEIGHTS and config.is_file() else None)
    if not HUB_NAME.fullmatch(source) or source.endswith(WEIGHT_FILE_SUFFIXES):
        raise BadInput(
            f"There is no file {source}. {setting} takes a safetensors file, a name such as {MOBILENET}, or none."
        )
    name, _, revision = source.partition("@")
    name = name if "/" in name else f"timm/{name}"
    pinned = revision or REVISIONS.get(name)
    return ModelFiles(_download(name, WEIGHTS, pinned, setting), _download(name, CONFIG, pinned, setting))


def _download(name: str, file: str, revision: str | None, setting: str) -> Path:
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:
        raise BadInput(
            f"{name} cannot be downloaded from the Hugging Face hub ({type(error).__name__}). Check the name. "
            f"Without a network, copy {WEIGHTS} and {CONFIG} from https://huggingface.co/{name} into one folder and "
            f"pass --set {setting}=FOLDER, or train without it: --set {setting}=none."
        ) from error
