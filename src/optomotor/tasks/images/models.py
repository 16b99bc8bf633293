"""What `load` gives for a run on images. An image is a path, a PIL image or an array; several give several answers."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from optomotor.algorithms.inference import Predictor, batch_size_for
from optomotor.algorithms.stages import ImageNetwork
from optomotor.data.dataset import Subset
from optomotor.data.pictures import PADDING, ImageInfo, Picture, UnreadableImage, as_pictures, load_resized
from optomotor.errors import BadInput
from optomotor.exports.signatures import IMAGE, TensorSpec
from optomotor.jsontypes import Json
from optomotor.machine import parallel_map
from optomotor.nets.runtime import Session
from optomotor.tasks.kind import PredictOptions

Network = TypeVar("Network", bound=ImageNetwork)
Framed = tuple[np.ndarray, ImageInfo]


class ImageModel(abc.ABC, Generic[Network]):
    def __init__(self, network: Network) -> None:
        self.network: Network = network
        self._encoder = Predictor(network.encoder)
        self.batch = max(batch_size_for(network.encoder), 16)

    def encode(self, images: object) -> np.ndarray:
        """The features that the network's last layers work from, as one vector for each image."""
        pixels, _, several = self._read(images)
        codes = self._encoder(pixels).reshape(len(pixels), -1)
        return codes if several else codes[0]

    def framed(self, picture: Picture) -> Framed:
        return self._resize(picture)

    @abc.abstractmethod
    def answers(self, pixels: np.ndarray, headers: Sequence[ImageInfo], options: PredictOptions) -> list[Json]:
        """For framed images, what the `predict` verb says of each."""

    def _read(self, images: object) -> tuple[np.ndarray, Sequence[ImageInfo], bool]:
        """Give the images in the network's size, their headers, and whether the caller gave several."""
        pictures, several = self._list_pictures(images)
        files = several and not isinstance(pictures[0], np.ndarray)
        read = functools.partial(read_or_refuse, self._resize)
        pixels, headers = zip(*(parallel_map if files else map)(read, pictures), strict=True)
        return np.stack(pixels), headers, several

    def _list_pictures(self, images: object) -> tuple[list[Picture], bool]:
        pictures, several = as_pictures(images, self.network.pixel_range)
        if not pictures:
            raise BadInput("Give at least one image.")
        return pictures, several

    def _resize(self, picture: Picture) -> Framed:
        return load_resized(picture, self.network.frame, self.network.keeps_aspect, self.network.pixel_range)


def read_or_refuse(read: Callable[[Picture], Framed], picture: Picture) -> Framed:
    try:
        return read(picture)
    except UnreadableImage as reason:
        raise BadInput(f"{picture} cannot be read: {reason}.") from None


def image_spec(network: ImageNetwork) -> TensorSpec:
    """Describe the ONNX file's input."""
    height, width, channels = network.frame
    colours = "RGB" if channels == 3 else "Grey"
    about = f"{colours} bytes, NHWC, upright. The network works at {width}×{height}. "
    if network.keeps_aspect:
        about += f"An image keeps its shape in the top left corner, and the rest is filled with {PADDING}."
    else:
        about += "An image is stretched to that size."
    if network.pixel_range:
        about += " Scale the sensor's values first, so that {:g} is 0 and {:g} is 255.".format(*network.pixel_range)
    return TensorSpec(
        IMAGE, "uint8", (height, width, channels), about, resize="pad" if network.keeps_aspect else "stretch"
    )


def run_file(session: Session, images: Subset) -> list[np.ndarray]:
    """Give each output of an ONNX file, for all of the images."""
    batches = [session({IMAGE: images[start : start + 4]}) for start in range(0, len(images), 4)]
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]
