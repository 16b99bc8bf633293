"""What learners see of any environment, compiled or Gymnasium's: a vector env that gives transitions."""

import enum
from collections.abc import Callable, Generator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import numpy as np

from optomotor.envs.info import Totals
from optomotor.errors import RunFailed
from optomotor.jsontypes import Json
from optomotor.spaces import Observation, Spaces

if TYPE_CHECKING:  # This name imports JAX, which the workers that step environments do without.
    from jaxtyping import Array

IntOrArray = TypeVar("IntOrArray", int, np.ndarray)

Noise = Callable[[tuple[int, int]], np.ndarray]
"""Draws an actor's exploration noise for a number of steps and of copies. Zeros make the actor greedy."""


class Transition(NamedTuple):
    """One step of one copy. In a rollout, each field has the leading axes (time, copy).

    The arrays are JAX's from a compiled world, and NumPy's from any other environment.
    """

    observation: Observation
    action: Any
    reward: Any
    terminated: Any
    """No reward follows this step."""
    truncated: Any
    """A time limit cut the episode short, so `next_observation` still has a value."""
    next_observation: Observation
    """The observation that the step led to, before any autoreset."""
    finished: Any
    """The copy starts a new episode. Losing one of several lives terminates, but does not finish."""


class SeedStream(enum.IntEnum):
    """Episodes of different streams never share a seed."""

    TRAINING = 0
    CHECKS = 1
    SCORING = 2
    WATCHING = 3


class Seeds(NamedTuple):
    """Gives a seed to each numbered episode of one stream of one run."""

    offset: int
    stream: int
    sharing: int = 1
    """This many episodes in a row have the same seed."""

    @staticmethod
    def of(seed: int, stream: SeedStream) -> "Seeds":
        return Seeds(int(np.random.SeedSequence(seed).generate_state(1)[0]), int(stream))

    def episode(self, number: IntOrArray) -> IntOrArray:
        """The seed of an episode. It is below 2³¹, since many simulators take no more."""
        return (self.offset + number // self.sharing) % 2**29 * len(SeedStream) + self.stream


class Actor(Protocol):
    """A pytree that chooses a batch of actions."""

    def act(self, observation: Observation, noise: "Array") -> "Array": ...


class VectorEnv(Protocol):
    """Copies of an environment that are stepped together. Each autoresets when its episode finishes."""

    name: str
    spaces: Spaces
    count: int
    """The number of copies, which Gymnasium calls `num_envs`."""
    stretch: int
    """Whole episodes are played this many steps at a time."""

    def restart(self, seeds: Seeds, first: int = 0, playing: int | None = None) -> None:
        """Begin episodes `first`, `first` + 1, … of a stream.

        With `playing`, only that many copies matter, and each only until its episode finishes: what a
        rollout holds beyond that is padding.
        """

    def rollout(self, actor: Actor, noise: np.ndarray) -> Transition:
        """Take one step for each row of `noise`, which has the axes (time, copy, output)."""

    def take_info(self) -> Totals:
        """Give the sums of the numbers in the environment's `info` since the last call."""

    def save(self) -> dict[str, np.ndarray]: ...

    def restore(self, seeds: Seeds, saved: Mapping[str, np.ndarray]) -> bool:
        """Go back to what was saved, and say whether that was exact. If not, `restart` must follow."""


class EnvFactory(Protocol):
    """Makes the vector envs of a task, and renders an episode of it."""

    name: str
    spaces: Spaces
    compiled: bool
    max_steps: int
    single: bool
    """Only one copy can exist, so checks and scoring borrow the one that trains."""
    clips_rewards: bool
    """Learners are to see rewards clipped to ±1."""
    action_names: tuple[str, ...]
    map: "GridMap | None"
    notes: Json
    """Conditions that a score is meaningless without. They go into the result."""

    def make_vector_env(self, count: int) -> VectorEnv: ...

    def render_episode(self, actor: Actor, seeds: Seeds, noise: Noise) -> "RenderedEpisode": ...

    def close(self) -> None: ...


Scenes = Generator[tuple[Observation, Callable[[], object]], None, None]
"""For each step of one episode: the observation, and a function that draws the RGB picture."""


class RenderedEpisode(NamedTuple):
    frames_per_second: float
    scenes: Scenes


class GridMap(NamedTuple):
    """Where a world's discrete observations lie, as panels of rows of squares."""

    states: list[list[list[int]]]
    """The observation of each square, counted from 0, or −1 for a wall."""
    marks: list[list[list[str]]]
    """A sign to show in place of an arrow, or an empty string."""
    arrows: list[str]
    """The sign of each action."""


class CannotRender(RunFailed):
    """The world has no picture. The message says why."""


def num_eval_envs(factory: EnvFactory) -> int:
    """How many episodes an evaluation plays side by side."""
    if factory.spaces.images:
        return 16
    return 64 if factory.compiled else 32


def chunk_length(envs: VectorEnv) -> int:
    """How many steps to take in one rollout: `envs.stretch`, or fewer if their observations would exceed 32 MiB."""
    bytes_per_step = envs.count * envs.spaces.observation_bytes
    return max(1, min(envs.stretch, 2**25 // bytes_per_step))


def require_valid(name: str, spaces: Spaces, rollout: Transition, steps_before: int, is_finite: bool = False) -> None:
    """Stop at the first NaN, infinity or category outside its space, before it reaches any weights.

    A caller that knows the rollout to be finite says so, which saves copying it from an accelerator.
    """
    for leaf, x in zip(spaces.leaves, rollout.observation, strict=False):
        if leaf.kind == "categories":
            values = np.asarray(x).reshape(-1, len(leaf.counts))
            # An idle copy holds zeros, which may be outside the space.
            outside = ((values < leaf.starts) | (values >= np.add(leaf.starts, leaf.counts))) & (values != 0)
            if outside.any():
                raise RunFailed(f"{name} gave {values[outside][0]} as {leaf.name}, which is outside its space.")
    if is_finite:
        return
    arrays = [("an observation", x) for x in (*rollout.observation, *rollout.next_observation)]
    arrays.append(("a reward", rollout.reward))
    faults = []
    for what, x in arrays:
        if x.dtype.kind != "f":
            continue
        x = np.asarray(x)
        if not np.isfinite(x).all():
            time, copy = np.argwhere(~np.isfinite(x))[0, :2]
            faults.append((int(time) * x.shape[1] + int(copy), what))
    if faults:
        step, what = min(faults)
        raise RunFailed(f"{name} gave {what} with NaN or infinity in it at step {steps_before + step + 1:,}.")
