"""Eight seeds of a compiled world as one sweep, beside eight commands. With defaults, and a warm cache."""

import tempfile

from harness import ours, verb

with tempfile.TemporaryDirectory() as folder:
    ours("vacuum", "--steps=10000"), verb("sweep", "vacuum", "--seeds=1", "--steps=10000", "--out", f"{folder}/warm")
    sweep = verb("sweep", "vacuum", "--seeds=8", "--out", f"{folder}/sweep")
    apart = [ours("vacuum", "--seed", seed) for seed in range(8)]
total = sum(run["wall"] for run in apart)
print(f"The sweep takes {sweep['wall']:.1f} s and the commands {total:.1f} s: {sweep['wall'] / total:.0%}")
print("Scores:", sweep["trials"][0]["scores"], [run["score"] for run in apart])
