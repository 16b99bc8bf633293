"""The nodes that bring an image of any size to the network's, pixel for pixel as `pictures.load_resized` does.

Runtimes disagree on ONNX's antialiased Resize, so each axis is resized by a matrix product instead.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from optomotor.data.pictures import PADDING
from optomotor.nets.onnx_graph import FLOAT, OnnxGraph, Value


class Framed(NamedTuple):
    pixels: Value
    given_size: str
    """The height and width of the image that was passed in."""
    fitted_size: str
    """The height and width that it takes up in the frame."""


def frame_image(graph: OnnxGraph, image: str, frame: Sequence[int], keep_shape: bool) -> Framed:
    """`image` is a batch of bytes, NHWC. Pillow resizes across and then down, and rounds each time."""
    frame_size = graph.constant(frame[:2], np.int64)
    given = graph.node("Gather", graph.node("Shape", image), graph.constant([1, 2], np.int64))
    fitted = _fit_within(graph, given, frame_size) if keep_shape else frame_size

    pixels = graph.node("Transpose", graph.node("Cast", image, to=FLOAT), perm=[0, 3, 1, 2])
    across = graph.node("Transpose", _bilinear_weights(graph, given, fitted, axis=1))
    pixels = _round(graph, graph.node("MatMul", pixels, across))
    pixels = _round(graph, graph.node("MatMul", _bilinear_weights(graph, given, fitted, axis=0), pixels))
    if keep_shape:
        spare = graph.node("Sub", frame_size, fitted)
        pads = graph.node("Concat", graph.constant([0] * 6, np.int64), spare, axis=0)
        pixels = graph.node("Pad", pixels, pads, graph.constant(PADDING))
    # This changes nothing, but tells a runtime the size, so that it can plan the layers above.
    pixels = graph.node("Reshape", pixels, graph.constant([-1, frame[2], *frame[:2]], np.int64))
    return Framed(Value(pixels, tuple(frame), channels_first=True), given, fitted)


def scale_boxes_back(graph: OnnxGraph, boxes: str, framed: Framed) -> str:
    """Turn corners in the frame into corners in the image that was passed in."""
    corner_axes = graph.constant([1, 0, 1, 0], np.int64)
    given, fitted = (
        graph.node("Cast", graph.node("Gather", size, corner_axes), to=FLOAT)
        for size in (framed.given_size, framed.fitted_size)
    )
    return graph.node("Min", graph.node("Mul", boxes, graph.node("Div", given, fitted)), given)


def _fit_within(graph: OnnxGraph, size: str, frame_size: str) -> str:
    size, frame_size = (graph.node("Cast", each, to=TensorProto.DOUBLE) for each in (size, frame_size))
    zoom = graph.node("ReduceMin", graph.node("Div", frame_size, size))
    fitted = graph.node("Cast", graph.node("Round", graph.node("Mul", size, zoom)), to=TensorProto.INT64)
    return graph.node("Max", fitted, graph.constant(1, np.int64))


def _bilinear_weights(graph: OnnxGraph, given: str, fitted: str, axis: int) -> str:
    """Give the matrix, outputs by inputs, of a triangle filter that widens as the image shrinks."""
    inputs, outputs = (
        graph.node("Cast", graph.node("Gather", size, graph.constant(axis, np.int64)), to=FLOAT)
        for size in (given, fitted)
    )
    one, half, last_axis = graph.constant(1), graph.constant(0.5), graph.constant([1], np.int64)
    shrinking = graph.node("Div", inputs, outputs)
    centres = graph.node("Mul", graph.node("Range", half, outputs, one), shrinking)
    offsets = graph.node("Sub", graph.node("Range", half, inputs, one), graph.node("Unsqueeze", centres, last_axis))
    distances = graph.node("Div", graph.node("Abs", offsets), graph.node("Max", shrinking, one))
    weights = graph.node("Relu", graph.node("Sub", one, distances))
    return graph.node("Div", weights, graph.node("ReduceSum", weights, last_axis))


def _round(graph: OnnxGraph, values: str) -> str:
    return graph.node("Floor", graph.node("Add", values, graph.constant(0.5)))
