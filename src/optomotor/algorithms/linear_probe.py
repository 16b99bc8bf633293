"""A top layer fitted outright to fixed features: softmax regression, by L-BFGS."""

import numpy as np

from optomotor.algorithms.calibration import softmax
from optomotor.nets.layer import Weights

PENALTIES = (3.0, 0.3, 0.03)
"""Each is the precision of a Gaussian prior on the weights, for features scaled to a length of 10."""


def fit_linear_probe(
    x: np.ndarray, labels: np.ndarray, classes: int, held_x: np.ndarray, held_labels: np.ndarray
) -> Weights:
    """With the penalty under which the held-out labels are likeliest, or the middle one if there are none."""
    from scipy import optimize

    x, held_x = (np.asarray(each, np.float32).reshape(len(each), x[0].size) for each in (x, held_x))
    mean = x.mean(0)
    scale = 10 / (np.sqrt(x.var(0).sum()) + 1e-12)
    x, held_x = (np.c_[(each - mean) * scale, np.ones(len(each), np.float32)] for each in (x, held_x))

    def objective(vector: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        weights = vector.reshape(-1, classes).astype(np.float32)
        loss, error = _cross_entropy(x @ weights, labels)
        return loss + penalty / 2 * vector @ vector, (x.T @ error).ravel() + penalty * vector

    vector, tried = np.zeros(x.shape[1] * classes), []
    for penalty in PENALTIES if len(held_x) else PENALTIES[1:2]:
        vector = optimize.minimize(objective, vector, (penalty,), "L-BFGS-B", True, options={"maxiter": 50}).x
        tried.append(vector.reshape(-1, classes).astype(np.float32))
    best = min(tried, key=lambda weights: _cross_entropy(held_x @ weights, held_labels)[0])
    weight = (best[:-1] * scale).astype(np.float32)
    return {"weight": weight, "bias": best[-1] - mean @ weight}


def _cross_entropy(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """Summed over the rows, with its gradient."""
    error, rows = softmax(np.maximum(logits, logits.max(1, keepdims=True) - 40)), np.arange(len(labels))
    loss = -np.log(error[rows, labels]).sum(dtype=float)
    error[rows, labels] -= 1
    return loss, error
