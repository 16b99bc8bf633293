"""What a portable file needs for OpenCV's DNN, the most limited of the small runtimes, and what even so it cannot run.

benchmarks/exported.py tries each kind of model in each runtime.
"""

import tempfile
from pathlib import Path

import onnx
from onnx import helper

from optomotor.nets.runtime import import_onnxruntime

NOT_IN_OPENCV = frozenset({"TopK"})
"""It marks a detector's NMS, whose masks OpenCV cannot compute."""
NOT_IN_OPENCV_4 = frozenset({"Einsum", "IsNaN", "Or"})


def simplify(model: onnx.ModelProto) -> onnx.ModelProto:
    """Bring what jax2onnx made into the forms that OpenCV 4 reads. The answers do not change."""
    for node in model.graph.node:
        if node.op_type == "Concat" and len(node.input) == 1:  # OpenCV 4 would read unwritten memory.
            node.op_type = "Identity"
            del node.attribute[:]
    graph = _fold_constants(model)
    constants = {each.name: each for each in graph.initializer}
    copies = []
    for node in graph.node:
        if node.op_type == "Conv" and "kernel_shape" not in (each.name for each in node.attribute):
            node.attribute.append(helper.make_attribute("kernel_shape", constants[node.input[1]].dims[2:]))
        if node.op_type == "Gemm" and any(each.name == "beta" and not each.f for each in node.attribute):
            del node.input[2:]  # It is a scalar that counts for nothing, and OpenCV 4 cannot broadcast one.
        for place, name in enumerate(node.input):
            if name in constants:  # OpenCV 4 miscounts a node's inputs if another node shares one of its constants.
                copies.append(onnx.TensorProto())
                copies[-1].CopyFrom(constants[name])
                copies[-1].name = node.input[place] = f"Constant.{len(copies)}"
    plain = helper.make_graph(graph.node, graph.name, graph.input, graph.output, copies)
    return helper.make_model(plain, ir_version=model.ir_version, opset_imports=model.opset_import)


def describe_unsupported(model: onnx.ModelProto) -> str | None:
    operators = {node.op_type for node in model.graph.node}
    if operators & NOT_IN_OPENCV:
        return "OpenCV's DNN cannot run this file, as it selects boxes. onnxruntime and OpenVINO can."
    has_masks = any(each.data_type == onnx.TensorProto.BOOL for each in model.graph.initializer)
    joins_image_with_more = "Conv" in operators and len(model.graph.input) > 1
    if has_masks or joins_image_with_more or operators & NOT_IN_OPENCV_4:
        return "OpenCV 4's DNN cannot run this file. OpenCV 5, onnxruntime and OpenVINO can."
    return None


def _fold_constants(model: onnx.ModelProto) -> onnx.GraphProto:
    """Compute in advance all that does not depend on the inputs. This level adds no operators."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath).graph
