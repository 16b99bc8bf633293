"""One layer of a `Sequential`, as data: the shape that it gives, the weights that it has, and what it computes."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, Literal, cast

import numpy as np
from jaxtyping import Array

from optomotor.errors import BadInput
from optomotor.nets import transformer
from optomotor.nets.backend import JAX, Backend, Shape, Tensor, Weight
from optomotor.nets.layers import ACTIVATIONS, Activation, orthogonal
from optomotor.nets.ops import EPSILON, resize_weights
from optomotor.nets.user_module import UserModule

Weights = dict[str, Any]
LayerKind = Literal[
    "scale", "conv", "residual", "max", "mean", "norm", "dense", "dropout", "own",
    "block", "depthwise", "excite", "linear", "layer_norm", "patches", "attention", "summary", "grid", "upsample",
    "resize",
]  # fmt: skip
"""`dense` flattens its input, and `linear` acts on the last axis alone. A `block` adds its input to what its `inner`
layers give. `excite` is squeeze-and-excitation (Hu et al. 2018). `patches`, `attention`, `summary` and `grid` are the
functions in `transformer`. `upsample` turns each cell of a map into 2×2 cells. `resize` is bilinear."""

WEIGHTED = ("conv", "residual", "dense", "own", "block", "depthwise", "linear", "patches", "upsample")
"""The kinds that have filters or a matrix."""
GAINS = {"relu": 2**0.5, "silu": 2**0.5}


@dataclasses.dataclass(frozen=True)
class Layer:
    kind: LayerKind
    units: int = 0
    """The channels that it gives. For `excite` it is the squeezed width, and for `attention` the number of heads."""
    size: int = 0
    """The side of a filter, a pool or a patch. A pool of size 0 covers the whole image."""
    stride: int = 1
    pad: int = 0
    activation: Activation | Literal["gelu", "exp"] = "linear"
    rate: float = 0.0
    biased: bool = True
    """Under batch norm a bias would be subtracted again."""
    borrowed: bool = False
    """Whether its first weights are pretrained."""
    own: UserModule | None = None
    inner: tuple["Layer", ...] = ()
    """A block's layers. Their weights are named by their place, as in `0.weight`."""
    shortcut: Literal["identity", "projection", "none"] = "identity"
    """What a block adds to its inner layers' output: its input, a 1×1 convolution of that, or nothing."""
    prefix: int = 0
    """The tokens that come before the patches' tokens."""
    grid: int = 0
    """For `patches`, the side of its table of positions. For `grid` and `resize`, the columns of the map."""
    rows: int = 0
    """The rows of the map that `resize` gives."""

    def gives(self, shape: Shape) -> Shape:
        if self.own:
            return self.own.gives
        match self.kind:
            case "scale" | "norm" | "dropout" | "excite" | "layer_norm" | "attention":
                return shape
            case "dense":
                return (self.units,)
            case "linear":
                return (*shape[:-1], self.units)
            case "block":
                return self._inner_shapes(shape)[-1]
            case "summary":
                return (2 * shape[1],)
            case "grid":
                return (shape[0] - self.prefix) // self.grid, self.grid, shape[1]
            case "upsample":
                return 2 * shape[0], 2 * shape[1], self.units
            case "resize":
                return self.rows, self.grid, shape[2]
            case "patches":
                rows, columns, width = self._slide(shape)
                return self.prefix + rows * columns, width
        return self._slide(shape)

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        channels = shape[-1]
        units = self.units
        bias = {"bias": (units,)} if self.biased else {}
        conv = {"weight": (self.size, self.size, channels, units), **bias}
        match self.kind:
            case "scale":
                return dict.fromkeys(("factor", "offset"), (channels,))
            case "norm":
                return dict.fromkeys(("gain", "bias", "mean", "variance"), (channels,))
            case "layer_norm":
                return dict.fromkeys(("gain", "bias"), (channels,))
            case "dense":
                return {"weight": (math.prod(shape), units), **bias}
            case "linear":
                return {"weight": (channels, units), **bias}
            case "upsample":
                return {"weight": (channels, 4 * units), "bias": (4 * units,)}
            case "attention":
                return {"weight": (channels, 3 * channels), "bias": (3 * channels,)}
            case "excite":
                return {"weight": (channels, units), **bias, "second": (units, channels), "second_bias": (channels,)}
            case "conv":
                return conv
            case "depthwise":
                return {"weight": (self.size, self.size, 1, channels), "bias": (channels,)}
            case "patches":
                return {**conv, "positions": (self.grid, self.grid, units), "prefix": (self.prefix, units)}
            case "residual":
                shortcut = {"shortcut": (1, 1, channels, units)} if self.stride > 1 or channels != units else {}
                return {**conv, "second": (self.size, self.size, units, units), "second_bias": (units,), **shortcut}
            case "block":
                shapes = self._inner_shapes(shape)
                inner = [layer.weight_shapes(given) for layer, given in zip(self.inner, shapes, strict=False)]
                projection = {"shortcut": (1, 1, channels, shapes[-1][-1])} if self.shortcut == "projection" else {}
                return name_by_place(inner) | projection
        return self.own.weight_shapes if self.own else {}

    def products(self, shape: Shape) -> int:
        """Count the multiplications for one input of that shape."""
        sizes = {name: math.prod(each) for name, each in self.weight_shapes(shape).items() if len(each) > 1}
        places = math.prod(self.gives(shape)[:-1])
        match self.kind:
            case "block":
                inner = sum(map(Layer.products, self.inner, self._inner_shapes(shape)))
                return inner + places * sizes.get("shortcut", 0)
            case "excite":
                return sum(sizes.values())
            case "patches":
                return places * sizes["weight"]
            case "attention":
                return places * (sizes["weight"] + 2 * math.prod(shape))
            case "upsample":
                return places * sizes["weight"] // 4
        return places * sum(sizes.values())

    def init_weights(self, shape: Shape, rng: np.random.Generator) -> Weights:
        def draw(name: str, shape: Shape) -> np.ndarray:
            if len(shape) == 1:
                return np.full(shape, name in ("factor", "gain", "variance"), np.float32)
            # A residual block starts close to its shortcut.
            gain = {"second": 0.2, "shortcut": 1.0}.get(name, GAINS.get(self.activation, 1.0))
            return orthogonal(rng, math.prod(shape[:-1]), shape[-1], gain).reshape(shape)

        return {name: draw(name, shape) for name, shape in self.weight_shapes(shape).items()}

    def linear(self, x: Array, weight: Weight) -> Array:
        """The part of a conv or dense layer that a decoder transposes."""
        return self._multiply(JAX, x, weight, None)

    def __call__(self, w: Weights, x: Array) -> Array:
        return self.apply(JAX, w, x)

    def apply(self, backend: Backend[Tensor], w: Weights, x: Tensor) -> Tensor:
        match self.kind:
            case "own" if self.own:
                return cast(Tensor, self.own(w, cast(Array, x)))  # Only JAX can run a user's module.
            case "scale":
                x = backend.scale(x, w["factor"], w["offset"])
            case "norm":
                factor = w["gain"] * (w["variance"] + EPSILON) ** -0.5
                x = backend.scale(x, factor, w["bias"] - w["mean"] * factor)
            case "layer_norm":
                x = backend.layer_norm(x, w["gain"], w["bias"])
            case "conv" | "depthwise" | "dense" | "linear":
                x = self._multiply(backend, x, w["weight"], w.get("bias"))
            case "max":
                x = backend.max_pool(x, self.size, self.stride, self.pad)
            case "mean":
                x = backend.mean_pool(x, self.size, self.stride, self.pad)
            case "residual":
                inner = backend.activate(self._multiply(backend, x, w["weight"], w["bias"]), self.activation)
                inner = backend.convolve(inner, w["second"], w["second_bias"], 1, self.pad)
                x = backend.add(self._shortcut(backend, w, x), inner)
            case "block":
                inner = x
                for place, layer in enumerate(self.inner):
                    inner = layer.apply(backend, _weights_at(place, w), inner)
                x = inner if self.shortcut == "none" else backend.add(self._shortcut(backend, w, x), inner)
            case "excite":
                squeezed = backend.linear(backend.mean_pool(x, 0, 1, 0), w["weight"], w["bias"])
                gains = backend.linear(backend.activate(squeezed, "silu"), w["second"], w["second_bias"])
                x = backend.gate(x, backend.activate(gains, "sigmoid"))
            case "upsample":
                rows, columns, _ = backend.shape(x)
                cells = backend.reshape(backend.linear(x, w["weight"], w["bias"]), (rows, columns, 2, 2 * self.units))
                x = backend.reshape(backend.transpose(cells, (0, 1, 3, 2, 4)), (2 * rows, 2 * columns, self.units))
            case "resize":
                rows, columns, _ = backend.shape(x)
                x = backend.resample(x, resize_weights(rows, self.rows), resize_weights(columns, self.grid))
            case "patches":
                x = transformer.embed_patches(backend, w, x)
            case "attention":
                x = transformer.attend(backend, w, x, self.units)
            case "summary":
                x = transformer.pool_tokens(backend, x, self.prefix)
            case "grid":
                x = transformer.arrange_patches(backend, x, self.prefix, self.grid)
        return backend.activate(x, self.activation)

    def describe(self) -> dict[str, object]:
        """Describe it for JSON. A user's own module is code, so only its shapes are given."""
        inner = [layer.describe() for layer in self.inner]
        return {**vars(self), "own": self.own and self.own.describe(), "inner": inner}

    @staticmethod
    def restore(described: Mapping[str, Any], module: object) -> "Layer":
        own = described["own"] and UserModule.restore(described["own"], module)
        inner = tuple(Layer.restore({**each, "inner": ()}, None) for each in described.get("inner", ()))
        layer = Layer(**{**described, "own": own, "inner": inner})
        if layer.activation not in ACTIVATIONS:
            raise ValueError("its header does not describe its weights")
        return layer

    def _multiply(self, backend: Backend[Tensor], x: Tensor, weight: Weight, bias: Weight | None) -> Tensor:
        if self.kind == "dense":
            return backend.linear(backend.reshape(x, weight.shape[:1]), weight, bias)
        if self.kind == "linear":
            return backend.linear(x, weight, bias)
        return backend.convolve(x, weight, bias, self.stride, self.pad)

    def _shortcut(self, backend: Backend[Tensor], w: Weights, x: Tensor) -> Tensor:
        return backend.convolve(x, w["shortcut"], None, self.stride, 0) if "shortcut" in w else x

    def _inner_shapes(self, shape: Shape) -> list[Shape]:
        return list(itertools.accumulate(self.inner, lambda shape, layer: layer.gives(shape), initial=shape))

    def _slide(self, shape: Shape) -> Shape:
        """Give the shape that a window leaves when it slides over an image."""
        if len(shape) != 3:
            raise BadInput(f"A {self.kind} layer needs an image, and here it follows one that gives a vector.")
        if not self.size:
            return shape[2:]
        if min(shape[:2]) + 2 * self.pad < self.size:
            raise BadInput(
                f"A {self.kind} layer of size {self.size} does not fit the {shape[0]}×{shape[1]} pixels that reach it. "
                "Use fewer strides and pools, or a larger size."
            )
        return (*((side + 2 * self.pad - self.size) // self.stride + 1 for side in shape[:2]), self.units or shape[2])


def name_by_place(inner: list[Weights]) -> Weights:
    """Join the weights of a block's inner layers into one mapping."""
    return {f"{place}.{name}": value for place, weights in enumerate(inner) for name, value in weights.items()}


def _weights_at(place: int, weights: Weights) -> Weights:
    start = f"{place}."
    return {name.removeprefix(start): value for name, value in weights.items() if name.startswith(start)}
