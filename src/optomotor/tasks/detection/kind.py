"""The kind of task for images with boxes."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from optomotor.data.image_set import ImageSet
from optomotor.jsontypes import Json
from optomotor.tasks.images.kind import ImageKind
from optomotor.tasks.kind import PredictOptions
from optomotor.training.folder import RunFolder

if TYPE_CHECKING:
    from optomotor.algorithms.stages import ImageNetwork
    from optomotor.tasks.images.objective import AnyObjective


class Detection(ImageKind):
    name = "detection"
    subject = "images with boxes"
    metric = "map50"
    keeps_aspect = True
    takes_init = True
    curve_caption = "Rings are checks on the validation images."

    @functools.cached_property
    def objective(self) -> "AnyObjective":
        from optomotor.tasks.detection.objective import DetectionObjective

        return DetectionObjective(self, self.uses_labels)

    def fits(self, images: ImageSet) -> bool:
        return bool(images.boxes)

    def predict(
        self, run: RunFolder, network: "ImageNetwork", files: Sequence[str], options: PredictOptions
    ) -> Iterator[Json]:
        from optomotor.tasks.detection.outputs import predict_boxes

        return predict_boxes(run, self.objective.make_model(network), files, options)

    def set_min_score(self, network: "ImageNetwork", min_score: float, run: RunFolder) -> "ImageNetwork":
        return dataclasses.replace(network, thresholds=(min_score,) * len(self.objective.classes(network) or ()))

    def table_columns(self, network: "ImageNetwork", top: int | None) -> list[str]:
        return ["count", *(f"count_{name}" for name in self.objective.classes(network) or ())]

    def table_row(self, network: "ImageNetwork", line: Json) -> list[object]:
        counts = collections.Counter(box["label"] for box in line["boxes"])
        return [counts.total(), *(counts[name] for name in self.objective.classes(network) or ())]

    def describe_prediction(self, line: Json) -> str:
        boxes = [f"{b['label']} {b['score']:.2f} at {','.join(f'{x:.0f}' for x in b['box'])}" for b in line["boxes"]]
        return "; ".join(boxes) or "nothing"
