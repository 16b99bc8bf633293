"""DAgger (Ross et al. 2011): the student drives, and a teacher says at each step what it should have done.

So the student learns to come back from its own mistakes, which plain imitation never sees. The simulator makes new
examples for little, and so they are not aggregated: each is used once. With the error e = student − teacher,

    loss = huber(eₜ) + smoothness · huber(eₜ₊₁ − eₜ)

The second term makes the student's steering change from frame to frame only as much as the teacher's does.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optomotor.algorithms.imitation import Imitation, State
from optomotor.algorithms.interface import Clock, Supervisor
from optomotor.algorithms.minibatches import Metrics, shuffled_minibatches, train_on_minibatches
from optomotor.algorithms.rollouts import RolloutCollector
from optomotor.compiling import compiled, trace_floats
from optomotor.envs.interface import Transition
from optomotor.nets.network import Network
from optomotor.nets.normaliser import Inputs, Normaliser
from optomotor.nets.train_state import TrainState
from optomotor.settings import setting

HORIZON = 16
"""The steps of each copy in one rollout."""
HUBER_DELTA = 0.05
"""Errors of more than this share of the sharpest turn count linearly."""


class Pairs(NamedTuple):
    """Two steps in a row from one car. Each array has the axes (pair, 2, ...)."""

    inputs: Inputs
    teacher_action: jax.Array
    is_episode_end: jax.Array


@trace_floats
@dataclasses.dataclass(frozen=True)
class DAgger(Imitation):
    """Drive in the simulator, and copy a teacher who knows the car's true pose: the default for a drive."""

    supervisor: ClassVar[Supervisor] = "teacher"

    copies: int = setting(128, "How many cars drive together, which is also the frames in a minibatch.", 2, 65_536)
    learning_rate: float = setting(2e-3, "Adam's peak learning rate.", 0, 1)
    smoothness: float = setting(
        2.0, "The weight of the loss on changes of steering that the teacher does not make.", 0, 1000
    )
    weight_decay: float = setting(0.1, "Shrinks the weights by this times the learning rate, each step.", 0, 10)

    def train_step(
        self, state: State, envs: RolloutCollector, rng: np.random.Generator, clock: Clock
    ) -> tuple[State, Metrics]:
        policy = self.policy(state)
        rollout = envs.rollout(policy, policy.noise(rng, (HORIZON, self.copies)))
        rows = shuffled_minibatches(rng, HORIZON * self.copies // 2, self.copies // 2, epochs=1)
        learning_rate = self.learning_rate * clock.cooldown(0.7)
        context = learning_rate, self.smoothness, self.weight_decay
        online, metrics = train_on_minibatches(
            _step, state.online, _make_pairs(state.normaliser, rollout), rows, context, True
        )
        return state._replace(online=online), {**metrics, "learning_rate": learning_rate}


def loss(network: Network, pairs: Pairs, smoothness: float) -> tuple[jax.Array, Metrics]:
    errors = network(pairs.inputs)[..., 0] - pairs.teacher_action
    jitter = jnp.where(pairs.is_episode_end[:, 0], 0, errors[:, 1] - errors[:, 0])
    imitating, jittering = (optax.huber_loss(x, delta=HUBER_DELTA).mean() / HUBER_DELTA for x in (errors, jitter))
    total = imitating + smoothness * jittering
    return total, {"loss": total}


@compiled
def _make_pairs(normaliser: Normaliser, rollout: Transition) -> Pairs:
    def pair_up(x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1).reshape(-1, 2, *x.shape[2:])

    observation, finished = jax.tree.map(pair_up, (rollout.observation, rollout.finished))
    return Pairs(normaliser(observation), normaliser.spaces.hints_in(observation)[..., 0], finished)


def _step(online: TrainState, pairs: Pairs, context: tuple[float, float, float]) -> tuple[TrainState, Metrics]:
    learning_rate, smoothness, weight_decay = context
    online = dataclasses.replace(online, params=online.params * (1 - learning_rate * weight_decay))
    return online.minimise(learning_rate, loss, pairs, smoothness)
