"""A trained autoencoder: in Python, and its encoder as an ONNX file."""

import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from optomotor.algorithms.encoder_decoder import EncoderDecoder
from optomotor.data.pictures import ImageInfo
from optomotor.exports.signatures import IMAGE, Signature, TensorSpec
from optomotor.jsontypes import Json
from optomotor.nets.onnx_graph import OnnxGraph, Value
from optomotor.nets.runtime import Session
from optomotor.tasks.images.models import ImageModel, image_spec
from optomotor.tasks.kind import PredictOptions


class AutoencoderModel(ImageModel[EncoderDecoder]):
    def predict(self, images: object) -> np.ndarray:
        """The code."""
        return self.encode(images)

    def reconstruct(self, images: object) -> np.ndarray:
        """The image that is made from the code, as bytes at the network's size. A grey one has no channel axis."""
        pixels, _, several = self._read(images)
        made = np.concatenate(
            [(255 * x.clip(0, 1) + 0.5).astype(np.uint8) for _, x, _ in self.network.reconstructions(pixels)]
        )
        made = made[..., 0] if made.shape[3] == 1 else made
        return made if several else made[0]

    @property
    def components(self) -> np.ndarray:
        """The first layer's weights, a row for each unit. For `pca` these are the principal components."""
        weight = np.asarray(self.network.encoder.weights[1]["weight"])
        return weight.reshape(-1, weight.shape[-1]).T

    def answers(self, pixels: np.ndarray, headers: Sequence[ImageInfo], options: PredictOptions) -> list[Json]:
        return [
            {"mse": float(f"{error:.6g}"), "code": [float(f"{value:.6g}") for value in code]}
            for codes, _, errors in self.network.reconstructions(pixels)
            for code, error in zip(codes, errors, strict=True)
        ]


def encoder_signature(autoencoder: EncoderDecoder) -> Signature:
    model, encoder = AutoencoderModel(autoencoder), jax.tree.map(np.asarray, autoencoder.encoder)
    code = TensorSpec("code", "float32", (math.prod(encoder.shapes[-1]),), "The image's code.")

    def flatten(graph: OnnxGraph, activations: list[Value]) -> list[Value]:
        return [graph.reshape(activations[-1], code.shape)]

    def differences(session: Session, images: np.ndarray) -> Iterator[np.ndarray]:
        codes = model.predict(images)
        yield np.abs(session({IMAGE: images})[0] - codes) / (np.abs(codes).max() + 1e-9)

    return Signature("encoder", [image_spec(autoencoder)], [code], differences, stack=encoder, record=flatten)
