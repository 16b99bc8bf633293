"""The one training loop. It alone logs, checks, saves and stops."""

import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

import numpy as np

from optomotor.devices import describe_hardware
from optomotor.errors import Interrupted, RunFailed
from optomotor.training.config import Config
from optomotor.training.folder import RunFolder, damaged_if_unreadable, read_arrays, write_arrays
from optomotor.training.job import Job
from optomotor.training.progress import Progress
from optomotor.training.tensorboard import tensorboard_writer

CHECKPOINT_SECONDS = 5.0
CHECKPOINT_SHARE = 0.02
"""Checkpoints come less often where they would take more of the time than this."""
ROW_GROWTH = 1.01
"""A row of metrics is logged each time the steps have grown by this factor."""


Row = dict[str, float]
"""One line of metrics.jsonl."""


@dataclasses.dataclass
class LoopState:
    """The loop's own part of a checkpoint."""

    budget: list[float | None]
    """The steps, minutes and target that the rest was counted under."""
    seconds: float = 0.0
    check_seconds: float = 0.0
    cycle_steps: int = 0
    """The step at which the schedules last restarted, as they do when a finished run gets a new budget."""
    cycle_seconds: float = 0.0
    logged_steps: int = 0
    row: dict[str, tuple[float, int]] = dataclasses.field(default_factory=dict)
    """The sum and the count of each metric since the last row."""
    spent: bool = False
    seconds_to_target: float | None = None
    arithmetic: str | None = None
    """The hardware that it last trained on, such as "8 cores". Other hardware rounds sums differently."""
    arithmetic_changed: bool = False

    @property
    def reached(self) -> bool:
        return self.seconds_to_target is not None

    def note(self, name: str, values: np.ndarray) -> None:
        total, count = self.row.get(name, (0.0, 0))
        self.row[name] = total + float(values.sum(dtype=float)), count + values.size


def budget_of(config: Config) -> list[float | None]:
    return [config.steps, config.minutes, config.target]


class Loop:
    def __init__(self, job: Job, config: Config, started: float) -> None:
        """`started` is the `time.perf_counter()` from which this process's time counts."""
        self.job, self.config = job, config
        self.state = LoopState(budget_of(config))
        self._zero = started
        self._step_seconds = self._chunk_seconds = self._last_chunk = 0.0

    @property
    def seconds(self) -> float:
        """Of the whole run, over all the processes that have worked on it."""
        return time.perf_counter() - self._zero

    @property
    def exact(self) -> bool:
        """Whether the weights are those that an unbroken run would have."""
        return self.job.exact and not self.state.arithmetic_changed

    @property
    def is_over(self) -> bool:
        return self.state.spent or self.state.reached

    def restore(self, folder: RunFolder) -> None:
        folder.require_resumable()
        if not folder.checkpoint.exists():
            return
        arrays, facts = read_arrays(folder.checkpoint)
        with damaged_if_unreadable(folder.checkpoint):
            self.state = LoopState(**facts["loop"])
            self.job.restore(arrays, facts["job"])
        self._zero -= self.state.seconds

    def run(
        self, folder: RunFolder, display: Progress, pause: float = math.inf, on_row: Callable[[Row], bool] | None = None
    ) -> None:
        """Train until the budget is spent, the target is met, or the share `pause` of the budget has gone.

        `on_row` gets each row of metrics, and ends the run by returning true.
        """
        state = self._adopt_budget()
        folder.rewind_metrics(self.job.steps)
        if self.is_over:
            return
        if state.arithmetic not in (None, describe_hardware()) and self.job.depends_on_threads:
            state.arithmetic_changed = True
            display.say(f"This resume is not exact: it has {describe_hardware()}, and the run had {state.arithmetic}.")
        state.arithmetic = describe_hardware()
        save_at = self.seconds + (CHECKPOINT_SECONDS if self.job.steps else 0)

        def over() -> bool:
            return self.is_over or self._progress() >= pause

        with _interrupts() as interrupted, tensorboard_writer(folder, self.config.tensorboard) as chart:
            while not over():
                for share in self.job.prepare():
                    display.show_preparation(share, self.seconds)
                    if interrupted():
                        break
                if not interrupted() and (row := self._advance(folder, display)):
                    chart(row)
                    if on_row and on_row(row) and not self.is_over:
                        state.spent = True
                        self._check(1.0)
                if over() or interrupted() or self.seconds >= save_at:
                    before = self.seconds
                    self._save(folder)
                    save_at = self.seconds + max(CHECKPOINT_SECONDS, (self.seconds - before) / CHECKPOINT_SHARE)
                    if interrupted():
                        raise Interrupted(f"Stopped at step {self.job.steps:,}, with a checkpoint.")

    def _adopt_budget(self) -> LoopState:
        state, budget = self.state, budget_of(self.config)
        if state.budget[:2] != budget[:2] and state.spent:
            state.cycle_steps, state.cycle_seconds, state.spent = self.job.steps, self.seconds, False
        if state.budget[2] != budget[2]:
            state.seconds_to_target = None
        state.budget = budget
        return state

    def _progress(self) -> float:
        state, steps, minutes = self.state, self.config.steps, self.config.minutes
        shares = []
        if steps:
            shares.append((self.job.steps - state.cycle_steps) / max(steps - state.cycle_steps, 1))
        if minutes:
            closing = self.job.closing_seconds(self._step_seconds, 60 * minutes) + self._chunk_seconds
            room = max(60 * minutes - closing - state.cycle_seconds, 1e-6)
            shares.append((self.seconds - state.cycle_seconds) / room)
        return min(max(shares), 1.0)

    def _advance(self, folder: RunFolder, display: Progress) -> Row | None:
        """Gives the row of metrics, if one was logged."""
        job, state = self.job, self.state
        start, steps = self.seconds, job.steps
        for name, value in job.advance(self._progress(), self.config).items():
            if not np.isfinite(value := np.asarray(value)).all():
                raise RunFailed(f"Training diverged at step {job.steps:,} ({name} is not finite). Lower learning_rate.")
            state.note(name, value)
        # The quicker of the last two chunks, so that one that compiled does not mislead.
        before, self._last_chunk = self._last_chunk, self.seconds - start
        self._chunk_seconds = min(before, self._last_chunk)
        self._step_seconds = self._chunk_seconds / (job.steps - steps)

        progress = 1.0 if job.complete else self._progress()
        state.spent = progress >= 1
        score = self._check(progress)
        if score is not None:
            state.note("check", np.array(score))
        display.update(job.steps, progress, self.seconds, job.score)
        row_is_due = score is not None or state.spent or job.steps >= ROW_GROWTH * state.logged_steps
        return self._log(folder) if row_is_due else None

    def _check(self, progress: float) -> float | None:
        """Give the validation score, if a check was due."""
        start = self.seconds
        check = self.job.check(progress, self.config.target)
        if check is None:
            return None
        score, met = check
        if met:
            self.state.seconds_to_target = start - self.state.check_seconds
        self.state.check_seconds += self.seconds - start
        return score

    def _log(self, folder: RunFolder) -> Row:
        means = {name: float(f"{total / count:.6g}") for name, (total, count) in self.state.row.items() if count}
        folder.append_metrics(row := {"steps": self.job.steps, "seconds": round(self.seconds, 3), **means})
        self.state.row, self.state.logged_steps = {}, self.job.steps
        return row

    def _save(self, folder: RunFolder) -> None:
        self.state.seconds = self.seconds
        arrays, facts = self.job.save()
        write_arrays(folder.checkpoint, arrays, {"loop": dataclasses.asdict(self.state), "job": facts})
        if not folder.result.exists():  # A finished model stays until the next result is whole.
            self.job.save_model(folder)


@contextlib.contextmanager
def _interrupts() -> Iterator[Callable[[], bool]]:
    """Ctrl-C, SIGTERM or a closed terminal asks for a stop after this chunk. A second signal does not wait."""
    asked: list[int] = []
    hangup = getattr(signal, "SIGHUP", None)

    def ask(number: int, frame: FrameType | None) -> None:
        if asked and number != hangup:
            raise KeyboardInterrupt
        asked.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hangup and signal.getsignal(hangup) == signal.SIG_DFL:  # Under nohup it is ignored, and stays so.
        numbers.append(hangup)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, ask) for number in numbers}
    try:
        yield lambda: bool(asked)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
