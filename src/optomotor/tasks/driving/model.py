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
from optomotor.data.drives.controls import ControlMap
from optomotor.data.pictures import ImageInfo, Picture, UnreadableImage, as_pictures, load_upright, read_info
from optomotor.errors import BadInput
from optomotor.exports.signatures import IMAGE, Signature, TensorSpec, make_up_images
from optomotor.jsontypes import Json
from optomotor.nets.policy import AnyPolicy, Policy
from optomotor.nets.runtime import Session
from optomotor.spaces import lists_to_tuples
from optomotor.tasks.driving.simulator.lane import Steering
from optomotor.tasks.driving.simulator.sampling import Sampler
from optomotor.tasks.driving.simulator.window import Window
from optomotor.tasks.kind import PredictOptions

CONTROLS = "steering", "throttle"


class Driver(eqx.Module):
    policy: Policy
    window: Window = eqx.field(static=True)
    cameras: tuple[Camera, ...] = eqx.field(static=True)
    steering: Steering = eqx.field(static=True)
    lane_m: float = eqx.field(static=True)
    """The metres in the unit of length of the window, the cameras and the steering."""
    control_maps: tuple[ControlMap | None, ...] = eqx.field(static=True)
    """For each camera, that of its car, if the steering was recorded."""

    def describe(self) -> Json:
        return {
            "window": dataclasses.asdict(self.window),
            "cameras": [*map(dataclasses.asdict, self.cameras)],
            "steering": self.steering._asdict(),
            "lane_m": self.lane_m,
            "control_maps": [each and each._asdict() for each in self.control_maps],
        }

    @staticmethod
    def restore(policy: AnyPolicy, described: Json) -> "Driver":
        window = Window(**lists_to_tuples(described["window"]))
        fits = policy.spaces.leaves[0].shape == (window.rows, window.columns, 1)
        if not (fits and isinstance(policy, Policy) and described["cameras"]):
            raise ValueError("its header does not describe its weights")
        cameras = tuple(map(Camera.from_dict, described["cameras"]))
        control_maps = tuple(
            each and ControlMap(**each) for each in described.get("control_maps", [None] * len(cameras))
        )
        steering = Steering(**described["steering"])
        return Driver(policy, window, cameras, steering, described.get("lane_m", 1.0), control_maps)

    def sampler(self, rows: int, columns: int) -> Sampler:
        """For frames of one of its cameras, also if they were resized."""
        camera = self.cameras[self.find_camera(rows, columns)]
        return _sampler(dataclasses.replace(camera.scaled(columns / camera.columns), rows=rows), self.window)

    def find_camera(self, rows: int, columns: int) -> int:
        """Give the number of the first camera whose frames have this size, or else this shape."""
        for number, camera in sorted(enumerate(self.cameras), key=lambda pair: pair[1].columns != columns):
            if abs(camera.rows * columns / camera.columns - rows) <= 1.5:
                return number
        first = self.cameras[0]
        raise UnreadableImage(f"it is {columns}×{rows}, and the run's camera gives {first.columns}×{first.rows}")

    def curvatures(self, brightness: jax.Array) -> jax.Array:
        """In 1/m, for a batch of what a `Sampler` gives."""
        action = self.policy.act(
            (self.window.normalise_contrast(brightness)[..., None],), jnp.zeros((brightness.shape[0], 1))
        )
        return self.steering(action[:, 0].clip(-1, 1)) / self.lane_m


class DriverModel:
    """`predict` takes one RGB frame as it was recorded, and gives the curvature to steer in 1/m. Left is positive."""

    batch = 32

    def __init__(self, driver: Driver) -> None:
        self.driver = jax.device_put(driver)

    def predict(self, frames: object) -> float | np.ndarray:
        """A frame is an array, a PIL image or a path. Several give an array."""
        pictures, several = as_pictures(frames)
        curvatures = np.array([self._steer(picture)[0] for picture in pictures])
        return curvatures if several else float(curvatures[0])

    def controls(self, frame: object) -> dict[str, float]:
        """Give the steering and the throttle for one frame, in the recording's own units and signs."""
        pictures, several = as_pictures(frame)
        if several:
            raise BadInput("controls takes one frame at a time.")
        if not (controls := self._to_controls(*self._steer(pictures[0]))):
            raise BadInput(
                "The recording had no steering, so this driver knows only curvature. Use predict, or train on a tub."
            )
        return controls

    def reset(self, seed: int | None = None) -> None:
        """A driver remembers nothing from one frame to the next, so there is nothing to clear."""

    def framed(self, picture: Picture) -> tuple[np.ndarray, ImageInfo]:
        is_plain = isinstance(picture, np.ndarray) and picture.shape[2] == 3
        pixels = np.asarray(picture if is_plain else load_upright(picture))
        return self.driver.sampler(*pixels.shape[:2])(pixels[None])[0], read_info(pixels)

    def answers(self, pixels: np.ndarray, headers: Sequence[ImageInfo], options: PredictOptions) -> list[Json]:
        padded = np.resize(pixels, (self.batch, *pixels.shape[1:]))
        answers = zip(_curvatures(self.driver, padded).tolist(), headers, strict=False)
        return [{"curvature": round(x, 7), **self._to_controls(x, header)} for x, header in answers]

    def _steer(self, picture: Picture) -> tuple[float, ImageInfo]:
        try:
            brightness, header = self.framed(picture)
        except UnreadableImage as reason:
            raise BadInput(f"The frame cannot be used: {reason}.") from None
        return float(np.asarray(_curvatures(self.driver, brightness[None]))[0]), header

    def _to_controls(self, curvature: float, header: ImageInfo) -> dict[str, float]:
        control_map = self.driver.control_maps[self.driver.find_camera(header.height, header.width)]
        values = control_map.controls(np.array(curvature)) if control_map else ()
        return {name: round(float(value), 5) for name, value in zip(CONTROLS, values, strict=False)}


def driver_signature(driver: Driver) -> Signature:
    model, driver = DriverModel(driver), jax.tree.map(np.asarray, driver)
    camera, control_map = driver.cameras[0], driver.control_maps[0]
    sampler = driver.sampler(camera.rows, camera.columns)
    frame = TensorSpec(IMAGE, "uint8", (camera.rows, camera.columns, 3), "An RGB frame as it was recorded, NHWC.")
    about = "Curvature in 1/m. Left is positive. Not safe to drive a real vehicle."

    def steer(frames: jax.Array) -> list[jax.Array]:
        curvatures = driver.curvatures(sampler(frames))[:, None]
        return [curvatures, *(control_map.controls(curvatures) if control_map else ())]

    def differences(session: Session) -> Iterator[np.ndarray]:
        frames = make_up_images(frame.shape)
        from_file, *controls = session({IMAGE: frames})
        yield np.abs(from_file[:, 0] - model.predict(frames)) * driver.lane_m / (2 * driver.steering.sharpest)
        for name, values in zip(CONTROLS, controls, strict=False):
            yield np.abs(values[:, 0] - [model.controls(each)[name] for each in frames]) / 2

    outputs = [TensorSpec("action", "float32", (1,), about)]
    if control_map:
        outputs += [TensorSpec(name, "float32", (1,), "In the recording's own units and signs.") for name in CONTROLS]
    return Signature("driver", [frame], outputs, differences, function=steer)


@functools.lru_cache(16)
def _sampler(camera: Camera, window: Window) -> Sampler:
    return Sampler.of(camera, window, *window.directions)


_curvatures = compiled(Driver.curvatures)
