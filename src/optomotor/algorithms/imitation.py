"""Imitation (behavioural cloning; Pomerleau 1988): regress the human's steering on the frames that they saw.

The human never strayed, so no frame shows how to come back. That is why learning in a simulator does better.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from optomotor.algorithms.interface import Algorithm, Clock, Supervisor
from optomotor.algorithms.minibatches import (
    Metrics,
    merge_time_and_copies,
    ordered_minibatches,
    train_on_minibatches,
)
from optomotor.algorithms.rollouts import RolloutCollector
from optomotor.compiling import compiled, trace_floats
from optomotor.envs.interface import EnvFactory
from optomotor.nets.distributions import StochasticHead
from optomotor.nets.layers import Activation
from optomotor.nets.network import Architecture, Network
from optomotor.nets.normaliser import Inputs, Normaliser
from optomotor.nets.policy import Policy
from optomotor.nets.pretrained import PretrainedEncoder
from optomotor.nets.train_state import TrainState
from optomotor.settings import setting
from optomotor.spaces import Observation, Spaces

BATCHES = 16
"""How many minibatches one call of `train_step` learns from."""


class State(NamedTuple):
    normaliser: Normaliser
    online: TrainState
    head: StochasticHead


class Passenger(eqx.Module):
    """The actor while the human drives."""

    def act(self, observation: Observation, noise: jax.Array) -> jax.Array:
        return noise


@trace_floats
@dataclasses.dataclass(frozen=True)
class Imitation(Algorithm[State]):
    """Copy the human's steering on the recorded frames of a drive. The baseline for learning by reward."""

    supervisor: ClassVar[Supervisor] = "human"

    copies: int = setting(128, "Frames in a minibatch.", 1, 65_536)
    learning_rate: float = setting(1e-3, "Adam's peak learning rate.", 0, 1)
    hidden: tuple[int, ...] = setting((128,), "Widths of the hidden layers.", 1, 16_384)
    activation: Activation = setting("relu", "The hidden layers' activation function.")

    def memory(self, env: EnvFactory) -> int:
        return 4 * BATCHES * self.copies * env.spaces.observation_bytes

    def init_state(self, spaces: Spaces, rng: np.random.Generator, encoder: PretrainedEncoder | None) -> State:
        policy = Policy.stochastic(spaces, Architecture(self.hidden, self.activation), rng, encoder, std=0.1)
        return State(policy.normaliser, TrainState.create(policy.network), policy.head)

    def start_from(self, state: State, policy: Policy) -> State:
        return state._replace(online=state.online.with_network(policy.network))

    def policy(self, state: State) -> Policy:
        return Policy(state.normaliser, state.online.network, state.head)

    def train_step(
        self, state: State, envs: RolloutCollector, rng: np.random.Generator, clock: Clock
    ) -> tuple[State, Metrics]:
        observations = envs.rollout(Passenger(), np.zeros((BATCHES, self.copies, 1), np.float32)).observation
        rows = ordered_minibatches(BATCHES * self.copies, self.copies)
        learning_rate = self.learning_rate * clock.cooldown(0.7)
        network, metrics = train_on_minibatches(
            _step, state.online, _make_examples(state.normaliser, observations), rows, learning_rate, True
        )
        return state._replace(online=network), {**metrics, "learning_rate": learning_rate}


def loss(network: Network, inputs: Inputs, steering: jax.Array) -> tuple[jax.Array, Metrics]:
    error = jnp.square(network(inputs) - steering).mean()
    return error, {"loss": error}


@compiled
def _make_examples(normaliser: Normaliser, observations: Observation) -> tuple[Inputs, jax.Array]:
    """The first hint is the human's action."""
    observations = merge_time_and_copies(observations)
    return normaliser(observations), normaliser.spaces.hints_in(observations)[:, :1]


def _step(network: TrainState, batch: tuple[Inputs, jax.Array], learning_rate: float) -> tuple[TrainState, Metrics]:
    return network.minimise(learning_rate, loss, *batch)
