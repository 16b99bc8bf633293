"""Steering, with the defaults: python benchmarks/driving.py DATA [WORD...] runs the rows that begin so.

DATA is the folder with coast-road and kitti-corner. OUT, if set, is where the run folders are kept.
"""

import os
import sys

from harness import ours

ROWS = [
    "road --minutes 6",
    "coast-road --minutes 10",
    "coast-road --algo imitation",
    "road --algo imitation",
    "kitti-corner --minutes 2 --set holdout=0",
    "road --algo reinforce --minutes 2",
]

for number, row in enumerate(ROWS):
    if not sys.argv[2:] or any(row.startswith(word) for word in sys.argv[2:]):
        task, *arguments = row.split()
        out = f"{os.environ['OUT']}/{number}" if "OUT" in os.environ else None
        result = ours(task if task == "road" else f"{sys.argv[1]}/{task}", *arguments, out=out)
        first, last, shown = result["rows"][1], result["rows"][-1], result if "km" in result else result["trained"]
        rate = (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])
        print(
            f"{row}\n  unseen {result['score']}, trained on {result['trained']['score']:.2f} | {shown['km']} km"
            f" | offset {shown['mean_offset_m']} | correlation {shown['correlation']} | {shown['recovery']}\n"
            f"  {result['steps']:,} steps, {rate:,.0f} a second | {result['wall']:.0f} s"
            f" | {result['megabytes']:.0f} MB | change {shown['curvature_change_per_m']}",
            flush=True,
        )
