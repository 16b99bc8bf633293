"""Keeps the odometry of a drive in the cache folder, under a checksum of its frames' files and its calibration."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Collection

import numpy as np
import safetensors
import safetensors.numpy

import optomotor
from optomotor.data.drives.camera import Camera
from optomotor.data.drives.footage import Stills, Video
from optomotor.data.drives.odometry import Odometry, measure_odometry
from optomotor.machine import cache_folder


def load_odometry(footage: Stills | Video, numbers: np.ndarray, camera: Camera, unknown: Collection[str]) -> Odometry:
    """Measure it unless it is in the cache. The cache only saves time, so an entry that fails is passed over."""
    key = hashlib.sha256(repr((optomotor.__version__, numbers.tolist(), camera, sorted(unknown))).encode())
    for path in footage.files:
        with path.open("rb") as file:
            key.update(hashlib.file_digest(file, "sha256").digest())
    entry = cache_folder() / f"odometry-{key.hexdigest()[:32]}-cache"
    with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(entry, "numpy") as saved:
        arrays = map(saved.get_tensor, Odometry._fields[1:])
        return Odometry(Camera.from_dict(json.loads(saved.metadata()["camera"])), *arrays)

    odometry = measure_odometry(footage, numbers, camera, unknown)
    named = {name: np.ascontiguousarray(getattr(odometry, name)) for name in Odometry._fields[1:]}
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(named, entry, {"camera": json.dumps(dataclasses.asdict(odometry.camera))})
    return odometry
