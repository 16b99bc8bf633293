"""EfficientNet (Tan and Le 2019): inverted residual blocks with squeeze-and-excitation."""

from optomotor.nets.backbones.state_dict import Family, Part, StateDict, make_block
from optomotor.nets.layer import Layer

STAGE_STRIDES = (1, 2, 2, 2, 1, 2, 1)


def build_efficientnet(state: StateDict) -> list[Part]:
    parts = [state.take_conv("conv_stem", "bn1", "silu", stride=2)]
    channels = parts[0][0].units
    for stage, index in state.list_blocks(r"blocks\.(\d+)\.(\d+)\."):
        stride = STAGE_STRIDES[stage] if index == 0 else 1
        inner = _take_inner_layers(state, f"blocks.{stage}.{index}", stride)
        outputs = inner[-1][0].units
        parts.append(make_block(inner, keeps_shape=stride == 1 and outputs == channels))
        channels = outputs
    return [*parts, state.take_conv("conv_head", "bn2", "silu"), (Layer("mean"), {})]


def _take_inner_layers(state: StateDict, name: str, stride: int) -> list[Part]:
    if f"{name}.conv_pwl.weight" not in state:  # The first stage does not expand its channels.
        return [
            state.take_conv(f"{name}.conv_dw", f"{name}.bn1", "silu", stride, depthwise=True),
            _take_excitation(state, f"{name}.se"),
            state.take_conv(f"{name}.conv_pw", f"{name}.bn2"),
        ]
    return [
        state.take_conv(f"{name}.conv_pw", f"{name}.bn1", "silu"),
        state.take_conv(f"{name}.conv_dw", f"{name}.bn2", "silu", stride, depthwise=True),
        _take_excitation(state, f"{name}.se"),
        state.take_conv(f"{name}.conv_pwl", f"{name}.bn3"),
    ]


def _take_excitation(state: StateDict, name: str) -> Part:
    weight, bias = state.take_matrix(f"{name}.conv_reduce")
    second, second_bias = state.take_matrix(f"{name}.conv_expand")
    return Layer("excite", len(bias)), {"weight": weight, "bias": bias, "second": second, "second_bias": second_bias}


EFFICIENTNET = Family(r"efficientnet_b[0-8]", "blocks.0.0.se.conv_reduce.weight", build_efficientnet)
