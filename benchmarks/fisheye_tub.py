"""From a tub to the road: python benchmarks/fisheye_tub.py [SEEDS]

It records `road` as a tub, at 160×120 through a fisheye, with nothing but a steering that acts 0.2 s late. The driver
that learns from it then steers new roads in the exact renderer, through `model.controls`.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import optomotor
from optomotor.data.drives.camera import Camera
from optomotor.tasks.driving.simulator import road
from optomotor.tasks.driving.simulator.path import STEP_SECONDS, Car, ReferencePath
from optomotor.tasks.driving.simulator.window import Window

FISHEYE = Camera(120, 160, focal_px=90.0, center_x_px=80.0, horizon_px=45.0, height_m=1.4, center_y_px=60, fisheye=1.5)
PINHOLE = Camera(rows=330, columns=560, focal_px=100.0, center_x_px=280.0, horizon_px=80.0, height_m=1.4)
DELAY = 0.2
FULL_LOCK = -0.1
"""The curvature at a steering of 1, which is to the right."""


def photograph(waves: np.ndarray, x: np.ndarray, left: np.ndarray, turned: np.ndarray) -> Iterator[np.ndarray]:
    rows, columns = (np.indices((2 * FISHEYE.rows, 2 * FISHEYE.columns)) + 0.5) / 2
    right, down, ahead = FISHEYE.rays(columns, rows)
    source = np.array(PINHOLE.pixels(right / ahead.clip(0.05), down / ahead.clip(0.05)), np.float32) - 0.5
    for picture in road.render_photographs(waves, x, left, turned, PINHOLE):
        bent = cv2.remap(np.asarray(picture), *source, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        yield cv2.resize(bent, (FISHEYE.columns, FISHEYE.rows), interpolation=cv2.INTER_AREA)


def record_tub(folder: Path, metres: float, seed: int = 0) -> Path:
    waves, segment, x = road.Road().generated(np.random.default_rng(seed), metres)
    times = np.arange(0, segment.times[-1], 0.05)
    x = np.interp(times, segment.times, x)
    steering = segment.curvatures(np.interp(times + DELAY, segment.times, segment.distances)) / FULL_LOCK
    (folder / "images").mkdir(parents=True)
    lines = []
    for index, frame in enumerate(photograph(np.broadcast_to(waves, (len(x), 3, 3)), x, 0 * x, 0 * x)):
        name = f"{index}_cam_image_array_.jpg"
        Image.fromarray(frame).save(folder / "images" / name)
        record = {"_index": index, "_session_id": "a", "_timestamp_ms": 50 * index, "cam/image_array": name}
        controls = {"user/angle": steering[index], "user/mode": "user", "user/throttle": 0.5 - abs(steering[index])}
        lines.append(json.dumps(record | controls) + "\n")
    (folder / "catalog_0.catalog").write_text("".join(lines))
    (folder / "manifest.json").write_text('[]\n[]\n{}\n{}\n{"paths": ["catalog_0.catalog"], "deleted_indexes": []}\n')
    return folder


def drive_new_roads(model: object, roads: int, metres: float) -> tuple[float, float]:
    """Give the interventions a km and the mean offset."""
    window = Window.fit_to([road.CAMERA], 1.2, 24, 32)
    segments, scene = road.Road().exact(np.random.default_rng(99), window, roads, metres + 20)
    course = ReferencePath.of(segments)
    cars = Car(np.unique(course.start), np.linspace(-0.5, 0.5, roads), np.zeros(roads))
    commands = [course.curvature[course.row(cars.along)]] * round(DELAY / STEP_SECONDS)
    offsets = []
    for _ in range(round(metres / course.step[0])):
        waves, x = map(np.asarray, scene.locate(course, cars.along))
        frames = photograph(waves, x, np.asarray(cars.left), np.asarray(cars.turned))
        commands.append(FULL_LOCK * np.array([model.controls(frame)["steering"] for frame in frames]))
        cars = Car(*map(np.asarray, course.moved(cars, commands.pop(0))))
        offsets.append(np.abs(cars.left))
        cars = Car(cars.along, cars.left * (offsets[-1] <= 1), cars.turned * (offsets[-1] <= 1))
    return 1000 * float(np.sum(np.array(offsets) > 1)) / (roads * metres), float(np.mean(offsets))


if __name__ == "__main__":
    from harness import ours

    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 3):
        with tempfile.TemporaryDirectory() as folder:
            result = ours(str(record_tub(Path(folder, "tub"), 3000, seed)), "--seed", seed, out=f"{folder}/run")
            rate, offset = drive_new_roads(optomotor.load(f"{folder}/run"), 32, 320)
            print(
                f"{rate:.2f} a km, {offset:.2f} m off, after {result['wall']:.0f} s | {result['assumed']}", flush=True
            )
