"""How a car's wheels follow its steering: late, at a limited rate, and a little too much, too little or to one side."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from optomotor.tasks.driving.settings import MAX_DELAY
from optomotor.tasks.driving.simulator.path import STEP_SECONDS, NumpyOrJax

QUEUE_LENGTH = round(MAX_DELAY / STEP_SECONDS) + 1
TRIM_SHARE = 0.1
"""With a `steering_error` of 1, the trim is up to this share of the sharpest curvature."""
LOCK_SECONDS = 0.1, 0.5
"""The range of the time in which the wheels can go from straight to the sharpest curvature."""


class Wheels(NamedTuple):
    """One car's steering, and the commands that have yet to reach it. Curvatures are as on the unmirrored road."""

    commands: NumpyOrJax
    """One for each of the last steps, with the newest first."""
    curvature: NumpyOrJax
    delay: NumpyOrJax
    """In steps."""
    gain: NumpyOrJax
    trim: NumpyOrJax
    max_change: NumpyOrJax
    """Of the curvature, in one step."""

    def steer(self, command: NumpyOrJax) -> "Wheels":
        commands = jnp.concatenate([command[None], self.commands[:-1]])
        # A delay that falls between two steps mixes their commands.
        weights = jnp.maximum(1 - jnp.abs(np.arange(QUEUE_LENGTH) - self.delay), 0)
        wanted = self.gain * (weights * commands).sum() + self.trim
        change = jnp.clip(wanted - self.curvature, -self.max_change, self.max_change)
        return self._replace(commands=commands, curvature=self.curvature + change)


class Vehicle(NamedTuple):
    """The range of cars that training draws from. The fields are those of `DrivingSettings`."""

    delay: float = 0.0
    delay_spread: float = 0.0
    steering_error: float = 0.0

    @property
    def is_ideal(self) -> bool:
        return not any(self)

    def usual_wheels(self, curvature: NumpyOrJax) -> Wheels:
        """The car in the middle of the range, which has been driving on this curvature."""
        commands = jnp.full(QUEUE_LENGTH, curvature)
        return Wheels(commands, curvature, *jnp.array([self.delay / STEP_SECONDS, 1, 0, 1e9], jnp.float32))

    def draw_wheels(self, draws: Array, curvature: NumpyOrJax, sharpest: float) -> Wheels:
        """`draws` are four random numbers from −1 to 1."""
        delay, gain, trim, quickness = draws
        lock_seconds = jnp.interp(quickness, np.array([-1.0, 1.0]), np.array(LOCK_SECONDS))
        return self.usual_wheels(curvature)._replace(
            delay=(self.delay + self.delay_spread * delay).clip(0, MAX_DELAY) / STEP_SECONDS,
            gain=1 + self.steering_error * gain,
            trim=self.steering_error * TRIM_SHARE * sharpest * trim,
            max_change=sharpest * STEP_SECONDS / (lock_seconds if self.steering_error else 1e-9 * lock_seconds),
        )
