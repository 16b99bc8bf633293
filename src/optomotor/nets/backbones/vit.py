"""The vision transformer (Dosovitskiy et al. 2021), and DINOv2 (Oquab et al. 2024), which adds LayerScale to it."""

import math

import numpy as np

from optomotor.nets.backbones.state_dict import Family, Part, StateDict, make_block
from optomotor.nets.layer import Layer

HEAD_WIDTH = 64


def build_vit(state: StateDict) -> list[Part]:
    patches = _take_patches(state)
    parts = [patches]
    for (index,) in state.list_blocks(r"blocks\.(\d+)\."):
        name = f"blocks.{index}"
        attention = [
            _take_layer_norm(state, f"{name}.norm1"),
            _take_attention(state, f"{name}.attn.qkv"),
            _take_output(state, f"{name}.attn.proj", f"{name}.ls1.gamma"),
        ]
        weight, bias = state.take_matrix(f"{name}.mlp.fc1")
        mlp = [
            _take_layer_norm(state, f"{name}.norm2"),
            (Layer("linear", len(bias), activation="gelu"), {"weight": weight, "bias": bias}),
            _take_output(state, f"{name}.mlp.fc2", f"{name}.ls2.gamma"),
        ]
        parts += [make_block(attention, keeps_shape=True), make_block(mlp, keeps_shape=True)]
    return [*parts, _take_layer_norm(state, "norm"), (Layer("summary", prefix=patches[0].prefix), {})]


def _take_patches(state: StateDict) -> Part:
    filters = np.ascontiguousarray(state.take("patch_embed.proj.weight").transpose(2, 3, 1, 0))
    patch, _, _, width = filters.shape
    prefix = np.concatenate([state.take(name)[0] for name in ("cls_token", "reg_token") if name in state])
    positions = state.take("pos_embed")[0]
    side = math.isqrt(len(positions))
    if len(positions) > side**2:  # The prefix tokens have positions of their own.
        prefix = prefix + positions[: len(prefix)]
        positions = positions[len(prefix) :]
    weights = {
        "weight": filters,
        "bias": state.take("patch_embed.proj.bias"),
        "positions": positions.reshape(side, side, width),
        "prefix": prefix,
    }
    return Layer("patches", width, patch, stride=patch, prefix=len(prefix), grid=side), weights


def _take_layer_norm(state: StateDict, name: str) -> Part:
    return Layer("layer_norm"), {"gain": state.take(f"{name}.weight"), "bias": state.take(f"{name}.bias")}


def _take_attention(state: StateDict, name: str) -> Part:
    weight, bias = state.take_matrix(name)
    width = len(weight)
    query_scale = np.repeat(np.array([HEAD_WIDTH**-0.5, 1, 1], np.float32), width)
    return Layer("attention", width // HEAD_WIDTH), {"weight": weight * query_scale, "bias": bias * query_scale}


def _take_output(state: StateDict, name: str, layer_scale: str) -> Part:
    """Give the linear layer that ends a block, with any LayerScale folded into it."""
    weight, bias = state.take_matrix(name)
    if layer_scale in state:
        gamma = state.take(layer_scale)
        weight, bias = weight * gamma, bias * gamma
    return Layer("linear", len(bias)), {"weight": weight, "bias": bias}


DINOV2 = Family(r"vit_(small|base|large)_patch14(_reg4)?_dinov2", "blocks.0.ls1.gamma", build_vit)
VIT = Family(
    r"(vit|deit)_(tiny|small|base|large)_patch(8|16|32)_(224|384)", "cls_token", build_vit, ((0.5,) * 3, (0.5,) * 3)
)
