"""Our driver beside DonkeyCar's: python benchmarks/model_cars.py SEEDS TUB...

Both learn from the same blocks. Their ONNX files then steer one simulated car over the held-out blocks, from whole
frames and in the recording's own steering units. What a view needs from outside its frame repeats the frame's edge.
An intervention is a lane's offset from the human's path, or a heading error of half the field of view or of 45°.
"""

import math
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
from harness import ours, peer, verb

from optomotor import settings
from optomotor.data.drives.camera import Calibration
from optomotor.data.drives.drive import Drive
from optomotor.data.drives.formats import READERS
from optomotor.data.drives.layouts import detect_layout
from optomotor.data.drives.reading import read_drive
from optomotor.tasks.driving.settings import DrivingSettings
from optomotor.tasks.driving.simulator.path import STEP_SECONDS
from optomotor.tasks.driving.splits import split_drives
from optomotor.training.folder import RunFolder

Pilot = Callable[[np.ndarray], float]
PASSES = 6
PEER_SIZE = 160, 120


def load_pilot(path: str, output: str, size: tuple[int, int]) -> Pilot:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda frame: float(session.run([output], {"image": resize(frame, size)[None]})[0][0, 0])


def resize(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(frame, size, interpolation=cv2.INTER_AREA)


def load_frames(drive: Drive) -> dict[int, np.ndarray]:
    numbers = np.concatenate([segment.frames for segment in drive.stretches])
    return dict(zip(numbers, map(np.asarray, drive.footage.frames(numbers)), strict=True))


def interventions_per_km(drive: Drive, pilot: Pilot, lane: float) -> float:
    """Drive in steps of half the training's. A position is x + iy, with y to the left."""
    camera, car, frames = drive.camera, drive.controls, load_frames(drive)
    rows, columns = np.indices((camera.rows, camera.columns)) + 0.5
    right, down, ahead = camera.rays(columns, rows).astype(np.float32)
    inverse_depth = down.clip(0) / camera.height_m
    widest_angle = min(math.pi / 4, math.atan(camera.columns / 2 / camera.focal_px))
    bonnet, seconds = int(camera.bonnet_px or camera.rows), STEP_SECONDS / 2

    def synthesise(frame: np.ndarray, offset: complex, turned: float) -> np.ndarray:
        ground = (ahead - 1j * right) * np.exp(1j * turned) + offset * inverse_depth
        depth = ground.real.clip(0.02)
        x, y = np.nan_to_num(camera.pixels(-ground.imag / depth, down / depth)).astype(np.float32) - 0.5
        view = cv2.remap(frame[:bonnet], x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return np.concatenate([view[:bonnet], frame[bonnet:]])

    interventions = 0
    for start in np.linspace(-0.4, 0.4, PASSES):
        for segment in drive.stretches:
            directions = np.exp(1j * segment.headings)
            steps = np.diff(segment.distances) * np.exp(0.5j * (segment.headings[1:] + segment.headings[:-1]))
            places, curvatures = np.r_[0, np.cumsum(steps)], segment.curvatures(segment.distances, lane)
            near, place, heading = 0, 1j * start * lane * directions[0], segment.headings[0]
            commands = [curvatures[0]] * round(car.delay / seconds)
            while near < len(places) - 2:
                near += int(np.abs(places[near : near + 8] - place).argmin())
                offset, turned = (place - places[near]) / directions[near], heading - segment.headings[near]
                if abs(offset.imag) > lane or abs(turned) > widest_angle:
                    interventions += 1
                    place, heading, offset, turned = places[near], segment.headings[near], 0j, 0.0
                    commands = [curvatures[near]] * len(commands)
                steering = pilot(synthesise(frames[segment.frames[near]], offset, turned))
                commands.append(car.gain * np.clip(steering, -1, 1) + car.trim)
                metres = seconds * max(segment.speeds[near], 0.3 * np.median(segment.speeds))
                turn = metres * commands.pop(0)
                place, heading = place + metres * np.exp(1j * (heading + turn / 2)), heading + turn
    return 1000 * interventions / (PASSES * drive.length)


def compare(tub: Path, seed: int, folder: str) -> None:
    result = ours(str(tub), "--seed", seed, cold=True, out=f"{folder}/run")
    verb("export", f"{folder}/run", "--out", f"{folder}/ours.onnx")
    asked = settings.build(DrivingSettings, RunFolder(f"{folder}/run").read_config().settings)
    drive, log = read_drive(tub, Calibration()), READERS[detect_layout(tub)](tub).controls
    parts = split_drives([drive.scaled(1 / asked.lane)], asked)
    training, test = (parts[name][0].scaled(asked.lane) for name in ("training", "test"))

    examples = load_frames(training)
    controls = np.stack([log.steering, log.throttle], 1, dtype=np.float32)[list(examples)]
    np.savez(f"{folder}/examples", frames=[resize(each, PEER_SIZE) for each in examples.values()], controls=controls)
    theirs = peer("vision", "donkeycar.py", examples=f"{folder}/examples.npz", out=f"{folder}/peer.onnx", seed=seed)

    print(f"{tub.name}, seed {seed}: our own score is {result['score']:.3g} ({result['road']})")
    size, frames = (drive.camera.columns, drive.camera.rows), load_frames(test)
    for name, pilot, seconds in (
        ("ours", load_pilot(f"{folder}/ours.onnx", "steering", size), result["wall"]),
        ("DonkeyCar", load_pilot(f"{folder}/peer.onnx", "controls", PEER_SIZE), theirs["seconds"]),
    ):
        start = time.perf_counter()
        steering = [pilot(frame) for frame in frames.values()]
        milliseconds = 1000 * (time.perf_counter() - start) / len(frames)
        print(
            f"  {name:<10}{interventions_per_km(test, pilot, asked.lane):7.1f} a km | {seconds:.0f} s"
            f" | correlation {np.corrcoef(steering, log.steering[list(frames)])[0, 1]:.2f} | {milliseconds:.2f} ms"
        )
    straight = interventions_per_km(test, lambda frame: -drive.controls.trim / drive.controls.gain, asked.lane)
    print(
        f"  straight  {straight:7.1f} a km | our file has {Path(folder, 'ours.onnx').stat().st_size:,} bytes",
        flush=True,
    )


if __name__ == "__main__":
    for tub in sys.argv[2:]:
        for seed in range(int(sys.argv[1])):
            with tempfile.TemporaryDirectory() as folder:
                compare(Path(tub), seed, folder)
