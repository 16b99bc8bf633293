"""Closed-loop evaluation: a policy drives the course, and a simulated safety driver recentres the car when it strays.

A pass is one drive over one piece of the course. An intervention is one recentring.

Unlike training, a pass goes on while part of the window lies outside the recorded frame. That part shows no road, and
the policy has never seen such a view, so it can only do worse than it would on the real road.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from optomotor.compiling import compiled
from optomotor.envs.interface import Actor
from optomotor.spaces import Observation
from optomotor.tasks.driving.simulator.lane import (
    APPEARANCE_SIZE,
    LIGHTING_SIZE,
    Augmentation,
    LaneKeeping,
    place_car,
    render_view,
)
from optomotor.tasks.driving.simulator.path import STEP_SECONDS, Car, NumpyOrJax, ReferencePath
from optomotor.tasks.driving.simulator.vehicle import Wheels
from optomotor.tasks.driving.simulator.window import INTERVENTION_OFFSET

BATCH_SIZE = 16
CHUNK_STEPS = 50
"""One compiled call drives this many steps."""
MAX_PASS_METRES = 1000.0
MAX_START_OFFSET = 0.5
AUGMENTATION_STRENGTH = 0.3
"""A pass varies the pitch and the lighting by this share of the range that training uses."""
NEAR_CRASH_OFFSET = 1.5
NEAR_CRASH_HEADING_ERROR = math.radians(30)
LOST_OFFSET = 2.5
"""A recovery has failed once the car is more than this many metres off the path."""
RECOVERED_OFFSET = 0.5
"""A recovery has succeeded if the car ends within this many metres of the path."""
RECOVERY_STEPS = round(5 / STEP_SECONDS)


class Steps(NamedTuple):
    """The record of several passes. Arrays have the axes (time, pass), and are as on the unmirrored road."""

    car: Car
    """The pose before the step."""
    curvature: np.ndarray
    """What the policy commanded."""
    metres: np.ndarray
    """The distance covered in the step, which is 0 once the pass is over."""
    intervened: np.ndarray
    look: Augmentation
    """The augmentation of each pass. It has no time axis."""

    @property
    def interventions_per_km(self) -> float:
        return float(1000 * self.intervened.sum() / self.metres.sum(dtype=float))


class Recovery(NamedTuple):
    share: float
    """The share of the trials in which the car recovered."""
    trials: int
    offset: float
    """The lateral offset that the trials started from, which may be milder than the one asked for."""
    angle: float
    """The heading error that they started from, likewise."""


def drive_passes(
    lane: LaneKeeping, policy: Actor, rng: np.random.Generator, metres: float, count: int | None = None
) -> Steps:
    """Drive whole laps of the course until they add up to `metres`, or drive exactly `count` passes.

    Every other pass is mirrored, and each piece of the course changes sides from one lap to the next.
    """
    course = jax.device_get(lane.course)
    pieces = _split_course(course)
    laps = math.ceil(metres / course.length)
    if laps == 1 and metres < course.length / 2:
        pieces = pieces[:: int(course.length / metres)]
    if laps > 1:
        laps += laps % 2  # With an even number, each piece is mirrored as often as not.
    count = count or laps * len(pieces)
    lap, piece = np.divmod(np.arange(count), len(pieces))
    starts, ends = np.array(pieces, np.float32)[piece].T

    offset, heading, pitch, tint, exposure = rng.uniform(-1, 1, (5, count)).astype(np.float32)
    max_heading_error = min(0.2 * lane.limits.turned, 0.03)
    cars = Car(starts, MAX_START_OFFSET * offset, max_heading_error * heading)
    appearance = np.zeros((count, APPEARANCE_SIZE), np.float32)
    appearance[:, :LIGHTING_SIZE] = AUGMENTATION_STRENGTH * np.stack([tint, exposure], axis=1)
    is_mirrored = (lap + piece) % 2 == 1
    augmentation = Augmentation(
        side=np.where(is_mirrored, -1, 1).astype(np.float32),
        pitch=AUGMENTATION_STRENGTH * lane.scene.window.max_pitch * pitch,
        luck=appearance,
    )
    return _run_passes(lane, policy, cars, augmentation, ends, INTERVENTION_OFFSET)


class Straight(eqx.Module):
    """A driver who holds the wheel straight."""

    def act(self, observation: Observation, noise: Array) -> Array:
        return noise


def near_crash_pose(lane: LaneKeeping) -> tuple[float, float]:
    """Return the lateral offset and the heading error to test recovery from, reduced to what the camera allows."""
    offset = min(NEAR_CRASH_OFFSET, 0.95 * lane.limits.left)
    heading_error = min(NEAR_CRASH_HEADING_ERROR, 0.9 * lane.limits.turned)
    return offset, heading_error


def measure_recovery(
    lane: LaneKeeping, policy: Actor, rng: np.random.Generator, trials: int, offset: float, angle: float
) -> Recovery:
    """Measure how often a car that starts from a pose, to either side, is never lost and is near the path 5 s later.

    Where the recording does not fill the window from that pose, the car is placed in a milder one, and such a trial
    does not count. If fewer than half of the trials count, all of them are run again from a milder pose.
    """
    course = jax.device_get(lane.course)
    rows = rng.integers(len(course.step), size=trials)
    # A trial starts early enough in its segment to finish there.
    metres_needed = (RECOVERY_STEPS + 2) * 1.1 * course.step
    latest_start = (course.end - course.start - metres_needed)[rows].clip(0)
    along = course.start[rows] + latest_start * rng.random(trials)
    # The trials cycle through both signs of the pose, on the road as recorded and on its mirror image.
    signs = np.resize([1, -1], trials)
    augmentation = _mirror_only(np.resize(np.array([1, 1, -1, -1], np.float32), trials))
    for scale in (1, 0.85, 0.7, 0.5, 0.25, 0):
        cars = Car(*np.array([along, scale * offset * signs, scale * angle * signs], np.float32))
        steps = _run_passes(lane, policy, cars, augmentation, course.end[rows], LOST_OFFSET, RECOVERY_STEPS)
        counted = (steps.car.left[0] == cars.left) & (steps.car.turned[0] == cars.turned)
        if counted.mean() >= 0.5:
            break
    last_step = (steps.metres > 0).sum(0).clip(1) - 1
    final_offset = steps.car.left[last_step, np.arange(trials)]
    recovered = ~steps.intervened.any(0) & (np.abs(final_offset) <= RECOVERED_OFFSET)
    return Recovery(float(recovered[counted].mean()), int(counted.sum()), scale * offset, scale * angle)


def steer_recorded_frames(
    lane: LaneKeeping, policy: Actor, most: int = 2048
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run the policy in open loop on up to `most` frames. Returns its views, its curvatures and the human's."""
    count = min(most, math.ceil(lane.course.length))
    along = np.linspace(0, lane.course.length - 0.01, count, dtype=np.float32)
    return _map_in_batches(functools.partial(_steer_open_loop, lane, policy), along)


def _split_course(course: ReferencePath) -> list[tuple[float, float]]:
    """Cut each segment into equal pieces of at most `MAX_PASS_METRES`, and return the start and end of each."""
    pieces: list[tuple[float, float]] = []
    for start, end in np.unique([course.start, course.end], axis=1).T:
        count = math.ceil((end - start) / MAX_PASS_METRES)
        pieces.extend(itertools.pairwise(np.linspace(start, end, count + 1)))
    return pieces


def _mirror_only(sides: NumpyOrJax) -> Augmentation:
    return Augmentation(sides, pitch=0 * sides, luck=np.zeros((len(sides), APPEARANCE_SIZE), np.float32))


def _map_in_batches(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Apply `function` along the first axis. The last batch is padded to full size, so that it compiles only once."""
    count = len(jax.tree.leaves(arguments)[0])
    results = []
    for indices in np.resize(np.arange(count), (math.ceil(count / BATCH_SIZE), BATCH_SIZE)):
        batch = jax.tree.map(operator.itemgetter(indices), arguments)
        results.append(jax.device_get(function(*batch)))
    return jax.tree.map(lambda *batches: np.concatenate(batches)[:count], *results)


def _run_passes(
    lane: LaneKeeping,
    policy: Actor,
    cars: Car,
    augmentation: Augmentation,
    ends: NumpyOrJax,
    max_offset: float,
    max_steps: int = 10**9,
) -> Steps:
    """Drive each car until it reaches its entry of `ends`, with an intervention whenever it exceeds `max_offset`."""
    drive_chunk = functools.partial(_drive_chunk, lane, policy, max_offset)
    cars, wheels, augmentation = _map_in_batches(functools.partial(_place_cars, lane), cars, augmentation)
    chunks = []
    while True:
        cars, wheels, chunk = _map_in_batches(drive_chunk, cars, wheels, augmentation, ends)
        chunks.append(chunk)
        if len(chunks) * CHUNK_STEPS >= max_steps or not (cars.along < ends).any():
            break
    poses, curvature, metres, intervened = jax.tree.map(lambda *parts: np.concatenate(parts, 1).T[:max_steps], *chunks)
    return Steps(poses, curvature, metres, intervened, augmentation)


def _steer(lane: LaneKeeping, policy: Actor, cars: Car, augmentation: Augmentation) -> tuple[Array, Array]:
    """Return each car's view, and the curvature that the policy chooses, as on the unmirrored road."""
    views = jax.vmap(render_view, (None, None, 0, 0))(lane.scene, lane.course, cars, augmentation)
    action = policy.act((views,), jnp.zeros((len(views), 1)))
    return views, lane.steering(action[:, 0].clip(-1, 1)) * augmentation.side


@compiled
def _steer_open_loop(lane: LaneKeeping, policy: Actor, wanted_along: Array) -> tuple[Array, Array, NumpyOrJax]:
    along = lane.scene.snap_to_frame(lane.course, wanted_along)
    cars = Car(along, 0 * along, 0 * along)
    views, curvatures = _steer(lane, policy, cars, _mirror_only(jnp.ones(len(along))))
    takes_effect_at = along + lane.course.step[lane.course.row(along)] * lane.vehicle.delay / STEP_SECONDS
    return views, curvatures, lane.course.curvature_ahead(along, takes_effect_at)


def _settle_wheels(lane: LaneKeeping, cars: Car) -> Wheels:
    """Turn each car's wheels as the human's were."""
    return jax.vmap(lane.vehicle.usual_wheels)(lane.course.curvature[lane.course.row(cars.along)])


@compiled
def _place_cars(lane: LaneKeeping, cars: Car, augmentation: Augmentation) -> tuple[Car, Wheels, Augmentation]:
    cars, augmentation = jax.vmap(place_car, (None, None, 0, 0))(lane.scene, lane.course, cars, augmentation)
    return cars, _settle_wheels(lane, cars), augmentation


@compiled
def _drive_chunk(
    lane: LaneKeeping,
    policy: Actor,
    max_offset: float,
    cars: Car,
    wheels: Wheels,
    augmentation: Augmentation,
    ends: Array,
) -> tuple[Car, Wheels, PyTree]:
    """Drive `CHUNK_STEPS` steps. Returns the new state, and the first four fields of `Steps` with axes (pass, time)."""
    scene, course = lane.scene, lane.course
    is_in_sight = jax.vmap(scene.is_in_sight, (None, 0))

    def step(carry: tuple[Car, Wheels], _: None) -> tuple[tuple[Car, Wheels], PyTree]:
        cars, wheels = carry
        driving = cars.along < ends
        _views, curvature = _steer(lane, policy, cars, augmentation)
        wheels = jax.vmap(Wheels.steer)(wheels, curvature)
        moved = course.moved(cars, wheels.curvature)
        off_path = jnp.abs(moved.left) > max_offset
        off_frame = ~is_in_sight(course, moved)
        strayed = (moved.along < ends) & (off_path | off_frame)

        recentred = Car(moved.along, 0 * moved.left, 0 * moved.left)

        next_cars = _select(driving, _select(strayed, recentred, moved), cars)
        metres = jnp.where(driving, jnp.minimum(next_cars.along, ends) - cars.along, 0)
        next_wheels = _select(strayed, _settle_wheels(lane, next_cars), wheels)
        return (next_cars, next_wheels), (
            cars,
            curvature,
            metres,
            driving & strayed,
        )

    (cars, wheels), steps = jax.lax.scan(step, (cars, wheels), length=CHUNK_STEPS)
    return cars, wheels, jax.tree.map(jnp.transpose, steps)


def _select(condition: NumpyOrJax, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(jax.vmap(jnp.where), condition), if_true, if_false)
