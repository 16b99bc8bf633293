"""Runs Optomotor and its peers, each in a fresh process. `make peers` sets up the peers."""

import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent


def _last_json(command: Sequence[Any], **environment: str) -> dict[str, Any]:
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, env=os.environ | environment
        )
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{errors.read()}")
    measured = {"wall": time.perf_counter() - start, "megabytes": usage.ru_maxrss / 1024}
    return json.loads(output.splitlines()[-1]) | measured


def verb(*words: Any, **environment: str) -> dict[str, Any]:
    return _last_json([sys.executable, "-m", "optomotor", *words, "--json"], **environment)


def ours(task: str, *arguments: Any, cold: bool = False, out: str | None = None) -> dict[str, Any]:
    """The result of `optomotor train`, with its rows of metrics, wall time and peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        out, cache = out or f"{folder}/run", {"OPTOMOTOR_CACHE": f"{folder}/cache"} if cold else {}
        result = verb("train", task, "--out", out, *arguments, **cache)
        rows = Path(out, "metrics.jsonl").read_text().splitlines()
    return result | {"rows": [json.loads(row) for row in rows]}


def peer(environment: str, script: str, **arguments: Any) -> dict[str, Any]:
    python = HERE.parent / f".venv-{environment}" / "bin" / "python"
    return _last_json([python, HERE / "peers" / script, json.dumps(arguments)])


def median_seconds(results: Sequence[dict[str, Any]]) -> float:
    """A run that missed its target counts as endless."""
    return statistics.median(result["seconds_to_target"] or math.inf for result in results)


def show(label: str, results: Sequence[dict[str, Any]]) -> float:
    def each(key: str, style: str) -> str:
        return " ".join("-" if result.get(key) is None else format(result[key], style) for result in results)

    print(
        f"  {label:<22}{median_seconds(results):7.2f} s | seconds {each('seconds_to_target', '.1f')}"
        f" | steps {each('steps', ',')} | fresh score {each('score', '.4g')}"
        f" | wall {each('wall', '.1f')} | MB {max(result['megabytes'] for result in results):.0f}",
        flush=True,
    )
    return median_seconds(results)


def best_peer(rivals: dict[str, dict[str, Any]], task: str, target: float, seeds: Sequence[int], limit: float) -> float:
    """The least median time among the rivals. One is stopped once it can no longer be the fastest."""
    best = math.inf
    for label, rival in rivals.items():
        results: list[dict[str, Any]] = []
        for seed in seeds:
            if sum(result["seconds_to_target"] is None for result in results) > len(seeds) // 2:
                break
            given = {"task": task, "target": target, "seed": seed, "limit": min(limit, best)}
            results.append(peer("peers", "stable_baselines.py", **given, **rival))
        best = min(best, show(label, results))
    return best


def predicting_rate(run: str, folder: Path, repeats: Sequence[int] = (1, 3)) -> str:
    """From the first line to the last, with the folder given that many times, and the peak memory."""
    said = []
    for times in repeats:
        command = [sys.executable, "-m", "optomotor", "predict", run, *[str(folder)] * times, "--json"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        moments, kilobytes = [], 0
        for _ in process.stdout:
            moments.append(time.perf_counter())
            # The peak that wait4 gives would include this process's own, which a child inherits.
            if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                kilobytes = int(peak[1])
        process.wait()
        rate = sum(moment > moments[0] + 0.005 for moment in moments) / (moments[-1] - moments[0])
        said.append(f"{len(moments):,} images at {rate:.1f} a second in {kilobytes >> 10} MB")
    return ", and ".join(said)
