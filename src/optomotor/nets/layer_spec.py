"""The parser of the `layers` setting.

An example is: conv(32, size=5, stride=2, pad=0), norm, max(2), dense(128), dropout(0.3).
"""

import dataclasses
import re
from typing import Literal, cast

from optomotor import settings
from optomotor.errors import BadInput, suggest
from optomotor.nets.layer import Layer
from optomotor.nets.layers import Activation
from optomotor.settings import MOST_LAYERS, setting

Kind = Literal["conv", "residual", "dense", "max", "mean", "norm", "dropout"]

ARGUMENTS = {
    "conv": ("units", "size", "stride", "pad", "activation"),
    "residual": ("units", "stride", "activation"),
    "dense": ("units", "activation"),
    "max": ("size", "stride", "pad"),
    "mean": ("size", "stride", "pad"),
    "norm": (),
    "dropout": ("rate",),
}
"""The arguments of each kind of layer, in the order in which they may be given without names."""
SYNONYMS = {"filters": "units", "padding": "pad"}
ENTRY = re.compile(r"[\s,]*(\w++)\s*+(?:\(([^()]*)\)|(?!\())[\s,]*")
"""Matches one layer. The first group is its kind, and the second is what stands in its brackets, if it has any."""


@dataclasses.dataclass(frozen=True)
class _Arguments:
    """A layer's arguments, declared as settings so that they are parsed and checked like any other."""

    units: int | None = setting(None, "The number of filters, or the width of a dense layer.", 1, 16_384)
    size: int | None = setting(None, "The side of a filter or of a pooling window.", 1, 64)
    stride: int | None = setting(None, "The step between windows.", 1, 64)
    pad: int | None = setting(None, "The number of pixels added on each side of the input.", 0, 64)
    activation: Activation | None = setting(None, "The non-linearity.")
    rate: float = setting(0.5, "The share of units that is dropped.", 0, 0.99)


def parse_layers(text: str, activation: Activation) -> list[Layer]:
    """Parse a list of layers. `activation` is used for each layer that does not name its own."""
    text = text.lower().strip("[] ")
    layers: list[Layer] = []
    position = 0
    while position < len(text):
        entry = ENTRY.match(text, position)
        if not entry or len(layers) == MOST_LAYERS:
            raise BadInput(
                f"layers must be a list of up to {MOST_LAYERS} such as conv(32), max(2), dense(128), "
                f"and cannot be read from '{text[position : position + 30]}' on."
            )
        kind = _parse_kind(entry[1])
        layer = _make_layer(kind, _parse_arguments(kind, entry[2] or ""), activation)
        # Batch norm belongs before the activation, so it takes over the activation of the layer below, even across a
        # pool: "conv(32), max(2), norm" computes convolution, pooling, batch norm and then the activation.
        below = next((i for i in reversed(range(len(layers))) if layers[i].kind not in ("max", "mean")), None)
        if layer.kind == "norm" and below is not None and layers[below].kind in ("conv", "dense"):
            layer = dataclasses.replace(layer, activation=layers[below].activation)
            layers[below] = dataclasses.replace(layers[below], activation="linear", biased=False)
        layers.append(layer)
        position = entry.end()
    return layers


def _parse_kind(name: str) -> Kind:
    if name not in ARGUMENTS:
        raise BadInput(f"There is no layer '{name}'.{suggest(name, ARGUMENTS)} There are: {', '.join(ARGUMENTS)}.")
    return cast(Kind, name)


def _parse_arguments(kind: Kind, text: str) -> _Arguments:
    names = ARGUMENTS[kind]
    arguments = [argument for argument in text.split(",") if argument.strip()]
    values = {}
    for index, argument in enumerate(arguments):
        name, _, value = (part.strip() for part in argument.rpartition("="))
        if name:
            name = SYNONYMS.get(name, name)
        elif index < len(names):
            name = names[index]
        else:
            name = argument  # One too many is refused below, under its own text.
        values[name] = settings.parse_value(value)
    settings.refuse_unknown(values, names, f"The layer {kind}")
    return settings.build(_Arguments, values, prefix=f"{kind}'s ")


def _make_layer(kind: Kind, given: _Arguments, activation: Activation) -> Layer:
    if kind in ("max", "mean"):
        size = given.size or 0  # A pool of size 0 covers the whole image.
        pad = given.pad or 0
        if pad > size // 2:
            raise BadInput(f"{kind}'s pad may be at most half of its size.")
        return Layer(kind, size=size, stride=given.stride or size or 1, pad=pad)
    if kind == "norm":
        return Layer(kind)
    if kind == "dropout":
        return Layer(kind, rate=given.rate)
    if not given.units:
        raise BadInput(f"Say how many units the layer {kind} has, as in {kind}(64).")
    size = 0 if kind == "dense" else given.size or 3
    same_padding = max(size - 1, 0) // 2
    pad = same_padding if given.pad is None else given.pad
    return Layer(kind, given.units, size, given.stride or 1, pad, given.activation or activation)
