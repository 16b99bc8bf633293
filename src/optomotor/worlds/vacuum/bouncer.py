"""The robot to beat: it goes straight until it bumps, then turns by a random angle."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from optomotor.spaces import Observation
from optomotor.worlds.vacuum.robot import FORWARD, LEFT, RAYS, ROUND, SECTORS


class Bouncer(NamedTuple):
    """An actor for `vacuum`. Its noise is uniform from 0 to 1."""

    turn_round: float = 0.5
    """The chance that it answers a bump by turning round, and not by turning left."""
    keep_turning: float = 0.6

    def act(self, observation: Observation, noise: Array) -> Array:
        bumped, turning = observation[0][:, len(RAYS) + len(SECTORS)] > 0, observation[0][:, -1] > 0
        bounce = jnp.where(noise[:, 0] < self.turn_round, ROUND, LEFT)
        return jnp.where(
            bumped, bounce, jnp.where(turning & (noise[:, 0] < self.keep_turning), LEFT, FORWARD)
        )[:, None]
