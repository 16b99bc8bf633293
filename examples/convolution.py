"""Does a CNN beat a dense network with the same number of weights, and most of all on shifted images?"""

import lab
import numpy as np

import optomotor

digits = lab.digits(3000, side=24, shift=1)
NETWORKS = {
    # 160 + 4,640 + 9,248 + 330 = 14,378 weights
    "CNN": ("cnn", {"layers": "conv(16), max(2), conv(32), max(2), conv(32), max"}),
    # 13,848 + 600 + 250 = 14,698 weights
    "dense": ("mlp", {"hidden": [24, 24], "dropout": 0}),
}
shifts = lab.some([0, 1, 2, 3, 4])
unseen, labels = lab.digits(1000, seed=1, side=24, shift=1)

axes = lab.panels()
for name, (algo, own) in NETWORKS.items():
    alike = {"augment": 0, "optimiser": "adam", "learning_rate": 5e-3, "batch_size": 32}
    runs = [lab.train(digits, algo, 1500, seed=seed, **alike, **own) for seed in lab.SEEDS]
    scores = [[optomotor.eval(run, (np.roll(unseen, by, 2), labels)).score for run in runs] for by in shifts]
    for by, each in zip(shifts, scores, strict=True):
        lab.say(f"accuracy of the {name} network, {by} pixels to the right", each)
    (line,) = axes.plot(shifts, np.mean(scores, 1), label=name)
    axes.plot(shifts, scores, "o", color=line.get_color())
axes.set(xlabel="pixels to the right", ylabel="test accuracy", xticks=shifts)
axes.legend()
lab.save()
