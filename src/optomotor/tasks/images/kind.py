"""The part of the protocol that the kinds of task on images have in common."""

import abc
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from optomotor import settings
from optomotor.data.discovery import find_images
from optomotor.data.drives.layouts import drive_paths
from optomotor.data.image_set import ImageSet
from optomotor.data.shapes import BUILT_IN
from optomotor.data.splits import SplitSettings
from optomotor.errors import BadInput
from optomotor.jsontypes import Json
from optomotor.reports.figures import Figures, RunRecord
from optomotor.tasks.images.settings import ImageSettings
from optomotor.tasks.kind import Listing, ModelRequest, PredictOptions, Task, TrainRequest, format_score
from optomotor.tasks.loading import load_network
from optomotor.tasks.stored import StoredDataKind
from optomotor.training.config import Config
from optomotor.training.folder import Arrays, RunFolder

if TYPE_CHECKING:
    from optomotor.algorithms.stages import ImageNetwork
    from optomotor.exports.signatures import Examples, Signature
    from optomotor.nets.sequential import Sequential
    from optomotor.tasks.images.objective import AnyObjective
    from optomotor.training.plan import Plan

ARRAYS = "python:arrays"
"""The task's name when the images were given in memory."""


class ImageKind(StoredDataKind["ImageNetwork"]):
    missing_data_prefix = "The run's images are"
    counts_epochs = True
    uses_labels: ClassVar[bool] = True
    curve_caption = "Rings are checks on the validation images. The plain line is training's own minibatches."

    @property
    @abc.abstractmethod
    def objective(self) -> "AnyObjective": ...

    @abc.abstractmethod
    def fits(self, images: ImageSet) -> bool:
        """Whether the set has the labels that this kind needs."""

    def recognises(self, task: Task) -> bool:
        _refuse_lost_arrays(task.given)
        return self.holds_data(task) and self.fits(task.read(read_images))

    def holds_data(self, task: Task) -> bool:
        given = task.given
        if isinstance(given, str) and self.is_built_in(given):
            return True
        if drives := task.read(drive_paths):  # Frames that are files are also images without labels.
            return not self.uses_labels and drives[0].is_dir() and any(map(Path.is_dir, drives[0].iterdir()))
        if isinstance(given, str):
            return os.path.exists(os.path.expanduser(given))  # noqa: PTH110, PTH111  (It may be no valid path.)
        return isinstance(given, os.PathLike | tuple | list | Mapping) or hasattr(given, "__array__")

    def is_built_in(self, name: str) -> bool:
        return name.lower() in BUILT_IN

    def task_name(self, task: Task) -> str:
        return super().task_name(task) if isinstance(task.given, str | os.PathLike) else ARRAYS

    def saved_task(self, config: Config, run: RunFolder | None = None, began_in: Path | None = None) -> Task:
        _refuse_lost_arrays(config.task)
        return super().saved_task(config, run, began_in)

    def data_paths(self, task: Task) -> list[Path]:
        is_file = isinstance(task.given, str | os.PathLike) and not self.is_built_in(str(task.given))
        return [Path(self.task_name(task)).expanduser()] if is_file else []

    def setting_groups(self) -> list[type]:
        return [ImageSettings, SplitSettings]

    @contextlib.contextmanager
    def plan(self, request: TrainRequest) -> Iterator["Plan"]:
        images = request.task.read(read_images)
        if not self.fits(images):
            raise BadInput(f"{request.config.algo} learns from {self.subject}, and these are not such images.")

        from optomotor.compiling import jax_session
        from optomotor.tasks.images.planning import make_plan

        with jax_session():
            yield make_plan(self.objective, request, images)

    def restore(self, arrays: Arrays, header: Json, encoder_module: object) -> "ImageNetwork":
        from optomotor.tasks.images.saving import restore_network

        return restore_network(self.objective, arrays, header, encoder_module)

    def make_model(self, network: "ImageNetwork") -> object:
        return self.objective.make_model(network)

    def lend_encoder(self, network: "ImageNetwork") -> "Sequential":
        return network.encoder

    def evaluate(self, request: ModelRequest) -> Json:
        config, folder, task = request.config, request.folder, request.task
        settings.refuse_unknown([*request.settings, *(["episodes"] if request.episodes else [])], (), "Scoring images")
        images = (task or self.saved_task(config, folder)).read(read_images)
        name = self.task_name(task) if task else config.task
        is_own_set = task is None or name == config.task != ARRAYS

        from optomotor.compiling import jax_session
        from optomotor.tasks.images.results import evaluate_network

        with jax_session():
            network = load_network(folder, request.encoder_module, self.name)
            return {
                "task": name,
                "metric": self.metric,
                **evaluate_network(self.objective, network, images, folder, is_own_set),
            }

    def predict(
        self, run: RunFolder, network: "ImageNetwork", files: Sequence[str], options: PredictOptions
    ) -> Iterator[Json]:
        from optomotor.tasks.predictions import predict_lines

        return predict_lines(run, self.objective.make_model(network), files, options)

    def signature(self, network: "ImageNetwork") -> "Signature":
        return self.objective.signature(network)

    def export_examples(self, request: ModelRequest, network: "ImageNetwork", required: bool) -> "Examples | None":
        from optomotor.tasks.images.examples import RunExamples

        try:
            images = (request.task or self.saved_task(request.config, request.folder)).read(read_images)
            return RunExamples(self.objective, network, images, request.folder)
        except BadInput:
            if required or request.task:
                raise
            return None  # A run that was copied to another machine is checked on made-up images alone.

    def figures(self, run: RunRecord) -> Figures:
        return self.objective.figures(run)

    def describe_score(self, result: Json) -> str:
        if result["score"] is None:
            return "There is no score, since every image was trained on."
        return f"{self.metric} {format_score(result)} on {result['images']:,} test images"

    def listing(self) -> Listing:
        entries = {
            "tasks": {name: {"about": draw.__doc__, "settings": []} for name, draw in BUILT_IN.items()},
            "image_settings": [each for group in self.setting_groups() for each in settings.describe(group)],
        }
        return Listing(entries, {"image_settings": "SETTINGS OF ANY RUN ON IMAGES"})


def read_images(task: object) -> ImageSet:
    return find_images(str(Path(task)) if isinstance(task, os.PathLike) else task)


def _refuse_lost_arrays(task: object) -> None:
    if isinstance(task, str) and task == ARRAYS:
        raise BadInput("The run's images were arrays, which it does not keep. Pass them again as the task.")
