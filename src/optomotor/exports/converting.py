"""A JAX function as part of an ONNX graph, by jax2onnx."""

import logging
from collections.abc import Callable, Iterator, Sequence

import jax
import onnx

from optomotor.errors import require_extra
from optomotor.nets.onnx_graph import OPSET, OnnxGraph


def call_function(
    graph: OnnxGraph, function: Callable[..., object], specs: Sequence[jax.ShapeDtypeStruct], inputs: Sequence[str]
) -> list[str]:
    """Add the function's nodes to the graph, and give the names of its outputs."""
    inner = _convert(function, specs)
    for name, port in zip(inputs, inner.input, strict=True):
        graph.rename(name, port.name)
    graph.nodes.extend(inner.node)
    graph.constants.extend(inner.initializer)
    return [port.name for port in inner.output]


def scan_function(
    graph: OnnxGraph, function: Callable[..., object], specs: Sequence[jax.ShapeDtypeStruct], inputs: Sequence[str]
) -> list[str]:
    """Add a Scan that runs a function of one example on each in the batch, and give the names of its outputs."""
    body = _convert(function, specs)
    outputs = [f"scanned_{number}" for number in range(len(body.output))]
    graph.nodes.append(onnx.helper.make_node("Scan", inputs, outputs, body=body, num_scan_inputs=len(inputs)))
    return outputs


def remove_unused(graph: onnx.GraphProto) -> set[str]:
    """Delete the nodes and constants that no output needs, in subgraphs too.

    Gives the names that the graph needs from outside itself.
    """
    needed = {port.name for port in graph.output}
    for place in reversed(range(len(graph.node))):
        node = graph.node[place]
        if needed.isdisjoint(node.output):
            del graph.node[place]
        else:
            needed.update(node.input, *map(remove_unused, subgraphs(node)))
    needed.update(port.name for port in graph.input)
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name not in needed:
            del graph.initializer[place]
    defined = {name for node in graph.node for name in node.output} | {each.name for each in graph.initializer}
    return needed - defined


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (each.g for each in node.attribute if each.type == onnx.AttributeProto.GRAPH)


def _convert(function: Callable[..., object], specs: Sequence[jax.ShapeDtypeStruct]) -> onnx.GraphProto:
    require_extra("Exporting this model", "onnx", "jax2onnx")
    from jax2onnx import to_onnx

    logging.getLogger("jax2onnx").setLevel(logging.ERROR)
    return to_onnx(function, specs, opset=OPSET).graph
