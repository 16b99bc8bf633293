"""The kind of task for images that have a class each."""

import functools
from typing import TYPE_CHECKING

from optomotor.data.image_set import ImageSet
from optomotor.jsontypes import Json
from optomotor.tasks.images.kind import ImageKind

if TYPE_CHECKING:
    from optomotor.algorithms.stages import ImageNetwork
    from optomotor.tasks.images.objective import AnyObjective


class Classification(ImageKind):
    name = "classification"
    subject = "images with a class each"
    metric = "accuracy"
    takes_init = True
    ranks_classes = True

    @functools.cached_property
    def objective(self) -> "AnyObjective":
        from optomotor.tasks.classification.objective import ClassificationObjective

        return ClassificationObjective(self, self.uses_labels)

    def fits(self, images: ImageSet) -> bool:
        return bool(images.classes) and not images.boxes

    def describe_prediction(self, line: Json) -> str:
        return "; ".join(f"{each['label']} {each['probability']:.3f}" for each in line.get("top", [line]))

    def table_columns(self, network: "ImageNetwork", top: int | None) -> list[str]:
        ranks = range(2, min(top or 1, len(self.objective.classes(network) or ())) + 1)
        return ["label", "probability", *(f"{key}_{rank}" for rank in ranks for key in ("label", "probability"))]

    def table_row(self, network: "ImageNetwork", line: Json) -> list[object]:
        return [each[key] for each in line.get("top", [line]) for key in ("label", "probability")]
