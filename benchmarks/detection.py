"""faster-rcnn on a VOC tree beside torchvision's, both trained on train and val: detection.py FOLDER [MINUTES...]

The peer trains for twice as long as Optomotor does on the first budget.
"""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from harness import ours, peer, predicting_rate

from optomotor.algorithms.faster_rcnn import boxes


def compare_operators(file: str) -> None:
    rng = np.random.default_rng(0)
    corner = rng.uniform(-10, 150, (2, 300, 2))
    a, b = np.concatenate([corner, corner + rng.uniform(3, 90, corner.shape)], 2, dtype=np.float32)
    scores, features = rng.random(300, np.float32), rng.normal(size=(20, 25, 8)).astype(np.float32)
    taken, real = jax.device_get(boxes.nms(jax.numpy.array(a), scores, 0.4, 300))
    given = {"a": a, "b": b, "scores": scores, "features": features}
    made = {
        "iou": boxes.iou(a, b),
        "encode": boxes.encode_boxes(a, b),
        "decode": boxes.decode_boxes(features.reshape(-1, 4)[:300], b),
    }
    np.savez(file, **given, **made, suppress=taken[real], roi_align=boxes.roi_align(features, a, 8, 7))
    print("Largest differences from torchvision:", peer("vision", "torchvision_rcnn.py", job="compare", file=file))


folder, times = sys.argv[1], []
with tempfile.TemporaryDirectory() as scratch:
    compare_operators(f"{scratch}/operators.npz")
    ours(folder, "--steps=1", "--set=validation=0")  # Fills the cache.
    for minutes in sys.argv[2:] or ["1.5", "3"]:
        mine = ours(folder, "--minutes", minutes, "--set=validation=0", out=f"{scratch}/{minutes}")
        trained, sizes = mine["rows"][-1]["seconds"], f"wall {mine['wall']:.0f} s | {mine['megabytes']:.0f} MB"
        print(f"--minutes {minutes}: {mine['score']:.4f}, {mine['map50_95']:.4f} | trained {trained:.0f} s | {sizes}")
        times.append(trained)
        if len(times) == 1:
            print("predict:", predicting_rate(f"{scratch}/{minutes}", Path(folder, "JPEGImages")), flush=True)
print("torchvision:", peer("vision", "torchvision_rcnn.py", job="train", folder=folder, seconds=2 * times[0]))
