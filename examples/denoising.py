"""With as many hidden units as inputs, does an autoencoder learn to copy, and does masking make it learn features?

One that copies gives back even random pixels. Good features let a top layer learn from few labels.
"""

import lab
import numpy as np

digits = lab.digits(5000)
static = np.random.default_rng(0).integers(256, size=(200, 16, 16), dtype=np.uint8)
wide = {"network": "dense", "hidden": [], "code": 256, "code_activation": "sigmoid", "optimiser": "adam"}

*filters, middle, right = lab.panels(4)
copying, probed = {}, {}
for axes, (name, noise) in zip(filters, {"plain": 0.0, "half masked": 0.5}.items(), strict=True):
    coders = [
        lab.train(digits, "autoencoder", 3000, noise=noise, learning_rate=0.01, seed=s, **wide) for s in lab.SEEDS
    ]
    copying[name] = [np.corrcoef(static.ravel(), run.model.reconstruct(static).ravel())[0, 1] for run in coders]
    lab.say(f"test mse: {name}", [run.score for run in coders])
    few = {"hidden": [], "labels": 200, "dropout": 0}
    probed[name] = [lab.train(digits, "mlp", 1, encoder=run, seed=run.seed, **few).score for run in coders]
    tiles = coders[0].model.components[:36].reshape(6, 6, 16, 16)
    tiles = tiles / np.abs(tiles).max((2, 3), keepdims=True)
    axes.imshow(tiles.swapaxes(1, 2).reshape(96, 96), cmap="gray")
    axes.set(title=f"{name}: some of its units", xticks=[], yticks=[])
lab.dots(middle, copying, "correlation with random pixels put in")
lab.dots(right, probed, "accuracy from 200 labels")
lab.save()
