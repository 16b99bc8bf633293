"""A privileged teacher (Chen et al. 2019): a path follower that is told the car's true pose and the road ahead.

With the lateral offset d, the heading error ψ and the path's curvature k where the command will take effect, it steers

    k − d / L² − 2ζ·ψ / L

The offset then dies away as in a damped spring, over about the distance L. A car with more delay needs a longer L, or
it would weave.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from optomotor.tasks.driving.simulator.path import STEP_SECONDS, Car, ReferencePath
from optomotor.tasks.driving.simulator.vehicle import Vehicle

DAMPING = 0.8
"""The ζ."""
URGENCY = 2.0
"""ζ grows by this share for each radian of heading error, or a car at a wide angle would leave the road first."""
SHORTEST_SECONDS = 0.45
"""L is the distance that the car covers in this time and its longest delay."""
SHORTEST_REACH = 1.5
"""The least L, in lanes."""
SMOOTHING = 0.25 * np.linspace(-1, 1, 5, dtype=np.float32)
"""k is a mean over these shares of L to either side, which evens out the human's jerks."""


def teach(course: ReferencePath, car: Car, vehicle: Vehicle) -> Array:
    """Give the curvature to steer."""
    speed = course.step[course.row(car.along)] / STEP_SECONDS
    reach = jnp.maximum(speed * (SHORTEST_SECONDS + vehicle.delay + vehicle.delay_spread), SHORTEST_REACH)
    takes_effect_at = car.along + speed * (vehicle.delay + STEP_SECONDS / 2)
    bend = course.curvature_ahead(car.along, takes_effect_at + reach * SMOOTHING).mean()
    damping = DAMPING * (1 + URGENCY * jnp.abs(car.turned))
    return bend - car.left / reach**2 - 2 * damping * car.turned / reach
