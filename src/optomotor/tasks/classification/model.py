"""A trained classifier: in Python, and as an ONNX file."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from optomotor.algorithms.calibration import softmax
from optomotor.algorithms.classifier import Classifier
from optomotor.algorithms.inference import Predictor
from optomotor.data.pictures import ImageInfo
from optomotor.exports.signatures import IMAGE, Signature, TensorSpec
from optomotor.jsontypes import Json
from optomotor.nets.onnx_graph import OnnxGraph, Value
from optomotor.nets.runtime import Session
from optomotor.tasks.images.models import ImageModel, image_spec
from optomotor.tasks.kind import PredictOptions


class ClassifierModel(ImageModel[Classifier]):
    def __init__(self, network: Classifier) -> None:
        super().__init__(network)
        self._logits = Predictor(network.stack)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.network.classes

    def predict(self, images: object) -> str | list[str]:
        """The name of the likeliest class."""
        best = self.probabilities(images).argmax(-1)
        return [self.classes[label] for label in best] if best.ndim else self.classes[best]

    def probabilities(self, images: object) -> np.ndarray:
        """In the order of `classes`."""
        pixels, _, several = self._read(images)
        probabilities = softmax(self._logits(pixels))
        return probabilities if several else probabilities[0]

    def answers(self, pixels: np.ndarray, headers: Sequence[ImageInfo], options: PredictOptions) -> list[Json]:
        answers = []
        for row in softmax(self._logits(pixels)):
            likeliest = np.argsort(-row, kind="stable")[: options.top or 1]
            ranking = [{"label": self.classes[k], "probability": round(float(row[k]), 6)} for k in likeliest]
            answers.append({**ranking[0], "top": ranking} if options.top else ranking[0])
        return answers


def classifier_signature(classifier: Classifier) -> Signature:
    model, stack = ClassifierModel(classifier), jax.tree.map(np.asarray, classifier.stack)
    outputs = [
        TensorSpec("probabilities", "float32", (len(classifier.classes),), "In the order of classes."),
        TensorSpec("label", "int64", (), "The likeliest class's place in classes."),
    ]

    def classify(images: jax.Array) -> list[jax.Array]:
        logits = stack(images)
        return [jax.nn.softmax(logits), logits.argmax(1)]

    def record_answers(graph: OnnxGraph, activations: list[Value]) -> list[Value]:
        logits = activations[-1]
        return [graph.softmax(logits), Value(graph.node("ArgMax", logits.name, axis=1, keepdims=0), ())]

    def differences(session: Session, images: np.ndarray) -> Iterator[np.ndarray]:
        probabilities, _ = session({IMAGE: images})
        yield np.abs(probabilities - model.probabilities(images))

    signature = Signature("classifier", [image_spec(classifier)], outputs, differences, classes=classifier.classes)
    if stack.has_user_module:
        return signature._replace(function=classify)
    return signature._replace(stack=stack, record=record_answers)
