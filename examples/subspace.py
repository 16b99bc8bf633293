"""Does a linear autoencoder span PCA's subspace, and does a non-linear one do better with a code of the same size?"""

import lab
import numpy as np
from scipy.linalg import subspace_angles

CODE = 8
(train, _), (test, _) = lab.digits(5000), lab.digits(1000, seed=1)
images = {"x_train": train, "x_test": test}
x, unseen = train.reshape(len(train), -1) / 255, test.reshape(len(test), -1) / 255
components = np.linalg.svd(x - x.mean(0), full_matrices=False)[2][:CODE]
centred = unseen - x.mean(0)

dense = {"network": "dense", "code": CODE, "noise": 0}
flat = {"hidden": [], "activation": "linear", "tied": True, "optimiser": "adam", "learning_rate": 0.01}
linear = [lab.train(images, "autoencoder", 4000, seed=seed, **dense, **flat) for seed in lab.SEEDS]
curved = [
    lab.train(images, "autoencoder", 2000, seed=seed, hidden=[128], optimiser="muon", **dense) for seed in lab.SEEDS
]
angles = np.degrees([subspace_angles(run.model.components.T, components.T) for run in linear])
lab.say("widest angle to PCA's subspace, in degrees", angles.max(1))

left, right = lab.panels(2)
left.plot(range(1, CODE + 1), np.sort(angles).T, "o-", color="C1")
left.set(xlabel="principal angle between the two subspaces", ylabel="degrees")
errors = {"exact PCA": [np.square(centred - centred @ components.T @ components).mean()]}
errors |= {"linear": [run.score for run in linear], "non-linear": [run.score for run in curved]}
lab.dots(right, errors, "test mse")
lab.save()
