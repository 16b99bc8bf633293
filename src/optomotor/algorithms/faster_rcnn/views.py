"""The examples that a detector learns from: augmented crops, as the frozen layers' feature maps.

On a CPU the frozen layers can cost more than the rest of an update, so each view is used several times, far apart.
This is data echoing (Choi et al. 2019). A view depends only on the seed and its number, so a resume makes the same.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from optomotor.algorithms.faster_rcnn import augment
from optomotor.algorithms.faster_rcnn.context import CONTEXT_LEVEL
from optomotor.algorithms.faster_rcnn.detector import BoxedImages, scale_images
from optomotor.algorithms.faster_rcnn.network import Geometry
from optomotor.algorithms.faster_rcnn.targets import AnchorTargets, assign_anchors
from optomotor.algorithms.faster_rcnn.tiling import Tiling
from optomotor.algorithms.inference import FrozenFeatures, Predictor
from optomotor.algorithms.stages import UpdateStep
from optomotor.data.dataset import Subset
from optomotor.data.image_set import Boxes
from optomotor.machine import parallel_map
from optomotor.nets.sequential import Sequential

POOL_BYTES = 4e8
"""The memory for the views that will be used again."""
VIEWS_PER_DECODING = 24
"""A large image is slow to decode, so this many views are cut from it in a row."""
BALANCE = 0.5
"""A class's objects are chosen in proportion to its count to the power of minus this."""

Made = TypeVar("Made")


class View(NamedTuple):
    """Its arrays have a batch axis of one."""

    maps: list[np.ndarray]
    """The frozen layers' maps. The last is the input of the tuned layers."""
    context: list[np.ndarray]
    """The context network's map, if there is one."""
    boxes: Boxes
    mirrored: bool


Example = tuple[View, AnchorTargets]


class ViewMaker:
    """Cuts views in the size that `backbone` takes. The first `frozen` of its layers do not learn.

    `context` gives the context network's own grid of patches for a whole image.
    """

    def __init__(
        self, images: Subset, tiling: Tiling | None, backbone: Sequential, frozen: int, context: Predictor | None
    ) -> None:
        self.images: BoxedImages = scale_images(images, tiling)
        self.geometry = Geometry.of(backbone)
        self.in_a_row = VIEWS_PER_DECODING if tiling else 1
        self._frame = images.frame
        taps = (*(tap for tap in self.geometry.taps if tap < frozen), frozen)
        self._frozen = Predictor(backbone[:frozen], int8=True, taps=taps)
        self._context = context and FrozenFeatures(context, images, keep_on_disk=True)
        context_values = math.prod(self.geometry.maps[CONTEXT_LEVEL]) * context.stack.shapes[-1][2] if context else 0
        self.view_bytes = 2 * (sum(math.prod(backbone.shapes[tap]) for tap in taps) + context_values)
        self._load = functools.lru_cache(2)(self.images.__getitem__)
        self._loading = threading.Lock()
        labels = np.concatenate([np.zeros(0, int), *(images.boxes(row).labels for row in range(len(images)))])
        self.class_weights = np.maximum(np.bincount(labels), 1) ** -BALANCE

    def prepare(self) -> Iterator[float]:
        """Run the context network on every image, and yield the share that is done."""
        return self._context.compute() if self._context else iter(())

    def choose_window(self, row: int, rng: np.random.Generator, augmented: bool) -> augment.Window:
        size = self.geometry.frame[1], self.geometry.frame[0]
        boxes, extent = self.images.boxes(row), self.images.extent(row)
        return augment.choose_window(boxes, extent, size, self.class_weights, rng, augmented)

    def make_view(self, row: int, window: augment.Window, tinting: np.random.Generator | None = None) -> View:
        with self._loading:
            image = self._load(row)
        pixels = augment.crop_pixels(image, window)
        pixels = augment.tint(pixels, tinting)[None] if tinting else pixels[None]
        # Each view goes through alone, so that its maps never depend on the rest of a batch.
        maps = self._frozen.run_taps(pixels, np.float16) if self._frozen.stack.layers else [pixels]
        context = []
        if self._context:
            rows, columns = self.geometry.maps[CONTEXT_LEVEL]
            covered = self._frame[1], self._frame[0]
            stride = self.geometry.strides[CONTEXT_LEVEL]
            cropped = augment.crop_map(self._context.values[row], covered, window, (columns, rows), stride)
            context = [cropped[None].astype(np.float16)]
        return View(maps, context, augment.crop_boxes(self.images.boxes(row), window), window.mirrored)

    def map(self, function: Callable[[int], Made], items: Sequence[int]) -> list[Made]:
        """onnxruntime gives each view one core, so several go through it at a time."""
        is_parallel = self._frozen.uses_onnxruntime and len(items) > 1
        return list(parallel_map(function, items) if is_parallel else map(function, items))


class ViewStream:
    """The training views. Each is used `echoes` times, and after `most` of them they repeat."""

    def __init__(self, maker: ViewMaker, anchors: np.ndarray, echoes: int, most: int | None) -> None:
        self._maker = maker
        self._echoes = echoes
        self._most = most
        self._pool_size = max(int(POOL_BYTES / maker.view_bytes), echoes)
        self._anchors = anchors.T
        self._pool: dict[int, Example] = {}

    def take_batch(self, step: UpdateStep, size: int) -> list[Example]:
        numbers = [self._view_number(place) for place in range(step.step * size, (step.step + 1) * size)]
        missing = sorted(set(numbers) - self._pool.keys())
        made = self._maker.map(functools.partial(self._make, seed=step.seed), missing)
        self._pool.update(zip(missing, made, strict=True))
        batch = [self._pool[number] for number in numbers]
        while len(self._pool) > (self._pool_size if self._echoes > 1 or self._most else 0):
            del self._pool[next(iter(self._pool))]
        return batch

    def _view_number(self, place: int) -> int:
        """One place in `echoes` takes a new view. The others take ones from evenly further back."""
        newest, echo = divmod(place, self._echoes)
        number = newest - echo * (self._pool_size // self._echoes)
        if number < 0:  # Training has only just begun.
            number = int(np.random.default_rng(place).integers(newest + 1))
        return number % self._most if self._most else number

    def _make(self, number: int, seed: int) -> Example:
        visit = UpdateStep(seed, number // self._maker.in_a_row, 0.0)
        (row,) = visit.rows(len(self._maker.images), 1).tolist()
        rng = np.random.default_rng([seed, 5, number])
        view = self._maker.make_view(row, self._maker.choose_window(row, rng, augmented=True), rng)
        return view, assign_anchors(self._anchors, view.boxes, rng)
