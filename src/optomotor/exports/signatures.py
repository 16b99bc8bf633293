"""What a kind of task says of its ONNX file: the function to convert, its inputs and outputs, and its check."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
import onnx
from jaxtyping import Array, ArrayLike
from PIL import Image

from optomotor.jsontypes import Json
from optomotor.nets.onnx_graph import OnnxGraph, Value
from optomotor.nets.runtime import Session
from optomotor.nets.sequential import Sequential

NOISE = "noise"
IMAGE = "image"


class TensorSpec(NamedTuple):
    """An input or an output."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    """Without the batch axis."""
    about: str
    optional: bool = False
    """An input that is all ones when it is left out."""
    resize: Literal["stretch", "pad"] | None = None
    """For the input `IMAGE`: the file takes any size, and brings it to `shape` in this way."""
    boxes: bool = False
    """The first output holds corners in the resized image, which the file scales back to the given one."""


class Signature(NamedTuple):
    """The file runs the input through `stack`, and then `record`, and then `function`. It may lack any of them."""

    name: str
    """The `kind` in the file's metadata."""
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    differences: Callable[..., Iterable[ArrayLike]]
    """Compare a `Session` of the file with `predict`. Each difference is a share of the answer's range.

    If the file resizes images, this also gets the batch to compare on. Otherwise it makes up its own inputs.
    """
    function: Callable[..., Sequence[Array]] | None = None
    """JAX code on batches, which jax2onnx converts."""
    stack: Sequential | None = None
    """Layers that take the image. They give a plainer and faster graph than jax2onnx would make of them."""
    record: Callable[[OnnxGraph, list[Value]], Sequence[Value]] = lambda graph, activations: activations[-1:]
    """Gets what each of the stack's layers gives, and chooses the function's inputs or else the outputs."""
    classes: tuple[str, ...] = ()
    batched: bool = True
    """If not, the function takes one example, and the file runs it on each in turn."""
    draws: Literal["uniform", "normal"] | None = None
    """The distribution of the last input, `NOISE`, which the finished file draws by itself."""
    portable: "Signature | None" = None
    """The form for --portable, if this one has loops or branches."""
    is_always_portable: bool = False
    has_transformer: bool = False
    """Whether `record` adds one, beside any in `stack`."""
    finish: Callable[[onnx.ModelProto], None] | None = None
    """Adds last nodes, which would hide some of what the check and the score must see."""
    facts: Json | None = None
    """More for the file's metadata. `export` prints a `note`."""


class Examples(Protocol):
    """The images that a run learnt from and was scored on."""

    @property
    def metric(self) -> str: ...

    @property
    def training(self) -> np.ndarray:
        """A sample of the training images, in the network's size."""

    @property
    def pictures(self) -> list[np.ndarray]:
        """A few in several other sizes and shapes."""

    def score(self, session: Session) -> float | None:
        """Score a file on the test images, if there are any."""

    def keeps_answers(self, session: Session, quantised: Session) -> bool:
        """Whether the second file is about as good as the first. It does not look at the test images."""


def make_up_images(shape: Sequence[int], count: int = 4) -> np.ndarray:
    """Make smooth random pictures of that height, width and number of channels."""
    rng = np.random.default_rng(0)
    rows, columns, channels = shape
    blots = [Image.fromarray(rng.integers(256, size=(9, 12, 3), dtype=np.uint8)) for _ in range(count)]
    images = [np.asarray(blot.resize((columns, rows), Image.Resampling.BICUBIC)) for blot in blots]
    return np.stack(images)[..., :channels]
