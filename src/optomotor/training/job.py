"""What the training loop asks of the thing that it trains."""

import abc
from collections.abc import Iterator, Mapping

from jaxtyping import ArrayLike

from optomotor.jsontypes import Json
from optomotor.training.config import Config
from optomotor.training.folder import Arrays, RunFolder

FEW_UPDATES = 2
"""A run that has made no more updates than this has not learnt, unless its stages need no more."""


class Job(abc.ABC):
    """An algorithm at work on a task. Each kind of task makes one when it plans a run."""

    metric: str

    @property
    @abc.abstractmethod
    def steps(self) -> int: ...

    @property
    def score(self) -> float | None:
        """How training is going, in the task's metric."""
        return None

    @property
    def exact(self) -> bool:
        """Whether every resume so far has brought back all that was in progress."""
        return True

    @property
    def depends_on_threads(self) -> bool:
        """Whether its sums are split among threads, so that another number of cores rounds them differently."""
        return True

    @property
    def shortfall(self) -> str | None:
        """Why it cannot have learnt yet, if it cannot."""
        return None

    @property
    def complete(self) -> bool:
        """Whether more of the budget would change nothing."""
        return False

    def prepare(self) -> Iterator[float]:
        """Do any slow work that the next `advance` needs, in short parts. Yields the share of it that is done."""
        return iter(())

    @abc.abstractmethod
    def advance(self, progress: float, config: Config) -> Mapping[str, ArrayLike]:
        """Train for a short while, and give the metrics to log. `progress` is the share of the budget that is spent."""

    def check(self, progress: float, target: float | None) -> tuple[float, bool] | None:
        """If a check is due, give the score on validation data and whether it meets the target."""
        return None

    def interim_score(self) -> float | None:
        """Give the validation score by which a search decides whether a paused run goes on."""
        return self.score

    def closing_seconds(self, step_seconds: float, budget_seconds: float) -> float:
        """Estimate the time that scoring and the report will take, which `--minutes` must leave for them."""
        return 0.0

    @abc.abstractmethod
    def save(self) -> tuple[Arrays, Json]:
        """Give the arrays and the header of a checkpoint."""

    @abc.abstractmethod
    def restore(self, arrays: Arrays, header: Json) -> None: ...

    @abc.abstractmethod
    def save_model(self, folder: RunFolder) -> None: ...
