"""The path that the human drove, as lookup tables, and the motion of a car relative to it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from optomotor.data.drives.route import Segment

NumpyOrJax = np.ndarray | Array

CELL_METRES = 0.25
"""The path is cut into cells of this many metres, and each cell has one row in the tables."""
STEP_SECONDS = 0.1
SHORTEST_STEP = 0.25
"""The car covers at least this many metres in a step. Where the human crept, its steps would otherwise be all alike."""


class Car(NamedTuple):
    """The pose of a car, or of a batch of cars, relative to the reference path (Frenet coordinates)."""

    along: NumpyOrJax
    """The distance along the path, in metres."""
    left: NumpyOrJax
    """The lateral offset from the path, in metres. Left is positive."""
    turned: NumpyOrJax
    """The heading error: the angle from the path's direction, in radians. Left is positive."""


class ReferencePath(NamedTuple):
    """The segments of one or more drives, laid end to end. Each table has one row for each cell."""

    curvature: NumpyOrJax
    step: NumpyOrJax
    """The metres that the human covers in one step."""
    start: NumpyOrJax
    """The distance along the path at which the cell's segment starts."""
    end: NumpyOrJax
    """The distance at which that segment ends."""

    @staticmethod
    def of(segments: Sequence[Segment]) -> "ReferencePath":
        tables = []
        start = 0.0
        for segment in segments:
            distances = cell_centres(segment)
            speeds = np.interp(distances, segment.distances, segment.speeds)
            steps = np.maximum(STEP_SECONDS * speeds, SHORTEST_STEP)
            count = len(distances)
            end = start + CELL_METRES * count
            columns = [segment.curvatures(distances), steps, np.full(count, start), np.full(count, end)]
            tables.append(np.array(columns, np.float32))
            start = end
        return ReferencePath(*np.concatenate(tables, axis=1))

    @property
    def length(self) -> float:
        return CELL_METRES * len(self.step)

    def row(self, along: NumpyOrJax) -> Array:
        """Return the row of the tables for a distance along the path."""
        return jnp.clip(along / CELL_METRES, 0, len(self.step) - 1).astype(jnp.int32)

    def curvature_ahead(self, along: NumpyOrJax, ahead: NumpyOrJax) -> NumpyOrJax:
        """Return the curvature at the distances `ahead`, without leaving the segment of `along`."""
        row = self.row(along)
        return self.curvature[self.row(jnp.clip(ahead, self.start[row], self.end[row] - CELL_METRES / 2))]

    def moved(self, car: Car, curvature: NumpyOrJax) -> Car:
        """Advance a kinematic bicycle by one step at the human's speed, using the midpoint rule.

        With the distance along the path s, its curvature k, the lateral offset d and the heading error ψ, the rates
        for each metre that the car covers are:  s′ = cos ψ / (1 − k·d),  d′ = sin ψ,  ψ′ = curvature − k·s′.
        """
        metres = self.step[self.row(car.along)]
        path_curvature = self.curvature[self.row(car.along + metres / 2)]
        midway_heading = car.turned + metres / 2 * (curvature - path_curvature)
        midway_offset = car.left + metres / 2 * jnp.sin(midway_heading)
        # The floor keeps the progress finite for a car that is near the centre of a bend, where k·d approaches 1.
        progress = metres * jnp.cos(midway_heading) / jnp.maximum(1 - path_curvature * midway_offset, 0.3)
        heading_change = metres * curvature - path_curvature * progress
        return Car(
            along=car.along + progress,
            left=car.left + metres * jnp.sin(car.turned + heading_change / 2),
            turned=car.turned + heading_change,
        )


def cell_centres(segment: Segment) -> np.ndarray:
    """Return the middle of each cell of a segment, on the scale of `segment.distances`."""
    count = max(1, int(segment.length / CELL_METRES))
    return segment.distances[0] + CELL_METRES * (np.arange(count) + 0.5)
