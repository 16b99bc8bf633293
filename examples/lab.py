"""What the experiments share: seeds, a place for runs, drawn digits, and plots.

With QUICK=1 in the environment they run one seed on a sliver of the budget, which shows only that they work.
"""

import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image, ImageDraw, ImageFont

import optomotor

QUICK = bool(os.environ.get("QUICK"))
SEEDS = range(1 if QUICK else 3)
_runs = tempfile.TemporaryDirectory()


def train(task: Any, algo: str, steps: int, **settings: Any) -> optomotor.Run:
    out = tempfile.mkdtemp(dir=_runs.name)
    return optomotor.train(task, algo, steps=20 if QUICK else steps, out=out, quiet=True, **settings)


def some(options: Sequence[Any]) -> Sequence[Any]:
    return options[:1] if QUICK else options


def logged(run: optomotor.Run, *names: str) -> np.ndarray:
    """A row for each name, from the lines of metrics.jsonl that have them all."""
    rows = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    return np.array([[row[name] for name in names] for row in rows if row.keys() >= {*names}]).reshape(-1, len(names)).T


def digits(count: int, seed: int = 0, side: int = 16, shift: float = 1.5) -> tuple[np.ndarray, np.ndarray]:
    """Printed digits of many sizes, slants and weights, up to `shift` pixels from the middle."""
    rng, labels, images = np.random.default_rng(seed), np.arange(count) % 10, []
    fonts = [ImageFont.load_default(size) for size in range(34, 50)]
    for label in (labels := labels[: 400 if QUICK else None]):
        image, middle = Image.new("L", (3 * side, 3 * side)), (1.5 * side, 1.5 * side)
        font, bold = fonts[rng.integers(len(fonts))], int(rng.integers(3))
        ImageDraw.Draw(image).text(middle, str(label), 255, font, "mm", stroke_width=bold)
        moved = image.rotate(rng.uniform(-25, 25), translate=tuple(3 * rng.uniform(-shift, shift, 2)))
        images.append(np.asarray(moved.reduce(3)))
    return np.stack(images), labels


def say(label: str, values: Sequence[float]) -> None:
    print(f"{label:<58}{np.mean(values):10.4g}   (from {np.min(values):.4g} to {np.max(values):.4g})", flush=True)


def panels(count: int = 1) -> Any:
    return plt.subplots(1, count, figsize=(4.8 * count, 3.6), layout="constrained")[1]


def dots(axes: Any, results: Mapping[str, Sequence[float]], label: str) -> None:
    """A bar for each mean and a dot for each seed, and the same in words."""
    for place, (name, values) in enumerate(results.items()):
        axes.bar(name, np.mean(values), color=f"C{place}", alpha=0.45)
        axes.plot([place] * len(values), values, "o", color=f"C{place}")
        say(f"{label}: {' '.join(name.split())}", values)
    axes.set(ylabel=label)


def save() -> None:
    """Into the current folder, under the script's name."""
    plt.savefig(name := Path(sys.argv[0]).with_suffix(".png").name, dpi=80)
    plt.close()
    print(f"The plot is {name}")
