"""One ONNX file in onnxruntime, OpenCV's DNN and OpenVINO: its time on one thread, and how their answers differ."""

import json
import sys
import timeit
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import onnxruntime
import openvino

Feed = dict[str, np.ndarray]


def make_up_input(port: Any, rng: np.random.Generator) -> np.ndarray:
    shape = [side if isinstance(side, int) else {"height": 211, "width": 307}.get(side, 1) for side in port.shape]
    if "uint8" in port.type:
        return rng.integers(256, size=shape, dtype=np.uint8)
    if "float" in port.type:
        return rng.normal(size=shape).astype(np.float32)
    return np.ones(shape, bool if "bool" in port.type else np.int64)


def in_opencv(file: str, feed: Feed, outputs: list[str]) -> list[np.ndarray]:
    network = cv2.dnn.readNetFromONNX(file)
    for name, value in feed.items():
        network.setInput(value if value.dtype == np.uint8 else value.astype(np.float32), name)
    return network.forward(outputs)


def in_openvino(file: str, feed: Feed, outputs: list[str]) -> list[np.ndarray]:
    answers = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feed)
    return [answers[name] for name in outputs]


def main(file: str) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    feed = {port.name: make_up_input(port, np.random.default_rng(0)) for port in session.get_inputs()}
    outputs = [port.name for port in session.get_outputs()]
    expected = session.run(None, feed)

    def difference(run: Callable[[str, Feed, list[str]], list[np.ndarray]]) -> str:
        try:
            pairs = zip(run(file, feed, outputs), expected, strict=True)
        except (cv2.error, RuntimeError):
            return "fails"
        return f"{max(np.abs(np.ravel(x).astype(float) - y.ravel()).max() for x, y in pairs):.0e}"

    seconds = np.median(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=50))
    print(
        json.dumps(
            {"milliseconds": 1e3 * seconds, "opencv": difference(in_opencv), "openvino": difference(in_openvino)}
        )
    )


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
