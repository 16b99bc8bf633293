"""Which of the small runtimes cannot run a portable file."""

import onnx

NOT_IN_OPENCV = frozenset({"TopK"})
"""The operators that portable files may have and that OpenCV's DNN lacks or computes wrongly."""


def describe_unsupported(model: onnx.ModelProto) -> str | None:
    lacking = sorted({node.op_type for node in model.graph.node} & NOT_IN_OPENCV)
    return f"OpenCV's DNN cannot run this file, as it needs {', '.join(lacking)}." if lacking else None
