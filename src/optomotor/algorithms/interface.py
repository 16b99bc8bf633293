"""The base class of an algorithm that trains a policy. docs/extending.md builds one on it."""

import abc
from collections.abc import Mapping
from typing import ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import numpy as np
from jaxtyping import ArrayLike

from optomotor.algorithms.rollouts import RolloutCollector
from optomotor.envs.interface import EnvFactory
from optomotor.errors import BadInput
from optomotor.nets.policy import AnyPolicy, Policy
from optomotor.nets.pretrained import PretrainedEncoder
from optomotor.spaces import Spaces

State = TypeVar("State")
Supervisor = Literal["human", "teacher"] | None


class Clock(NamedTuple):
    """How far the run has come. Schedules are functions of this."""

    steps: int
    """Environment steps so far."""
    progress: float
    """The share of the budget that is spent, from 0 to 1."""

    def cooldown(self, share: float) -> float:
        """A factor for the learning rate: 1, and then a straight line down to 0.02 over the last `share`."""
        return max(min((1 - self.progress) / share, 1.0), 0.02) if share else 1.0


class Algorithm(abc.ABC, Generic[State]):
    """A frozen dataclass whose fields are its settings. It computes, and never prints or touches the disk.

    All that changes in training is in its state, which is one pytree of arrays and becomes the checkpoint.
    """

    copies: int
    """How many copies of the environment it steps together. Every algorithm declares this setting."""
    hidden: tuple[int, ...] = ()
    warmup: int = 0
    """The environment steps before its first update."""

    runs_on_cpu: ClassVar[bool] = False
    """It gains nothing from an accelerator."""
    has_network: ClassVar[bool] = True
    has_population: ClassVar[bool] = False
    """Each copy of the environment is played by a network of its own."""
    supervisor: ClassVar[Supervisor] = None
    """Whose actions it copies, if it does not learn from reward. The environment gives them as its first hint."""

    @staticmethod
    def objection(spaces: Spaces) -> str | None:
        """Say why it cannot learn in these spaces, or give None if it can."""
        return None

    def fit_to(self, env: EnvFactory) -> Self:
        """Fill in the settings whose defaults follow from the task."""
        return self

    def usual_steps(self, env: EnvFactory) -> int:
        """The budget when the user gives none."""
        return 500_000

    def memory(self, env: EnvFactory) -> int:
        """Estimate the bytes that its rollouts or replay take, so that settings which cannot fit are refused."""
        return 0

    @abc.abstractmethod
    def init_state(self, spaces: Spaces, rng: np.random.Generator, encoder: PretrainedEncoder | None) -> State:
        """Make the first state. `encoder` is the one that the user gave, to go under each network."""

    def start_from(self, state: State, policy: Policy) -> State:
        """Put a trained policy into a first state, for --init."""
        raise BadInput(f"{type(self).__name__} cannot start from another run's policy.")

    @abc.abstractmethod
    def train_step(
        self, state: State, envs: RolloutCollector, rng: np.random.Generator, clock: Clock
    ) -> tuple[State, Mapping[str, ArrayLike]]:
        """Collect some experience and learn from it. Gives the new state and the metrics to log.

        All randomness must come from `rng`, so that a resumed run repeats an unbroken one.
        """

    @abc.abstractmethod
    def policy(self, state: State) -> AnyPolicy:
        """The policy that the state holds, which is what is evaluated, saved and exported."""
