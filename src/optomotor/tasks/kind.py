"""The protocol for a kind of task. The verbs, the report, export and sweeps know this, and no particular kind.

A kind's own module imports no JAX, so that bad input is answered at once and an environment's worker processes start
while JAX loads. Its methods import what they need.
"""

import abc
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar, cast

from optomotor.errors import BadInput
from optomotor.jsontypes import Json
from optomotor.reports.figures import Figures, RunRecord
from optomotor.training.config import Config
from optomotor.training.folder import Arrays, RunFolder
from optomotor.training.progress import format_number, format_standard_error, say

if TYPE_CHECKING:
    from optomotor.exports.signatures import Examples, Signature
    from optomotor.nets.sequential import Sequential
    from optomotor.training.plan import Plan

T = TypeVar("T")
Network = TypeVar("Network")

FRESH_SEED_OFFSET = 1_000_000


@dataclasses.dataclass(frozen=True)
class Task:
    """What is to be learnt: a name, a path, arrays, or an environment."""

    given: object
    from_caller: bool = False
    """It is a verb's TASK argument, and was not read from a file. Only then is code that it names imported."""
    _readings: dict[object, object] = dataclasses.field(default_factory=dict, init=False, repr=False, compare=False)

    def read(self, reader: Callable[[object], T]) -> T:
        """Call `reader` on what was given, once only, since several kinds may look at the same files."""
        if reader not in self._readings:
            self._readings[reader] = reader(self.given)
        return cast(T, self._readings[reader])


@dataclasses.dataclass(frozen=True)
class TrainRequest:
    """What a kind is asked to plan."""

    task: Task
    config: Config
    """It names the kind and the algorithm."""
    import_algorithm: Callable[[], type]
    """Calling this imports JAX, so do not read `algorithm` until the task is open."""
    encoder_module: object = None
    """The user's own Equinox module, if `encoder=` was one."""
    resumed: RunFolder | None = None
    ray: str | None = None
    quiet: bool = False
    algorithm_was_named: bool = False
    """The user chose the algorithm, and it is not merely the default."""

    @functools.cached_property
    def algorithm(self) -> type[Any]:
        return self.import_algorithm()

    def say(self, text: str) -> None:
        say(text, self.quiet)


@dataclasses.dataclass(frozen=True)
class ModelRequest:
    """What `eval` or `watch` asks of a trained model. What is None stays as the run had it."""

    folder: RunFolder
    config: Config
    task: Task | None = None
    seed: int | None = None
    episodes: int | None = None
    deterministic: bool | None = None
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    encoder_module: object = None

    @property
    def scoring_seed(self) -> int:
        """By default it is not the run's own, so that `eval` plays other episodes than the final score did."""
        return (self.config.seed + FRESH_SEED_OFFSET) % 2**63 if self.seed is None else self.seed


class PredictOptions(NamedTuple):
    min_score: float | None = None
    out: Path | None = None
    coco: Path | None = None
    top: int | None = None
    labels: Path | None = None


class Listing(NamedTuple):
    """A kind's part of what `list` shows."""

    entries: Json
    """To be merged into the listing: built-in `tasks`, and lists of settings."""
    headings: Mapping[str, str]
    """The heading of each list of settings."""


class Kind(abc.ABC, Generic[Network]):
    """`Network` is what the kind's model file holds."""

    name: ClassVar[str]
    subject: ClassVar[str]
    """What such a task is, for messages, as in "an environment"."""
    metric: ClassVar[str]
    lower_is_better: ClassVar[bool] = False
    counts_epochs: ClassVar[bool] = False
    """Its budget may be given in passes over the data."""
    uses_cluster: ClassVar[bool] = False
    """One run can be spread over a Ray cluster."""
    takes_init: ClassVar[bool] = False
    """A run can start from the whole model of another."""
    ranks_classes: ClassVar[bool] = False
    """Its `predict` can list the likeliest few."""
    keeps_aspect: ClassVar[bool] = False
    """Its images are always padded to the network's size, and not stretched."""
    sweep_settings: ClassVar[Mapping[str, object]] = {}
    """Defaults for a sweep's runs, each of which must give a validation score."""
    curve_caption: ClassVar[str] = ""
    video_caption: ClassVar[str] = ""

    # Finding the task.

    @abc.abstractmethod
    def recognises(self, task: Task) -> bool: ...

    def task_name(self, task: Task) -> str:
        """Give the name that the run's config records."""
        if isinstance(task.given, os.PathLike):
            return str(Path(task.given))
        if isinstance(task.given, str):
            return task.given
        return f"python:{getattr(task.given, '__name__', type(task.given).__name__)}"

    def saved_task(self, config: Config, run: RunFolder | None = None, began_in: Path | None = None) -> Task:
        """Find the task that a config names. `run` may know where its data are, and `began_in` anchors its paths."""
        return Task(config.task)

    def require_same_task(self, task: Task, saved: Config, run: RunFolder) -> None:
        """Raise BadInput if the task's name shows that it is not the one that the run trained on."""

    def resume_arguments(self, config: Config) -> list[str]:
        """Give the further command-line arguments that `optomotor resume RUN` needs."""
        return []

    def data_paths(self, task: Task) -> list[Path]:
        """Give the files and folders that a cluster's workers need."""
        return []

    def portable_task(self, task: Task) -> Task:
        """Give a task that has no `data_paths` in a form that another machine can open."""
        return Task(task.given, task.from_caller)

    def record_paths(self, run: RunFolder, paths: Sequence[Path]) -> None:
        """Make a run that a cluster's worker trained name these `data_paths`, and not the worker's copies."""

    # Training.

    def setting_groups(self) -> list[type]:
        """Give the dataclasses that declare what `--set` takes, besides the algorithm's."""
        return []

    @abc.abstractmethod
    def plan(self, request: TrainRequest) -> contextlib.AbstractContextManager["Plan"]:
        """Open the task, check the request, and fill in the defaults. The task is closed when the context ends."""

    # Using the model.

    @abc.abstractmethod
    def restore(self, arrays: Arrays, header: Json, encoder_module: object) -> Network:
        """Rebuild what a model file holds. A misfit between header and arrays is a ValueError or a LookupError."""

    def make_model(self, network: Network) -> object:
        """Make what `optomotor.load` gives."""
        return network

    def lend_encoder(self, network: Network) -> "Sequential | None":
        """Give the layers that `--encoder` starts another run from, if there are any."""
        return None

    @abc.abstractmethod
    def evaluate(self, request: ModelRequest) -> Json:
        """Give the keys of `eval`'s result: at least `metric` and `score`."""

    def predict(
        self, run: RunFolder, network: Network, files: Sequence[str], options: PredictOptions
    ) -> Iterator[Json]:
        """Give a line for each image or frame in the files."""
        raise BadInput(f"{run.path} takes no images. Use it from Python: optomotor.load(RUN).predict(…).")

    def watch(self, request: ModelRequest, path: Path) -> None:
        """Film the model at work."""
        raise BadInput(
            f"{request.folder.path} is a run on {self.subject}, so there is no policy to watch. Try: optomotor predict"
        )

    def preview(self, task: Task, out: Path | None, seed: int | None, changes: Mapping[str, object]) -> Path | None:
        """Film the task itself, when `watch` is given one in place of a run. None if there is nothing to film."""
        return None

    def choose_actions(self, network: Network, deterministic: bool, run: RunFolder) -> Network:
        """Make a policy take its best actions, or sample them."""
        raise BadInput(f"--deterministic and --stochastic are for a policy in a world, and {run.path} is not one.")

    def set_min_score(self, network: Network, min_score: float, run: RunFolder) -> Network:
        """Give every class of a detector the same threshold."""
        raise BadInput(f"--min-score is for boxes, and {run.path} is not a detector.")

    @abc.abstractmethod
    def signature(self, network: Network) -> "Signature":
        """Say what the ONNX file computes, and how it is checked."""

    def export_examples(self, request: ModelRequest, network: Network, required: bool) -> "Examples | None":
        """Give the run's own images, to check its ONNX file on. They are `required` for quantising it."""
        if required:
            raise BadInput(
                f"--int8 is calibrated on a set of images, and {request.folder.path} is a run on {self.subject}."
            )
        return None

    def table_columns(self, network: Network, top: int | None) -> list[str]:
        """Name the columns of `predict --csv` that hold the model's answer."""
        return []

    def table_row(self, network: Network, line: Json) -> list[object]:
        """Give the cells of those columns."""
        return [line[name] for name in self.table_columns(network, None)]

    # Showing results.

    def figures(self, run: RunRecord) -> Figures:
        """Give what the report shows besides the learning curves and the settings."""
        return Figures()

    def describe_score(self, result: Json) -> str:
        return f"{result['metric']} {format_score(result)}"

    def describe_prediction(self, line: Json) -> str:
        return str(line)

    def listing(self) -> Listing:
        return Listing({}, {})


AnyKind = Kind[Any]


def format_score(result: Json) -> str:
    """Give the score, with its standard error if it has one."""
    if "standard_error" not in result:
        return format_number(result["score"])
    return f"{format_number(result['score'])} ± {format_standard_error(result['standard_error'])}"
