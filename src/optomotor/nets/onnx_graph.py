"""A `Backend` that records layers as ONNX nodes, for onnxruntime to run frozen layers with and for `export` to write.

It uses only plain operators of opset 18, in the patterns that runtimes know how to fuse and to quantise.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from optomotor.nets.backend import LAYER_NORM_EPSILON, Backend, Shape, Weight

OPSET = 18
IR_VERSION = 8
"""onnxruntime has read both since its release 1.14."""
FLOAT = onnx.TensorProto.FLOAT
FEWEST_LENT_VALUES = 4096
LARGEST_INT8_WEIGHT = 63
"""Without VNNI, an x86 CPU adds pairs of products in 16 bits, which larger weights would overflow."""


class Value(NamedTuple):
    """A tensor in the graph."""

    name: str
    shape: Shape
    """Without the batch axis, and for an image as height, width and channels."""
    channels_first: bool = False
    """The image is held as NCHW, as ONNX's convolutions and pools need it."""


class OnnxGraph(Backend[Value]):
    def __init__(self, int8: bool = False, lends_weights: bool = False) -> None:
        """With `int8`, a transformer's matrices multiply in 8-bit integers, with a scale for each token.

        With `lends_weights`, large constants stay in `lent` and the model only names them, which spares three copies.
        """
        self.int8 = int8
        self.lent: dict[str, np.ndarray] | None = {} if lends_weights else None
        self._model = onnx.ModelProto(ir_version=IR_VERSION, opset_import=[helper.make_opsetid("", OPSET)])
        self._model.graph.name = "network"
        self.nodes = self._model.graph.node
        self.constants = self._model.graph.initializer

    def node(self, operator: str, *inputs: str, **attributes: object) -> str:
        """Add a node with one output, and give that output's name."""
        name = f"{operator}.{len(self.nodes)}"  # No name that jax2onnx makes has this form.
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def rename(self, name: str, new_name: str) -> None:
        """Make a tensor available under a name that is fixed elsewhere, as that of an output is."""
        self.nodes.append(helper.make_node("Identity", [name], [new_name], f"Identity.{len(self.nodes)}"))

    def constant(self, value: Weight | int | float | Sequence[int], dtype: type = np.float32) -> str:
        name = f"Constant.{len(self.constants)}"
        array: np.ndarray = np.asarray(value, dtype, order="C")
        if self.lent is None or array.size < FEWEST_LENT_VALUES:
            self.constants.append(numpy_helper.from_array(array, name))
        else:
            self.lent[name] = array
            stub = self.constants.add(
                name=name, data_type=helper.np_dtype_to_tensor_dtype(array.dtype), dims=array.shape
            )
            stub.data_location = onnx.TensorProto.EXTERNAL
            stub.external_data.add(key="location", value="lent")
        return name

    def finish(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        self._model.graph.input.extend(inputs)
        self._model.graph.output.extend(outputs)
        return self._model

    def channels_last(self, x: Value) -> str:
        return self.node("Transpose", x.name, perm=[0, 2, 3, 1]) if x.channels_first else x.name

    def channels_first(self, x: Value) -> str:
        return x.name if x.channels_first else self.node("Transpose", x.name, perm=[0, 3, 1, 2])

    # The methods of `Backend`.

    def shape(self, x: Value) -> Shape:
        return x.shape

    def convolve(self, x: Value, filters: Weight, bias: Weight | None, stride: int, pad: int) -> Value:
        size, _, inputs, outputs = filters.shape
        constants = [np.transpose(filters, (3, 2, 0, 1)), np.zeros(outputs) if bias is None else bias]
        window = {"kernel_shape": [size, size], "strides": [stride, stride], "pads": [pad] * 4}
        name = self.node(
            "Conv", self.channels_first(x), *map(self.constant, constants), group=x.shape[2] // inputs, **window
        )
        return Value(name, (*_slide(x.shape, size, stride, pad), outputs), channels_first=True)

    def linear(self, x: Value, weight: Weight, bias: Weight | None) -> Value:
        shape = (*x.shape[:-1], weight.shape[1])
        if len(x.shape) == 1:
            offset = np.zeros(shape) if bias is None else bias
            return Value(self.node("Gemm", x.name, self.constant(weight.T), self.constant(offset), transB=1), shape)
        if self.int8:
            product = self._multiply_in_int8(self.channels_last(x), np.asarray(weight))
        else:
            product = self.node("MatMul", self.channels_last(x), self.constant(weight))
        return self.scale(Value(product, shape), None, bias)

    def scale(self, x: Value, factor: Weight | None, offset: Weight | None) -> Value:
        if len(x.shape) == 3:
            x = Value(self.channels_first(x), x.shape, channels_first=True)
        for operator, constant in (("Mul", factor), ("Add", offset)):
            if constant is not None:
                aligned = constant.reshape(1, -1, 1, 1) if x.channels_first else constant
                x = x._replace(name=self.node(operator, x.name, self.constant(aligned)))
        return x

    def activate(self, x: Value, name: str) -> Value:
        match name:
            case "linear":
                return x
            case "silu":
                return x._replace(name=self.node("Mul", x.name, self.node("Sigmoid", x.name)))
            case "gelu":
                erf = self.node("Erf", self.node("Div", x.name, self.constant(math.sqrt(2))))
                doubled = self.node("Mul", x.name, self.node("Add", erf, self.constant(1)))
                return x._replace(name=self.node("Mul", doubled, self.constant(0.5)))
        return x._replace(name=self.node(name.capitalize(), x.name))

    def max_pool(self, x: Value, size: int, stride: int, pad: int) -> Value:
        return self._pool("MaxPool", x, size, stride, pad)

    def mean_pool(self, x: Value, size: int, stride: int, pad: int) -> Value:
        return self._pool("AveragePool", x, size, stride, pad, count_include_pad=1)

    def resample(self, x: Value, down: np.ndarray, across: np.ndarray) -> Value:
        narrowed = self.node("MatMul", self.channels_first(x), self.constant(across.T))
        name = self.node("MatMul", self.constant(down), narrowed)
        return Value(name, (len(down), len(across), x.shape[2]), channels_first=True)

    def layer_norm(self, x: Value, gain: Weight, bias: Weight) -> Value:
        inputs = self.channels_last(x), self.constant(gain), self.constant(bias)
        return Value(self.node("LayerNormalization", *inputs, axis=len(x.shape), epsilon=LAYER_NORM_EPSILON), x.shape)

    def softmax(self, x: Value) -> Value:
        return Value(self.node("Softmax", self.channels_last(x), axis=len(x.shape)), x.shape)

    def add(self, x: Value, y: Value) -> Value:
        aligned = self.channels_first(x) if y.channels_first else self.channels_last(x)
        return y._replace(name=self.node("Add", aligned, y.name))

    def gate(self, x: Value, gains: Value) -> Value:
        aligned = self.reshape(gains, (*gains.shape, 1, 1))
        return Value(self.node("Mul", self.channels_first(x), aligned.name), x.shape, channels_first=True)

    def matmul(self, x: Value, y: Value) -> Value:
        return Value(self.node("MatMul", x.name, y.name), (*x.shape[:-1], y.shape[-1]))

    def reshape(self, x: Value, shape: Shape) -> Value:
        if shape == x.shape:
            return x
        return Value(self.node("Reshape", self.channels_last(x), self.constant([-1, *shape], np.int64)), shape)

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        shape = tuple(x.shape[axis - 1] for axis in axes[1:])
        return Value(self.node("Transpose", self.channels_last(x), perm=axes), shape)

    def rows(self, x: Value, start: int, stop: int) -> Value:
        starts, stops, axes = (self.constant([each], np.int64) for each in (start, stop, 1))
        return Value(self.node("Slice", self.channels_last(x), starts, stops, axes), (stop - start, *x.shape[1:]))

    def mean_of_rows(self, x: Value) -> Value:
        return Value(self.node("ReduceMean", x.name, self.constant([1], np.int64), keepdims=1), (1, *x.shape[1:]))

    def pad_rows(self, x: Value, count: int) -> Value:
        pads = self.constant([0, count, 0, 0, 0, 0], np.int64)
        return Value(self.node("Pad", x.name, pads), (count + x.shape[0], x.shape[1]))

    def join_rows(self, x: Value, y: Value) -> Value:
        return Value(self.node("Concat", x.name, y.name, axis=1), (x.shape[0] + y.shape[0], *x.shape[1:]))

    def _pool(self, operator: str, x: Value, size: int, stride: int, pad: int, **attributes: object) -> Value:
        image = self.channels_first(x)
        if not size:
            return Value(self.node("Flatten", self.node(f"Global{operator}", image)), x.shape[2:])
        window = {"kernel_shape": [size, size], "strides": [stride, stride], "pads": [pad] * 4}
        name = self.node(operator, image, **window, **attributes)
        return Value(name, (*_slide(x.shape, size, stride, pad), x.shape[2]), channels_first=True)

    def _multiply_in_int8(self, x: str, weight: np.ndarray) -> str:
        """Each token and each column of the matrix has its own scale.

        A few of a ViT's tokens are hundreds of times as large as the rest, and one scale for all would erase the rest.
        """
        column_scales = np.abs(weight).max(0) / LARGEST_INT8_WEIGHT + 1e-20
        levels = self.constant(np.rint(weight / column_scales), np.int8)
        largest = self.node("ReduceMax", self.node("Abs", x), self.constant([-1], np.int64), keepdims=1)
        token_scales = self.node("Add", largest, self.constant(1e-20))
        zero_point = self.constant(128, np.uint8)
        quantised = self.node("QuantizeLinear", self.node("Div", x, token_scales), self.constant(1 / 127), zero_point)
        product = self.node("MatMulInteger", quantised, levels, zero_point)
        by_column = self.node("Mul", self.node("Cast", product, to=FLOAT), self.constant(column_scales / 127))
        return self.node("Mul", by_column, token_scales)


def _slide(shape: Shape, size: int, stride: int, pad: int) -> Shape:
    return tuple((side + 2 * pad - size) // stride + 1 for side in shape[:2])
