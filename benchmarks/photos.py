"""Classifiers on photographs, beside timm on the same splits: photos.py FOLDER...

Each FOLDER has a folder for each class. The backbones are downloaded beforehand, and every other cache starts empty.
"""

import functools
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from harness import ours, peer, predicting_rate, verb

import optomotor
from optomotor.algorithms.inference import run_network
from optomotor.nets.backbones import sources
from optomotor.nets.backbones.loading import load_backbone

SEEDS = range(3)
DINOV2, MOBILENET = (source.removeprefix("timm/") for source in (sources.DINOV2_SMALL, sources.MOBILENET))
COMPARED = [DINOV2, MOBILENET, "efficientnet_b0.ra_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"]
COMPARED += ["resnet18.a1_in1k", "resnet50.a1_in1k"]
FROZEN = [(MOBILENET, 224), (DINOV2, 112), (DINOV2, 168), (DINOV2, 224)]
TUNED = [(MOBILENET, 160, 5, (5e-4, 1.5e-3, 4e-3)), (DINOV2, 112, 2, (1e-5, 3e-5, 1e-4))]
"""The backbone, the side, the epochs, and the learning rates that are searched."""

timm = functools.partial(peer, "vision", "timm_photos.py")


def describe_scores(scores: Sequence[float]) -> str:
    return f"{statistics.median(scores):.1%} ({', '.join(f'{score:.1%}' for score in scores)})"


def show(label: str, results: Sequence[dict[str, Any]]) -> None:
    network = optomotor.load(results[0]["run"]).network
    walls = ", ".join(f"{result['wall']:.1f}" for result in results)
    error = statistics.median(result["calibration_error"] for result in results)
    print(
        f"  {label}: {describe_scores([result['score'] for result in results])} | {walls} s"
        f" | {max(result['megabytes'] for result in results):.0f} MB | calibration error {error:.3f}"
        f" | {network.encoder.shapes[-1][0]} features at {network.frame[:2]}",
        flush=True,
    )


def compare_features(scratch: Path) -> None:
    images = np.random.default_rng(0).integers(256, size=(2, 224, 448, 3), dtype=np.uint8)
    features = {name: run_network(load_backbone(name).resize(images.shape[1:]), images) for name in COMPARED}
    np.savez(scratch / "features", images=images, **features)
    differences = timm(job="compare", file=str(scratch / "features.npz"))
    print("Features differ from timm's by", {name: f"{differences[name]:.1e}" for name in COMPARED}, flush=True)


def run_ours(folder: str, scratch: Path) -> list[str]:
    """Gives the default runs."""

    def train(name: str, seed: int, cache: str, *words: str) -> dict[str, Any]:
        out = scratch / f"{name}-{seed}"
        return verb("train", folder, "--out", out, "--seed", seed, *words, OPTOMOTOR_CACHE=str(scratch / cache))

    defaults = [train("default", seed, f"cache-{seed}") for seed in SEEDS]
    show("no options", defaults)
    show("the same again", [train("again", 0, "cache-0")])
    show("--minutes 0.25", [train("short", seed, f"short-cache-{seed}", "--minutes=0.25") for seed in SEEDS])
    show("--minutes 5, with one cache", [train("long", seed, "long-cache", "--minutes=5") for seed in SEEDS])
    return [result["run"] for result in defaults]


def run_peers(runs: list[str]) -> None:
    for name, side in FROZEN:
        heads = timm(job="frozen", runs=runs, name=name, size=[side, side])
        scores = (
            f"{x} {describe_scores(heads[x]['scores'])} in {heads[x]['seconds']:.0f} s" for x in ("logistic", "svm")
        )
        rate = timm(job="predict", run=runs[0], name=name, size=[side, side])["rate"]
        print(f"  frozen {name} at {side}: {' | '.join(scores)} | {rate:.0f} images a second", flush=True)
    for name, side, epochs, rates in TUNED:
        tried = {
            x: timm(job="tune", run=runs[0], name=name, size=[side] * 2, epochs=epochs, learning_rate=x) for x in rates
        }
        rate, best = max(tried.items(), key=lambda item: item[1]["validation"])
        print(
            f"  tuned {name} at {side}, rate {rate}, first seed: {best['score']:.1%} in {best['seconds']:.0f} s",
            flush=True,
        )


def export_mobilenet(folder: str, scratch: Path) -> None:
    run = ours(folder, f"--set=pretrained={MOBILENET}", out=str(scratch / "mobilenet"), cold=True)
    show("MobileNetV4", [run])
    exported = verb("export", run["run"], "--portable", "--int8")
    timed = peer("runtimes", "runtimes.py", file=exported["onnx"])
    print(
        f"    --portable --int8: {exported['score_after']:.1%} | {Path(exported['onnx']).stat().st_size / 1e6:.1f} MB"
        f" | {exported['quantised']} | {timed['milliseconds']:.1f} ms on one thread",
        flush=True,
    )


for number, folder in enumerate(sys.argv[1:]):
    with tempfile.TemporaryDirectory() as scratch:
        if not number:
            compare_features(Path(scratch))
        print(folder, flush=True)
        runs = run_ours(folder, Path(scratch))
        export_mobilenet(folder, Path(scratch))
        run_peers(runs)
        print(f"  predict: {predicting_rate(runs[0], Path(folder), [1] if number else [1, 12])}", flush=True)
