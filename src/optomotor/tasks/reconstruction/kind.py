"""The kind of task for images without labels, or whose labels are to be ignored."""

import functools
import math
from typing import TYPE_CHECKING

from optomotor.data.image_set import ImageSet
from optomotor.jsontypes import Json
from optomotor.tasks.images.kind import ImageKind
from optomotor.training.progress import format_number

if TYPE_CHECKING:
    from optomotor.algorithms.stages import ImageNetwork
    from optomotor.tasks.images.objective import AnyObjective


class Reconstruction(ImageKind):
    name = "reconstruction"
    subject = "images with no labels"
    metric = "mse"
    lower_is_better = True
    uses_labels = False

    @functools.cached_property
    def objective(self) -> "AnyObjective":
        from optomotor.tasks.reconstruction.objective import ReconstructionObjective

        return ReconstructionObjective(self, self.uses_labels)

    def fits(self, images: ImageSet) -> bool:
        return True

    def describe_prediction(self, line: Json) -> str:
        return f"mse {format_number(line['mse'])}"

    def table_columns(self, network: "ImageNetwork", top: int | None) -> list[str]:
        return ["mse", *(f"code_{number}" for number in range(math.prod(network.encoder.shapes[-1])))]

    def table_row(self, network: "ImageNetwork", line: Json) -> list[object]:
        return [line["mse"], *line["code"]]
