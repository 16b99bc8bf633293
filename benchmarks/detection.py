"""faster-rcnn with its defaults at several budgets, beside torchvision's. Run it with --help."""

import argparse
import json
import shutil
import tempfile
import tomllib
from pathlib import Path

import jax
import numpy as np
from harness import ours, peer, predicting_rate, verb

from optomotor.algorithms.faster_rcnn import boxes
from optomotor.data.discovery import find_images
from optomotor.data.image_set import ImageSet

MOBILENET = "mobilenetv4_conv_small.e2400_r224_in1k"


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


def split_rows(found: ImageSet) -> tuple[np.ndarray, np.ndarray]:
    """The set's last split is the test split, and all others may be learnt from."""
    is_test = found.splits == found.splits.max()
    return np.flatnonzero(~is_test), np.flatnonzero(is_test)


def write_smaller_set(found: ImageSet, count: int, folder: Path) -> None:
    """Write `count` of the other images and all of the test images, in YOLO's format."""
    others, test = split_rows(found)
    for split, rows in (("train", np.random.default_rng(0).permutation(others)[:count]), ("test", test)):
        (folder / split).mkdir(parents=True)
        for row in rows:
            shutil.copy(found.pictures[row], folder / split / f"{row}.jpg")
            corners, labels, _ = found.boxes[row]
            table = np.c_[labels, (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]]
            np.savetxt(folder / split / f"{row}.txt", table, "%g")
    (folder / "classes.txt").write_text("\n".join(found.classes))


def describe_for_peer(found: ImageSet, file: Path) -> None:
    def describe(row: int) -> list[object]:
        return [str(found.pictures[row]), found.boxes[row].corners.tolist(), found.boxes[row].labels.tolist()]

    train, test = ([describe(row) for row in rows] for rows in split_rows(found))
    file.write_text(json.dumps({"train": train, "test": test, "classes": len(found.classes)}))


def link_test_images(found: ImageSet, folder: Path) -> None:
    folder.mkdir()
    for row in split_rows(found)[1]:
        (folder / f"{row}.jpg").symlink_to(found.pictures[row].absolute())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="a set that has a held-out split")
parser.add_argument("minutes", nargs="*", type=float, default=[0.5, 1, 3, 10])
parser.add_argument("--images", type=int, help="learn from only this many")
parser.add_argument("--small", action="store_true", help="train on MobileNetV4 alone, and time its int8 file")
parser.add_argument("--peer", nargs="*", default=[], metavar="BACKBONE", help="timm's names")
parser.add_argument("--peer-minutes", type=float, default=10)
asked = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary:
    scratch, folder = Path(temporary), asked.folder
    if asked.images:
        write_smaller_set(find_images(folder), asked.images, scratch / "set")
        folder = str(scratch / "set")
    found = find_images(folder)
    link_test_images(found, scratch / "test")
    for minutes in asked.minutes:
        options = [f"--set=pretrained={MOBILENET}"] if asked.small else []
        run = ours(folder, "--minutes", minutes, *options, cold=True, out=f"{scratch}/{minutes}")
        settings = tomllib.loads(Path(run["run"], "config.toml").read_text())["settings"]
        print(
            f"--minutes {minutes:g}: {run['score']:.3f}, {run['map50_95']:.3f} | wall {run['wall']:.1f} s"
            f" | {run['megabytes']:.0f} MB | {run['steps']} steps at {settings['size']}"
            f", context {settings['context_size']}"
            f" | predict {predicting_rate(run['run'], scratch / 'test', [1]) if minutes <= 3 else 'not timed'}",
            flush=True,
        )
    if asked.small:
        file = verb("export", run["run"], "--portable", "--int8")
        print(
            file,
            f"{Path(file['onnx']).stat().st_size / 1e6:.1f} MB",
            peer("runtimes", "runtimes.py", file=file["onnx"]),
        )
    for backbone in asked.peer:
        compare_operators(f"{scratch}/operators.npz")
        describe_for_peer(found, scratch / "set.json")
        given = {"file": str(scratch / "set.json"), "side": max(settings["size"]), "seconds": 60 * asked.peer_minutes}
        print(
            f"torchvision on {backbone}:",
            peer("vision", "torchvision_rcnn.py", job="train", backbone=backbone, **given),
        )
