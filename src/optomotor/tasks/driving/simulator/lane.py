"""The lane-keeping environment, in which steering is learnt from a teacher, or from a reward for staying in lane."""

import dataclasses
from typing import ClassVar, Literal, NamedTuple, Protocol

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from optomotor.envs.world import World
from optomotor.nets.layers import hash_uniform
from optomotor.tasks.driving.simulator.path import STEP_SECONDS, Car, NumpyOrJax, ReferencePath
from optomotor.tasks.driving.simulator.teacher import teach
from optomotor.tasks.driving.simulator.vehicle import Vehicle, Wheels
from optomotor.tasks.driving.simulator.window import INTERVENTION_OFFSET, Window

CORRUPTED_SHARE = 0.3
"""This share of episodes gets a shadow, noise and a cutout. Every episode has its tint and exposure changed."""
NARROWEST_LANE = 0.25
"""An episode's lane reaches from this to `INTERVENTION_OFFSET` metres to each side, so the middle is safest."""
LOOKAHEAD = (0.6, 3.0, 8.0)
"""The critic is told the path's curvature at these distances ahead, in metres."""
MAX_START_OFFSET = 1.7 * INTERVENTION_OFFSET
MAX_START_HEADING_ERROR = 0.6
"""In radians."""


class Scene(Protocol):
    """Renders the policy's window for a car at any pose near the reference path."""

    @property
    def window(self) -> Window: ...

    def snap_to_frame(self, course: ReferencePath, along: NumpyOrJax) -> NumpyOrJax:
        """Return the nearest distance along the path at which the view needs no synthesis."""

    def is_filled(self, course: ReferencePath, car: Car, pitch: NumpyOrJax) -> NumpyOrJax:
        """Return whether every pixel of the window was recorded."""

    def is_in_sight(self, course: ReferencePath, car: Car) -> NumpyOrJax:
        """Return whether the middle of the window was recorded."""

    def seen(self, course: ReferencePath, car: Car, pitch: NumpyOrJax) -> tuple[NumpyOrJax, NumpyOrJax]:
        """Render the window's grey channel and its blue channel."""


class Steering(NamedTuple):
    """Maps an action from −1 to 1 to a curvature. The cubic gives fine control near 0 and still reaches sharp turns."""

    gentle: float
    """The slope at an action of 0."""
    sharpest: float
    """The curvature at an action of 1."""

    def __call__(self, action: Array) -> Array:
        return action * (self.gentle + (self.sharpest - self.gentle) * action * action)


class Limits(NamedTuple):
    """The largest lateral offset and heading error, each on its own, at which the window stays inside the frame."""

    left: float
    turned: float


class Appearance(NamedTuple):
    """The names of the entries of `Augmentation.luck`, in order. Each is from −1 to 1, and zeros change nothing."""

    tint: Array
    exposure: Array
    shadow_slope_x: Array
    shadow_slope_y: Array
    shadow_offset: Array
    shadow_strength: Array
    noise: Array
    cutout_x: Array
    cutout_y: Array
    cutout_size: Array


APPEARANCE_SIZE = len(Appearance._fields)
LIGHTING_SIZE = 2
"""The first entries of an appearance, tint and exposure, are its lighting. The others corrupt the image."""


class Augmentation(NamedTuple):
    """The domain randomisation of one episode: how its views differ from the recording, apart from the pose."""

    side: NumpyOrJax
    """This is 1 for the drive as it was recorded, and −1 for its mirror image."""
    pitch: NumpyOrJax
    luck: NumpyOrJax
    """The random numbers that `Appearance` names, as one vector."""


class State(NamedTuple):
    car: Car
    look: Augmentation
    lane: Array
    """Half of the width of this episode's lane, in metres."""
    slack: Array
    """The metres added to `lane` so that a car with a bad start can come back. They shrink as the car drives on."""
    wheels: Wheels | None
    """An ideal car needs none."""


def render_view(scene: Scene, course: ReferencePath, car: Car, augmentation: Augmentation) -> Array:
    """Render the policy's observation: the window, augmented and with its contrast normalised."""
    grey, blue = scene.seen(course, car, augmentation.pitch)
    appearance = Appearance(*augmentation.luck)
    rows, columns = grey.shape
    x = np.linspace(-1, 1, columns, dtype=np.float32)
    y = np.linspace(-1, 1, rows, dtype=np.float32)[:, None]

    # The shadow is a half-plane with a soft edge.
    into_shadow = appearance.shadow_slope_x * x + appearance.shadow_slope_y * y + appearance.shadow_offset
    shadow = (4 * into_shadow).clip(0, 1) * jnp.maximum(appearance.shadow_strength, 0)
    tinted = (grey + 0.4 * appearance.tint * (blue - grey)).clip(0)
    lit = tinted * jnp.exp(0.9 * appearance.exposure) * (1 - 0.7 * shadow)

    # The seed depends on the car's place, so that the noise changes at each step without a random key.
    noise_level = jnp.abs(appearance.noise)
    noise_seed = noise_level * 2e9 + 1e4 * car.along % 1e9
    noise = (hash_uniform(noise_seed, grey.shape) - 0.5) * 8 * noise_level
    noisy = (lit + noise).clip(0, 255)

    view = scene.window.normalise_contrast(jnp.where(augmentation.side < 0, noisy[:, ::-1], noisy))
    in_cutout_columns = jnp.abs(x - appearance.cutout_x) < 0.6 * appearance.cutout_size
    in_cutout_rows = jnp.abs(y - appearance.cutout_y) < 0.8 * appearance.cutout_size
    view = jnp.where(in_cutout_columns & in_cutout_rows, 128, view)
    return view.astype(jnp.uint8)[..., None]


def place_car(scene: Scene, course: ReferencePath, car: Car, augmentation: Augmentation) -> tuple[Car, Augmentation]:
    """Return the given pose if the recording fills the window there, and otherwise the first milder pose that does.

    The milder poses are: half the offset and heading error; on the path with no pitch; and exactly where the nearest
    frame was taken. The last always fills the window, so it is not tested.
    """
    scales = jnp.array([1, 0.5, 0, 0])
    alongs = jnp.array([car.along, car.along, car.along, scene.snap_to_frame(course, car.along)])
    offsets = car.left * scales
    heading_errors = car.turned * scales
    pitches = augmentation.pitch * np.array([1, 1, 0, 0], np.float32)
    tested = Car(alongs[:-1], offsets[:-1], heading_errors[:-1])
    filled = jax.vmap(scene.is_filled, (None, 0, 0))(course, tested, pitches[:-1])
    first = jnp.append(filled, True).argmax()
    return Car(alongs[first], offsets[first], heading_errors[first]), augmentation._replace(pitch=pitches[first])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LaneKeeping(World):
    """An episode starts at a random pose, and ends when the car leaves the lane or the window leaves the frame."""

    scene: Scene
    course: ReferencePath
    limits: Limits = dataclasses.field(metadata={"static": True})
    steering: Steering = dataclasses.field(metadata={"static": True})
    vehicle: Vehicle = dataclasses.field(default=Vehicle(), metadata={"static": True})
    supervisor: Literal["human", "teacher"] | None = dataclasses.field(default=None, metadata={"static": True})
    """Whose action the first hint is. With the human, each step jumps to a random frame on their path."""

    traced: ClassVar[bool] = True
    centred_images: ClassVar[bool] = True
    skips_last_observation: ClassVar[bool] = True

    @property
    def wide(self) -> bool:
        """Whether the camera lets the car start far off the path. The first steps of an episode then teach the most."""
        return self.limits.left >= 1.5 * INTERVENTION_OFFSET

    @property
    def max_steps(self) -> int:  # type: ignore[override]
        return 20 if self.wide else 60

    @property
    def observation_space(self) -> gym.spaces.Box:
        return gym.spaces.Box(0, 255, (self.scene.window.rows, self.scene.window.columns, 1), np.uint8)

    @property
    def action_space(self) -> gym.spaces.Box:
        return gym.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, key: Array) -> State:
        # Each name below is a uniform draw from −1 to 1. One call for all is faster than a key for each.
        draws = jax.random.uniform(key, (9 + APPEARANCE_SIZE,), minval=-1)
        place, mirror, pitch, start_kind, offset, heading, lane_width, other_place, corruption = draws[:9]
        appearance = draws[9:]

        is_corrupted = jnp.abs(corruption) < CORRUPTED_SHARE
        is_lighting = np.arange(APPEARANCE_SIZE) < LIGHTING_SIZE
        augmentation = Augmentation(
            side=jnp.where(mirror < 0, -1.0, 1.0),
            pitch=self.scene.window.max_pitch * pitch,
            luck=appearance * (is_corrupted | is_lighting),
        )

        along = self._choose_place(jnp.array([place, other_place]))
        if self.supervisor == "human":
            car = Car(self.scene.snap_to_frame(self.course, along), jnp.zeros(()), jnp.zeros(()))
        else:
            # A quarter start far to one side, and a quarter at a wide angle. Both at once would often be hopeless.
            # The cube root pushes a draw out toward ±1.
            offset = jnp.where(start_kind > 0.5, jnp.cbrt(offset), 0.3 * offset)
            heading = jnp.where(start_kind < -0.5, jnp.cbrt(heading), 0.3 * heading)
            max_offset = min(self.limits.left, MAX_START_OFFSET)
            max_heading_error = min(self.limits.turned, MAX_START_HEADING_ERROR)
            car = Car(along, offset * max_offset, heading * max_heading_error)
        car, augmentation = place_car(self.scene, self.course, car, augmentation)

        half_lane = NARROWEST_LANE + (INTERVENTION_OFFSET - NARROWEST_LANE) * jnp.abs(lane_width)
        # A car that starts at an angle drifts about this far sideways before it can straighten up.
        drift = jnp.abs(car.turned) * (2 + jnp.abs(car.turned) / self.steering.sharpest)
        wheels = None
        if not self.vehicle.is_ideal:
            draws = jax.random.uniform(jax.random.fold_in(key, 1), (4,), minval=-1)
            curvature = self.course.curvature[self.course.row(car.along)]
            wheels = self.vehicle.draw_wheels(draws, curvature, self.steering.sharpest)
            drift += jnp.abs(car.turned) * wheels.delay * self.course.step[self.course.row(car.along)]
        return State(car, augmentation, half_lane, jnp.abs(car.left) + drift, wheels)

    def _choose_place(self, draws: Array) -> Array:
        """Of the random places, choose the one before the sharpest bend, since straight road is common and easy."""
        places = (0.5 + 0.5 * draws) * (self.course.length - 0.01)
        curvatures_ahead = self.course.curvature[self.course.row(places + LOOKAHEAD[-1])]
        return places[jnp.abs(curvatures_ahead).argmax()]

    def step(self, state: State, action: Array, key: Array) -> tuple[State, Array, Array]:
        if self.supervisor == "human":
            return self.reset(key), jnp.ones(()), jnp.array(False)
        course = self.course
        row = course.row(state.car.along)
        command = state.look.side * self.steering(action[0])
        wheels = state.wheels and state.wheels.steer(command)
        car = course.moved(state.car, wheels.curvature if wheels else command)
        # The car wraps round to the start of its segment, so that the end of a recording does not end the episode.
        car = car._replace(along=jnp.where(car.along < course.end[row], car.along, course.start[row]))
        decay_per_metre = 0.04 if self.wide else min(self.limits.turned, 0.1)
        slack = state.slack * jnp.exp(-course.step[row] * decay_per_metre)
        in_lane = jnp.abs(car.left) <= state.lane + slack
        alive = in_lane & self.scene.is_filled(course, car, state.look.pitch)
        return state._replace(car=car, slack=slack, wheels=wheels), alive.astype(jnp.float32), ~alive

    def observe(self, state: State) -> Array:
        return render_view(self.scene, self.course, state.car, state.look)

    def hints(self, state: State) -> Array:
        """Return the privileged state: the path's curvature ahead, the car's pose and the lane's width, each near 1."""
        car = state.car
        side = state.look.side
        if self.supervisor == "teacher":
            return (side * teach(self.course, car, self.vehicle) / self.steering.sharpest).clip(-1, 1)[None]
        delay_metres = self.course.step[self.course.row(car.along)] * self.vehicle.delay / STEP_SECONDS
        rows_ahead = self.course.row(car.along + delay_metres + np.array(LOOKAHEAD, np.float32))
        curvatures = self.course.curvature[rows_ahead] / self.steering.sharpest
        allowed_offset = state.lane + state.slack
        heading_error = 3 * car.turned / min(self.limits.turned, 0.3)
        pose = jnp.array([2 * car.left, 2 * car.left / allowed_offset, heading_error])
        hints = [side * curvatures, side * pose, jnp.array([state.lane, state.slack])]
        if state.wheels:
            hints += [3 * side * state.wheels.commands / self.steering.sharpest, state.wheels.delay[None] / 3]
        return jnp.concatenate(hints)
