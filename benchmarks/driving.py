"""Steering, with the defaults: python benchmarks/driving.py road SEEDS, or python benchmarks/driving.py DRIVE SEEDS

On `road` it scores one driver at three delays. On a recorded drive it cross-validates DAgger and imitation.
"""

import statistics
import sys
import tempfile

from harness import ours, verb

FOLDS = 5


def drive_new_roads(seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = ours("road", "--seed", seed, out=f"{folder}/run")
        print(f"seed {seed}: {run['wall']:.0f} s, {run['megabytes']:.0f} MB")
        for delay in (0, 0.2, 0.3):
            result = verb("eval", run["run"], "--set", f"delay={delay}")
            print(
                f"  delay {delay}: {result['interventions']} in {result['km']} km | straight {result['straight']:.0f}"
                f" | change {result['curvature_change_per_m']} | {result['recovery']}",
                flush=True,
            )


def cross_validate(drive: str, seed: int) -> None:
    for algo in ("dagger", "imitation"):
        runs = [ours(drive, "--algo", algo, "--seed", seed, "--set", f"fold={fold}") for fold in range(FOLDS)]
        keys = "score", "straight", "correlation", "curvature_change_per_m", "wall"
        means = " | ".join(f"{key} {statistics.mean(run[key] for run in runs):.3g}" for key in keys)
        print(f"{algo}, seed {seed}: {means} | folds {[round(run['score'], 1) for run in runs]}", flush=True)


for seed in range(int(sys.argv[2])):
    if sys.argv[1] == "road":
        drive_new_roads(seed)
    else:
        cross_validate(sys.argv[1], seed)
