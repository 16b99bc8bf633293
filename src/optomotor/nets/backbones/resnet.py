"""ResNet (He et al. 2016), with basic or bottleneck blocks, under timm's or torchvision's names."""

import dataclasses

from optomotor.nets.backbones.state_dict import Family, Part, StateDict, make_block
from optomotor.nets.layer import Layer


def build_resnet(state: StateDict) -> list[Part]:
    parts = [state.take_conv("conv1", "bn1", "relu", stride=2), (Layer("max", size=3, stride=2, pad=1), {})]
    for stage, index in state.list_blocks(r"layer(\d)\.(\d+)\."):
        name = f"layer{stage}.{index}"
        stride = 2 if stage > 1 and index == 0 else 1
        take_block = _take_bottleneck if f"{name}.conv3.weight" in state else _take_basic_block
        layer, weights = take_block(state, name, stride)
        if f"{name}.downsample.0.weight" in state:
            _, shortcut = state.take_conv(f"{name}.downsample.0", f"{name}.downsample.1")
            last_bias = "2.bias" if layer.inner else "second_bias"
            weights["shortcut"] = shortcut["weight"]
            weights[last_bias] = weights[last_bias] + shortcut["bias"]  # The branches are summed, so one bias serves.
            layer = dataclasses.replace(layer, shortcut="projection")
        parts.append((layer, weights))
    return [*parts, (Layer("mean"), {})]


def _take_basic_block(state: StateDict, name: str, stride: int) -> Part:
    layer, first = state.take_conv(f"{name}.conv1", f"{name}.bn1", "relu", stride)
    _, second = state.take_conv(f"{name}.conv2", f"{name}.bn2")
    weights = {**first, "second": second["weight"], "second_bias": second["bias"]}
    return dataclasses.replace(layer, kind="residual"), weights


def _take_bottleneck(state: StateDict, name: str, stride: int) -> Part:
    convolutions = [
        state.take_conv(f"{name}.conv1", f"{name}.bn1", "relu"),
        state.take_conv(f"{name}.conv2", f"{name}.bn2", "relu", stride),
        state.take_conv(f"{name}.conv3", f"{name}.bn3"),
    ]
    layer, weights = make_block(convolutions, keeps_shape=True)
    return dataclasses.replace(layer, activation="relu"), weights


RESNET = Family(r"(wide_)?resnet(18|26|34|50|101|152)(_2)?", "layer1.0.conv1.weight", build_resnet)
