"""A classification head that is fitted outright to fixed features: kernel ridge regression on one-hot labels.

    score(x) = Σⱼ αⱼ · exp(γ · (cos(x, cⱼ) − 1))

The centres cⱼ are the features of training images, or of a sample of them (Nyström's method). Unlike a linear probe,
it can learn a class that has several looks. It also has a closed form for what it would say of each training image if
that one were left out. Those answers choose its penalty, calibrate it, and show which labels look wrong.
"""

from typing import NamedTuple

import numpy as np

from optomotor.algorithms.calibration import fit_logit_scale, softmax
from optomotor.data.splits import order_by_turns
from optomotor.machine import allocate
from optomotor.nets.backend import LAYER_NORM_EPSILON, Shape
from optomotor.nets.layer import Layer, name_by_place
from optomotor.nets.sequential import Sequential

GAMMA = 2.0
PENALTIES = (0.05, 0.3, 2.0)
JITTER = 1e-3
"""It is added to the kernel's diagonal, since copies of an image would make that matrix singular."""
FEWEST_CENTRES, USUAL_CENTRES, MOST_CENTRES = 512, 2048, 4096
SHARE_OF_BACKBONE = 0.6
"""The head has at most this many weights for each of the backbone's, so that a small model stays small."""
RARE_CLASS_POWER = 0.3
"""A class's targets are scaled by its rarity to this power, since the penalty shrinks a rare class's scores most."""
ENOUGH_VALIDATION = 100
"""This many validation images calibrate alone. They have no near-copies in training, which left-out images may have."""
CHUNK_ROWS = 4096


class Labelled(NamedTuple):
    features: np.ndarray
    labels: np.ndarray


class LabelCheck(NamedTuple):
    """What a model makes of each of its training images."""

    guesses: np.ndarray
    """The likeliest class."""
    guess_probabilities: np.ndarray
    label_probabilities: np.ndarray
    """The probability of the class that the image was given."""

    @staticmethod
    def of(probabilities: np.ndarray, labels: np.ndarray) -> "LabelCheck":
        own = probabilities[np.arange(len(labels)), labels]
        return LabelCheck(probabilities.argmax(1), probabilities.max(1), own)


def count_centres(images: int, classes: int, features: int, backbone_weights: int) -> int:
    affordable = int(SHARE_OF_BACKBONE * backbone_weights / features)
    wanted = max(min(affordable, USUAL_CENTRES), FEWEST_CENTRES, 4 * classes)
    return min(wanted, MOST_CENTRES, images)


def make_blank_head(shape: Shape, centres: int, classes: int) -> Sequential:
    """Make the head's one layer, with weights of zero. It takes a vector of features."""
    inner = Layer("scale"), Layer("layer_norm"), Layer("linear", centres, activation="exp"), Layer("linear", classes)
    block = Layer("block", inner=inner, shortcut="none")
    weights = {name: np.zeros(each, np.float32) for name, each in block.weight_shapes(shape).items()}
    return Sequential((weights,), (block,), shape)


def fit_kernel_head(blank: Sequential, train: Labelled, validation: Labelled) -> tuple[Sequential, LabelCheck]:
    """Fill in the weights of `make_blank_head`. Also gives the leave-one-out answers for the training images."""
    count = len(blank.weights[0]["3.weight"])
    by_turns = order_by_turns(train.labels, np.random.default_rng(0))
    head, check = _fit_with_centres(blank, train, validation, by_turns[:count])
    if count == len(train.labels):
        return head, check
    # As with an SVM's support vectors, the images near a boundary make the most useful centres.
    hardest = np.argsort(check.label_probabilities, kind="stable")[: count // 2]
    others = by_turns[~np.isin(by_turns, hardest)]
    return _fit_with_centres(blank, train, validation, np.r_[hardest, others][:count])


def _fit_with_centres(
    blank: Sequential, train: Labelled, validation: Labelled, centre_rows: np.ndarray
) -> tuple[Sequential, LabelCheck]:
    centre_count, classes = blank.weights[0]["3.weight"].shape
    sample = train.features[:: len(train.features) // CHUNK_ROWS + 1].astype(np.float32)
    factor = np.full(sample.shape[1], 1 / (sample.std(0).mean() + 1e-9), np.float32)
    offset = -sample.mean(0) * factor

    def normalise(features: np.ndarray) -> np.ndarray:
        """Do what the head's first two layers do, which gives vectors of length 1."""
        x = features * factor + offset
        x -= x.mean(1, keepdims=True)
        return x / np.sqrt(np.square(x).sum(1, keepdims=True) + LAYER_NORM_EPSILON * x.shape[1])

    centres = normalise(train.features[centre_rows])

    def kernel(features: np.ndarray) -> np.ndarray:
        return np.exp(GAMMA * (normalise(features) @ centres.T - 1))

    design = allocate((len(train.labels), centre_count), np.float32)
    for start in range(0, len(design), CHUNK_ROWS):
        design[start : start + CHUNK_ROWS] = kernel(train.features[start : start + CHUNK_ROWS])
    between_centres = np.exp(GAMMA * (centres @ centres.T - 1))
    alpha, left_out = _solve_ridge(design, between_centres, train.labels, classes)

    held_out = Labelled(kernel(validation.features) @ alpha, validation.labels)
    if len(held_out.labels) < ENOUGH_VALIDATION:
        held_out = Labelled(np.concatenate([held_out.features, left_out]), np.r_[held_out.labels, train.labels])
    logit_scale, _ = fit_logit_scale(*held_out)
    weights = [
        {"factor": factor, "offset": offset},
        {"gain": np.full_like(factor, len(factor) ** -0.5), "bias": np.zeros_like(factor)},
        {"weight": np.ascontiguousarray(GAMMA * centres.T), "bias": np.full(centre_count, -GAMMA, np.float32)},
        {"weight": logit_scale * alpha, "bias": np.zeros(classes, np.float32)},
    ]
    return blank.with_layer(0, name_by_place(weights)), LabelCheck.of(softmax(logit_scale * left_out), train.labels)


def _solve_ridge(
    design: np.ndarray, between_centres: np.ndarray, labels: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise |design·α − targets|² + λ·αᵀ·K·α, with the λ whose leave-one-out scores are best. Gives α and those.

    It overwrites `design`.
    """
    from scipy import linalg

    counts = np.bincount(labels, minlength=classes).clip(1)
    targets = np.zeros((len(labels), classes), np.float32)
    targets[np.arange(len(labels)), labels] = (counts.max() / counts[labels]) ** RARE_CLASS_POWER

    # With K = L·Lᵀ and the design multiplied by L⁻ᵀ, this is plain ridge regression.
    identity = np.eye(len(between_centres), dtype=np.float32)
    whitening = linalg.cholesky(between_centres + JITTER * identity, lower=True)
    chunks = [design[start : start + CHUNK_ROWS] for start in range(0, len(design), CHUNK_ROWS)]
    for chunk in chunks:
        chunk[:] = linalg.solve_triangular(whitening, chunk.T, lower=True).T
    gram = design.T @ design
    moments = design.T @ targets

    best_loss = np.inf
    for penalty in PENALTIES:
        root = linalg.cholesky(gram + penalty * identity, lower=True)
        coefficients = linalg.cho_solve((root, True), moments)
        leverages = np.concatenate([np.square(linalg.solve_triangular(root, x.T, lower=True)).sum(0) for x in chunks])
        left_out = targets - (targets - design @ coefficients) / (1 - leverages[:, None]).clip(1e-3)
        _, loss = fit_logit_scale(left_out, labels)
        if loss < best_loss:
            best_loss, best_coefficients, best_left_out = loss, coefficients, left_out
    return linalg.solve_triangular(whitening, best_coefficients, lower=True, trans="T"), best_left_out
