"""View synthesis: how fast it is, and how far its road markings are from the exact renderer's."""

import time

import jax
import numpy as np
from scipy.ndimage import distance_transform_edt

from optomotor.compiling import compiled
from optomotor.tasks.driving.settings import DrivingSettings
from optomotor.tasks.driving.simulator import road
from optomotor.tasks.driving.simulator.lane import LaneKeeping, Steering
from optomotor.tasks.driving.simulator.path import Car
from optomotor.tasks.driving.simulator.vehicle import Vehicle
from optomotor.tasks.driving.simulator.window import Window
from optomotor.tasks.driving.tracks import Track

PAINT, FAINT = 150, 110
"""The grey of a pixel that is about half paint, and of one that has some. Road and grass are about 90."""


def simulated(metres: float) -> tuple[LaneKeeping, road.ExactScene]:
    """The simulator from a recording, and the same road drawn exactly."""
    window, built = Window.fit_to([road.CAMERA], 1.2, DrivingSettings.rows, DrivingSettings.columns), road.Road(metres)
    exact = built.exact(np.random.default_rng([0, 2]), window, 1, metres)[1]
    return Track.recorded(window, [built.recording(0)], Steering(0.1, 0.1), Vehicle()).lane, exact


def marking_errors(poses: int, metres: float) -> np.ndarray:
    """In the window's pixels, from each pixel of paint in an exact or a synthesised view to the nearest in the other.

    Poses are uniform over all that the window allows. Posts and trees are left out, as they are not on the ground.
    """
    with_things, road._standing = road._standing, lambda *_: []
    try:
        jax.clear_caches()
        (lane, exact), rng = simulated(metres), np.random.default_rng(0)
        reach = np.array([[metres / 2 - 1], [lane.limits.left], [lane.limits.turned]])
        cars = Car(*(rng.uniform(-1, 1, (3, poses)) * reach + [[metres / 2], [0], [0]]).astype("f"))
        scenes = (lane.scene, exact)
        views = jax.jit(jax.vmap(lambda car: [each.seen(lane.course, car, 0.0)[0] for each in scenes]))(cars)
        allowed = jax.vmap(lambda car: lane.scene.is_filled(lane.course, car, 0.0))(cars)
    finally:
        road._standing = with_things
        jax.clear_caches()
    distinct = np.unique(lane.scene.window.directions[1], return_index=True)[1]
    errors = []
    for pair in zip(*(np.asarray(each)[allowed][:, distinct] for each in views), strict=True):
        for one, other in (pair, pair[::-1]):
            # Paint on the window's rim may be just outside it in the other view.
            errors.append(distance_transform_edt(other < FAINT)[1:-1, 1:-1][one[1:-1, 1:-1] > PAINT])
    return np.concatenate(errors)


def views_a_second() -> float:
    """As training gets them: from random poses, with all the changes of light, and sharpened."""
    lane = simulated(2000)[0]
    states = compiled(lambda lane, keys: jax.vmap(lane.reset)(keys))(
        lane, jax.random.split(jax.random.key(0), 128 * 200)
    )
    batches = jax.tree.map(lambda x: x.reshape(200, 128, *x.shape[1:]), states)
    views = compiled(lambda lane, batches: jax.lax.map(jax.vmap(lane.observe), batches))
    jax.block_until_ready(views(lane, batches))
    start = time.perf_counter()
    for _ in range(5):
        jax.block_until_ready(views(lane, batches))
    return 5 * 128 * 200 / (time.perf_counter() - start)


if __name__ == "__main__":
    print(f"{views_a_second():,.0f} views a second")
    errors = marking_errors(3000, 1000)
    print(
        f"{len(errors):,} pixels of paint: {np.mean(errors == 0):.2%} coincide, {np.mean(errors <= 1):.3%} are within 1"
    )
    print(f"The worst is {errors.max():.2f}")
