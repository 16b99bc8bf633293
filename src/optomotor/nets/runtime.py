"""Runs layers that are not learning in onnxruntime, whose CPU kernels are several times as fast as XLA's."""

import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
import onnx

from optomotor.machine import cores, parallel_map
from optomotor.nets.layer import Layer
from optomotor.nets.onnx_graph import FLOAT, OnnxGraph, Value
from optomotor.nets.sequential import Sequential

Session = Callable[[dict[str, np.ndarray]], list[np.ndarray]]
"""It runs a graph on named inputs."""


def import_onnxruntime() -> ModuleType:
    """Import it with its telemetry off. It would otherwise report its use to Microsoft."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def open_session(model: onnx.ModelProto, threads: int = 0, lent: Mapping[str, np.ndarray] | None = None) -> Session:
    """With 0 `threads`, one call uses every core. `lent` has the constants that the model only names."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or cores()
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in (lent or {}).values()]
    if lent:
        options.add_external_initializers(list(lent), values)  # The session copies them as it opens.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return functools.partial(session.run, None)


class OnnxRunner:
    """Each call uses one core, and calls may overlap. That keeps the cores busier than splitting one image's work."""

    def __init__(self, stack: Sequential, taps: Sequence[int], int8: bool) -> None:
        """For each of `taps`, it gives the output of that many layers."""
        graph = OnnxGraph(int8, lends_weights=True)
        activations = stack.apply(graph, Value("input", stack.shape))
        outputs = [graph.node("Identity", graph.channels_last(activations[tap])) for tap in taps]
        taken = onnx.helper.make_tensor_value_info("input", FLOAT, ["batch", *stack.shape])
        given = [onnx.helper.make_tensor_value_info(name, FLOAT, None) for name in outputs]
        self._session = open_session(graph.finish([taken], given), threads=1, lent=graph.lent)

    def __call__(self, batch: np.ndarray) -> list[np.ndarray]:
        return self._session({"input": np.asarray(batch, np.float32)})


class Speed(NamedTuple):
    """The multiplications that all of a machine's cores do in a second."""

    float32: float
    int8: float


@functools.cache
def measure_speed() -> Speed:
    """Time one small transformer's MLP, which takes about a fifth of a second."""
    layers = [Layer("layer_norm"), Layer("linear", 1536, activation="gelu"), Layer("linear", 384)]
    stack = Sequential((), (), (64, 384)).extend(layers, np.random.default_rng(0))
    batches = [np.random.default_rng(0).standard_normal((4, *stack.shape), np.float32)] * (4 * cores())
    seconds = [_time_batches(OnnxRunner(stack, [-1], int8), batches) for int8 in (False, True)]
    return Speed(*(4 * len(batches) * stack.products / each for each in seconds))


def _time_batches(runner: OnnxRunner, batches: Sequence[np.ndarray]) -> float:
    trials = []
    for _ in range(3):
        start = time.perf_counter()
        list(parallel_map(runner, batches))
        trials.append(time.perf_counter() - start)
    return min(trials)
