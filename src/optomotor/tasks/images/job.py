"""An algorithm's stages at work on a set of images: what the loop advances, checks and saves."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from jaxtyping import ArrayLike

from optomotor import trees
from optomotor.algorithms.backbone_choice import float_speed
from optomotor.algorithms.inference import Predictor
from optomotor.algorithms.stages import Curriculum, ImageNetwork, Stage, UpdateStep
from optomotor.data.dataset import Dataset
from optomotor.jsontypes import Json
from optomotor.nets.sequential import Sequential
from optomotor.tasks.images.objective import AnyObjective
from optomotor.tasks.images.saving import save_network
from optomotor.training.config import Config
from optomotor.training.folder import Arrays, RunFolder
from optomotor.training.job import FEW_UPDATES, Job

GROWTH = 3
"""Toward a target, each cycle of the learning rate is this many times as long as the one before."""
REPORT_SECONDS = 2.5
PRODUCTS_A_SECOND = 4.5e10
VERDICT_SHARE = 0.5
"""Under --minutes, fine-tuning stops if it is still behind the first stage's model after this share of it."""
WHOLE = 1 - 1e-9


@dataclasses.dataclass
class Record:
    steps: int = 0
    stage: int = 0
    began_steps: int = 0
    """Where the present stage began."""
    began_progress: float | None = None
    length: float = 1.0
    """Of the present cycle toward a target, as a multiple of the usual. 0 runs to the end of the budget."""
    checked_steps: int = 0
    checked_share: float = 0.0
    latest_score: float | None = None
    best_score: float | None = None
    best_steps: int = 0
    stages: list[Json] = dataclasses.field(default_factory=list)
    """Each that has ended, with its validation score."""
    exact: bool = True
    is_futile: bool = False
    """The last stage has stopped gaining, so a budget in minutes ends early."""


class ImageJob(Job):
    def __init__(
        self, objective: AnyObjective, curriculum: Curriculum, data: Dataset, batch_size: int, seed: int, checksum: int
    ) -> None:
        """`checksum` is of the images and their labels."""
        self.objective, self.metric, self._checksum = objective, objective.kind.metric, checksum
        self.curriculum, self.data, self.batch_size, self.seed = curriculum, data, batch_size, seed
        self.state, self.record = curriculum.state, Record(length=curriculum.first_cycle)
        self._best = self.network
        self._sign = -1 if objective.kind.lower_is_better else 1
        self._products = self._best.encoder.products
        self._is_timed = False

    @property
    def steps(self) -> int:
        return self.record.steps

    @property
    def score(self) -> float | None:
        return self.record.latest_score

    @property
    def exact(self) -> bool:
        return self.record.exact

    @property
    def shortfall(self) -> str | None:
        if self.complete or self.steps > FEW_UPDATES or (self.steps and self.curriculum.stages[0].steps == 1):
            return None
        return f"it made {self.steps} {'update' if self.steps == 1 else 'updates'}"

    @property
    def network(self) -> ImageNetwork:
        return dataclasses.replace(self.curriculum.network(self.state), pixel_range=self.data.train.found.pixel_range)

    @property
    def complete(self) -> bool:
        stages, record = self.curriculum.stages, self.record
        if self._is_timed and record.stage == len(stages) - 1:
            longest = self._stage.longest or math.inf
            if record.is_futile or self.steps - record.began_steps >= longest:
                return True
        return self.steps >= sum(stage.steps for stage in stages) == len(stages)

    def prepare(self) -> Iterator[float]:
        stage = self.curriculum.stages[min(self.record.stage, len(self.curriculum.stages) - 1)]
        return stage.prepare() if stage.prepare else iter(())

    def advance(self, progress: float, config: Config) -> Mapping[str, ArrayLike]:
        record = self.record
        self._is_timed = bool(config.minutes) and config.target is None
        if record.stage == len(self.curriculum.stages):
            self._another_cycle(progress)
        # A stage's first update may compile and fill caches, so by the clock the stage begins after it.
        if config.minutes and self.steps == record.began_steps + 1 and record.began_progress is not None:
            record.began_progress = progress
        if record.began_progress is None or progress < record.began_progress:
            record.began_steps, record.began_progress, record.checked_share = self.steps, progress, 0.0
        left = config.steps - self.steps if config.steps else math.inf
        logged: list[Mapping[str, ArrayLike]] = []
        chunk = 1 if self.steps == record.began_steps else min(max(self._stage.steps // 100, 1), 16, left)
        while len(logged) < chunk:
            share = self._share(progress + (1 - progress) * len(logged) / left, config.target)
            if logged and share >= WHOLE:
                break
            self.state, metrics = self._stage.update(self.state, UpdateStep(self.seed, self.steps, min(share, 1.0)))
            record.steps += 1
            logged.append(metrics)
        columns = {name: np.array([np.asarray(metrics[name]) for metrics in logged]) for name in logged[0]}
        sizes = columns.pop("gradient", np.zeros((0, 0))).T
        return {**columns, **{f"gradient_{layer}": size for layer, size in enumerate(sizes, 1)}}

    def check(self, progress: float, target: float | None) -> tuple[float, bool] | None:
        if self.record.stage == len(self.curriculum.stages):  # The last stage has just had its closing check.
            return None
        record, stage, held = self.record, self._stage, len(self.data.validation)
        share = self._share(progress, target)
        ended = stage.steps == 1 or progress >= 1 or (share >= WHOLE and self.steps > record.began_steps + 1)
        apart, thrift = (0.2, 8) if target is None else (0.05, 2)
        due = (
            share >= record.checked_share + apart
            and (self.steps - record.checked_steps) * self.batch_size >= thrift * held * self.curriculum.check_cost
        )
        score = None
        if held and (ended or (due and not stage.probe)):
            score = record.latest_score = (stage.probe or self.curriculum.validate)(self.state)
            record.checked_steps, record.checked_share = self.steps, share
        if ended:
            record.stages.append({"stage": stage.name, "steps": self.steps, self.metric: score})
            record.stage += 1
            record.began_progress = record.began_progress if record.stage == len(self.curriculum.stages) else None
        if score is None or stage.probe:
            return None if score is None else (score, False)
        # Within a cycle there are many checks, and one of them would be lucky.
        met = target is not None and self._sign * (score - target) >= (0 if ended else 3 * self._score_noise(score))
        lead = math.inf if record.best_score is None else self._sign * (score - record.best_score)
        if met or (lead > self._clear_lead if self._first_stage_stands else lead >= 0):
            self._best, record.best_score, record.best_steps = self.network, score, self.steps
        record.is_futile = self._first_stage_stands and not ended and share >= VERDICT_SHARE and lead < 0
        return score, met

    def closing_seconds(self, step_seconds: float, budget_seconds: float) -> float:
        return REPORT_SECONDS + self._scoring_seconds + self._products / 4e9 + 0.01 * budget_seconds

    def choose_model(self) -> tuple[ImageNetwork, int]:
        """The last model and its step, unless the best at a check beat it by more than luck would."""
        best, last = self.record.best_score, self.record.latest_score
        if best is None or last is None:
            return self.network, self.steps
        if self._first_stage_stands or self._sign * (best - last) > self._score_noise(best):
            return self._best, self.record.best_steps
        return self.network, self.steps

    def save(self) -> tuple[Arrays, Json]:
        header = {"record": dataclasses.asdict(self.record), "checksum": self._checksum}
        arrays = trees.to_arrays({"learner": self.state, "best": self._best})
        frozen = self._frozen_arrays(self._best)
        return {name: array for name, array in arrays.items() if name.removeprefix("best.") not in frozen}, header

    def restore(self, arrays: Arrays, header: Json) -> None:
        self.record = Record(**header["record"])
        self.record.exact &= header.get("checksum", self._checksum) == self._checksum
        self.state = jax.device_put(trees.from_arrays(self.state, trees.strip_prefix("learner", arrays)))
        template = self._best if self.record.best_steps <= 1 else self.network  # A first stage may have another head.
        self._best = trees.from_arrays(template, self._frozen_arrays(template) | trees.strip_prefix("best", arrays))

    def save_model(self, folder: RunFolder) -> None:
        save_network(folder.model, self.objective, self.network)

    @functools.cached_property
    def _scoring_seconds(self) -> float:
        is_calibrated = not self.curriculum.calibrate and (self._products < 1e8 or self.curriculum.prefers_first_stage)
        images = self.data.test.joined_with(self.data.validation) if is_calibrated else self.data.test
        return self.objective.estimate_scoring(self._best, images, _products_a_second)

    @property
    def _stage(self) -> Stage:
        return self.curriculum.stages[self.record.stage]

    @property
    def _first_stage_stands(self) -> bool:
        return self.curriculum.prefers_first_stage and self.record.best_steps == 1

    @property
    def _clear_lead(self) -> float:
        """By how much a later model must beat the first stage's: twice the noise of that score, and one image."""
        return 2 * self._score_noise(self.record.best_score or 0.0) + 1 / len(self.data.validation)

    def _frozen_arrays(self, network: ImageNetwork) -> Arrays:
        """Name those of the network's arrays that belong to the frozen layers."""
        frozen = set(map(id, jax.tree.leaves(self.curriculum.frozen)))
        return {trees.path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(network) if id(leaf) in frozen}

    def _score_noise(self, score: float) -> float:
        return self.objective.score_noise(score, len(self.data.validation))

    def _share(self, progress: float, target: float | None) -> float:
        """Of the present stage that is done: by its part of what budget was left, or sooner by its cycle's length."""
        record, began = self.record, self.record.began_progress or 0.0
        part = self._stage.steps / sum(stage.steps for stage in self.curriculum.stages[record.stage :])
        by_budget = 1.0 if progress >= 1 else (progress - began) / ((1 - began) * part)
        if self._is_timed and self._stage.longest:
            return max(by_budget, (self.steps - record.began_steps) / self._stage.longest)
        if target is None or not record.length:
            return by_budget
        return max(by_budget, (self.steps - record.began_steps) / (record.length * self._stage.steps))

    def _another_cycle(self, progress: float) -> None:
        """Of the last stage alone. If it would leave too little for a longer one after it, it takes all the rest."""
        record = self.record
        used = progress - (record.began_progress or 0.0)
        record.length = GROWTH * record.length if 2.5 * GROWTH * used < 1 - progress else 0.0
        record.stage, record.began_progress = record.stage - 1, None


def _products_a_second(stack: Sequential) -> float:
    """A large network runs in onnxruntime, whose speed can be measured."""
    return float_speed(stack, timed=True) if Predictor(stack).uses_onnxruntime else PRODUCTS_A_SECOND
