"""The convolutional MobileNetV4 models (Qin et al. 2024), made of universal inverted bottlenecks."""

from optomotor.nets.backbones.state_dict import Family, Part, StateDict, make_block
from optomotor.nets.layer import Layer

STAGE_STRIDES = (2, 2, 2, 2, 1)


def build_mobilenet(state: StateDict) -> list[Part]:
    parts = [state.take_conv("conv_stem", "bn1", "relu", stride=2)]
    channels = parts[0][0].units
    for stage, index in state.list_blocks(r"blocks\.(\d+)\.(\d+)\."):
        name = f"blocks.{stage}.{index}"
        stride = STAGE_STRIDES[stage] if index == 0 else 1
        if f"{name}.conv.weight" in state:
            inner = [state.take_conv(f"{name}.conv", f"{name}.bn1", "relu", stride)]
            parts += inner
        else:
            inner = _take_inner_layers(state, name, stride)
            parts.append(make_block(inner, keeps_shape=stride == 1 and inner[-1][0].units == channels))
        channels = inner[-1][0].units

    # Its last 1×1 convolution comes after the pool.
    head, weights = state.take_conv("conv_head", "norm_head")
    linear = Layer("linear", head.units, activation="relu"), {**weights, "weight": weights["weight"][0, 0]}
    return [*parts, (Layer("mean"), {}), linear]


def _take_inner_layers(state: StateDict, name: str, stride: int) -> list[Part]:
    if f"{name}.conv_exp.weight" in state:  # A fused inverted bottleneck.
        expansion = state.take_conv(f"{name}.conv_exp", f"{name}.bn1", "relu", stride)
        return [expansion, state.take_conv(f"{name}.conv_pwl", f"{name}.bn2")]

    def names(part: str) -> tuple[str, str]:
        return f"{name}.{part}.conv", f"{name}.{part}.bn"

    has_middle = f"{name}.dw_mid.conv.weight" in state
    inner = []
    if f"{name}.dw_start.conv.weight" in state:
        inner.append(state.take_conv(*names("dw_start"), stride=1 if has_middle else stride, depthwise=True))
    inner.append(state.take_conv(*names("pw_exp"), "relu"))
    if has_middle:
        inner.append(state.take_conv(*names("dw_mid"), "relu", stride, depthwise=True))
    return [*inner, state.take_conv(*names("pw_proj"))]


MOBILENET = Family(r"mobilenetv4_conv_(small(_035|_050)?|medium|large)", "norm_head.weight", build_mobilenet)
