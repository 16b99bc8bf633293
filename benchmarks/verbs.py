"""Every verb on every kind of task, small and ten times as large, from the shell and from Python, beside its peer.

python benchmarks/verbs.py [world] [images] [boxes] [drive]. The inputs are made here, and no default was tuned to them.
Shell and peer times are whole processes. Python's are calls in a process that has imported everything.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from harness import HERE, peer, verb
from PIL import Image

import optomotor

sys.path += [str(HERE.parent / "examples"), str(HERE.parent / "tests")]

import drives
import lab


def world(folder: Path, size: int) -> dict[str, Any]:
    task, steps = "MountainCar-v0", 20_000 * size
    given = {"train": {"steps": steps}, "resume": {"steps": steps // 10}, "eval": {"episodes": 100 * size}}
    rival = {name: ("peers", "sb3_verbs.py", {"task": task, **each}) for name, each in given.items()}
    return {"task": task, "budget": ("steps", steps, steps + steps // 10), "episodes": 100 * size, "peer": rival}


def images(folder: Path, size: int) -> dict[str, Any]:
    for number, (image, label) in enumerate(zip(*lab.digits(2000 * size, side=28, shift=5), strict=True)):
        (place := folder / ("test" if number // 10 % 4 == 0 else "train") / str(label)).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image).save(place / f"{number}.png")
    epochs = {"train": 3, "resume": 1, "eval": 0, "predict": 0}
    rival = {name: ("vision", "torch_folder.py", {"folder": str(folder), "epochs": n}) for name, n in epochs.items()}
    return {"task": str(folder), "budget": ("epochs", 3, 4), "files": folder / "test", "peer": rival}


def boxes(folder: Path, size: int) -> dict[str, Any]:
    rng, (tiles, labels) = np.random.default_rng(0), lab.digits(60 * size, side=24)
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    (folder / "classes.txt").write_text("even\nodd")
    for number, (tile, label) in enumerate(zip(tiles, labels, strict=True)):
        x, y = rng.integers(72, size=2)
        Image.fromarray(np.pad(tile, ((y, 72 - y), (x, 72 - x)))).save(folder / "images" / f"{number}.png")
        (folder / "labels" / f"{number}.txt").write_text(f"{label % 2} {(x + 12) / 96} {(y + 12) / 96} 0.16 0.16")
    return {"task": str(folder), "budget": ("epochs", 2, 3), "files": folder / "images"}


def drive(folder: Path, size: int) -> dict[str, Any]:
    drives.own(folder, seed=5, metres=400.0 * size)
    return {"task": str(folder), "budget": ("steps", 10_000 * size, 12_000 * size), "files": folder / "video.mp4"}


def calls(case: dict[str, Any], run: Path) -> dict[str, tuple[list[Any], dict[str, Any]]]:
    (unit, first, more), episodes = case["budget"], {"episodes": case["episodes"]} if "episodes" in case else {}
    return {
        "train": ([case["task"]], {unit: first, "out": run}),
        "resume": ([run], {unit: more}),
        "eval": ([run], episodes),
        **({"predict": ([run, case["files"]], {})} if "files" in case else {}),
        **({"watch": ([run], {})} if unit == "steps" else {}),
        "report": ([run], {}),
        "export": ([run], {}),
    }


def in_python(name: str, arguments: list[Any], options: dict[str, Any]) -> float:
    start = time.perf_counter()
    getattr(optomotor, name)(*arguments, **options, **{"quiet": True} if name in ("train", "resume") else {})
    return time.perf_counter() - start


print("| Task | Size | Verb | Python | Shell | Peer | Times as fast | Scores |\n|" + "---|" * 8)
for kind in (each for each in (world, images, boxes, drive) if each.__name__ in sys.argv[1:] or not sys.argv[1:]):
    for size in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            case = kind(Path(scratch, "task"), size)
            for name, call in calls(case, Path(scratch, "warm")).items() if size == 1 else ():
                in_python(name, *call)
            shell_calls = calls(case, Path(scratch, "shell"))
            for name, call in calls(case, Path(scratch, "python")).items():
                if size > 1 and name == "export":  # The model is no larger.
                    continue
                python, (arguments, options) = in_python(name, *call), shell_calls[name]
                own = verb(name, *arguments, *(f"--{key}={value}" for key, value in options.items()))
                cells = [
                    kind.__name__,
                    f"{size}×",
                    name,
                    f"{python:.1f}",
                    f"{own['wall']:.1f}",
                ]
                if name in case.get("peer", {}):
                    place, script, given = case["peer"][name]
                    rival = peer(place, script, verb=name, run=f"{scratch}/peer", **given)
                    scores = f"{own['score']:.4g} and {rival['score']:.4g}" if "score" in own else ""
                    cells += [f"{rival['wall']:.1f}", f"{rival['wall'] / own['wall']:.1f}", scores]
                print("|", " | ".join(cells + [""] * (8 - len(cells))), "|", flush=True)
