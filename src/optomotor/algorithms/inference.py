"""Running a network that is not learning on many images: in onnxruntime if it is large and on a CPU, or else in JAX."""

import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from optomotor.compiling import compiled
from optomotor.data.dataset import Subset
from optomotor.devices import has_accelerator
from optomotor.machine import allocate, cores, parallel_map
from optomotor.nets.sequential import Sequential

if TYPE_CHECKING:
    from optomotor.nets.runtime import OnnxRunner

Images = np.ndarray | Subset

BATCH_VALUES = 2**21
"""A batch's largest layer has about this many numbers, which a CPU's cache can hold."""
LARGE_PRODUCTS = 2e7
"""Below this many multiplications for an image, building a graph for onnxruntime would not pay."""
TRANSFORMER_BATCH_PRODUCTS = 6e9
"""A batch of this many multiplications gives the matrices a few hundred rows."""
CACHE_CHUNK_PRODUCTS = 3e11
"""Features are saved, and progress is shown, after about this many multiplications."""


class Predictor:
    """Runs one network on any number of images. Keep it, if there will be more: it builds its graph only once."""

    def __init__(self, stack: Sequential, int8: bool = False, taps: tuple[int, ...] = (-1,)) -> None:
        """`int8` lets a transformer's matrices multiply in 8 bits, which is twice as fast and a little noisy.

        Each of `taps` is a number of layers whose output is wanted.
        """
        self.stack = stack
        self.taps = taps
        self._shapes = stack.shapes
        is_large = stack.products >= LARGE_PRODUCTS
        self.uses_onnxruntime = is_large and not (has_accelerator() or stack.has_user_module)
        self.int8 = int8 and self.uses_onnxruntime and stack.is_transformer

    def __call__(self, inputs: Images, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Give the output at the last tap."""
        return self.run_taps(inputs, dtype)[-1]

    def run_taps(self, inputs: Images, dtype: DTypeLike = np.float32) -> list[np.ndarray]:
        outputs = [allocate((len(inputs), *self._shapes[tap]), dtype) for tap in self.taps]
        start = 0
        for batches in self.run_batches(inputs, dtype) if len(inputs) else ():
            for output, batch in zip(outputs, batches, strict=True):
                output[start : start + len(batch)] = batch
            start += len(batches[0])
        return outputs

    def run_batches(self, inputs: Images, dtype: DTypeLike = np.float32) -> Iterator[list[np.ndarray]]:
        """Yield the outputs at the taps for a few images at a time. Only JAX rounds them to `dtype`."""
        if not self.uses_onnxruntime:
            forward = functools.partial(_forward, self._on_device, taps=self.taps, dtype=dtype)
            return map_batches(forward, inputs, self.batch_size)
        size = self.batch_size
        batches = (inputs[start : start + size] for start in range(0, len(inputs), size))
        return parallel_map(self._runner, batches, ahead=8) if len(inputs) > size else map(self._runner, batches)

    @functools.cached_property
    def batch_size(self) -> int:
        """In onnxruntime a convolutional network is fastest on one image, whose maps then stay in the CPU's cache."""
        if not self.uses_onnxruntime:
            return batch_size_for(self.stack)
        return int(np.clip(TRANSFORMER_BATCH_PRODUCTS / self.stack.products, 1, 16)) if self.stack.is_transformer else 1

    @functools.cached_property
    def _runner(self) -> "OnnxRunner":
        from optomotor.nets.runtime import OnnxRunner

        return OnnxRunner(jax.tree.map(np.asarray, self.stack), self.taps, self.int8)

    @functools.cached_property
    def _on_device(self) -> Sequential:
        return jax.device_put(self.stack)


def run_network(stack: Sequential, inputs: Images, dtype: DTypeLike = np.float32) -> np.ndarray:
    return Predictor(stack)(inputs, dtype)


class FrozenFeatures:
    """What frozen layers give for some images, in float16. It works a chunk at a time, to show progress."""

    def __init__(self, predictor: Predictor, images: Subset, keep_on_disk: bool) -> None:
        self._predictor = predictor
        self._images = images
        self._keep_on_disk = keep_on_disk and self._predictor.uses_onnxruntime
        self._done = 0

    def compute(self) -> Iterator[float]:
        """Compute those that are missing, and yield the share that is done."""
        batch_size = self._predictor.batch_size
        wanted = np.clip(CACHE_CHUNK_PRODUCTS / max(self._predictor.stack.products, 1), 8 * cores(), 4096)
        chunk_size = math.ceil(wanted / (batch_size * cores())) * batch_size * cores()
        while self._done < len(self._images):
            rows = slice(self._done, self._done + chunk_size)
            pixels = self._images[rows]
            self._features[rows] = self._recall(pixels) if self._keep_on_disk else self._predictor(pixels, np.float16)
            self._done += len(pixels)
            yield self._done / len(self._images)

    @functools.cached_property
    def values(self) -> np.ndarray:
        for _ in self.compute():
            pass
        return self._features

    @functools.cached_property
    def _features(self) -> np.ndarray:
        return allocate((len(self._images), *self._predictor.stack.shapes[-1]), np.float16)

    def _recall(self, pixels: np.ndarray) -> np.ndarray:
        """Take the features from the cache, and compute and add those that it lacks."""
        from optomotor.data.feature_cache import FeatureCache, digest

        cache = FeatureCache(self._network_key)
        keys = [digest(image) for image in pixels]
        known = cache.read(keys)
        if missing := [row for row, key in enumerate(keys) if key not in known]:
            # A short batch would round its sums differently, and a run must not depend on what the cache held.
            padding = missing[:1] * (-len(missing) % self._predictor.batch_size)
            computed = self._predictor(pixels[missing + padding], np.float16)
            new = {keys[row]: features.ravel() for row, features in zip(missing, computed, strict=False)}
            cache.write(new)
            known |= new
        return np.stack([known[key] for key in keys]).reshape(-1, *self._features.shape[1:])

    @functools.cached_property
    def _network_key(self) -> str:
        from optomotor.data.feature_cache import digest

        stack = self._predictor.stack
        description = json.dumps([stack.describe(), self._predictor.int8]).encode()
        return digest(np.frombuffer(description, np.uint8), *jax.tree.leaves(stack)).hex()


def batch_size_for(stack: Sequential) -> int:
    fitting = BATCH_VALUES // max(map(math.prod, stack.shapes)) * (16 if has_accelerator() else 1)
    return min(1 << max(fitting, 1).bit_length() - 1, 512)


def map_batches(function: Callable[[np.ndarray], PyTree], inputs: Images, size: int) -> Iterator[PyTree]:
    """Yield the result of `function` for each batch. Batches have one shape, so that it compiles once.

    The next batch is dispatched before a result is awaited.
    """
    size = min(size, 1 << (len(inputs) - 1).bit_length())
    pending = []
    for start in range(0, len(inputs), size):
        batch = np.asarray(inputs[start : start + size])
        padded = batch[np.minimum(np.arange(size), len(batch) - 1)]
        pending.append((function(padded), len(batch)))
        in_flight = 1 if start + size < len(inputs) else 0
        while len(pending) > in_flight:
            result, count = pending.pop(0)
            yield jax.tree.map(lambda x, count=count: np.asarray(x)[:count], result)


@functools.partial(compiled, static=("taps", "dtype"))
def _forward(stack: Sequential, inputs: jax.Array, taps: tuple[int, ...], dtype: DTypeLike) -> list[jax.Array]:
    outputs = stack.outputs(inputs)
    return [outputs[tap].astype(dtype) for tap in taps]
