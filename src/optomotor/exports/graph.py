"""The ONNX graph: the network, between nodes that take raw inputs and give final outputs."""

import json
from collections.abc import Mapping

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from optomotor.exports import converting, framing, portability
from optomotor.exports.signatures import NOISE, Signature, TensorSpec
from optomotor.nets.onnx_graph import FLOAT, OnnxGraph, Value


def build_model(signature: Signature, portable: bool, int8: bool = False) -> onnx.ModelProto:
    """A `portable` model takes a batch of one, in the network's own size. `int8` is as for `OnnxGraph`."""
    graph = OnnxGraph(int8)
    first = signature.inputs[0]
    framed = None
    if first.resize and not portable:
        framed = framing.frame_image(graph, first.name, first.shape, keep_shape=first.resize == "pad")
        values = [framed.pixels]
    elif first.resize:
        values = [Value(graph.node("Cast", first.name, to=FLOAT), first.shape)]
    else:
        values = [_take_input(graph, port, first, portable) for port in signature.inputs]
    dtypes = ["float32" if port.resize else _narrow(port.dtype) for port in signature.inputs]

    if signature.stack:
        values = list(signature.record(graph, signature.stack.apply(graph, values[0])))
        dtypes = ["float32"] * len(values)
    names = [graph.channels_last(value) for value in values]
    if signature.function:
        scans = not signature.batched
        batch = () if scans else (1,) if portable else jax.export.symbolic_shape("batch")
        specs = [jax.ShapeDtypeStruct((*batch, *x.shape), dtype) for x, dtype in zip(values, dtypes, strict=True)]
        add_function = converting.scan_function if scans else converting.call_function
        names = add_function(graph, signature.function, specs, names)

    for name, port in zip(names, signature.outputs, strict=True):
        source = framing.scale_boxes_back(graph, name, framed) if port.boxes and framed else name
        graph.rename(graph.node("Cast", source, to=_type(port.dtype)) if signature.function else source, port.name)
    inputs, outputs = ([_describe(port, portable) for port in ports] for ports in (signature.inputs, signature.outputs))
    model = graph.finish(inputs, outputs)
    converting.remove_unused(model.graph)
    return portability.simplify(model) if portable and signature.function else model


def add_metadata(model: onnx.ModelProto, signature: Signature, facts: Mapping[str, object]) -> None:
    """Text is kept as it is, and any other value as JSON."""
    inputs = {port.name: port.about for port in signature.inputs if port.name != NOISE}
    outputs = {port.name: port.about for port in signature.outputs}
    said = {"kind": signature.name, **facts, "inputs": inputs, "outputs": outputs}
    if signature.classes:
        said["classes"] = signature.classes
    model.graph.name, model.producer_name = signature.name, "optomotor"
    helper.set_model_props(model, {k: v if isinstance(v, str) else json.dumps(v) for k, v in said.items()})


def draw_noise_inside(model: onnx.ModelProto, signature: Signature) -> None:
    """Replace the input of random numbers, by which a sampling policy's file was checked, with a random operator."""
    draw = "RandomNormalLike" if signature.draws == "normal" else "RandomUniformLike"
    columns = signature.inputs[-1].shape
    nodes = [
        helper.make_node("Shape", [signature.inputs[0].name], ["noise_rows"], end=1),
        helper.make_node("Constant", [], ["noise_columns"], value_ints=columns),
        helper.make_node("Concat", ["noise_rows", "noise_columns"], ["noise_shape"], axis=0),
        helper.make_node("ConstantOfShape", ["noise_shape"], ["noise_blank"]),
        helper.make_node(draw, ["noise_blank"], [NOISE]),
    ]
    del model.graph.input[-1]
    for place, node in enumerate(nodes):
        model.graph.node.insert(place, node)


def _take_input(graph: OnnxGraph, port: TensorSpec, first: TensorSpec, portable: bool) -> Value:
    if port.optional and not portable:
        # An input with an initializer of its name may be left out.
        graph.constants.append(numpy_helper.from_array(np.ones((1, *port.shape), port.dtype), port.name))
        count = graph.node("Shape", first.name, end=1)
        shape = graph.node("Concat", count, graph.constant(port.shape, np.int64), axis=0)
        return Value(graph.node("Expand", port.name, shape), port.shape)
    return Value(graph.node("Cast", port.name, to=_type(_narrow(port.dtype))), port.shape)


def _describe(port: TensorSpec, portable: bool) -> onnx.ValueInfoProto:
    if portable:
        return helper.make_tensor_value_info(port.name, _type(port.dtype), [1, *port.shape], port.about)
    shape = ("height", "width", port.shape[2]) if port.resize else port.shape
    batch = "masks" if port.optional else "batch"
    return helper.make_tensor_value_info(port.name, _type(port.dtype), [batch, *shape], port.about)


def _type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _narrow(dtype: str) -> str:
    return dtype.replace("64", "32")
