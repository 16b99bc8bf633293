"""A driver: a policy, with the window that it looks through and the cameras that it learnt from."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from optomotor.compiling import compiled
from optomotor.data.drives.camera import Camera
from optomotor.data.pictures import ImageInfo, Picture, UnreadableImage, as_pictures, load_upright, read_info
from optomotor.errors import BadInput
from optomotor.exports.signatures import IMAGE, Signature, TensorSpec, make_up_images
from optomotor.jsontypes import Json
from optomotor.nets.policy import AnyPolicy, Policy
from optomotor.nets.runtime import Session
from optomotor.spaces import lists_to_tuples
from optomotor.tasks.driving.simulator.lane import Steering
from optomotor.tasks.driving.simulator.sampling import Sampler
from optomotor.tasks.driving.simulator.window import Window, normalise_contrast
from optomotor.tasks.kind import PredictOptions


class Driver(eqx.Module):
    policy: Policy
    window: Window = eqx.field(static=True)
    cameras: tuple[Camera, ...] = eqx.field(static=True)
    steering: Steering = eqx.field(static=True)

    def describe(self) -> Json:
        cameras = [*map(dataclasses.asdict, self.cameras)]
        return {"window": dataclasses.asdict(self.window), "cameras": cameras, "steering": self.steering._asdict()}

    @staticmethod
    def restore(policy: AnyPolicy, described: Json) -> "Driver":
        window = Window(**lists_to_tuples(described["window"]))
        fits = policy.spaces.leaves[0].shape == (window.rows, window.columns, 1)
        if not (fits and isinstance(policy, Policy) and described["cameras"]):
            raise ValueError("its header does not describe its weights")
        return Driver(
            policy, window, tuple(map(Camera.from_dict, described["cameras"])), Steering(**described["steering"])
        )

    def sampler(self, rows: int, columns: int) -> Sampler:
        """For frames of one of its cameras, also if they were resized."""
        for camera in sorted(self.cameras, key=lambda camera: camera.columns != columns):
            if abs((scaled := camera.scaled(columns / camera.columns)).rows - rows) <= 1:
                return _sampler(dataclasses.replace(scaled, rows=rows), self.window)
        first = self.cameras[0]
        raise UnreadableImage(f"it is {columns}×{rows}, and the run's camera gives {first.columns}×{first.rows}")

    def curvatures(self, brightness: jax.Array) -> jax.Array:
        """For a batch of what a `Sampler` gives."""
        action = self.policy.act((normalise_contrast(brightness)[..., None],), jnp.zeros((brightness.shape[0], 1)))
        return self.steering(action[:, 0].clip(-1, 1))


class DriverModel:
    """`predict` takes one RGB frame as it was recorded, and gives the curvature to steer in 1/m. Left is positive."""

    batch = 32

    def __init__(self, driver: Driver) -> None:
        self.driver = jax.device_put(driver)

    def predict(self, frames: object) -> float | np.ndarray:
        """A frame is an array, a PIL image or a path. Several give an array."""
        pictures, several = as_pictures(frames)
        try:
            curvatures = np.array([_curvatures(self.driver, self.framed(each)[0][None])[0] for each in pictures])
        except UnreadableImage as reason:
            raise BadInput(f"The frame cannot be used: {reason}.") from None
        return curvatures if several else float(curvatures[0])

    def reset(self, seed: int | None = None) -> None:
        """A driver remembers nothing from one frame to the next, so there is nothing to clear."""

    def framed(self, picture: Picture) -> tuple[np.ndarray, ImageInfo]:
        is_plain = isinstance(picture, np.ndarray) and picture.shape[2] == 3
        pixels = np.asarray(picture if is_plain else load_upright(picture))
        return self.driver.sampler(*pixels.shape[:2])(pixels[None])[0], read_info(pixels)

    def answers(self, pixels: np.ndarray, headers: Sequence[ImageInfo], options: PredictOptions) -> list[Json]:
        padded = np.resize(pixels, (self.batch, *pixels.shape[1:]))
        return [{"curvature": round(x, 7)} for x in _curvatures(self.driver, padded).tolist()[: len(pixels)]]


def driver_signature(driver: Driver) -> Signature:
    model, driver = DriverModel(driver), jax.tree.map(np.asarray, driver)
    camera = driver.cameras[0]
    sampler = driver.sampler(camera.rows, camera.columns)
    frame = TensorSpec(IMAGE, "uint8", (camera.rows, camera.columns, 3), "An RGB frame as it was recorded, NHWC.")
    about = "Curvature in 1/m. Left is positive. Not safe to drive a real vehicle."

    def steer(frames: jax.Array) -> list[jax.Array]:
        return [driver.curvatures(sampler(frames))[:, None]]

    def differences(session: Session) -> Iterator[np.ndarray]:
        frames = make_up_images(frame.shape)
        (from_file,) = session({IMAGE: frames})
        yield np.abs(from_file[:, 0] - model.predict(frames)) / (2 * driver.steering.sharpest)

    return Signature("driver", [frame], [TensorSpec("action", "float32", (1,), about)], differences, function=steer)


@functools.lru_cache(16)
def _sampler(camera: Camera, window: Window) -> Sampler:
    return Sampler.of(camera, window, *window.directions)


_curvatures = compiled(Driver.curvatures)
