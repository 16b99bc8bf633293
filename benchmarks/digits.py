"""Classifiers and features on Fashion-MNIST and MNIST: digits.py FASHION_FOLDER MNIST.npz [PART...]"""

import statistics
import sys
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
from harness import ours, peer

import optomotor

FASHION, MNIST, *ASKED = sys.argv[1:]
SEEDS = range(3)


def show(label: str, results: Iterable[dict[str, Any]]) -> None:
    results = list(results)
    scores = " ".join(f"{result['score']:.4f}" for result in results)
    trained = statistics.median(r["rows"][-1]["seconds"] if "rows" in r else r["seconds"] for r in results)
    wall = statistics.median(result["wall"] for result in results)
    print(f"{label:<44}{scores} | trained after {trained:.1f} s | wall {wall:.1f} s", flush=True)


def fashion() -> None:
    """Each side trains on all 60,000 images, for the fewest quarter epochs that give it 92%."""
    ours(FASHION, "--steps=2")  # Fills the cache.
    words = FASHION, "--epochs=1.25", "--set=validation=0"
    show("Optomotor, 1.25 epochs", (ours(*words, "--seed", seed) for seed in SEEDS))
    runs = (peer("vision", "torch_cnn.py", folder=FASHION, epochs=2.25, seed=seed) for seed in SEEDS)
    show("PyTorch, 2.25 epochs", runs)


def long() -> None:
    show("Fashion-MNIST, --minutes 10", [ours(FASHION, "--minutes=10")])


def defaults() -> None:
    for name, task in (("Fashion-MNIST", FASHION), ("MNIST", MNIST)):
        show(f"{name}, no options", (ours(task, "--seed", seed) for seed in SEEDS))


def sdae() -> None:
    """Split as in Vincent et al. 2008."""
    data = np.load(MNIST)
    x, y = (np.concatenate([data[f"{each}_train"], data[f"{each}_test"]]) for each in "xy")
    cuts = {"train": slice(10_000), "val": slice(10_000, 12_000), "test": slice(20_000, None)}
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, **{f"{n}_{split}": a[cut] for split, cut in cuts.items() for n, a in (("x", x), ("y", y))})
        show("sdae, 10,000 images", [ours(file.name, "--algo=sdae")])


def few_labels() -> None:
    """Both have 750 steps of fine-tuning."""
    for pretrain, steps in (("true", 3000), ("false", 750)):
        words = "--algo=sdae", f"--steps={steps}", "--set=labels=1000", f"--set=pretrain={pretrain}"
        show(f"sdae, 1,000 labels, pretrain={pretrain}", (ours(MNIST, *words, "--seed", seed) for seed in range(5)))


def pca() -> None:
    exact = np.linalg.eigh(np.cov(np.load(MNIST)["x_train"].reshape(-1, 784).T))[1][:, :-9:-1].T
    with tempfile.TemporaryDirectory() as folder:
        seconds = ours(MNIST, "--algo=pca", out=folder)["wall"]
        learnt = optomotor.load(folder).components[:8]
    cosines = np.abs((learnt * exact).sum(1)) / np.linalg.norm(learnt, axis=1)
    print(f"pca, cosines of the first 8: {cosines.round(4)} | wall {seconds:.1f} s", flush=True)


for part in (fashion, defaults, sdae, few_labels, pca, long):
    if not ASKED or part.__name__ in ASKED:
        part()
