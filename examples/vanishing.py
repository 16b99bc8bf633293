"""Do gradients vanish in the lower layers of a deep sigmoid network, and do pretraining or ReLU rescue it?"""

import lab
import numpy as np

LAYERS = 12
digits = lab.digits(4000)
shared = {"hidden": [64] * LAYERS, "dropout": 0, "augment": 0, "smoothing": 0, "weight_decay": 0, "learning_rate": 3e-3}
NETWORKS = {
    "sigmoid": ("mlp", 1000, {"activation": "sigmoid"}),
    "sigmoid,\npretrained": ("sdae", 4000, {"activation": "sigmoid", "noise": 0.1, "pretrain_learning_rate": 0.02}),
    "ReLU": ("mlp", 1000, {"activation": "relu"}),
}

left, right = lab.panels(2)
scores = {}
for name, (algo, steps, own) in NETWORKS.items():
    layers = 2 if lab.QUICK else LAYERS
    runs = [lab.train(digits, algo, steps, seed=seed, **shared | own | {"hidden": [64] * layers}) for seed in lab.SEEDS]
    # The first update that learns from the labels is the first to log a gradient for every layer.
    first = np.array([lab.logged(run, *(f"gradient_{i + 1}" for i in range(layers)))[:, :1] for run in runs])[..., 0]
    left.semilogy(range(1, layers + 1), first.mean(0), "o-", label=name)
    lab.say(f"lowest layer's gradient over the highest's: {' '.join(name.split())}", first[:, 0] / first[:, -1])
    scores[name] = [run.score for run in runs]
left.set(xlabel="layer, from the input", ylabel="size of the first gradient")
left.legend()
lab.dots(right, scores, "test accuracy")
lab.save()
