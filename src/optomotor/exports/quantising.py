"""Post-training quantisation to 8 bits, of the arithmetic where the model bears it and else of the weights alone."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from optomotor.exports.converting import subgraphs
from optomotor.exports.signatures import IMAGE
from optomotor.nets.runtime import import_onnxruntime

FEWEST_WEIGHTS = 16_384
"""A smaller tensor stays in float32. It would save little, and a network's small early layers are its most delicate."""


def has_convolutions(model: onnx.ModelProto) -> bool:
    return any(node.name.startswith("Conv.") for node in model.graph.node)


def quantise_convolutions(model: onnx.ModelProto, images: np.ndarray) -> onnx.ModelProto:
    """Make the convolutions compute in int8, with the ranges that their activations have on these images."""
    import_onnxruntime()
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter(images[:, None])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(({IMAGE: batch} for batch in self.batches), None)

    with tempfile.TemporaryDirectory() as folder, _without_warnings():
        source, quantised = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            quantised,
            Reader(),
            op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool"],
            nodes_to_exclude=_nodes_outside_backbone(model.graph),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"CalibMovingAverage": True, "CalibMovingAverageConstant": 0.05},
        )
        return onnx.load(quantised)


def quantise_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Store large float32 tensors in int8, with a scale for each output channel. A runtime expands them as it loads."""
    quantised = onnx.ModelProto()
    quantised.CopyFrom(model)
    _quantise_constants(quantised.graph)
    return quantised


def _quantise_constants(graph: onnx.GraphProto) -> None:
    exponentials = {node.output[0] for node in graph.node if node.op_type == "Exp"}
    output_axes = {}
    for node in graph.node:
        for inner in subgraphs(node):
            _quantise_constants(inner)
        # A kernel head's last matrix has large entries that nearly cancel, so it needs all of its digits.
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[0] not in exponentials:
            is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
            output_axes[node.input[1]] = 0 if node.op_type == "Conv" or is_transposed else -1

    for constant in list(graph.initializer):
        weight = numpy_helper.to_array(constant)
        if constant.name not in output_axes or weight.dtype != np.float32 or weight.size < FEWEST_WEIGHTS:
            continue
        name = constant.name
        other_axes = tuple(np.delete(np.arange(weight.ndim), output_axes[name]))
        scales = np.abs(weight).max(other_axes, keepdims=True) / 127 + np.float32(1e-20)
        constant.CopyFrom(numpy_helper.from_array(np.rint(weight / scales).astype(np.int8), f"{name}_int8"))
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}_scales"))
        graph.node.insert(0, helper.make_node("Mul", [f"{name}_levels", f"{name}_scales"], [name]))
        graph.node.insert(0, helper.make_node("Cast", [f"{name}_int8"], [f"{name}_levels"], to=onnx.TensorProto.FLOAT))


def _nodes_outside_backbone(graph: onnx.GraphProto) -> list[str]:
    """Name the nodes that work on sizes, boxes and probabilities: all but the span of `OnnxGraph`'s convolutions."""
    places = [place for place, node in enumerate(graph.node) if node.name.startswith("Conv.")]
    backbone = range(places[0], places[-1] + 3)  # A block ends with a sum and an activation.
    return [node.name for place, node in enumerate(graph.node) if place not in backbone]


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """The quantiser logs advice on preprocessing, which these graphs do not need."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
