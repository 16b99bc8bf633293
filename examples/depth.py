"""Does a deep network need far fewer weights than a shallow one for the same error?

The task is to tell the colour of a point on a chessboard. Each "image" is two pixels: the point's x and y.
"""

import itertools

import lab
import numpy as np

points = np.random.default_rng(0).integers(256, size=(30_000, 1, 2), dtype=np.uint8)
colours = (points[:, 0] // 43).sum(1) % 2
parts = {"train": slice(20_000), "val": slice(20_000, 22_000), "test": slice(22_000, None)}
board = {f"{axis}_{name}": x[part] for name, part in parts.items() for axis, x in (("x", points), ("y", colours))}
plain = {"dropout": 0, "weight_decay": 0, "smoothing": 0, "learning_rate": 0.01, "batch_size": 256}

axes = lab.panels()
for name, shapes in {"one hidden layer": [[64], [256], [1024]], "four": [[10] * 4, [18] * 4, [36] * 4]}.items():
    sizes, errors = [], []
    for hidden in lab.some(shapes):
        sizes.append(sum((a + 1) * b for a, b in itertools.pairwise([2, *hidden, 2])))
        errors.append(
            [1 - lab.train(board, "mlp", 3000, hidden=hidden, seed=seed, **plain).score for seed in lab.SEEDS]
        )
        lab.say(f"error with {hidden}, {sizes[-1]:,} weights", errors[-1])
    (line,) = axes.loglog(sizes, np.mean(errors, 1), label=name)
    axes.loglog(sizes, errors, "o", color=line.get_color())
axes.set(xlabel="weights", ylabel="test error")
axes.set_xticks([300, 1000, 3000], ["300", "1,000", "3,000"])
axes.minorticks_off()
axes.legend()
lab.save()
