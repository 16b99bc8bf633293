"""Reading a PyTorch state dict into layers, so that every weight in it is used exactly once."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from optomotor.nets.layer import Layer, Weights, name_by_place
from optomotor.nets.layers import Activation

Part = tuple[Layer, Weights]

UNUSED = re.compile(r"(fc|classifier|head)\.(weight|bias)|.*\.num_batches_tracked")
"""The tensors that are not needed: the model's own classification head, and batch norm's step counters."""
BATCH_NORM_EPSILON = 1e-5
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
"""The mean and the standard deviation of ImageNet's pixels."""


class StateDict:
    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.unread = {name: array for name, array in arrays.items() if not UNUSED.fullmatch(name)}

    def __contains__(self, name: str) -> bool:
        return name in self.unread

    def take(self, name: str) -> np.ndarray:
        return np.asarray(self.unread.pop(name), np.float32)

    def list_blocks(self, pattern: str) -> list[tuple[int, ...]]:
        """Give, in order, the numbers that the pattern's groups match at the start of the weights' names."""
        matches = (re.match(pattern, name) for name in self.unread)
        return sorted({tuple(map(int, match.groups())) for match in matches if match})

    def take_conv(
        self, conv: str, norm: str, activation: Activation = "linear", stride: int = 1, depthwise: bool = False
    ) -> Part:
        """Give one convolution that does the work of `conv` followed by the batch norm `norm`."""
        gain = self.take(f"{norm}.weight") / np.sqrt(self.take(f"{norm}.running_var") + BATCH_NORM_EPSILON)
        filters = self.take(f"{conv}.weight").transpose(2, 3, 1, 0) * gain  # PyTorch's OIHW becomes HWIO.
        bias = self.take(f"{norm}.bias") - gain * self.take(f"{norm}.running_mean")
        size = len(filters)
        layer = Layer("depthwise" if depthwise else "conv", len(bias), size, stride, size // 2, activation)
        return layer, {"weight": np.ascontiguousarray(filters), "bias": bias}

    def take_matrix(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Give the matrix, as inputs by outputs, and the bias of a linear layer or a 1×1 convolution."""
        weight = self.take(f"{name}.weight")
        return np.ascontiguousarray(weight.reshape(len(weight), -1).T), self.take(f"{name}.bias")


class Family(NamedTuple):
    architectures: str
    """A pattern for the timm architectures that it computes exactly. Others have such weights, and another meaning."""
    telltale: str
    """The name of a weight that no family listed after it has."""
    build: Callable[[StateDict], list[Part]]
    """Give the layers from standardised pixels to one vector of features."""
    standardisation: tuple[tuple[float, ...], tuple[float, ...]] = IMAGENET
    """The pixels' mean and standard deviation, for weights that come without a config."""


def make_block(parts: list[Part], keeps_shape: bool) -> Part:
    """Join layers into one block, which adds its input to its output if it `keeps_shape`."""
    layers = tuple(layer for layer, _ in parts)
    stride = max(layer.stride for layer in layers)
    block = Layer("block", stride=stride, inner=layers, shortcut="identity" if keeps_shape else "none")
    return block, name_by_place([weights for _, weights in parts])
